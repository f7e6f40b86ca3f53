import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

from baracuda_triton import nn

transformers = pytest.importorskip("transformers")
ROOT = Path(__file__).resolve().parents[2]


def test_a_tiny_llama_keeps_its_loss_gradients_and_tied_head(device):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    theirs = transformers.LlamaForCausalLM(config).to(device)
    ours = copy.deepcopy(theirs)
    report = nn.convert(ours)
    assert len(report.converted) == 8 and not report.skipped
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    tokens = torch.randint(32, (2, 8), device=device)
    losses = [model(tokens, labels=tokens).loss for model in (ours, theirs)]
    torch.testing.assert_close(*losses)
    gradients = [
        torch.autograd.grad(loss, [*model.parameters()]) for loss, model in zip(losses, (ours, theirs), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_the_example_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), num_labels=16, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["distilbert.py", "good", "bad bad", "--model", str(tmp_path), "--quantize", "s8"])
    assert runpy.run_path(ROOT / "examples" / "distilbert.py")["main"]() == 0
    assert "s8 weights: 0 converted, 8 quantized, 0 skipped" in capsys.readouterr().out
