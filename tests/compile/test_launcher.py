"""What reaches the CUDA driver, seen by a stand-in for it."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from baracuda_triton.launch import driver, gpu
from baracuda_triton.launch.store import binary_for
from baracuda_triton.planning import plan_with
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.vocabulary.errors import InternalError

from .cases import TMA_CASES, build, needs_hopper_kernels

pytestmark = needs_hopper_kernels

A, B, D, WORKSPACE, STREAM = (0x7F00_0000_0000 + (index << 32) for index in range(5))
Address = ctypes.c_void_p


class Driver:
    """Its functions are real C function pointers, so arguments are converted as they are for the driver."""

    def __init__(self):
        self.launches, self.maps, self.sizes, self.contexts, self.result = [], [], [], [None], 0
        int32, uint32s, uint64s = ctypes.c_int, ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_uint64)
        self.cuLaunchKernelEx = ctypes.CFUNCTYPE(int32, *[Address] * 4)(self._launch)
        encode = ctypes.CFUNCTYPE(
            int32, Address, int32, int32, Address, uint64s, uint64s, uint32s, uint32s, *[int32] * 4
        )
        self.cuTensorMapEncodeTiled = encode(self._encode)

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = 0xC0

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, context):
        self.contexts.pop()

    def _encode(self, target, dtype, rank, address, shape, strides, box, steps, *options):
        assert target % 64 == 0
        self.maps.append((address, shape[:rank], strides[: rank - 1], box[:rank]))
        ctypes.memmove(target, struct.pack("Q", address), 8)
        return 0

    def _launch(self, config, function, parameters, extra):
        sizes = self.sizes[len(self.launches) % len(self.sizes)]
        cells = (Address * len(sizes)).from_address(parameters)
        values = [
            int.from_bytes(ctypes.string_at(cell, min(size, 8)), "little")
            for cell, size in zip(cells, sizes, strict=True)
        ]
        grid, _, _, threads, _, _, shared, stream = struct.unpack("7IQ", ctypes.string_at(config, 40))
        self.launches.append(
            SimpleNamespace(
                values=values, grid=grid, threads=threads, shared=shared, stream=stream, context=self.contexts[-1]
            )
        )
        return self.result


@pytest.fixture
def cuda(monkeypatch):
    stand_in = Driver()
    monkeypatch.setattr(driver, "library", lambda: stand_in)
    monkeypatch.setattr(driver, "primary_context", driver.primary_context.__wrapped__)
    monkeypatch.setattr(gpu, "_loaded", {})
    return stand_in


def split_plan(cuda):
    plan = plan_with(*build(KNOWN_GPUS["sm90"]._replace(ordinal=1), *TMA_CASES["split"]))
    cuda.sizes = [binary_for(launch.kernel).parameter_sizes for launch in plan.launches]
    return plan


def test_arguments_arrive_in_order_on_the_right_gpu_and_stream(cuda):
    split_plan(cuda).run(STREAM, WORKSPACE, 0.1, 0.0, A, B, D)
    product, finish = cuda.launches
    assert [value for value in product.values if value >= A] == [A, B, WORKSPACE, WORKSPACE, A, B]
    assert product.values[1:9] == [1, 2, 5, 264, 264, 5 * 264, 264, 1]
    assert cuda.maps[0] == (A, [264, 5, 2, 1], [528, 5 * 528, 528], [64, 16, 1, 1])
    assert (product.grid, product.threads) == (2 * 2 * 5, 256)
    assert finish.values[0] == WORKSPACE and D in finish.values
    assert finish.values[-3:] == [struct.unpack("Q", struct.pack("d", 0.1))[0], 0, 0]
    assert {(launch.stream, launch.context) for launch in cuda.launches} == {(STREAM, 0xC0)}
    assert cuda.contexts == [None]


def test_only_descriptors_whose_address_changed_are_encoded_again(cuda):
    plan = split_plan(cuda)
    plan.run(STREAM, WORKSPACE, 1.0, 0.0, A, B, D)
    plan.run(STREAM, WORKSPACE, 1.0, 0.0, A + 256, B, D)
    assert [address for address, *_ in cuda.maps] == [A, B, WORKSPACE, A + 256]
    assert cuda.launches[2].values[0] == A + 256


def test_a_failed_launch_raises_and_the_next_one_works(cuda):
    plan = split_plan(cuda)
    cuda.sizes, cuda.result = cuda.sizes[:1] + cuda.sizes, 700
    with pytest.raises(InternalError, match="CUDA error 700"):
        plan.run(STREAM, WORKSPACE, 1.0, 0.0, A, B, D)
    cuda.result = 0
    plan.run(STREAM, WORKSPACE, 1.0, 0.0, A, B, D)
    assert len(cuda.launches) == 3
