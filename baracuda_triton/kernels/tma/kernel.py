"""The persistent, warp-specialised kernel, and the consumer warp groups that take its tiles from the ring to memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..gluon_helpers import sync_warps
from ..parameters import Epilogue, Extent, Matrix, Pdl, Pipeline, PointerArrays, Work
from ..pdl import prefetch, wait_for_previous
from ..schedule import ceil_div, first_cursor, locate
from . import primitives
from .addend import load_addends
from .descriptors import array_origin, describe, fits, of_part, tensor_origin
from .layouts import accumulator_layout, share_of, shared_layout
from .main_loop import consume_tile
from .pipeline import TURN, barrier, own_tiles, set_up_barriers, wait_for_barriers
from .producer import produce
from .store import early_vectors, write_part, write_sum_of_slices

_PRODUCER_REGISTERS = gl.constexpr(40)


@gluon.jit
def tma_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    later_b: gl.tuple,
    c: gl.tuple,
    arrays: PointerArrays,
    scales: Matrix,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    later_d: gl.tuple,
    sums: Matrix,
    pdl: Pdl,
    spec: gl.constexpr,
) -> None:
    """`descriptors` has one for each of the epilogue's outputs, or None where TMA cannot store it; `c` has C's, if TMA
    loads that. `later_b` and `later_d` are the further `Part`s, and `sums` takes the partial sums of A's rows."""
    lhs = _buffers(spec.stages * spec.parts, gl.constexpr(spec.lhs_stage), b.dtype if spec.swap else a.dtype)
    rhs = _buffers(spec.rhs_buffers, gl.constexpr(spec.rhs_stage), a.dtype if spec.swap else b.dtype)
    stand_in = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    stored: gl.constexpr = epilogue.outputs[0].matrix.address.dtype.element_ty
    staging = lhs if spec.by_rows else _buffers(2 * spec.consumers, gl.constexpr(spec.d_block), stored)
    c_buffers: gl.constexpr = spec.consumers * spec.c_stages * spec.c_halves
    addends = _buffers(c_buffers, gl.constexpr(spec.d_block), c[0].dtype) if c_buffers > 0 else lhs
    pipeline = Pipeline(lhs, rhs, addends, staging, stand_in)

    warp = primitives.warp_index()
    producer: gl.constexpr = 4 * spec.consumers
    if warp >= producer:
        primitives.become_producer(_PRODUCER_REGISTERS)
        if warp == producer:
            primitives.join_cluster(spec.cluster_size)
            produce(a, b, later_b, arrays, extent, pdl.lead, pipeline, spec)
        else:
            set_up_barriers(spec)
            primitives.join_cluster(spec.cluster_size)
            prefetch(pdl, spec.threads - 32)
            primitives.wait_for_cluster(spec.cluster_size)
            if c_buffers > 0 and warp <= producer + spec.consumers:
                load_addends(c, extent, pipeline, warp - producer - 1, spec)
    else:
        consumer = warp // 4 if spec.consumers > 1 else 0
        primitives.join_cluster(spec.cluster_size)
        primitives.become_consumer(consumer, 232 if spec.consumers > 1 else 216)
        consume(arrays, scales, extent, epilogue, descriptors, later_d, sums, pipeline, consumer, spec)
    # To Triton the roles are alternatives, so it would let one reuse another's memory.
    lhs._keep_alive()
    rhs._keep_alive()
    addends._keep_alive()
    staging._keep_alive()


@gluon.jit
def _buffers(count: gl.constexpr, block: gl.constexpr, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [count, 1, 1, block[2], block[3]], shared_layout(block, dtype))


@gluon.jit
def consume(
    arrays: PointerArrays,
    scales: Matrix,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    later_d: gl.tuple,
    sums: Matrix,
    pipeline: Pipeline,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """Work on this consumer's part of every tile of the block; in ping-pong, on the whole of every other tile."""
    wait_for_barriers(False, spec)
    first, tiles, stride, lanes = own_tiles(extent, spec)
    cursor = first_cursor()
    position = 0
    count = 0
    stores = 0
    for tile in range(first, tiles, stride):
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
                    sync_warps()
                    if spec.consumers == 1:
                        descriptors = _described(descriptors[0], arrays, epilogue, work, spec)
                    elif consumer == 0:  # each call has a place of its own in global memory
                        primitives.keep_apart()
                        descriptors = _described(descriptors[0], arrays, epilogue, work, spec)
                    else:
                        descriptors = _described(descriptors[0], arrays, epilogue, work, spec)
                origin = array_origin(descriptors[0], arrays.base, epilogue.outputs[0].matrix, work, rows)
            targets = descriptors
            if len(later_d) > 0:
                target, origin = of_part(descriptors[0], later_d, work)
                targets = (target,)
            share = share_of(work, consumer, spec)
            zeros = gl.full((spec.mma_m, spec.padded_n), 0, gl.float32, accumulator_layout(spec, pipeline.rhs.dtype))
            vectors = early_vectors(zeros, epilogue, share, spec) if spec.early_vectors else None
            if spec.pingpong:
                # Barriers count phases modulo 2, so nobody may wait for a stage a whole round early.
                primitives.wait(barrier(TURN, consumer), (count // 2 & 1) ^ (1 - consumer))
            acc = consume_tile(zeros, pipeline, scales, sums, share, position, consumer, spec)
            if spec.cluster_k > 1:
                write_sum_of_slices(acc, epilogue, targets, origin, share, pipeline, consumer, spec)
            else:
                stores = write_part(acc, vectors, epilogue, targets, origin, share, pipeline, stores, consumer, spec)
        position += ceil_div(work.depth, spec.tile_k)
        count += 1
    tma.store_wait(0)


@gluon.jit
def _described(
    old: tma.tensor_descriptor, arrays: PointerArrays, epilogue: Epilogue, work: Work, spec: gl.constexpr
) -> gl.tuple:
    rows, cols = work.row + work.rows, work.col + work.cols
    return (describe(old, arrays.base, epilogue.outputs[0].matrix, work, rows, cols, gl.constexpr(spec.d_block)),)
