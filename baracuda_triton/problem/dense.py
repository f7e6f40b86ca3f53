"""Problems whose operands have no gaps between their rows."""

from typing import Any

import torch

from ..errors import InvalidProblemError
from ..types import ActivationKind, ElementKind, LayoutSku
from .activations import activation_named
from .description import Grouping, Problem, make_problem, stored_shape
from .device import Device
from .formats import Format, arithmetic_for
from .operands import ALIGNMENT, DECLARED, Layout

# Which of A, B and D hold a matrix for each batch or group.
_STACKED = {Grouping.NONE: "abd", Grouping.ROWS: "b", Grouping.COLUMNS: "a", Grouping.DEPTH: "d"}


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
    split_f32: str | None = None,
    grouping: Grouping = Grouping.NONE,
    preactivation: bool = False,
    derivative: bool = False,
    row_sums: bool = False,
) -> Problem:
    """`layout` says whether A, B and D are row- or column-major. `batch` counts batches or groups.

    `scales` asks for one for each column and, unless the product is weight-only, one for each row.
    Batches share their bias and scales, while each group has its own.
    """
    orders = dict(zip("abd", str(layout), strict=False))
    if len(str(layout)) != 3 or not set(orders.values()) <= {"r", "c"}:
        raise InvalidProblemError(f"layout is {layout!r}; it must be three of the letters r and c, such as 'rcr'")
    out_dtype = out_dtype or arithmetic_for(a_kind, b_kind).outputs[0]
    formats = Format(a_kind), Format(b_kind, scale_group)
    derived, gated = ("gated" if gated else "plain") * derivative, gated and not derivative
    dtypes = {
        "a": a_kind.dtype,
        "b": b_kind.dtype,
        "c": (c or derivative) and out_dtype,
        "bias": bias,
        "scale_a": scales and a_kind.dtype.itemsize <= b_kind.dtype.itemsize and torch.float32,
        "scale_b": (scales or scale_group) and torch.float32,
        "d": out_dtype,
        "preactivation": preactivation and out_dtype,
        "row_sums": row_sums and out_dtype,
    }

    def layout_of(name: str, dtype: Any) -> Layout:
        rows, columns = stored_shape(name, *formats, m, n, k, gated, derived)
        if not DECLARED[name].is_matrix:
            by_column = DECLARED[name].axes[1] == "n"
            stacked = by_column and grouping not in (Grouping.NONE, Grouping.COLUMNS)
            return Layout(dtype, columns * (rows > 1), int(by_column), rows * columns * stacked)
        role = name if name in orders else "d"
        line = max(1, columns if orders[role] == "r" else rows)
        strides = (line, 1) if orders[role] == "r" else (1, line)
        aligned = grouping is not Grouping.POINTER_ARRAY or line * dtype.itemsize % ALIGNMENT == 0
        return Layout(dtype, *strides, rows * columns * (role in _STACKED.get(grouping, "")), aligned=aligned)

    layouts: dict[str, Any] = {name: layout_of(name, dtype) for name, dtype in dtypes.items() if dtype}
    options: dict[str, Any] = {"batch": batch, "gated": gated, "grouping": grouping, "split_f32": split_f32}
    options |= {"activation": activation_named(activation), "derivative": derived}
    return make_problem(device, formats[0], formats[1], m, n, k, **options, **layouts)
