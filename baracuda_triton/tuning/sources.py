"""Where the problems to tune or warm up come from: shapes, a shape list, or a running model."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from ..planning import recording
from ..problem import HOST, Problem, device_for
from ..vocabulary.errors import InvalidProblemError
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
