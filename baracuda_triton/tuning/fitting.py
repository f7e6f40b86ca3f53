"""From measured times to a table: fit each tile's coefficients, then keep the tiles that the cost model needs."""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ..backends import Config
from ..backends.lowering import runnable_loop
from ..planner.cost import Coefficients, Features, features_of, predict, profile_of
from ..problem import Problem

_FACTORS = ("cold", "hiding", "outside", "misfit", "off_line", "transposed", "passes")  # the others are times
_RARITY_SURCHARGE = 0.05
_STEPS = 300
_NEAR_TIE = 0.02  # the choice is made smooth: an estimate this much higher is picked 1/e times as often
_CHOICE_WEIGHT = 3  # against the squared errors. Both were set by cross-validation.
MOST_KERNELS = 12  # that one layer may compile, whatever rows it is given
# How firmly each coefficient is held to its prior. Memory costs much the same with any tile, and where it sets the
# time, a loose fit of it would hide the small differences that matter.
_PRIOR_WEIGHT = torch.tensor(
    [{"megabyte": 1.5, "start": 0.2, "outside": 0.1, "passes": 0.3}.get(name, 0.05) for name in Coefficients._fields]
)


class Sample(NamedTuple):
    problem: Problem
    tile: Config  # as the search space has it
    config: Config  # as it ran
    microseconds: float


def fit_coefficients(samples: list[Sample], priors: dict[Config, Coefficients]) -> dict[Config, Coefficients]:
    """Coefficients that predict the times and, above all, that pick the fastest config of each problem."""
    loss = _Loss(samples, list(priors))
    start = torch.tensor(list(priors.values())).log()
    with torch.enable_grad():
        moved = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.Adam([moved], lr=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            (loss((start + moved).exp()) + (_PRIOR_WEIGHT * moved).square().sum()).backward()
            optimizer.step()
            schedule.step()
    measured = {sample.tile for sample in samples}
    fitted = zip(priors, (start + moved).exp().tolist(), strict=True)
    return {
        tile: Coefficients(*(float(f"{value:.3g}") for value in coefficients))
        for tile, coefficients in fitted
        if tile in measured
    }


class _Loss:
    """The squared error of the log times, and the time lost by choosing configs by their estimates."""

    def __init__(self, samples: list[Sample], tiles: list[Config]) -> None:
        self._problems, times, features = map(torch.from_numpy, _columns(samples))
        self._tiles = torch.tensor([tiles.index(sample.tile) for sample in samples])
        self._work, self._times = Features(*features.float().T.contiguous()), times.log().float()
        self._lost = self._times - self._each_problem(self._times, "amin")
        self._weights = (1.2 / self._lost.exp()).clamp(max=1) ** 4  # the contenders count most

    def __call__(self, coefficients: torch.Tensor) -> torch.Tensor:
        estimates = predict(self._work, Coefficients(*coefficients.T[:, self._tiles])).log()
        errors = self._times - estimates
        # An error that all of a problem's configs share changes no choice, so it counts as that of one sample.
        total = self._each_problem(self._weights, "sum")
        shared = self._each_problem(self._weights * errors, "sum") / (1 + total)
        squares = self._weights * ((errors - shared) ** 2 + shared**2 / total)
        odds = ((self._each_problem(estimates.detach(), "amin") - estimates) / _NEAR_TIE).exp()
        return (squares + _CHOICE_WEIGHT * self._lost * odds / self._each_problem(odds, "sum")).sum()

    def _each_problem(self, values: torch.Tensor, reduction: str) -> torch.Tensor:
        """For each sample, the reduction over the samples of its problem."""
        reduced = torch.zeros_like(values).scatter_reduce(0, self._problems, values, reduction, include_self=False)
        return reduced[self._problems]


def choose_tiles(
    samples: list[Sample], coefficients: dict[Config, Coefficients], required: list[Config], sweep: list[Sample]
) -> dict[Config, Coefficients]:
    """The tiles that the model picks for some sample, at the coefficients that the table will hold.

    A tile that is seldom picked gets a surcharge, so that near ties go to few tiles, whose coefficients are best known.
    While the problems of `sweep` need too many kernels, the tile that saves them least gets more.
    """
    measured, swept = _Choices(samples, coefficients), _Choices(sweep, coefficients)
    factors = dict.fromkeys(coefficients, 1.0)
    picks = collections.Counter(sample.tile for sample in measured.under(factors))
    factors = {tile: 1 + _RARITY_SURCHARGE / (1 + picks[tile] / 4) for tile in coefficients}
    while True:
        kernels = {(sample.tile, sample.config.split > 1) for sample in swept.under(factors)}
        if len(kernels) + any(split for _, split in kernels) <= MOST_KERNELS:
            break
        without = {tile: factors | {tile: math.inf} for tile, _ in sorted(kernels)}
        spare = min(without, key=lambda tile: swept.log_time(without[tile]) + measured.log_time(without[tile]))
        factors[spare] *= 1.02
    kept = {sample.tile for sample in measured.under(factors) + swept.under(factors)} | set(required)
    return {tile: _scaled(coefficients[tile], factors[tile]) for tile in coefficients if tile in kept}


def _scaled(coefficients: Coefficients, factor: float) -> Coefficients:
    times = Coefficients(*(float(f"{value * factor:.4g}") for value in coefficients))
    return times._replace(**{name: getattr(coefficients, name) for name in _FACTORS})


class _Choices:
    """What the model would pick for each problem, with each tile's coefficients raised by a factor."""

    def __init__(self, samples: list[Sample], coefficients: dict[Config, Coefficients]) -> None:
        self._samples = [sample for sample in samples if sample.tile in coefficients]
        self._tiles = np.array([list(coefficients).index(sample.tile) for sample in self._samples], dtype=int)
        self._problems, self._times, features = _columns(self._samples)
        each = Coefficients(*np.array(list(coefficients.values()))[self._tiles].T)
        work = Features(*features.reshape(-1, len(Features._fields)).T)
        self._fixed = work.extra_us * each.passes
        self._fitted = predict(work, each) - self._fixed

    def _picked(self, factors: dict[Config, float]) -> np.ndarray:
        estimates = self._fixed + self._fitted * np.array(list(factors.values()))[self._tiles]
        order = np.lexsort((estimates, self._problems))
        return order[np.unique(self._problems[order], return_index=True)[1]]

    def under(self, factors: dict[Config, float]) -> list[Sample]:
        return [self._samples[index] for index in self._picked(factors)]

    def log_time(self, factors: dict[Config, float]) -> float:
        return float(np.log(self._times[self._picked(factors)]).mean())


def _columns(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    numbers: dict[Problem, int] = {}
    problems = [numbers.setdefault(sample.problem, len(numbers)) for sample in samples]
    features = [_features(sample) for sample in samples]
    return np.array(problems), np.array([sample.microseconds for sample in samples]), np.array(features, dtype=float)


@functools.cache
def _features(sample: Sample) -> Features:
    return features_of(sample.problem, profile_of(runnable_loop(sample.problem, sample.config)), sample.config.split)
