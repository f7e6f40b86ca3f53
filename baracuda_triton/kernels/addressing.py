"""Turning a matrix and a tile into pointers."""

import triton
import triton.language as tl

from .parameters import FROM_ARRAY, Matrix, View, Work


@triton.jit
def select_matrix(matrix: Matrix, work: Work) -> View:
    """The one matrix of a batch or pointer array that `work` belongs to."""
    if len(matrix.later) > 0:
        address, batch, row_stride = matrix.address, work.batch, matrix.row_stride
        for index in tl.static_range(len(matrix.later)):
            reached = work.batch >= matrix.later[index].first
            address = tl.where(reached, matrix.later[index].address, address)
            batch = tl.where(reached, work.batch - matrix.later[index].first, batch)
            if not is_zero(matrix.later[index].row_stride):
                row_stride = tl.where(reached, matrix.later[index].row_stride, row_stride)
        return View(address + batch.to(tl.int64) * matrix.batch_stride, row_stride, matrix.col_stride)
    elif not matrix.in_array:
        address = matrix.address + work.outer.to(tl.int64) * matrix.outer_stride
        address += work.batch.to(tl.int64) * matrix.batch_stride
        return View(address, matrix.row_stride, matrix.col_stride)
    else:
        address = tl.load(matrix.address.to(tl.pointer_type(tl.int64)) + work.batch).to(matrix.address.dtype)
        address = tl.multiple_of(address, matrix.vector * matrix.address.dtype.element_ty.primitive_bitwidth // 8)
        leading = tl.load(matrix.leading + work.batch) // matrix.vector * matrix.vector
        if matrix.row_stride == FROM_ARRAY:
            return View(address, leading, matrix.col_stride)
        else:
            return View(address, matrix.row_stride, leading)


@triton.jit
def pointers(matrix: View, row: tl.tensor, col: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Pointers to the elements (row + i, col + j).

    The corner takes 64 bits. Offsets from it take the width of the strides, which the host widens where needed.
    """
    corner = matrix.address + row.to(tl.int64) * matrix.row_stride + col.to(tl.int64) * matrix.col_stride
    return corner + (i * matrix.row_stride + j * matrix.col_stride)


@triton.jit
def store_tile(matrix: Matrix, values: tl.tensor, work: Work, up: tl.constexpr, i: tl.tensor, j: tl.tensor) -> None:
    """Write the part of `values` that lies inside the work's matrix: in its up half, if `up`."""
    target = pointers(select_matrix(matrix, work), work.row, up_column(work) if up else work.col, i, j)
    tl.store(target, values, mask=(i < work.rows) & (j < work.cols))


@triton.jit
def shifted(work: Work, down: tl.tensor, across: tl.tensor) -> Work:
    """The same work, seen from further down and across."""
    row, col, rows, cols = work.row + down, work.col + across, work.rows - down, work.cols - across
    return Work(work.outer, work.batch, row, col, work.k, rows, cols, work.depth, work.live)


@triton.jit
def up_column(work: Work) -> tl.tensor:
    """In a gated product, the column of the up half that pairs with the tile's first gate column."""
    return 2 * work.col + work.cols


@triton.jit
def up_distance(matrix: Matrix) -> tl.tensor:
    """Elements from a matrix to an up half that lies apart. Multiplying tells the compiler that both are aligned."""
    size: tl.constexpr = matrix.address.dtype.element_ty.primitive_bitwidth // 8
    return (matrix.up.to(tl.int64) - matrix.address.to(tl.int64)) // 16 * (16 // size)


@triton.jit
def with_up_half(view: View, distance: tl.tensor, index: tl.tensor, spec: tl.constexpr) -> View:
    """With an address for each column of a tile."""
    return View(view.address + index // spec.tile_width * distance, view.row_stride, view.col_stride)


@triton.jit
def tile_columns(index: tl.tensor, work: Work, spec: tl.constexpr) -> tl.tuple:
    """For each column of a tile of B: its distance from the first, and whether to load it."""
    j, inside = tile_lines(index % spec.tile_width, work.cols, spec.col_vector, spec)
    if spec.gated and not spec.up_apart:
        j += (index // spec.tile_width).to(tl.int64) * (up_column(work) - work.col)
    return j, inside


@triton.jit
def tile_lines(index: tl.tensor, count: tl.tensor, vector: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """Which rows or columns to load in place of `index`, and whether to. Those past `count` reach no stored result."""
    if spec.clamps_lines and vector == 1:
        # Few are outside. Repeating the last costs less than a mask, which takes two instructions a load.
        return tl.minimum(index, count - 1), index >= 0
    else:
        # Reading to the end of a vector keeps loads wide.
        return index, index < (tl.minimum(count, index.shape[0]) + (vector - 1)) // vector * vector


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and right halves of a tile."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.constexpr_function
def is_zero(argument: object) -> bool:
    """Whether it is compiled in as 0."""
    return isinstance(argument, int) and argument == 0
