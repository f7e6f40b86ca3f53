import contextlib
import itertools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import baracuda_triton as bt
from baracuda_triton import NotSupportedError
from baracuda_triton.planner import plan_for, recording

from .support import ACTIVATIONS, assert_near, assert_same_gradients, torch_gemm


def leaves(random, dtype, **shapes):
    return {name: random(*shape, dtype=dtype, grad=True) for name, shape in shapes.items()}


def torch_linear(x, weight, **keywords):
    return torch_gemm(x, weight.mT, **keywords)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_layers(random, activation, gated):
    tensors = leaves(random, torch.bfloat16, x=(2, 16, 64), weight=(128, 64), bias=(128,))
    assert_same_gradients(bt.linear, torch_linear, **tensors, activation=activation, gated=gated)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_term_in_float64(host, activation, gated):
    tensors = leaves(host, torch.float64, a=(2, 5, 3), b=(3, 4), c=(5, 4), bias=(4,))
    factors = {"alpha": 0.7, "beta": -1.5, "scale_a": host.scales(2, 5, 1), "scale_b": host.scales(4)}
    assert_same_gradients(bt.gemm, torch_gemm, **tensors, **factors, activation=activation, gated=gated)


def test_an_f32_result_and_bias(host):
    tensors = leaves(host, torch.float16, a=(5, 8), b=(8, 4)) | leaves(host, torch.float32, bias=(4,))
    assert_same_gradients(lambda **given: bt.gemm(**given, out_dtype=torch.float32), torch_gemm, **tensors)


def test_an_unread_c_has_a_zero_gradient(host):
    c = host(4, 4, grad=True)
    bt.gemm(host(4, 4), host(4, 4), c, beta=0).sum().backward()
    assert torch.equal(c.grad, torch.zeros_like(c))


@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("relu", False), ("gelu", False), ("silu", True)])
def test_second_derivatives(host, activation, gated):
    def of_the_gradients(function):
        def penalty(**tensors):
            result = function(**tensors, activation=activation, gated=gated)
            first = torch.autograd.grad(result.square().sum(), list(tensors.values()), create_graph=True)
            return result.sum() + sum(grad.square().sum() for grad in first)

        return penalty

    tensors = leaves(host, torch.float64, a=(2, 3, 5), b=(5, 4), bias=(4,))
    assert_same_gradients(of_the_gradients(bt.gemm), of_the_gradients(torch_gemm), **tensors)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradcheck_with_batched_gradients(host):
    def layer(x, weight, bias):
        return bt.linear(x, weight, bias, activation="gelu", gated=True)

    tensors = leaves(host, torch.float64, x=(2, 1, 3), weight=(4, 3), bias=(4,))
    assert torch.autograd.gradcheck(layer, list(tensors.values()), check_batched_grad=True)


@pytest.mark.parametrize("rows", [None, 1, 2])
def test_the_activations_of_a_weight_only_product(host, rows):
    values = host.integers(6, 64, low=-8, high=7)
    weight = values if rows is None else bt.pack(values, bt.ElementKind.S4, 1)
    scale = host.scales(rows or 1, 6) / 1000
    exact = values * scale.double().mT.repeat_interleave(64 // len(scale), 1)
    assert_same_gradients(
        lambda x, bias: bt.linear(x, weight, bias, scale_b=scale, activation="gelu"),
        lambda x, bias: torch_linear(x, exact, bias=bias, activation="gelu"),
        **leaves(host, torch.float16, x=(3, 64), bias=(6,)),
    )


def test_what_has_no_gradient_raises(host):
    ints, bias = host.integers(4, 4), host(4, dtype=torch.float32, grad=True)
    fp8 = host(4, 4, dtype=torch.float8_e4m3fn, grad=True)
    with pytest.raises(NotSupportedError, match="int8 result"):
        bt.gemm(ints, ints, bias=bias, out_dtype=torch.int8)
    with pytest.raises(NotSupportedError, match="for scale_b"):
        bt.gemm(host(4, 4), host(4, 4), scale_b=bias)
    with pytest.raises(NotSupportedError, match=r"for a \(torch.float8"):
        bt.gemm(fp8, fp8)
    with torch.no_grad():
        assert not bt.gemm(fp8, fp8, scale_b=bias).requires_grad


@pytest.mark.parametrize("frozen", ["", "x", "weight"])
@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("relu", False), ("gelu", False), ("silu", True)])
def test_no_more_is_saved_than_torch_saves(host, activation, gated, frozen):
    def saved_bytes(function):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = function(**tensors, activation=activation, gated=gated)
        assert result.requires_grad
        return sum(storages.values())

    tensors = leaves(host, torch.bfloat16, x=(8, 16), weight=(12, 16), bias=(12,))
    tensors = {name: x.requires_grad_(name != frozen) for name, x in tensors.items()}
    assert saved_bytes(bt.linear) <= saved_bytes(torch_linear)


@pytest.mark.parametrize("gated", [False, True])
def test_the_preactivation_makes_room_for_its_gradient(host, gated):
    result = bt.linear(**leaves(host, torch.bfloat16, x=(8, 16), weight=(12, 16)), activation="gelu", gated=gated)
    preactivation = result.grad_fn.saved_tensors[0]
    same = preactivation.detach().clone().requires_grad_()
    (functional.gelu(same[:, :6]) * same[:, 6:] if gated else functional.gelu(same)).sum().backward()
    result.sum().backward()
    torch.testing.assert_close(preactivation, same.grad)


def test_a_retained_graph_and_checkpoints(host):
    x, weight = leaves(host, torch.float32, x=(8, 16), weight=(12, 16)).values()

    def layer(x):
        return bt.linear(x, weight, activation="silu", gated=True).sum()

    loss = layer(x)
    expected = torch.autograd.grad(loss, [x, weight], retain_graph=True)
    for again in (loss, checkpoint(layer, x, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(again, [x, weight]), expected, rtol=0, atol=0)


def test_gradients_have_the_layout_of_their_operands(host):
    for a, b in [(host(3, 8, 16), host(12, 16).mT), (host(16, 8).mT, host(16, 12))]:
        grads = torch.autograd.grad(bt.gemm(a.requires_grad_(), b.requires_grad_()).sum(), [a, b])
        assert [grad.stride() for grad in grads] == [a.stride(), b.stride()]


def test_a_result_may_be_changed_in_place(host):
    tensors = leaves(host, torch.float64, x=(2, 3, 5), weight=(4, 5))
    for activation in (None, "gelu"):
        ours, exact = (lambda f=f, **given: f(**given).mul_(2) for f in (bt.linear, torch_linear))
        assert_same_gradients(ours, exact, **tensors, activation=activation)


def test_a_gradient_of_zeros_that_has_no_memory(host):
    a = host(4, 4, dtype=torch.float32, grad=True)
    bt.gemm(a, a).sgn().sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a))


def test_autocast(random):
    x, weight, bias = leaves(random, torch.float32, x=(32, 64), weight=(128, 64), bias=(128,)).values()
    with torch.autocast(random.device.type, dtype=torch.bfloat16):
        result, expected = bt.linear(x, weight, bias), functional.linear(x, weight, bias)
    assert torch.equal(result, bt.linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()))
    ours, theirs = (torch.autograd.grad(y, [x, weight, bias], expected.detach()) for y in (result, expected))
    for actual, wanted in zip(ours, theirs, strict=True):
        assert actual.dtype == torch.float32
        assert_near(actual, wanted, torch.bfloat16)


def test_autocast_is_read_at_every_call_and_leaves_other_types_alone(host):
    a = host(4, 4, dtype=torch.float32)
    assert bt.gemm(a, a).dtype == torch.float32
    with torch.autocast("cpu", dtype=torch.float16):
        assert bt.gemm(a, a).dtype == bt.gemm(a, a.char()).dtype == torch.float16
        assert bt.grouped_gemm([a], [a])[0].dtype == torch.float16
        assert bt.gemm(a.double(), a.double()).dtype == torch.float64
        assert bt.gemm(a.char(), a.char()).dtype == torch.int32
        assert bt.gemm(a, a, out=torch.empty(4, 4)).dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "gated"), [("gelu", False), ("silu", True)])
def test_peak_memory_is_at_most_torchs(random, activation, gated):
    def theirs(x, weight, bias):
        y = functional.linear(x, weight, bias)
        gate, up = y.chunk(2, -1)
        return functional.silu(gate) * up if gated else functional.gelu(y)

    def peak(layer):
        for _ in range(2):  # the first pass allocates cuBLAS's own workspace
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            torch.autograd.grad(layer(*tensors), tensors, grad)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    tensors = list(leaves(random, torch.bfloat16, x=(2048, 512), weight=(2048, 512), bias=(2048,)).values())
    grad = random(2048, 1024 if gated else 2048)
    with recording() as problems:
        ours = peak(lambda *given: bt.linear(*given, activation=activation, gated=gated))
    assert ours <= peak(theirs) + max(plan_for(problem).workspace_bytes for problem in problems)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_recompute_by_the_other_route(random, watched):
    def layer(x, weight):
        return bt.linear(x, weight, activation="gelu")

    def mode(stage):
        return FlopCounterMode(display=False) if stage == watched else contextlib.nullcontext()

    inputs = random(16, 16, grad=True), random(16, 16, grad=True)  # square, so that a transposition would pass unseen
    with mode("forward"):
        result = checkpoint(layer, *inputs, use_reentrant=False)
    with mode("backward"):
        actual = torch.autograd.grad(result.sum(), inputs)
    for ours, wanted in zip(actual, torch.autograd.grad(layer(*inputs).sum(), inputs), strict=True):
        assert_near(ours, wanted)


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_a_layers_kept_launches_follow_the_layout_of_each_gradient(host, needs):
    x, weight = host(2, 3, 8, dtype=torch.float64, grad=needs[0]), host(4, 8, dtype=torch.float64, grad=needs[1])
    inputs = [tensor for tensor in (x, weight) if tensor.requires_grad]
    values = host(25, dtype=torch.float64)
    grads = values[:24].view(2, 3, 4), values[1:].view(2, 3, 4), values[:24].view(4, 3, 2).permute(2, 1, 0)
    for grad, alpha in itertools.product(grads, (1.0, -2.0)):
        ours, wanted = bt.linear(x, weight, alpha=alpha), alpha * functional.linear(x, weight)
        torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(wanted, inputs, grad))


def test_lists_without_an_activation_save_only_what_their_gradients_need(host):
    a, b, c = host(3, 8, grad=True), host(8, 4), host(3, 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        [result] = bt.grouped_gemm([a], [b], c=[c])
    assert [x.shape for x in saved] == [b.shape]
    assert_near(torch.autograd.grad(result.sum(), a)[0], b.double().sum(1).expand(3, 8))


@pytest.mark.parametrize("gated", [False, True])
def test_a_retained_graph_gives_the_same_gradients_again(random, gated):
    x, weight = leaves(random, torch.bfloat16, x=(32, 64), weight=(128, 64)).values()
    y = bt.linear(x, weight, activation="gelu", gated=gated)
    first, second = (torch.autograd.grad(y, x, y.detach(), retain_graph=keep)[0] for keep in (True, False))
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_bias_gradient_is_a_product(random, monkeypatch, dtype):
    monkeypatch.setattr("baracuda_triton.functional.gradients._LARGE", 0)
    tensors = leaves(random, torch.bfloat16, x=(2, 16, 64), weight=(128, 64)) | leaves(random, dtype, bias=(128,))
    with recording() as problems:
        assert_same_gradients(bt.linear, torch_linear, **tensors, activation="gelu")
    sums = {(problem.m, problem.n, problem.k, problem.row_sums is not None) for problem in problems}
    assert ((128, 64, 32, True) if dtype is torch.bfloat16 else (1, 128, 32, False)) in sums


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_f32_inputs_get_gradients_that_were_never_rounded(random, dtype):
    leaves = [random(*shape, dtype=torch.float32, grad=True) for shape in ((2, 8, 32), (16, 32), (16,))]
    with torch.autocast(random.device.type, dtype):
        result = bt.linear(*leaves)
    grad = random(2, 8, 16, dtype=dtype)
    rounded = [x.detach().to(dtype).double().requires_grad_() for x in leaves]
    expected = torch.autograd.grad(torch.nn.functional.linear(*rounded), rounded, grad.double())
    found = torch.autograd.grad(result, leaves, grad, create_graph=True)
    torch.testing.assert_close([x.double() for x in found], list(expected), rtol=1e-5, atol=1e-5)
    (second,) = torch.autograd.grad(found[0].sum(), leaves[1])
    torch.testing.assert_close(second, grad.float().sum((0, 1))[:, None].expand(16, 32), rtol=2**-7, atol=2**-7)
