"""A problem with its config: the one object that every API asks, and runs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ..backends import BACKENDS, Config
from ..backends.lowering import lower, obstacle_to, parts_problem, runnable_loop, workspace_bytes
from ..backends.staging import SPLIT_PARTS
from ..errors import InternalError, NotSupportedError
from ..problem import DECLARED, Grouping, Problem
from ..problem.operands import ADDRESS_SLOTS
from ..runtime.cuda import Program, is_ready
from ..runtime.launch import Launch, Runner
from ..runtime.tracing import Traced
from ..types import ArchSku, PlanPreference
from .cache import PlanCache, forget_plans
from .heuristics import Choice, choose
from .outline import Outline, outline_of, problem_from
from .user_tables import warn_of_entry

Chooser = Callable[[Problem, PlanPreference], Config | None]

_NO_PREFERENCE = PlanPreference()
_NO_WORKSPACE = PlanPreference(max_workspace_bytes=0)
_SLOW_IN_THE_INTERPRETER = 10**9  # floating-point operations
_plans: PlanCache["Plan"] = PlanCache()
_lowerings: PlanCache[Traced] = PlanCache()
_choosers: list[Chooser] = []


class Plan:
    """Owns no device memory. Its kernels are compiled when it first runs."""

    def __init__(self, problem: Problem, outline: Outline, choice: Choice) -> None:
        self.problem, self.outline = problem, outline
        self.config, self.reason, self._table = choice
        self.minor = _minor_config(problem, self.config) if problem.split_f32 else None
        self._runner: Runner | None = None

    @functools.cached_property
    def workspace_bytes(self) -> int:
        return workspace_bytes(runnable_loop(self.problem, self.config))

    @functools.cached_property
    def launches(self) -> list[Launch]:
        return lower(runnable_loop(self.problem, self.config), self.minor)

    @property
    def variant(self) -> Hashable:
        """Its configs, with any number of slices counted as one."""
        return self.config._replace(split=min(self.config.split, 2)), self.minor

    @property
    def lowering(self) -> Traced:
        """From the outline's numbers and the split, to a `Program`, the workspace's size and the program's values."""
        key = (self.outline.form, self.variant)
        return _lowerings.get(key) or _lowerings.keep(key, Traced())

    def run(self, stream: int, workspace: int, alpha: float, beta: float, addresses: Sequence[int]) -> None:
        """Start the kernels on a raw stream handle and on addresses in slot order, which the API has checked."""
        (self._runner or self.load())(stream, workspace, alpha, beta, addresses)

    def load(self, before_compiling: Callable[[], None] | None = None) -> Runner:
        """Compile and load the kernels, unless that is done."""
        if self._runner is not None:
            return self._runner
        if self.problem.device.ordinal is None:
            from ..runtime.interpreter import interpret  # a GPU does without it

            if self.problem.flops > _SLOW_IN_THE_INTERPRETER:
                _say_it_is_slow()
            self._runner = functools.partial(interpret, self.launches)
            return self._runner
        try:
            numbers = (*self.outline.numbers, self.config.split)
            program, self.workspace_bytes, values = self.lowering(numbers, self._lower, before_compiling)
            self._runner = program.bind(values)
        except InternalError as error:
            if self._table is None:
                raise
            # The workspace may have been announced by now, so the untuned choice must make do with it.
            limits = PlanPreference(self.workspace_bytes, BACKENDS[self.config.kernel].ARCH is ArchSku.SM90A)
            self._runner = Plan(self.problem, self.outline, choose(self.problem, self.outline, limits, False)).load()
            warn_of_entry(self._table, self.problem, str(error).splitlines()[0])
        return self._runner

    def _lower(self, numbers: Sequence[int], before_compiling: Callable[[], None] | None) -> tuple[Any, ...]:
        problem = problem_from(self.outline.form, numbers)
        loop = runnable_loop(problem, self.config._replace(split=numbers[-1]) if self.config.split > 1 else self.config)
        launches = lower(loop, self.minor)
        if before_compiling and not all(is_ready(launch.kernel, problem.device) for launch in launches):
            before_compiling()
        addresses = ADDRESS_SLOTS if problem.grouping is Grouping.POINTER_ARRAY or problem.parts else DECLARED
        program = Program(launches, problem.device, len(addresses))
        return program, workspace_bytes(loop), tuple(program.symbols)

    def __str__(self) -> str:
        problem, loop = self.problem, runnable_loop(self.problem, self.config)
        lines = {
            "kernel": f"{self.config} ({problem.device.arch} code on {problem.device.name})",
            "launches": ", ".join(launch.kernel.function.name for launch in self.launches),
            "packed first": " and ".join(x.source.name.upper() for x in (loop.a, loop.b) if x.nbytes) or "nothing",
            "workspace": f"{self.workspace_bytes} bytes",
            "why": self.reason,
        }
        return "\n".join(f"{name}: {text}" for name, text in lines.items())


def plan_for(problem: Problem, preference: PlanPreference = _NO_PREFERENCE) -> Plan:
    """Selects, but neither compiles nor benchmarks."""
    key = (problem, preference)
    return _plans.get(key) or _plans.keep(key, select_plan(problem, outline_of(problem), preference))


def select_plan(problem: Problem, outline: Outline, preference: PlanPreference) -> Plan:
    """`plan_for`, for a caller that has the outline and a cache of its own."""
    # Every chooser is asked, since some only watch.
    if _choosers and (configs := [config for chooser in _choosers if (config := chooser(problem, preference))]):
        return plan_with(problem, configs[-1])
    return Plan(problem, outline, choose(problem, outline, preference))


def plan_with(problem: Problem, config: Config) -> Plan:
    if obstacle := obstacle_to(problem, config):
        raise NotSupportedError(f"{config} is not supported for this problem: {obstacle}")
    return Plan(problem, outline_of(problem), Choice(config, "asked for by name"))


def _minor_config(problem: Problem, config: Config) -> Config | None:
    loop = runnable_loop(problem, config)
    if not (loop.in_parts and BACKENDS[config.kernel].PACKS_AS_NEEDED):
        return None
    parts = parts_problem(loop, SPLIT_PARTS)
    minor = choose(parts, outline_of(parts), _NO_WORKSPACE, use_tuned=False).config
    return minor if minor.kernel == config.kernel and minor.cluster_k == 1 else None


@contextlib.contextmanager
def forced(chooser: Chooser) -> Iterator[None]:
    """Make every API use `chooser`'s config, wherever it returns one."""
    _choosers.append(chooser)
    forget_plans()
    try:
        yield
    finally:
        _choosers.remove(chooser)
        forget_plans()


class Recording(list[Problem]):
    """Distinct problems, in the order in which they were planned."""

    def __init__(self) -> None:
        self.preferences: dict[Problem, set[PlanPreference]] = {}

    def __call__(self, problem: Problem, preference: PlanPreference) -> None:
        if problem not in self.preferences:
            self.append(problem)
        self.preferences.setdefault(problem, set()).add(preference)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    problems = Recording()
    with forced(problems.__call__):
        yield problems


def is_recording() -> bool:
    return bool(_choosers)


@functools.cache
def _say_it_is_slow() -> None:
    warnings.warn(
        "CPU tensors run in Triton's interpreter, which is for trying and testing: this will be slow", stacklevel=6
    )
