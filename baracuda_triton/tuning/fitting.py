"""From measured times to a table: fit each tile's coefficients, then keep the tiles that the cost model needs."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from ..backends import Config
from ..backends.lowering import runnable_loop
from ..planner.cost import Coefficients, Features, features_of, predict, profile_of
from ..problem import Problem

_LEAST_GAIN = 2e-4  # of the mean time, for which a tile is kept
_STEPS = 300
_NEAR_TIE = 0.02  # the choice is made smooth: an estimate this much higher is picked 1/e times as often
_CHOICE_WEIGHT = 3  # against the squared errors. Both were set by cross-validation.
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
    samples: list[Sample], coefficients: dict[Config, Coefficients], required: list[Config]
) -> dict[Config, Coefficients]:
    """Drop tiles, the least useful first, while what the model picks without them is hardly slower.

    Each tile costs every layer time to price, and a model's layers share more kernels when there are few.
    """
    tiles = list(coefficients)
    problems, times, features = _columns(samples)
    owners = np.array([tiles.index(sample.tile) for sample in samples])
    estimates = predict(Features(*features.T), Coefficients(*np.array(list(coefficients.values()))[owners].T))
    order = np.lexsort((estimates, problems))
    problems, owners, log_times = problems[order], owners[order], np.log(times[order])

    def mean_log_time(kept: set[int]) -> float:
        left = np.isin(owners, list(kept))
        picked = log_times[left][np.diff(problems[left], prepend=-1) > 0]
        return float(picked.mean()) if len(picked) == problems[-1] + 1 else math.inf

    kept = set(range(len(tiles)))
    while spare := {index: mean_log_time(kept - {index}) for index in sorted(kept) if tiles[index] not in required}:
        least = min(spare, key=spare.__getitem__)
        if spare[least] > mean_log_time(kept) + _LEAST_GAIN:
            break
        kept.remove(least)
    return {tiles[index]: coefficients[tiles[index]] for index in sorted(kept)}


def _columns(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    numbers: dict[Problem, int] = {}
    problems = [numbers.setdefault(sample.problem, len(numbers)) for sample in samples]
    features = [_features(sample) for sample in samples]
    return np.array(problems), np.array([sample.microseconds for sample in samples]), np.array(features, dtype=float)


@functools.cache
def _features(sample: Sample) -> Features:
    return features_of(sample.problem, profile_of(runnable_loop(sample.problem, sample.config)), sample.config.split)
