"""The usual case: check our result, then time our routes in turn with PyTorch's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.tuning.timing import Calls, Timing, input_sets

from .cases import Settings, one_line
from .clocks import peak_mib, refuse_waiting, time_eagerly
from .contest import Contest, Route, copy_of, relative_errors, tensors_in
from .records import Row

_AGREEMENT = 0.05  # only tells that a peer computes the same thing; ours is held to its stated bound


@dataclasses.dataclass(frozen=True)
class Comparison:
    label: Row
    shape: Shape
    contest: Callable[[Shape, torch.device], Contest]
    clocks: tuple[str, ...] = ("graph",)
    against: str = ""  # the speed-up is over the fastest of the peer's routes whose name begins so
    rounds: int = 9
    replay_us: float = 2000

    def warm(self, settings: Settings) -> None:
        with _float32_math(self.shape):
            contest = self.contest(self.shape, torch.device(settings.device))
            for route in [*contest.ours.values(), *(contest.peers().values() if settings.peers else ())]:
                if isinstance(route, Route):
                    with contextlib.suppress(Exception):  # it fails again in `measure`, which records why
                        route.bind(contest.inputs)()

    def measure(self, settings: Settings) -> list[Row]:
        device = torch.device(settings.device)
        with _float32_math(self.shape):
            contest = self.contest(self.shape, device)
            for route in contest.ours.values():
                result = route.bind(contest.inputs)()
                contest.check(result)
            nbytes = sum(tensor.nbytes for tensor in tensors_in((contest.inputs, result)))
            sets = [contest.inputs, *(copy_of(contest.inputs) for _ in range(1, input_sets(nbytes)))]
            ours: dict[str, Calls] = {
                f"ours {name}": [route.bind(x) for x in sets] for name, route in contest.ours.items()
            }
            peers, note = _working_peers(contest.peers() if settings.peers else {}, sets, result, device)
            return [self._timed(clock, ours, peers, note, settings) for clock in self.clocks]

    def _timed(self, clock: str, ours: dict[str, Calls], peers: dict[str, Calls], note: str, settings: Settings) -> Row:
        device = torch.device(settings.device)
        timings: dict[str, Timing]
        if clock == "graph":
            contenders = {name: _keeping_results(calls) for name, calls in (ours | peers).items()}
            timings = settings.time_graphs(contenders, self.rounds, self.replay_us)
        else:
            timings = time_eagerly(ours | peers, device, self.rounds)
        best = min(ours, key=timings.__getitem__)
        row = dataclasses.replace(
            self.label,
            clock=clock,
            ours_us=timings[best].median_us,
            spread_us=timings[best].spread_us,
            ours_peak_mib=peak_mib(ours[best][0], device),
            routes="; ".join(f"{name} {timing.median_us:.2f}" for name, timing in timings.items()),
            note=note,
        )
        if row.c_library_recorded_us:
            alone = settings.time_graphs({best: contenders[best]}, self.rounds, self.replay_us, back_to_back=True)[best]
            row = dataclasses.replace(row, c_library_speedup=row.c_library_recorded_us / alone.median_us)
        rival = min((name for name in peers if name.startswith(self.against)), key=timings.__getitem__, default=None)
        if rival is None:
            return row
        return dataclasses.replace(
            row,
            peer_us=timings[rival].median_us,
            peer_route=rival,
            speedup=timings[rival].median_us / timings[best].median_us,
            peer_peak_mib=peak_mib(peers[rival][0], device),
        )


def _working_peers(
    routes: Mapping[str, Route | str], sets: list[Any], expected: Any, device: torch.device
) -> tuple[dict[str, Calls], str]:
    """The calls of the routes that can be timed, and what stops each of the others."""
    working: dict[str, Calls] = {}
    reasons = {name: route for name, route in routes.items() if isinstance(route, str)}
    for name, route in routes.items():
        if isinstance(route, str):
            continue
        try:
            calls = [route.bind(inputs) for inputs in sets]
            result = calls[0]()
            errors = relative_errors(result, expected) if route.same_result else []
            if not all(error <= _AGREEMENT for error in errors):
                raise AssertionError(f"its results differ from the checked ones by {errors}")
            refuse_waiting(calls[0], device)
            working[name] = calls
        except Exception as error:
            reasons[name] = one_line(error)
    return working, "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


def _keeping_results(calls: Calls) -> Calls:
    """A result that is dropped at once leaves its memory to the next, whose writes would then stay in the cache."""
    results: list[object] = [None] * len(calls)

    def keep(index: int) -> None:
        results[index] = None
        results[index] = calls[index]()

    return [functools.partial(keep, index) for index in range(len(calls))]


@contextlib.contextmanager
def _float32_math(shape: Shape) -> Iterator[None]:
    """PyTorch may use tf32 exactly where we do."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if "tf32" in (shape.dtype, shape.precision) else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
