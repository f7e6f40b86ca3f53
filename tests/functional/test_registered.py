"""A user's own activation."""

import pytest
import torch
import triton
import triton.language as tl

import baracuda_triton as bt
from baracuda_triton.backends import Config
from baracuda_triton.functional.activations import ACTIVATIONS
from baracuda_triton.planner import plan_with
from baracuda_triton.problem.activations import ACTIVATIONS_BY_NAME
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.reference import assert_within_bound
from baracuda_triton.runtime.binaries import binary_for, key_of


@triton.jit
def bounded(x):
    return x / tl.sqrt(1 + x * x)


@triton.jit
def bounded_derivative(x):
    return 1 / ((1 + x * x) * tl.sqrt(1 + x * x))


@triton.jit
def respelled(x):
    return x * tl.rsqrt(1 + x * x)


def definition(x):
    return x / torch.sqrt(1 + x * x)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16)

    def forward(self, x):
        h = self.up(x)
        return self.down(h / (h**2 + 1) ** 0.5)


@pytest.fixture(autouse=True)
def registered():
    bt.register_activation("bounded", bounded, bounded_derivative, definition)
    yield
    del ACTIVATIONS["bounded"], ACTIVATIONS_BY_NAME["bounded"]


@pytest.mark.parametrize("gated", [False, True])
def test_it_runs_in_the_epilogue(device, gated):
    a, b = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((20, 32), (32, 48)))
    assert_within_bound(bt.gemm(a, b, activation="bounded", gated=gated), a, b, activation="bounded", gated=gated)


def test_convert_recognises_it_and_training_uses_its_derivative(device):
    model, x = Model().to(device), torch.randn(5, 16, device=device)
    expected = torch.autograd.grad(model(x).square().sum(), model.parameters())
    assert bt.nn.convert(model).fused == {"up": "bounded"}
    with bt.record_shapes() as problems:
        actual = torch.autograd.grad(model(x).square().sum(), model.parameters())
    assert [bt.Shape.of(x).activation for x in problems if x.derivative] == ["bounded"]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("gpu", "config"), [("sm80", "multistage"), ("sm90", "tma")])
def test_it_compiles_and_a_new_source_is_a_new_kernel(gpu, config):
    if config == "tma" and KNOWN_GPUS[gpu].arch is not bt.ArchSku.SM90A:
        pytest.skip("the process is limited to the sm_80 kernels")

    def kernel():
        problem = bt.Shape(64, 64, 64, activation="bounded").problem(KNOWN_GPUS[gpu])
        return plan_with(problem, Config(config, 64, 64, 64, 4, 3)).launches[0].kernel

    assert binary_for(first := kernel()).cubin
    bt.register_activation("bounded", respelled, bounded_derivative, definition)
    assert key_of(kernel()) != key_of(first)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("gelu", bounded, bounded, definition), "built in"),
        (("My own", bounded, bounded, definition), "lower-case"),
        (("own", definition, bounded, definition), "@triton.jit"),
        (("own", bounded, bounded, torch.sum), "same shape"),
        (("own", bounded, bounded, lambda x: (x > 0).to(x.dtype)), "differentiate"),
        (("bounded", bounded, bounded, torch.sin), "other values"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(bt.InvalidProblemError, match=words):
        bt.register_activation(*arguments)
