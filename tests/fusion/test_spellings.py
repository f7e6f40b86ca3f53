"""Both routes find a fusion however it is written, and change the meaning of no program."""

import copy
import os
import random

import pytest
import torch

import baracuda_triton as bt

from .support import assert_same, converted_twin, epilogues, inputs_on, model_of, without_codegen

# Each body, and the steps that `convert` fuses in it.
BODIES = {
    "return self.b(self.act(self.a(x)))": "gelu",
    "h = self.a(x); h = self.drop(h); h = F.relu(h, inplace=True); return self.b(h)": "relu",
    "return self.b(tanh_gelu(self.a(x)))": "gelu_tanh",
    "return self.b(self.partial(self.a(x)))": "gelu_tanh",
    "return self.b(self.anonymous(self.a(x)))": "silu",
    "h = self.a(x); h = h * 0.5 * (1.0 + torch.erf(h / math.sqrt(2.0))); return self.b(h)": "gelu",
    "return self.a(x.flatten(0, 1)).relu().view(x.shape)": "relu",
    "return F.silu(self.b(F.relu(self.a(x))))": "relu silu",
    "gate, up = self.wide(x).chunk(2, dim=-1); return self.b(up * F.silu(gate))": "silu gating",
    "return self.norm(r + self.drop(self.a(x)))": "residual",
    "h = self.c(x); h += r; return h": "residual",
    "return torch.relu(self.a(x) + r)": "residual relu",
    "return x + self.mlp(self.norm(x))": "silu residual",
    "for layer in self.stack:;     x = F.relu(layer(x)); return x": "relu",
    "h = self.a(x); if self.flag:;     h = self.act(h); return h": "gelu",
    "with torch.enable_grad():;     h = self.act(self.a(x)); return h, x": "gelu",
    "h = self.a(self.note(x)); h = h + r; return self.last, h": "residual",
    "if not self.flag:;     x = self.a(self.note(x)); h = self.b(x); return h.relu(), self.last": "relu",
    "x = self.a(x); x = x.relu(); x = self.b(x); x = x.tanh(); x = self.c(x); return x.sigmoid()": "relu tanh sigmoid",
    "h = self.a(x); return self.b(h * torch.sigmoid(1.702 * h))": "quick_gelu",
    "return self.b(torch.square(F.relu(self.a(x))))": "relu2",
    # Nearly, but not.
    "return F.relu6(self.a(x) * 30)": "",
    "return F.leaky_relu(self.a(x), 1e-3)": "",
    "return tanh_gelu(self.a(x), 0.0447)": "",
    "h = self.a(x); return F.relu(h) - F.relu(h - 1000)": "",
    "up, gate = self.wide(x).chunk(2, dim=-1); return up * F.silu(gate)": "",
    "gate, up = self.wide(x).chunk(2, dim=0); return up * F.silu(gate)": "",
    "return self.a(x) + r[:1]": "",
    "return self.a(x) + r.double()": "",
    "return r.transpose(0, 1).contiguous().transpose(0, 1) + self.a(x)": "",
    "with torch.no_grad():;     h = self.a(x) + x.relu_(); return h + self.b(r).sin()": "",
}
# These show in a graph alone, where the gradients are written out and nothing changes in place.
IN_GRAPHS = {
    "h = self.a(x); return h * torch.sigmoid(h.detach())": "silu",
    "h = self.a(self.note(x)); return self.last, r + h": "residual",
    "r += self.a(x); return r": "residual",
    "h = self.a(x); y = F.relu(h); return y, h": "relu",
    "h = self.a(x); get = lambda: h; y = F.relu(h); return y, get()": "relu",
    "h = r; for _ in range(2):;     r = r + h;     h = self.a(x);     x = F.relu(h); return x, r": "relu",
    "for _ in 'ab':;     h = self.a(x);     x = h.relu();     if self.flag: break;     h = r; return x, h": "relu",
}


@pytest.mark.parametrize("body", [*BODIES, *IN_GRAPHS, "h = self.a(x); y = F.relu(h); return y, locals()['h']"])
def test_convert(body, tmp_path, device):
    stock, inputs = model_of(body, tmp_path).to(device), inputs_on(device)
    ours, _ = converted_twin(stock)
    assert_same(ours, stock, *inputs)
    assert epilogues(ours, *inputs) == set(BODIES.get(body, "").split())


def compiled(stock, dynamic=False):
    torch.compiler.reset()
    report = bt.FusionReport()
    return torch.compile(stock, backend=without_codegen(report), fullgraph=True, dynamic=dynamic), report


@pytest.mark.parametrize("body", [*BODIES, *IN_GRAPHS])
def test_backend(body, tmp_path, device):
    stock, inputs = model_of(body, tmp_path).to(device), inputs_on(device)
    ours, report = compiled(stock)
    assert_same(ours, stock, *inputs)
    assert not any(x.left for x in report.products)
    assert epilogues(ours, *inputs) == set((BODIES | IN_GRAPHS)[body].split())


@pytest.mark.parametrize(
    "body",
    [
        "h = self.a(self.note(x)); if self.flag:;     h = h.relu(); return h",
        "r = self.a(r).relu(); return self.stack[self.flag](self.note(x)).relu(), r",
        "if self.flag:;     x = self.a(self.note(x)).relu(); return x, self.last + 0 * r",
    ],
)
def test_an_input_can_change_what_a_guard_reads(body, tmp_path, device):
    stock = model_of(body, tmp_path).to(device)
    ours, report = converted_twin(stock)
    assert report.fused["a"] == "relu"
    for _ in range(3):
        inputs = inputs_on(device)
        torch.testing.assert_close(ours(*inputs), stock(*inputs), rtol=1e-4, atol=1e-5)


def test_f64_keeps_a_formula_whose_constants_are_short(tmp_path, device):
    body = "h = self.a(x); return 0.5 * h * (1 + torch.tanh(0.79788456 * h * (1 + 0.044715 * h * h)))"
    stock, inputs = model_of(body, tmp_path).to(device), inputs_on(device)
    ours, _ = converted_twin(stock)
    assert epilogues(ours, *inputs) == {"gelu_tanh"}
    for model in (ours.double(), compiled(stock.double())[0]):
        assert_same(model, stock, *(x.double() for x in inputs), rtol=1e-12, atol=1e-12)


UNARY = ["self.a({})", "self.b({})", "self.c({})"] * 3 + [
    *("self.act({})", "F.relu({})", "scaled_silu({})", "self.drop({})", "self.norm({})", "self.mlp({})"),
    *("F.relu({} * 1, inplace=True)", "{}.tanh()", "-{}", "{}.mT.contiguous().mT", "{}.clone()", "self.note({})"),
]


def random_body(draw):
    def expression(depth):
        if depth == 0:
            return draw.choice("xrhhg")
        if draw.random() < 0.3:
            return f"({expression(draw.randrange(depth))} {draw.choice('++*')} {expression(depth - 1)})"
        return draw.choice(UNARY).format(expression(depth - 1))

    def statement():
        target, value = draw.choice("xhhg"), expression(draw.choice([0, 1, 1, 1, 2, 3]))
        forms = [f"{target} = {value}"] * 8 + [
            f"h = self.a({value}); {draw.choice(['', 'g = h; '])}h {draw.choice(['+= r', '*= 2', '+= 0'])}",
            f"h, g = self.wide({value}).chunk(2, -1); {target} = self.act(h) * g",
            f"if {draw.choice(['', 'not '])}self.flag:;     {target} = {value}",
            f"for layer in self.stack:;     {target} = {value};     h = layer(h);     g = h.relu()",
        ]
        return draw.choice(forms)

    results = ", ".join([expression(draw.randrange(3)), *draw.sample("xhg", draw.randrange(2))])
    return "; ".join(["h = g = r", *(statement() for _ in range(draw.randrange(2, 6))), f"return {results}"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BARACUDA_TRITON_PROGRAMS", 24))))
def test_random_programs(seed, tmp_path, device):
    body = random_body(random.Random(seed))
    stock, inputs = model_of(body, tmp_path).to(device), inputs_on(device)
    ours, twin = converted_twin(stock)[0], copy.deepcopy(stock)
    assert_same(ours, stock, *inputs)
    if seed % 6 == 0:
        assert_same(compiled(copy.deepcopy(twin), dynamic=seed % 12 == 0)[0], twin, *inputs)
    if seed % 6 == 3:
        assert_same(compiled(ours, dynamic=seed % 12 == 3)[0], stock, *inputs)
    assert_same(ours.train(), stock.train(), *inputs)
