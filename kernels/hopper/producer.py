"""The warp that fills the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..addressing import up_column
from ..dependent_launch import await_previous_kernel
from ..parameters import Extent, Pipeline, Work
from ..schedule import LANES, ceil_div, count_tiles, first_cursor, locate
from .layouts import lanes_layout
from .renamed import async_load
from .ring import advance, place_of
from .windows import coordinates, describe


@gluon.jit
def produce(a: gl.base_value, b: gl.base_value, extent: Extent, pipeline: Pipeline, spec: gl.constexpr) -> None:
    """For a table of groups, each tile's descriptors are made here."""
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
            a_tiles = describe(a, work, work.row + work.rows, True, gl.constexpr(spec.a_block))
            b_tiles = describe(b, work, (work.col + work.cols) * spec.halves, False, gl.constexpr(spec.b_block))
        else:
            a_tiles, b_tiles = a, b
        for step in range(ceil_div(work.depth, spec.tile_k)):
            mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
            _fill(a_tiles, b_tiles, work, step * spec.tile_k, pipeline, stage, spec)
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
        skipped = box * spec.wide_box
        if spec.swap:
            _load(a, work, work.row + skipped, done, target, landed, spec.a_along_k, spec)
        else:
            col = up_column(work) if spec.gated and box else work.col + skipped
            _load(b, work, col, done, target, landed, spec.b_along_k, spec)
    for part in gl.static_range(gl.constexpr(spec.parts)):
        target = pipeline.tall.index(stage * spec.parts + part)
        if spec.swap:
            _load(b, work, work.col + part * spec.tall, done, target, landed, spec.b_along_k, spec)
        else:
            _load(a, work, work.row + part * spec.tall, done, target, landed, spec.a_along_k, spec)


@gluon.jit
def _load(
    descriptor: tma.tensor_descriptor,
    work: Work,
    line: gl.tensor,
    done: gl.tensor,
    target: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    along_k: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    if along_k:
        # Lines of the next group do no harm: they reach only results that are not stored.
        at = coordinates(descriptor, work, line, 0, work.k + done, False)
    else:
        at = coordinates(descriptor, work, work.k + done, work.depth - done, line, spec.grouping == "depth")
    async_load(descriptor, at, landed, target)
