"""Timing GPU work without the host's overhead: CUDA graphs, replayed in turn so that all share the card's moods."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Name = TypeVar("Name", bound=Hashable)
Calls = Sequence[Callable[[], object]]

_ROTATED_BYTES = 200_000_000  # several times the largest L2 cache
_MOST_CALLS_IN_A_GRAPH = 512  # capturing more would take far longer than replaying them
_ELEMENTWISE = 65536  # floats
_ALONE = 256  # elementwise kernels in the graph that times them
_SMALL_POOL_BYTES = 4 << 20


class Timing(NamedTuple):
    """Microseconds for one call: the median of the rounds, and their interquartile range."""

    median_us: float
    spread_us: float


def input_sets(nbytes: int) -> int:
    """How many copies of `nbytes` of operands to take turns on, so that a call finds none of them in the cache."""
    return min(max(-(-_ROTATED_BYTES // max(nbytes, 1)), 2), 32)


def time_interleaved(
    contenders: Mapping[Name, Calls], rounds: int = 9, replay_us: float = 2000, back_to_back: bool = False
) -> dict[Name, Timing]:
    """Time each contender on the current GPU. A contender is a list of calls, one for each set of inputs.

    As in a model, each call follows an elementwise kernel, whose own time is subtracted: `back_to_back` calls overlap
    each other's starts. A replay goes through the list as often as fits in `replay_us`, and at least once. The calls
    must use torch's current stream and may allocate; one that runs a backward pass must run its forward pass too.
    """
    if rounds < 1 or not all(contenders.values()):
        raise ValueError("timing needs at least one round, and at least one call from each contender")
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        before: Calls = [] if back_to_back else [functools.partial(torch.zeros(_ELEMENTWISE, device="cuda").add_, 1)]
        for call in itertools.chain(before, *contenders.values()):
            call()  # compiling and lazy initialisation happen here, outside any capture
        reserved = torch.cuda.memory_reserved()
        timings = _replay_in_turn(contenders, before, rounds, replay_us)
    if torch.cuda.memory_reserved() > reserved + _SMALL_POOL_BYTES:
        torch.cuda.empty_cache()  # slow, but nothing else returns what dead graphs allocated
    return timings


@functools.cache
def _side_stream(ordinal: int) -> torch.cuda.Stream:
    """The default stream cannot be captured. Always the same other one, since cuBLAS keeps memory for each."""
    return torch.cuda.Stream(ordinal)


def _replay_in_turn(
    contenders: Mapping[Name, Calls], before: Calls, rounds: int, replay_us: float
) -> dict[Name, Timing]:
    pool = torch.cuda.graph_pool_handle()  # shared, as the graphs never overlap and nobody reads their results
    graphs = [_fill_graph(calls, before, pool, replay_us) for calls in contenders.values()]
    graphs += [(_capture([call] * _ALONE, pool), _ALONE) for call in before]
    # The first round is dropped: it uploads the graphs, and lets the host get ahead of the GPU.
    replays = _time_replays([graph for graph, _ in graphs] * (1 + rounds))
    per_call = np.reshape(replays, (1 + rounds, len(graphs)))[1:] / [count for _, count in graphs]
    own = per_call[:, : len(contenders)] - np.median(per_call[:, len(contenders) :].sum(1))
    quartiles = np.percentile(own, [25, 50, 75], axis=0).T.tolist()
    return {name: Timing(middle, high - low) for name, (low, middle, high) in zip(contenders, quartiles, strict=True)}


def _fill_graph(calls: Calls, before: Calls, pool: Any, replay_us: float) -> tuple[torch.cuda.CUDAGraph, int]:
    """A graph that runs for about `replay_us`, and the number of calls in it."""
    steps = [step for call in calls for step in (*before, call)]
    one_pass = _capture(steps, pool)
    [pass_us] = _time_replays([one_pass])
    if pass_us < replay_us:
        [pass_us] = _time_replays([one_pass])  # a short graph's first replay is mostly its upload
    passes = min(int(replay_us / max(pass_us, 1)), _MOST_CALLS_IN_A_GRAPH // len(calls))
    if passes <= 1:
        return one_pass, len(calls)
    return _capture(steps * passes, pool), passes * len(calls)


def _capture(calls: Calls, pool: Any) -> torch.cuda.CUDAGraph:
    """As `torch.cuda.graph`, which also empties the allocator's cache and takes milliseconds over it."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def _time_replays(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """Microseconds for each graph, replayed one after another with no wait between them."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    marks[0].record()
    for graph, mark in zip(graphs, marks[1:], strict=True):
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
