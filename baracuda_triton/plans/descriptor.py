"""A product as the caller of a plan describes it, what that asks of each operand, and its `Problem`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..errors import InvalidProblemError, NotSupportedError
from ..problem import DECLARED, Device, Format, Layout, Problem, arithmetic_for, make_problem, round_up
from ..problem.description import stored_shape
from ..problem.formats import SPLITS
from ..problem.operands import VECTORS
from ..types import ActivationKind, BiasElementKind, ElementKind, EpilogueKind, Kind, LayoutSku
from .arguments import positive, whole


@dataclasses.dataclass(frozen=True)
class GemmDescriptor:
    """D = activation(alpha * scale_a * scale_b * (A @ B) + beta * C + bias), with A m x k and B k x n."""

    m: int
    n: int
    k: int
    element: ElementKind
    layout: LayoutSku = LayoutSku.RCR
    epilogue: EpilogueKind = EpilogueKind.IDENTITY
    _: dataclasses.KW_ONLY
    batch: int = 1
    b_element: ElementKind | None = None  # if not A's kind: quantised weights, or the other fp8
    bias_element: BiasElementKind | None = None  # by default F32 for integer products, and D's type for the rest
    out_dtype: torch.dtype | None = None  # of C and D; by default A's, but bf16 for fp8 and int32 for packed kinds
    activation: ActivationKind | None = None  # for what `epilogue` cannot name: tanh GELU, or none of the bias
    gated: bool = False  # the n columns are [gate | up], and D is n / 2 wide
    scale_a: bool = False  # runs pass one f32 value, or one for each row
    scale_b: bool = False  # runs pass one f32 value, or one for each column
    scale_group: int = 0  # for 4-bit weights: scale_b has a row for each so many values of K
    split_f32: bool | str = False  # F32_STRICT operands on tensor cores: "split" (or True), or "f16x3"

    def resolved(self) -> "GemmDescriptor":
        """The same product, checked, with each default filled in."""
        sizes = {name: positive(name, getattr(self, name)) for name in ("m", "n", "k", "batch")}
        self._check_kinds()
        scale_group = whole("scale_group", self.scale_group)
        if scale_group < 0:
            raise InvalidProblemError(f"scale_group is {scale_group} and must be positive, or 0 for none")
        if self.activation and self.epilogue.activation not in (None, self.activation):
            raise InvalidProblemError(f"activation {self.activation} contradicts epilogue {self.epilogue}; name one")
        if self.split_f32 not in (False, True, None, *SPLITS):
            raise InvalidProblemError(f"split_f32 is {self.split_f32!r} and must be True, False or one of {SPLITS}")
        if self.split_f32 and self.element is not ElementKind.F32_STRICT:
            raise NotSupportedError(f"split_f32 is not supported for {self.element}; it is for ElementKind.F32_STRICT")
        b_element = self.b_element or self.element
        arithmetic = arithmetic_for(self.element, b_element)
        eight_bit = self.element in (ElementKind.S8, ElementKind.U8)
        usual_bias = BiasElementKind.F32 if arithmetic.accumulator == torch.int32 else None
        return dataclasses.replace(
            self,
            **sizes,  # type: ignore[arg-type]
            b_element=b_element,
            bias_element=(self.bias_element or usual_bias) if self.epilogue.has_bias else None,
            out_dtype=self.out_dtype or (self.element.dtype if eight_bit else arithmetic.outputs[0]),
            activation=self.activation or self.epilogue.activation,
            scale_b=bool(self.scale_b or scale_group),
            scale_group=scale_group,
        )

    def _check_kinds(self) -> None:
        kinds: dict[str, type[Kind]] = {"element": ElementKind, "layout": LayoutSku, "epilogue": EpilogueKind}
        optional = {"b_element": ElementKind, "bias_element": BiasElementKind, "activation": ActivationKind}
        for name, kind in (kinds | optional).items():
            value = getattr(self, name)
            if not isinstance(value, kind) and (value is not None or name in kinds):
                members = ", ".join(f"{kind.__name__}.{member.name}" for member in kind)
                raise NotSupportedError(f"{name} {value!r} is not supported; these are: {members}")
        if not isinstance(self.out_dtype, torch.dtype | None):
            raise InvalidProblemError(f"out_dtype is {self.out_dtype!r} and must be a torch.dtype, or None")


class Slot(NamedTuple):
    """What a product expects of an operand: `lines` (its rows, or its columns) of `length` contiguous elements."""

    name: str
    dtype: torch.dtype
    rows: int  # in values, packed or not
    columns: int
    lines: int
    length: int
    column_major: bool
    vector: bool  # one line, which stands for every row or every column of the product
    packed: ElementKind | None  # the kind of a 4-bit or 1-bit A or B

    def layout(self, leading_dimension: int, batch_stride: int, aligned: bool = True) -> Layout:
        leading, step = (0, int(self.length > 1)) if self.vector else (leading_dimension, 1)
        strides = (step, leading) if self.column_major else (leading, step)
        return Layout(self.dtype, *strides, batch_stride, aligned=aligned)

    def dense(self, alignment: int) -> Layout:
        """The operand with no gaps but those that `alignment` bytes call for. Batches share a vector."""
        leading_dimension = round_up(self.length, max(1, alignment // self.dtype.itemsize))
        return self.layout(leading_dimension, 0 if self.vector else self.lines * leading_dimension)


def formats_of(product: GemmDescriptor) -> tuple[Format, Format]:
    return Format(product.element), Format(product.b_element or product.element, product.scale_group)


def slots_of(product: GemmDescriptor) -> dict[str, Slot]:
    """The operands of a resolved descriptor. C alone is optional."""
    (a, b), out, m, n, k = formats_of(product), product.out_dtype, product.m, product.n, product.k
    assert out
    bias = product.bias_element.dtype if product.bias_element else out if out.itemsize > 1 else torch.bfloat16
    dtypes: dict[str, Any] = {"a": a.element.dtype, "b": b.element.dtype, "c": out, "d": out}
    dtypes |= {"bias": product.epilogue.has_bias and bias}
    dtypes |= {"scale_a": product.scale_a and a.scale_dtype, "scale_b": product.scale_b and b.scale_dtype}

    def slot(name: str) -> Slot:
        axes, stored = DECLARED[name].axes, stored_shape(name, a, b, m, n, k, product.gated)
        rows, columns = (k if axis == "k" else size for axis, size in zip(axes, stored, strict=True))
        column_major = product.layout is LayoutSku.RCR if name == "b" else axes[1] == "1"
        vector = name in VECTORS and not ("s" in axes and b.scale_block)
        kind = {"a": a.element, "b": b.element}.get(name)
        lines, length = stored[::-1] if column_major else stored
        packed = kind if kind and kind.packing > 1 else None
        return Slot(name, dtypes[name], rows, columns, lines, length, column_major, vector, packed)

    return {name: slot(name) for name, dtype in dtypes.items() if dtype}


def problem_of(product: GemmDescriptor, device: Device, layouts: Mapping[str, Any], **rest: Any) -> Problem:
    """The planner's view of a resolved descriptor. `rest` holds alpha, beta or a grouping."""
    options: dict[str, Any] = {name: getattr(product, name) for name in ("batch", "activation", "gated")}
    options["split_f32"] = product.split_f32 if product.split_f32 in SPLITS else product.split_f32 and "split"
    a, b = formats_of(product)
    return make_problem(device, a, b, product.m, product.n, product.k, **options, **layouts, **rest)


def dense_layouts(product: GemmDescriptor, alignment: int = 1, with_c: bool = False) -> dict[str, Layout]:
    """The operands of the call that a workspace is sized for: without C, and without needless gaps."""
    return {name: slot.dense(alignment) for name, slot in slots_of(product).items() if with_c or name != "c"}
