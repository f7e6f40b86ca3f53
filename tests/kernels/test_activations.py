"""Each activation over its whole domain, held to the stated accuracy directly and not through the bound."""

import pytest
import torch

from baracuda_triton.reference.product import ACTIVATIONS, spacing
from baracuda_triton.types import ActivationKind
from tests.support.cases import Family
from tests.support.paths import multiply


def activated(kind, activation, x):
    """The sum is 0, so the activation is given C exactly."""
    family = Family(kind, c=True, activation=activation)
    c = torch.cat([x, x.new_zeros(-len(x) % 1024)]).reshape(-1, 64)
    return multiply(family, "pointer", torch.zeros(len(c), 16), torch.zeros(16, 64), c=c).flatten()[: len(x)]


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
    assert of_infinity == torch.inf
    assert of_minus_infinity == 0 or (of_minus_infinity.isnan() and activation is not ActivationKind.RELU)

    exact = ACTIVATIONS[activation](x.double())
    allowed = spacing(exact, dtype).clamp(min=1e-8) if dtype.itemsize == 2 else 4 * torch.finfo(dtype).eps * x.abs()
    excess = ((result[:-3] - exact).abs() / allowed).masked_fill(result[:-3] == exact, 0).nan_to_num(torch.inf)
    assert excess.max() <= 1, f"at {x[excess.argmax()].item()!r}"


@pytest.mark.parametrize(("activation", "expected"), [("gelu", -0.004050), ("gelu_tanh", -0.003637)])
def test_the_two_gelus_are_told_apart(activation, expected):
    assert activated("f32_simt", activation, torch.tensor([-3.0])).item() == pytest.approx(expected, abs=1e-6)
