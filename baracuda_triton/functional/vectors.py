"""Biases and scales whose shapes are abbreviated. Each is given its full shape, unless two readings fit."""

from typing import Any

from torch import Tensor

from ..problem.checks import SCALE_GROUPS
from ..vocabulary.errors import InvalidProblemError


def of_each_output(scale: Any, weight: Any) -> Any:
    """`linear` also takes a scale for each output as (..., N, 1)."""
    stands = isinstance(scale, Tensor) and scale.dim() > 1 and scale.shape[-1] == 1 and getattr(weight, "ndim", 0) > 1
    return scale.mT if stands and scale.shape[-2] == weight.shape[-2] else scale


def of_groups(name: str, x: Any, groups: int, m: int | None, n: int | None, packed_k: int = 0) -> Any:
    """A bias or scale of a grouped product. `m` and `n` are None where the groups differ in them."""
    if not isinstance(x, Tensor) or x.dim() not in (1, 2) or x.numel() == 1:
        return x
    if name == "bias":
        return x.unsqueeze(1) if x.dim() == 2 else x
    if x.dim() == 2:
        if name == "scale_a":
            return x
        along_k = x.shape[0] > 1 and x.shape[1] == n and any(-(-packed_k // g) == x.shape[0] for g in SCALE_GROUPS)
        if along_k and x.shape[0] == groups:
            raise two_readings(name, x, ("for each group", (groups, 1, n)), ("for each run of K", (1, *x.shape)))
        return x if along_k else x.unsqueeze(1)
    line, count, shape = ("row", m, (m, 1)) if name == "scale_a" else ("column", n, (1, n))
    if x.shape[0] != groups:
        return x
    if count == groups:
        raise two_readings(name, x, ("for each group", (groups, 1, 1)), (f"for each {line}", shape))
    return x.view(-1, 1, 1)


def two_readings(name: str, x: Any, *readings: tuple[str, tuple[Any, ...]]) -> InvalidProblemError:
    choices = ", or ".join(f"values {meaning}, to be given as {shape}" for meaning, shape in readings)
    return InvalidProblemError(f"{name} has shape {tuple(x.shape)}, which is ambiguous here: it could hold {choices}")
