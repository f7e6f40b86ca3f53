"""A model of Hopper's TMA, barriers and `wgmma`, on which the Gluon kernel runs in the interpreter.

Each role of each block of a cluster is a thread. Products and stores take effect as late as the hardware may make
them, so that reusing a buffer too early gives a wrong result. Layouts are ignored: the compiler checks those.
"""

import collections
import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from baracuda_triton.kernels import pdl
from baracuda_triton.kernels.tma import kernel, main_loop, primitives, unaligned
from baracuda_triton.kernels.tma import store as store_module
from baracuda_triton.runtime import compiler
from baracuda_triton.runtime import interpreter as our_interpreter
from baracuda_triton.runtime.launch import Descriptor, map_leaves

changed = threading.Condition()
role = threading.local()


def integer(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(tl.core._unwrap_if_constexpr(value))


def tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


class Shared:
    """A view of the same place in every block of the cluster."""

    def __init__(self, copies, dtype):
        self.copies, self.dtype, self.shape = copies, dtype, copies.shape[1:]

    @property
    def data(self):
        return self.copies[role.rank]

    def index(self, index):
        return Shared(self.copies[:, integer(index)], self.dtype)

    def slice(self, start, length, dim):
        return Shared(self.copies[(slice(None),) * (1 + dim) + (slice(start, start + length),)], self.dtype)

    def reshape(self, shape):
        return Shared(self.copies.reshape(-1, *shape), self.dtype)

    def permute(self, order):
        return Shared(self.copies.transpose(0, *(1 + dim for dim in order)), self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype
        self.data[...] = values.handle.data

    def _keep_alive(self):
        pass

    def load(self, layout):
        return tensor(self.data.copy(), self.dtype)


class Cluster:
    def __init__(self, first, kernel):
        self.first, self.size, self.reserved = first, kernel.cluster, kernel.reserved_shared
        self.memory, self.barriers, self.inboxes, self.ended = {}, {}, {}, set()
        self.own = np.zeros((self.size, self.reserved), np.uint8)  # indexed from its end
        self.threads, self.meetings = 128 * kernel.warp_groups * kernel.cluster, collections.Counter()

    def buffer(self, key, shape, dtype):
        fresh = Shared(np.full([self.size, *map(integer, shape)], 0x7F, interpreter._get_np_dtype(dtype)), dtype)
        return self.memory.setdefault(key, fresh)


def allocate(dtype, shape, layout):
    role.allocations += 1
    return role.cluster.buffer(role.allocations, shape, dtype)


def skewed(ring, nbytes):
    """That the stages' padding overlaps is not modelled."""
    assert integer(nbytes) < ring.data.nbytes
    return role.cluster.buffer(("skewed", integer(nbytes)), ring.shape[1:], ring.dtype)


def init(barrier, count):
    state = SimpleNamespace(count=integer(count), pending=integer(count), nbytes=0, phase=0)
    role.cluster.barriers[role.rank, integer(barrier)] = state


def signal(rank, barrier, arrivals=0, nbytes=0):
    with changed:
        assert rank not in role.cluster.ended
        state = role.cluster.barriers[rank, integer(barrier)]
        state.pending -= arrivals
        state.nbytes += nbytes
        assert state.pending >= 0
        if state.pending == state.nbytes == 0:
            state.pending, state.phase = state.count, state.phase ^ 1
            changed.notify_all()


def wait_until(condition):
    with changed:
        assert changed.wait_for(condition, timeout=30), "deadlock"


def wait(barrier, phase):
    state, phase = role.cluster.barriers[role.rank, integer(barrier)], integer(phase)
    wait_until(lambda: state.phase != phase)


def attend(meeting, threads=0, wait=False):
    """A barrier that is used once."""
    with changed:
        role.cluster.meetings[meeting] += 32 * role.warps
        changed.notify_all()
    if wait:
        wait_until(lambda: role.cluster.meetings[meeting] == threads)


def route(barrier, blocks, first):
    receivers = [rank for rank in range(8) if blocks << integer(first) >> rank & 1]
    role.route = barrier, receivers if blocks > 1 else [role.rank]


def send(values, block, address, barrier):
    nbytes = values.handle.data.nbytes
    assert -role.cluster.reserved <= integer(address) <= integer(barrier) - nbytes
    role.cluster.inboxes[integer(block), integer(address)] = values
    if integer(block) != role.rank:
        signal(integer(block), barrier, nbytes=-nbytes)


def put(addresses, offsets, values):
    at, data = np.broadcast_arrays((addresses + offsets).handle.data, values.handle.data)
    role.cluster.own[role.rank, at[..., None] + np.arange(data.itemsize)] = data[..., None].copy().view(np.uint8)


def copy_out(targets, sources, wanted, nbytes):
    target, source, inside = np.broadcast_arrays(*(x.handle.data for x in (targets, sources, wanted)))
    for to, start in zip(target[inside.astype(bool)].tolist(), source[inside.astype(bool)].tolist(), strict=True):
        assert to % nbytes == start % nbytes == 0
        ctypes.memmove(to, role.cluster.own[role.rank, start : start + nbytes].tobytes(), nbytes)


class TensorMap:
    def __init__(self, address, dtype, shape, strides, block, lines=0, round_tf32=False):
        self.address, self.dtype, self.block_shape, self.round_tf32 = address, dtype, list(block), round_tf32
        self.shape = [our_interpreter._scalar(integer(size), np.int32, "i32") for size in shape]
        self.box_shape = [1, 1, lines or block[2], block[3]]
        self.size = dtype.primitive_bitwidth // 8
        self.strides, self.layout = (
            [our_interpreter._scalar(integer(stride), np.int64, "i64") for stride in strides],
            None,
        )
        self.steps = [integer(stride) * self.size for stride in strides]
        assert address % 16 == 0 and all(0 < stride < 2**40 and stride % 16 == 0 for stride in self.steps[:-1])
        assert min(map(integer, shape)) > 0 and max(self.box_shape) <= 256

    def box(self, corner, tile):
        assert list(tile.shape) == self.box_shape and integer(corner[-1]) * self.size % 16 == 0
        at = [index + integer(start) for index, start in zip(np.indices(self.box_shape), corner, strict=True)]
        inside = np.all([(index >= 0) & (index < integer(size)) for index, size in zip(at, self.shape, strict=True)], 0)
        return (self.address + sum(map(np.multiply, at, self.steps))).astype(np.uint64), inside


def load(descriptor, corner, tile, stand_in):
    copies = np.lib.stride_tricks.as_strided(tile.copies, (role.cluster.size, *descriptor.box_shape))
    assert list(tile.shape) == descriptor.block_shape
    tile = Shared(copies, tile.dtype)
    data = interpreter._interpreter.load(*descriptor.box(corner, tile), np.zeros_like(tile.data), tile.data.dtype)
    if descriptor.round_tf32:
        data = np.where(np.isnan(data), data, (data.view(np.int32) + 0x1000).view(np.float32))
    barrier, receivers = role.route
    for rank in receivers:
        tile.copies[rank] = data
        signal(rank, barrier, nbytes=-data.nbytes)


def store(descriptor, corner, tile):
    addresses, inside = descriptor.box(corner, tile)
    role.stores.append(lambda: interpreter._interpreter.store(addresses, tile.data, inside))


def multiply(a, b, sums, use_acc=True, is_async=True):
    start = sums.handle.data if use_acc else np.zeros_like(sums.handle.data)
    result = tensor(np.empty_like(start), sums.dtype)
    a = SimpleNamespace(data=a.handle.data, dtype=a.dtype) if isinstance(a, tl.tensor) else a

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


def in_threads(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        for future in [pool.submit(*call) for call in calls]:
            future.result()


def interpret(launch, slots):
    def play(cluster, rank, warp):
        warps = 4 if warp < producer else 1
        vars(role).update(cluster=cluster, rank=rank, warp=warp, warps=warps, allocations=0, stores=[], products=[])
        with np.errstate(all="ignore"):
            function(*arguments)
        assert not role.stores and not role.products

    def run_block(cluster, rank):
        in_threads([(play, cluster, rank, warp) for warp in (*range(0, producer, 4), *range(producer, producer + 4))])
        cluster.ended.add(rank)

    function, producer = launch.kernel.function.resolve(), 4 * (launch.kernel.warp_groups - 1)
    arguments = map_leaves(functools.partial(our_interpreter._value, slots), launch.kernel.arguments)
    assert launch.blocks % launch.kernel.cluster == 0
    with our_interpreter.interpreting(launch.kernel.instruction):
        interpreter.interpreter_builder.set_grid_dim(launch.blocks, 1, 1)
        for first in range(0, launch.blocks, launch.kernel.cluster):
            cluster = Cluster(first, launch.kernel)
            in_threads([(run_block, cluster, rank) for rank in range(cluster.size)])


def install(monkeypatch):
    plain_value = our_interpreter._value

    def value(slots, argument):
        if not isinstance(argument, Descriptor):
            return plain_value(slots, argument)
        dtype = tl.str_to_ty(compiler._DESCRIPTOR_TYPES[argument.dtype], None)
        assert argument.dtype == torch.float32 or not argument.round_tf32
        address = slots[argument.place.slot] + argument.place.offset
        return TensorMap(
            address, dtype, argument.shape, argument.strides, argument.block, argument.lines, argument.round_tf32
        )

    def nothing(*args, **kwargs):
        return None

    replacements = {
        gl: {
            **{name: lambda *args, name=name: getattr(tl, name)(*args) for name in ("program_id", "num_programs")},
            **{
                name: lambda *args, name=name, **named: getattr(tl, name)(*args, **named)
                for name in ("where", "minimum", "maximum", "load", "store", "sum", "pointer_type", "fma")
            },
            "arange": lambda start, end, layout: tl.arange(start, end),
            "full": lambda shape, fill, dtype, layout: tl.full(shape, fill, dtype),
            "static_range": range,
            "constexpr": lambda value: value,
            "BlockedLayout": nothing,
            "SliceLayout": nothing,
            "DotOperandLayout": nothing,
            "dot_fma": lambda a, b, sums: tl.dot(a, b, sums, input_precision="ieee"),
            "inline_asm_elementwise": lambda text, constraints, inputs, *rest: inputs[0],  # a copy
            "convert_layout": lambda values, layout, assert_trivial: values,
            "allocate_shared_memory": allocate,
        },
        primitives: {
            "reserved": lambda nbytes: our_interpreter._scalar(-integer(nbytes), np.int32, "i32"),
            "warp_index": lambda: our_interpreter._scalar(role.warp, np.int32, "i32"),
            **dict.fromkeys(("become_consumer", "become_producer", "prefetch_descriptors"), nothing),
            **dict.fromkeys(("publish_barriers", "clear", "lock", "unlock", "keep_apart"), nothing),
            "init": init,
            "signal_meeting": lambda name, threads: attend((role.rank, integer(name))),
            "wait_at_meeting": lambda name, threads: attend((role.rank, integer(name)), threads, wait=True),
            "join_cluster": lambda blocks: attend("cluster"),
            "wait_for_cluster": lambda blocks: wait_until(
                lambda: blocks == 1 or role.cluster.meetings["cluster"] == role.cluster.threads
            ),
            "wait": wait,
            "expect": lambda barrier, nbytes: signal(role.rank, barrier, role.warps, role.warps * integer(nbytes)),
            "arrive": lambda barrier: signal(role.rank, barrier, role.warps),
            "arrive_at": lambda block, barrier, wanted: integer(wanted) and signal(integer(block), barrier, role.warps),
            "route_loads": route,
            "skewed": skewed,
            "load": load,
            "put": put,
            "copy_out": copy_out,
            "send": send,
            "receive": lambda like, address: role.cluster.inboxes[role.rank, integer(address)],
        },
        type(interpreter.interpreter_builder): {
            "create_get_program_id": lambda builder, axis: TensorHandle(
                np.array([role.cluster.first + role.rank], np.int32), tl.int32
            )
        },
        tma: {
            "store_wait": lambda left: drain(role.stores, left),
            "make_tensor_descriptor": lambda base, shape, strides, block, layout: TensorMap(
                integer(base), base.dtype.element_ty, shape, strides, block
            ),
        },
        pdl: {"gdc_wait": nothing, "gdc_launch_dependents": nothing},
        kernel: {"sync_warps": nothing},
        unaligned: {"sync_warps": nothing},
        store_module: {"fence_async_shared": nothing, "sync_warps": nothing, "tma_store": store},
        main_loop: {
            "warpgroup_mma": multiply,
            "warpgroup_mma_init": lambda sums: sums,
            "warpgroup_mma_wait": lambda left, results: drain(role.products, left) or results[0],
        },
        our_interpreter: {"_value": value, "_interpret": interpret},
    }
    for module, names in replacements.items():
        for name, replacement in names.items():
            monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
