import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baracuda_triton import nn
from baracuda_triton.errors import InvalidProblemError, NotSupportedError
from baracuda_triton.reference import assert_within_bound

KINDS = ["s8", "fp8", "s4"]


def quantized_layer(kind, device, **options):
    return nn.QuantizedLinear.from_linear(nn.Linear(256, 32, device=device, dtype=torch.bfloat16, **options), kind)


@given(
    form=st.sampled_from([("s8", None, 127), ("s4", 0, 7), ("s4", 32, 7), ("s4", 64, 7), ("s4", None, 7)]),
    exponent=st.integers(-30, 30),
    rows=st.integers(1, 5),
)
def test_integer_codes_are_within_half_a_step_of_their_own_group(form, exponent, rows):
    kind, group_size, largest = form
    weight = torch.randn(rows, 256) * torch.logspace(exponent, exponent + 3, 256)
    size = 256 if kind == "s8" or group_size == 0 else group_size or 128
    step = weight.view(rows, -1, size).abs().amax(2, keepdim=True) / largest
    error = nn.quantize(weight, kind, group_size=group_size).dequantize() - weight
    assert (error.view(rows, -1, size).abs() <= step * 0.5001).all()


@pytest.mark.parametrize(("kind", "bits", "largest"), [("fp8", 4, 448), ("e5m2", 3, 57344)])
def test_fp8_codes_fill_their_range_and_keep_their_bits(kind, bits, largest):
    weight = (torch.rand(8, 64) + 0.01) * torch.logspace(-6, 6, 8)[:, None]
    quantized = nn.quantize(weight, kind)
    assert quantized.values.float().amax(1).tolist() == [largest] * 8
    torch.testing.assert_close(quantized.dequantize(), weight, rtol=2.0**-bits, atol=0)


def test_codes_are_symmetric_and_ties_go_to_even():
    values, scale = nn.quantize(torch.tensor([[-127.0, 0.5, 1.5, 126.6]]), "s8")
    assert (values.tolist(), scale.tolist()) == ([[-127, 0, 2, 127]], [1.0])


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_stay_zeros(kind):
    assert not nn.quantize(torch.zeros(2, 128), kind).dequantize().any()


@pytest.mark.parametrize(
    ("weight", "kind", "group_size", "error", "message"),
    [
        (torch.ones(2, 128), "u4", None, NotSupportedError, "'u4'.*s8, s4"),
        (torch.ones(2, 128), "s8", 32, NotSupportedError, "group_size = 32"),
        (torch.ones(2, 128), "s4", 16, NotSupportedError, "32, 64, 128"),
        (torch.ones(2, 100), "s4", 32, InvalidProblemError, "100 columns.*groups of 32"),
        (torch.ones(2, 0), "s8", None, InvalidProblemError, "0 columns"),
        (torch.ones(128), "s8", None, InvalidProblemError, "matrix"),
        (torch.ones(2, 2, dtype=torch.int8), "s8", None, InvalidProblemError, "int8"),
        (torch.tensor([[1, torch.nan]]), "s8", None, InvalidProblemError, "NaN"),
        (torch.tensor([[1, torch.inf]]), "fp8", None, InvalidProblemError, "beyond float32"),
    ],
)
def test_what_cannot_be_quantised_is_named(weight, kind, group_size, error, message):
    with pytest.raises(error, match=message):
        nn.quantize(weight, kind, group_size=group_size)


@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_multiplies_by_its_codes_and_reloads_to_the_same_bits(device, kind):
    layer = quantized_layer(kind, device, activation="relu")
    x = torch.randn(16, 256, device=device, dtype=torch.bfloat16)
    values, scale = layer.quantized_weight
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = nn.QuantizedLinear(256, 32, device=device, dtype=torch.bfloat16, kind=kind, activation="relu")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert set(loaded.state_dict()) == {"codes", "scale", "bias"}
    with torch.no_grad():
        assert_within_bound(layer(x), x, values.mT, scale_b=scale, bias=layer.bias, activation="relu")
        assert torch.equal(loaded(x), layer(x))


@pytest.mark.parametrize("kind", KINDS)
def test_codes_and_scales_survive_a_change_of_type(device, kind):
    layer = quantized_layer(kind, "cpu")
    codes, scale = layer.codes.clone(), layer.scale.clone()
    torch.nn.Sequential(layer).double().to(device, torch.float16)
    assert (layer.codes.dtype, layer.codes.device, layer.scale.device) == (codes.dtype, device, device)
    assert torch.equal(layer.codes.cpu().float(), codes.float())
    torch.testing.assert_close(layer.scale.cpu(), scale, rtol=0, atol=0)
    assert layer.bias.dtype == layer.weight.dtype == torch.float16


def test_codes_of_another_kind_are_refused_and_nothing_is_loaded():
    layer = quantized_layer("s8", "cpu")
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"float8_e4m3fn, but this layer holds s8"):
        layer.load_state_dict(quantized_layer("fp8", "cpu").state_dict())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_float32_inputs_are_rounded_to_bf16_and_autocast_is_followed(device):
    layer = quantized_layer("s8", device).float()
    x = torch.randn(16, 256, device=device)
    arguments = {"a": x.bfloat16(), "b": layer.codes.T, "scale_b": layer.scale, "bias": layer.bias}
    with torch.no_grad():
        assert_within_bound(layer(x), **arguments, out_dtype=torch.float32)
        with torch.autocast(device.type, torch.bfloat16):
            result = layer(x)
        assert_within_bound(result, **arguments, out_dtype=torch.bfloat16)


def test_an_odd_row_of_nibbles_with_one_scale(device):
    layer = nn.QuantizedLinear.from_linear(torch.nn.Linear(33, 16, device=device), "s4", group_size=0)
    x = torch.randn(16, 33, device=device).bfloat16().float()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


def test_every_buffer_follows_the_layers_device():
    layer = nn.QuantizedLinear(32, 8).to("meta", torch.float16)
    assert all(buffer.is_meta for buffer in layer.buffers())
    assert layer.weight.dtype == torch.float16
