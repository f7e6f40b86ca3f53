"""From measured times to a table: fit each tile's rates, then keep the tiles that the cost model needs."""

import collections
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..problem import Problem
from ..selection import Config
from ..selection.cost import Load, Rates, load_of, price

_RARITY_SURCHARGE = 0.05
MOST_KERNELS = 12  # that one layer may compile, whatever rows it is given
# How firmly each rate is held to its prior. Memory and empty lines cost much the same with any tile.
_PRIOR_WEIGHT = np.array([0.15 if name in ("megabyte", "outside") else 0.03 for name in Rates._fields])


class Sample(NamedTuple):
    problem: Problem
    tile: Config  # as the search space has it
    config: Config  # as it ran
    microseconds: float


def fit_rates(samples: list[Sample], priors: dict[Config, Rates]) -> dict[Config, Rates]:
    """Least squares on log times. Only the ranking within a problem matters, so each problem gets an offset."""
    problems, times, loads = _columns(samples)
    best = np.full(problems.max() + 1, np.inf)
    np.minimum.at(best, problems, times)
    weights = np.minimum(1, (1.2 * best[problems] / times) ** 2)  # the contenders count most
    rows = {tile: np.array([sample.tile == tile for sample in samples]) for tile in priors}
    rates, offsets, errors = dict(priors), np.zeros(len(best)), np.zeros(len(samples))
    for _ in range(3):
        for tile, own in rows.items():
            load, goal = Load(*loads[own].T), np.log(times[own]) - offsets[problems[own]]
            rates[tile] = _fit_tile(load, goal, weights[own], priors[tile])
            errors[own] = np.log(times[own] / price(load, rates[tile]))
        offsets = np.bincount(problems, weights * errors) / (1 + np.bincount(problems, weights))
    return {tile: rates[tile] for tile, own in rows.items() if own.any()}


def favour_common_tiles(samples: list[Sample], rates: dict[Config, Rates]) -> dict[Config, Rates]:
    """Price a tile a little higher the less it is picked. Near ties then go to few tiles, whose rates are best known."""
    picks = collections.Counter(sample.tile for sample in _Choices(samples, rates).among(set(rates)))

    def raised(tile: Config) -> Rates:
        factor = 1 + _RARITY_SURCHARGE / (1 + picks[tile] / 4)
        times = {name: float(f"{rate * factor:.3g}") for name, rate in rates[tile]._asdict().items()}
        return Rates(**times | {"outside": rates[tile].outside, "misfit": rates[tile].misfit})

    return {tile: raised(tile) for tile in rates}


def choose_tiles(
    samples: list[Sample], rates: dict[Config, Rates], required: list[Config], sweep: list[Sample]
) -> list[Config]:
    """The tiles that the model picks for some sample. While the problems of `sweep` would then need too many kernels,
    the tile of theirs that is missed least is dropped."""
    measured, swept = _Choices(samples, rates), _Choices(sweep, rates)
    kept = {sample.tile for sample in measured.among(set(rates))} | set(required)
    while True:
        kernels = {(sample.tile, sample.config.split > 1) for sample in swept.among(kept)}
        if len(kernels) + any(split for _, split in kernels) <= MOST_KERNELS:
            return sorted(kept)
        spare = sorted({tile for tile, _ in kernels} - set(required))
        kept.remove(min(spare, key=lambda tile: measured.log_time(kept - {tile}) + swept.log_time(kept - {tile})))


class _Choices:
    """What the model would pick for each problem, from a given set of tiles."""

    def __init__(self, samples: list[Sample], rates: dict[Config, Rates]) -> None:
        self._ranked: dict[Problem, list[Sample]] = {}
        priced = (sample for sample in samples if sample.tile in rates)
        for sample in sorted(priced, key=lambda it: price(load_of(it.problem, it.config), rates[it.tile])):
            self._ranked.setdefault(sample.problem, []).append(sample)

    def among(self, tiles: set[Config]) -> list[Sample]:
        return [next((it for it in ranked if it.tile in tiles), ranked[-1]) for ranked in self._ranked.values()]

    def log_time(self, tiles: set[Config]) -> float:
        return statistics.fmean(math.log(sample.microseconds) for sample in self.among(tiles))


def _columns(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    numbers: dict[Problem, int] = {}
    problems = [numbers.setdefault(sample.problem, len(numbers)) for sample in samples]
    loads = [load_of(sample.problem, sample.config) for sample in samples]
    return np.array(problems), np.array([sample.microseconds for sample in samples]), np.array(loads, dtype=float)


def _fit_tile(load: Load, log_times: np.ndarray, weights: np.ndarray, prior: Rates) -> Rates:
    start = np.log(prior)

    def residuals(x: np.ndarray) -> np.ndarray:
        return np.r_[weights * (np.log(price(load, Rates(*np.exp(x)))) - log_times), _PRIOR_WEIGHT * (x - start)]

    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(_least_squares(residuals, start))))


def _least_squares(residuals: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """Levenberg-Marquardt."""
    damping, identity, current = 1e-3, np.eye(len(x)), residuals(x)
    for _ in range(30):
        slopes = np.stack([(residuals(x + 1e-4 * unit) - current) / 1e-4 for unit in identity], 1)
        trial = x - np.linalg.solve(slopes.T @ slopes + damping * identity, slopes.T @ current).clip(-1, 1)
        if np.linalg.norm(after := residuals(trial)) < np.linalg.norm(current):
            x, current, damping = trial, after, damping / 3
        else:
            damping *= 10
    return x
