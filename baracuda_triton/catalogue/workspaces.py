"""The catalogue's rule for workspaces: the size that was asked for, or none at all."""

import contextlib
from collections.abc import Callable

from ..planning import Plan, plan_for
from ..plans.workspace import Scratch
from ..problem import HOST, Device, Problem, device_for
from ..vocabulary.errors import NotSupportedError
from ..vocabulary.preference import PlanPreference


def plan_within(problem: Problem, scratch: Scratch, size_on: Callable[[Device], int]) -> Plan:
    """The best plan for the workspace given. A larger one than asked for changes nothing, so it cannot change bits."""
    wanted = 0
    if scratch.address:
        # A size is asked for without naming a device, so calls on the CPU are held to the answer that they got.
        with contextlib.suppress(NotSupportedError):
            wanted = size_on(device_for() if problem.device is HOST else problem.device)
    scratch.require(wanted, "or be null with 0 bytes")
    return plan_for(problem, PlanPreference(max_workspace_bytes=wanted))
