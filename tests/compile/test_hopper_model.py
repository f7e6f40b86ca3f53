"""The TMA kernel's logic, without a GPU."""

from unittest import mock

import pytest
import torch
from triton.experimental.gluon.language.nvidia.hopper import tma

import baracuda_triton as bt
from baracuda_triton.backends import Config
from baracuda_triton.functional import eager, layout
from baracuda_triton.planner import forced, plan_with
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.reference import assert_within_bound
from baracuda_triton.verification import Workload

from . import hopper_model
from .cases import TMA_CASES, build, needs_hopper_kernels


@needs_hopper_kernels
@pytest.mark.parametrize("name", [name for name, case in TMA_CASES.items() if "parts" not in case[2]])
def test_tma_kernel_is_right_on_a_model_of_hopper(name, monkeypatch):
    hopper_model.install(monkeypatch)
    # With so few SMs, each block goes round the ring for several tiles.
    sm_count = max(2, Config.parse(TMA_CASES[name][0]).cluster_size)
    problem, config = build(KNOWN_GPUS["sm90"]._replace(sm_count=sm_count), *TMA_CASES[name])
    Workload(problem).check(plan_with(problem, config))


@needs_hopper_kernels
@pytest.mark.parametrize(("unlike", "described"), [((200, 264, 264), False), ((140, 72, 40), True)], ids=str)
def test_a_table_makes_descriptors_only_for_groups_unlike_the_last(unlike, described, monkeypatch):
    hopper_model.install(monkeypatch)
    make = mock.Mock(wraps=tma.make_tensor_descriptor)
    monkeypatch.setattr(tma, "make_tensor_descriptor", make)
    problem, config = build(KNOWN_GPUS["sm90"]._replace(sm_count=2), *TMA_CASES["table"])
    Workload(problem, sizes=[(9, 264, 264), unlike, (130, 264, 264)]).check(plan_with(problem, config))
    assert make.called == described


@needs_hopper_kernels
@pytest.mark.parametrize("name", [name for name, case in TMA_CASES.items() if "parts" in case[2]])
def test_parts_are_right_on_a_model_of_hopper(name, monkeypatch):
    hopper_model.install(monkeypatch)
    for module in (eager, layout):
        monkeypatch.setattr(module, "device_for", lambda _: KNOWN_GPUS["sm90"]._replace(sm_count=2))
    config, _, options = TMA_CASES[name]
    gated, x = options.get("gated", False), torch.randn(70, 264).bfloat16()
    weights = tuple(torch.randn(144 if gated else 128 * count, 264).bfloat16() for count in options["parts"])
    biases = tuple(torch.randn(len(weight)).bfloat16() for weight in weights)
    with forced(lambda *_: Config.parse(config)), bt.record_shapes() as problems:
        results = bt.linear(x, weights, biases, gated=gated)
    assert [problem.parts for problem in problems] == [options["parts"]]
    result = results if gated else torch.cat(results, 1)
    assert_within_bound(result, x, torch.cat(weights).T, bias=torch.cat(biases), gated=gated)
