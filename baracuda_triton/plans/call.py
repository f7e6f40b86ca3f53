"""A plain or batched call, checked once in the order of the statuses (2, 3, 1, 4) and then run many times."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..planning import Plan
from ..problem import Problem, device_for
from ..problem.checks import check_supported
from ..problem.overlap import Window, overlap, overlaps_itself
from ..vocabulary.errors import InvalidProblemError, NotSupportedError
from ..vocabulary.views import Workspace
from .descriptor import GemmDescriptor, problem_of, slots_of
from .placement import place_all
from .pointers import ADDRESS_LIMIT, common_device
from .workspace import Scratch

_INPUTS = ("a", "b", "c", "bias", "scale_a", "scale_b")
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
        self._input_sizes, self._written_sizes = (
            [windows[name].nbytes if name in windows else 0 for name in names] for names in (_INPUTS, _WRITTEN)
        )
        self._last_interleaved: tuple[int, ...] = ()  # addresses whose ranges met, though no bytes did
        self._c_is_like_d = "c" in windows and windows["c"][1:] == windows["d"][1:]
        if overlaps_itself(windows["d"]):
            raise InvalidProblemError(
                f"d overlaps itself: with stride_d {placed['d'].batch_stride} and ldd {placed['d'].leading_dimension} "
                "its batches share elements, and each must have its own"
            )
        _refuse_overlap(windows)

        operands = {name: place.operand for name, place in placed.items() if name != "c" or beta}
        problem = problem_of(product, device_for(device or home), operands, alpha, beta)
        check_supported(problem)
        for name, window in windows.items():
            if window.address + window.nbytes > ADDRESS_LIMIT:
                raise NotSupportedError(
                    f"{name} spans {window.nbytes} bytes, which is not supported: it must end below 2^63"
                )

        for place in placed.values():
            place.check_alignment(alignment)
        self.device, self.launch = problem.device, choose(problem, scratch).run

    def check(self, a: int, b: int, c: int, d: int, bias: int, scale_a: int, scale_b: int, workspace: int) -> None:
        """What is left to check for new addresses. Comparing ranges nearly always settles it."""
        d_size, workspace_size = self._written_sizes
        other_c = 0 if c == d and self._c_is_like_d else c
        if self._meets_an_input(d, d_size, a, b, other_c, bias, scale_a, scale_b) or (
            workspace
            and (
                -workspace_size < workspace - d < d_size
                or self._meets_an_input(workspace, workspace_size, a, b, other_c, bias, scale_a, scale_b)
            )
        ):
            self._check_exactly((a, b, c, bias, scale_a, scale_b, d, workspace))

    def _check_exactly(self, addresses: tuple[int, ...]) -> None:
        if addresses != self._last_interleaved:
            at = dict(zip(_INPUTS + _WRITTEN, addresses, strict=True))
            _refuse_overlap({name: Window(at[name], *old[1:]) for name, old in self._windows.items()})
            self._last_interleaved = addresses

    def _meets_an_input(
        self, start: int, size: int, a: int, b: int, c: int, bias: int, scale_a: int, scale_b: int
    ) -> int:
        a_size, b_size, c_size, bias_size, scale_a_size, scale_b_size = self._input_sizes
        return (
            -a_size < a - start < size
            or -b_size < b - start < size
            or (c and -c_size < c - start < size)
            or (bias and -bias_size < bias - start < size)
            or (scale_a and -scale_a_size < scale_a - start < size)
            or (scale_b and -scale_b_size < scale_b - start < size)
        )


def _refuse_overlap(windows: Mapping[str, Window]) -> None:
    for written, (name, window) in itertools.product(_WRITTEN, windows.items()):
        may_be_it = name == written or (name, written) == ("c", "d")
        if written in windows and not (may_be_it and window == windows[written]) and overlap(windows[written], window):
            raise InvalidProblemError(
                f"{written} (at {windows[written].address:#x}) overlaps {name} (at {window.address:#x}); "
                f"they must share no byte{', unless c is exactly d' if may_be_it else ''}"
            )
