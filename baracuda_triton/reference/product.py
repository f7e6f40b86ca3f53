"""The product itself. float64 holds every integer sum exactly: they stay below 255^2 * 2^31."""

import math
from typing import Any

import torch

from ..packing import Packed
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.kinds import ActivationKind, ElementKind
from .activations import ACTIVATIONS
from .rounding import round_to_tf32, store
from .terms import Terms, read_terms

_FAR_LEFT = -1e30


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
        x = activate(terms.activation, gate) * up
    else:
        x = activate(terms.activation, x)
    result = store(x, terms.out_dtype if out is None else out.dtype).squeeze(terms.vector_dims)
    if out is not None and out.shape != result.shape:
        raise InvalidProblemError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def multiplicands(terms: Terms) -> tuple[torch.Tensor, torch.Tensor]:
    if terms.kinds[0] is ElementKind.F32:
        return round_to_tf32(terms.a), round_to_tf32(terms.b)
    return terms.a, terms.b


def inner_products(terms: Terms) -> torch.Tensor:
    a, b = multiplicands(terms)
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


def activate(kind: ActivationKind | None, x: torch.Tensor) -> torch.Tensor:
    """The activation; at -inf its limit, where torch's formulas multiply infinity by 0."""
    return x if kind is None else ACTIVATIONS[kind].forward(x.clamp(min=_FAR_LEFT))
