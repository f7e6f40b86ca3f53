"""CUDA graphs and synchronisation."""

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.planner import forget_plans

pytestmark = pytest.mark.gpu

CALLS = {
    "dense": lambda x, w, offs: [bt.linear(x, w[0], w[0, :, 0], activation="gelu_tanh")],
    "offsets": lambda x, w, offs: [bt.grouped_gemm(x, w.mT, offs)],
    "lists": lambda x, w, offs: bt.grouped_gemm([x[:16], x[16:]], [w[0].mT, w[1, :32].mT]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_first_call_can_be_captured(random, name):
    x, w, offs = random(48, 64), random(2, 48, 64), random.offsets(16, 48)
    forget_plans()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = CALLS[name](x, w, offs)
    for end in (5, 40):
        x.copy_(random(48, 64))
        offs[0] = end
        graph.replay()
        torch.testing.assert_close(results, CALLS[name](x, w, offs), rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_a_training_step_does_not_synchronise(random, name):
    x, w, offs = random(48, 64, grad=True), random(2, 48, 64, grad=True), random.offsets(16, 48)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sum(result.sum() for result in CALLS[name](x, w, offs)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all() and w.grad.isfinite().all()
