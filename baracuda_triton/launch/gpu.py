"""Starting a plan's kernels on a GPU, with as little work per call as possible."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_int64, c_void_p

from ..problem import Device
from ..versions import mismatch
from ..vocabulary.errors import InternalError
from . import driver
from .arguments import ADDRESS_SLOTS, SCALAR_SLOTS, SLOTS, Descriptor, Integer, Kernel, Launch, Place, Pointer, Scalar
from .binary import Binary
from .store import binary_for

_loaded: dict[tuple[Kernel, int | None], tuple[Binary, c_void_p]] = {}


class GpuRunner:
    """Every kernel parameter is a pointer to a cell of host memory, set up once.

    A call writes its addresses into the frame of cells, in one step, and hands the driver the same pointers again.
    """

    def __init__(self, launches: Sequence[Launch], device: Device) -> None:
        assert device.ordinal is not None
        self._ordinal = device.ordinal
        self._context = driver.primary_context(device.ordinal).value
        self._current_context = c_void_p()
        self._current_context_ref = byref(self._current_context)
        self._get_context = driver.library().cuCtxGetCurrent
        self._launch = driver.library().cuLaunchKernelEx
        self._lock = threading.Lock()
        self._frame = (c_int64 * len(SLOTS))()
        self._pack = struct.Struct(f"Q{len(SCALAR_SLOTS)}d{len(ADDRESS_SLOTS)}Q").pack_into
        self._constants: list[c_int64] = []
        self._shifted: list[tuple[c_int64, int, int, int]] = []  # a cell, made from a slot, an offset and a mask
        self._maps: list[tuple[driver.TensorMap, int, int]] = []
        with driver.on_gpu(device.ordinal):
            self._steps = [self._prepare(launch, device) for launch in launches]

    def run(self, stream: int, values: tuple[float, ...]) -> None:
        with self._lock:
            self._get_context(self._current_context_ref)
            if self._current_context.value == self._context:
                frame = self._frame
                self._pack(frame, 0, *values)
                for cell, slot, offset, mask in self._shifted:
                    cell.value = frame[slot] + offset & mask
                for tensor_map, slot, offset in self._maps:
                    if frame[slot] + offset != tensor_map.address:
                        tensor_map.move_to(frame[slot] + offset)
                for config, config_ref, function, parameters in self._steps:
                    config.stream = stream
                    if result := self._launch(config_ref, function, parameters, None):
                        driver.check(result)
                return
        with driver.on_gpu(self._ordinal):
            self.run(stream, values)

    def _prepare(self, launch: Launch, device: Device) -> tuple[driver.LaunchConfig, object, c_void_p, object]:
        binary, function = _load(launch.kernel, device)
        boxes = iter(binary.boxes)
        cells: list[int] = []
        for argument in launch.kernel.runtime_arguments:
            match argument:
                case Integer(value=value):
                    cells.append(self._constant(value))
                case Pointer(place=place):
                    cells.append(self._cell(place))
                case Scalar(slot=slot):
                    cells.append(self._cell(Place(slot)))
                case Descriptor(place=place):
                    tensor_map = driver.TensorMap(argument, next(boxes))
                    self._maps.append((tensor_map, SLOTS.index(place.slot), place.offset))
                    cells += [tensor_map.location, *map(self._constant, argument.shape + argument.strides)]
        cells += [
            self._cell(launch.scratch, driver.TENSOR_MAP_BYTES) if launch.scratch else self._constant(0),
            self._constant(0),
        ]
        config = driver.launch_config(binary, launch.blocks, launch.overlap)
        return config, byref(config), function, (c_void_p * len(cells))(*cells)

    def _constant(self, value: int) -> int:
        """Cells are little-endian, so a 32-bit parameter reads the low half."""
        self._constants.append(c_int64(value))
        return addressof(self._constants[-1])

    def _cell(self, place: Place, alignment: int = 1) -> int:
        slot = SLOTS.index(place.slot)
        if not place.offset and alignment == 1:
            return addressof(self._frame) + slot * ctypes.sizeof(c_int64)
        self._shifted.append((c_int64(), slot, place.offset + alignment - 1, -alignment))
        return addressof(self._shifted[-1][0])


def parameter_sizes(kernel: Kernel) -> list[int]:
    """The parameters that `GpuRunner` passes, in bytes. Triton appends two: scratch memory, and its profiler's."""
    sizes = []
    for argument in kernel.runtime_arguments:
        if isinstance(argument, Descriptor):
            sizes += [driver.TENSOR_MAP_BYTES, *[4] * len(argument.shape), *[8] * len(argument.strides)]
        else:
            sizes.append(argument.bits // 8 if isinstance(argument, Integer) else 8)
    return [*sizes, 8, 8]


def _load(kernel: Kernel, device: Device) -> tuple[Binary, c_void_p]:
    key = (kernel, device.ordinal)
    if key not in _loaded:
        binary = binary_for(kernel)
        if binary.parameter_sizes != parameter_sizes(kernel):
            raise mismatch("triton", "it passes kernel parameters in another way")
        if binary.shared_memory > device.shared_memory:
            raise InternalError(
                f"the kernel needs {binary.shared_memory} bytes of shared memory, of {device.shared_memory}"
            )
        _loaded[key] = (binary._replace(cubin=b""), driver.load_function(binary))
    return _loaded[key]
