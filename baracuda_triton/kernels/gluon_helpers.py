"""What both Gluon kernels use: index tensors, and the calls that were renamed among the Triton versions we support."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def indices(tile: gl.tensor) -> gl.tuple:
    return indices_in(tile.shape[0], tile.shape[1], gl.constexpr(tile.type.layout))


@gluon.jit
def indices_in(rows: gl.constexpr, cols: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    return gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None], gl.arange(0, cols, gl.SliceLayout(0, layout))[
        None, :
    ]


@gluon.jit
def lanes(count: gl.constexpr, warps: gl.constexpr) -> gl.tensor:
    """Every warp holds all the lanes, so that a search for a group needs no barrier."""
    return gl.arange(0, count, gl.BlockedLayout([count // 32], [32], [warps], [0]))
