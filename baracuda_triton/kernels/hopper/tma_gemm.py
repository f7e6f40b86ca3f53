"""The persistent kernel: shared memory is set out, and each warp is given its role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..dependent_launch import prefetch
from ..parameters import Epilogue, Extent, HeadStart, Matrix, Pipeline, Table
from .consumer import consume
from .layouts import shared_layout
from .producer import produce


@gluon.jit
def tma_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    table: Table,
    scales: Matrix,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    head_start: HeadStart,
    spec: gl.constexpr,
) -> None:
    """`descriptors` has one for each of the epilogue's outputs, or None where TMA cannot store it."""
    prefetch(head_start)
    a_ring = _buffers(spec.stages * (1 if spec.swap else spec.parts), gl.constexpr(spec.a_stage), a.dtype)
    b_ring = _buffers(spec.stages * (spec.parts if spec.swap else 1), gl.constexpr(spec.b_stage), b.dtype)
    staging = _buffers(
        2 * spec.consumers, gl.constexpr(spec.d_block), epilogue.outputs[0].matrix.address.dtype.element_ty
    )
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
                (consume, (table, scales, extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (produce, (a, b, table, extent, head_start.lead, pipeline, spec)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (table, scales, extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (consume, (table, scales, extent, epilogue, descriptors, pipeline, staging, 1, spec)),
                (produce, (a, b, table, extent, head_start.lead, pipeline, spec)),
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
