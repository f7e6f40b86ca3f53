"""The registered operators: compilers, modes, transforms and unusual tensors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import baracuda_triton as bt
from baracuda_triton import NotSupportedError
from baracuda_triton.functional.arguments import Options

from .support import checked_gemm


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})

    @property
    def ours(self):
        return [call for call in self.calls if call[0].namespace == "baracuda_triton"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def offsets(x):
    return torch.arange(1, 3, dtype=torch.int32, device=x.device) * (x.shape[0] // 3)


# Each takes x (M, 64), w (128, 64) and v (128,).
CALLS = {
    "linear": lambda x, w, v: bt.linear(x, w, v, activation="gelu"),
    "gated": lambda x, w, v: bt.linear(x[None], w, v, activation="silu", gated=True),
    "addmm": lambda x, w, v: bt.gemm(x, w.mT, v, alpha=2, beta=0.5, activation="relu"),
    "gemv": lambda x, w, v: bt.gemv(w, x, v),
    "grouped": lambda x, w, v: bt.grouped_gemm(x, w.view(2, 64, 64).mT, offsets(x), bias=v.view(2, 64), gated=True),
    "lists": lambda x, w, v: torch.cat(bt.grouped_gemm([x, x], [w[:32].mT, w[32:].mT], bias=[v[:32], v[32:]]), 1),
}


def inputs(random, rows, grad=True):
    return [random(*shape, grad=grad) for shape in ((rows, 64), (128, 64), (128,))]


def with_gradients(function, tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result, tensors, result.detach())


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(host, name):
    with Spy() as spy:
        CALLS[name](*inputs(host, 6))
    ((operator, arguments),) = spy.ours
    as_leaf = lambda x: x.detach().requires_grad_(x.is_floating_point())  # noqa: E731
    torch.library.opcheck(operator, torch.utils._pytree.tree_map_only(torch.Tensor, as_leaf, arguments))


def test_opcheck_of_the_inference_operator_in_training(random):
    with Spy() as spy:
        CALLS["linear"](*inputs(random, 32, grad=False))
    ((operator, (x, weight, *rest)),) = spy.ours
    assert operator is torch.ops.baracuda_triton.gemm.default
    torch.library.opcheck(operator, (x.detach().requires_grad_(), weight.detach().requires_grad_(), *rest))


@pytest.mark.parametrize("name", CALLS)
def test_one_compiled_graph_serves_every_batch(host, name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for rows in (7, 17):
        tensors = inputs(host, rows)
        assert_identical(with_gradients(compiled, tensors), with_gradients(CALLS[name], tensors))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_inductor_equals_eager(random):
    compiled = torch.compile(CALLS["linear"], fullgraph=True)
    for rows in (1, 1, 17, 17):
        tensors = inputs(random, rows, grad=False)
        assert_identical(compiled(*tensors), CALLS["linear"](*tensors))


def test_compiled_packed_weights_out_and_autocast(host):
    def function(x, weight, scale, out):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            hidden = bt.linear(x, weight, scale_b=scale)
        bt.gemm(hidden, hidden.mT, out, scale_a=0.5, out=out)
        return hidden

    weight = bt.pack(host.integers(6, 64, low=-8, high=7), bt.ElementKind.S4, 1)
    arguments, out = (host(4, 64, dtype=torch.float32), weight, host.scales(2, 6)), host(4, 4)
    expected = out.clone()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_identical((compiled(*arguments, out), out), (function(*arguments, expected), expected))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_trains(host, strict, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, w, v):
            return CALLS["linear"](x, w, v) + CALLS["lists"](x, w, v)

    shapes = ({0: torch.export.Dim("rows")}, None, None)
    program = torch.export.export(Layer(), tuple(inputs(host, 5, grad=False)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    tensors = inputs(host, 9)
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    assert_identical(with_gradients(loaded, tensors), with_gradients(Layer(), tensors))


def test_backward_products_are_ours(host):
    with Spy() as spy:
        with_gradients(CALLS["linear"], inputs(host, 4))
    assert len(spy.ours) == 3
    assert not any("mm" in operator.name() for operator, _ in spy.calls if operator.namespace == "aten")


def test_inference_mode(host):
    tensors = inputs(host, 4)
    with torch.inference_mode():
        results = [CALLS[name](*tensors) for name in CALLS]
    assert all(result.is_inference() for result in results)
    assert_identical(results, [CALLS[name](*tensors) for name in CALLS])


@pytest.mark.parametrize("name", CALLS)
def test_fake_and_meta_tensors(host, name):
    tensors = inputs(host, 6)
    expected = CALLS[name](*tensors)
    with FakeTensorMode() as mode:
        fake = CALLS[name](*map(mode.from_tensor, tensors))
    for result in (fake, CALLS[name](*(x.to("meta") for x in tensors))):
        assert (result.shape, result.stride(), result.dtype) == (expected.shape, expected.stride(), expected.dtype)


def test_negative_bit_views(host):
    a, b = host(4, 4), host(4, 4)
    expected = -checked_gemm(a, b)
    assert_identical(bt.gemm(torch._neg_view(a), b), expected)
    assert_identical(bt.grouped_gemm([torch._neg_view(a)], [b]), [expected])
    assert_identical(bt.gemm(a, b, out=torch._neg_view(host(4, 4))).resolve_neg(), -expected)


def test_a_subclass_keeps_its_type(host):
    class Tagged(torch.Tensor):
        pass

    a, b = host(4, 4), host(4, 4)
    result = bt.gemm(a.as_subclass(Tagged), b)
    assert type(result) is Tagged and torch.equal(result, bt.gemm(a, b))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_jit_trace_records_the_product(host):
    traced = torch.jit.trace(CALLS["linear"], inputs(host, 4, grad=False), check_trace=False)
    tensors = inputs(host, 4, grad=False)
    assert_identical(traced(*tensors), CALLS["linear"](*tensors))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(host):
    a, b = host(3, 4, 8, grad=True), host(8, 6)
    assert_identical(*(with_gradients(f, [a]) for f in (torch.vmap(lambda x: bt.gemm(x, b)), lambda x: bt.gemm(x, b))))


def test_the_operator_refuses_the_derivatives_that_only_the_functions_give(host):
    a, b = host(4, 8, dtype=torch.float32), host(8, 6, dtype=torch.float32)

    def product(x):
        return torch.ops.baracuda_triton.gemm(x, b, *[None] * 5, *Options(), 1.0, 1.0)

    with forward_ad.dual_level(), pytest.raises(NotSupportedError, match="forward-mode"):
        product(forward_ad.make_dual(a, a))
    with pytest.raises(NotSupportedError, match=r"torch\.func"):
        torch.func.vjp(product, a)
