import copy

import pytest
import torch
from torch.nn import functional

from baracuda_triton import nn
from baracuda_triton.errors import InvalidProblemError
from baracuda_triton.reference import assert_within_bound


def test_linear_starts_and_saves_as_torch_s_does():
    ours = nn.Linear(16, 32, activation="gelu")
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), torch.nn.Linear(16, 32).state_dict(), rtol=0, atol=0)
    assert "activation=gelu" in repr(ours)


@pytest.mark.parametrize(("activation", "gated"), [("gelu", False), ("silu", True)])
def test_linear_fuses_its_epilogue(device, activation, gated):
    layer = nn.Linear(16, 32, device=device, dtype=torch.bfloat16, activation=activation, gated=gated)
    x = torch.randn(2, 8, 16, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        assert_within_bound(layer(x), x, layer.weight.T, bias=layer.bias, activation=activation, gated=gated)


@pytest.mark.parametrize(
    ("options", "message"), [({"activation": "mish"}, "'mish'.*relu, gelu"), ({"gated": True}, "is 3 and must be even")]
)
def test_bad_options_are_refused_when_the_layer_is_made(options, message):
    with pytest.raises(InvalidProblemError, match=message):
        nn.Linear(4, 3, **options)


@pytest.mark.parametrize("bias", [False, True])
def test_gated_mlp_equals_the_three_layers_it_is_made_from(device, bias):
    gate, up, down = (torch.nn.Linear(*sizes, bias, device) for sizes in [(16, 32), (16, 32), (32, 16)])
    mlp = nn.GatedMLP.from_linears(gate, up, down)
    x = torch.randn(16, 16, device=device)
    with torch.no_grad():
        torch.testing.assert_close(mlp(x), down(functional.silu(gate(x)) * up(x)))
    assert mlp.down.weight.data_ptr() != down.weight.data_ptr()


def test_gated_mlp_refuses_layers_that_do_not_fit():
    with pytest.raises(InvalidProblemError, match=r"up is Linear\(in_features=4, out_features=6"):
        nn.GatedMLP.from_linears(torch.nn.Linear(4, 8), torch.nn.Linear(4, 6), torch.nn.Linear(8, 4))


def one_expert(experts, index, x):
    gate, up = functional.linear(x, experts.up.weight[index], experts.up.bias[index]).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, experts.down.weight[index], experts.down.bias[index])


def test_experts_take_sorted_rows_with_an_empty_group_and_a_tail(device):
    experts = nn.GroupedExperts(3, 16, 16, bias=True, device=device)
    x = torch.randn(16, 16, device=device)
    with torch.no_grad():
        actual = experts(x, torch.tensor([5, 5, 12], dtype=torch.int32, device=device))
        expected = torch.cat([one_expert(experts, 0, x[:5]), one_expert(experts, 2, x[5:12]), 0 * x[12:]])
    torch.testing.assert_close(actual, expected)


def test_mixing_and_its_gradients_equal_a_loop_over_the_experts(device):
    experts = nn.GroupedExperts(4, 16, 16, bias=True, device=device)
    x = torch.randn(2, 4, 16, device=device, requires_grad=True)
    weights = torch.rand(2, 4, 2, device=device, requires_grad=True)
    choices = torch.randint(3, (2, 4, 2), device=device)  # the last expert gets nothing
    choices[0, 0, 0], choices[1, 1, 1] = -1, 4
    expected = sum(one_expert(experts, i, x) * (weights * (choices == i)).sum(-1, keepdim=True) for i in range(4))
    actual = experts.mix(x, choices, weights)
    torch.testing.assert_close(actual, expected)
    leaves, gradient = [x, weights, *experts.parameters()], torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, gradient) for y in (actual, expected)))


def test_mixing_no_tokens_gives_no_rows(device):
    x, weights = torch.ones(0, 16, device=device), torch.ones(0, 2, device=device)
    assert nn.GroupedExperts(4, 16, 16, device=device).mix(x, weights.long(), weights).shape == (0, 16)


def test_mixing_refuses_choices_that_do_not_fit():
    experts, x = nn.GroupedExperts(4, 16, 16), torch.ones(3, 16)
    with pytest.raises(InvalidProblemError, match=r"choices \(2, 2\)"):
        experts.mix(x, torch.ones(2, 2).long(), torch.ones(2, 2))
    with pytest.raises(InvalidProblemError, match="as integers"):
        experts.mix(x, torch.ones(3, 2), torch.ones(3, 2))


def test_layers_compile_into_one_graph(device):
    model = torch.nn.Sequential(nn.GatedMLP(16, 32), nn.QuantizedLinear.from_linear(torch.nn.Linear(16, 16), "s8"))
    model.append(nn.QuantizedLinear.from_linear(torch.nn.Linear(16, 16), "s4", group_size=0)).to(device)
    x = torch.randn(16, 16, device=device)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def losses(model, x, target, autocast):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.8)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = functional.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 3e-2)])
def test_training_follows_torch_s_loss_curve(device, autocast, tolerance):
    theirs = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)).to(device)
    ours = copy.deepcopy(theirs)
    ours[0], ours[1] = nn.Linear(16, 32, device=device, activation="gelu"), torch.nn.Identity()
    ours.load_state_dict(theirs.state_dict())
    assert list(nn.convert(ours).converted) == ["2"]
    x, target = torch.randn(32, 16).to(device), torch.randint(16, (32,)).to(device)
    expected = list(losses(theirs, x, target, autocast))
    assert expected[-1] < expected[0] / 2
    assert list(losses(ours, x, target, autocast)) == pytest.approx(expected, rel=tolerance)
