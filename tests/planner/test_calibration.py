import json
import math

import pytest

from baracuda_triton.backends import Config
from baracuda_triton.backends.lowering import runnable_loop
from baracuda_triton.planner.candidates import family_of
from baracuda_triton.planner.cost import Coefficients, features_of, predict, profile_of
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.tuning import calibrate, fitting
from baracuda_triton.tuning.calibrate import prior_coefficients, search_space
from baracuda_triton.tuning.samples import sample_problems

DEVICE = KNOWN_GPUS["sm80"]
SURPRISE = Config("pointer", 64, 64, 16, warps=4, stages=3)


def predicted(problem, config, coefficients):
    return predict(features_of(problem, profile_of(runnable_loop(problem, config)), config.split), coefficients)


def true_time(problem, tile, config):
    """A card on which one f64 tile is twice as fast as its prior says, and every other half as fast."""
    return predicted(problem, config, prior_coefficients(family_of(problem), tile)) * (0.5 if tile == SURPRISE else 2)


@pytest.fixture(scope="module")
def samples():
    return [
        fitting.Sample(problem, tile, config, true_time(problem, tile, config))
        for problem in sample_problems(DEVICE)
        if family_of(problem) == "f64"
        for config, tile in calibrate.contenders_for(problem).items()
    ]


def test_the_table_finds_the_fast_tile_and_predicts_its_times(samples, monkeypatch):
    monkeypatch.setattr(calibrate, "search_space", lambda arch: {"f64": search_space(arch)["f64"]})
    table = json.loads(calibrate.table_text(samples, DEVICE))["families"]["f64"]
    assert len(table) < len(search_space(DEVICE.arch)["f64"])
    rates = {Config.parse(tile): Coefficients(*values) for tile, values in table.items()}
    kept = [sample for sample in samples if sample.tile in rates]
    for problem in {sample.problem for sample in kept if sample.tile == SURPRISE}:
        own = [sample for sample in kept if sample.problem == problem]
        chosen = min(own, key=lambda sample: predicted(problem, sample.config, rates[sample.tile]))
        assert math.isclose(chosen.microseconds, min(sample.microseconds for sample in own), rel_tol=0.1)
    assert SURPRISE in rates
