"""The warp that fills the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..addressing import up_column
from ..dependent_launch import admit_next_kernel, await_previous_kernel
from ..parameters import Extent, Pipeline, Table, Work
from ..schedule import ceil_div, first_cursor, locate
from .renamed import async_load
from .ring import advance, place_of
from .tiles import tiles_and_lanes
from .windows import corner, describe, fits, table_window, tensor_window


@gluon.jit
def produce(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    table: Table,
    extent: Extent,
    lead: gl.tensor,
    pipeline: Pipeline,
    spec: gl.constexpr,
) -> None:
    """The next kernel is let in when `lead` steps are left to load."""
    tiles, lanes = tiles_and_lanes(extent, 1, spec)
    cursor = first_cursor()
    position = 0
    stage, phase = place_of(position, spec)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work, cursor = locate(tile, cursor, extent, lanes, spec)
        if table is None:
            a_window = tensor_window(a, work, work.k + work.depth, spec.grouping == "depth")
            b_window = tensor_window(b, work, work.k + work.depth, spec.grouping == "depth")
        else:
            rows, cols = work.row + work.rows, (work.col + work.cols) * spec.halves
            if not (fits(a, table.a, work, rows, work.depth) & fits(b, table.b, work, cols, work.depth)):
                # The last tile's loads must have finished with the descriptors that are about to be overwritten.
                for earlier in range(gl.maximum(position - spec.stages, 0), position):
                    used, parity = place_of(earlier, spec)
                    mbarrier.wait(pipeline.full.index(used), parity)
                a = describe(a, table.origin, table.a, work, rows, work.depth, gl.constexpr(spec.a_block))
                b = describe(b, table.origin, table.b, work, cols, work.depth, gl.constexpr(spec.b_block))
            a_window = table_window(a, table.origin, table.a, work, rows)
            b_window = table_window(b, table.origin, table.b, work, cols)
        steps = ceil_div(work.depth, spec.tile_k)
        admit_at = gl.where(tiles - tile <= gl.num_programs(0), gl.maximum(steps - 1 - lead, 0), -1)
        for step in range(steps):
            mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
            if position == 0:
                await_previous_kernel(spec)  # as late as can be: all that the first load needs is worked out
            _fill((a, a_window), (b, b_window), work, work.k + step * spec.tile_k, pipeline, stage, spec)
            if step == admit_at:
                admit_next_kernel(spec)
            stage, phase = advance(stage, phase, spec)
            position += 1


@gluon.jit
def _fill(
    a: gl.tuple, b: gl.tuple, work: Work, k: gl.tensor, pipeline: Pipeline, stage: gl.tensor, spec: gl.constexpr
) -> None:
    """`a` and `b` are each a descriptor and a window."""
    landed = pipeline.full.index(stage)
    tall_bits: gl.constexpr = spec.parts * spec.tall * pipeline.tall.dtype.primitive_bitwidth // spec.b_packing
    wide_bits: gl.constexpr = spec.wide_boxes * spec.wide_box * pipeline.wide.dtype.primitive_bitwidth
    mbarrier.expect(landed, (tall_bits + wide_bits) * spec.tile_k // 8)

    wide = pipeline.wide.index(stage)
    axis: gl.constexpr = 2 if (spec.a_along_k if spec.swap else spec.b_along_k) else 3
    for box in gl.static_range(gl.constexpr(spec.wide_boxes)):
        target = wide if spec.wide_box == spec.wide else wide.slice(box * spec.wide_box, spec.wide_box, axis)
        skipped = box * spec.wide_box
        if spec.swap:
            _load(a, work.row + skipped, k, target, landed, spec.a_along_k)
        elif spec.gated and 2 * box >= spec.wide_boxes:
            _load(b, up_column(work) + (skipped - spec.tile_width), k, target, landed, spec.b_along_k)
        else:
            _load(b, work.col + skipped, k, target, landed, spec.b_along_k)
    for part in gl.static_range(gl.constexpr(spec.parts)):
        target = pipeline.tall.index(stage * spec.parts + part)
        if spec.swap:
            _load(b, work.col + part * spec.tall, k // spec.b_packing, target, landed, spec.b_along_k)
        else:
            _load(a, work.row + part * spec.tall, k, target, landed, spec.a_along_k)


@gluon.jit
def _load(
    source: gl.tuple,
    line: gl.tensor,
    k: gl.tensor,
    target: gl.shared_memory_descriptor,
    landed: gl.shared_memory_descriptor,
    along_k: gl.constexpr,
) -> None:
    """Lines of the next group do no harm: they reach only results that are not stored."""
    descriptor, window = source
    async_load(descriptor, corner(window, line, k) if along_k else corner(window, k, line), landed, target)
