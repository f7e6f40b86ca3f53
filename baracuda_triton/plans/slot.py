"""What a product expects of one of its operands."""

from typing import NamedTuple

import torch

from ..problem import ALIGNMENT, Operand
from ..vocabulary.kinds import ElementKind


class Slot(NamedTuple):
    """A matrix stored as `lines` (its rows, or its columns), each of `length` contiguous elements."""

    name: str
    dtype: torch.dtype
    rows: int
    columns: int
    column_major: bool = False
    vector: bool = False  # one line, which stands for every row or every column of the product
    packed: ElementKind | None = None  # the kind of a 4-bit or 1-bit A or B

    @property
    def stored_shape(self) -> tuple[int, int]:
        """(lines, length)"""
        rows, columns = self.rows, self.columns
        if self.packed and self.name == "a":
            columns = -(-columns // self.packed.packing)
        elif self.packed:
            rows = -(-rows // self.packed.packing)
        return (columns, rows) if self.column_major else (rows, columns)

    def padded_length(self, alignment: int) -> int:
        """The least leading dimension that is a multiple of `alignment` bytes."""
        unit = max(1, alignment // self.dtype.itemsize)
        return -(-self.stored_shape[1] // unit) * unit

    def operand(self, leading_dimension: int, batch_stride: int, aligned: bool = True) -> Operand:
        step = 1
        if self.vector:
            leading_dimension, step = 0, int(self.rows * self.columns > 1)
        elif self.stored_shape[0] == 1:
            # It is never stepped over, so it should not cost a kernel of its own, or the fast one.
            leading_dimension = self.padded_length(ALIGNMENT)
        row_stride, col_stride = (step, leading_dimension) if self.column_major else (leading_dimension, step)
        return Operand(self.dtype, row_stride, col_stride, batch_stride, aligned=aligned)

    def dense(self, batch: int, alignment: int) -> Operand:
        """The operand with no gaps but those that `alignment` bytes call for."""
        leading_dimension = self.padded_length(alignment)
        repeats = batch == 1 or self.vector
        return self.operand(leading_dimension, 0 if repeats else self.stored_shape[0] * leading_dimension)
