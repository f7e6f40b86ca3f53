"""The warp that fills the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..addressing import up_column
from ..parameters import Extent, Pipeline, PointerArrays, Work
from ..pdl import launch_dependents, wait_for_previous
from ..schedule import ceil_div, first_cursor, locate
from .descriptors import array_origin, corner, describe, fits, tensor_origin
from .pipeline import advance, async_load, place_of, tiles_and_lanes


@gluon.jit
def produce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    arrays: PointerArrays,
    extent: Extent,
    lead: gl.tensor,
    pipeline: Pipeline,
    spec: gl.constexpr,
) -> None:
    """Dependents may launch when `lead` steps are left to load."""
    tiles, lanes = tiles_and_lanes(extent, 1, spec)
    cursor = first_cursor()
    position = 0
    stage, phase = place_of(position, spec)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work, cursor = locate(tile, cursor, extent, lanes, spec)
        if arrays is None:
            a_origin = tensor_origin(a, work, work.k + work.depth, spec.grouping == "depth")
            b_origin = tensor_origin(b, work, work.k + work.depth, spec.grouping == "depth")
        else:
            rows, cols = work.row + work.rows, (work.col + work.cols) * spec.halves
            if not (fits(a, arrays.a, work, rows, work.depth) & fits(b, arrays.b, work, cols, work.depth)):
                # The last tile's loads must have finished with the descriptors that are about to be overwritten.
                for earlier in range(gl.maximum(position - spec.stages, 0), position):
                    used, parity = place_of(earlier, spec)
                    mbarrier.wait(pipeline.full.index(used), parity)
                a = describe(a, arrays.base, arrays.a, work, rows, work.depth, gl.constexpr(spec.a_block))
                b = describe(b, arrays.base, arrays.b, work, cols, work.depth, gl.constexpr(spec.b_block))
            a_origin = array_origin(a, arrays.base, arrays.a, work, rows)
            b_origin = array_origin(b, arrays.base, arrays.b, work, cols)
        steps = ceil_div(work.depth, spec.tile_k)
        signal_at = gl.where(tiles - tile <= gl.num_programs(0), gl.maximum(steps - 1 - lead, 0), -1)
        for step in range(steps):
            mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
            if position == 0:
                wait_for_previous(spec)  # as late as can be: all that the first load needs is worked out
            _fill((a, a_origin), (b, b_origin), work, work.k + step * spec.tile_k, pipeline, stage, spec)
            if step == signal_at:
                launch_dependents(spec)
            stage, phase = advance(stage, phase, spec)
            position += 1


@gluon.jit
def _fill(
    a: gl.tuple, b: gl.tuple, work: Work, k: gl.tensor, pipeline: Pipeline, stage: gl.tensor, spec: gl.constexpr
) -> None:
    """`a` and `b` are each a descriptor and an origin."""
    landed = pipeline.full.index(stage)
    lhs_bits: gl.constexpr = spec.parts * spec.mma_m * pipeline.lhs.dtype.primitive_bitwidth // spec.b_packing
    rhs_bits: gl.constexpr = spec.rhs_boxes * spec.rhs_box * pipeline.rhs.dtype.primitive_bitwidth
    mbarrier.expect(landed, (lhs_bits + rhs_bits) * spec.tile_k // 8)

    rhs = pipeline.rhs.index(stage)
    axis: gl.constexpr = 2 if (spec.a_k_major if spec.swap else spec.b_k_major) else 3
    for box in gl.static_range(gl.constexpr(spec.rhs_boxes)):
        target = rhs if spec.rhs_box == spec.padded_n else rhs.slice(box * spec.rhs_box, spec.rhs_box, axis)
        skipped = box * spec.rhs_box
        if spec.swap:
            _load(a, work.row + skipped, k, target, landed, spec.a_k_major)
        elif spec.gated and 2 * box >= spec.rhs_boxes:
            _load(b, up_column(work) + (skipped - spec.tile_width), k, target, landed, spec.b_k_major)
        else:
            _load(b, work.col + skipped, k, target, landed, spec.b_k_major)
    for part in gl.static_range(gl.constexpr(spec.parts)):
        target = pipeline.lhs.index(stage * spec.parts + part)
        if spec.swap:
            _load(b, work.col + part * spec.mma_m, k // spec.b_packing, target, landed, spec.b_k_major)
        else:
            _load(a, work.row + part * spec.mma_m, k, target, landed, spec.a_k_major)


@gluon.jit
def _load(
    source: gl.tuple,
    line: gl.tensor,
    k: gl.tensor,
    target: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    k_major: gl.constexpr,
) -> None:
    """Rows or columns of the next group do no harm: they reach only results that are not stored."""
    descriptor, origin = source
    async_load(descriptor, corner(origin, line, k) if k_major else corner(origin, k, line), landed, target)
