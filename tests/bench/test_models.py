import dataclasses

import pytest
import torch

from bench.cases import Settings
from bench.report import summary
from bench.suites import models

pytest.importorskip("transformers")
pytest.importorskip("peft")
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
OWN = {
    "llama": {"num_key_value_heads": 1},
    "phi3": {"pad_token_id": 0},
    "opt": {"ffn_dim": 32},
    "modernbert": {"pad_token_id": 0},
    "vit": {"image_size": 8, "patch_size": 4},
}
CASES = {(x.label.family, x.label.name): x for x in models.cases()}


def shrunk(case):
    work = case.work.with_settings(**TINY, **OWN.get(case.work.model_type, {}))
    return dataclasses.replace(case, work=dataclasses.replace(work, batch=1, tokens=8))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(models, "_ROUNDS", 1)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda model, **_: None)  # the backend has tests of its own


@pytest.mark.parametrize("name", [name for name in CASES if name[0] != "backend"], ids=str)
def test_each_workload_agrees_with_its_stock_twin_and_is_timed(name, device):
    (row,) = shrunk(CASES[name]).measure(Settings(device.type))
    assert row.speedup == row.peer_us / row.ours_us and name[1] in summary([row])


def test_a_model_that_computes_something_else_is_not_timed(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: x @ weight.T + 1 + x.sum())
    with pytest.raises(AssertionError, match="differ from the stock"):
        shrunk(CASES["convert", "GPT-2 inference"]).measure(Settings("cpu"))
