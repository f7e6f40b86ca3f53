"""What every role needs before it can walk the block's tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..dependent_launch import await_previous_kernel
from ..parameters import Extent
from ..schedule import LANES, count_tiles
from .layouts import lanes_layout


@gluon.jit
def tiles_and_lanes(extent: Extent, warps: gl.constexpr, spec: gl.constexpr) -> gl.tuple:
    """The number of tiles, and lanes for `locate`. Each search resumes the last, so a group for each thread will do."""
    if spec.grouping != "none":
        await_previous_kernel(spec)  # which may be writing the groups' sizes
    tiles = count_tiles(extent, gl.arange(0, LANES, lanes_layout(LANES, warps)), spec)
    return tiles, gl.arange(0, 32, lanes_layout(32, warps))
