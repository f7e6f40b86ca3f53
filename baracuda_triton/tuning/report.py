"""What tuning found, and its before-and-after table."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from ..problem import Problem
from ..selection import Config
from ..selection.user_tables import table_key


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
