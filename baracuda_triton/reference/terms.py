"""The arguments of a product, read into float64 matrices that broadcast against each other."""

from dataclasses import dataclass
from typing import Literal

import torch

from ..errors import InvalidProblemError, NotSupportedError
from ..packing import Packed, unpack
from ..problem import PRECISIONS, SCALE_BLOCKS, Activation, activation_named, arithmetic_for
from ..problem.formats import Arithmetic
from ..types import ActivationKind, ElementKind

InnerProduct = Literal["multiply_add", "saturating_multiply_add", "xor_popcount"]
Scale = torch.Tensor | float | None


@dataclass(frozen=True)
class Terms:
    """activation(product of `factors` * (initial + a . b) + sum of `addends`)"""

    a: torch.Tensor
    b: torch.Tensor  # scales for groups along K are already in it
    kinds: tuple[ElementKind, ElementKind]
    inner_product: InnerProduct
    initial: float
    factors: list[torch.Tensor | float]
    addends: list[torch.Tensor]
    activation: Activation | None
    gated: bool
    out_dtype: torch.dtype
    vector_dims: tuple[int, ...]  # dimensions of the result that vector operands take away
    exact: bool  # an int32 result whose epilogue stays in integers
    f16x3: bool  # f32 operands may be multiplied as two scaled f16 parts

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_for(*self.kinds)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.factors or self.addends or self.activation or self.gated)


def read_terms(
    a: torch.Tensor | Packed,
    b: torch.Tensor | Packed,
    c: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    activation: ActivationKind | str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_a: Scale = None,
    scale_b: Scale = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,  # always true of an exact result
    inner_product: InnerProduct | None = None,
    initial: float = 0,
) -> Terms:
    kinds = _kind(a, precision), _kind(b, precision)
    arithmetic = arithmetic_for(*kinds)
    left, right = (_real(unpack(x) if isinstance(x, Packed) else x) for x in (a, b))
    vector_dims = (-2,) * (left.dim() == 1) + (-1,) * (right.dim() == 1)
    left, right = torch.atleast_2d(left), right[:, None] if right.dim() == 1 else right
    if 0 in (a.ndim, b.ndim) or left.shape[-1] != right.shape[-2]:
        raise InvalidProblemError(f"a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)} differ in K")
    if gated and right.shape[-1] % 2:
        raise InvalidProblemError(f"a gated product needs an even n, as [gate | up]; n is {right.shape[-1]}")
    if isinstance(scale_b, torch.Tensor) and scale_b.dim() > 1 and scale_b.shape[-2] > 1:
        if scale_b.shape[-1] != right.shape[-1]:
            raise InvalidProblemError(f"scale_b has shape {tuple(scale_b.shape)}; it needs a column for each of b's")
        right, scale_b = right * _along_k(_real(scale_b), right.shape[-2]), None

    factors = [_real(x) if isinstance(x, torch.Tensor) else x for x in (scale_a, scale_b) if x is not None]
    addends = [beta * _real(c)] if c is not None and beta != 0 else []
    addends += [_real(bias)] if bias is not None else []
    for dim in reversed(vector_dims):
        addends = [x.unsqueeze(dim) if x.dim() else x for x in addends]
    out_dtype = out_dtype or arithmetic.outputs[0]
    whole = (c is None or beta == 0 or (beta == 1 and not c.is_floating_point())) and (
        bias is None or not bias.is_floating_point()
    )
    unscaled = alpha == 1 and not factors and str(activation) in ("None", "relu")
    return Terms(
        left,
        right,
        kinds,
        _inner_product(kinds[0], arithmetic, inner_product),
        initial,
        factors + [alpha] * (alpha != 1),
        addends,
        activation_named(activation),
        gated,
        out_dtype,
        vector_dims,
        arithmetic.accumulator == out_dtype == torch.int32 and whole and unscaled,
        precision == "f16x3" and kinds[0] is ElementKind.F32_STRICT,
    )


def _real(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to(torch.float64)


def _kind(operand: torch.Tensor | Packed, precision: str | None) -> ElementKind:
    if isinstance(operand, Packed):
        return operand.kind
    if precision not in (None, *PRECISIONS):
        raise InvalidProblemError(f"precision is {precision!r}; it must be None or one of {PRECISIONS}")
    if operand.dtype == torch.float32:
        tf32 = (precision or torch.backends.cuda.matmul.fp32_precision) == "tf32"
        return ElementKind.F32 if tf32 else ElementKind.F32_STRICT
    plain = {kind.dtype: kind for kind in ElementKind if kind.packing == 1}
    if operand.dtype not in plain:
        raise NotSupportedError(f"{operand.dtype} operands are not supported; these are: {', '.join(map(str, plain))}")
    return plain[operand.dtype]


def _along_k(scales: torch.Tensor, k: int) -> torch.Tensor:
    """One row of scales for each value of K."""
    for group in SCALE_BLOCKS:
        if -(-k // group) == scales.shape[-2]:
            return scales.repeat_interleave(group, -2)[..., :k, :]
    raise InvalidProblemError(f"scale_b has {scales.shape[-2]} rows, which is not K = {k} over any of {SCALE_BLOCKS}")


def _inner_product(kind: ElementKind, arithmetic: Arithmetic, asked: InnerProduct | None) -> InnerProduct:
    served: list[InnerProduct] = ["multiply_add"]  # the default comes first
    if arithmetic.accumulator == torch.int32:
        served.insert(0, "saturating_multiply_add")
    if kind is ElementKind.BIN:
        served.insert(0, "xor_popcount")
    if asked is not None and asked not in served:
        raise NotSupportedError(f"inner_product {asked!r} is not supported for {kind}; these are: {', '.join(served)}")
    return asked or served[0]
