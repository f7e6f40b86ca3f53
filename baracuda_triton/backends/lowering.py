"""A config on a problem, through its backend: whether it can run, its workspace, and its launches in order."""

from typing import Any

from ..kernels.parameters import SUM_STRETCH
from ..problem import SIZE_LIMIT, Format, Grouping, Operands, Problem, ceil_div, round_up
from ..runtime.launch import Launch, Place
from ..types import ElementKind, MathPrecision
from . import multistage, pointer, tma
from .arguments import Located
from .config import Config, exact_depth, promotes, slice_count, slice_depth, tile_count
from .epilogue import final_results, partial_results
from .interface import Backend
from .passes import maxima_launch, pack_launch, reduce_launch, rescue_launch, sum_rows_launch
from .staging import (
    REGION_ALIGNMENT,
    SPLIT_PARTS,
    UNREADABLE,
    MainLoop,
    Staged,
    line_scales,
    multiplicands,
    partial_row_sums,
    partial_sums,
)

BACKENDS: dict[str, Backend] = {"tma": tma, "pointer": pointer, "multistage": multistage}

_FP8_RUN = 128  # values of K that Hopper may sum in its short fp8 accumulator


def main_loop_of(problem: Problem, config: Config) -> MainLoop | None:
    """None if the backend cannot be given the operands in any form."""
    a, b = (BACKENDS[config.kernel].stage(problem, config, x) for x in multiplicands(problem))
    if a is None or b is None:
        return None
    if b.nbytes:
        b = b._replace(read=b.read._replace(place=b.read.place.shifted(a.nbytes)))
    return MainLoop(problem, config, a, b)


def obstacle_to(problem: Problem, config: Config) -> str | None:
    """Why this config cannot run this problem, if it cannot. Tables that users edit come through here."""
    loop, backend = main_loop_of(problem, config), BACKENDS[config.kernel]
    if loop is None:
        return UNREADABLE
    if reason := fixed_obstacle(loop) or backend.size_obstacle(loop):
        return reason
    if config.split > 1 and not 0 < slice_depth(problem, config) <= exact_depth(problem):
        return "a slice of K would be empty, or its sum could overflow"
    if tile_count(problem, config) >= SIZE_LIMIT:
        return "there would be 2^31 tiles or more"
    if problem.split_f32 and config.pack and SPLIT_PARTS * problem.k >= SIZE_LIMIT // 2:
        return "K is too long to be cut into parts"
    if backend.shared_memory(loop) > problem.device.shared_memory:
        return f"it needs more than the {problem.device.shared_memory} bytes of shared memory that a block may use"
    return None


def fixed_obstacle(loop: MainLoop) -> str | None:
    """One that other sizes, or fewer stages, would not remove."""
    problem, config = loop.problem, loop.config
    if problem.split_f32 and config.pack and problem.grouping is Grouping.DEPTH:
        return "groups that differ in K are not multiplied in parts"
    if problem.arithmetic.math is MathPrecision.FP8 and config.tile_k > _FP8_RUN:
        return f"fp8 sums are promoted every {_FP8_RUN} values of K at most"
    if config.split > 1 and problem.parts and problem.gated:
        return "a gate whose up half lies apart takes no split of K by a second kernel"
    if config.split > 1 and (
        problem.grouping is not Grouping.NONE or problem.outer > 1 or (problem.split_f32 and config.pack)
    ):
        return "only plain and batched products split K, and not those in parts"
    return BACKENDS[config.kernel].obstacle(loop)


def can_run(problem: Problem, config: Config) -> bool:
    return obstacle_to(problem, config) is None


def runnable_loop(problem: Problem, config: Config) -> MainLoop:
    loop = main_loop_of(problem, config)
    assert loop is not None, "ask `can_run` first"
    return loop


def workspace_bytes(loop: MainLoop) -> int:
    """A's copy, B's copy, the partial sums or the backend's scratch, and last the partial sums of A's rows."""
    return _product_bytes(loop) + partial_row_sums(loop.problem)[1]


def _product_bytes(loop: MainLoop) -> int:
    problem, config = loop.problem, loop.config
    total = loop.a.nbytes + loop.b.nbytes + BACKENDS[config.kernel].scratch_bytes(problem)
    if loop.is_final:
        return total
    sums = partial_sums(problem)
    count = problem.outer * slice_count(problem, config)
    return total + round_up(count * sums.outer_stride * sums.dtype.itemsize, REGION_ALIGNMENT)


def lower(loop: MainLoop, minor: Config | None = None) -> list[Launch]:
    """`minor` is for the smaller terms of split f32: they are not promoted, so have registers for a larger tile."""
    problem = loop.problem
    if not problem.row_sums:
        return _product_launches(loop, minor, None)
    sums = Located(partial_row_sums(problem)[0], Place("workspace", _product_bytes(loop)))
    stretches, result = ceil_div(problem.k, SUM_STRETCH.value), Located(problem.row_sums, Place("row_sums"))
    last = sum_rows_launch(problem, sums, stretches, result, whole=True)
    if BACKENDS[loop.config.kernel].traits(loop).sums_rows:
        return [*_product_launches(loop, minor, sums), last]
    first = sum_rows_launch(problem, Located(problem.a, Place("a")), problem.k, sums, whole=False)
    return [first, *_product_launches(loop, minor, None), last]


def _product_launches(loop: MainLoop, minor: Config | None, sums: Located | None) -> list[Launch]:
    problem, config = loop.problem, loop.config
    launches = [maxima_launch(problem, staged) for staged in (loop.a, loop.b) if loop.is_f16x3]
    launches += [pack_launch(problem, staged) for staged in (loop.a, loop.b) if staged.nbytes]
    if loop.is_f16x3:
        return [*launches, _f16x3_launch(loop)]
    if loop.is_final:
        results = final_results(problem)._replace(row_sums=sums)
        return [*launches, BACKENDS[config.kernel].launch(loop, results, promotes(problem))]
    partials = partial_results(problem, Place("workspace", loop.a.nbytes + loop.b.nbytes))
    if not loop.in_parts:
        launches.append(BACKENDS[config.kernel].launch(loop, partials._replace(row_sums=sums), promotes(problem)))
        return [*launches, reduce_launch(problem, partials, slice_count(problem, config))]
    for count in range(SPLIT_PARTS, 0, -1):
        parts, (a, b) = parts_problem(loop, count), (loop.a.read, loop.b.read)
        a = a._replace(depth=parts.k, place=a.place.shifted((SPLIT_PARTS - count) * a.depth * a.layout.dtype.itemsize))
        b = b._replace(depth=parts.k)
        chosen = minor if minor and count > 1 else config
        results = partial_results(parts, partials.operands["d"].place, add=count < SPLIT_PARTS)
        in_place = MainLoop(parts, chosen, Staged(a, a), Staged(b, b))
        launches.append(BACKENDS[chosen.kernel].launch(in_place, results, count == 1))
    return [*launches, rescue_launch(problem, partials)]


def _f16x3_launch(loop: MainLoop) -> Launch:
    """A's rows are [low | high | high] and B's [high | low | high]: one product, with the small terms first."""
    problem, f16 = loop.problem, Format(ElementKind.F16)
    a, b = (x.read._replace(depth=SPLIT_PARTS * x.read.depth) for x in (loop.a, loop.b))
    layouts = problem.layouts._replace(a=a.layout, b=b.layout.transposed)
    parts = problem._replace(a_format=f16, b_format=f16, k=a.depth, layouts=layouts, split_f32="")
    (of_rows, at_a), (of_columns, at_b) = line_scales(problem, a), line_scales(problem, b)
    roots = Located(of_rows._replace(col_stride=0), at_a), Located(of_columns._replace(col_stride=0).transposed, at_b)
    in_place = MainLoop(parts, loop.config, Staged(a, a), Staged(b, b))
    return BACKENDS[loop.config.kernel].launch(in_place, final_results(parts)._replace(roots=roots), True)


def parts_problem(loop: MainLoop, count: int) -> Problem:
    """One of split f32's three bf16 products, which add up in the workspace, the smallest first.

    A's rows are [low | middle | high] and B's are [high | middle | low]. So the terms of one size are a product of
    A's last `count` parts with B's first. The terms that this leaves out are below f32's precision.
    """
    problem, a, b, bf16 = loop.problem, loop.a.read, loop.b.read, Format(ElementKind.BF16)
    layouts = Operands(a.layout, b.layout.transposed, d=partial_sums(problem))
    plain: dict[str, Any] = {"activation": None, "gated": False, "split_f32": "", "derivative": ""}
    return problem._replace(a_format=bf16, b_format=bf16, k=count * a.depth, layouts=layouts, **plain)
