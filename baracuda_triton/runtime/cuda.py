"""Starting a plan's kernels through the CUDA driver, with as little work per call as possible.

Triton's launcher would rebuild every TMA descriptor at every call, and needs a C compiler.
"""

import contextlib
import ctypes
import functools
import mmap
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from ..errors import InternalError
from ..problem import Device, round_up
from ..versions import mismatch
from .binaries import binary_for, is_compiled
from .launch import OVERLAPS, SLOTS, Address, Binary, Box, Descriptor, Integer, Kernel, Launch, Place, Runner, Scalar
from .tracing import Symbol

_MAP_WORDS = 16  # a TMA descriptor has 128 bytes
_Type = driver.CUtensorMapDataType
# TMA only copies, so unsigned integers stand for every type.
_TYPE_BY_SIZE = {size: getattr(_Type, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}") for size in (1, 2, 4)}
_WORDS = (*SLOTS, OVERLAPS)
_TRUE = struct.unpack("q", struct.pack("d", 1.0))[0]
_last_captured: list[Any] = []  # the graph node of our latest kernel
_loaded: dict[tuple[Kernel, int | None], tuple[Binary, Any]] = {}


class Program:
    """Launches whose integers are symbols. It serves every plan whose lowering replays the same trace.

    Each kernel parameter points, for good, at a word of one frame of host memory. The frame holds a run's addresses,
    then constants, and last the state of the plan that ran last: its integers and its descriptors.
    """

    def __init__(self, launches: Sequence[Launch], device: Device, addresses: int) -> None:
        """A run passes that many of `ADDRESS_SLOTS`."""
        self._context = _primary_context(device.ordinal)
        self._lock = threading.Lock()
        self._pack = struct.Struct(f"Q2d{addresses}Q").pack_into
        arguments = [argument for launch in launches for argument in launch.kernel.runtime_arguments]
        descriptors = sum(isinstance(argument, Descriptor) for argument in arguments)
        most = len(_WORDS) + 2 * len(arguments) + 17 * descriptors + 5 * len(launches)  # words of either kind
        self._fixed_words = round_up(most, _MAP_WORDS)
        memory = mmap.mmap(-1, 8 * (2 * self._fixed_words + descriptors * _MAP_WORDS), mmap.MAP_PRIVATE)  # so aligned
        self._frame, self._base = memoryview(memory).cast("q"), ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._free, self._values_at = len(_WORDS), self._fixed_words + descriptors * (_MAP_WORDS + 1)
        self._frame[len(SLOTS)], self._pdl = _TRUE, all(launch.pdl for launch in launches)
        self._symbols: dict[str, int] = {}
        self.symbols: list[Any] = []  # whose values `bind` takes
        self._shifted: list[tuple[int, int, int, int]] = []  # a word, made from a slot, another word and an alignment
        # For each descriptor: a view of it, the words with the address that it holds and should hold, and its encoder.
        self._maps: list[tuple[Any, int, int, Callable[[], int]]] = []
        with _current(self._context):
            self._steps = [self._prepare(launch, device) for launch in launches]
        self._region = self._frame[self._fixed_words : self._values_at + len(self.symbols)].cast("B")
        self._state: bytearray | None = None  # whose contents the region holds
        self._pack_values = struct.Struct(f"{len(self.symbols)}q").pack

    def bind(self, values: Sequence[int]) -> Runner:
        return functools.partial(Program.run, self, bytearray(self._pack_values(*values)))

    def run(self, state: bytearray, stream: int, workspace: int, alpha: float, beta: float, at: Sequence[int]) -> None:
        if driver.cuCtxGetCurrent()[1] != self._context:
            with _current(self._context):
                return self.run(state, stream, workspace, alpha, beta, at)
        with self._lock:
            frame = self._frame
            self._pack(frame, 0, workspace, alpha, beta, *at)
            if state is not self._state:
                self._switch_to(state)
            for word, slot, offset, alignment in self._shifted:
                frame[word] = -(-(frame[slot] + frame[offset]) // alignment) * alignment
            if self._state is None:
                for _, held, wanted, encode in self._maps:
                    if status := encode():
                        _check(status)
                    frame[held] = frame[wanted]
                self._state = state
            for view, held, wanted, _ in self._maps:
                if frame[held] != frame[wanted]:
                    frame[held] = 0
                    if status := driver.cuTensorMapReplaceAddress(view, frame[wanted])[0]:
                        _check(status)
                    frame[held] = frame[wanted]
            if stream and self._pdl and driver.cuStreamIsCapturing(stream)[1]:
                return self._capture(stream)
            for config, function, parameters, _, _ in self._steps:
                config.hStream = stream
                if status := driver.cuLaunchKernelEx(config, function, parameters, 0)[0]:
                    _check(status)
        return None

    def _capture(self, stream: int) -> None:
        """In a graph, PDL delays a kernel by 0.4 us if the one before does not signal it, as torch's do not."""
        for config, function, parameters, _, _ in self._steps:
            overlaps = _latest_nodes(stream) == _last_captured
            try:
                config.hStream, config.numAttrs, self._frame[len(SLOTS)] = stream, int(overlaps), _TRUE * overlaps
                _check(*driver.cuLaunchKernelEx(config, function, parameters, 0))
            finally:
                config.numAttrs, self._frame[len(SLOTS)] = 1, _TRUE
            _last_captured[:] = _latest_nodes(stream)

    def _switch_to(self, state: bytearray) -> None:
        """A state that has never run holds only integers, and is not current until its descriptors are encoded.

        No state is current meanwhile, so that Ctrl-C cannot leave a mixture of two.
        """
        region = self._region
        if self._state is not None:
            self._state[:], self._state = region, None
        region[len(region) - len(state) :] = state
        for config, _, _, blocks, _ in self._steps:
            config.gridDimX = self._frame[blocks]
        self._state = state if len(state) == len(region) else None

    def _prepare(self, launch: Launch, device: Device) -> tuple[Any, Any, int, int, Any]:
        binary, function = _load(launch.kernel, device)
        boxes, words = iter(binary.boxes), []
        for argument in launch.kernel.runtime_arguments:
            match argument:
                case Integer(value=value):
                    words.append(self._word(value))  # little-endian, so a 32-bit parameter reads the low half
                case Address(place=place):
                    words.append(self._address(place))
                case Scalar(slot=slot):
                    words.append(_WORDS.index(slot))
                case Descriptor():
                    words += self._describe(argument, next(boxes))
        scratch = self._address(Place("workspace"), 8 * _MAP_WORDS) if launch.kernel.scratch_bytes else self._word(0)
        words += [scratch, self._word(0)]
        parameters = (ctypes.c_void_p * len(words))(*(self._base + 8 * word for word in words))
        config, pdl = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = binary.threads, binary.shared_memory
        config.attrs, config.numAttrs = [pdl], int(launch.pdl)
        return config, function, ctypes.addressof(parameters), self._word(launch.blocks), parameters

    def _word(self, value: Any) -> int:
        if type(value) is not Symbol:
            self._frame[self._free] = value
            self._free += 1
            return self._free - 1
        if value.name not in self._symbols:
            self._symbols[value.name] = self._values_at + len(self.symbols)
            self.symbols.append(value)
        return self._symbols[value.name]

    def _array(self, values: Sequence[Any]) -> ctypes.c_void_p:
        start = self._values_at + len(self.symbols)
        self.symbols += values
        return ctypes.c_void_p(self._base + 8 * start)

    def _address(self, place: Place, alignment: int = 1) -> int:
        if type(place.offset) is int and not place.offset and alignment == 1:
            return SLOTS.index(place.slot)
        self._shifted.append((self._word(0), SLOTS.index(place.slot), self._word(place.offset), alignment))
        return self._shifted[-1][0]

    def _describe(self, descriptor: Descriptor, box: Box) -> list[int]:
        """The words of a descriptor's parameters: itself, its shape and its strides."""
        word = self._fixed_words + len(self._maps) * _MAP_WORDS
        shape, strides = ([self._word(x) for x in numbers] for numbers in (descriptor.shape, descriptor.strides))
        itemsize, location = descriptor.dtype.itemsize, self._base + 8 * word
        dtype = _Type.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if descriptor.round_tf32 else _TYPE_BY_SIZE[itemsize]
        held, wanted = self._values_at - 1 - len(self._maps), self._address(descriptor.place)
        # The address, the sizes and the strides are views of the frame.
        encode = functools.partial(
            _encoder(),
            ctypes.c_void_p(location),
            int(dtype),
            len(shape),
            ctypes.c_void_p.from_address(self._base + 8 * wanted),
            self._array(descriptor.shape[::-1]),
            self._array([x * itemsize for x in descriptor.strides[-2::-1]]),
            (ctypes.c_uint32 * 4)(box.shape[3], descriptor.lines or box.shape[2], 1, 1),
            (ctypes.c_uint32 * 4)(1, 1, 1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            box.swizzle,
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
        self._maps.append((driver.CUtensorMap(location), held, wanted, encode))
        return [word, *shape, *strides]


def parameter_sizes(kernel: Kernel) -> list[int]:
    """The parameters that a `Program` passes, in bytes. Triton appends two: scratch memory, and its profiler's."""
    sizes = []
    for argument in kernel.runtime_arguments:
        if isinstance(argument, Descriptor):
            sizes += [8 * _MAP_WORDS, *[4] * len(argument.shape), *[8] * len(argument.strides)]
        else:
            sizes.append(argument.bits // 8 if isinstance(argument, Integer) else 8)
    return [*sizes, 8, 8]


def is_ready(kernel: Kernel, device: Device) -> bool:
    return (kernel, device.ordinal) in _loaded or is_compiled(kernel)


def _load(kernel: Kernel, device: Device) -> tuple[Binary, Any]:
    """Load into the current context, for good: a captured graph may outlive every plan."""
    key = (kernel, device.ordinal)
    if key not in _loaded:
        binary = binary_for(kernel)
        if binary.parameter_sizes != parameter_sizes(kernel):
            raise mismatch("triton", "it passes kernel parameters in another way")
        if binary.shared_memory > device.shared_memory:
            raise InternalError(
                f"the kernel needs {binary.shared_memory} bytes of shared memory, of {device.shared_memory}"
            )
        module = _check(*driver.cuModuleLoadData(binary.cubin))
        function = _check(*driver.cuModuleGetFunction(module, binary.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(*driver.cuFuncSetAttribute(function, limit, binary.shared_memory))
        _loaded[key] = (binary._replace(cubin=b""), function)
    return _loaded[key]


@functools.cache
def _encoder() -> Callable[..., int]:
    """`cuTensorMapEncodeTiled`. Its binding copies every array and the result, which a new row count cannot afford.

    CUTLASS then clears a bit for small tensors, against a fault on Blackwell. On Hopper it is never set.
    """
    status, address, _ = driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)
    return ctypes.PYFUNCTYPE(ctypes.c_int)(int(_check(status, address)))


def _latest_nodes(stream: int) -> list[int]:
    status, _, _, _, nodes, *_ = driver.cuStreamGetCaptureInfo(stream)
    return [] if status else [int(node) for node in nodes]


def _check(status: Any, result: Any = None) -> Any:
    if status:
        raise InternalError(f"CUDA error {int(status)}: {driver.CUresult(status).name}")
    return result


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """The context that torch uses on that GPU."""
    _check(*driver.cuInit(0))
    return _check(*driver.cuDevicePrimaryCtxRetain(_check(*driver.cuDeviceGet(ordinal))))


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    _check(*driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
