"""The persistent kernel: shared memory is set out, and each warp is given its role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..parameters import Epilogue, Extent, Pipeline
from .consumer import consume
from .layouts import shared_layout
from .producer import produce


@gluon.jit
def tma_gemm(
    a: gl.base_value,
    b: gl.base_value,
    extent: Extent,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    spec: gl.constexpr,
) -> None:
    """`a` and `b` are descriptors, or the matrices of a table.

    `descriptors` has one for D and one for each half of the preactivation, or None where TMA cannot store.
    """
    a_type: gl.constexpr = a.address.dtype.element_ty if spec.grouping == "table" else a.dtype
    b_type: gl.constexpr = b.address.dtype.element_ty if spec.grouping == "table" else b.dtype
    a_ring = _buffers(spec.stages * (1 if spec.swap else spec.parts), gl.constexpr(spec.a_stage), a_type)
    b_ring = _buffers(spec.stages * (spec.parts if spec.swap else 1), gl.constexpr(spec.b_stage), b_type)
    staging = _buffers(2 * spec.consumers, gl.constexpr(spec.d_block), epilogue.d.address.dtype.element_ty)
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
                (consume, (extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (produce, (a, b, extent, pipeline, spec)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (extent, epilogue, descriptors, pipeline, staging, 0, spec)),
                (consume, (extent, epilogue, descriptors, pipeline, staging, 1, spec)),
                (produce, (a, b, extent, pipeline, spec)),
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
