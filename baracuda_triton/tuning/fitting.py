"""From measured times to a table: fit each tile's rates, then keep the tiles that the cost model needs."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..problem import Problem
from ..selection import Config
from ..selection.cost import Load, Rates, load_of, price

_RARITY_SURCHARGE = 0.05
MOST_KERNELS = 12  # that one layer may compile, whatever rows it is given
# How firmly each rate is held to its prior. Memory costs much the same with any tile, and where it sets the time,
# a loose fit of it would hide the small differences that matter.
_PRIOR_WEIGHT = np.array([{"megabyte": 1.5, "start": 0.2, "outside": 0.1}.get(name, 0.05) for name in Rates._fields])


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


def choose_tiles(
    samples: list[Sample], rates: dict[Config, Rates], required: list[Config], sweep: list[Sample]
) -> dict[Config, Rates]:
    """The tiles that the model picks for some sample, at the rates that the table will hold.

    A tile that is seldom picked gets a surcharge, so that near ties go to few tiles, whose rates are best known.
    While the problems of `sweep` need too many kernels, the tile that saves them least gets more.
    """
    measured, swept = _Choices(samples, rates), _Choices(sweep, rates)
    factors = dict.fromkeys(rates, 1.0)
    picks = collections.Counter(sample.tile for sample in measured.under(factors))
    factors = {tile: 1 + _RARITY_SURCHARGE / (1 + picks[tile] / 4) for tile in rates}
    while True:
        kernels = {(sample.tile, sample.config.split > 1) for sample in swept.under(factors)}
        if len(kernels) + any(split for _, split in kernels) <= MOST_KERNELS:
            break
        without = {tile: factors | {tile: math.inf} for tile, _ in sorted(kernels)}
        spare = min(without, key=lambda tile: swept.log_time(without[tile]) + measured.log_time(without[tile]))
        factors[spare] *= 1.02
    kept = {sample.tile for sample in measured.under(factors) + swept.under(factors)} | set(required)
    return {tile: _scaled(rates[tile], factors[tile]) for tile in rates if tile in kept}


def _scaled(rates: Rates, factor: float) -> Rates:
    times = Rates(*(float(f"{rate * factor:.4g}") for rate in rates))
    return times._replace(**{name: getattr(rates, name) for name in ("cold", "hiding", "outside", "misfit")})


class _Choices:
    """What the model would pick for each problem, with each tile's rates raised by a factor."""

    def __init__(self, samples: list[Sample], rates: dict[Config, Rates]) -> None:
        self._samples = [sample for sample in samples if sample.tile in rates]
        self._tiles = np.array([list(rates).index(sample.tile) for sample in self._samples], dtype=int)
        self._problems, self._times, loads = _columns(self._samples)
        each = Rates(*np.array(list(rates.values()))[self._tiles].T)
        load = Load(*loads.reshape(-1, len(Load._fields)).T)
        self._fixed, self._priced = load.extra_us, price(load, each) - load.extra_us

    def _picked(self, factors: dict[Config, float]) -> np.ndarray:
        estimates = self._fixed + self._priced * np.array(list(factors.values()))[self._tiles]
        order = np.lexsort((estimates, self._problems))
        return order[np.unique(self._problems[order], return_index=True)[1]]

    def under(self, factors: dict[Config, float]) -> list[Sample]:
        return [self._samples[index] for index in self._picked(factors)]

    def log_time(self, factors: dict[Config, float]) -> float:
        return float(np.log(self._times[self._picked(factors)]).mean())


def _columns(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    numbers: dict[Problem, int] = {}
    problems = [numbers.setdefault(sample.problem, len(numbers)) for sample in samples]
    loads = [load_of(sample.problem, sample.config) for sample in samples]
    return np.array(problems), np.array([sample.microseconds for sample in samples]), np.array(loads, dtype=float)


def _fit_tile(load: Load, log_times: np.ndarray, weights: np.ndarray, prior: Rates) -> Rates:
    start = np.log(prior)

    def residuals(x: np.ndarray) -> np.ndarray:
        errors = np.log(price(load, Rates(*np.exp(x)))) - log_times
        return np.r_[weights * errors, _PRIOR_WEIGHT * (x - start)]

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
