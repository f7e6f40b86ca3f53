"""Addressing one matrix or group through a TMA descriptor of shape (outer, batch, slow, fast)."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..addressing import select_matrix
from ..parameters import RAGGED_ROWS, Matrix, Work
from . import primitives
from .pipeline import LOCK, barrier


class Origin(NamedTuple):
    """The element (slow, fast) of the matrix is at (outer, batch, first + slow, fast)."""

    outer: Any
    batch: Any
    first: Any


@gluon.jit
def corner(origin: Origin, slow: gl.tensor, fast: gl.tensor) -> gl.tuple:
    return origin.outer, origin.batch, origin.first + slow, fast


@gluon.jit
def tensor_origin(descriptor: tma.tensor_descriptor, work: Work, end: gl.tensor, ragged: gl.constexpr) -> Origin:
    """The work's matrix in a tensor. If `ragged`, TMA clips it at the slow coordinate `end`.

    A ragged descriptor has RAGGED_ROWS rows. Each step of its batch coordinate moves them one row on, and its outer
    coordinate moves them RAGGED_ROWS back (by a stride that wraps round 64 bits). They then end where the group does.
    """
    if ragged:
        return Origin(RAGGED_ROWS, end, RAGGED_ROWS - end)
    elif descriptor is None:
        return Origin(work.outer, work.batch, 0)
    else:
        # A matrix that all batches share has a single entry.
        return Origin(_at_most(work.outer, descriptor.shape[0] - 1), _at_most(work.batch, descriptor.shape[1] - 1), 0)


@gluon.jit
def of_part(descriptor: tma.tensor_descriptor, later: gl.tuple, work: Work) -> gl.tuple:
    """The descriptor of the part that holds the work's batch, and the origin there."""
    batch = work.batch
    for index in gl.static_range(len(later)):
        if work.batch >= later[index].first:
            descriptor = later[index].address
            batch = work.batch - later[index].first
    return descriptor, Origin(0, batch, 0)


@gluon.jit
def _at_most(index: gl.tensor, last: gl.tensor) -> gl.tensor:
    """Unsigned, so that the compiler can drop it for an index of 0."""
    return gl.minimum(index.to(gl.uint32), last.to(gl.uint32)).to(gl.int32)


@gluon.jit
def array_origin(
    descriptor: tma.tensor_descriptor, base: gl.tensor, matrix: Matrix, work: Work, lines: gl.tensor
) -> Origin:
    """The work's matrix in a pointer array, through a descriptor that `fits` it.

    The outer and batch coordinates reach any address from `base`, in steps of 2^34 and 16 bytes. They put the
    descriptor's last row on the matrix's last, so one descriptor serves all matrices whose rows are alike.
    """
    first = descriptor.shape[2] - lines
    start = select_matrix(matrix, work).address - first.to(gl.int64) * descriptor.strides[2]
    distance = start.to(gl.int64) - base.to(gl.int64)
    mask: gl.constexpr = RAGGED_ROWS - 1
    return Origin((distance >> 34).to(gl.int32) & mask, (distance >> 4).to(gl.int32) & mask, first)


@gluon.jit
def fits(
    descriptor: tma.tensor_descriptor, matrix: Matrix, work: Work, lines: gl.tensor, length: gl.tensor
) -> gl.tensor:
    alike = (descriptor.strides[2] == _leading(matrix, work)) & (descriptor.shape[3] == length)
    return alike & (descriptor.shape[2] >= lines)


@gluon.jit
def describe(
    old: tma.tensor_descriptor,
    base: gl.tensor,
    matrix: Matrix,
    work: Work,
    lines: gl.tensor,
    length: gl.tensor,
    block: gl.constexpr,
) -> tma.tensor_descriptor:
    """A descriptor that fits, written to the block's scratch memory over the last one that this caller made."""
    base = base.to(gl.pointer_type(old.dtype))
    shape = [old.shape[0], old.shape[1], gl.maximum(lines, RAGGED_ROWS), gl.maximum(length, 1)]
    leading = _leading(matrix, work)
    primitives.lock(barrier(LOCK, 0))  # Triton builds every role's in the same shared memory
    made = tma.make_tensor_descriptor(base, shape, [old.strides[0], old.strides[1], leading, 1], block, old.layout)
    primitives.unlock(barrier(LOCK, 0))
    return made


@gluon.jit
def _leading(matrix: Matrix, work: Work) -> gl.tensor:
    one = select_matrix(matrix, work)
    return one.row_stride if matrix.col_stride == 1 else one.col_stride
