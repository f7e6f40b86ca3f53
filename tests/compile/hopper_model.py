"""A model of Hopper's TMA, barriers and `wgmma`, on which the Gluon kernel runs in the interpreter.

Each role is a thread. Products and stores take effect as late as the hardware may make them, so that reusing a
buffer too early gives a wrong result. Layouts are ignored: the compiler checks those.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from baracuda_triton.kernels import pdl
from baracuda_triton.kernels.tma import kernel, main_loop, producer
from baracuda_triton.kernels.tma import store as store_module
from baracuda_triton.runtime import compiler
from baracuda_triton.runtime import interpreter as our_interpreter
from baracuda_triton.runtime.launch import Descriptor

changed = threading.Condition()
role = threading.local()


def integer(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(tl.core._unwrap_if_constexpr(value))


def tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, data.shape

    def index(self, index):
        return Shared(self.data[integer(index)], self.dtype)

    def slice(self, start, length, dim):
        return Shared(self.data[(slice(None),) * dim + (slice(start, start + length),)], self.dtype)

    def reshape(self, shape):
        return Shared(self.data.reshape(shape), self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(order), self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype
        self.data[...] = values.handle.data

    def load(self, layout):
        return tensor(self.data.copy(), self.dtype)


def allocate(dtype, shape, layout):
    storage = object if dtype == gl.int64 else interpreter._get_np_dtype(dtype)
    return Shared(np.full([integer(size) for size in shape], 0x7F, storage), dtype)


def init(barrier, count):
    barrier.data[0] = SimpleNamespace(count=count, pending=count, nbytes=0, phase=0)


def signal(barrier, arrivals=0, nbytes=0):
    with changed:
        state = barrier.data[0]
        state.pending -= arrivals
        state.nbytes += nbytes
        assert state.pending >= 0 and state.nbytes >= 0
        if state.pending == state.nbytes == 0:
            state.pending, state.phase = state.count, state.phase ^ 1
            changed.notify_all()


def wait(barrier, phase):
    with changed:
        assert changed.wait_for(lambda: barrier.data[0].phase != integer(phase), timeout=30), "deadlock"


class TensorMap:
    def __init__(self, address, dtype, shape, strides, block, round_tf32=False):
        self.address, self.dtype, self.block, self.round_tf32 = address, dtype, list(block), round_tf32
        self.shape = [our_interpreter._scalar(integer(size), np.int32, "i32") for size in shape]
        self.size = dtype.primitive_bitwidth // 8
        self.strides, self.layout = (
            [our_interpreter._scalar(integer(stride), np.int64, "i64") for stride in strides],
            None,
        )
        self.steps = [integer(stride) * self.size for stride in strides]
        assert address % 16 == 0 and all(0 < stride < 2**40 and stride % 16 == 0 for stride in self.steps[:-1])
        assert min(map(integer, shape)) > 0 and max(self.block) <= 256

    def box(self, corner, tile):
        assert list(tile.shape) == self.block and integer(corner[-1]) * self.size % 16 == 0
        at = [index + integer(start) for index, start in zip(np.indices(self.block), corner, strict=True)]
        inside = np.all([(index >= 0) & (index < integer(size)) for index, size in zip(at, self.shape, strict=True)], 0)
        return (self.address + sum(map(np.multiply, at, self.steps))).astype(np.uint64), inside


def load(descriptor, corner, barrier, tile):
    data = interpreter._interpreter.load(*descriptor.box(corner, tile), np.zeros_like(tile.data), tile.data.dtype)
    if descriptor.round_tf32:
        data = np.where(np.isnan(data), data, (data.view(np.int32) + 0x1000).view(np.float32))
    tile.data[...] = data
    signal(barrier, nbytes=-tile.data.nbytes)


def store(descriptor, corner, tile):
    addresses, inside = descriptor.box(corner, tile)
    role.stores.append(lambda: interpreter._interpreter.store(addresses, tile.data, inside))


def multiply(a, b, sums, use_acc=True, is_async=True):
    start = sums.handle.data if use_acc else np.zeros_like(sums.handle.data)
    result = tensor(np.empty_like(start), sums.dtype)
    a = Shared(a.handle.data, a.dtype) if isinstance(a, tl.tensor) else a

    def finish():
        integers = interpreter.interpreter_builder.create_dot.args
        operands = (
            TensorHandle(tile.data.view(np.int8), tl.int8) if any(integers) else TensorHandle(tile.data, tile.dtype)
            for tile in (a, b)
        )
        addend = TensorHandle(start.view(np.int32) if any(integers) else start, sums.dtype)
        precision = SimpleNamespace(name="TF32" if a.dtype == tl.float32 else "IEEE")
        product = interpreter.interpreter_builder.create_dot(*operands, addend, precision, 0)
        result.handle.data[...] = product.data.view(np.float32)

    role.products.append(finish)
    return result


def drain(queue, left):
    while len(queue) > left:
        queue.pop(0)()


def specialize(roles, worker_num_warps, worker_num_regs):
    def play(function, arguments):
        role.stores, role.products = [], []
        with np.errstate(all="ignore"):
            function(*arguments)
        assert not role.stores and not role.products

    with ThreadPoolExecutor(len(roles)) as pool:
        for future in [pool.submit(play, *entry) for entry in roles]:
            future.result()


def install(monkeypatch):
    plain_value = our_interpreter._value

    def value(slots, argument):
        if not isinstance(argument, Descriptor):
            return plain_value(slots, argument)
        dtype = tl.str_to_ty(compiler._DESCRIPTOR_TYPES[argument.dtype], None)
        assert argument.dtype == torch.float32 or not argument.round_tf32
        address = slots[argument.place.slot] + argument.place.offset
        return TensorMap(address, dtype, argument.shape, argument.strides, argument.block, argument.round_tf32)

    def nothing(*args, **kwargs):
        return None

    replacements = {
        gl: {
            **{name: lambda *args, name=name: getattr(tl, name)(*args) for name in ("program_id", "num_programs")},
            **{
                name: lambda *args, name=name, **named: getattr(tl, name)(*args, **named)
                for name in ("where", "minimum", "maximum", "load", "pointer_type", "fma")
            },
            "arange": lambda start, end, layout: tl.arange(start, end),
            "full": lambda shape, fill, dtype, layout: tl.full(shape, fill, dtype),
            "static_range": range,
            "constexpr": lambda value: value,
            "SliceLayout": nothing,
            "DotOperandLayout": nothing,
            "dot_fma": lambda a, b, sums: tl.dot(a, b, sums, input_precision="ieee"),
            "inline_asm_elementwise": lambda text, constraints, inputs, *rest: inputs[0],  # a copy
            "convert_layout": lambda values, layout, assert_trivial: values,
            "allocate_shared_memory": allocate,
            "warp_specialize": specialize,
        },
        mbarrier: {
            "init": init,
            "wait": wait,
            "expect": lambda barrier, nbytes: signal(barrier, 1, integer(nbytes)),
            "arrive": lambda barrier, pred=True: integer(pred) and signal(barrier, 1),
        },
        tma: {
            "store_wait": lambda left: drain(role.stores, left),
            "make_tensor_descriptor": lambda base, shape, strides, block, layout: TensorMap(
                integer(base), base.dtype.element_ty, shape, strides, block
            ),
        },
        pdl: {"gdc_wait": nothing, "gdc_launch_dependents": nothing},
        kernel: {"fence_async_shared": nothing, "barrier": nothing},
        producer: {"async_load": load},
        store_module: {"async_store": store, "barrier": nothing, "fence_async_shared": nothing},
        main_loop: {
            "warpgroup_mma": multiply,
            "warpgroup_mma_init": lambda sums: sums,
            "warpgroup_mma_wait": lambda left, results: drain(role.products, left) or results[0],
        },
        our_interpreter: {"_value": value},
    }
    for module, names in replacements.items():
        for name, replacement in names.items():
            monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
