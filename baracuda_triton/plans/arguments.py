"""Reading the arguments of a call: sizes, pointers and streams."""

import contextlib
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError
from ..packing import Packed
from ..problem import Device
from ..problem.overlap import Window, check_memory
from ..runtime.launch import stream_reader
from ..types import MatrixRef, VectorRef, Workspace

ADDRESS_LIMIT = 2**63

Stream = torch.cuda.Stream | int | None
ASKING: Any = object()  # in place of a stream: check the call, and launch nothing
_VIEWS = (MatrixRef, VectorRef, Workspace)


class NegativeViewError(InvalidProblemError):
    """Only a caller that may allocate can mend it."""


def locate_all(operands: Sequence[Any], facts: list[Any]) -> list[int]:
    """Their addresses. Every other fact that a verdict on them rests on is added to `facts`.

    Warm calls spend most of their time here.
    """
    addresses = [0] * len(operands)
    for slot, x in enumerate(operands):
        if x is None:
            continue
        if type(x) is not Tensor:
            if isinstance(x, Packed):
                facts += (x.kind, x.dim, x.length)
                x = x.data
            elif isinstance(x, _VIEWS):
                facts += (type(x), x[1:])
                x = x[0]
            if not isinstance(x, Tensor):
                addresses[slot] = address = x if type(x) is int else address_of("a pointer", x)
                facts += (slot, address & 15 if 0 < address < ADDRESS_LIMIT else (address,))
                continue
        try:
            addresses[slot] = address = x.data_ptr()
            facts += (slot, address & 15 if address else -1, x.dtype, x.device, x.shape, x.stride())
        except RuntimeError as error:
            raise InvalidProblemError(f"an operand is a tensor without strided memory of its own: {error}") from None
        if x.is_neg():
            raise NegativeViewError("an operand is a negative view, whose memory lacks the sign: use resolve_neg()")
        if x.storage_offset():
            check_memory(x)
    return addresses


def address_of(name: str, pointer: Any) -> int:
    if isinstance(pointer, Tensor):
        return locate_all([pointer], [])[0]
    if pointer is not None and not (isinstance(pointer, numbers.Integral) and 0 <= int(pointer) < ADDRESS_LIMIT):
        raise InvalidProblemError(f"{name} is {pointer!r:.60} and must be a tensor, an address below 2^63, or None")
    return int(pointer or 0)


def window_at(
    name: str, pointer: Any, dtype: torch.dtype | None, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Window:
    """The window that a non-null pointer opens; where it is a tensor, that must hold it. No dtype: bytes of any."""
    window = Window(address_of(name, pointer), dtype.itemsize if dtype else 1, shape, strides)
    if isinstance(pointer, Tensor):
        if dtype and pointer.dtype != dtype:
            raise InvalidProblemError(f"{name} is a tensor of dtype {pointer.dtype} and must be {dtype}")
        if (held := Window.of(pointer).nbytes) < window.nbytes:
            raise InvalidProblemError(f"{name} is too small: the tensor spans {held} bytes, its window {window.nbytes}")
    if not window.address:
        raise InvalidProblemError(f"{name} is null and must be a tensor that has memory, or an address")
    return window


def common_device(pointers: Mapping[str, Any]) -> torch.device | None:
    """The device of those that are tensors; None if none is."""
    devices = {name: pointer.device for name, pointer in pointers.items() if isinstance(pointer, Tensor)}
    first = next(iter(devices), "")
    for name, device in devices.items():
        if device != devices[first]:
            raise InvalidProblemError(f"{name} is on device {device} and must be on {devices[first]}, as {first} is")
    return devices.get(first)


def whole(name: str, value: Any) -> int:
    # 64.0 passes: it equals 64 as a cache key, and the answer must not depend on what was called before.
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if int(value) == value:
            return int(value)
    raise InvalidProblemError(f"{name} is {value!r:.60} and must be a whole number")


def positive(name: str, value: Any) -> int:
    if (size := whole(name, value)) < 1:
        raise InvalidProblemError(f"{name} is {size} and must be at least 1")
    return size


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InvalidProblemError(f"{name} is {value!r:.60} and must be a real number") from None


def stream_handle(stream: Stream, device: Device) -> int:
    if stream is None:
        return stream_reader(device)()
    if type(stream) is int:
        return stream
    if isinstance(stream, torch.cuda.Stream):
        if device.ordinal not in (None, stream.device_index):
            raise InvalidProblemError(f"stream is on {stream.device} and must be on {device.torch_device}")
        return stream.cuda_stream
    if not isinstance(stream, numbers.Integral):
        raise InvalidProblemError(f"stream is {stream!r:.60} and must be a torch.cuda.Stream, a handle, or None")
    return int(stream)


def current_gpu() -> int | None:
    """Whose memory bare addresses are."""
    return torch.cuda.current_device() if _has_gpu() else None


@functools.cache
def _has_gpu() -> bool:
    return torch.cuda.is_available()
