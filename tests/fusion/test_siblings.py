"""Layers that take one input run as one launch, unless something between their calls could change it."""

import pytest
import torch

import baracuda_triton as bt

from .support import converted_twin, model_of, without_codegen

WIDTH = 64
# Each body, and how many products share a launch.
BODIES = {
    "q = self.a(x).view(r.shape); k = self.b(x).mT; return q, k": 2,
    "q, k = self.a(x) * 2, self.b(x); n = x.shape[0]; v = self.stack[0](x).reshape(n, -1); return q, k, v": 3,
    "q = self.a(x); q = q.cos(); x = self.b(x); v = self.stack[0](x); return q, v": 2,
    "q = self.a(x); k = self.b(r); return q, k": 0,
    "q = self.a(x); k = self.c(x); return q, k": 0,  # only one has a bias
    "q = self.a(x); x = x + 1; k = self.b(x); return q, k": 0,
    "alias = x; q = self.a(x); t = F.relu(alias, inplace=True); k = self.b(x); return q, k, t": 0,
    "q = self.a(x); x[0] = 1; k = self.b(x); return q, k": 0,
    "q = self.a(x); k = self.b(x) if not self.flag else q; return q, k": 0,
}


def wide_model(body, folder, device):
    model = model_of(body, folder)
    model.a, model.b, model.c, model.stack[0] = (torch.nn.Linear(WIDTH, WIDTH, bias) for bias in (1, 1, 0, 1))
    return model.to(device, torch.bfloat16)


@torch.no_grad()
def joined(ours, stock, device):
    x, r = (torch.randn(2, 3, WIDTH).to(device, torch.bfloat16) for _ in range(2))
    with bt.record_shapes() as problems:
        actual = ours(x.clone(), r)
    torch.testing.assert_close(actual, stock(x.clone(), r), rtol=0.02, atol=0.02)
    return max(len(problem.parts) for problem in problems)


@pytest.mark.parametrize("body", BODIES)
def test_both_routes(body, tmp_path, device):
    stock = wide_model(body, tmp_path, device)
    assert joined(converted_twin(stock)[0], stock, device) == BODIES[body]
    torch.compiler.reset()
    assert joined(torch.compile(stock, backend=without_codegen(bt.FusionReport())), stock, device) == BODIES[body]


def test_a_hook_on_one_still_changes_its_result(tmp_path, device):
    stock = wide_model(next(iter(BODIES)), tmp_path, device)
    ours = converted_twin(stock)[0]
    for model in (ours, stock):
        model.b.register_forward_hook(lambda layer, inputs, result: result + 1)
    assert joined(ours, stock, device) == 0


def test_a_method_between_them_might_change_a_weight(tmp_path, device):
    stock = wide_model("q = self.a(x); t = self.note(q); k = self.b(x); return t, k", tmp_path, device)
    assert joined(converted_twin(stock)[0], stock, device) == 0


def test_complex_layers_stay_torchs(tmp_path):
    stock = wide_model(next(iter(BODIES)), tmp_path, "cpu")
    x = torch.randn(2, WIDTH, dtype=torch.complex64)
    with pytest.warns(UserWarning, match="Complex modules"):
        torch.testing.assert_close(*(model.to(x.dtype)(x, x) for model in (converted_twin(stock)[0], stock)))
