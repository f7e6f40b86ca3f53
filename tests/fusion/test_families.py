"""Tiny random models against their stock twins, by both routes."""

import copy

import pytest
import torch

import baracuda_triton as bt

from .support import converted_twin, epilogues, without_codegen

transformers = pytest.importorskip("transformers")
TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
# Each family's head and settings, and what `convert` fuses in it.
FAMILIES = {
    "bert": ("MaskedLM", TOKENS, "gelu residual"),
    "gpt2": ("CausalLM", TOKENS, "gelu_tanh residual"),
    "llama": ("CausalLM", TOKENS | GROUPED | {"tie_word_embeddings": True}, "silu residual"),
    "gemma2": ("CausalLM", TOKENS | GROUPED, "gelu_tanh"),
    "phi3": ("CausalLM", TOKENS | GROUPED, "silu gating residual"),
    "falcon": ("CausalLM", TOKENS | {"bias": True}, "gelu"),
    "opt": ("CausalLM", TOKENS | {"ffn_dim": 48, "word_embed_proj_dim": 32}, "relu residual"),
    "t5": (
        "Seq2SeqLM",
        TOKENS | {"d_ff": 48, "d_kv": 16, "num_decoder_layers": 1},
        "relu",
    ),
    "vit": ("ImageClassification", {"image_size": 8, "patch_size": 4}, "gelu residual"),
}


SHARED = ("shared input",)
IN_16_BITS = dict.fromkeys(("bert", "opt", "t5", "vit"), SHARED) | dict.fromkeys(
    ("llama", "gemma2"), (*SHARED, "gating")
)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, **{"decoder_input_ids": x} if self.model.config.is_encoder_decoder else {}).logits


def build(family, device, **sizes):
    """The model, with no parameter at zero, and an input."""
    if family == "torch":
        layer = torch.nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", norm_first=True)
        model, x = torch.nn.Sequential(layer, torch.nn.Linear(32, 16), torch.nn.ReLU()), torch.randn(2, 8, 32)
    else:
        head, settings, _ = FAMILIES[family]
        config = transformers.AutoConfig.for_model(family, **SIZES | settings | sizes)
        model = Logits(getattr(transformers, f"AutoModelFor{head}").from_config(config))
        x = torch.randn(2, 3, 8, 8) if family == "vit" else torch.randint(3, 32, (2, 8))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device).eval(), x.to(device)


def assert_same(ours, stock, x):
    def step(model):
        torch.manual_seed(1)
        logits = model(x)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return logits, torch.autograd.grad(logits.sin().mean(), trained, materialize_grads=True)

    torch.testing.assert_close(step(ours), step(stock), rtol=1e-3, atol=1e-5)


def steps_of(family):
    return set(FAMILIES.get(family, ["gelu relu residual"])[-1].split())


@pytest.mark.parametrize("family", [*FAMILIES, "torch"])
def test_convert(family, device):
    stock, x = build(family, device)
    ours, report = converted_twin(stock)
    reported = {step for x in report.fused.values() for step in x.split(", ")}
    assert epilogues(ours, x) == steps_of(family) == reported - set(IN_16_BITS.get(family, ()))
    assert_same(ours, stock, x)
    assert_same(ours.train(), stock.train(), x)
    layers = [ours.get_submodule(name) for name in report.converted | report.skipped]
    listed = {layer.weight for layer in layers} | set(map(ours.get_parameter, report.left))
    assert listed == {parameter for parameter in ours.parameters() if parameter.dim() > 1}
    assert list(ours.state_dict()) == list(stock.state_dict()) and not report.unsearched


@pytest.mark.parametrize("route", ["convert", "backend"])
@pytest.mark.parametrize("mode", ["bf16", "autocast", "inference"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_layers_share_launches_in_16_bits(family, mode, route, device):
    stock, x = build(family, device, hidden_size=128, head_dim=64, intermediate_size=64, num_hidden_layers=1)
    exact, stock = stock, copy.deepcopy(stock).to(torch.float32 if mode == "autocast" else torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(stock), backend=without_codegen(bt.FusionReport()))
    ours = converted_twin(stock)[0] if route == "convert" else compiled

    def step(model):
        with torch.autocast(device.type, torch.bfloat16, mode == "autocast" and model is not exact):
            logits = torch.set_grad_enabled(mode != "inference")(lambda: model(x))().float()
        if mode != "inference":
            logits.sin().mean().backward()
        return [logits, *(parameter.grad.float() for parameter in model.parameters() if parameter.grad is not None)]

    with bt.record_shapes() as problems:
        actual = step(ours)
    assert any(len(problem.parts) == 3 for problem in problems)
    if family == "llama" and (route == "convert" or mode == "inference"):
        assert any(problem.parts and problem.gated for problem in problems)
    if mode != "inference" and (route == "convert" or family == "bert"):
        assert any(problem.derivative for problem in problems)
    assert any(problem.row_sums for problem in problems) == (family == "bert" and mode != "inference")
    for found, theirs, wanted in zip(actual, step(stock), step(exact), strict=True):
        assert (found - wanted).norm() <= 3 * (theirs - wanted).norm() + 0.01 * wanted.norm() + 1e-3


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("family", [*FAMILIES, "torch"])
def test_backend(family, codegen, device):
    stock, x = build(family, device)
    torch.compiler.reset()
    with bt.record_fusions() as report:
        assert_same(torch.compile(stock, backend=bt.backend if codegen else without_codegen(report)), stock, x)
    assert "residual" in {step for product in report.products for step in product.fused}
    assert not any(product.left for product in report.products)


@pytest.mark.parametrize("family", ["bert", "gpt2", "torch"])
def test_a_converted_model_compiles_whole(family, device):
    stock, x = build(family, device)
    torch.compiler.reset()
    report = bt.FusionReport()
    assert_same(torch.compile(converted_twin(stock)[0], backend=without_codegen(report), fullgraph=True), stock, x)
    assert any(product.operator == "gemm" and "gelu" in str(product.fused) for product in report.products)


@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_saving_checkpointing_and_hidden_states(family, device, tmp_path):
    stock, x = build(family, device)
    ours, _ = converted_twin(stock)
    ours.model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert torch.equal(loaded(x).logits, stock(x)) and loaded.config.architectures == [type(stock.model).__name__]
    torch.save(ours, tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt", weights_only=False)(x), ours(x))
    states = [model.model(x, output_hidden_states=True).hidden_states for model in (ours, stock)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    for model in (ours, stock):
        model.train().model.gradient_checkpointing_enable()
    assert_same(ours, stock, x)
    calls = []
    ours.model.transformer.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ours(x).sum().backward()
    assert len(calls) == 2  # it really is computed again


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_lora(family, first, device):
    peft = pytest.importorskip("peft")

    def adapt(wrapper):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        wrapper.model = peft.get_peft_model(wrapper.model, config)

    stock, x = build(family, device)
    ours = copy.deepcopy(stock)
    for step in (adapt, bt.nn.convert) if first else (bt.nn.convert, adapt):
        step(ours)
    adapt(stock)
    assert_same(ours, stock, x)
    ours.model = ours.model.merge_and_unload()
    torch.testing.assert_close(ours(x), stock(x), rtol=1e-3, atol=1e-4)
    assert epilogues(ours, x) == (set() if first else steps_of(family))
