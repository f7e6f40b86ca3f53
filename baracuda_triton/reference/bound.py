"""The values that each element of a result may take. docs/numerics.md states the bound in words."""

from typing import Any, NamedTuple

import torch

from ..packing import Packed
from .activations import ACTIVATIONS
from .product import activate, gemm, halves, inner_products, scaled
from .rounding import spacing, store
from .summation import summation_error
from .terms import Terms, read_terms

_EPILOGUE_EPS = 4  # up to eight roundings to nearest


class Expectation(NamedTuple):
    """The least and the greatest right value of each element, in the result's type.

    Both are NaN where the result must be NaN. NaN is also right where they span the type's whole range.
    """

    low: torch.Tensor
    high: torch.Tensor

    def check(self, actual: torch.Tensor, name: str = "the result") -> None:
        """Raise an `AssertionError` that names the worst element, unless every one is right."""
        if (actual.shape, actual.dtype) != (self.low.shape, self.low.dtype):
            expected = f"{self.low.dtype} {tuple(self.low.shape)}"
            raise AssertionError(f"{name} is {actual.dtype} {tuple(actual.shape)}; expected {expected}")
        tensors = (actual.detach().to(self.low.device), self.low, self.high)
        value, low, high = (x.half() if x.itemsize == 1 else x for x in tensors)  # fp8 cannot be compared
        right = (low <= value) & (value <= high)
        if right.all():
            return
        if actual.is_floating_point():
            largest = torch.finfo(actual.dtype).max
            right |= value.isnan() & (low.isnan() | ((low <= -largest) & (high >= largest)))
        if right.all():
            return
        excess = torch.maximum(low.double() - value.double(), value.double() - high.double())
        worst = excess.nan_to_num(torch.inf).masked_fill(right, -1.0).argmax()
        index = tuple(int(i) for i in torch.unravel_index(worst, right.shape)) if right.dim() else ()
        raise AssertionError(
            f"{name} has {int((~right).sum())} of {right.numel()} elements outside the bound; the worst, at {index}, "
            f"is {value[index].item()!r} and must be from {low[index].item()!r} to {high[index].item()!r}"
        )


def expect(
    a: torch.Tensor | Packed, b: torch.Tensor | Packed, c: torch.Tensor | None = None, **keywords: Any
) -> Expectation:
    """The bound for `gemm(a, b, c, **keywords)`, to check any number of results against."""
    terms = read_terms(a, b, c, **keywords)
    x = _preactivation(terms)
    if terms.exact:
        value = gemm(a, b, c, **keywords)
        return Expectation(value, value)
    if terms.gated:
        gate, up = (_Estimate(*half) for half in zip(halves(x.value), halves(x.error), strict=True))
        x = _multiplied(terms, _activated(terms, gate), up)
    else:
        x = _activated(terms, x)
    # Rounding keeps order, so rounding both ends leaves no room for any other way of storing.
    unknown = x.error.isinf()
    low, high = (
        (x.value - x.error).masked_fill(unknown, -torch.inf),
        (x.value + x.error).masked_fill(unknown, torch.inf),
    )
    return Expectation(*(store(end, terms.out_dtype).squeeze(terms.vector_dims) for end in (low, high)))


def assert_within_bound(
    actual: torch.Tensor,
    a: torch.Tensor | Packed,
    b: torch.Tensor | Packed,
    c: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> None:
    """Check each element of `actual` against `gemm(a, b, c, **keywords)`. `out_dtype` defaults to its type."""
    expect(a, b, c, out_dtype=out_dtype or actual.dtype, **keywords).check(actual)


class _Estimate(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor  # never NaN; infinite where nothing can be promised


def _finite(x: torch.Tensor) -> torch.Tensor:
    """Infinities and NaN must match exactly, so they add no error."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def _epilogue_type(terms: Terms) -> torch.finfo:
    return torch.finfo(torch.float64 if terms.arithmetic.accumulator == torch.float64 else torch.float32)


def _preactivation(terms: Terms) -> _Estimate:
    product = scaled(terms, inner_products(terms))
    value = product + sum(terms.addends)
    lost = summation_error(terms)
    error = _finite(scaled(terms, lost).abs()).masked_fill(lost.isinf(), torch.inf)
    if terms.has_epilogue or terms.out_dtype != terms.arithmetic.accumulator:
        info = _epilogue_type(terms)
        magnitude = _finite(product.abs() + sum(x.abs() for x in terms.addends))
        error = error + _EPILOGUE_EPS * info.eps * (magnitude + info.tiny)
    return _Estimate(value, error.expand_as(value))


def _activated(terms: Terms, x: _Estimate) -> _Estimate:
    if terms.activation is None:
        return x
    value = activate(terms.activation, x.value)
    below, above = (activate(terms.activation, x.value + step) - value for step in (-x.error, x.error))
    dip = x.error * x.error.clamp(max=1.0)  # the least value may lie between the two ends
    if terms.out_dtype.itemsize >= 4:
        info = _epilogue_type(terms)
        approximation = 4 * info.eps * x.value.abs() + info.tiny
    else:  # half a unit here and half in the store; 8-bit results are held to f16's standard
        dtype = torch.bfloat16 if terms.out_dtype == torch.bfloat16 else torch.float16
        approximation = (spacing(value, dtype) / 2).clamp(min=1e-8).where(value.isfinite(), 0.0)
    error = _finite(below.abs().maximum(above.abs())) + dip + _finite(approximation)
    if ACTIVATIONS[terms.activation].forward(torch.tensor(-torch.inf)).isnan():  # torch's own formula gives up there
        error = error.masked_fill(x.value == -torch.inf, torch.inf)
    return _Estimate(value, error)


def _multiplied(terms: Terms, x: _Estimate, y: _Estimate) -> _Estimate:
    value, info = x.value * y.value, _epilogue_type(terms)
    error = x.value.abs() * y.error + y.value.abs() * x.error + x.error * y.error + info.eps * (value.abs() + info.tiny)
    unknown = x.error.isinf() | y.error.isinf()
    for one, other in ((x, y), (y, x)):  # infinity times a value whose sign is in doubt
        unknown = unknown | (one.value.isinf() & (other.value.abs() <= other.error))
    return _Estimate(value, _finite(error).masked_fill(unknown, torch.inf))
