"""How far an accumulator may be from the exact inner product."""

import torch

from ..vocabulary.kinds import ElementKind, MathPrecision
from .product import multiplicands
from .rounding import TF32_EPS, spacing
from .terms import Terms

_STRETCH = 256  # values of K between looks at the running sum
_SPARE_ADDITIONS = 8  # for summing the slices of K, or the parts of a split f32
_FP8_RUN, _FP8_EPS = 128, 2.0**-13  # fp8 tensor cores keep 14 bits until the sum is promoted to f32


def summation_error(terms: Terms) -> torch.Tensor:
    """Each addition may lose one unit in the last place of the running sum, since tensor cores truncate.

    Infinite where a running sum could overflow. Infinite and NaN operands count as 0: they decide the result alone.
    """
    arithmetic = terms.arithmetic
    if arithmetic.accumulator == torch.int32 or not (terms.a.numel() and terms.b.numel()):
        return terms.a.new_zeros(())
    info = torch.finfo(arithmetic.accumulator)
    a, b = (x.nan_to_num(0.0, 0.0, 0.0) for x in multiplicands(terms))
    size_a, size_b = _size(a, terms.kinds[0]), _size(b, terms.kinds[1])
    short_runs = arithmetic.math is MathPrecision.FP8
    error = peak = a.new_zeros(())
    # Nothing is lost from whole numbers while they fit the accumulator.
    if not (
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
