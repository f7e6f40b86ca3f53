"""Selection, replayed on times that `python -m bench.choices` recorded on an H100."""

import json
from pathlib import Path
from statistics import geometric_mean

import pytest

from baracuda_triton import Shape
from baracuda_triton.planner import candidates, forget_plans, plan_for
from baracuda_triton.problem import Device
from tests.compile.cases import needs_hopper_kernels

pytestmark = needs_hopper_kernels

HEADER, *RECORDS = map(json.loads, (Path(__file__).parent / "data/h100_timings.jsonl").read_text().splitlines())
MEAN_LIMIT, WORST_LIMIT = 1.03, 1.35


def slowdowns():
    """Each choice's time over the best. One that was not timed counts as twice the best: record again to clear it."""
    forget_plans()
    found = {}
    for record in RECORDS:
        shape, times = Shape(**record["shape"]), record["us"]
        config, best = str(plan_for(shape.problem(Device(*HEADER["device"], None))).config), min(times.values())
        found[f"{shape}: {config}"] = times.get(config, 2 * best) / best
    forget_plans()
    return found


def test_choices_are_near_the_fastest_that_was_timed():
    found = slowdowns()
    assert {name: ratio for name, ratio in found.items() if ratio > WORST_LIMIT} == {}
    assert geometric_mean(found.values()) < MEAN_LIMIT


@pytest.mark.parametrize("spoil", [lambda times: times**0, lambda times: 1 / times], ids=["blind", "reversed"])
def test_a_worse_model_shows(monkeypatch, spoil):
    predict = candidates.predict
    monkeypatch.setattr(candidates, "predict", lambda *arguments: spoil(predict(*arguments)))
    assert geometric_mean(slowdowns().values()) > MEAN_LIMIT
