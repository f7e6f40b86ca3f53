"""The persistent, warp-specialised kernel, and the consumer warp groups that take its tiles from the ring to memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..addressing import shifted
from ..parameters import Epilogue, Extent, Matrix, Pdl, Pipeline, PointerArrays
from ..pdl import prefetch, wait_for_previous
from ..schedule import ceil_div, first_cursor, locate
from .descriptors import array_origin, describe, fits, tensor_origin
from .main_loop import consume_tile
from .pipeline import accumulator_layout, barrier, shared_layout, tiles_and_lanes
from .producer import produce
from .store import early_vectors, write_part


@gluon.jit
def tma_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    arrays: PointerArrays,
    scales: Matrix,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    pdl: Pdl,
    spec: gl.constexpr,
) -> None:
    """`descriptors` has one for each of the epilogue's outputs, or None where TMA cannot store it."""
    prefetch(pdl)
    a_ring = _buffers(spec.stages * (1 if spec.swap else spec.parts), gl.constexpr(spec.a_stage), a.dtype)
    b_ring = _buffers(spec.stages * (spec.parts if spec.swap else 1), gl.constexpr(spec.b_stage), b.dtype)
    stored: gl.constexpr = epilogue.outputs[0].matrix.address.dtype.element_ty
    staging = _buffers(2 * spec.consumers, gl.constexpr(spec.d_block), stored)
    full = _barriers(spec.stages, 1)
    empty = _barriers(spec.stages, spec.parts)
    # Memory that is never used goes to something else, which a barrier set up there would corrupt.
    turn = _barriers(2, 1) if spec.pingpong else full
    pipeline = Pipeline(b_ring if spec.swap else a_ring, a_ring if spec.swap else b_ring, full, empty, turn)
    fence_async_shared()

    # The first role runs on the kernel's own four warps, and gets the registers that the others leave.
    if spec.consumers == 1:
        gl.warp_specialize(
            [
                (consume, (arrays, scales, extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (produce, (a, b, arrays, extent, pdl.lead, pipeline, spec)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (arrays, scales, extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (consume, (arrays, scales, extent, epilogue, descriptors, pipeline, staging, 1, spec)),
                (produce, (a, b, arrays, extent, pdl.lead, pipeline, spec)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


@gluon.jit
def _buffers(count: gl.constexpr, block: gl.constexpr, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [count, 1, 1, block[2], block[3]], shared_layout(block, dtype))


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=arrivals)
    return barriers


@gluon.jit
def consume(
    arrays: PointerArrays,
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
            wait_for_previous(spec)
        if not spec.pingpong or count % 2 == consumer:
            rows, cols = work.row + work.rows, work.col + work.cols
            if arrays is None or descriptors[0] is None:
                origin = tensor_origin(None, work, rows, spec.grouping == "rows")
            else:
                if not fits(descriptors[0], epilogue.outputs[0].matrix, work, rows, cols):
                    tma.store_wait(0)  # for the descriptor that is about to be overwritten
                    barrier()
                    block: gl.constexpr = gl.constexpr(spec.d_block)
                    descriptors = (
                        describe(descriptors[0], arrays.base, epilogue.outputs[0].matrix, work, rows, cols, block),
                    )
                origin = array_origin(descriptors[0], arrays.base, epilogue.outputs[0].matrix, work, rows)
            share = shifted(work, 0 if spec.swap else part * spec.mma_m, part * spec.mma_m if spec.swap else 0)
            zeros = gl.full((spec.mma_m, spec.padded_n), 0, gl.float32, accumulator_layout(spec, pipeline.rhs.dtype))
            vectors = early_vectors(zeros, epilogue, share, spec) if spec.early_vectors else None
            if spec.pingpong:
                # Barriers count phases modulo 2, so nobody may wait for a stage a whole round early.
                mbarrier.wait(pipeline.turn.index(consumer), (count // 2 & 1) ^ (1 - consumer))
            acc = consume_tile(zeros, pipeline, scales, share, position, consumer, spec)
            stores = write_part(acc, vectors, epilogue, descriptors, origin, share, staging, stores, consumer, spec)
        position += ceil_div(work.depth, spec.tile_k)
        count += 1
    tma.store_wait(0)
