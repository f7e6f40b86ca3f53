"""Problems whose operands have no gaps between their rows."""

import torch

from ..problem import ALIGNMENT, Device, Grouping, Operand, Problem, arithmetic_for
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.kinds import ActivationKind, ElementKind, LayoutSku

# Which of A, B and D hold a matrix for each batch or group.
_STACKED = {Grouping.NONE: "abd", Grouping.ROWS: "b", Grouping.COLUMNS: "a", Grouping.DEPTH: "d", Grouping.TABLE: ""}


def dense_problem(
    device: Device,
    a_kind: ElementKind,
    b_kind: ElementKind,
    m: int,
    n: int,
    k: int,
    *,
    layout: LayoutSku | str = "rcr",
    batch: int = 1,
    out_dtype: torch.dtype | None = None,
    bias: torch.dtype | None = None,
    activation: ActivationKind | str | None = None,
    gated: bool = False,
    c: bool = False,
    scales: bool = False,
    scale_group: int = 0,
    split_f32: bool = False,
    grouping: Grouping = Grouping.NONE,
    preactivation: bool = False,
) -> Problem:
    """`layout` says whether A, B and D are row- or column-major. `batch` counts batches or groups.

    `scales` asks for one for each column and, unless the product is weight-only, one for each row.
    Batches share their bias and scales, while each group has its own.
    """
    orders = dict(zip("abd", str(layout), strict=False))
    if len(str(layout)) != 3 or not set(orders.values()) <= {"r", "c"}:
        raise InvalidProblemError(f"layout is {layout!r}; it must be three of the letters r and c, such as 'rcr'")
    arithmetic = arithmetic_for(a_kind, b_kind)
    out_dtype = out_dtype or arithmetic.outputs[0]

    def matrix(role: str, dtype: torch.dtype, rows: int, columns: int) -> Operand:
        line = max(1, columns if orders[role] == "r" else rows)
        strides = (line, 1) if orders[role] == "r" else (1, line)
        stacked = batch > 1 and role in _STACKED[grouping]
        aligned = grouping is not Grouping.TABLE or line * dtype.itemsize % ALIGNMENT == 0
        return Operand(dtype, *strides, rows * columns if stacked else 0, aligned=aligned)

    def by_column(dtype: torch.dtype, rows: int = 1) -> Operand:
        stacked = batch > 1 and grouping not in (Grouping.NONE, Grouping.COLUMNS)
        return Operand(dtype, n if scale_group and rows > 1 else 0, 1, rows * n if stacked else 0)

    row_scales = scales and a_kind.dtype.itemsize <= b_kind.dtype.itemsize
    scale_rows = -(-k // scale_group) if scale_group else 1
    return Problem(
        device,
        a_kind,
        b_kind,
        m,
        n,
        k,
        a=matrix("a", a_kind.dtype, m, -(-k // a_kind.packing)),
        b=matrix("b", b_kind.dtype, -(-k // b_kind.packing), n),
        d=matrix("d", out_dtype, m, n // 2 if gated else n),
        c=matrix("d", out_dtype, m, n) if c else None,
        bias=by_column(bias) if bias else None,
        scale_a=Operand(torch.float32, 1, 0) if row_scales else None,
        scale_b=by_column(torch.float32, scale_rows) if scales or scale_group else None,
        preactivation=matrix("d", out_dtype, m, n) if preactivation else None,
        activation=ActivationKind(activation) if activation else None,
        gated=gated,
        batch=batch,
        grouping=grouping,
        scale_group=scale_group,
        split_f32=split_f32,
    ).with_scalars(1, 1)
