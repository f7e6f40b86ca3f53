"""The product itself, rounded to a narrower type in one step: `Tensor.to` goes through float32, and so rounds twice.

float64 holds every integer sum exactly: they stay below 255^2 * 2^31.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..errors import InvalidProblemError
from ..packing import Packed
from ..problem import Activation
from ..types import ActivationKind, ElementKind
from .terms import Terms, read_terms

ACTIVATIONS: dict[ActivationKind, Callable[[torch.Tensor], torch.Tensor]] = {
    ActivationKind.RELU: functional.relu,
    ActivationKind.GELU: functional.gelu,
    ActivationKind.GELU_TANH: functools.partial(functional.gelu, approximate="tanh"),
    ActivationKind.SILU: functional.silu,
    ActivationKind.RELU2: lambda x: functional.relu(x) ** 2,
    ActivationKind.QUICK_GELU: lambda x: functional.silu(1.702 * x) / 1.702,
    ActivationKind.SIGMOID: torch.sigmoid,
    ActivationKind.TANH: torch.tanh,
    ActivationKind.CLAMPED_SWIGLU: lambda x: functional.silu(1.702 * x.clamp(max=7)) / 1.702,
}
_FAR_LEFT = -1e30
TF32_EPS = 2.0**-10
_EXPONENT_BITS = 0x7FF << 52


def gemm(
    a: torch.Tensor | Packed,
    b: torch.Tensor | Packed,
    c: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    **keywords: Any,
) -> torch.Tensor:
    """What `baracuda_triton.gemm` computes from the same arguments, in float64 and rounded once.

    `out_dtype` may be any real type, and there are two more keywords. `initial` is the accumulator's first value.
    `inner_product` is "multiply_add" (an integer sum wraps to int32), "saturating_multiply_add" (it is clamped once;
    the default for integers) or "xor_popcount" (the default for bits).
    """
    terms = read_terms(a, b, c, **keywords)
    x = scaled(terms, inner_products(terms)) + sum(terms.addends)
    if terms.gated:
        gate, up = halves(x)
        x = activate(terms.activation, gate) * up_factor(terms.activation, up)
    else:
        x = activate(terms.activation, x)
    result = store(x, terms.out_dtype if out is None else out.dtype).squeeze(terms.vector_dims)
    if out is not None and out.shape != result.shape:
        raise InvalidProblemError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def rounded_operands(terms: Terms) -> tuple[torch.Tensor, torch.Tensor]:
    if terms.kinds[0] is ElementKind.F32:
        return round_to_tf32(terms.a), round_to_tf32(terms.b)
    return terms.a, terms.b


def inner_products(terms: Terms) -> torch.Tensor:
    a, b = rounded_operands(terms)
    total = terms.initial + (a @ (1 - b) + (1 - a) @ b if terms.inner_product == "xor_popcount" else a @ b)
    if terms.arithmetic.accumulator != torch.int32:
        return total
    if terms.inner_product == "multiply_add":
        return (total + 2**31) % 2**32 - 2**31
    return total if terms.exact else total.clamp(-(2**31), 2**31 - 1)


def scaled(terms: Terms, x: torch.Tensor) -> torch.Tensor:
    return x * math.prod(terms.factors)


def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    width = x.shape[-1] // 2
    return x[..., :width], x[..., width:]


def definition_of(kind: Activation) -> Callable[[torch.Tensor], torch.Tensor]:
    return ACTIVATIONS[kind] if isinstance(kind, ActivationKind) else kind.definition


def up_factor(kind: Activation | None, up: torch.Tensor) -> torch.Tensor:
    return up.clamp(-7, 7) + 1 if kind is ActivationKind.CLAMPED_SWIGLU else up


def activate(kind: Activation | None, x: torch.Tensor) -> torch.Tensor:
    """The activation; at -inf its limit, where torch's formulas multiply infinity by 0."""
    return x if kind is None else definition_of(kind)(x.clamp(min=_FAR_LEFT))


def spacing(x: torch.Tensor, dtype: torch.dtype, eps: float | None = None) -> torch.Tensor:
    """One unit in the last place of `dtype` at each `x`; `eps` stands in for the type's own precision."""
    info = torch.finfo(dtype)
    power = (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return power.clamp(info.tiny, 2.0**1023) * (eps or info.eps)


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    """The nearest tf32 values, still in float64."""
    return _nearest(x, spacing(x, torch.float32, TF32_EPS)).float().double()


def store(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to nearest even. Integers and fp8 saturate; NaN becomes the integer 0."""
    if dtype == torch.float64:
        return x
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return x.nan_to_num(0.0).round().clamp(limits.min, limits.max).to(dtype)
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return _nearest(x, spacing(x, dtype)).to(dtype)


def _nearest(x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return (x / step).round() * step
