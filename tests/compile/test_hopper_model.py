"""The TMA kernel's logic, without a GPU."""

import pytest

from baracuda_triton.planning import plan_with
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.verification import Workload

from . import hopper_model
from .cases import TMA_CASES, build, needs_hopper_kernels


@needs_hopper_kernels
@pytest.mark.parametrize("name", TMA_CASES)
def test_tma_kernel_is_right_on_a_model_of_hopper(name, monkeypatch):
    hopper_model.install(monkeypatch)
    # With so few SMs, each block goes round the ring for several tiles.
    problem, config = build(KNOWN_GPUS["sm90"]._replace(sm_count=2), *TMA_CASES[name])
    Workload(problem).check(plan_with(problem, config))
