"""What the functions of a grouped SKU do. The tables are the caller's, and lie where the host cannot read them."""

from collections.abc import Callable

import numpy as np
import torch

from ..planning import Plan, PlanCache, plan_for
from ..plans.groups import MATRICES, table_problem
from ..plans.placement import check_aligned
from ..plans.pointers import (
    Stream,
    address_of,
    common_device,
    current_gpu,
    locate,
    positive,
    real,
    stream_handle,
    whole,
    window_at,
)
from ..plans.workspace import Scratch
from ..problem import HOST, Device, device_for
from ..problem.checks import SIZE_LIMIT
from ..problem.overlap import Window
from ..vocabulary.errors import InvalidProblemError, MisalignedOperandError, Status
from ..vocabulary.sku import KernelSku
from ..vocabulary.views import Pointer, Workspace
from .host_arrays import HostArray, is_null, read_host_array
from .skus import product_of
from .status import status_of
from .workspaces import plan_within

Sizes = tuple[int, int, int]

_TABLES = ("d_problem_sizes", "d_ptr_a", "d_ptr_b", "d_ptr_c", "d_ptr_d", "d_lda", "d_ldb", "d_ldc", "d_ldd")
_MULTIPLE = 8  # of every n and k: 16 bytes
_SMALL, _MEDIUM = (16, 32, 32), (256, 2048, 2048)  # a typical group in the interpreter and on a GPU, without a hint
_LARGE = (4096, 4096, 4096)  # groups that take the kernel with the most scratch
_plans: PlanCache[Plan] = PlanCache()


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
            table_problem(product_of(self.sku, m, n, k, count), device_for())  # refuses what cannot be served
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
        tables: tuple[Pointer, ...],
        hint: HostArray,
        alpha: float,
        beta: float,
        scratch: Pointer,
        stream: Stream,
    ) -> Status:
        """`counts` is group_count, threadblock_count and scratch_bytes; `tables` follows `_TABLES`."""
        try:
            alpha, beta = real("alpha", alpha), real("beta", beta)
            if not (type(counts[0]) is type(counts[1]) is type(counts[2]) is int):
                counts = tuple(map(whole, ("group_count", "threadblock_count", "scratch_bytes"), counts))
            sizes = None if is_null(hint) or counts[0] < 1 else read_host_array("h_problem_sizes", hint, counts[0], 3)
            addresses, facts = zip(*map(locate, (*tables, scratch)), strict=True)
            # Tables stay where they are from run to run, so their addresses can be part of the key.
            gpu = current_gpu() if type(facts[0]) is int else None
            key = (self, counts, not beta, gpu, addresses, facts, sizes is None or hash(sizes.tobytes()))
            plan = _plans.get(key) or _plans.keep(key, self._checked(counts, tables, sizes, beta, scratch))
            groups, a, b, c, d, lda, ldb, ldc, ldd, scratch_at = addresses
            handle = stream_handle(stream, plan.problem.device)
            plan.run(handle, scratch_at, alpha, beta, a, b, d, c, 0, 0, 0, 0, groups, lda, ldb, ldc, ldd)
        except Exception as error:
            return status_of(error)
        return Status.SUCCESS

    def _checked(
        self,
        counts: tuple[int, ...],
        tables: tuple[Pointer, ...],
        sizes: np.ndarray | None,
        beta: float,
        workspace: Pointer,
    ) -> Plan:
        count = positive("group_count", counts[0])
        positive("threadblock_count", counts[1])
        pointers = {
            name: table
            for name, table in zip(_TABLES, tables, strict=True)
            if beta or not name.endswith("c") or isinstance(table, torch.Tensor) or address_of(name, table)
        }
        windows = {name: _table_window(name, table, count) for name, table in pointers.items()}
        scratch = Scratch.of(Workspace(workspace, counts[2]))
        device = common_device(pointers | scratch.pointers)
        scratch.refuse_overlap(windows)
        target = device_for(device)
        typical, ragged = _read_hint(sizes, count, _SMALL if target is HOST else _MEDIUM)
        problem = table_problem(
            product_of(self.sku, *typical, count),
            target,
            beta=beta,
            unaligned=MATRICES if ragged else (),
        )
        for name, window in windows.items():
            check_aligned(name, window.address, window.itemsize)
        return plan_within(problem, scratch, self._scratch_on)

    def _scratch_on(self, device: Device) -> int:
        return plan_for(table_problem(product_of(self.sku, *_LARGE, 8), device)).workspace_bytes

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


def _table_window(name: str, table: Pointer, count: int) -> Window:
    if isinstance(table, torch.Tensor) and not table.is_contiguous():
        raise InvalidProblemError(f"{name} has strides {table.stride()} and must be contiguous")
    dtype, length = (torch.int32, 3 * count) if name == "d_problem_sizes" else (torch.int64, count)
    return window_at(name, table, dtype, (length,), (1,))


def _read_hint(sizes: np.ndarray | None, count: int, default: Sizes) -> tuple[Sizes, bool]:
    """A typical group, and whether some n or k is not a multiple of 8. No hint can make a run wrong, or refused."""
    triples = np.empty((0, 3)) if sizes is None else sizes.reshape(count, 3)
    triples = triples[((triples > 0) & (triples < SIZE_LIMIT)).all(axis=1)]
    if not len(triples):
        return default, False
    m = -(-int(triples[:, 0].sum()) // count)
    n, k = (max(1, int(size) // _MULTIPLE) * _MULTIPLE for size in np.median(triples[:, 1:], axis=0))
    return (m, n, k), bool((triples[:, 1:] % _MULTIPLE).any())
