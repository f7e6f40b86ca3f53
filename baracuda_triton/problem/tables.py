"""What `Operand.aligned` promises in a table of separate matrices."""

import math
from collections.abc import Sequence

import torch

from .description import ALIGNMENT


def is_aligned(
    name: str,
    dtype: torch.dtype,
    column_major: bool,
    gated: bool,
    addresses: Sequence[int],
    leading: Sequence[int],
    lengths: Sequence[int],
) -> bool:
    """Whether every group gives this operand in whole 16-byte pieces. `lengths` are of the contiguous dimension."""
    halves = 2 if gated and name in ("b", "c") and not column_major else 1  # the up half starts on a boundary too
    unit = math.gcd(*leading, *(length // halves for length in lengths)) * dtype.itemsize
    # Aligned operands may be read through TMA, which cannot repeat a row.
    return math.gcd(unit, *addresses) % ALIGNMENT == 0 and (name == "c" or all(leading))
