"""The warp that fills the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..addressing import up_column
from ..dependent_launch import await_previous_kernel
from ..parameters import Extent, Matrix, Pipeline, Work
from ..schedule import LANES, ceil_div, count_tiles, first_cursor, locate
from .layouts import lanes_layout
from .renamed import async_load
from .ring import advance, place_of
from .windows import coordinates, describe


@gluon.jit
def produce(a_tiles: tma.tensor_descriptor, b_tiles: tma.tensor_descriptor, a: Matrix, b: Matrix, extent: Extent, pipeline: Pipeline, spec: gl.constexpr) -> None:
    """Tables of groups come with no descriptors: each tile's are made from `a` and `b`."""
    lanes = gl.arange(0, LANES, lanes_layout(LANES, 1))
    cursor = first_cursor()
    position = 0
    stage, phase = place_of(position, spec)
    await_previous_kernel(spec)
    for tile in range(gl.program_id(0), count_tiles(extent, lanes, spec), gl.num_programs(0)):
        work, cursor = locate(tile, cursor, extent, lanes, spec)
        if spec.grouping == "table":
            # The last tile's loads must have finished with the descriptors that are about to be overwritten.
            for earlier in range(gl.maximum(position - spec.stages, 0), position):
                used, parity = place_of(earlier, spec)
                mbarrier.wait(pipeline.full.index(used), parity)
            a_made = describe(a, work, work.row + work.rows, True, gl.constexpr(spec.a_block))
            b_made = describe(b, work, (work.col + work.cols) * spec.halves, False, gl.constexpr(spec.b_block))
        for step in range(ceil_div(work.depth, spec.tile_k)):
            mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
            _fill(a_made if spec.grouping == "table" else a_tiles, b_made if spec.grouping == "table" else b_tiles, work, step * spec.tile_k, pipeline, stage, spec)
            stage, phase = advance(stage, phase, spec)
            position += 1


@gluon.jit
def _fill(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    work: Work,
    done: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    spec: gl.constexpr,
) -> None:
    landed = pipeline.full.index(stage)
    lines: gl.constexpr = spec.parts * spec.tall + spec.wide_boxes * spec.wide_box
    mbarrier.expect(landed, lines * spec.tile_k * a.dtype.primitive_bitwidth // 8)

    wide = pipeline.wide.index(stage)
    axis: gl.constexpr = 2 if (spec.a_along_k if spec.swap else spec.b_along_k) else 3
    for box in gl.static_range(gl.constexpr(spec.wide_boxes)):
        target = wide if spec.wide_box == spec.wide else wide.slice(box * spec.wide_box, spec.wide_box, axis)
        if spec.swap:
            _load_a(a, work, box * spec.wide_box, done, target, landed, spec)
        else:
            _load_b(b, work, up_column(work) if spec.gated and box else work.col + box * spec.wide_box, done, target, landed, spec)
    for part in gl.static_range(gl.constexpr(spec.parts)):
        tall = pipeline.tall.index(stage * spec.parts + part)
        if spec.swap:
            _load_b(b, work, work.col + part * spec.tall, done, tall, landed, spec)
        else:
            _load_a(a, work, part * spec.tall, done, tall, landed, spec)


@gluon.jit
def _load_a(
    a: tma.tensor_descriptor,
    work: Work,
    down: gl.constexpr,
    done: gl.tensor,
    target: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    spec: gl.constexpr,
) -> None:
    if spec.a_along_k:
        # Rows of the next group do no harm: they reach only results that are not stored.
        at = coordinates(a, work, work.row + down, 0, work.k + done, False)
    else:
        at = coordinates(a, work, work.k + done, work.depth - done, work.row + down, spec.grouping == "depth")
    async_load(a, at, landed, target)


@gluon.jit
def _load_b(
    b: tma.tensor_descriptor,
    work: Work,
    col: gl.tensor,
    done: gl.tensor,
    target: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    spec: gl.constexpr,
) -> None:
    if spec.b_along_k:
        at = coordinates(b, work, col, 0, work.k + done, False)
    else:
        at = coordinates(b, work, work.k + done, work.depth - done, col, spec.grouping == "depth")
    async_load(b, at, landed, target)
