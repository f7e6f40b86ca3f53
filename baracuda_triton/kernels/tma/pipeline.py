"""What the producer and the consumers share: layouts, places in the ring of stages, and the block's tiles."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..parameters import Extent
from ..pdl import wait_for_previous
from ..schedule import LANES, count_tiles

# These calls were renamed among the Triton versions that we support.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def shared_layout(block: list[int], dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), dtype)


@gluon.constexpr_function
def accumulator_layout(spec: Any, dtype: gl.dtype) -> gl.NVMMADistributedLayout | gl.BlockedLayout:
    if spec.ieee:
        # A thread loads four values at once: along K, or else from four neighbouring lines.
        return gl.BlockedLayout([1 if spec.a_k_major else 4, 1 if spec.b_k_major else 4], [4, 8], [4, 1], [1, 0])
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


@gluon.constexpr_function
def lanes_layout(lanes: int, warps: int) -> gl.BlockedLayout:
    """Every warp holds all the lanes, so that a search for a group needs no barrier."""
    return gl.BlockedLayout([lanes // 32], [32], [warps], [0])


@gluon.jit
def place_of(position: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The stage that a block's `position`th step uses, and the parity of that round."""
    return position % spec.stages, position // spec.stages & 1


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The next place, without a division."""
    wraps = stage == spec.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def tiles_and_lanes(extent: Extent, warps: gl.constexpr, spec: gl.constexpr) -> gl.tuple:
    """The number of tiles, and lanes for `locate`. Each search resumes the last, so a group for each thread will do."""
    if spec.grouping != "none":
        wait_for_previous(spec)  # which may be writing the groups' sizes
    tiles = count_tiles(extent, gl.arange(0, LANES, lanes_layout(LANES, warps)), spec)
    return tiles, gl.arange(0, 32, lanes_layout(32, warps))
