"""The C library's argument lists. Each function here makes those of one SKU."""

from collections.abc import Callable
from typing import Any

from ..errors import Status
from ..plans.arguments import Stream
from ..types import FamilyKind, KernelSku, Pointer
from .dense import DenseSku
from .grouped import GroupedSku, HostArray
from .skus import symbol

Functions = list[Callable[..., Any]]

_PURPOSES = {
    "run": "Launch {formula}, without synchronising. Returns a Status; a refusal writes nothing.",
    "can_implement": "The Status that run would give for {formula}. Nothing is launched.",
    "workspace_size": "The bytes of workspace that the fastest plan wants. run also takes null with 0 bytes.",
    "scratch_bytes": "The bytes of scratch that the fastest plan wants. run also takes null with 0 bytes.",
    "sufficient": "A threadblock_count for run, or 0 if the arguments describe no groups.",
}


def functions_of(sku: KernelSku) -> dict[str, Callable[..., Any]]:
    """Named and documented as if each had been written out."""
    make = {FamilyKind.BATCHED: _batched, FamilyKind.GROUPED: _grouped}.get(sku.family, _plain)
    formula = "alpha * A @ B + beta * C" + " + bias" * sku.epilogue.has_bias
    formula = f"D = {sku.epilogue.activation}({formula})" if sku.epilogue.activation else f"D = {formula}"
    functions = {}
    for function in make(sku):
        operation = function.__name__.removesuffix("_with_bias")
        function.__doc__ = _PURPOSES[operation].format(formula=formula)
        function.__name__ = function.__qualname__ = symbol(sku, operation)
        function.__module__ = __package__
        functions[function.__name__] = function
    return functions


# The formatter would give each argument a line; they are easier to compare with C in rows.
# fmt: off
def _plain(sku: KernelSku) -> Functions:
    dense = DenseSku(sku)

    def run(
        m: int, n: int, k: int, a: Pointer, lda: int, b: Pointer, ldb: int, c: Pointer, ldc: int, d: Pointer, ldd: int,
        alpha: float, beta: float, workspace: Pointer, workspace_bytes: int, stream: Stream,
    ) -> Status:
        sizes = (m, n, k, lda, ldb, ldc, ldd, workspace_bytes)
        return dense.call(sizes, a, b, c, d, None, alpha, beta, workspace, stream)

    def run_with_bias(
        m: int, n: int, k: int, a: Pointer, lda: int, b: Pointer, ldb: int, c: Pointer, ldc: int, d: Pointer, ldd: int,
        bias: Pointer, alpha: float, beta: float, workspace: Pointer, workspace_bytes: int, stream: Stream,
    ) -> Status:
        sizes = (m, n, k, lda, ldb, ldc, ldd, workspace_bytes)
        return dense.call(sizes, a, b, c, d, bias, alpha, beta, workspace, stream)

    def can_implement(
        m: int, n: int, k: int, a: Pointer, lda: int, b: Pointer, ldb: int, c: Pointer, ldc: int, d: Pointer, ldd: int,
    ) -> Status:
        return dense.call((m, n, k, lda, ldb, ldc, ldd, 0), a, b, c, d, None)

    def can_implement_with_bias(
        m: int, n: int, k: int, a: Pointer, lda: int, b: Pointer, ldb: int, c: Pointer, ldc: int, d: Pointer, ldd: int,
        bias: Pointer,
    ) -> Status:
        return dense.call((m, n, k, lda, ldb, ldc, ldd, 0), a, b, c, d, bias)

    def workspace_size(m: int, n: int, k: int) -> int:
        return dense.workspace_size(m, n, k, 1)

    if sku.epilogue.has_bias:
        return [run_with_bias, can_implement_with_bias, workspace_size]
    return [run, can_implement, workspace_size]


def _batched(sku: KernelSku) -> Functions:
    dense = DenseSku(sku)

    def run(
        m: int, n: int, k: int, a: Pointer, lda: int, stride_a: int, b: Pointer, ldb: int, stride_b: int,
        c: Pointer, ldc: int, stride_c: int, d: Pointer, ldd: int, stride_d: int,
        alpha: float, beta: float, batch_count: int, workspace: Pointer, workspace_bytes: int, stream: Stream,
    ) -> Status:
        sizes = (m, n, k, lda, ldb, ldc, ldd, workspace_bytes, stride_a, stride_b, stride_c, stride_d, batch_count)
        return dense.call(sizes, a, b, c, d, None, alpha, beta, workspace, stream)

    def can_implement(
        m: int, n: int, k: int, a: Pointer, lda: int, stride_a: int, b: Pointer, ldb: int, stride_b: int,
        c: Pointer, ldc: int, stride_c: int, d: Pointer, ldd: int, stride_d: int, batch_count: int,
    ) -> Status:
        sizes = (m, n, k, lda, ldb, ldc, ldd, 0, stride_a, stride_b, stride_c, stride_d, batch_count)
        return dense.call(sizes, a, b, c, d, None)

    def workspace_size(m: int, n: int, k: int, batch_count: int) -> int:
        return dense.workspace_size(m, n, k, batch_count)

    return [run, can_implement, workspace_size]


def _grouped(sku: KernelSku) -> Functions:
    grouped = GroupedSku(sku)

    def run(
        group_count: int, threadblock_count: int, d_problem_sizes: Pointer,
        d_ptr_a: Pointer, d_ptr_b: Pointer, d_ptr_c: Pointer, d_ptr_d: Pointer,
        d_lda: Pointer, d_ldb: Pointer, d_ldc: Pointer, d_ldd: Pointer,
        h_problem_sizes: HostArray, alpha: float, beta: float, scratch: Pointer, scratch_bytes: int, stream: Stream,
    ) -> Status:
        counts = (group_count, threadblock_count, scratch_bytes)
        tables = (d_problem_sizes, d_ptr_a, d_ptr_b, d_ptr_c, d_ptr_d, d_lda, d_ldb, d_ldc, d_ldd)
        return grouped.run(counts, tables, h_problem_sizes, alpha, beta, scratch, stream)

    def can_implement(h_m: HostArray, h_n: HostArray, h_k: HostArray, group_count: int) -> Status:
        return grouped.can_implement(h_m, h_n, h_k, group_count)

    def sufficient(h_m: HostArray, h_n: HostArray, h_k: HostArray, group_count: int) -> int:
        return grouped.sufficient(h_m, h_n, h_k, group_count)

    def scratch_bytes(h_m: HostArray, h_n: HostArray, h_k: HostArray, group_count: int, threadblock_count: int) -> int:
        return grouped.scratch_bytes(group_count)

    return [run, can_implement, sufficient, scratch_bytes]
# fmt: on
