"""Layers whose rows change: the quick way to their launches, and compiling at once all that they may need."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ..backends import Config
from ..errors import NotSupportedError
from ..problem import SIZE_LIMIT, Problem
from ..runtime.binaries import compile_in_parallel
from ..runtime.launch import Kernel, Runner
from ..runtime.tracing import Traced
from ..types import PlanPreference
from .cache import PlanCache
from .heuristics import bucket_of, bucket_tops, choices_of, choose
from .outline import Outline, may_sum_rows, outline_of, problem_from, row_axis, with_rows
from .plan import Plan, is_recording, select_plan
from .user_tables import tuned_sizes

_SIZES_OF_A_VARYING_LAYER = 3  # two are just a prompt and a token, or a last short batch
_LEAST_REACH = 4096  # rows
_LARGEST_UNIT = 1024  # no kernel depends on whether a size is a multiple of more
_layers: PlanCache["_Layer"] = PlanCache(512)


def compile_plans(plans: Iterable[Plan], progress: bool = False) -> None:
    """Compile and load the plans' kernels, in parallel."""
    on_gpus = [plan for plan in plans if plan.problem.device.ordinal is not None]
    compile_in_parallel(kernels_of(on_gpus), progress)
    for plan in on_gpus:
        plan.load()


def kernels_of(plans: Iterable[Plan]) -> list[Kernel]:
    return [launch.kernel for plan in plans for launch in plan.launches]


def plans_up_to(problem: Problem, preference: PlanPreference, max_rows: int) -> list[Plan]:
    """A few plans that between them have every kernel of the problem's layer, from 1 to `max_rows` rows.

    With one config, a kernel depends on the powers of two that divide the size, and on a few thresholds. So the
    smallest and the largest size of each such class stand for it.
    """
    tops = [top for octave in range(bucket_of(max_rows)[0] + 1) for top in bucket_tops(octave) if top < max_rows]
    sizes = {1, *(size for size in tuned_sizes(problem.device) if 0 < size <= max_rows)}
    for below, top in itertools.pairwise([0, *tops, max_rows]):
        for unit in (1 << bit for bit in range(_LARGEST_UNIT.bit_length())):
            ends = (below // unit + 1) * unit, (below // unit + 2) * unit, top // unit * unit, (top // unit - 1) * unit
            sizes.update(size for size in ends if below < size <= top)
    classes: dict[Hashable, list[Plan]] = {}
    for axis in _row_axes(problem):
        resize = Traced()
        for size in sorted(sizes):
            sized, outline = resize([size], _outlined, problem, axis)
            plan = Plan(sized, outline, choose(sized, outline, preference))
            key = axis, outline.form, plan.variant, min(size & -size, _LARGEST_UNIT)
            classes.setdefault(key, [plan])[1:] = [plan]
    return list(dict.fromkeys(plan for ends in classes.values() for plan in ends))


def _outlined(numbers: Sequence[int], problem: Problem, axis: str) -> tuple[Problem, Outline]:
    sized = with_rows(problem, axis, numbers[0])
    return sized, outline_of(sized)


def _row_axes(problem: Problem) -> set[str]:
    """A product with one row, or with a K of 1, may be of either kind."""
    if 1 not in (problem.m, problem.k):
        return {row_axis(problem)}
    unquantised = problem.a_kind is problem.b_kind and problem.a_kind.packing == 1
    return {"m", "k"} if unquantised and may_sum_rows(problem) else {"m"}


def launcher_for(outline: Outline, preference: PlanPreference) -> tuple[Runner, int]:
    """What the outline's plan would run, and its workspace, for a caller whose layers meet ever new row counts."""
    key = (outline.layer, preference)
    layer = _layers.get(key) or _layers.keep(key, _Layer(outline, preference))
    if len(layer.seen) < _SIZES_OF_A_VARYING_LAYER:
        layer.seen[outline.size] = problem_from(outline.form, outline.numbers)
    choice = layer.choices.choice_at(outline.size) if layer.choices and outline.size not in layer.tuned else None
    lowering = choice and layer.lowerings.get(choice.config)
    if choice and lowering and (found := lowering.replay((*outline.numbers, choice.config.split))):
        program, workspace_bytes, values = found
        return program.bind(values), workspace_bytes
    plan = select_plan(problem_from(outline.form, outline.numbers), outline, preference)
    varies = len(layer.seen) == _SIZES_OF_A_VARYING_LAYER
    runner = plan.load(functools.partial(_compile_ahead, outline.size) if varies else None)
    if choice:
        layer.lowerings[plan.config] = plan.lowering
    return runner, plan.workspace_bytes


class _Layer:
    def __init__(self, outline: Outline, preference: PlanPreference) -> None:
        self.seen: dict[int, Problem] = {}  # its first few sizes
        self.tuned = tuned_sizes(outline.form.device)
        self.lowerings: dict[Config, Traced] = {}
        # Unless more than the bucket decides, a plan need not be made to find its lowering.
        plain = not (
            is_recording() or outline.form.split_f32 == "split" or (preference.batch_invariant and outline.axis != "m")
        )
        self.choices = choices_of(outline, preference) if plain else None


def _compile_ahead(size: int) -> None:
    """Once a layer's rows are seen to vary, a missing kernel brings all that such layers may want. A model then stalls
    once, on every core, and not at each new shape."""
    varying: list[Any] = [(key, dict(layer.seen)) for key, layer in list(_layers.items()) if len(layer.seen) > 1]
    largest = max([size, *(max(seen) for _, seen in varying)])
    reach = _LEAST_REACH if largest <= _LEAST_REACH else min(4 * largest, SIZE_LIMIT - 1)
    plans = []
    for (_, preference), seen in varying:
        if (problem := seen[max(seen)]).device.ordinal is not None:
            with contextlib.suppress(NotSupportedError):  # so many rows may be too many for this layer
                plans += plans_up_to(problem, preference, reach)
    compile_in_parallel(kernels_of(plans))
