import runpy
import sys
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
ROOT = Path(__file__).resolve().parents[2]


def test_the_example_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), num_labels=16, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["distilbert.py", "good", "bad bad", "--model", str(tmp_path), "--quantize", "s8"])
    assert runpy.run_path(ROOT / "examples" / "distilbert.py")["main"]() == 0
    assert "s8 weights: 0 converted, 8 quantized, 0 skipped" in capsys.readouterr().out
