"""The plan of a plain or batched product."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..errors import Status
from ..planner import PlanCache
from ..problem import Device, Problem, device_for
from ..problem.overlap import Window
from ..types import FamilyKind, MatrixMut, Workspace
from .arguments import ASKING, NULL, NegativeViewError, Stream, locate, real, stream_handle
from .call import CheckedCall
from .descriptor import GemmDescriptor, dense_layouts, problem_of
from .placement import MatrixLike, VectorLike
from .selected import SelectedPlan

_calls: PlanCache[CheckedCall] = PlanCache()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GemmPlan(SelectedPlan):
    """A product, selected once with `GemmPlan.select` and run many times. Immutable; owns no device memory."""

    _family = FamilyKind.PLAIN

    @staticmethod
    def _usual_problem(product: GemmDescriptor, device: Device) -> Problem:
        return problem_of(product, device, dense_layouts(product))

    def can_implement(self, a: MatrixLike, b: MatrixLike, d: Tensor | MatrixMut, **others: Any) -> Status:
        """Raise what `run` would for the same arguments, and launch nothing. The workspace may be left out."""
        plan = self if "workspace" in others else self._without_workspace()
        plan.run(a, b, d, **others | {"stream": ASKING})
        return Status.SUCCESS

    def run(
        self,
        a: MatrixLike,
        b: MatrixLike,
        d: Tensor | MatrixMut,
        *,
        c: MatrixLike | None = None,
        bias: VectorLike | None = None,
        scale_a: VectorLike | None = None,
        scale_b: VectorLike | None = None,
        alpha: float = 1.0,
        beta: float | None = None,
        workspace: Workspace | Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Launch the product into `d`, without synchronising. `beta` is by default 1 with a C, and 0 without.

        Tensors have their mathematical shapes, with or without the batch in front: `b` is k x n in either layout.
        """
        if type(alpha) is not float:
            alpha = real("alpha", alpha)
        if type(beta) is not float:
            beta = real("beta", beta) if beta is not None else 0.0 if c is None else 1.0
        try:
            a_at, a_facts = locate(a)
            b_at, b_facts = locate(b)
            d_at, d_facts = locate(d)
            c_at, c_facts = NULL if c is None else locate(c)
            bias_at, bias_facts = NULL if bias is None else locate(bias)
            scale_a_at, scale_a_facts = NULL if scale_a is None else locate(scale_a)
            scale_b_at, scale_b_facts = NULL if scale_b is None else locate(scale_b)
            scratch_at, scratch_facts = NULL if workspace is None else locate(workspace)
        except NegativeViewError:
            given = {"a": a, "b": b, "c": c, "d": d, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
            if not any(map(_is_negative, given.values())):
                raise
            self._run_resolved(given, stream, alpha=alpha, beta=beta, workspace=workspace)
            return
        key = (
            self, alpha == 1.0, beta == 1.0, not beta,
            a_facts, b_facts, c_facts, d_facts, bias_facts, scale_a_facts, scale_b_facts, scratch_facts,
        )  # fmt: skip
        try:
            call = _calls[key]
        except (KeyError, TypeError):
            given = {"a": a, "b": b, "c": c, "d": d, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
            call = CheckedCall(self.descriptor, given, workspace, alpha, beta, self.device, 1, self._plan_for)
            _calls.keep(key, call)
        addresses = (a_at, b_at, c_at, bias_at, scale_a_at, scale_b_at, 0, d_at, 0)
        call.check(addresses, scratch_at)
        if stream is not ASKING:
            call.launch(stream_handle(stream, call.device), scratch_at, alpha, beta, addresses)

    def _run_resolved(self, given: dict[str, Any], stream: Stream, **others: Any) -> None:
        """Run on copies of negative views, which are made on the run's stream."""
        handle = None if stream is ASKING or stream is None else stream_handle(stream, device_for(self.device))
        with torch.cuda.stream(None if handle is None else torch.cuda.get_stream_from_external(handle)):
            copies = {name: _resolved(x) for name, x in given.items() if _is_negative(x)}
            self.run(**given | copies, **others, stream=stream)
            if "d" in copies and stream is not ASKING:
                given["d"].copy_(copies["d"])


def _is_negative(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.is_neg()


def _resolved(view: Tensor) -> Tensor:
    """With the view's strides, which the plan checks."""
    span = view.as_strided((Window.of(view).nbytes // view.itemsize,), (1,))
    return span.resolve_neg().as_strided(view.shape, view.stride())
