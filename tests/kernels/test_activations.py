"""Each activation over its whole domain, held to the stated accuracy directly and not through the bound."""

import pytest
import torch

from baracuda_triton.reference.product import ACTIVATIONS, spacing
from baracuda_triton.types import ActivationKind
from tests.support.cases import Family
from tests.support.paths import multiply


def activated(kind, activation, x):
    """The sum is 0, so the activation is given C exactly."""
    gated = activation is ActivationKind.CLAMPED_SWIGLU  # whose factor is 1 where up is 0
    family = Family(kind, c=True, activation=activation, gated=gated)
    c = torch.cat([x, x.new_zeros(-len(x) % 1024)]).reshape(-1, 64)
    c = torch.cat([c, torch.zeros_like(c)], 1) if gated else c
    return multiply(family, "pointer", torch.zeros(len(c), 16), torch.zeros(16, c.shape[1]), c=c).flatten()[: len(x)]


def sweep(dtype):
    largest, smallest = (2.0**15, -20) if dtype == torch.float16 else (1e38, -37)
    magnitudes = torch.logspace(smallest, 38, 4096, dtype=torch.float64).clamp(max=largest)
    x = torch.cat([torch.linspace(-24, 12, 32768, dtype=torch.float64), magnitudes, -magnitudes])
    return x if dtype == torch.float64 else x.float()


@pytest.mark.parametrize("activation", ActivationKind, ids=str)
@pytest.mark.parametrize("kind", ["f16", "bf16", "f32_simt", "f64"])
def test_accuracy_and_special_values(kind, activation):
    dtype = Family(kind).a_kind.dtype
    x = sweep(dtype)
    result = activated(kind, activation, torch.cat([x, x.new_tensor([torch.nan, torch.inf, -torch.inf])])).double()
    of_nan, of_infinity, of_minus_infinity = result[-3:]
    assert of_nan.isnan()
    limits = ACTIVATIONS[activation](torch.tensor([1e300, -1e300], dtype=torch.float64)).to(dtype)
    assert of_infinity == torch.inf if limits[0] > 100 else of_infinity == pytest.approx(limits[0].item())
    assert of_minus_infinity == limits[1] or (of_minus_infinity.isnan() and activation is not ActivationKind.RELU)

    exact = ACTIVATIONS[activation](x.double())
    exact = exact.where(exact.to(dtype).isfinite(), torch.inf)
    wide = 4 * torch.finfo(dtype).eps * x.abs().maximum(exact.abs())
    allowed = spacing(exact, dtype).clamp(min=1e-8) if dtype.itemsize == 2 else wide
    excess = ((result[:-3] - exact).abs() / allowed).masked_fill(result[:-3] == exact, 0).nan_to_num(torch.inf)
    assert excess.max() <= 1, f"at {x[excess.argmax()].item()!r}"


@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.004050), ("gelu_tanh", -0.003637)])
def test_the_two_gelus_are_told_apart(activation, expected):
    assert activated("f32_simt", activation, torch.tensor([-3.0])).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("activation", ActivationKind, ids=str)
@pytest.mark.parametrize("kind", ["f32_simt", "f64"])
def test_derivatives(kind, activation):
    """The product is 1, so the result is the derivative at C."""
    gated = activation is ActivationKind.CLAMPED_SWIGLU
    family = Family(kind, derivative=True, activation=activation, gated=gated)
    x = sweep(family.a_kind.dtype)[:-1].clamp(-1e30, 1e30)
    x = torch.cat([x, x.new_tensor([torch.nan])]).reshape(-1, 64)
    c = torch.cat([x, torch.zeros_like(x)], 1) if gated else x
    result = multiply(family, "pointer", torch.ones(len(c), 16), torch.ones(16, 64) / 16, c=c)[:, :64].flatten()
    assert result[-1].isnan() or activation is ActivationKind.RELU

    x = x.flatten()[:-1].double().requires_grad_()
    [exact] = torch.autograd.grad(ACTIVATIONS[activation](x).sum(), x)
    excess = (result[:-1] - exact).abs() / (8 * torch.finfo(c.dtype).eps * (1 + x.abs().clamp(max=16) + exact.abs()))
    assert excess.max() <= 1, f"at {x[excess.argmax()].item()!r}"
