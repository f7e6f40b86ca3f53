"""Rounding float64 to a narrower type in one step. `Tensor.to` goes through float32, and so rounds twice."""

import torch

TF32_EPS = 2.0**-10
_EXPONENT_BITS = 0x7FF << 52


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
