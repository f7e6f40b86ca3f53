"""Addressing a tile through a TMA descriptor of shape (outer, batch, slow, fast)."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..addressing import select_matrix
from ..parameters import RAGGED_ROWS, Matrix, Work
from .layouts import shared_layout


@gluon.jit
def coordinates(
    descriptor: tma.tensor_descriptor,
    work: Work,
    slow: gl.tensor,
    slow_left: gl.tensor,
    fast: gl.tensor,
    ragged: gl.constexpr,
) -> gl.tuple:
    """Where the element (slow, fast) of the work's matrix is.

    A ragged descriptor has RAGGED_ROWS rows. Each step of its batch coordinate moves them one row on, and its outer
    coordinate moves them RAGGED_ROWS back (by a stride that wraps round 64 bits). They then end where the group does,
    and TMA clips the tile there.
    """
    if ragged:
        return RAGGED_ROWS, slow + slow_left, RAGGED_ROWS - slow_left, fast
    else:
        # A matrix that all batches share has a single entry.
        outer = gl.minimum(work.outer, descriptor.shape[0] - 1)
        return outer, gl.minimum(work.batch, descriptor.shape[1] - 1), slow, fast


@gluon.jit
def describe(
    matrix: Matrix, work: Work, lines: gl.tensor, leading_is_row: gl.constexpr, block: gl.constexpr
) -> tma.tensor_descriptor:
    """A descriptor for one K-contiguous matrix of a table, written to the block's scratch memory."""
    one = select_matrix(matrix, work)
    leading = one.row_stride if leading_is_row else one.col_stride
    layout: gl.constexpr = shared_layout(block, one.address.dtype.element_ty)
    shape = [1, 1, lines, gl.maximum(work.depth, 1)]
    return tma.make_tensor_descriptor(one.address, shape, [leading, leading, leading, 1], block, layout)
