"""From a problem to its plan, once."""

import contextlib
from collections.abc import Callable, Iterator

from ..problem import Problem
from ..problem.checks import check_supported
from ..selection import Config, choose, fit
from ..vocabulary.errors import NotSupportedError
from ..vocabulary.preference import PlanPreference
from .cache import PlanCache, forget_plans
from .plan import Plan

Chooser = Callable[[Problem], Config | None]

_NO_PREFERENCE = PlanPreference()
_plans: PlanCache[Plan] = PlanCache()
_choosers: list[Chooser] = []


def plan_for(problem: Problem, preference: PlanPreference = _NO_PREFERENCE) -> Plan:
    """Selects, but neither compiles nor benchmarks."""
    if plan := _plans.get((problem, preference)):
        return plan
    check_supported(problem)
    # Every chooser is asked, since some only watch.
    configs = [config for chooser in reversed(_choosers) if (config := chooser(problem))]
    plan = plan_with(problem, configs[0]) if configs else Plan(problem, *choose(problem, preference))
    return _plans.keep((problem, preference), plan)


def plan_with(problem: Problem, config: Config) -> Plan:
    check_supported(problem)
    if obstacle := fit.obstacle(problem, config):
        raise NotSupportedError(f"{config} is not supported for this problem: {obstacle}")
    return Plan(problem, config, "asked for by name")


@contextlib.contextmanager
def forced(chooser: Chooser) -> Iterator[None]:
    """Make every door use `chooser`'s config, wherever it returns one."""
    _choosers.append(chooser)
    forget_plans()
    try:
        yield
    finally:
        _choosers.remove(chooser)
        forget_plans()


@contextlib.contextmanager
def recording() -> Iterator[list[Problem]]:
    """Collect the distinct problems that are planned inside the block."""
    problems: list[Problem] = []
    seen = set()

    def watch(problem: Problem) -> None:
        if problem not in seen:
            seen.add(problem)
            problems.append(problem)

    with forced(watch):
        yield problems
