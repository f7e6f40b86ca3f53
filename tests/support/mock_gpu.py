"""CPU tensors taken for a GPU's: plans are selected, lowered and launched as there, into a driver that only listens."""

import ctypes
import struct
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from baracuda_triton.functional import eager, layout
from baracuda_triton.planner import plan, warming
from baracuda_triton.runtime import cuda
from baracuda_triton.runtime.launch import Binary, Box, Descriptor

SUCCESS = driver.CUresult.CUDA_SUCCESS
CONTEXT = 0xC0


class MockGpu:
    """`compiles` has a set of kernels for each time that a caller waited for the compiler."""

    def __init__(self, monkeypatch, card):
        self.card = card._replace(ordinal=0)
        self.launches, self.encoded, self.compiles, self.contexts = [], [], [], [None]
        self.status, self.listening = SUCCESS, True
        self.graph = None  # its nodes, while one is being captured
        self._kernels, self._compiled = [], set()
        for name in ("cuInit", "cuDeviceGet", "cuFuncSetAttribute", "cuModuleLoadData"):
            monkeypatch.setattr(driver, name, lambda *_: (SUCCESS, None))
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(driver, name, getattr(self, name))
        monkeypatch.setattr(cuda, "_primary_context", cuda._primary_context.__wrapped__)
        monkeypatch.setattr(cuda, "_loaded", {})
        monkeypatch.setattr(cuda, "_encoder", lambda: self._encode)
        monkeypatch.setattr(cuda, "binary_for", self._binary_for)
        monkeypatch.setattr(plan, "is_ready", lambda kernel, device: kernel in self._compiled)
        monkeypatch.setattr(warming, "compile_in_parallel", self._compile)
        monkeypatch.setattr(eager, "allocator", lambda device: torch._C._dynamo.guards._empty_strided_cpu)
        monkeypatch.setattr(eager, "stream_reader", lambda device: int)
        for module in (eager, layout):
            monkeypatch.setattr(module, "device_for", lambda device: self.card)

    def _compile(self, kernels, progress=False):
        if missing := set(kernels) - self._compiled:
            self._compiled |= missing
            self.compiles.append(missing)

    def _binary_for(self, kernel):
        self._compile([kernel])
        self._kernels.append(kernel)
        boxes = [Box(list(x.block), 3) for x in kernel.runtime_arguments if isinstance(x, Descriptor)]
        return Binary(str(len(self._kernels) - 1), b"", 32 * kernel.warps, 0, cuda.parameter_sizes(kernel), boxes)

    def cuModuleGetFunction(self, module, name):
        return SUCCESS, self._kernels[int(name)]

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, CONTEXT

    def cuCtxGetCurrent(self):
        return SUCCESS, self.contexts[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        return SUCCESS, self.contexts.pop()

    def _encode(self, target, dtype, rank, address, shape, strides, *options):
        """A descriptor is its address, its shape and its strides in bytes, the fastest dimension first."""
        if self.listening:
            self.encoded.append(address.value)
            numbers = ctypes.string_at(shape, 32) + ctypes.string_at(strides, 24)
            ctypes.memmove(target, struct.pack("q", address.value) + numbers, 64)
        return 0

    def cuTensorMapReplaceAddress(self, view, address):
        ctypes.c_int64.from_address(view.getPtr()).value = address
        return (SUCCESS,)

    def cuStreamIsCapturing(self, stream):
        return SUCCESS, self.graph is not None

    def cuStreamGetCaptureInfo(self, stream):
        return SUCCESS, 1, 0, None, self.graph[-1:], 1

    def cuLaunchKernelEx(self, config, kernel, parameters, extra):
        if self.graph is not None:
            self.graph.append(len(self.graph))
        if self.listening:
            sizes = cuda.parameter_sizes(kernel)
            cells, values = (ctypes.c_void_p * len(sizes)).from_address(parameters), []
            for cell, size in zip(cells, sizes, strict=True):
                assert cell % size == 0
                values += struct.unpack_from({4: "i", 8: "q", 128: "8q"}[size], ctypes.string_at(cell, size))
            where = {"stream": int(config.hStream), "context": self.contexts[-1], "pdl": config.numAttrs}
            self.launches.append(SimpleNamespace(kernel=kernel, blocks=config.gridDimX, values=values, **where))
        return (self.status,)
