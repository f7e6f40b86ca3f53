"""The int32 arrays on the host that the grouped functions take."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from ..plans.pointers import address_of
from ..problem.checks import SIZE_LIMIT
from ..vocabulary.errors import InvalidProblemError, NotSupportedError

HostArray = Sequence[int] | np.ndarray | torch.Tensor | int | None


def is_null(array: HostArray) -> bool:
    return array is None or (isinstance(array, int | np.integer) and array == 0)


def read_host_array(name: str, array: HostArray, groups: int, per_group: int = 1) -> np.ndarray:
    """The values for the first `groups` groups."""
    length = groups * per_group
    if isinstance(array, torch.Tensor):
        if array.dtype != torch.int32 or not array.is_cpu or array.layout is not torch.strided:
            raise InvalidProblemError(
                f"{name} is a {array.dtype} tensor on device {array.device} and must be a dense torch.int32 on the CPU"
            )
        values = array.resolve_neg().numpy().ravel()
    elif isinstance(array, Sequence | np.ndarray):
        values = _whole_numbers(name, array)
    elif not (address := address_of(name, array)):
        raise InvalidProblemError(f"{name} is null and must be a list, an array, a CPU tensor or an address")
    elif groups >= SIZE_LIMIT:
        raise NotSupportedError(f"group_count = {groups} is not supported: it must be below 2^31")
    else:
        values = np.frombuffer(ctypes.string_at(address, 4 * length), np.int32)
    if len(values) < length:
        raise InvalidProblemError(f"{name} is too small: it has {len(values)} values and must have {length}")
    return values[:length]


def _whole_numbers(name: str, array: Sequence[int] | np.ndarray) -> np.ndarray:
    try:
        values = np.asarray(array).ravel()
    except (TypeError, ValueError, RuntimeError):
        values = np.array([None])
    if values.size and values.dtype.kind not in "iu":
        raise InvalidProblemError(f"{name} is {array!r:.60} and must hold whole numbers that fit 32 bits")
    return values
