"""Operands named by where they lie, for memory that need not be a tensor of the right shape."""

from typing import NamedTuple

import torch

# A tensor stands for its first element; None and 0 are null.
Pointer = torch.Tensor | int | None


class MatrixRef(NamedTuple):
    """A matrix that is read. `rows` and `columns` count values; the two strides count stored elements.

    The leading dimension separates rows, or columns where the plan's layout makes the matrix column-major.
    """

    address: Pointer
    rows: int
    columns: int
    leading_dimension: int
    batch_stride: int = 0


class MatrixMut(MatrixRef):
    """A matrix that may be written."""

    __slots__ = ()


class VectorRef(NamedTuple):
    """Contiguous values that are read: a bias, or scales."""

    address: Pointer
    length: int
    batch_stride: int = 0


class Workspace(NamedTuple):
    """Scratch memory that a run borrows. Its contents do not matter, before or after."""

    address: Pointer = None
    nbytes: int = 0
