"""A problem with its config: the one object that every door asks, and runs."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path

from ..launch.arguments import Launch
from ..launch.runner import Runner, runner_for
from ..problem import Problem
from ..selection import Config, choose, fit
from ..selection.user_tables import warn_of_entry
from ..vocabulary.errors import InternalError
from ..vocabulary.kinds import BackendKind
from ..vocabulary.preference import PlanPreference
from .steps import launches_of

_SLOW_IN_THE_INTERPRETER = 10**9  # floating-point operations


class Plan:
    """Owns no device memory. Its kernels are compiled when it first runs."""

    def __init__(self, problem: Problem, config: Config, reason: str, table: Path | None = None) -> None:
        self.problem = problem
        self.config = config
        self.reason = reason
        self._table = table  # the user's, if the config came from there
        self.workspace_bytes = fit.workspace_bytes(problem, config)
        self._runner: Runner | None = None

    @functools.cached_property
    def launches(self) -> list[Launch]:
        return launches_of(self.problem, self.config)

    def run(
        self,
        stream: int,
        workspace: int,
        alpha: float,
        beta: float,
        a: int,
        b: int,
        d: int,
        c: int = 0,
        bias: int = 0,
        scale_a: int = 0,
        scale_b: int = 0,
        preactivation: int = 0,
        groups: int = 0,
        lda: int = 0,
        ldb: int = 0,
        ldc: int = 0,
        ldd: int = 0,
    ) -> None:
        """Start the kernels on a raw stream handle and raw addresses, which the door has checked."""
        values = (workspace, alpha, beta, a, b, d, c, bias, scale_a, scale_b, preactivation, groups, lda, ldb, ldc, ldd)
        (self._runner or self.load())(stream, values)

    def load(self) -> Runner:
        """Compile and load the kernels, unless that is done."""
        if self._runner is None:
            device = self.problem.device
            if device.backend is BackendKind.INTERPRETER and self.problem.flops > _SLOW_IN_THE_INTERPRETER:
                _say_it_is_slow()
            try:
                self._runner = runner_for(self.launches, device)
            except InternalError as error:
                if self._table is None:
                    raise
                # The workspace has been announced by now, so the untuned choice must make do with it.
                limits = PlanPreference(self.workspace_bytes, allow_sm90a=self.config.kernel == "tma")
                self._runner = Plan(self.problem, *choose(self.problem, limits, use_tuned=False)).load()
                warn_of_entry(self._table, self.problem, str(error).splitlines()[0])
        return self._runner

    def __str__(self) -> str:
        problem, config = self.problem, self.config
        staged = fit.staged_for(problem, config)
        packed = [name for name, operand in zip("AB", staged, strict=True) if operand.nbytes]
        lines = {
            "kernel": f"{config} ({problem.device.arch} code on {problem.device.name})",
            "launches": ", ".join(launch.kernel.function.name for launch in self.launches),
            "packed first": " and ".join(packed) or "nothing",
            "workspace": f"{self.workspace_bytes} bytes",
            "why": self.reason,
        }
        return "\n".join(f"{name}: {text}" for name, text in lines.items())


def compile_plans(plans: Iterable[Plan], progress: bool = False) -> None:
    """Compile and load the plans' kernels, in parallel."""
    from ..launch.store import compile_in_parallel  # imports Triton

    on_gpus = [plan for plan in plans if plan.problem.device.backend is BackendKind.TRITON]
    compile_in_parallel((launch.kernel for plan in on_gpus for launch in plan.launches), progress)
    for plan in on_gpus:
        plan.load()


@functools.cache
def _say_it_is_slow() -> None:
    warnings.warn(
        "CPU tensors run in Triton's interpreter, which is for trying and testing: this will be slow", stacklevel=5
    )
