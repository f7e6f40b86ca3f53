"""How the TMA kernel's tensors lie in shared memory and in registers, and which part of a tile each holds."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addressing import shifted
from ..parameters import Work


@gluon.constexpr_function
def shared_layout(block: list[int], dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), dtype)


@gluon.constexpr_function
def accumulator_layout(spec: Any, dtype: gl.dtype) -> gl.NVMMADistributedLayout | gl.BlockedLayout:
    if spec.ieee:
        # A thread loads four values at once: along K, or else from four neighbouring lines.
        return gl.BlockedLayout([1 if spec.a_k_major else 4, 1 if spec.b_k_major else 4], [16, 2], [1, 4], [1, 0])
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.padded_n, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def operand_layout(spec: Any, dtype: gl.dtype, packing: int) -> gl.DotOperandLayout:
    """The M-side operand in registers, or the bytes that each hold `packing` of its values."""
    return gl.DotOperandLayout(0, accumulator_layout(spec, dtype), 32 // dtype.primitive_bitwidth // packing)


@gluon.constexpr_function
def row_layout(cols: int, vector: int) -> gl.BlockedLayout:
    """Neighbouring threads hold neighbouring vectors of a row."""
    across = min(32, cols // vector)
    return gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def share_of(work: Work, consumer: gl.tensor, spec: gl.constexpr) -> Work:
    offset = 0 if spec.pingpong else consumer * spec.mma_m
    return shifted(work, 0 if spec.swap else offset, offset if spec.swap else 0)


@gluon.jit
def subtile_of(work: Work, index: gl.tensor, spec: gl.constexpr) -> Work:
    return shifted(work, index * spec.subtile if spec.swap else 0, 0 if spec.swap else index * spec.subtile)
