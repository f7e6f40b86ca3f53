"""Whether two strided windows of memory share a byte. Exact, so that column slices of one buffer count as apart."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from ..errors import InvalidProblemError

NO_MEMORY = "an operand has elements but no memory; its storage may have been freed"
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_MAX_WORK = 100_000  # steps of NumPy's search, which is exponential at worst; ordinary slices take a handful


class Window(NamedTuple):
    """Strided memory. Strides count elements, and are not negative."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Window":
        return cls(tensor.data_ptr(), tensor.itemsize, tuple(tensor.shape), tensor.stride())

    @property
    def nbytes(self) -> int:
        """From its first byte to its last, gaps included."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.itemsize


def overlap(first: Window, second: Window) -> bool:
    """Whether they share a byte. Windows too large or too entangled to decide count as overlapping."""
    if first.address > second.address:
        first, second = second, first
    distance = second.address - first.address
    return distance < first.nbytes and second.nbytes > 0 and _share_a_byte(first[1:], second[1:], distance)


def overlaps_itself(window: Window) -> bool:
    """Whether two of its indices name the same element."""
    if not window.nbytes:
        return False
    # If two indices collide, then so does the first slice with a later one, along the first axis in which they differ.
    for axis, (size, stride) in enumerate(zip(window.shape, window.strides, strict=True)):
        shape, strides = window.shape[axis + 1 :], window.strides[axis:]
        if overlap(Window(0, 1, (1, *shape), strides), Window(stride, 1, (size - 1, *shape), strides)):
            return True
    return False


def first_clash(written: Sequence[Window], read: Sequence[Window]) -> tuple[int, int] | None:
    """Among many matrices, a written one and another that it overlaps, as indices into `[*written, *read]`.

    It sorts their rows, since asking `overlap` of every pair would be quadratic.
    """
    if not written:
        return None
    rows = np.concatenate([_rows(window, owner) for owner, window in enumerate([*written, *read])])
    writes, reads = rows[rows[:, 2] < len(written)], rows[rows[:, 2] >= len(written)]
    writes = writes[writes[:, 0].argsort()]
    # Each row is compared with the last written row that starts before it (for a read: before its end).
    rivals = np.concatenate([np.arange(len(writes)) - 1, np.searchsorted(writes[:, 0], reads[:, 1]) - 1])
    rows = np.concatenate([writes, reads])
    clashes = np.flatnonzero((rivals >= 0) & (writes[rivals, 1] > rows[:, 0]))
    return (int(writes[rivals[clashes[0]], 2]), int(rows[clashes[0], 2])) if clashes.size else None


def _rows(window: Window, owner: int) -> np.ndarray:
    """(start, end, owner) for each run of bytes in a matrix whose last two dimensions are rows and their elements."""
    rows, length, pitch = window.shape[-2], window.shape[-1], window.strides[-2]
    if pitch <= length:
        rows, length = 1, length + (rows - 1) * pitch
    starts = window.address + np.arange(rows) * (pitch * window.itemsize)
    return np.stack([starts, starts + length * window.itemsize, np.full(rows, owner)], axis=1)


@functools.lru_cache(maxsize=1024)
def _share_a_byte(first: tuple, second: tuple, distance: int) -> bool:
    try:
        return np.shares_memory(_phantom(1, *first), _phantom(1 + distance, *second), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return True


def _phantom(address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """An array of bytes with a window's geometry. It must never be read."""
    steps = [(size, stride * itemsize) for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    sizes, byte_strides = zip(*steps, (itemsize, 1), strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": sizes, "strides": byte_strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def has_memory(tensor: torch.Tensor) -> bool:
    """A view at an offset keeps an address that is not null when its storage is freed, as FSDP frees it."""
    return tensor.untyped_storage().nbytes() > tensor.storage_offset() * tensor.itemsize or not tensor.numel()


def check_memory(x: object) -> None:
    if type(x) in PLAIN_TYPES and torch._C._has_storage(x) and not has_memory(x):  # type: ignore[arg-type]
        raise InvalidProblemError(NO_MEMORY)
