"""The whole backend, with Inductor's code generation and caches."""

import copy
import importlib.metadata

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn import functional

import baracuda_triton as bt

from .support import assert_same, epilogues, inputs_on, model_of, without_codegen

MLP = "gate, up = self.wide(x).chunk(2, -1); return r + self.c(tanh_gelu(self.a(F.silu(gate) * up)))"


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    counters.clear()


def layer(x, weight):
    return functional.gelu(x @ weight)


def test_training_at_changing_shapes(tmp_path, device):
    stock = model_of(MLP, tmp_path).to(device)
    ours = torch.compile(stock, backend=bt.backend, fullgraph=True)
    for rows in (3, 5, 7):
        with bt.record_fusions() as report:
            assert_same(ours, stock, *(torch.randn(2, rows, 16, device=device) for _ in range(2)))
        if rows < 7:
            fused = [(x.module, x.fused) for x in report.products[:3]]
            assert fused == [("wide", ("silu", "gating")), ("a", ("gelu_tanh",)), ("c", ("residual",))]
            assert str(report).endswith("9 products are ours, 6 of them fused; 0 left")
            assert {("gelu_tanh's derivative",), ("bias gradient",)} < {x.fused for x in report.products}
    assert not report.products


def test_autocast_writes_f32_gradients_and_leaves_alone_what_is_outside_it(tmp_path, device):
    body = f"h = self.a(x); with torch.autocast({device.type!r}, enabled=False):;     return h, self.b(r)"
    stock, inputs = model_of(body, tmp_path).to(device), inputs_on(device)
    ours = torch.compile(stock, backend=bt.backend)
    with bt.record_fusions() as report, torch.autocast(device.type, torch.bfloat16):
        results, expected = ours(*inputs), stock(*inputs)
    assert results[0].dtype is torch.bfloat16
    torch.testing.assert_close(results[1], expected[1])
    found, wanted = (torch.autograd.grad(y[0].sum() + y[1].sum(), stock.a.weight)[0] for y in (results, expected))
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=1e-6)
    assert not torch.equal(found, found.bfloat16().float())
    assert ("f32 result", "bias gradient") in [x.fused for x in report.products]


def test_caches_serve_the_backend_and_keep_it_apart_from_inductor(device):
    inputs = torch.randn(24, 16, device=device), torch.randn(16, 16, device=device)
    for backend, steps in [(bt.backend, {"gelu"}), ("inductor", set()), (bt.backend, {"gelu"})]:
        torch.compiler.reset()
        counters.clear()
        function = torch.compile(layer, backend=backend)
        assert epilogues(function, *inputs) == steps
        torch.testing.assert_close(function(*inputs), layer(*inputs), rtol=1e-4, atol=1e-5)
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
    torch.compiler.reset()
    with bt.record_fusions() as report:
        torch.compile(layer, backend=bt.backend)(*inputs)
    assert [x.fused for x in report.products] == [("gelu",)]


def test_the_backend_has_a_name_once_installed():
    if not list(importlib.metadata.distributions(name="baracuda-triton")):
        pytest.skip("it runs from a folder")
    assert torch._dynamo.lookup_backend("baracuda") is bt.backend


def test_options_and_a_users_own_pass_reach_inductor(device):
    seen = []

    class Own(CustomGraphPass):
        def __call__(self, graph):
            assert not torch._inductor.config.shape_padding
            seen.extend(node.target for node in graph.nodes)

        def uuid(self):
            return None

    inputs = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device)
    function = torch.compile(layer, backend=bt.backend, options={"post_grad_custom_pre_pass": Own()})
    assert epilogues(function, *inputs) == {"gelu"} and torch.ops.aten.mm.default in seen
    torch.compiler.reset()
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(layer, backend=bt.backend, options={"no_such_option": 1})(*inputs)


def test_reduce_overhead(tmp_path, device):
    stock = model_of(MLP, tmp_path).to(device)
    ours = torch.compile(copy.deepcopy(stock), backend=bt.backend, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # warming up, recording, and replays
            inputs = inputs_on(device)
            torch.testing.assert_close(ours(*inputs), stock(*inputs), rtol=1e-4, atol=1e-5)
    assert not counters["inductor"]["cudagraph_skips"] or device.type == "cpu"


PRODUCTS = {
    "addmm": lambda a, b, c: torch.addmm(c[0], a[0], b[0], beta=0.5, alpha=2).relu(),
    "a scaled bias": lambda a, b, c: torch.addmm(c[0, 0], a[0], b[0], beta=2) + c[1],
    "a column": lambda a, b, c: torch.addmm(c[0, :, :1], a[0], b[0]) + c[1, 0],
    "an unread c": lambda a, b, c: torch.addmm(c[0].detach() * torch.nan, a[0], b[0], beta=0),
    "unread operands": lambda a, b, c: torch.addmm(c[0], a[0].detach() * torch.inf, b[0].detach(), alpha=0),
    "one value": lambda a, b, c: torch.baddbmm(c[:1, :1, :1], a[:1, :1], b[:1, :, :1]).view(()).relu()[None].cumsum(0),
    "baddbmm": lambda a, b, c: functional.gelu(torch.baddbmm(c, a, b, alpha=0.25)),
    "einsum": lambda a, b, c: torch.einsum("bik,bkj->bji", a, b) + c.mT,
    "a vector along the rows": lambda a, b, c: (a[0] @ b[0]).view(32, 16) + c[0, 0, :16],
    "a scaled sum": lambda a, b, c: torch.add(c, a @ b, alpha=2),
    "twice itself": lambda a, b, c: (h := a @ b) + h,
    "an outer sum": lambda a, b, c: (h := a[0, :1] @ b[0]).view(-1, 1) * h.sigmoid(),
    "a rounding": lambda a, b, c: (a @ b).half().float().relu(),
    "rows that depend on data": lambda a, b, c: (a[0][c[0, :, 0] > 0] @ b[0]).relu().sum(0),
    "our own": lambda a, b, c: functional.silu(bt.linear(a, b[0].T) + c),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_forms_of_products(name, dynamic, device):
    model, report = torch.nn.Module(), bt.FusionReport()
    model.forward = PRODUCTS[name]
    inputs = [torch.randn(2, *shape, device=device) for shape in ((16, 24), (24, 32), (16, 32))]
    ours = torch.compile(model, backend=without_codegen(report), dynamic=dynamic, fullgraph=True)
    assert_same(ours, model, *inputs, **{"rtol": 2e-3, "atol": 2e-2} if name == "a rounding" else {})
    assert report.products and not (name == "a rounding" and report.products[0].fused)


def test_what_is_left_says_why():
    report, x = bt.FusionReport(), torch.arange(64).view(8, 8)
    assert torch.equal(torch.compile(lambda x: x @ x, backend=without_codegen(report))(x), x @ x)
    assert "it multiplies torch.int64" in str(report) and str(report).endswith("1 left")
