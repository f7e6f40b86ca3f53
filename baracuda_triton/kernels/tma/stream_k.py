"""Stream-K: the steps of the first tiles are shared out evenly, so that no wave leaves SMs idle.

A cluster takes its share from the last tile to the first. So a part that does not end its tile comes first, and goes to
the workspace; the part that ends the tile comes last, and takes in the others in a fixed order. A block thus waits only
for blocks that started before it, and those wait for nothing until they have written.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..parameters import Extent, Work
from ..schedule import ceil_div, locate
from . import primitives


@gluon.jit
def first_piece(first: gl.tensor, stride: gl.tensor, extent: Extent, spec: gl.constexpr) -> gl.tensor:
    """Where a cluster's range of tiles begins: the shared ones count as strides before its first whole one."""
    start, end, steps = _share(extent, spec)
    pieces = gl.where(end > start, (end - 1) // steps + 1 - start // steps, 0)
    return extent.stream_k.tiles + first - pieces * stride


@gluon.jit
def locate_piece(
    tile: gl.tensor, count: gl.tensor, cursor: gl.tuple, extent: Extent, lanes: gl.tensor, spec: gl.constexpr
) -> gl.tuple:
    """`locate`, for the cluster's `count`th piece of work."""
    if spec.stream_k:
        start, end, steps = _share(extent, spec)
        shared = tile < extent.stream_k.tiles
        tile = gl.where(shared, (end - 1) // steps - count, tile)
        k = gl.where(shared, gl.maximum(start - tile * steps, 0) * spec.tile_k, 0)
        stop = gl.where(shared, gl.minimum(end - tile * steps, steps) * spec.tile_k, extent.k)
        x, cursor = locate(tile, cursor, extent, lanes, spec)
        return Work(x.outer, x.batch, x.row, x.col, k, x.rows, x.cols, gl.minimum(stop, extent.k) - k, x.live), cursor
    else:
        return locate(tile, cursor, extent, lanes, spec)


@gluon.jit
def hand_over(acc: gl.tensor, extent: Extent, part: gl.tensor, spec: gl.constexpr) -> None:
    slot = _slot(0, extent, part, spec)
    primitives.spill(acc, slot, spec.mma_n, spec.padded_n)
    primitives.raise_flag(slot)


@gluon.jit
def resumed(zeros: gl.tensor, work: Work, extent: Extent, spec: gl.constexpr) -> gl.tensor:
    """In ping-pong a tile has at most two parts, and the second starts from the first while it waits for its turn."""
    if work.k > 0:
        slot = _slot(1, extent, 0, spec)
        primitives.take_flag(slot)
        zeros = primitives.restore(zeros, slot, spec.mma_n, spec.padded_n, False)
    return zeros


@gluon.jit
def with_earlier_parts(acc: gl.tensor, work: Work, extent: Extent, part: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """The farthest first: it alone was not its block's last work."""
    share = extent.stream_k.steps
    for back in range((work.k // spec.tile_k + share - 1) // share, 0, -1):
        slot = _slot(back, extent, part, spec)
        primitives.take_flag(slot)
        acc = primitives.restore(acc, slot, spec.mma_n, spec.padded_n, True)
    return acc


@gluon.jit
def _share(extent: Extent, spec: gl.constexpr) -> gl.tuple:
    """The range of the cluster's steps, among all those that are shared; and the steps in a tile."""
    steps = ceil_div(extent.k, spec.tile_k)
    start = gl.program_id(0) // spec.cluster_size * extent.stream_k.steps
    return start, gl.minimum(start + extent.stream_k.steps, extent.stream_k.tiles * steps), steps


@gluon.jit
def _slot(back: gl.tensor, extent: Extent, part: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """This warp's place in the workspace, or that of its like so many clusters back."""
    group = (gl.program_id(0) - back * spec.cluster_size) * spec.parts + part
    aligned = (extent.stream_k.slots.to(gl.int64) + 127) // 128 * 128
    return aligned + (4 * group + primitives.warp_index() % 4) * spec.slot_bytes
