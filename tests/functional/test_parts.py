"""Products whose B is several matrices, and the autograd nodes that span layers."""

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.functional.activations import activate
from baracuda_triton.planner import forced, plan_for
from baracuda_triton.planner.warming import kernels_of
from baracuda_triton.reference import assert_within_bound
from baracuda_triton.tuning.shape_lists import read_shapes
from tests.support.cases import Family
from tests.support.paths import config_for

K = 80
BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:CPU tensors run")


def layers(device, widths, k=K, dtype=BF16, requires_grad=False):
    torch.manual_seed(0)
    weights = tuple((torch.randn(n, k) / k**0.5).to(device, dtype).requires_grad_(requires_grad) for n in widths)
    return weights, tuple(torch.randn(n).to(device, dtype).requires_grad_(requires_grad) for n in widths)


def launches(call, path=None):
    """Its result and its problems, on a path."""
    config = path and config_for(path, Family("bf16"))
    with forced(lambda problem, preference: config), bt.record_shapes() as problems:
        return call(), problems


SIBLING_PATHS = ["pointer", "swap_split", "gemv_row", "multistage", "tma_narrowed", "tma_swap", "tma_split"]
SIBLING_PATHS += ["tma_multicast", "tma_cluster_sum_swap", "tma_pingpong"]


@pytest.mark.parametrize("path", [None, *SIBLING_PATHS])
def test_products_of_one_input_are_one_launch(device, path):
    weights, biases = layers(device, (192, 64, 128), k=400)
    x = torch.randn(1 if path == "gemv_row" else 2, 1 if path == "gemv_row" else 35, 400).to(device, BF16)
    results, [problem] = launches(lambda: bt.linear(x, weights, biases), path)
    assert problem.parts == (3, 1, 2)
    for result, weight, bias in zip(results, weights, biases, strict=True):
        assert result.is_contiguous()
        assert_within_bound(result, x, weight.T, bias=bias)


@pytest.mark.parametrize("path", [None, "pointer", "swap", "multistage", "tma_2", "tma_pingpong", "tma_cluster_sum"])
@pytest.mark.parametrize("order", ["N x K", "K x N"])
def test_gate_and_up_stay_where_they_are(device, path, order):
    if order == "K x N" and path == "tma_cluster_sum":
        pytest.skip("its tile is narrower than two boxes")
    (up, gate), biases = layers(device, (208, 208))
    pair = (gate.T, up.T) if order == "N x K" else (gate.T.contiguous(), up.T.contiguous())
    x = torch.randn(70, K).to(device, BF16)
    result, [problem] = launches(lambda: bt.gemm(x, pair, bias=biases, gated=True, activation="silu"), path)
    assert problem.parts == (1, 1)
    assert_within_bound(result, x, torch.cat(pair, 1), bias=torch.cat(biases), gated=True, activation="silu")


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ["s8", "s4"])
def test_quantised_parts(device, kind, gated):
    weights, biases = layers(device, (64, 64), k=256)
    quantised = [bt.nn.quantize(w, kind, **({"group_size": 64} if kind == "s4" else {})) for w in weights]
    (codes, scales), x = zip(*quantised, strict=True), torch.randn(5, 256).to(device, BF16)
    result, [problem] = launches(lambda: bt.linear(x, codes, biases, scale_b=scales, gated=gated))
    apart = [bt.linear(x, *part[:2], scale_b=part[2]).float() for part in zip(codes, biases, scales, strict=True)]
    assert problem.parts == (1, 1)
    actual, expected = (result, apart[0] * apart[1]) if gated else (torch.stack(result), torch.stack(apart))
    torch.testing.assert_close(actual.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("with_c", [False, True])
def test_interleaved_gating(device, dtype, with_c):
    [weight], [bias] = layers(device, [96], dtype=dtype)
    x, c = torch.randn(9, K).to(device, dtype), torch.randn(9, 96).to(device, dtype) if with_c else None
    order = [*range(0, 96, 2), *range(1, 96, 2)]
    options = {"activation": "clamped_swiglu", "alpha": 8.0 if with_c else 1.0}
    result, [problem] = launches(lambda: bt.linear(x, weight, bias, c=c, gated="interleaved", **options))
    assert bool(problem.parts) == (dtype is BF16 and not with_c)
    assert_within_bound(
        result, x, weight[order].T, c if c is None else c[:, order], bias=bias[order], gated=True, **options
    )


def test_interleaved_experts(device):
    a, b, bias = (torch.randn(shape).to(device, BF16) for shape in ((20, 32), (2, 32, 48), (2, 48)))
    offs, order = torch.tensor([8, 20], dtype=torch.int32, device=device), [*range(0, 48, 2), *range(1, 48, 2)]
    expected = bt.grouped_gemm(a, b[..., order], offs, bias=bias[:, order], gated=True, activation="silu")
    torch.testing.assert_close(bt.grouped_gemm(a, b, offs, bias=bias, gated="interleaved", activation="silu"), expected)


@pytest.mark.parametrize("widths", [(64, 24), (64, 64, 64, 64), (64,)], ids=str)
def test_parts_that_cannot_share_a_launch_run_one_by_one(device, widths):
    weights, biases = layers(device, widths)
    x = torch.randn(5, K).to(device, BF16)
    for result, weight, bias in zip(bt.linear(x, weights, biases), weights, biases, strict=True):
        assert_within_bound(result, x, weight.T, bias=bias)


@pytest.mark.parametrize(
    ("widths", "options", "words"),
    [
        ((), {}, "at least one"),
        ((64, 64, 64), {"gated": True}, "gate and up"),
        ((64, 128), {"gated": True}, "one shape"),
        ((64, 64), {"bias": torch.ones(128)}, "sequence of as many"),
        ((64, 64), {"gated": True, "bias": (torch.ones(64), None)}, "both have"),
        ((64, 64), {"c": torch.ones(64)}, "c and out must be None"),
        ((64, 64), {"gated": "interleaved"}, "with one matrix"),
    ],
)
def test_refusals(widths, options, words):
    with pytest.raises(bt.InvalidProblemError, match=words):
        bt.linear(torch.ones(2, K, dtype=BF16), layers("cpu", widths)[0], **options)


def gradients(y, leaves):
    for leaf in leaves:
        leaf.grad = None
    sum((each.float() * torch.arange(each.shape[-1], device=each.device).cos()).sum() for each in y).backward()
    return [leaf.grad if leaf.grad is None else leaf.grad.float() for leaf in leaves]


def assert_near(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert x is y is None or (x - y).norm() <= 0.02 * y.norm()


def stock(x, weight, bias):
    return torch.nn.functional.linear(x.float(), weight.float(), bias.float())


@pytest.mark.parametrize("used", [(0, 1, 2), (1,)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_of_siblings(device, used, autocast):
    dtype = torch.float32 if autocast else BF16
    weights, biases = layers(device, (128, 64, 64), dtype=dtype, requires_grad=True)
    x = torch.randn(2, 9, K).to(device, dtype).requires_grad_()
    with torch.autocast(device.type, BF16, enabled=autocast):
        ours = bt.linear(x * 1, weights, biases)
    assert len({y.grad_fn for y in ours}) == 1
    theirs, leaves = [stock(x, *part) for part in zip(weights, biases, strict=True)], [x, *weights, *biases]
    assert_near(*(gradients([results[index] for index in used], leaves) for results in (ours, theirs)))


@pytest.mark.parametrize("activation", ["gelu", "silu", "quick_gelu", "relu2"])
@pytest.mark.parametrize("gating", ["none", "halves", "apart"])
def test_the_next_layer_applies_the_derivative(device, activation, gating):
    weights, biases = layers(
        device, (64, 64) if gating == "apart" else [64 * (1 + (gating == "halves"))], requires_grad=True
    )
    [down], [last] = layers(device, [48], k=64, requires_grad=True)
    x = torch.randn(2, 9, K).to(device, BF16).requires_grad_()
    first = (weights, biases) if gating == "apart" else (weights[0], biases[0])
    y = bt.linear(bt.linear(x, *first, activation=activation, gated=gating != "none"), down, last)
    leaves = [x, *weights, *biases, down, last]
    actual, problems = launches(lambda: gradients([y], leaves))
    assert [p.derivative for p in problems if p.derivative] == ["plain" if gating == "none" else "gated"]
    assert sum(p.row_sums is not None for p in problems) == 2
    hidden = activate(stock(x, torch.cat(weights), torch.cat(biases)), activation, gating != "none")
    assert_near(actual, gradients([stock(hidden, down, last)], leaves))


@pytest.mark.parametrize("watcher", ["early hook", "late hook", "retained", "asked for", "second reader"])
def test_whatever_watches_the_hidden_values_gets_their_gradient(device, watcher):
    def run(linear):
        (up, down), biases = layers(device, (32, 32), k=32, dtype=torch.float32, requires_grad=True)
        hidden, seen = linear(torch.ones(3, 32, device=device), up, biases[0], "gelu"), []
        if watcher == "early hook":
            hidden.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        loss = linear(hidden, down, biases[1], None).square().sum() + (
            hidden.sum() if watcher == "second reader" else 0
        )
        if watcher == "late hook":
            hidden.register_hook(lambda grad: seen.append(grad) or 2 * grad)
        if watcher == "asked for":
            return torch.autograd.grad(loss, [hidden, up])
        if watcher == "retained":
            hidden.retain_grad()
            loss.backward()
            return hidden.grad, up.grad
        del hidden
        loss.backward()
        return *seen, up.grad

    ours = run(lambda *inputs: bt.linear(*inputs[:3], activation=inputs[3]))
    torch.testing.assert_close(ours, run(lambda *x: activate(stock(*x[:3]), x[3], False)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["silu", "relu", "sigmoid", None])
def test_an_mlp_is_one_node_with_gradients_of_any_order(device, activation):
    mlp = bt.nn.GatedMLP(3, 2, bias=True, device=device, dtype=torch.float64, activation=activation)
    x = torch.randn(2, 3, device=device, dtype=torch.float64, requires_grad=True)
    y = mlp(x)
    assert {type(node).__name__ for node, _ in y.grad_fn.next_functions if node} == {"AccumulateGrad"}
    inputs = (x, *mlp.parameters())
    assert torch.autograd.gradcheck(lambda x, *_: mlp(x), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: mlp(x), inputs, fast_mode=True)


def test_siblings_of_a_plain_input_each_have_a_backward_pass(device):
    weights, _ = layers(device, (64, 64), requires_grad=True)
    x = torch.ones(2, K, device=device, dtype=BF16)
    results, [problem] = launches(lambda: bt.linear(x, weights))
    for result, weight in zip(results, weights, strict=True):
        result.sum().backward()
        assert problem.parts and (weight.grad == 2).all()


def test_the_hooks_of_an_unused_sibling_do_not_run(device):
    (weights, _), seen = layers(device, (64, 64), requires_grad=True), []
    for weight in weights:
        weight.register_hook(seen.append)
    bt.linear(torch.ones(2, K, device=device, dtype=BF16, requires_grad=True) * 1, weights)[0].sum().backward()
    assert [(grad == 2).all() for grad in seen] == [True]


def test_a_frozen_mlp_does_not_hold_its_input(device):
    mlp, x = bt.nn.GatedMLP(16, 16, device=device).requires_grad_(False), torch.randn(2, 16, device=device)
    [expected] = torch.autograd.grad((x.requires_grad_() + mlp(x)).sum(), x)
    h = x * 1
    h += mlp(h)
    torch.testing.assert_close(torch.autograd.grad(h.sum(), x)[0], expected)


def test_a_preactivation_that_the_next_layer_holds_is_not_overwritten(device):
    (up, down), _ = layers(device, (K, K), dtype=torch.float32, requires_grad=True)
    hidden = bt.linear(torch.ones(2, K, device=device), up, activation="gelu")
    y = bt.linear(hidden, down)
    hidden.sum().backward()
    y.sum().backward(inputs=[down])
    torch.testing.assert_close(down.grad, hidden.sum(0).expand(K, K))


def test_a_layer_with_no_inputs_has_its_biass_gradient(device):
    weight, bias = (torch.ones(shape, device=device, requires_grad=True) for shape in ((8, 0), 8))
    bt.linear(torch.ones(3, 0, device=device), weight, bias).sum().backward()
    assert (bias.grad == 3).all()


@pytest.mark.parametrize("activation", [kind.value for kind in bt.ActivationKind])
@pytest.mark.parametrize("listed", [False, True])
def test_every_activations_gradient(device, activation, listed):
    a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 16), (16, 8)))
    options = {"activation": activation, "gated": activation == "clamped_swiglu"}
    ours = bt.grouped_gemm([a], [b], **options)[0] if listed else bt.gemm(a, b, **options)
    expected = gradients([activate(a @ b, activation, options["gated"])], [a, b])
    torch.testing.assert_close(gradients([ours], [a, b]), expected, rtol=1e-4, atol=1e-4)


def test_a_shape_list_names_the_kernels_of_joined_products(mock_gpu, tmp_path):
    def step():
        weights, biases = layers("cpu", (128, 64, 64), k=128, requires_grad=True)
        x = torch.empty(48, 128, dtype=BF16, requires_grad=True)
        hidden = bt.linear(x, weights[1:], biases[1:], gated=True, activation="silu")
        results = [*bt.linear(x, weights, biases), bt.linear(hidden, weights[0][:, :64].contiguous())]
        torch.autograd.backward(results, [torch.empty_like(y) for y in results])

    with bt.record_shapes(tmp_path / "shapes.csv") as problems:
        step()
    for problem in (x for x in problems if x.parts or x.derivative or (x.row_sums and x.a.col_stride == x.m)):
        assert (shape := bt.Shape.of(problem)) in read_shapes(tmp_path / "shapes.csv")
        assert kernels_of([plan_for(shape.problem(mock_gpu.card))]) == kernels_of([plan_for(problem)])
    assert {len(x.parts) for x in problems} == {0, 2, 3}
