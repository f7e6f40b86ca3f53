"""The TMA kernel's logic, without a GPU."""

from unittest import mock

import pytest
from triton.experimental.gluon.language.nvidia.hopper import tma

from baracuda_triton.backends import Config
from baracuda_triton.planner import plan_with
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.verification import Workload

from . import hopper_model
from .cases import TMA_CASES, build, needs_hopper_kernels


@needs_hopper_kernels
@pytest.mark.parametrize("name", TMA_CASES)
def test_tma_kernel_is_right_on_a_model_of_hopper(name, monkeypatch):
    hopper_model.install(monkeypatch)
    # With so few SMs, each block goes round the ring for several tiles.
    config = Config.parse(TMA_CASES[name][0])
    sm_count = 4 if config.stream_k else max(2, config.cluster_size)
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
