"""A plain or batched call, checked once in the order of the statuses (2, 3, 1, 4) and then run many times."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..errors import InvalidProblemError, NotSupportedError
from ..planner import Plan
from ..problem import Problem, device_for
from ..problem.operands import ADDRESS_SLOTS, INPUTS
from ..problem.overlap import Window, overlap, overlaps_itself
from ..types import Workspace
from .arguments import ADDRESS_LIMIT, common_device
from .descriptor import GemmDescriptor, problem_of, slots_of
from .placement import Scratch, place_all

_C, _D = map(ADDRESS_SLOTS.index, "cd")
_WRITTEN = ("d", "workspace")


class CheckedCall:
    """The verdict on all calls that differ from an accepted one in their addresses alone. It holds no tensor."""

    def __init__(
        self,
        product: GemmDescriptor,
        given: Mapping[str, Any],
        workspace: Workspace | torch.Tensor | None,
        alpha: float,
        beta: float,
        home: torch.device | None,
        alignment: int,
        choose: Callable[[Problem, Scratch], Plan],
    ) -> None:
        """Raise unless the call is sound. Addresses are `home`'s if no operand is a tensor."""
        placed = place_all(slots_of(product), given, product.batch)
        if beta and "c" not in placed:
            raise InvalidProblemError(f"c is null, so beta is {beta} and must be 0")
        scratch = Scratch.of(workspace)
        device = common_device({name: place.pointer for name, place in placed.items()} | scratch.pointers)
        windows = self._windows = {name: place.window for name, place in placed.items()} | scratch.windows
        self._d_bytes, self._workspace_bytes = (windows[name].nbytes if name in windows else 0 for name in _WRITTEN)
        self._reads = [(index, windows[name].nbytes) for index, name in enumerate(INPUTS) if name in windows]
        self._last_interleaved: Any = None  # addresses whose ranges met, though no bytes did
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
        self.device, self.launch = problem.device, choose(problem, scratch).run

    def check(self, addresses: tuple[int, ...], workspace: int) -> None:
        """What is left to check for new addresses, in slot order. Comparing ranges nearly always settles it."""
        d, d_bytes, workspace_bytes = addresses[_D], self._d_bytes, self._workspace_bytes
        near = workspace and -workspace_bytes < workspace - d < d_bytes
        for index, nbytes in self._reads:
            start = addresses[index]
            if -nbytes < start - d < d_bytes and not (index == _C and start == d and self._c_is_like_d):
                near = True
            near = near or (workspace and -nbytes < start - workspace < workspace_bytes)
        if near and (addresses, workspace) != self._last_interleaved:
            at = dict(zip(ADDRESS_SLOTS, addresses, strict=False), workspace=workspace)
            _refuse_overlap({name: Window(at[name], *old[1:]) for name, old in self._windows.items()})
            self._last_interleaved = addresses, workspace


def _refuse_overlap(windows: Mapping[str, Window]) -> None:
    for written, (name, window) in itertools.product(_WRITTEN, windows.items()):
        may_be_it = name == written or (name, written) == ("c", "d")
        if written in windows and not (may_be_it and window == windows[written]) and overlap(windows[written], window):
            raise InvalidProblemError(
                f"{written} (at {windows[written].address:#x}) overlaps {name} (at {window.address:#x}); "
                f"they must share no byte{', unless c is exactly d' if may_be_it else ''}"
            )
