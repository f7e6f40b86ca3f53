"""A product as the caller of a plan describes it, and its translation into the planner's `Problem`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..problem import Device, Grouping, Operand, Problem, arithmetic_for
from ..vocabulary.errors import InvalidProblemError, NotSupportedError
from ..vocabulary.kinds import ActivationKind, BiasElementKind, ElementKind, EpilogueKind, Kind, LayoutSku
from .pointers import positive, whole
from .slot import Slot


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
    split_f32: bool = False  # multiply F32_STRICT operands as bf16 parts, on tensor cores

    def resolved(self) -> "GemmDescriptor":
        """The same product, checked, with each default filled in."""
        sizes = {name: positive(name, getattr(self, name)) for name in ("m", "n", "k", "batch")}
        self._check_kinds()
        scale_group = whole("scale_group", self.scale_group)
        if scale_group < 0:
            raise InvalidProblemError(f"scale_group is {scale_group} and must be positive, or 0 for none")
        if self.activation and self.epilogue.activation not in (None, self.activation):
            raise InvalidProblemError(f"activation {self.activation} contradicts epilogue {self.epilogue}; name one")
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


def slots_of(product: GemmDescriptor) -> dict[str, Slot]:
    """The operands of a resolved descriptor, under their names in `Problem`. C alone is optional."""
    m, n, k, a, b, out = product.m, product.n, product.k, product.element, product.b_element, product.out_dtype
    assert b and out
    slots = [
        Slot("a", a.dtype, m, k, packed=a if a.packing > 1 else None),
        Slot("b", b.dtype, k, n, product.layout is LayoutSku.RCR, packed=b if b.packing > 1 else None),
        Slot("c", out, m, n),
        Slot("d", out, m, n // 2 if product.gated else n),
    ]
    if product.epilogue.has_bias:
        usual = out if out.itemsize > 1 else torch.bfloat16
        slots.append(Slot("bias", product.bias_element.dtype if product.bias_element else usual, 1, n, vector=True))
    if product.scale_a:
        slots.append(Slot("scale_a", torch.float32, m, 1, column_major=True, vector=True))
    if product.scale_group:
        slots.append(Slot("scale_b", torch.float32, -(-k // product.scale_group), n))
    elif product.scale_b:
        slots.append(Slot("scale_b", torch.float32, 1, n, vector=True))
    return {slot.name: slot for slot in slots}


def problem_of(
    product: GemmDescriptor,
    device: Device,
    operands: Mapping[str, Any],
    alpha: float = 1.0,
    beta: float = 1.0,
    grouping: Grouping = Grouping.NONE,
) -> Problem:
    """The planner's view of a resolved descriptor whose operands lie as `operands` says."""
    assert product.b_element
    return Problem(
        device,
        product.element,
        product.b_element,
        product.m,
        product.n,
        product.k,
        **operands,
        activation=product.activation,
        gated=bool(product.gated),
        batch=product.batch,
        grouping=grouping,
        scale_group=product.scale_group,
        split_f32=bool(product.split_f32),
    ).with_scalars(alpha, beta)


def dense_operands(product: GemmDescriptor, alignment: int = 1) -> dict[str, Operand]:
    """The operands of the call that a workspace is sized for: without C, and without needless gaps."""
    return {name: slot.dense(product.batch, alignment) for name, slot in slots_of(product).items() if name != "c"}
