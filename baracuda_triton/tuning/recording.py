"""Recording a running model's products, reading those that a user names, and compiling them ahead of time."""

import contextlib
import numbers
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch

from ..errors import InvalidProblemError
from ..planner import compile_plans, plan_for, recording
from ..planner.warming import plans_up_to
from ..problem import HOST, SIZE_LIMIT, Problem, device_for
from ..types import PlanPreference
from .shape_lists import read_shapes, writable_list, write_shapes
from .shapes import Shape

Shapes = str | os.PathLike[str] | Shape | Problem | Iterable[Shape | Problem | Sequence[int]]


@contextlib.contextmanager
def record_shapes(path: str | os.PathLike[str] | None = None) -> Iterator[list[Problem]]:
    """Collect the distinct products run inside the block, for `tune` and `warm_up`. No tensor is kept.

    With a path, they are also written there as a shape list when the block ends without an error, unless there are
    none. A path that cannot be written, or that holds anything but a shape list, is refused before the block runs.
    """
    target = None if path is None else writable_list(path)
    with recording() as problems:
        yield problems
    if target and problems:
        write_shapes(target, map(Shape.of, problems))
    elif target:
        warnings.warn(f"no product was recorded, so {path} is left as it was", stacklevel=3)


def problems_in(shapes: Shapes, device: torch.device | str | None) -> list[Problem]:
    """The distinct problems, on `device` if named. Otherwise one recorded on a GPU stays on it."""
    target = device_for(device)
    if isinstance(shapes, str | os.PathLike):
        shapes = read_shapes(shapes)
    problems = []
    for shape in [shapes] if isinstance(shapes, Shape | Problem) else shapes:
        if isinstance(shape, Problem):
            problems.append(shape if device is None and shape.device != HOST else shape._replace(device=target))
        elif isinstance(shape, Shape):
            problems.append(shape.problem(target))
        elif isinstance(shape, tuple | list) and len(shape) == 3:
            problems.append(Shape(*shape).problem(target))
        else:
            raise InvalidProblemError(f"{shape!r} is not a shape: give a list of Shape, of (m, n, k), or a recording")
    return list(dict.fromkeys(problems))


def warm_up(
    shapes: Shapes,
    *,
    max_rows: int | None = None,
    device: torch.device | str | None = None,
    preference: PlanPreference | None = None,
    progress: bool = False,
) -> int:
    """Compile and load the kernels of these products, in parallel, and return how many products there were.

    `shapes` is what `tune` takes. With `max_rows`, each stands for its layer with any number of rows up to that.
    Nothing is run or timed, and without a GPU there is nothing to compile.
    """
    if max_rows is not None and not (isinstance(max_rows, numbers.Integral) and 0 < max_rows < SIZE_LIMIT):
        raise InvalidProblemError(f"max_rows is {max_rows!r} and must be a whole number from 1 to 2^31 - 1, or None")
    problems, plans, layers = problems_in(shapes, device), [], set[Hashable]()
    for problem in problems:
        recorded = getattr(shapes, "preferences", {}).get(problem, [PlanPreference()])
        for wanted in [preference] if preference else recorded:
            plans.append(plan_for(problem, wanted))
            if max_rows and (plans[-1].outline.layer, wanted) not in layers:
                layers.add((plans[-1].outline.layer, wanted))
                plans += plans_up_to(problem, wanted, int(max_rows))
    compile_plans(plans, progress=progress)
    return len(problems)
