"""A quantised model loses nothing in silence: not in a file, not to a write, and not its adapters."""

import copy
import io

import pytest
import torch

from baracuda_triton import NotSupportedError, nn

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


@pytest.fixture
def model(device):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).to(device).eval()


@pytest.fixture
def tokens(device):
    return torch.randint(32, (2, 8), device=device)


def dequantized(quantized, stock):
    """The stock model with the weights that the quantised one stands for."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, nn.QuantizedLinear):
            stock.get_submodule(name).weight.data = layer.weight.clone()
    return stock


WAYS = {
    "s8": lambda model: nn.convert(model, quantize="s8"),
    "fp8": lambda model: nn.convert(model, quantize="fp8", exclude="lm_head"),
    "s4": lambda model: nn.convert(model, quantize="s4", group_size=32),
    "s4 by rows": lambda model: nn.convert(model, quantize="s4", group_size=0),
    "parts, in two formats": lambda model: [
        nn.convert(model.model.layers[0].mlp, quantize="s4", group_size=32),
        nn.convert(model.model.layers[0].self_attn, quantize="s8"),
    ],
    "by hand": lambda model: setattr(model, "lm_head", nn.QuantizedLinear.from_linear(model.lm_head)),
}


@pytest.mark.parametrize("way", WAYS)
def test_stock_transformers_opens_what_save_pretrained_wrote(way, model, tokens, device, tmp_path):
    pytest.importorskip("compressed_tensors")
    stock = copy.deepcopy(model)
    WAYS[way](model)
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    headless = transformers.AutoModel.from_pretrained(tmp_path).to(device)
    with torch.no_grad():
        torch.testing.assert_close(loaded(tokens).logits, dequantized(model, stock)(tokens).logits)
        torch.testing.assert_close(headless(tokens)[0], stock.model(tokens)[0])
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, rtol=0.05, atol=0.1)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("way", WAYS)
def test_the_file_loads_into_a_model_that_was_converted_alike(way, model, tmp_path):
    from safetensors.torch import load_file

    empty = transformers.LlamaForCausalLM(model.config)
    for each in (model, empty):
        WAYS[way](each)
    model.save_pretrained(tmp_path)
    empty.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(empty.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


def test_a_format_that_the_file_cannot_hold_is_refused_before_anything_is_written(model, tmp_path):
    nn.convert(model, quantize="e5m2")
    with pytest.raises(NotSupportedError, match=r"q_proj.*e5m2"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


class OwnLayers(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.QuantizedLinear(32, 32)
        self.post_init()


def test_a_class_that_builds_quantised_layers_keeps_their_keys(tmp_path):
    own = OwnLayers(transformers.BertConfig())
    own.layer = nn.QuantizedLinear.from_linear(torch.nn.Linear(32, 32))
    own.save_pretrained(tmp_path)
    torch.testing.assert_close(OwnLayers.from_pretrained(tmp_path).state_dict(), own.state_dict(), rtol=0, atol=0)


WRITES = [
    "layer.weight.mul_(2)",
    "layer.weight += 1",
    "layer.weight.data += 1",
    "layer.weight.data = torch.ones(16, 32)",
    "layer.weight = torch.nn.Parameter(torch.ones(16, 32))",
    "layer.weight[0, :2] = 0",
    "layer.weight.detach().T.unbind()[1].zero_()",
    "layer.weight.to(torch.float32).reshape(-1).copy_(torch.ones(512))",
    "torch.nn.init.normal_(layer.weight)",
    "torch.add(torch.ones(16, 32), 1, out=layer.weight)",
    "torch._foreach_add_([layer.weight], 1)",
    "layer.weight.numpy()[0] = 0",
    "layer.load_state_dict({'weight': torch.ones(16, 32)}, strict=False)",
]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_raises(write, inference):
    layer = nn.QuantizedLinear.from_linear(torch.nn.Linear(32, 16))
    before = layer.weight.clone()
    with torch.inference_mode(inference), pytest.raises(Exception, match=r"before quantising|read-only|then quantise"):
        exec(write)
    assert torch.equal(layer.weight, before)


def test_the_weight_reads_as_a_tensor_and_its_type_costs_nothing(monkeypatch):
    layer = nn.QuantizedLinear.from_linear(torch.nn.Linear(32, 16), "s4", group_size=32)
    expected, x, file = layer.quantized_weight.dequantize(), torch.randn(4, 32, requires_grad=True), io.BytesIO()
    torch.save(layer.weight, file)
    for copied in (layer.weight.clone(), copy.deepcopy(layer.weight), torch.load(io.BytesIO(file.getvalue()))):
        assert torch.equal(copied.neg_(), -expected)
    assert layer.weight[1].tolist() == expected[1].tolist() and "tensor" in repr(layer.weight)
    torch.testing.assert_close(torch.autograd.grad((x @ layer.weight.T).sum(), x)[0][0], expected.sum(0))
    compiled = torch.compile(lambda x: x.to(layer.weight.dtype) @ layer.weight.T, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), x @ expected.T)
    monkeypatch.setattr(nn.QuantizedWeight, "dequantize", lambda *_: pytest.fail("it was dequantised"))
    assert (layer.weight.dtype, layer.weight.shape, layer.weight.device.type) == (torch.float32, (16, 32), "cpu")


@pytest.mark.parametrize("part", ["", "base_model.model.model.layers"])
def test_adapters_stay_trainable_and_merging_them_raises(part, model, tokens):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["up_proj"], modules_to_save=["o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    report = nn.convert(adapted.get_submodule(part), quantize="s8")
    assert list(report.converted.values()) == ["not quantised: peft trains it"] * 3
    assert any(name.endswith("up_proj.base_layer") for name in report.quantized)
    before = adapted(tokens).logits
    assert all(grad.any() for grad in torch.autograd.grad(before.square().sum(), trained))
    with pytest.raises(NotSupportedError, match="merge adapters"):
        adapted.merge_adapter()
    assert torch.equal(adapted(tokens).logits, before)
