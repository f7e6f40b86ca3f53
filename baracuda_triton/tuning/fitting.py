"""From measured times to a table: fit each tile's rates, then keep the few tiles that the cost model needs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..problem import Problem
from ..selection import Config
from ..selection.cost import Load, Rates, load_of, price

_LEAST_GAIN = 0.0008  # what a tile must take off the mean log time to be kept
_PRIOR_WEIGHT = 0.03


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


def choose_tiles(samples: list[Sample], rates: dict[Config, Rates], required: list[Config]) -> list[Config]:
    """Add tiles one by one: each time the one with which the model's choices would have run fastest."""
    problems, times, loads = _columns(samples)
    estimates = np.array([price(Load(*load), rates[sample.tile]) for load, sample in zip(loads, samples, strict=True)])
    order = np.lexsort((estimates, problems))
    problems, times, tiles = problems[order], times[order], [samples[index].tile for index in order]
    unserved = np.zeros(problems.max() + 1)
    np.maximum.at(unserved, problems, 1.5 * times)

    def loss(kept: list[Config]) -> float:
        offered = np.flatnonzero([tile in kept for tile in tiles])
        served, first = np.unique(problems[offered], return_index=True)
        chosen = unserved.copy()
        chosen[served] = times[offered[first]]
        return float(np.log(chosen).mean())

    kept = list(required)
    while rest := [tile for tile in rates if tile not in kept]:
        after, tile = min((loss([*kept, tile]), tile) for tile in rest)
        if loss(kept) - after < _LEAST_GAIN:
            break
        kept.append(tile)
    return kept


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
