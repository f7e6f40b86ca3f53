"""Measuring configurations of one problem: each is compiled, checked against the reference, and then timed."""

import contextlib
import functools
import warnings
from collections.abc import Iterable

import torch

from ..backends import Config
from ..errors import InternalError
from ..planner import Plan, compile_plans, plan_with
from ..planner.user_tables import table_key
from ..problem import Problem
from ..verification import Workload
from .timing import Timing, input_sets, time_interleaved


def measure(
    problem: Problem, configs: Iterable[Config], *, rounds: int = 9, replay_us: float = 2000, check: bool = True
) -> dict[Config, Timing]:
    """Time the configurations on random operands of our own. One that fails its check is left out, with a warning."""
    plans = [plan_with(problem, config) for config in dict.fromkeys(configs)]
    if check:  # else they have been compiled
        compile_what_compiles(plans)
    ordinal = problem.device.ordinal
    with torch.cuda.device(-1 if ordinal is None else ordinal):
        first = Workload(problem)
        plans = [plan for plan in plans if not check or _is_right(first, plan)]
        if not plans:
            return {}
        workloads = [first, *(first.copy() for _ in range(1, input_sets(first.nbytes)))]
        calls = {plan.config: [functools.partial(workload.run, plan) for workload in workloads] for plan in plans}
        return time_interleaved(calls, rounds, replay_us)


def compile_what_compiles(plans: list[Plan]) -> None:
    """A candidate that does not compile fails again in its check, which reports it and spares the others."""
    with contextlib.suppress(InternalError):
        compile_plans(plans)


def _is_right(workload: Workload, plan: Plan) -> bool:
    try:
        workload.check(plan)
    except (AssertionError, InternalError) as error:
        warnings.warn(f"[{plan.config}] fails its check on [{table_key(plan.problem)}]: {error}", stacklevel=2)
        return False
    return True
