"""The warp that fills the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..addressing import up_column
from ..parameters import Extent, Pipeline, PointerArrays, Work
from ..pdl import launch_dependents, wait_for_previous
from ..schedule import ceil_div, first_cursor, locate, place_in_cluster
from . import primitives
from .descriptors import array_origin, corner, describe, fits, of_part, tensor_origin
from .pipeline import (
    EMPTY,
    FULL,
    advance,
    barrier,
    block_at,
    loads_stage,
    own_tiles,
    place_of,
    rhs_of,
    wait_for_barriers,
)


@gluon.jit
def produce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    later_b: gl.tuple,
    arrays: PointerArrays,
    extent: Extent,
    lead: gl.tensor,
    pipeline: Pipeline,
    spec: gl.constexpr,
) -> None:
    """Dependents may launch when `lead` steps are left to load."""
    first, tiles, stride, lanes = own_tiles(extent, spec)
    if arrays is not None:
        wait_for_barriers(True, spec)
    cursor = first_cursor()
    position = 0
    stage, phase = place_of(position, spec)
    for tile in range(first, tiles, stride):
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
                    primitives.wait(barrier(FULL, used), parity)
                a = describe(a, arrays.base, arrays.a, work, rows, work.depth, gl.constexpr(spec.a_block))
                b = describe(b, arrays.base, arrays.b, work, cols, work.depth, gl.constexpr(spec.b_block))
            a_origin = array_origin(a, arrays.base, arrays.a, work, rows)
            b_origin = array_origin(b, arrays.base, arrays.b, work, cols)
        b_source = of_part(b, later_b, work) if spec.side_by_side else (b, b_origin)
        up_source = (later_b[0].address, b_origin) if spec.up_apart else b_source
        steps = ceil_div(work.depth, spec.tile_k)
        signal_at = gl.where(tiles - tile <= stride, gl.maximum(steps - 1 - lead, 0), -1)
        for step in range(steps):
            if position >= spec.stages:
                primitives.wait(barrier(EMPTY, stage), phase ^ 1)
            elif position == 0:  # as late as can be: all that the first load needs is worked out
                if arrays is None:
                    wait_for_barriers(True, spec)
                primitives.wait_for_cluster(spec.cluster_m * spec.cluster_n)
                wait_for_previous(spec)
            _fill((a, a_origin), b_source, up_source, work, work.k + step * spec.tile_k, pipeline, stage, spec)
            if step == signal_at:
                launch_dependents(spec)
            stage, phase = advance(stage, phase, spec)
            position += 1
    if spec.multicasts:  # other blocks signal this one's barriers, so it must outlast their main loops
        for _ in range(gl.where(position > 0, spec.stages, 0)):  # with no steps, they may not even be set up
            primitives.wait(barrier(EMPTY, stage), phase ^ 1)
            stage, phase = advance(stage, phase, spec)


@gluon.jit
def _fill(
    a: gl.tuple,
    b: gl.tuple,
    up: gl.tuple,
    work: Work,
    k: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """`a`, `b` and B's `up` half are each a descriptor and an origin."""
    landed = barrier(FULL, stage)
    lhs_bits: gl.constexpr = spec.parts * spec.mma_m * pipeline.lhs.dtype.primitive_bitwidth // spec.b_packing
    rhs_bits: gl.constexpr = spec.rhs_boxes * spec.rhs_box * pipeline.rhs.dtype.primitive_bitwidth
    primitives.expect(landed, (lhs_bits + rhs_bits) * spec.tile_k // 8)
    block_m, block_n, block_k = place_in_cluster(spec)
    loads_a, loads_b = loads_stage(stage, spec)
    if loads_b:
        primitives.route_loads(landed, _mask(spec.cluster_m, 1), block_at(0, block_n, block_k, spec))
        if spec.swap:
            _load_lhs(b, work.col, k // spec.b_packing, pipeline, stage, spec.b_k_major, spec)
        else:
            _load_rhs(b, work.col, up, work.col if spec.up_apart else up_column(work), k, pipeline, stage, spec)
    if loads_a:
        primitives.route_loads(landed, _mask(spec.cluster_n, spec.cluster_m), block_at(block_m, 0, block_k, spec))
        if spec.swap:
            _load_rhs(a, work.row, a, 0, k, pipeline, stage, spec)
        else:
            _load_lhs(a, work.row, k, pipeline, stage, spec.a_k_major, spec)


@gluon.constexpr_function
def _mask(blocks: int, stride: int) -> int:
    return sum(1 << index * stride for index in range(blocks))


@gluon.jit
def _load_lhs(
    source: gl.tuple,
    line: gl.tensor,
    k: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    k_major: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    for part in gl.static_range(0, gl.constexpr(spec.parts), gl.constexpr(spec.lhs_lines // spec.mma_m)):
        load_box(source, line + part * spec.mma_m, k, pipeline.lhs.index(stage * spec.parts + part), pipeline, k_major)


@gluon.jit
def _load_rhs(
    source: gl.tuple,
    line: gl.tensor,
    up_source: gl.tuple,
    up: gl.tensor,
    k: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """With gating, the second half of the boxes start at the line `up` of `up_source`."""
    rhs = rhs_of(pipeline, stage, spec)
    for start in gl.static_range(0, gl.constexpr(spec.mma_n), gl.constexpr(spec.rhs_lines)):
        target = rhs.slice(start, spec.rhs_box, 2 if spec.rhs_k_major else 3) if spec.rhs_box < spec.padded_n else rhs
        if spec.gated and start >= spec.tile_width:
            load_box(up_source, up + (start - spec.tile_width), k, target, pipeline, spec.rhs_k_major)
        else:
            load_box(source, line + start, k, target, pipeline, spec.rhs_k_major)


@gluon.jit
def load_box(
    source: gl.tuple,
    line: gl.tensor,
    k: gl.tensor,
    target: gl.shared_memory_descriptor,
    pipeline: Pipeline,
    k_major: gl.constexpr,
) -> None:
    """Rows or columns of the next group do no harm: they reach only results that are not stored."""
    descriptor, origin = source
    slow, fast = (line, k) if k_major else (k, line)
    width: gl.constexpr = descriptor.block_shape[3]
    for column in gl.static_range(0, gl.constexpr(target.shape[3]), width):
        box = target.slice(column, width, 3) if width < target.shape[3] else target
        primitives.load(descriptor, corner(origin, slow, fast + column), box, pipeline.stand_in)
