"""The plan of a plain or batched product. A call is checked once, in the order of the statuses (2, 3, 1, 4), and then
run many times."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError, NotSupportedError, Status
from ..planner import Plan, PlanCache
from ..problem import Device, Operands, Problem, device_for
from ..problem.operands import ADDRESS_SLOTS, INPUTS
from ..problem.overlap import Window, overlap, overlaps_itself
from ..runtime.launch import Runner, stream_reader
from ..types import FamilyKind, MatrixMut, Workspace
from .arguments import ADDRESS_LIMIT, ASKING, NegativeViewError, Stream, common_device, locate_all, real, stream_handle
from .descriptor import GemmDescriptor, dense_layouts, problem_of, slots_of
from .placement import MatrixLike, Scratch, VectorLike, place_all
from .selected import SelectedPlan

_C, _D = map(ADDRESS_SLOTS.index, "cd")
_WRITTEN = ("d", "workspace")
_calls: PlanCache["CheckedCall"] = PlanCache()


class CheckedCall:
    """The verdict on all calls that differ from an accepted one in their addresses alone. It holds no tensor."""

    def __init__(
        self,
        product: GemmDescriptor,
        given: Operands[Any],
        workspace: Workspace | torch.Tensor | None,
        alpha: float,
        beta: float,
        home: torch.device | None,
        alignment: int,
        choose: Callable[[Problem, Scratch], Plan],
    ) -> None:
        """Raise unless the call is sound. Addresses are `home`'s if no operand is a tensor."""
        placed = place_all(slots_of(product), given._asdict(), product.batch)
        if beta and "c" not in placed:
            raise InvalidProblemError(f"c is null, so beta is {beta} and must be 0")
        scratch = Scratch.of(workspace)
        device = common_device({name: place.pointer for name, place in placed.items()} | scratch.pointers)
        windows = self._windows = {name: place.window for name, place in placed.items()} | scratch.windows
        self._d_bytes, self._workspace_bytes = (windows[name].nbytes if name in windows else 0 for name in _WRITTEN)
        self._reads = [(index, -windows[name].nbytes) for index, name in enumerate(INPUTS) if name in windows]
        self._sound: list[int] = []  # the last addresses that passed
        self._c_is_like_d = "c" in windows and windows["c"][1:] == windows["d"][1:]
        if overlaps_itself(windows["d"]):
            raise InvalidProblemError(
                f"d overlaps itself: with stride_d {placed['d'].batch_stride} and ldd {placed['d'].leading_dimension} "
                "its batches share elements, and each must have its own"
            )
        _refuse_overlap(windows)

        layouts = {name: place.layout for name, place in placed.items()}
        problem = problem_of(product, device_for(device or home), layouts, alpha=alpha, beta=beta)
        for name, window in windows.items():
            if window.address + window.nbytes > ADDRESS_LIMIT:
                raise NotSupportedError(
                    f"{name} spans {window.nbytes} bytes, which is not supported: it must end below 2^63"
                )

        for place in placed.values():
            place.check_alignment(alignment)
        self._plan, self._current_stream = choose(problem, scratch), stream_reader(problem.device)

    @functools.cached_property
    def _launch(self) -> Runner:
        return self._plan.load()

    def run(self, addresses: list[int], alpha: float, beta: float, stream: Stream) -> None:
        """The workspace's address comes last."""
        if addresses != self._sound:
            self._check_overlap(addresses)
        if stream is not ASKING:
            handle = self._current_stream() if stream is None else stream_handle(stream, self._plan.problem.device)
            self._launch(handle, addresses[-1], alpha, beta, addresses[:-1])

    def _check_overlap(self, addresses: list[int]) -> None:
        """Ranges nearly always settle it."""
        d, d_bytes, workspace, workspace_bytes = addresses[_D], self._d_bytes, addresses[-1], self._workspace_bytes
        near = workspace and -workspace_bytes < workspace - d < d_bytes
        for index, below in self._reads:
            start = addresses[index]
            if (below < start - d < d_bytes and not (index == _C and start == d and self._c_is_like_d)) or (
                workspace and below < start - workspace < workspace_bytes
            ):
                near = True
        if near:
            at = dict(zip(ADDRESS_SLOTS, addresses, strict=False), workspace=workspace)
            _refuse_overlap({name: Window(at[name], *old[1:]) for name, old in self._windows.items()})
        self._sound = addresses


def _refuse_overlap(windows: Mapping[str, Window]) -> None:
    for written, (name, window) in itertools.product(_WRITTEN, windows.items()):
        may_be_it = name == written or (name, written) == ("c", "d")
        if written in windows and not (may_be_it and window == windows[written]) and overlap(windows[written], window):
            raise InvalidProblemError(
                f"{written} (at {windows[written].address:#x}) overlaps {name} (at {window.address:#x}); "
                f"they must share no byte{', unless c is exactly d' if may_be_it else ''}"
            )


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
        operands = (a, b, c, bias, scale_a, scale_b, None, d, None, None, workspace)  # in slot order, and the workspace
        facts = [self, alpha == 1.0, beta == 1.0, not beta]
        try:
            addresses = locate_all(operands, facts)
            call = _calls[tuple(facts)]
        except NegativeViewError:
            if not any(map(_is_negative, operands[:-1])):
                raise
            present = Operands(*operands[:-1]).present()
            return self._run_resolved(present, stream, alpha=alpha, beta=beta, workspace=workspace)
        except (KeyError, TypeError):
            given = Operands(*operands[:-1])
            call = CheckedCall(self.descriptor, given, workspace, alpha, beta, self.device, 1, self._plan_for)
            _calls.keep(tuple(facts), call)
        return call.run(addresses, alpha, beta, stream)

    def _run_resolved(self, given: dict[str, Any], stream: Stream, **others: Any) -> None:
        """Run on copies of negative views, which are made on the run's stream."""
        handle = None if stream is ASKING or stream is None else stream_handle(stream, device_for(self.device))
        with torch.cuda.stream(None if handle is None else torch.cuda.get_stream_from_external(handle)):
            copies: dict[str, Any] = {name: _resolved(x) for name, x in given.items() if _is_negative(x)}
            self.run(**given | copies | others, stream=stream)
            if "d" in copies and stream is not ASKING:
                given["d"].copy_(copies["d"])


def _is_negative(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.is_neg()


def _resolved(view: Tensor) -> Tensor:
    """With the view's strides, which the plan checks."""
    span = view.as_strided((Window.of(view).nbytes // view.itemsize,), (1,))
    return span.resolve_neg().as_strided(view.shape, view.stride())
