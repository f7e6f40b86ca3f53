"""Operands as kernel arguments: what is compiled in, what alignment is promised, and TMA's view of them."""

from typing import NamedTuple

import torch

from ..kernels.parameters import E4M3, E5M2, FROM_TABLE, RAGGED_ROWS, S4, U4, Matrix
from ..launch.arguments import Descriptor, Integer, Place, Pointer
from ..problem import ALIGNMENT, Operand
from ..problem.sides import round_up
from ..vocabulary.kinds import ElementKind

_CODINGS = {torch.float8_e4m3fn: E4M3.value, torch.float8_e5m2: E5M2.value}
NIBBLE_CODINGS = {ElementKind.S4: S4.value, ElementKind.U4: U4.value}
_LARGEST_32_BIT_STRIDE = 2**21  # times a tile's side, it still fits


class Located(NamedTuple):
    """An operand, and where a run will find it."""

    operand: Operand
    place: Place
    in_table: bool = False  # `place` holds the address of each group's matrix


def matrix_argument(located: Located, *, dtype: torch.dtype | None = None, coding: int = 0, vector: int = 1) -> Matrix:
    """`vector` is for the TMA kernel's stores through pointers."""
    operand, place, in_table = located
    unit = ALIGNMENT // operand.dtype.itemsize
    address = Pointer(place, dtype or operand.dtype, operand.aligned and not in_table)
    coding = coding or _CODINGS.get(operand.dtype, 0)
    if in_table:
        row_stride, col_stride = (FROM_TABLE.value, 1) if operand.col_stride == 1 else (1, FROM_TABLE.value)
        leading = Pointer(Place("ld" + place.slot), torch.int64, aligned=False)
        return Matrix(address, 0, 0, row_stride, col_stride, coding, unit if operand.aligned else 1, True, leading)

    def stride(value: int) -> Integer | int:
        bits = 32 if value < _LARGEST_32_BIT_STRIDE else 64
        return value if value in (0, 1) else size_argument(value, unit, bits)

    outer, batch = (size_argument(value, unit, 64) for value in (operand.outer_stride, operand.batch_stride))
    return Matrix(address, outer, batch, stride(operand.row_stride), stride(operand.col_stride), coding, vector)


def size_argument(value: int, unit: int = 1, bits: int = 32) -> Integer:
    """An integer that is known to be a multiple of `unit`, if it is one."""
    return Integer(value, 1 if value % unit else unit, bits)


def descriptor_argument(located: Located, shape: tuple[int, ...], block: list[int], ragged: bool) -> Descriptor:
    """TMA's view of a row-major operand of shape (outer, batch, rows, cols). `hopper.windows` explains `ragged`."""
    operand, place, in_table = located
    if in_table:
        return _table_descriptor(operand.dtype, shape[-1], block)
    leading, many = operand.row_stride, RAGGED_ROWS.value
    strides = (operand.outer_stride, operand.batch_stride, leading, 1)
    dimensions = [(size, stride) if stride else (1, leading) for size, stride in zip(shape, strides, strict=True)]
    if ragged:
        dimensions[:3] = (many + 1, 2**64 // many - leading), (many + 1, leading), (many, leading)
    sizes, steps = zip(*dimensions, strict=True)
    return Descriptor(place, sizes, steps, operand.dtype, tuple(block))


def _table_descriptor(dtype: torch.dtype, typical_length: int, block: list[int]) -> Descriptor:
    """A guess at a table's lines, which the kernel replaces where it is wrong: see `hopper.windows.table_window`."""
    vector, many = ALIGNMENT // dtype.itemsize, RAGGED_ROWS.value
    length = round_up(typical_length, vector)
    shape, strides = (many, many, many, length), (many * vector, vector, length, 1)
    return Descriptor(Place("workspace"), shape, strides, dtype, tuple(block))
