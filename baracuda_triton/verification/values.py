"""Random values that keep a result sensitive to every term, and away from saturation."""

import math

import torch

from ..problem import Problem
from ..vocabulary.kinds import ElementKind, MathPrecision

# Past this K, and for fp8, the bound on rounding would hide a lost product. Sums of whole numbers are exact.
_LONG_SUM = 2**14
_WHOLE_SPREAD, _WHOLE_LIMIT = 2.5, 8


class Values:
    """Draws the operands of one problem, and chooses `alpha` and `beta` to suit them."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._device = problem.device.torch_device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._whole = problem.arithmetic.math is MathPrecision.FP8 or problem.k > _LONG_SUM
        self._typical = 1.5 if problem.d.dtype.is_floating_point else 6.0 if problem.gated else 30.0
        if problem.d.dtype == torch.uint8:  # only positive results are in range
            self._typical *= 2
        (mean_a, spread_a), (mean_b, spread_b) = self._moments(problem.a_kind), self._moments(problem.b_kind)
        k = max(problem.k, 1)
        typical_sum = k * mean_a * mean_b + math.sqrt(k) * math.hypot(mean_a, spread_a) * math.hypot(mean_b, spread_b)
        self.alpha = 1.0 if problem.exact else float(f"{self._typical / typical_sum:.3g}")
        self.beta = 0.0 if problem.c is None else 1.0 if problem.exact else -0.7

    def draw(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Values for the operand `name`, to be copied into `like`."""
        dtype = like.dtype
        if name in ("a", "b") and not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            return self._empty(like, dtype).random_(limits.min, limits.max + 1, generator=self._generator)
        x = self._empty(like, torch.float64 if dtype == torch.float64 else torch.float32)
        if name.startswith("scale"):
            return x.uniform_(0.5, 1.5, generator=self._generator)
        x.normal_(generator=self._generator)
        if name in ("a", "b"):
            return (x * _WHOLE_SPREAD).round().clamp(-_WHOLE_LIMIT, _WHOLE_LIMIT) if self._whole else x
        x = x.clamp(-4, 4) * min(self._typical, 30.0) / 2
        return x if dtype.is_signed else x.abs()

    def _empty(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(like.shape, dtype=dtype, device=self._device)

    def _moments(self, kind: ElementKind) -> tuple[float, float]:
        """The mean and the standard deviation of an operand's values."""
        if kind.dtype.is_floating_point:
            return 0.0, _WHOLE_SPREAD if self._whole else 1.0
        levels = 2 ** (8 // kind.packing)
        return 0.0 if kind in (ElementKind.S8, ElementKind.S4) else levels / 2, levels / math.sqrt(12)
