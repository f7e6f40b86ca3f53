"""The untuned choice against the best of the tuner's candidates, on random problems. No table is written."""

import contextlib
import dataclasses
import itertools

from baracuda_triton.errors import InternalError
from baracuda_triton.planner import plan_with, ranked_configs
from baracuda_triton.tuning.measure import measure
from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.tuning.tuner import CANDIDATES
from baracuda_triton.verification import Workload

from ..cases import Case, Settings, describe, label_of
from ..records import Row
from .random_problems import random_shapes


@dataclasses.dataclass(frozen=True)
class Tuning:
    label: Row
    shape: Shape

    def warm(self, settings: Settings) -> None:
        problem = self.shape.problem(settings.device)
        workload = Workload(problem)
        for config in ranked_configs(problem)[:CANDIDATES]:
            with contextlib.suppress(InternalError):  # `measure` warns of it
                workload.run(plan_with(problem, config))

    def measure(self, settings: Settings) -> list[Row]:
        problem = self.shape.problem(settings.device)
        configs = ranked_configs(problem)[:CANDIDATES]
        timings = measure(problem, configs, rounds=5, replay_us=1000)
        if configs[0] not in timings:
            raise AssertionError(f"the untuned choice, {configs[0]}, fails its check")
        untuned, best = timings[configs[0]], min(timings, key=timings.__getitem__)
        row = dataclasses.replace(
            self.label,
            clock="graph",
            ours_us=untuned.median_us,
            spread_us=untuned.spread_us,
            peer_us=timings[best].median_us,
            peer_route=str(best),
            speedup=timings[best].median_us / untuned.median_us,
            routes="; ".join(f"{config} {timing.median_us:.2f}" for config, timing in timings.items()),
        )
        return [row]


def cases(seed: int, count: int) -> list[Case]:
    shapes = itertools.islice(random_shapes(seed), count)
    return [Tuning(label_of("tuned", family, describe(shape), shape), shape) for family, shape in shapes]
