"""The tuner: try the cost model's best few configurations of each problem, keep those that clearly win, and report."""

import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends import Config, can_run
from ..errors import InvalidProblemError, NotSupportedError
from ..planner import forget_plans, plan_with, ranked_configs
from ..planner.user_tables import Table, open_for_saving, save_entry, table_key, table_path, use_table
from ..problem import Device, Problem
from .measure import compile_what_compiles, measure
from .recording import Shapes, problems_in
from .timing import Timing

CANDIDATES = 12

_SMALLEST_GAIN = 0.02  # rounds can agree closely and still drift this much between one timing and the next
_PLANS_A_CORE = 4  # compiled at one go: enough to keep the cores busy, and few enough to respect a budget


class Outcome(NamedTuple):
    """One problem. A time is None where there was nothing right to time, or no chance to."""

    problem: Problem
    verdict: str
    before_us: float | None = None
    after_us: float | None = None
    winner: Config | None = None  # None: the untuned choice stays
    failed: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class TuningReport:
    outcomes: tuple[Outcome, ...]
    tables: tuple[Path, ...]  # the files that hold the winners

    def __repr__(self) -> str:
        from tabulate import tabulate  # it takes a while to import, and products never need it

        rows = [
            (table_key(problem), before, after, before / after if before and after else None, verdict)
            for problem, verdict, before, after, *_ in self.outcomes
        ]
        table = tabulate(rows, ["problem", "before, us", "after, us", "speed-up", "choice"], floatfmt=".2f")
        winners = sum(outcome.winner is not None for outcome in self.outcomes)
        where = f", saved in {' and '.join(map(str, self.tables))}" if winners else ""
        return f"{table}\n\nImproved {winners} of {len(rows)}{where}"


def tune(
    shapes: Shapes,
    *,
    budget_s: float | None = None,
    candidates: int = CANDIDATES,
    tables: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> TuningReport:
    """Tune products for a GPU, and use the winners from now on. Print the result for a before-and-after table.

    `shapes` is a list of `Shape` or of (m, n, k), the path of a shape list, or what `record_shapes` collected.
    They are taken in order, and none is begun after `budget_s` seconds. `tables` names another folder for the winners.
    """
    from tqdm import tqdm  # products never need it

    started = time.monotonic()
    check_budget(budget_s)
    if candidates < 2:
        raise InvalidProblemError(f"candidates is {candidates} and must be at least 2: the untuned choice is one")
    problems = _one_for_each_entry(problems_in(shapes, device))
    paths = {problem.device: table_path(problem.device, tables) for problem in problems}
    earlier = {gpu: open_for_saving(path) for gpu, path in paths.items()}

    outcomes = []
    compiled = _compiled_candidates(problems, candidates, earlier)
    for problem, configs in tqdm(compiled, "tuning", len(problems), disable=not progress, unit="shape"):
        outcomes.append(_contest(problem, configs))
        _keep(outcomes[-1], paths[problem.device])
        if budget_s is not None and time.monotonic() - started >= budget_s:
            break
    outcomes += [Outcome(problem, "not tried: out of time") for problem in problems[len(outcomes) :]]
    changed = dict.fromkeys(paths[outcome.problem.device] for outcome in outcomes if outcome.winner)
    return TuningReport(tuple(outcomes), tuple(changed))


def check_budget(budget_s: float | None) -> None:
    if budget_s is not None and not budget_s > 0:
        raise InvalidProblemError(f"the time budget is {budget_s} and must be a positive number of seconds")


def require_gpu(device: Device) -> None:
    if device.ordinal is None:
        cause = "the CPU was named" if torch.cuda.is_available() else "this machine has none that torch can use"
        raise NotSupportedError(f"tuning times kernels on an NVIDIA GPU, and {cause}")


def _one_for_each_entry(problems: list[Problem]) -> list[Problem]:
    if not problems:
        raise InvalidProblemError("there are no shapes to tune")
    first: dict[tuple[str, str], Problem] = {}
    for problem in problems:
        require_gpu(problem.device)
        # Parts share the entry of the same product in one allocation.
        first.setdefault((problem.device.name, table_key(problem)), problem._replace(parts=()))
    return list(first.values())


def _compiled_candidates(
    problems: list[Problem], count: int, earlier: dict[Device, Table]
) -> Iterator[tuple[Problem, list[Config]]]:
    """Each problem with its candidates, the untuned choice first. Those of several problems compile together."""
    step = max(_PLANS_A_CORE * len(os.sched_getaffinity(0)) // count, 1)
    for start in range(0, len(problems), step):
        batch = {problem: ranked_configs(problem)[:count] for problem in problems[start : start + step]}
        for problem, configs in batch.items():
            holder = earlier[problem.device].configs.get(table_key(problem))
            if holder and holder not in configs and can_run(problem, holder):
                configs.append(holder)
        compile_what_compiles([plan_with(problem, config) for problem in batch for config in batch[problem]])
        yield from batch.items()


def _contest(problem: Problem, configs: list[Config]) -> Outcome:
    default = configs[0]
    try:
        timings = measure(problem, configs)
        if not timings:
            return Outcome(problem, "failed: no candidate passed its check", failed=True)
        best = min(timings, key=lambda config: timings[config].median_us)
        if default not in timings:
            return Outcome(problem, f"{best} (the untuned choice failed)", None, timings[best].median_us, best, True)
        if _clearly_faster(timings[best], timings[default]):
            # The fastest of many owes some of its lead to luck, so it must win again.
            timings = measure(problem, [default, best], check=False)
    except torch.OutOfMemoryError:
        return Outcome(problem, "failed: out of GPU memory", failed=True)
    before_us = timings[default].median_us
    if _clearly_faster(timings[best], timings[default]):
        return Outcome(problem, str(best), before_us, timings[best].median_us, best)
    return Outcome(problem, "the untuned choice stays", before_us, before_us)


def _clearly_faster(challenger: Timing, default: Timing) -> bool:
    noise = max(challenger.spread_us + default.spread_us, _SMALLEST_GAIN * default.median_us)
    return challenger.median_us < default.median_us - noise


def _keep(outcome: Outcome, path: Path) -> None:
    """Save at once, so that an interrupt loses one problem at most. An earlier winner that has lost is removed."""
    if outcome.after_us is None:
        return
    entry = outcome.winner and {
        "config": outcome.winner._asdict(),
        "before_us": outcome.before_us and round(outcome.before_us, 2),
        "after_us": round(outcome.after_us, 2),
    }
    use_table(save_entry(path, outcome.problem.device, table_key(outcome.problem), entry))
    forget_plans()
