"""Every shape, stride, offset and broadcast of `torch.matmul`."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import baracuda_triton as bt

from .support import Random, assert_near, assert_same_gradients, checked_gemm, problems_of, torch_gemm


@st.composite
def views(draw, random, shape, dtype, writable=False):
    """A tensor of this shape: sliced, stepped, permuted and expanded, in a buffer that is otherwise NaN."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2] if writable else [1, 1, 1, 2, 0])) for _ in shape]
    margin = draw(st.integers(0, 1))
    stored = [size * step if step else min(size, 1) for size, step in zip(shape, steps, strict=True)]
    buffer = torch.full([stored[dim] + margin for dim in order], torch.nan, dtype=dtype, device=random.device)
    view = buffer.permute([order.index(dim) for dim in range(len(shape))])
    view = view[tuple(slice(margin, margin + size, step or 1) for size, step in zip(stored, steps, strict=True))]
    return view.copy_(random(*view.shape, dtype=dtype)).expand(shape)


@st.composite
def broadcast_from(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


@st.composite
def operands(draw, random, dtype):
    batch = tuple(draw(st.lists(st.sampled_from([2, 3, 2, 1, 2, 0]), max_size=3)))
    m, n, k = (draw(st.sampled_from([5, 17, 1, 3, 2, 0])) for _ in "mnk")
    a_shape = draw(st.sampled_from([(*draw(broadcast_from(batch)), m, k)] * 4 + [(k,)]))
    b_shape = draw(st.sampled_from([(*draw(broadcast_from(batch)), k, n)] * 4 + [(k,)]))
    shape = (torch.empty(a_shape) @ torch.empty(b_shape)).shape
    shapes = {"a": a_shape, "b": b_shape, "c": draw(broadcast_from(shape)), "bias": draw(broadcast_from(shape))}
    return {name: draw(views(random, shape, dtype)) for name, shape in shapes.items()}, shape


def check_views(data, random, dtype):
    tensors, shape = data.draw(operands(random, dtype))
    result = checked_gemm(**tensors, alpha=0.5, beta=-2.0)
    assert result.shape == shape and result.is_contiguous()
    out = data.draw(views(random, shape, dtype, writable=True))
    assert bt.gemm(**tensors, alpha=0.5, beta=-2.0, out=out) is out
    bt.reference.assert_within_bound(out, **tensors, alpha=0.5, beta=-2.0)
    everything = torch.empty(0, dtype=dtype, device=out.device).set_(out.untyped_storage())
    assert int(everything.isfinite().sum()) == out.numel()


@given(data=st.data())
def test_views_and_broadcasts(device, data):
    check_views(data, Random(device), torch.float16)


@settings(max_examples=100)
@given(data=st.data())
def test_many_more_views_on_the_host(data):
    check_views(data, Random("cpu"), torch.float32)


@settings(max_examples=60)
@given(data=st.data(), activation=st.sampled_from([None, "silu"]))
def test_gradients_of_views_and_broadcasts(data, activation):
    tensors, _ = data.draw(operands(Random("cpu"), torch.float64))
    wanted = data.draw(st.sets(st.sampled_from(sorted(tensors)), min_size=1) | st.just(set(tensors)))
    tensors = {name: x.detach().requires_grad_(name in wanted) for name, x in tensors.items()}
    assert_same_gradients(bt.gemm, torch_gemm, **tensors, activation=activation, alpha=0.5, beta=-2.0)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.linear"])
def test_opinfo_samples(name, device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == name and not op.variant_test_name)
    ours = bt.linear if name.endswith("linear") else bt.gemm
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for sample in samples:
        tensors = [sample.input, *sample.args]
        expected = info(*tensors, **sample.kwargs)
        result = ours(*(tensors[1:] + tensors[:1] if "add" in name else tensors), **sample.kwargs)
        torch.testing.assert_close(result, expected)
        grad = torch.ones_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, tensors, grad) for y in (result, expected)))


def test_batches_that_share_b_become_rows(host):
    (problem,) = problems_of(bt.linear, host(2, 3, 5, 16), host(8, 16), host(8))
    assert (problem.outer, problem.batch, problem.m) == (1, 1, 30)


def test_attention_views_are_read_in_place(random):
    q, k = (random(2, 16, 3, 32).transpose(1, 2) for _ in "qk")
    (problem,) = problems_of(checked_gemm, q, k.mT)
    assert (problem.outer, problem.batch, problem.a.row_stride, problem.b.col_stride) == (2, 3, 96, 96)


def test_more_batch_dimensions_than_a_problem_has(host):
    a, b = host(2, 1, 3, 1, 3, 5), host(1, 2, 1, 4, 5, 3)
    (problem,) = problems_of(checked_gemm, a, b, bias=host(2, 2, 1, 1, 1, 3), scale_a=host.scales(3, 1, 3, 1))
    assert problem.outer * problem.batch == 12


def test_strides_of_single_rows_do_not_make_new_problems(host):
    b = host(16, 8)
    assert len(problems_of(lambda: [bt.gemm(a, b) for a in (host(1, 16), host(4, 64)[:1, :16], host(1, 1, 16))])) == 1


@given(lead=st.sampled_from([(), (3,), (2, 1), (0,)]), weight=st.sampled_from([(6, 5), (5,), (0, 5)]))
@example(lead=(), weight=(5,))
def test_linear_takes_what_torch_takes(lead, weight):
    host = Random("cpu")
    x, w = host(*lead, 5, dtype=torch.float64), host(*weight, dtype=torch.float64)
    bias = host(*weight[:-1], dtype=torch.float64)
    assert_near(bt.linear(x, w, bias), functional.linear(x, w) + bias)


@pytest.mark.parametrize(("matrices", "vectors"), [((), ()), ((3,), (3,)), ((), (2, 3)), ((2, 1), (3,))])
@pytest.mark.parametrize("column_major", [False, True])
def test_gemv(random, matrices, vectors, column_major):
    a = random(*matrices, 64, 48).mT if column_major else random(*matrices, 48, 64)
    x, c = random(*vectors, 64), random(*torch.broadcast_shapes(matrices, vectors), 48)
    result = bt.gemv(a, x, c, alpha=2, beta=-1)
    assert result.shape == c.shape
    bt.reference.assert_within_bound(result[..., None], a, x[..., None], c[..., None], alpha=2, beta=-1)


def test_gemv_epilogue_and_gradients(host):
    def exact(a, x, c, bias, scale_a, scale_b):
        return torch_gemm(x[:, None], (a * scale_a).mT, c[:, None], bias=bias, scale_a=scale_b, **gating)[:, 0]

    gating = {"activation": "silu", "gated": True}
    shapes = {"a": (3, 8, 5), "x": (3, 5), "c": (3, 8), "bias": (8,)}
    tensors = {name: host(*shape, dtype=torch.float64, grad=True) for name, shape in shapes.items()}
    scales = {"scale_a": host.scales(3, 8, 1), "scale_b": host.scales()}
    assert_same_gradients(lambda **given: bt.gemv(**given, **gating), exact, **tensors, **scales)


def test_gemv_out(host):
    a, x = host(4, 4), host(4)
    expected = bt.gemv(a, x)
    assert bt.gemv(a, x, out=x) is x and torch.equal(x, expected)


def test_a_batch_invariant_gemv_keeps_the_matrixs_rows_as_rows(host):
    a, x = host(40, 32), host(32)
    [problem] = problems_of(bt.gemv, a, x, batch_invariant=True)
    assert (problem.m, problem.n) == (40, 1)
    assert torch.equal(bt.gemv(a[7:8], x, batch_invariant=True), bt.gemv(a, x, batch_invariant=True)[7:8])


def test_a_warm_call_tells_packed_operands_with_equal_bytes_apart(host):
    data = host.integers(4, 2, low=0, high=255, dtype=torch.uint8)
    for kind, k in [("s4", 4), ("u4", 4), ("u4", 3), ("bin", 16), ("bin", 9)]:
        a = bt.Packed(data, bt.ElementKind(kind), -1, k)
        assert torch.equal(bt.gemm(a, a.mT), bt.reference.gemm(a, a.mT))
