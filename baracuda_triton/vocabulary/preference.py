"""What a caller may ask of a plan, and what a plan promises in return."""

from typing import NamedTuple

import torch

from .kinds import MathPrecision


class PlanPreference(NamedTuple):
    max_workspace_bytes: int | None = None
    allow_sm90a: bool = True
    batch_invariant: bool = False


class PrecisionGuarantee(NamedTuple):
    math_precision: MathPrecision
    accumulator: torch.dtype
    bit_stable_on_same_hardware: bool
    deterministic: bool
