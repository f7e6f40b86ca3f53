"""Groups whose matrices lie apart: the arrays of their addresses and sizes, which a kernel reads on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .operands import ALIGNMENT, DECLARED, Layout

_ANY_LEADING = 1024  # in a layout, in place of the leading dimensions that the array holds


class Matrices(NamedTuple):
    """One operand of every group. A group that lacks it has the address 0."""

    dtype: torch.dtype
    column_major: bool
    addresses: Sequence[int]
    leading: Sequence[int]
    lengths: Sequence[int]  # of the contiguous dimension

    def layout(self, name: str, gated: bool) -> Layout:
        """Here `aligned` promises that every group gives the operand in whole 16-byte vectors."""
        halves = 2 if gated and DECLARED[name].axes[1] == "n" and not self.column_major else 1  # the up half too
        unit = math.gcd(*self.leading, *(length // halves for length in self.lengths)) * self.dtype.itemsize
        # Aligned operands may be read through TMA, which cannot repeat a row.
        repeats = name != "c" and any(at and not step for at, step in zip(self.addresses, self.leading, strict=True))
        strides = (1, _ANY_LEADING) if self.column_major else (_ANY_LEADING, 1)
        return Layout(self.dtype, *strides, aligned=math.gcd(unit, *self.addresses) % ALIGNMENT == 0 and not repeats)


def upload_arrays(
    sizes: Sequence[tuple[int, int, int]], operands: Mapping[str, Matrices], device: torch.device
) -> tuple[Tensor, dict[str, int]]:
    """One tensor of all the arrays, copied without synchronising, and each array's address by its launch slot."""
    arrays = {name: x.addresses for name, x in operands.items()}
    arrays |= {"ld" + name: x.leading for name, x in operands.items()}
    triples = np.array([*sizes, *[(0, 0, 0)] * (len(sizes) % 2)], np.int32).ravel().view(np.int64)
    uploaded = _upload(np.append(np.array(list(arrays.values()), np.int64), triples), device)
    return uploaded, {name: uploaded.data_ptr() + 8 * len(sizes) * row for row, name in enumerate([*arrays, "offs"])}


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(values)
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)
    # A captured copy would read host memory at every replay. These kernels hold the numbers as their arguments.
    uploaded = torch.zeros((len(values), 1), dtype=torch.int64, device=device)
    torch._foreach_add_(uploaded.unbind(), values.tolist())
    return uploaded
