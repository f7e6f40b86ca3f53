import copy
import pickle

import pytest
import torch
from torch.nn import Linear, Sequential
from torch.nn.utils import parametrizations, parametrize, prune

from baracuda_triton import nn
from baracuda_triton.errors import InvalidProblemError, NotSupportedError


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class StartsAtOne(Linear):
    def reset_parameters(self):
        torch.nn.init.ones_(self.weight)


def test_parameters_keys_ties_and_hooks_stay(device):
    model = Sequential(torch.nn.Embedding(16, 16), Linear(16, 16), Linear(16, 16)).to(device)
    model[2].weight = model[0].weight
    model.append(model[1])
    model[1].register_forward_pre_hook(lambda layer, arguments: arguments[0].cos())
    model[2].register_forward_hook(lambda layer, arguments, result: result + 1)
    tokens = torch.arange(16, device=device)
    with torch.no_grad():
        expected, before = model(tokens), model.state_dict(keep_vars=True)
        report = nn.convert(model)
        torch.testing.assert_close(model(tokens), expected)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert [type(layer) for layer in model[1:]] == [nn.Linear] * 3
    assert report == nn.ConversionReport(converted={"1": "", "2": ""})
    assert list(nn.convert(model).skipped.values()) == ["it is fused already"] * 2


def test_a_parametrisation_still_applies_and_can_be_removed(device):
    layer = parametrizations.weight_norm(Linear(16, 16, device=device))
    twin, x = copy.deepcopy(layer), torch.randn(16, 16, device=device)
    report = nn.convert(layer, quantize="s8")
    assert report.converted == {"": "not quantised: it is parametrised"}
    assert isinstance(layer, nn.Linear) and not isinstance(twin, nn.Linear)
    assert list(layer.state_dict()) == list(twin.state_dict())
    with torch.no_grad():
        for each in (layer, twin):
            each.parametrizations.weight.original0.mul_(3)
        torch.testing.assert_close(layer(x), twin(x))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear


def test_converting_does_not_run_a_parametrisation():
    layer = parametrizations.spectral_norm(Linear(64, 64))
    before = copy.deepcopy(layer.state_dict())
    nn.convert(layer, quantize="s8")
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_subclass_keeps_its_methods_and_pickles():
    layer = StartsAtOne(4, 4, bias=False)
    nn.convert(layer)
    layer = pickle.loads(pickle.dumps(layer))
    layer.weight.data.zero_()
    layer.reset_parameters()
    assert type(layer).forward is nn.Linear.forward and isinstance(layer, StartsAtOne)
    assert layer.weight.sum() == 16


def with_attribute(name, value):
    layer = Linear(4, 4)
    setattr(layer, name, value)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(4, 4), "this Doubled has its own forward"),
        (lambda: parametrizations.weight_norm(Doubled(4, 4)), "has its own forward"),
        (lambda: with_attribute("forward", torch.sin), "has its own forward"),
        (lambda: with_attribute("activation", "relu"), "its own attribute 'activation'"),
        (lambda: torch.nn.MultiheadAttention(4, 2).out_proj, "MultiheadAttention"),
        (lambda: torch.nn.LazyLinear(4), "lazy"),
        (lambda: Linear(4, 4, dtype=torch.complex64), "complex64"),
    ],
)
def test_a_layer_that_would_change_its_meaning_is_left_alone(make, reason):
    layer = make()
    before = type(layer)
    report = nn.convert(Sequential(layer), quantize="s8")
    assert type(layer) is before
    assert reason in report.skipped["0"] and reason in str(report)
    assert str(report).endswith("0 converted, 0 quantized, 1 skipped")


def test_exclusion_takes_wildcards():
    model = Sequential(Sequential(Linear(4, 4), Linear(4, 4)), Linear(4, 4))
    assert list(nn.convert(model, exclude="0.*").skipped) == ["0.0", "0.1"]
    assert [type(layer) for layer in (*model[0], model[1])] == [Linear, Linear, nn.Linear]


@pytest.mark.parametrize(
    ("exclude", "skipped"),
    [("mlp", ["mlp.up", "mlp.down"]), ("up", ["mlp.up"]), ("down", ["down"]), ("*down", ["mlp.down", "down"])],
)
def test_exclusion_takes_a_leaf_or_a_parent(exclude, skipped):
    mlp = torch.nn.ModuleDict({"up": Linear(4, 4), "down": Linear(4, 4)})
    assert list(nn.convert(torch.nn.ModuleDict({"mlp": mlp, "down": Linear(4, 4)}), exclude=exclude).skipped) == skipped


class Spelled(Linear):
    def forward(self, hidden):
        return self.bias + hidden.matmul(self.weight.t())


class Switched(Linear):
    def forward(self, x):
        return x @ self.weight.T if self.training else x


class Unbiased(Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight)


def test_a_subclass_is_converted_if_its_forward_is_a_linear_layers(device):
    model = Sequential(Spelled(16, 16), Switched(16, 16), Unbiased(16, 16), Unbiased(16, 16, bias=False)).to(device)
    x = torch.randn(4, 16, device=device)
    expected = model[0](x), model(x)
    assert list(nn.convert(model).converted) == ["0", "3"]
    torch.testing.assert_close((model[0](hidden=x), model(x)), expected)


def test_a_patch_of_torchs_own_layer_is_kept(monkeypatch):
    monkeypatch.setattr(Linear, "forward", lambda self, input: input @ self.weight.round().T)
    assert "its own forward" in nn.convert(Linear(4, 4)).skipped[""]


def test_every_other_weight_matrix_is_listed_with_its_reason():
    parts = [
        torch.nn.Embedding(4, 4),
        torch.nn.Conv1d(4, 4, 1),
        torch.nn.MultiheadAttention(4, 2),
        torch.nn.LayerNorm(4),
    ]
    assert nn.convert(Sequential(*parts)).left == {
        "0.weight": "it is looked up, not multiplied",
        "1.weight": "it is a convolution's",
        "2.in_proj_weight": "MultiheadAttention uses it without a linear layer",
    }


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exclude": ["head"]}, InvalidProblemError, "'head'"),
        ({"quantize": "s3"}, NotSupportedError, "'s3'"),
        ({"precision": "high"}, InvalidProblemError, "'high'"),
        ({"group_size": 32}, InvalidProblemError, "needs quantize"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    layer = Linear(4, 4)
    with pytest.raises(error, match=message):
        nn.convert(layer, **options)
    assert type(layer) is Linear


def test_layers_that_cannot_be_quantised_are_converted_and_say_why():
    model = Sequential(*(Linear(k, 4) for k in (32, 32, 32, 40, 32, 32)), nn.GatedMLP(32, 32))
    model[2].weight = model[1].weight
    model[4].weight.data[0, 0] = torch.nan
    prune.identity(model[5], "weight")
    report = nn.convert(model, quantize="s4", group_size=32)
    assert report.quantized == dict.fromkeys(["0", "6.gate_up", "6.down"], "s4 in groups of 32")
    for note, word in zip(report.converted.values(), ["tied", "tied", "40 columns", "NaN", "param"], strict=True):
        assert word in note
    assert model[1].weight is model[2].weight
    assert (model[6].gate_up.activation, model[6].gate_up.gated) == ("silu", True)


def test_a_quantised_model_keeps_its_hooks_and_loads_into_an_empty_one(device):
    model = Sequential(Linear(256, 32, device=device, dtype=torch.bfloat16), torch.nn.ReLU())
    empty = copy.deepcopy(model).to("meta")
    model[0].register_forward_hook(lambda layer, arguments, result: -result)
    for each in (model, empty):
        nn.convert(each, quantize="s4")
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    x = torch.randn(16, 256, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(model[0](x), -empty[0](x)) and model[0](x).any()


def test_a_converted_model_can_be_traced_symbolically():
    model, x = Sequential(Linear(8, 4), torch.nn.ReLU()), torch.randn(2, 8)
    nn.convert(model)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
