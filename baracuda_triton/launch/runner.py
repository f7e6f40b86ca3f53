"""Choosing where a plan's launches run."""

import functools
from collections.abc import Callable, Sequence

import torch

from ..problem import Device
from .arguments import Launch

# Takes the stream, and then a value for each of `SLOTS`.
Runner = Callable[[int, tuple[float, ...]], None]


def runner_for(launches: Sequence[Launch], device: Device) -> Runner:
    # Imported here, so that importing the package does not import Triton.
    if device.ordinal is None:
        from .interpreter import InterpreterRunner

        return InterpreterRunner(launches)
    from .gpu import GpuRunner

    return GpuRunner(launches, device).run


def current_stream(device: Device) -> int:
    """The handle of torch's current stream. `torch.cuda.current_stream` takes ten times as long."""
    ordinal = device.ordinal
    return 0 if ordinal is None else torch._C._cuda_getCurrentRawStream(ordinal)


def stream_reader(device: Device) -> Callable[[], int]:
    """`current_stream` for one device, with no Python frame of its own."""
    return int if device.ordinal is None else functools.partial(torch._C._cuda_getCurrentRawStream, device.ordinal)
