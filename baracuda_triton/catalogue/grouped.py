"""What the functions of a grouped SKU do. The pointer arrays are the caller's, and the host cannot read them."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..errors import InvalidProblemError, MisalignedOperandError, NotSupportedError, Status
from ..planner import Plan, PlanCache, plan_for
from ..plans.arguments import (
    Stream,
    address_of,
    common_device,
    current_gpu,
    locate_all,
    positive,
    real,
    stream_handle,
    whole,
    window_at,
)
from ..plans.descriptor import dense_layouts
from ..plans.grouped import grouped_problem
from ..plans.placement import Scratch, check_aligned
from ..problem import HOST, SIZE_LIMIT, Device, device_for
from ..problem.overlap import Window
from ..runtime.launch import in_slot_order
from ..types import KernelSku, Pointer, Workspace
from .skus import product_of
from .status import plan_within, status_of

Sizes = tuple[int, int, int]

# The C library's name for each array, and its launch slot.
_ARRAYS = {"d_problem_sizes": "offs"} | {f"d_ptr_{x}": x for x in "abcd"} | {f"d_ld{x}": f"ld{x}" for x in "abcd"}
_MULTIPLE = 8  # of every n and k: 16 bytes
_SMALL, _MEDIUM = (16, 32, 32), (256, 2048, 2048)  # a typical group in the interpreter and on a GPU, without a hint
_LARGE = (4096, 4096, 4096)  # groups that take the kernel with the most scratch
_plans: PlanCache[Plan] = PlanCache()
HostArray = Sequence[int] | np.ndarray | torch.Tensor | int | None


class GroupedSku:
    def __init__(self, sku: KernelSku) -> None:
        self.sku = sku

    def can_implement(self, h_m: HostArray, h_n: HostArray, h_k: HostArray, group_count: int) -> Status:
        try:
            count = positive("group_count", group_count)
            arrays = {
                name: read_host_array(f"h_{name}", array, count)
                for name, array in zip("mnk", (h_m, h_n, h_k), strict=True)
            }
            for name, sizes in arrays.items():
                positive(f"{name} of group {sizes.argmin()}", sizes.min())
            m, n, k = (int(sizes.max()) for sizes in arrays.values())
            grouped_problem(product_of(self.sku, m, n, k, count), device_for())  # refuses what cannot be served
            for name in "nk":
                for group in np.flatnonzero(arrays[name] % _MULTIPLE):
                    raise MisalignedOperandError(
                        f"{name} of group {group} is {arrays[name][group]}, which is misaligned: "
                        f"it must be a multiple of {_MULTIPLE}"
                    )
        except Exception as error:
            return status_of(error)
        return Status.SUCCESS

    def sufficient(self, h_m: HostArray, h_n: HostArray, h_k: HostArray, group_count: int) -> int:
        return self._answer(group_count, (h_m, h_n, h_k), lambda device: device.sm_count)

    def scratch_bytes(self, group_count: int) -> int:
        # The sizes play no part, since `run` must want the same whether or not it is told of them.
        return self._answer(group_count, (), self._scratch_on)

    def run(
        self,
        counts: tuple[int, ...],
        arrays: tuple[Pointer, ...],
        hint: HostArray,
        alpha: float,
        beta: float,
        scratch: Pointer,
        stream: Stream,
    ) -> Status:
        """`counts` is group_count, threadblock_count and scratch_bytes; `arrays` follows `_ARRAYS`."""
        try:
            alpha, beta = real("alpha", alpha), real("beta", beta)
            if not (type(counts[0]) is type(counts[1]) is type(counts[2]) is int):
                counts = tuple(map(whole, ("group_count", "threadblock_count", "scratch_bytes"), counts))
            sizes = None if is_null(hint) or counts[0] < 1 else read_host_array("h_problem_sizes", hint, counts[0], 3)
            facts = [self, counts, not beta, None if isinstance(arrays[0], torch.Tensor) else current_gpu()]
            addresses = locate_all((*arrays, scratch), facts)
            # Arrays stay where they are from run to run, so their addresses can be part of the key.
            key = (*facts, *addresses, sizes is None or hash(sizes.tobytes()))
            plan = _plans.get(key) or _plans.keep(key, self._checked(counts, arrays, sizes, beta, scratch))
            slots = in_slot_order(dict(zip(_ARRAYS.values(), addresses, strict=False)))
            plan.run(stream_handle(stream, plan.problem.device), addresses[-1], alpha, beta, slots)
        except Exception as error:
            return status_of(error)
        return Status.SUCCESS

    def _checked(
        self,
        counts: tuple[int, ...],
        arrays: tuple[Pointer, ...],
        sizes: np.ndarray | None,
        beta: float,
        workspace: Pointer,
    ) -> Plan:
        count = positive("group_count", counts[0])
        positive("threadblock_count", counts[1])
        pointers = {
            name: array
            for name, array in zip(_ARRAYS, arrays, strict=True)
            if beta or not name.endswith("c") or isinstance(array, torch.Tensor) or address_of(name, array)
        }
        windows = {name: _array_window(name, array, count) for name, array in pointers.items()}
        scratch = Scratch.of(Workspace(workspace, counts[2]))
        device = common_device(pointers | scratch.pointers)
        scratch.refuse_overlap(windows)
        target = device_for(device)
        typical, ragged = _read_hint(sizes, count, _SMALL if target is HOST else _MEDIUM)
        product = product_of(self.sku, *typical, count)
        dense = dense_layouts(product, with_c=True)
        unaligned = {name: x._replace(aligned=False, batch_stride=0) for name, x in dense.items()}
        problem = grouped_problem(product, target, unaligned if ragged else {}, beta=beta)
        for name, window in windows.items():
            check_aligned(name, window.address, window.itemsize)
        return plan_within(problem, scratch, self._scratch_on)

    def _scratch_on(self, device: Device) -> int:
        return plan_for(grouped_problem(product_of(self.sku, *_LARGE, 8), device)).workspace_bytes

    def _answer(self, group_count: int, arrays: tuple[HostArray, ...], question: Callable[[Device], int]) -> int:
        """0, with the cause in `last_error`, if the arguments describe no groups."""
        try:
            count = positive("group_count", group_count)
            for name, array in zip(("h_m", "h_n", "h_k"), arrays, strict=False):
                read_host_array(name, array, count)
            return question(device_for())
        except Exception as error:
            status_of(error)
            return 0


def _array_window(name: str, array: Pointer, count: int) -> Window:
    if isinstance(array, torch.Tensor) and not array.is_contiguous():
        raise InvalidProblemError(f"{name} has strides {array.stride()} and must be contiguous")
    dtype, length = (torch.int32, 3 * count) if name == "d_problem_sizes" else (torch.int64, count)
    return window_at(name, array, dtype, (length,), (1,))


def _read_hint(sizes: np.ndarray | None, count: int, default: Sizes) -> tuple[Sizes, bool]:
    """A typical group, and whether some n or k is not a multiple of 8. No hint can make a run wrong, or refused."""
    triples = np.empty((0, 3)) if sizes is None else sizes.reshape(count, 3)
    triples = triples[((triples > 0) & (triples < SIZE_LIMIT)).all(axis=1)]
    if not len(triples):
        return default, False
    m = -(-int(triples[:, 0].sum()) // count)
    n, k = (max(1, int(size) // _MULTIPLE) * _MULTIPLE for size in np.median(triples[:, 1:], axis=0))
    return (m, n, k), bool((triples[:, 1:] % _MULTIPLE).any())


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
