"""The warp groups that take a block's tiles from the ring to memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..addressing import shifted
from ..dependent_launch import await_previous_kernel
from ..parameters import Epilogue, Extent, Matrix, Pipeline, Table
from ..schedule import ceil_div, first_cursor, locate
from .layouts import sums_layout
from .main_loop import multiply
from .output import early_vectors, write_part
from .renamed import barrier
from .tiles import tiles_and_lanes
from .windows import describe, fits, table_window, tensor_window


@gluon.jit
def consume(
    table: Table,
    scales: Matrix,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    pipeline: Pipeline,
    staging: gl.shared_memory_descriptor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    """Work on this consumer's part of every tile of the block; in ping-pong, on the whole of every other tile."""
    part: gl.constexpr = 0 if spec.pingpong else consumer
    tiles, lanes = tiles_and_lanes(extent, 4, spec)
    cursor = first_cursor()
    position = 0
    count = 0
    stores = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work, cursor = locate(tile, cursor, extent, lanes, spec)
        if count == 0:
            await_previous_kernel(spec)
        if not spec.pingpong or count % 2 == consumer:
            rows, cols = work.row + work.rows, work.col + work.cols
            if table is None or descriptors[0] is None:
                window = tensor_window(None, work, rows, spec.grouping == "rows")
            else:
                if not fits(descriptors[0], epilogue.outputs[0].matrix, work, rows, cols):
                    tma.store_wait(0)  # for the descriptor that is about to be overwritten
                    barrier()
                    block: gl.constexpr = gl.constexpr(spec.d_block)
                    descriptors = (
                        describe(descriptors[0], table.origin, epilogue.outputs[0].matrix, work, rows, cols, block),
                    )
                window = table_window(descriptors[0], table.origin, epilogue.outputs[0].matrix, work, rows)
            share = shifted(work, 0 if spec.swap else part * spec.tall, part * spec.tall if spec.swap else 0)
            zeros = gl.full((spec.tall, spec.wide), 0, gl.float32, sums_layout(spec, pipeline.wide.dtype))
            vectors = early_vectors(zeros, epilogue, share, spec) if spec.early_vectors else None
            if spec.pingpong:
                # Barriers count phases modulo 2, so nobody may wait for a stage a whole round early.
                mbarrier.wait(pipeline.turn.index(consumer), (count // 2 & 1) ^ (1 - consumer))
            sums = multiply(zeros, pipeline, scales, share, position, consumer, spec)
            stores = write_part(sums, vectors, epilogue, descriptors, window, share, staging, stores, consumer, spec)
        position += ceil_div(work.depth, spec.tile_k)
        count += 1
    tma.store_wait(0)
