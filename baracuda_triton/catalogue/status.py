"""The catalogue's own rules: exceptions become statuses, and a workspace is the size that was asked for, or none."""

import contextlib
import threading
from collections.abc import Callable

from ..errors import BaracudaError, NotSupportedError, Status
from ..planner import Plan, plan_for
from ..plans.placement import Scratch
from ..problem import HOST, Device, Problem, device_for
from ..types import PlanPreference

_latest = threading.local()


def last_error() -> str:
    """The calling thread's latest refusal or failure, in words; empty if it has had none. Success does not clear it."""
    return getattr(_latest, "message", "")


def status_of(error: Exception) -> Status:
    expected = isinstance(error, BaracudaError)
    _latest.message = str(error) if expected else f"{type(error).__name__}: {error}"
    return error.status if isinstance(error, BaracudaError) else Status.INTERNAL


def plan_within(problem: Problem, scratch: Scratch, size_on: Callable[[Device], int]) -> Plan:
    """The best plan for the workspace given. A larger one than asked for changes nothing, so it cannot change bits."""
    wanted = 0
    if scratch.address:
        # A size is asked for without naming a device, so calls on the CPU are held to the answer that they got.
        with contextlib.suppress(NotSupportedError):
            wanted = size_on(device_for() if problem.device is HOST else problem.device)
    scratch.require(wanted, "or be null with 0 bytes")
    return plan_for(problem, PlanPreference(max_workspace_bytes=wanted))
