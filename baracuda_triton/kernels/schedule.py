"""Which tile a block works on: equal batches, slices of K and uneven groups, for both main loops."""

import triton
import triton.language as tl

from .addressing import shifted
from .parameters import Extent, Work

LANES = tl.constexpr(256)  # groups looked at in one step
_RASTER_ROWS = tl.constexpr(2048)  # rows of D that run together, so that they share their operands in L2
# Where L2 holds as much either way, raster groups are this many tiles high: blocks that start together lie together,
# and are up to a quarter faster when they form a square.
_NEIGHBOURS = tl.constexpr(4)


@triton.jit
def ceil_div(size: tl.tensor, step: tl.constexpr) -> tl.tensor:
    """Unlike `tl.cdiv`, right up to 2^31 - 1."""
    return ((size.to(tl.uint32) + (step - 1)) // step).to(tl.int32)


@triton.jit
def count_tiles(extent: Extent, lanes: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.single:
        return _tiles_in(extent.m, extent.n, spec)
    elif spec.grouping == "none" or spec.grouping == "depth":
        return extent.outer * extent.batch * _tiles_in(extent.m, extent.n, spec)
    else:
        tiles = 0
        for first in tl.range(0, extent.batch + 1, LANES):
            tiles += tl.sum(_group_tiles(first + lanes, extent, spec))
        return tiles


@triton.jit
def first_cursor() -> tl.tuple:
    """Where `locate` resumes its search: a group, and the number of tiles before it."""
    group = 0
    return group, group


@triton.jit
def locate(tile: tl.tensor, cursor: tl.tuple, extent: Extent, lanes: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This block's work in a cluster's tile, and the cursor for any later tile."""
    outer = 0
    live = True
    if spec.single:
        batch = 0
        index = tile
    elif spec.side_by_side:
        batch = 0
        outer, index = _divide(tile, extent.batch * _tiles_in(extent.m, extent.n, spec))
    elif spec.grouping == "none" or spec.grouping == "depth":
        per_batch = _tiles_in(extent.m, extent.n, spec)
        matrix, index = _divide(tile, per_batch)
        outer, batch = _divide(matrix, extent.batch)
    else:
        batch, index, cursor = _find_group(tile, cursor, extent, lanes, spec)
    row, col, k, rows, cols, depth = _bounds(batch, extent, spec)
    if spec.grouping == "rows" or spec.grouping == "columns":
        live = batch < extent.batch
        depth *= live.to(tl.int32)
        batch = tl.minimum(batch, extent.batch - 1)
    block_m, block_n, block_k = place_in_cluster(spec)
    if extent.k_slice is not None:
        k = (block_k if spec.cluster_k > 1 else outer) * extent.k_slice
        depth = tl.maximum(tl.minimum(extent.k_slice, depth - k), 0)
    if spec.side_by_side:
        tiles_across = ceil_div(cols, spec.cluster_n * spec.tile_width)
        down, across = _place(index, rows, extent.batch * tiles_across * (spec.cluster_n * spec.tile_width), spec)
        batch, across = _divide(across, tiles_across)
    else:
        down, across = _place(index, rows, cols, spec)
    down, across = (
        (down * spec.cluster_m + block_m) * spec.tile_m,
        (across * spec.cluster_n + block_n) * spec.tile_width,
    )
    if spec.overlap_edges:
        # The last tile moves back over its neighbour: lines outside the tensor cost more than lines inside.
        down = tl.minimum(down, ceil_div(tl.maximum(rows - spec.tile_m, 0), 16) * 16)
        across = tl.minimum(across, ceil_div(tl.maximum(cols - spec.tile_width, 0), 16) * 16)
    return shifted(Work(outer, batch, row, col, k, rows, cols, depth, live), down, across), cursor


@triton.jit
def place_in_cluster(spec: tl.constexpr) -> tl.tuple:
    """This block's index along M, N and K."""
    rank = tl.program_id(0) % spec.cluster_size
    return rank % spec.cluster_m, rank // spec.cluster_m % spec.cluster_n, rank // (spec.cluster_m * spec.cluster_n)


@triton.jit
def _tiles_in(rows: tl.tensor, cols: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return ceil_div(rows, spec.cluster_m * spec.tile_m) * ceil_div(cols, spec.cluster_n * spec.tile_width)


@triton.jit
def _place(index: tl.tensor, rows: tl.tensor, cols: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The row and column of a matrix's `index`th tile. Tiles run down a raster group of rows, then across it."""
    tiles_down, tiles_across = (
        ceil_div(rows, spec.cluster_m * spec.tile_m),
        ceil_div(cols, spec.cluster_n * spec.tile_width),
    )
    narrow = (tiles_across * spec.cluster_n <= 16) | (tiles_down * tiles_across <= 256 // spec.cluster_size)
    height = tl.where(
        narrow,
        max(_NEIGHBOURS // spec.cluster_m, 1),
        _RASTER_ROWS // (spec.cluster_m * spec.tile_m),
    )
    height = tl.minimum(tiles_down, height)
    per_group = height * tiles_across
    groups_done, index = _divide(index, per_group)
    across, down = _divide(index, tl.minimum(tiles_down - groups_done * height, height))
    return groups_done * height + down, across


@triton.jit
def _divide(count: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Quotient and remainder. A division takes over a hundred cycles, and most of these give 0."""
    quotient = tl.cast(0, tl.int32)
    if count >= size:
        quotient = (tl.cast(count, tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, count - quotient * size


@triton.jit
def _find_group(tile: tl.tensor, cursor: tl.tuple, extent: Extent, lanes: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    first, before = cursor
    counts = _group_tiles(first + lanes, extent, spec)
    total = tl.sum(counts)
    while tile >= before + total:
        before += total
        first += lanes.shape[0]
        counts = _group_tiles(first + lanes, extent, spec)
        total = tl.sum(counts)
    passed = before + tl.cumsum(counts, 0) <= tile
    return first + tl.sum(passed.to(tl.int32)), tile - before - tl.sum(counts * passed.to(tl.int32)), (first, before)


@triton.jit
def _group_tiles(group: tl.tensor, extent: Extent, spec: tl.constexpr) -> tl.tensor:
    _, _, _, rows, cols, _ = _bounds(group, extent, spec)
    return _tiles_in(rows, cols, spec)


@triton.jit
def _bounds(group: tl.tensor, extent: Extent, spec: tl.constexpr) -> tl.tuple:
    """A group's first row, column and k, and its size along each. `group` may be a vector."""
    row = 0
    col = 0
    k = 0
    rows = extent.m
    cols = extent.n
    depth = extent.k
    if spec.grouping == "rows":
        row, rows = _span(group, extent, extent.m)
    elif spec.grouping == "columns":
        col, cols = _span(group, extent, extent.n)
    elif spec.grouping == "depth":
        k, depth = _span(group, extent, extent.k)
    elif spec.grouping == "table":
        rows = _group_size(group, extent, 0)
        cols = _group_size(group, extent, 1) // spec.halves
        # Dividing and multiplying tells the compiler that whole vectors can be moved.
        cols = cols // extent.n_multiple * extent.n_multiple
        depth = _group_size(group, extent, 2) // extent.k_multiple * extent.k_multiple
    return row, col, k, rows, cols, depth


@triton.jit
def _span(group: tl.tensor, extent: Extent, total: tl.tensor) -> tl.tuple:
    """Start and length, kept inside the tensor whatever the offsets say. One more group covers what they leave."""
    start = tl.load(extent.groups + group - 1, mask=(group > 0) & (group <= extent.batch), other=0)
    end = tl.load(extent.groups + group, mask=group < extent.batch, other=0)
    end = tl.where(group == extent.batch, total, tl.minimum(end, total))
    start = tl.minimum(tl.maximum(start, 0), total)
    return start, tl.maximum(end, start) - start


@triton.jit
def _group_size(group: tl.tensor, extent: Extent, which: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.load(extent.groups + 3 * group.to(tl.int64) + which, mask=group < extent.batch, other=0), 0)
