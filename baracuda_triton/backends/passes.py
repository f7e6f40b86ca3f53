"""The launches around a main loop: packing an operand before it, and reducing partial sums after it."""

from dataclasses import dataclass

import torch

from ..kernels.parameters import MAXIMA, SUM_STRETCH, Extent, Spec
from ..problem import ALIGNMENT, Layout, Problem, ceil_div, round_up
from ..runtime.launch import Integer, Launch
from ..types import ElementKind
from .arguments import NIBBLE_CODINGS, Located, extent_of, launch_of, matrix_argument, size_argument, spec_fields
from .config import Config, tile_count
from .epilogue import Results, final_results
from .pointer import PointerSpec, loop_arguments
from .staging import SPLIT_PARTS, MainLoop, Staged, line_scales, multiplicands

_MAXIMA_LINES, _MAXIMA_DEPTH = 32, 128
_RESCUE = Config("pointer", 64, 64, 16, warps=4, stages=2)


@dataclass(frozen=True)
class PackSpec(Spec):
    round_tf32: bool = False
    low_first: bool = False  # of f16x3's parts


def maxima_launch(problem: Problem, staged: Staged) -> Launch:
    x, (scales, place) = staged.source, line_scales(problem, staged.read)
    outer, batch = problem.outer if scales.outer_stride else 1, problem.batch if scales.batch_stride else 1
    stretch = round_up(ceil_div(x.depth, MAXIMA), _MAXIMA_DEPTH)
    extent = Extent(
        size_argument(x.rows, 1 if x.k_major else 4),
        Integer(MAXIMA),
        size_argument(x.depth, 4 if x.k_major else 1),
        Integer(batch),
        Integer(outer),
    )
    source, target = matrix_argument(Located(x.layout, x.place)), matrix_argument(Located(scales, place))
    spec = PointerSpec(_MAXIMA_LINES, 1, pdl=problem.device.has_pdl, tile_k=_MAXIMA_DEPTH)
    blocks = outer * batch * ceil_div(x.rows, _MAXIMA_LINES) * MAXIMA
    return launch_of(
        problem.device,
        "passes.maxima",
        (source, target, extent, Integer(stretch, _MAXIMA_DEPTH), spec),
        blocks,
        warps=4,
    )


def sum_rows_launch(problem: Problem, source: Located, depth: int, target: Located, whole: bool) -> Launch:
    """The sums of each row's stretches, or of the `whole` of it."""
    along_k, vector = source.layout.col_stride == 1, source.layout.vector
    stretch = Integer(depth) if whole else Integer(SUM_STRETCH.value, SUM_STRETCH.value)
    count, tile_m = (1, 16) if whole else (ceil_div(depth, SUM_STRETCH.value), 128)
    rows, depths = size_argument(problem.m, 1 if along_k else vector), size_argument(depth, vector if along_k else 1)
    extent = Extent(rows, Integer(count), depths, Integer(1), Integer(1))
    spec = PointerSpec(tile_m, 1, **spec_fields(problem, False), tile_k=256 if whole else SUM_STRETCH.value)
    arguments = matrix_argument(source), matrix_argument(target), extent, stretch, spec
    return launch_of(problem.device, "passes.sum_rows", arguments, count * ceil_div(problem.m, tile_m), warps=4)


def pack_launch(problem: Problem, staged: Staged) -> Launch:
    x, copy = staged.source, staged.read
    source, target, place, rows, columns = x.layout, copy.layout, copy.place, x.rows, x.depth
    coding = NIBBLE_CODINGS[x.kind] if x.kind.packing > copy.kind.packing else 0
    if coding:  # a byte becomes two, which the kernel writes as one int16
        target = Layout(torch.int16, target.row_stride // 2, 1, target.batch_stride // 2, target.outer_stride // 2)
    if not copy.k_major:
        source, target, rows, columns = source.transposed, target.transposed, columns, rows
    size, vector = source.dtype.itemsize, ALIGNMENT // target.dtype.itemsize
    in_parts = x.kind is ElementKind.F32_STRICT and copy.kind is not x.kind
    plane_stride = Integer(copy.depth, vector) if in_parts else None
    scales = (
        matrix_argument(Located(*line_scales(problem, copy))) if in_parts and copy.kind is ElementKind.F16 else None
    )
    if in_parts and not scales and x.name == "a":  # it holds its parts smallest first: see `lowering.parts_problem`
        plane_stride = Integer(-copy.depth, vector)
        place = place.shifted((SPLIT_PARTS - 1) * copy.depth * target.dtype.itemsize)

    transposes = source.col_stride != 1
    tile_m, tile_n = (64, max(64, 128 // size)) if transposes else (32, 128) if scales else (32 // size, 256)
    outer, batch = problem.outer if target.outer_stride else 1, problem.batch if target.batch_stride else 1
    sizes = size_argument(rows, vector if transposes else 1), size_argument(columns, ALIGNMENT // size)
    arguments = (
        matrix_argument(Located(source, x.place), coding=coding),
        matrix_argument(Located(target, place)),
        Extent(*sizes, Integer(round_up(columns, vector), vector), Integer(batch), Integer(outer)),
        plane_stride,
        scales,
        PackSpec(
            tile_m,
            tile_n,
            pdl=problem.device.has_pdl,
            round_tf32=staged.round_tf32,
            low_first=bool(scales) and x.name == "a",
        ),
    )
    blocks = outer * batch * ceil_div(rows, tile_m) * ceil_div(columns, tile_n)
    return launch_of(problem.device, "passes.pack", arguments, blocks, warps=4)


def reduce_launch(problem: Problem, partials: Results, slices: int) -> Launch:
    """Add the slices of a split K, and apply the epilogue."""
    tile_m, tile_n = (1, 256) if problem.n > 64 else (8, 32)  # small, so that a small result spreads over the GPU
    results = final_results(problem)
    vector = next(size for size in (4, 2, 1) if not problem.gated or problem.width % size == 0)
    spec = PointerSpec(tile_m, tile_n, **spec_fields(problem, results.gated), col_vector=vector)
    extent = extent_of(problem, results.d, results.width)
    arguments = (matrix_argument(partials.operands["d"]), Integer(slices), None, None, extent, results.epilogue(), spec)
    blocks = problem.batch * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    return launch_of(problem.device, "passes.reduce", arguments, blocks, warps=2)


def rescue_launch(problem: Problem, partials: Results) -> Launch:
    """Apply the epilogue to split f32's sums, with an IEEE product in place of any that is NaN."""
    a, b = multiplicands(problem)
    results = final_results(problem)
    *inputs, extent, spec = loop_arguments(MainLoop(problem, _RESCUE, Staged(a, a), Staged(b, b)), results, True)
    arguments = (matrix_argument(partials.operands["d"]), 1, *inputs, extent, results.epilogue(), spec)
    blocks = tile_count(problem, _RESCUE)
    return launch_of(problem.device, "passes.reduce", arguments, blocks, warps=_RESCUE.warps, stages=_RESCUE.stages)
