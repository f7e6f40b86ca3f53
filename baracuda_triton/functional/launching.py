"""Running a plan the way torch would: on the current stream, with a workspace from torch's allocator."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..launch import stream_reader
from ..launch.arguments import ADDRESS_SLOTS
from ..planning import Plan
from ..problem import Device
from .layout import Axis
from .signature import Shape

Allocator = Callable[[Shape, Shape, torch.dtype], torch.Tensor]  # sizes and strides must be exactly `tuple`s
# (the addresses of `Operands`, alpha, beta, D's address, the preactivation's)
Launch = Callable[[Sequence[int], float, float, int, int], None]

_PLAN_ORDER = ADDRESS_SLOTS[: ADDRESS_SLOTS.index("groups")]


def allocator(device: Device) -> Allocator:
    """The entry to torch's allocator that its compiled graphs use. It takes a third of `torch.empty`'s time."""
    shortcuts: Any = torch._C._dynamo.guards
    if device.ordinal is None:
        return shortcuts._empty_strided_cpu
    if torch.cuda.device_count() == 1:
        return shortcuts._empty_strided_cuda

    def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() == device.ordinal:
            return shortcuts._empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device.torch_device)

    return allocate


def launcher(plan: Plan, loops: Sequence[Axis] = ()) -> Launch:
    device, size = plan.problem.device, plan.workspace_bytes
    allocate = allocator(device)
    stream = stream_reader(device)
    # Not through `plan.run`: a Python call is a twentieth of a small product's time.
    run = functools.partial(_run_in_loops, plan, loops) if loops else plan.load()

    def launch(addresses: Sequence[int], alpha: float, beta: float, d: int, preactivation: int) -> None:
        a, b, c, bias, scale_a, scale_b, groups = addresses
        workspace = 0
        if size:
            held = allocate((size,), (1,), torch.uint8)  # once freed, only later work on this stream can reuse it
            workspace = held.data_ptr()
        run(stream(), (workspace, alpha, beta, a, b, d, c, bias, scale_a, scale_b, preactivation, groups, 0, 0, 0, 0))

    return launch


def _run_in_loops(plan: Plan, loops: Sequence[Axis], stream: int, values: tuple[Any, ...]) -> None:
    workspace, alpha, beta, *addresses = values
    steps = [
        [axis.strides[name] * operand.dtype.itemsize for axis in loops] if operand else []
        for name, operand in ((name, getattr(plan.problem, name)) for name in _PLAN_ORDER)
    ]
    for index in itertools.product(*(range(axis.size) for axis in loops)):
        moved = (start + sum(map(operator.mul, index, step)) for start, step in zip(addresses, steps, strict=False))
        plan.run(stream, workspace, alpha, beta, *moved)
