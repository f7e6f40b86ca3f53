"""Storing rows that start anywhere. Each is shifted in shared memory to lie as it will in D, within 16 bytes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addressing import pointers, select_matrix
from ..gluon_helpers import indices, indices_in, sync_warps
from ..parameters import Matrix, View, Work
from . import primitives
from .layouts import row_layout


@gluon.jit
def store_by_rows(values: gl.tensor, matrix: Matrix, work: Work, buffer: gl.tensor, swap: gl.constexpr) -> None:
    size: gl.constexpr = values.dtype.primitive_bitwidth // 8
    vector: gl.constexpr = 16 // size
    rows: gl.constexpr = values.shape[0]
    cols: gl.constexpr = values.shape[1]
    pitch: gl.constexpr = cols * size + 16
    view, length = select_matrix(matrix, work), gl.minimum(work.cols, cols)
    i, j = indices(values)
    sync_warps()
    # Rows that are 16 apart start alike. Split so, a thread's addresses are a few registers plus constants.
    near_i, near_j = (i % 16, j % 64) if swap else (i % 64, j % 8)
    near = _row(view, work, buffer, near_i, size, cols)[1] + near_j * size
    primitives.put(near, (i - near_i) * pitch + (j - near_j) * size, values)
    sync_warps()

    height: gl.constexpr = min(rows, 16)
    i, j = indices_in(height, cols // vector, row_layout(cols // vector, 1))
    target, source, head = _row(view, work, buffer, i, size, cols)
    col = head + j * vector
    _copy_rows(target + col, source + col * size, i, col + vector <= length, view, work, rows, pitch, 16)

    # What lies before the first whole vector and after the last is one vector's worth; at D's edge, up to two.
    i, j = indices_in(height, vector, row_layout(vector, 1))
    target, source, head = _row(view, work, buffer, i, size, cols)
    in_vectors = gl.maximum(length - head, 0) // vector * vector
    for first in range(0, gl.where(length < cols, 2 * vector, vector), vector):
        single = first + j + gl.where(first + j < head, 0, in_vectors)
        _copy_rows(target + single, source + single * size, i, single < length, view, work, rows, pitch, size)


@gluon.jit
def _copy_rows(
    target: gl.tensor,
    source: gl.tensor,
    i: gl.tensor,
    wanted: gl.tensor,
    matrix: View,
    work: Work,
    rows: gl.constexpr,
    pitch: gl.constexpr,
    nbytes: gl.constexpr,
) -> None:
    """The first 16 rows, and those below them."""
    for below in gl.static_range(0, rows, 16):
        primitives.copy_out(target, source + below * pitch, wanted & (i < work.rows - below), nbytes)
        target += 16 * matrix.row_stride


@gluon.jit
def _row(matrix: View, work: Work, buffer: gl.tensor, i: gl.tensor, size: gl.constexpr, cols: gl.constexpr) -> gl.tuple:
    """Where each row starts in D and in the buffer, and its elements before the first boundary."""
    start = pointers(matrix, work.row, work.col, i, 0)
    past = start.to(gl.int64).to(gl.int32) & 15
    return start, buffer + i * (cols * size + 16) + past, (-past & 15) // size
