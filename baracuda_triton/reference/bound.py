"""The values that each element of a result may take. docs/numerics.md states the bound in words."""

from typing import Any, NamedTuple

import torch

from ..packing import Packed
from ..types import ActivationKind, ElementKind, MathPrecision
from .product import (
    TF32_EPS,
    activate,
    definition_of,
    gemm,
    halves,
    inner_products,
    rounded_operands,
    scaled,
    spacing,
    store,
    up_factor,
)
from .terms import Terms, read_terms

_EPILOGUE_EPS = 4  # up to eight roundings to nearest
_SLOPE_EPS = 8
_STRETCH = 256  # values of K between looks at the running sum
_SPARE_ADDITIONS = 8  # for summing the slices of K, or the parts of a split f32
_F16X3_FLOOR = 2.0**-37  # what f16 parts may lose of a value, against the largest in its row of A or column of B
_FP8_RUN, _FP8_EPS = 128, 2.0**-13  # fp8 tensor cores keep 14 bits until the sum is promoted to f32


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
        x = _multiplied(terms, _activated(terms, gate), _as_factor(terms, up))
    else:
        x = _activated(terms, x)
    return _rounded(terms, x)


def expect_derivative(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, **keywords: Any) -> Expectation:
    """For the gradient of `c`, where the product is that of its activation's result. Both must be finite."""
    gated = keywords.pop("gated", False)
    terms, x = read_terms(a, b, **keywords), c.detach().double().requires_grad_()
    with torch.enable_grad():
        gate, up = halves(x) if gated else (x, None)
        result = activate(terms.activation, gate) * (1 if up is None else up_factor(terms.activation, up))
        [slope] = torch.autograd.grad(result.sum(), x)
    # A derivative is right to so many units of 1 + |x|, and a gate's is then multiplied by up.
    scale = (1 + x.detach().abs()) * (1 if up is None else 1 + torch.cat([up, 0 * up], -1).detach().abs())
    grad = _Estimate(*(torch.cat([part] * (1 + gated), -1) for part in _preactivation(terms)))
    return _rounded(terms, _multiplied(terms, grad, _Estimate(slope, _SLOPE_EPS * _epilogue_type(terms).eps * scale)))


def _rounded(terms: Terms, x: "_Estimate") -> Expectation:
    """Rounding keeps order, so rounding both ends leaves no room for any other way of storing."""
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
        approximation = 4 * info.eps * x.value.abs().maximum(value.abs()) + info.tiny
    else:  # half a unit here and half in the store; 8-bit results are held to f16's standard
        dtype = torch.bfloat16 if terms.out_dtype == torch.bfloat16 else torch.float16
        approximation = (spacing(value, dtype) / 2).clamp(min=1e-8).where(value.isfinite(), 0.0)
    error = _finite(below.abs().maximum(above.abs())) + dip + _finite(approximation)
    if definition_of(terms.activation)(torch.tensor(-torch.inf)).isnan():  # torch's own formula gives up there
        error = error.masked_fill(x.value == -torch.inf, torch.inf)
    return _Estimate(value, error)


def _as_factor(terms: Terms, up: _Estimate) -> _Estimate:
    value = up_factor(terms.activation, up.value)
    return up if value is up.value else _Estimate(value, up.error + _epilogue_type(terms).eps * _finite(value.abs()))


def _multiplied(terms: Terms, x: _Estimate, y: _Estimate) -> _Estimate:
    value, info = x.value * y.value, _epilogue_type(terms)
    error = x.value.abs() * y.error + y.value.abs() * x.error + x.error * y.error + info.eps * (value.abs() + info.tiny)
    unknown = x.error.isinf() | y.error.isinf()
    for one, other in ((x, y), (y, x)):  # infinity times a value whose sign is in doubt
        unknown = unknown | (one.value.isinf() & (other.value.abs() <= other.error))
    if terms.activation is ActivationKind.RELU2:  # the square alone may overflow
        unknown = unknown | (x.value.isfinite() & (x.value + x.error > info.max))
    return _Estimate(value, _finite(error).masked_fill(unknown, torch.inf))


def summation_error(terms: Terms) -> torch.Tensor:
    """Each addition may lose one unit in the last place of the running sum, since tensor cores truncate.

    Infinite where a running sum could overflow. Infinite and NaN operands count as 0: they decide the result alone.
    """
    arithmetic = terms.arithmetic
    if arithmetic.accumulator == torch.int32 or not (terms.a.numel() and terms.b.numel()):
        return terms.a.new_zeros(())
    info = torch.finfo(arithmetic.accumulator)
    a, b = (x.nan_to_num(0.0, 0.0, 0.0) for x in rounded_operands(terms))
    size_a, size_b = _size(a, terms.kinds[0]), _size(b, terms.kinds[1])
    short_runs = arithmetic.math is MathPrecision.FP8
    error = peak = a.new_zeros(())
    # Nothing is lost from whole numbers while they fit the accumulator.
    if terms.f16x3 or not (
        all(torch.equal(x, x.round()) for x in (a, b))
        and terms.initial % 1 == 0
        and (size_a @ size_b).max() + abs(terms.initial) <= 1 / info.eps
        and (not short_runs or _FP8_RUN * size_a.max() * size_b.max() <= 1 / _FP8_EPS)
    ):
        peak, mass = _running_sums(a, b, size_a, size_b)
        peak = peak + abs(terms.initial)
        error = (a.shape[-1] + _SPARE_ADDITIONS) * info.eps * (peak + info.tiny)
        if short_runs:
            error = error + min(a.shape[-1], _FP8_RUN) * _FP8_EPS * mass
    if terms.f16x3:
        across = a.abs().amax(-1, True) * b.abs().sum(-2, True) + a.abs().sum(-1, True) * b.abs().amax(-2, True)
        error = error + _F16X3_FLOOR * across
    if arithmetic.math is MathPrecision.TF32:
        tie_a, tie_b = _ties(terms.a), _ties(terms.b)
        error = error + tie_a @ (size_b + tie_b) + size_a @ tie_b
    return error.where(peak + error <= info.max, torch.inf)


def _size(x: torch.Tensor, kind: ElementKind) -> torch.Tensor:
    """Tensor cores align products by their exponents, and a subnormal has that of the smallest normal number."""
    return x.abs().clamp(min=torch.finfo(kind.dtype).tiny if kind.dtype.is_floating_point else 0.0)


def _running_sums(
    a: torch.Tensor, b: torch.Tensor, size_a: torch.Tensor, size_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A limit on the sum over any slice of K, and the sum of the products' magnitudes."""
    running = lowest = highest = mass = heaviest = a.new_zeros(())
    for start in range(0, a.shape[-1], _STRETCH):
        stretch = slice(start, start + _STRETCH)
        running = running + a[..., stretch] @ b[..., stretch, :]
        lowest, highest = lowest.minimum(running), highest.maximum(running)
        weight = size_a[..., stretch] @ size_b[..., stretch, :]
        mass, heaviest = mass + weight, heaviest.maximum(weight)
    return mass.minimum(highest - lowest + heaviest), mass


def _ties(x: torch.Tensor) -> torch.Tensor:
    """The distance between the two nearest tf32 values where `x` is halfway between them, and 0 elsewhere."""
    step = spacing(x, torch.float32, TF32_EPS)
    return step.where((x / step).frac().abs() == 0.5, 0.0)
