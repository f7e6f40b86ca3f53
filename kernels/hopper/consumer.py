"""The warp groups that multiply the stages, and write the results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..addressing import shifted
from ..dependent_launch import await_previous_kernel
from ..parameters import Epilogue, Extent, Pipeline
from ..schedule import LANES, ceil_div, count_tiles, first_cursor, locate
from .layouts import lanes_layout, sums_layout
from .output import write_part
from .ring import advance, place_of


@gluon.jit
def consume(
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
    lanes = gl.arange(0, LANES, lanes_layout(LANES, 4))
    cursor = first_cursor()
    position = 0
    count = 0
    stores = 0
    await_previous_kernel(spec)
    for tile in range(gl.program_id(0), count_tiles(extent, lanes, spec), gl.num_programs(0)):
        work, cursor = locate(tile, cursor, extent, lanes, spec)
        steps = ceil_div(work.depth, spec.tile_k)
        if not spec.pingpong or count % 2 == consumer:
            if spec.pingpong:
                # Barriers count phases modulo 2, so nobody may wait for a stage a whole round early.
                mbarrier.wait(pipeline.turn.index(consumer), (count // 2 & 1) ^ (1 - consumer))
            sums = _multiply(pipeline, position, steps, part, consumer, spec)
            share = shifted(work, 0 if spec.swap else part * spec.tall, part * spec.tall if spec.swap else 0)
            stores = write_part(sums, epilogue, descriptors, share, staging, stores, consumer, spec)
        position += steps
        count += 1
    tma.store_wait(0)


@gluon.jit
def _multiply(
    pipeline: Pipeline,
    first: gl.tensor,
    steps: gl.tensor,
    part: gl.constexpr,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    zeros = gl.full((spec.tall, spec.wide), 0, gl.float32, sums_layout(spec, pipeline.wide.dtype))
    sums = zeros if spec.promote else warpgroup_mma_init(zeros)
    stage, phase = place_of(first, spec)
    previous = 0  # not `stage`: Triton carries a variable round a loop only if it sees its value change
    for step in range(steps):
        mbarrier.wait(pipeline.full.index(stage), phase)
        tall = _as_operand(
            pipeline.tall.index(stage * spec.parts + part), spec.b_along_k if spec.swap else spec.a_along_k
        )
        wide = _as_operand(pipeline.wide.index(stage), not (spec.a_along_k if spec.swap else spec.b_along_k))
        if spec.promote:
            product = warpgroup_mma_wait(0, (warpgroup_mma(tall, wide, zeros, use_acc=False, is_async=True),))
            mbarrier.arrive(pipeline.empty.index(stage))
            sums += product
        else:
            # One product stays in flight, so it is the stage before that comes free.
            sums = warpgroup_mma_init(warpgroup_mma_wait(1, (warpgroup_mma(tall, wide, sums, is_async=True),)))
            mbarrier.arrive(pipeline.empty.index(previous), pred=step > 0)
        previous = stage
        stage, phase = advance(stage, phase, spec)
    if spec.pingpong:
        mbarrier.arrive(pipeline.turn.index(1 - consumer))
    if not spec.promote:
        sums = warpgroup_mma_wait(0, (sums,))
        mbarrier.arrive(pipeline.empty.index(previous), pred=steps > 0)
    # Integers are compiled as fp8, whose instruction Triton knows in every width, and the instruction then replaced.
    return sums.to(gl.int32, bitcast=True) if spec.accumulator == "int32" else sums


@gluon.jit
def _as_operand(tile: gl.shared_memory_descriptor, as_stored: gl.constexpr) -> gl.shared_memory_descriptor:
    matrix = tile.reshape((tile.shape[2], tile.shape[3]))
    return matrix if as_stored else matrix.permute((1, 0))
