"""Timing calls as Python makes them, and the memory that one takes. Graphs are timed by the tuner's clock."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import torch

from baracuda_triton.tuning.timing import Calls, Name, Timing

_ROUND_US = 5000


def time_eagerly(contenders: Mapping[Name, Calls], device: torch.device, rounds: int) -> dict[Name, Timing]:
    """Wall-clock time a call, over a run of calls with one wait at its end: the host's time, if the GPU keeps up."""
    runs = {}
    for name, calls in contenders.items():
        _time_run(calls, device)
        runs[name] = [*calls] * max(1, int(_ROUND_US / len(calls) / _time_run(calls, device)))
    times = [[_time_run(run, device) for run in runs.values()] for _ in range(rounds)]
    quartiles = np.percentile(times, [25, 50, 75], axis=0).T.tolist()
    return {name: Timing(middle, high - low) for name, (low, middle, high) in zip(runs, quartiles, strict=True)}


def _time_run(calls: Calls, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for call in calls:
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e6 / len(calls)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def peak_mib(call: Callable[[], object], device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def refuse_waiting(call: Callable[[], object], device: torch.device) -> None:
    """Raise if the call waits for the GPU. Finding that out inside a capture would spoil the other contenders."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
