"""What the functions of a plain or batched SKU do. `run` and `can_implement` are one routine, so they agree."""

import functools
import numbers
from typing import Any

from torch import Tensor

from ..errors import Status
from ..planner import PlanCache, plan_for
from ..plans.arguments import ASKING, Stream, address_of, current_gpu, locate_all, real
from ..plans.descriptor import dense_layouts, problem_of
from ..plans.gemm import CheckedCall
from ..problem import Device, Operands, Problem, device_for
from ..types import KernelSku, MatrixMut, MatrixRef, Pointer, VectorRef, Workspace
from .skus import alignment_of, product_of
from .status import plan_within, status_of

_SUCCESS = Status.SUCCESS  # a global is read several times faster than a member
_calls: PlanCache[CheckedCall] = PlanCache()
_workspace_sizes: PlanCache[int] = PlanCache()


def usual_problem(sku: KernelSku, m: int, n: int, k: int, batch: int, device: Device) -> Problem:
    """The call that a workspace is sized for: no C, and the least leading dimensions that the SKU accepts."""
    product = product_of(sku, m, n, k, batch)
    return problem_of(product, device, dense_layouts(product, alignment_of(sku)))


class DenseSku:
    def __init__(self, sku: KernelSku) -> None:
        self.sku = sku

    def workspace_size(self, m: int, n: int, k: int, batch: int) -> int:
        try:
            key = (self, m, n, k, batch, current_gpu())
            if _plain_numbers(key[1:]) and (size := _workspace_sizes.get(key)) is not None:
                return size
            size = self._size_on(m, n, k, batch, device_for())
            return _workspace_sizes.keep(key, size) if _plain_numbers(key[1:]) else size
        except Exception as error:
            status_of(error)
            return 0

    def call(
        self,
        sizes: tuple[Any, ...],
        a: Pointer,
        b: Pointer,
        c: Pointer,
        d: Pointer,
        bias: Pointer,
        alpha: float = 1.0,
        beta: float = 0.0,
        workspace: Pointer = None,
        stream: Stream = ASKING,
    ) -> Status:
        """`sizes` is m, n, k, lda, ldb, ldc, ldd, workspace_bytes; if batched, then the four strides and the count."""
        try:
            if type(alpha) is not float or type(beta) is not float:
                alpha, beta = real("alpha", alpha), real("beta", beta)
            facts = [self, sizes, not beta, None if isinstance(a, Tensor) else current_gpu()]
            operands = (a, b, c, bias, None, None, None, d, None, None, workspace)  # in slot order, and the workspace
            addresses = locate_all(operands, facts)
            try:
                call = _calls[tuple(facts)]
            except (KeyError, TypeError):
                call = self._checked(sizes, Operands(*operands[:-1]), beta, workspace)
                if _plain_numbers(sizes):
                    _calls.keep(tuple(facts), call)
            call.run(addresses, alpha, beta, stream)
        except Exception as error:
            return status_of(error)
        return _SUCCESS

    def _checked(self, sizes: tuple[Any, ...], at: Operands[Any], beta: float, workspace: Pointer) -> CheckedCall:
        m, n, k, lda, ldb, ldc, ldd, workspace_bytes, *batching = sizes
        stride_a, stride_b, stride_c, stride_d, batch = batching or (0, 0, 0, 0, 1)
        product = product_of(self.sku, m, n, k, batch)
        m, n, k, batch = product.m, product.n, product.k, product.batch
        given: Operands[Any] = Operands(
            MatrixRef(at.a, m, k, lda, stride_a),
            MatrixRef(at.b, k, n, ldb, stride_b),
            c=MatrixRef(at.c, m, n, ldc, stride_c) if isinstance(at.c, Tensor) or address_of("c", at.c) else None,
            bias=VectorRef(at.bias, n) if product.epilogue.has_bias else None,
            d=MatrixMut(at.d, m, n, ldd, stride_d),
        )
        choose = functools.partial(plan_within, size_on=functools.partial(self._size_on, m, n, k, batch))
        scratch = Workspace(workspace, workspace_bytes)
        return CheckedCall(product, given, scratch, 1.0, beta, None, alignment_of(self.sku), choose)

    def _size_on(self, m: int, n: int, k: int, batch: int, device: Device) -> int:
        return plan_for(usual_problem(self.sku, m, n, k, batch, device)).workspace_bytes


def _plain_numbers(sizes: tuple[Any, ...]) -> bool:
    """Whether they are fit for a key. A tensor as a size is not: its value may change."""
    return all(size is None or isinstance(size, int | numbers.Number) for size in sizes)
