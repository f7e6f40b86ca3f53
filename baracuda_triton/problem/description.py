"""A product without its data, and the one constructor that checks it and gives it its canonical form."""

import math
from typing import Any, NamedTuple

import torch

from ..errors import InvalidProblemError, NotSupportedError
from ..types import ActivationKind, ElementKind, Kind, MathPrecision
from .activations import Activation
from .device import Device
from .formats import SPLITS, Arithmetic, Format, arithmetic_for, check_formats
from .operands import ALIGNMENT, DECLARED, IN_PARTS, TERMS, Layout, Operands, ceil_div, round_up

SIZE_LIMIT = 2**31


class Grouping(Kind):
    """How `batch` groups divide the work. The sizes of the groups are read on the device, from `offs`."""

    NONE = "none"  # equal batches
    # `offs` is contiguous int32 cumulative ends along one dimension, whose size in the problem is the total.
    # Every operand is indexed by that total dimension, and by the group through its `batch_stride`.
    ROWS = "rows"  # D's rows past the last end are beta * C, or zero
    COLUMNS = "columns"  # and here its columns
    DEPTH = "depth"  # one D for each group
    # `offs` is int32 (m, n, k) triples, and each group's matrices lie apart: see `pointer_arrays`.
    # The problem's m is the groups' total, and n and k are typical: all three only guide the choice of tile.
    POINTER_ARRAY = "table"


# The size of a `Problem` that is the total over its groups.
GROUPED_SIZE = {Grouping.ROWS: "m", Grouping.COLUMNS: "n", Grouping.DEPTH: "k", Grouping.POINTER_ARRAY: "m"}


class Problem(NamedTuple):
    """D = activation(alpha * scale_a * scale_b * (A @ B) + beta * C + bias), for `outer * batch` batches.

    m, n, batch and outer are at least 1, and k at least 0. Sizes count values, packed or not.
    Each operand's `Layout`, or None, is an attribute too. Build one with `make_problem`.
    """

    device: Device
    a_format: Format
    b_format: Format
    m: int
    n: int
    k: int
    batch: int
    outer: int
    layouts: Operands[Layout]
    activation: Activation | None
    gated: bool  # the n columns are [gate | up], and D is n / 2 wide
    grouping: Grouping
    split_f32: str  # one of `SPLITS` if F32_STRICT operands may be multiplied in parts, and else empty
    exact: bool  # an int32 result whose epilogue stays in integers
    # "plain" or "gated": the product is the gradient of an activation's result, C is what that was given, and D is C's
    # gradient. For a gated one, both are 2n wide.
    derivative: str = ""
    # The operands of `IN_PARTS` lie in several allocations: these are the batches in each, and a part's matrices of D
    # lie side by side. If `gated`, it is (1, 1), and stands for the gate and up halves of all but D.
    parts: tuple[int, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in DECLARED:
            raise AttributeError(name)
        return getattr(self.layouts, name)

    def replace(self, **changes: Any) -> "Problem":
        """The problem with other fields, layouts, alpha or beta, through the constructor."""
        fields = self._asdict()
        fields |= fields.pop("layouts").present() | {"alpha": 1 if fields.pop("exact") else math.nan}
        return make_problem(**fields | changes)

    def shape_of(self, name: str) -> tuple[int, int]:
        return stored_shape(name, self.a_format, self.b_format, self.m, self.n, self.k, self.gated, self.derivative)

    @property
    def a_kind(self) -> ElementKind:
        return self.a_format.element

    @property
    def b_kind(self) -> ElementKind:
        return self.b_format.element

    @property
    def arithmetic(self) -> Arithmetic:
        arithmetic = arithmetic_for(self.a_kind, self.b_kind)
        return arithmetic._replace(math=MathPrecision(self.split_f32)) if self.split_f32 else arithmetic

    @property
    def weight_only(self) -> bool:
        return self.layouts.a.dtype.itemsize > self.layouts.b.dtype.itemsize

    @property
    def bare(self) -> bool:
        """Whether it is an integer sum with no epilogue."""
        return self.exact and not (self.c or self.bias or self.activation or self.gated)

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


def make_problem(
    device: Device,
    a_format: Format,
    b_format: Format,
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    outer: int = 1,
    activation: Activation | None = None,
    gated: bool = False,
    grouping: Grouping = Grouping.NONE,
    split_f32: str | None = None,
    derivative: str = "",
    parts: tuple[int, ...] = (),
    alpha: float = 1.0,
    beta: float = 1.0,
    **given: Layout | None,
) -> Problem:
    """`given` holds the operands by name, and `split_f32` may be any precision.

    Raises unless a plan can be made; allocates and compiles nothing.
    """
    layouts = {name: x for name, x in given.items() if x and (name != "c" or beta != 0)}
    for name, layout in layouts.items() if grouping is not Grouping.POINTER_ARRAY else ():
        shape = stored_shape(name, a_format, b_format, m, n, k, gated, derivative)
        layouts[name] = _canonical(name, layout, *shape, batch, outer)
    a_format, b_format = (
        side._replace(scale_dtype=layouts[scale].dtype) if scale in layouts else side
        for side, scale in ((a_format, "scale_a"), (b_format, "scale_b"))
    )
    whole = all(DECLARED[x].role == "addend" and not layouts[x].dtype.is_floating_point for x in layouts if x in TERMS)
    unscaled = alpha == 1 and (beta == 1 or "c" not in layouts) and activation in (None, ActivationKind.RELU)
    exact = layouts["d"].dtype == torch.int32 and whole and unscaled
    in_parts = split_f32 in SPLITS and a_format.element is ElementKind.F32_STRICT
    rest = activation, bool(gated), grouping, str(split_f32) * in_parts, exact, derivative, parts
    problem = Problem(device, a_format, b_format, m, n, k, batch, outer, Operands(**layouts), *rest)
    _check(problem)
    return problem


def in_parts(one: Problem, n: int, parts: tuple[int, ...]) -> Problem:
    """From the product of one part, that of all: each is so many batches of n columns."""
    own = {name: x for name, x in one.layouts.present().items() if name in IN_PARTS}
    layouts = {name: x._replace(batch_stride=n * x.col_stride) for name, x in own.items()}
    layouts["d"] = layouts["d"]._replace(row_stride=n * sum(parts))
    return one.replace(n=n, batch=sum(parts), parts=parts, **layouts)


def stored_shape(
    name: str, a: Format, b: Format, m: int, n: int, k: int, gated: bool = False, derivative: str = ""
) -> tuple[int, int]:
    """An operand's rows and columns, in stored elements."""
    if derivative == "gated" and name in ("c", "d"):
        return m, 2 * n
    packing = (a if name == "a" else b).element.packing
    sizes = {"m": m, "n": n, "k": ceil_div(k, packing), "w": n // 2 if gated else n, "s": b.scale_rows(k), "1": 1}
    return sizes[DECLARED[name].axes[0]], sizes[DECLARED[name].axes[1]]


def _canonical(name: str, layout: Layout, rows: int, columns: int, batch: int, outer: int) -> Layout:
    """The stride along a dimension of one element is never used, so it takes the value that loads fastest."""
    if name == "b":  # like A, it prefers K contiguous
        return _canonical("a", layout.transposed, columns, rows, batch, outer).transposed
    dtype, row_stride, col_stride, batch_stride, outer_stride, aligned = layout
    vector, declared = ALIGNMENT // dtype.itemsize, DECLARED[name]
    if declared.role == "addend":
        rows = max(rows, 2) if row_stride and not declared.is_matrix else rows  # a bias may vary by row
    broadcasts = declared.role == "addend" and not ((row_stride or rows == 1) and (col_stride or columns == 1))
    if broadcasts or not declared.is_matrix:
        row_stride, col_stride = row_stride if rows > 1 else 0, col_stride if columns > 1 else 0
    else:
        if columns <= 1:
            col_stride = round_up(rows, vector) if row_stride == 1 and rows > 1 else 1
        if rows == 1:
            row_stride = round_up(columns or 1, vector) if col_stride == 1 else 1
    return Layout(dtype, row_stride, col_stride, batch_stride * (batch > 1), outer_stride * (outer > 1), aligned)


def _check(problem: Problem) -> None:
    check_gating(problem.gated, problem.n)
    if problem.gated and problem.grouping is Grouping.COLUMNS:
        raise NotSupportedError("gating is not supported where the groups split N; split M or K instead")
    check_activation(problem.activation, problem.gated or problem.derivative == "gated")
    floats = problem.a_kind.dtype.itemsize > 1 and problem.grouping is Grouping.NONE
    if problem.derivative and not (floats and problem.c and not (problem.bias or problem.preactivation)):
        raise NotSupportedError("a derivative is supported for ungrouped floats, with no bias or preactivation")
    if problem.row_sums and not (floats and problem.k and problem.outer == problem.batch == 1):
        raise NotSupportedError("the sums of A's rows are supported for one product of floats, whose K is not 0")
    check_formats(problem.a_format, problem.b_format, problem.d.dtype, not problem.bare)
    if problem.b_kind.packing > 1 and problem.grouping in (Grouping.DEPTH, Grouping.POINTER_ARRAY):
        raise NotSupportedError("packed operands are not supported in groups that differ in K; split M or N instead")
    if (device := problem.device).capability < 80:
        raise NotSupportedError(f"{device.name} (sm_{device.capability}) is not supported: sm_80 is the oldest")
    check_sizes(problem.m, problem.n, problem.k, problem.outer * problem.batch)


def check_gating(gated: bool, n: int, name: str = "n") -> None:
    if gated and n % 2:
        raise InvalidProblemError(f"a gated product holds [gate | up], so {name} is {n} and must be even")


def check_activation(activation: Activation | str | None, gated: bool) -> None:
    if str(activation) == ActivationKind.CLAMPED_SWIGLU.value and not gated:
        raise InvalidProblemError("clamped_swiglu is a function of both gate and up, so gated must be True")


def check_sizes(m: int, n: int, k: int, batches: int = 1) -> None:
    for name, size in {"m": m, "n": n, "k": k, "the batch count": batches}.items():
        if size >= SIZE_LIMIT:
            raise NotSupportedError(f"{name} = {size} is not supported: sizes must be below 2^31")
