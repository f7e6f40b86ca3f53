"""The description of one product: types, sizes, strides, alignment, epilogue and device."""

from typing import NamedTuple

import torch

from ..vocabulary.kinds import ActivationKind, ElementKind, Kind, MathPrecision
from .arithmetic import Arithmetic, arithmetic_for
from .device import Device

ALIGNMENT = 16  # bytes in the widest load, and the unit of TMA


class Operand(NamedTuple):
    """Where an operand's elements lie. Strides count stored elements, and a stride of 0 repeats.

    Element (i, j) of batch (o, b) is at `o * outer_stride + b * batch_stride + i * row_stride + j * col_stride`.
    Vectors are matrices too: a bias by column has `row_stride == 0`, and per-row scales have `col_stride == 0`.
    4-bit and 1-bit operands are packed along K, and their stride along K counts bytes.
    """

    dtype: torch.dtype
    row_stride: int
    col_stride: int
    batch_stride: int = 0
    outer_stride: int = 0
    aligned: bool = True  # whether its address is a multiple of ALIGNMENT


class Grouping(Kind):
    """How `batch` groups divide the work. The sizes of the groups are read on the device."""

    NONE = "none"  # equal batches
    # `groups` is contiguous int32 cumulative ends along one dimension, whose size in the problem is the total.
    # Every operand is indexed by that total dimension, and by the group through its `batch_stride`.
    ROWS = "rows"  # D's rows past the last end are beta * C, or zero
    COLUMNS = "columns"  # and here its columns
    DEPTH = "depth"  # one D for each group
    # `groups` is int32 (m, n, k) triples. The addresses of A, B, C and D are those of int64 arrays of addresses, with
    # int64 arrays `lda` to `ldd` in place of the stride that is not 1. `aligned` then covers the addresses, the
    # leading dimensions and the lengths of the contiguous dimension. Bias and scales use their `batch_stride`.
    # The problem's m is the groups' total, and n and k are typical: all three only guide the choice of tile.
    TABLE = "table"


# The size of a `Problem` that is the total over its groups.
GROUPED_SIZE = {Grouping.ROWS: "m", Grouping.COLUMNS: "n", Grouping.DEPTH: "k", Grouping.TABLE: "m"}


class Problem(NamedTuple):
    """D = activation(alpha * scale_a * scale_b * (A @ B) + beta * C + bias), for `outer * batch` batches.

    m, n, batch and outer are at least 1, and k at least 0. Sizes count values, packed or not.
    """

    device: Device
    a_kind: ElementKind
    b_kind: ElementKind
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    d: Operand
    c: Operand | None = None  # None when beta is 0; may be D itself
    bias: Operand | None = None
    scale_a: Operand | None = None
    scale_b: Operand | None = None
    preactivation: Operand | None = None  # a second, N-wide result: what the activation was given
    activation: ActivationKind | None = None
    gated: bool = False  # the n columns are [gate | up], and D is n / 2 wide
    batch: int = 1
    outer: int = 1
    grouping: Grouping = Grouping.NONE
    scale_group: int = 0  # values of K under one row of scale_b (4-bit weights), or 0
    split_f32: bool = False  # F32_STRICT operands may be multiplied as bf16 parts
    exact: bool = False  # the epilogue stays in integers: see `with_scalars`

    def with_scalars(self, alpha: float, beta: float) -> "Problem":
        """The problem, told whether these factors leave an int32 result nothing to round."""
        whole = all(x is None or not x.dtype.is_floating_point for x in (self.c, self.bias))
        unscaled = alpha == 1 and (beta == 1 or not self.c) and not (self.scale_a or self.scale_b)
        smooth = self.activation not in (None, ActivationKind.RELU)
        return self._replace(exact=self.d.dtype == torch.int32 and whole and unscaled and not smooth)

    @property
    def bare(self) -> bool:
        """Whether it is an integer sum with no epilogue."""
        return self.exact and not (self.c or self.bias or self.activation or self.gated)

    @property
    def arithmetic(self) -> Arithmetic:
        arithmetic = arithmetic_for(self.a_kind, self.b_kind)
        return arithmetic._replace(math=MathPrecision.F32_SPLIT) if self.split_f32 else arithmetic

    @property
    def weight_only(self) -> bool:
        return self.a.dtype.itemsize > self.b.dtype.itemsize

    @property
    def width(self) -> int:
        """Columns of D."""
        return self.n // 2 if self.gated else self.n

    @property
    def d_bytes(self) -> int:
        return self.outer * (self.batch if self.d.batch_stride else 1) * self.m * self.width * self.d.dtype.itemsize

    @property
    def flops(self) -> int:
        batches = self.outer * self.batch if self.grouping is Grouping.NONE else 1
        return 2 * batches * self.m * self.n * self.k
