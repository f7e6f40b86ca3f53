"""The few calls of the CUDA driver that launching needs.

Triton's launcher would rebuild every TMA descriptor at every call, and needs a C compiler. These are public and stable.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p

from ..vocabulary.errors import InternalError
from .arguments import Descriptor
from .binary import Binary, Box

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_L2_PROMOTION_128B = 2
_TFLOAT32 = 11
_TYPE_BY_SIZE = {1: 0, 2: 1, 4: 2}  # TMA only copies, so unsigned integers stand for every type
TENSOR_MAP_BYTES = 128


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_OVERLAP = LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


@functools.cache
def library() -> ctypes.CDLL:
    cuda = ctypes.CDLL("libcuda.so.1")
    check(cuda.cuInit(0), cuda)
    return cuda


def check(result: int, cuda: ctypes.CDLL | None = None) -> None:
    if result:
        text = c_char_p()
        (cuda or library()).cuGetErrorString(result, byref(text))
        raise InternalError(f"CUDA error {result}: {(text.value or b'unknown').decode()}")


@functools.cache
def primary_context(ordinal: int) -> c_void_p:
    """The context that torch uses on that GPU."""
    device, context = c_int(), c_void_p()
    check(library().cuDeviceGet(byref(device), ordinal))
    check(library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def on_gpu(ordinal: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(primary_context(ordinal)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


def load_function(binary: Binary) -> c_void_p:
    """Load into the current context, for good: a captured graph may outlive every plan."""
    module, function = c_void_p(), c_void_p()
    check(library().cuModuleLoadData(byref(module), binary.cubin))
    check(library().cuModuleGetFunction(byref(function), module, binary.name.encode()))
    check(library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_memory))
    return function


def launch_config(binary: Binary, blocks: int, overlap: bool) -> LaunchConfig:
    return LaunchConfig(
        (blocks, 1, 1), (binary.threads, 1, 1), binary.shared_memory, None, ctypes.pointer(_OVERLAP), overlap
    )


class TensorMap:
    """One descriptor's 128 bytes, encoded again only when its address changes."""

    def __init__(self, descriptor: Descriptor, box: Box) -> None:
        self._storage = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self.location = -(-ctypes.addressof(self._storage) // TENSOR_MAP_BYTES) * TENSOR_MAP_BYTES
        self.address: int | None = None
        self._base = c_void_p()
        size, rank = descriptor.dtype.itemsize, len(descriptor.shape)
        self._arguments = (
            c_void_p(self.location),
            _TFLOAT32 if descriptor.round_tf32 else _TYPE_BY_SIZE[size],
            rank,
            self._base,
            (c_uint64 * rank)(*reversed(descriptor.shape)),
            (c_uint64 * rank)(*(stride * size for stride in reversed(descriptor.strides[:-1]))),
            (c_uint32 * rank)(*reversed(box.shape)),
            (c_uint32 * rank)(*[1] * rank),
            0,
            box.swizzle,
            _L2_PROMOTION_128B,
            0,
        )
        # CUTLASS clears a bit of small tensors' descriptors, for a fault on Blackwell. On Hopper it is never set.
        self._encode = library().cuTensorMapEncodeTiled

    def move_to(self, address: int) -> None:
        self.address = None
        self._base.value = address
        check(self._encode(*self._arguments))
        self.address = address
