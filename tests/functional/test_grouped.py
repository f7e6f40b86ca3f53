"""Mixture-of-experts products."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import baracuda_triton as bt
from baracuda_triton import InvalidProblemError, NotSupportedError
from baracuda_triton.functional import list_launch
from baracuda_triton.planner import recording
from baracuda_triton.problem import Grouping

from .support import (
    ACTIVATIONS,
    Random,
    assert_near,
    assert_same_gradients,
    groups_of,
    problems_of,
    torch_gemm,
    torch_grouped_gemm,
)

FORMS = {"rows": (2, 3), "depth": (2, 2), "columns": (3, 2)}


def factors(random, form, groups, m, n, k, **keywords):
    a_rank, b_rank = FORMS[form]
    return random(*(groups, m, k)[-a_rank:], **keywords), random(*(groups, n, k)[-b_rank:], **keywords).mT


def check_grouped(a, b, offs, **keywords):
    result = bt.grouped_gemm(a, b, offs, **keywords)
    rest = result.clone()
    for where, arguments in groups_of(a, b, offs, **keywords):
        bt.reference.assert_within_bound(result[where], **arguments)
        rest[where] = 0
    assert not rest.any()
    return result


@pytest.mark.parametrize("form", FORMS)
def test_empty_groups_and_a_tail(random, form, poisoned):
    a, b = factors(random, form, 4, 48, 48, 48)
    check_grouped(a, b, random.offsets(0, 5, 5, 37), bias=random(4, 1, 48), activation="gelu")


@pytest.mark.parametrize("form", [*FORMS, "batches"])
def test_shapes_and_values_are_those_of_grouped_mm(host, form):
    a, b = factors(host, form, 2, 16, 16, 16) if form in FORMS else (host(2, 16, 8), host(2, 8, 16))
    offs = host.offsets(8, 16) if form in FORMS else None
    assert_near(bt.grouped_gemm(a, b, offs), functional.grouped_mm(a, b, offs=offs))


@pytest.mark.parametrize("form", FORMS)
def test_gradients(random, form, poisoned):
    a, b = factors(random, form, 3, 48, 48, 48, grad=True)
    terms = {"bias": random(3, 1, 48, grad=True), "activation": "silu", "gated": form == "rows"}
    assert_same_gradients(bt.grouped_gemm, torch_grouped_gemm, a=a, b=b, offs=random.offsets(7, 7, 40), **terms)


@settings(max_examples=40)
@given(data=st.data(), form=st.sampled_from(list(FORMS)), activation=st.sampled_from(list(ACTIVATIONS)))
def test_gradients_of_every_term(data, form, activation):
    host, wide = Random("cpu"), {"dtype": torch.float64, "grad": True}
    ends = sorted(data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=3)))
    count = len(ends)
    a, b = factors(host, form, count, 6, 6, 6, **wide)

    def one_of(*shapes):
        return data.draw(st.sampled_from(shapes))

    terms = {
        "c": host(*one_of((6, 6), (6, 1), (6,)), **wide),
        "bias": host(*one_of((count, 1, 6), (6,), (count, 1, 1)), **wide),
        "scale_a": host.scales(*one_of((count, 6, 1), (6, 1), (count, 1, 1), ())),
        "scale_b": host.scales(*one_of((count, 1, 6), (6,), (count, 1, 1), ())),
        "gated": form != "columns" and one_of(False, True),
    }
    arguments = {"a": a, "b": b, "offs": host.offsets(*ends), "activation": activation, "alpha": 0.5, "beta": 2.0}
    assert_same_gradients(bt.grouped_gemm, torch_grouped_gemm, **arguments, **terms)


def test_rows_past_the_last_offset_have_no_effect(random, poisoned):
    a, b, bias = random(16, 48), random(2, 48, 48).mT, random(2, 48)
    a[8:] = torch.nan
    result = bt.grouped_gemm(a.requires_grad_(), b.requires_grad_(), random.offsets(4, 8), bias=bias.requires_grad_())
    result.backward(a.detach())
    assert not result[8:].any() and not a.grad[8:].any()
    assert all(x.isfinite().all() for x in (result, a.grad, b.grad, bias.grad))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ends", [(30, 10, 40), (-5, 20, 2**31 - 1), (100, 200, 300)])
def test_bad_offsets_stay_inside_the_tensors(random, form, ends):
    def surrounded(x):
        buffer = torch.full((3, *x.shape), torch.nan, dtype=x.dtype, device=x.device)
        return buffer, buffer[1].copy_(x)

    a, b = factors(random, form, 3, 48, 48, 48)
    buffer, out = surrounded(random(*[3] * (form == "depth"), 48, 48))
    bt.grouped_gemm(surrounded(a)[1], surrounded(b.mT)[1].mT, random.offsets(*ends), out=out)
    assert out.isfinite().all() and buffer[::2].isnan().all()


def test_vectors_may_leave_out_their_unit_dimensions(host):
    a, b = factors(host, "rows", 3, 8, 6, 4)
    offs = host.offsets(2, 0, 5, 0, 8, 0)[::2]
    full = {"bias": host(3, 1, 6), "scale_a": host.scales(3, 1, 1), "scale_b": host.scales(3, 1, 6)}
    for terms in (full, {"scale_b": host.scales(3, 1, 1)}):
        short = {name: x.squeeze() for name, x in terms.items()}
        assert torch.equal(bt.grouped_gemm(a, b, offs, **short), check_grouped(a, b, offs, **terms))


def test_no_groups_at_all(host, poisoned):
    for out in (None, host(4, 6)):
        result = bt.grouped_gemm(host(4, 8), host(0, 8, 6), host.offsets(), out=out)
        assert torch.equal(result, torch.zeros(4, 6, dtype=torch.bfloat16))
    assert bt.grouped_gemm([], []) == []


def test_int8_experts(random):
    a, b = random.integers(48, 64), random.integers(2, 32, 64).mT
    scales = {"scale_a": random.scales(48, 1), "scale_b": random.scales(2, 1, 32)}
    check_grouped(a, b, random.offsets(9, 40), **scales, out_dtype=torch.bfloat16)


def test_4_bit_experts(host):
    values, scale = host.integers(2, 64, 6, low=-8, high=7), host.scales(2, 2, 6)
    packed, offs = bt.pack(values, bt.ElementKind.S4, 1), host.offsets(3, 7)
    exact = values * scale.double().repeat_interleave(32, 1)
    ours, theirs = (
        lambda a: bt.grouped_gemm(a, packed, offs, scale_b=scale),
        lambda a: torch_grouped_gemm(a, exact, offs),
    )
    assert_same_gradients(ours, theirs, a=host(8, 64, grad=True))


def check_lists(a, b, **keywords):
    results = bt.grouped_gemm(a, b, **keywords)
    assert len(results) == len(a)
    for index, result in enumerate(results):
        own = {name: x[index] if isinstance(x, list) else x for name, x in keywords.items()}
        bt.reference.assert_within_bound(result, a[index], b[index], **own)


@pytest.mark.parametrize(
    "sizes",
    [
        [(5, 32, 64), (0, 16, 16), (70, 96, 16), (3, 16, 0)],
        [(5, 6, 7), (1, 2, 1), (4, 0, 3), (33, 18, 9)],
        [(9, 8, 16)],
    ],
    ids=["aligned", "odd", "half_aligned"],
)
@pytest.mark.parametrize("gated", [False, True])
def test_lists_take_one_launch(random, sizes, gated, poisoned):
    a, b = [random(m, k) for m, _, k in sizes], [random(k, n) for _, n, k in sizes]
    terms = {"bias": [random(n) for _, n, _ in sizes], "c": [random(m, n) for m, n, _ in sizes]}
    (problem,) = problems_of(check_lists, a, b, **terms, activation="silu", gated=gated)
    assert problem.grouping is Grouping.POINTER_ARRAY


def test_lists_of_mixed_layouts_with_scales(host):
    a, b = [host(4, 8), host(8, 9).mT, host(3, 16)[:, ::2]], [host(6, 8).mT, host(6, 8).mT, host(6).expand(8, 6)]
    check_lists(a, b, scale_a=[host.scales(4, 1), host.scales(), host.scales(3, 1)], scale_b=host.scales(6))
    check_lists(a, b, c=[host(6), host(9, 1), host(6, 3).mT], scale_b=[host.scales() for _ in a], beta=2)
    bias, out = host(3, 6), [host(len(x), 6) for x in a]
    assert all(x is y for x, y in zip(bt.grouped_gemm(a, b, bias=bias, out=out), out, strict=True))
    torch.testing.assert_close(out, bt.grouped_gemm(a, b, bias=list(bias)), rtol=0, atol=0)


@pytest.mark.parametrize(("activation", "gated"), [(None, False), ("relu", False), ("gelu", True)])
def test_gradients_of_lists(host, activation, gated):
    shapes = {"a0": (3, 5), "b0": (5, 4), "a1": (2, 7), "b1": (7, 6), "c0": (3, 4), "c1": (6,), "v0": (4,), "v1": (6,)}
    tensors = {name: host(*shape, dtype=torch.float64, grad=name != "a1") for name, shape in shapes.items()}
    common = {"activation": activation, "gated": gated, "alpha": 0.5, "beta": 2.0, "scale_a": host.scales()}

    def ours(a0, b0, a1, b1, c0, c1, v0, v1):
        return torch.block_diag(*bt.grouped_gemm([a0, a1], [b0, b1], c=[c0, c1], bias=[v0, v1], **common))

    def exact(a0, b0, a1, b1, c0, c1, v0, v1):
        return torch.block_diag(torch_gemm(a0, b0, c0, bias=v0, **common), torch_gemm(a1, b1, c1, bias=v1, **common))

    assert_same_gradients(ours, exact, **tensors)


def test_refusals(host):
    a, b, offs = host(8, 4), host(2, 4, 6), host.offsets(3, 8)
    for arguments, keywords, words in [
        ((a, b), {}, "with offs if either is 2D"),
        ((host(2, 8, 4), b, offs), {}, "without offs"),
        ((host(1, 8, 4), b), {}, "equal numbers of groups"),
        ((a, b, offs.long()), {}, "int64.*int32"),
        ((a, b, [3, 8]), {}, "offs is a list"),
        ((a, b, offs[:1]), {}, r"1 groups.*\(2, 4, 6\)"),
        ((a, b, offs), {"bias": host(3, 6)}, "bias has shape"),
        (([a], b), {}, "both must be lists"),
        (([a], list(b)), {}, "a has 1 groups but b has 2"),
        (([a], [b[0]], offs), {}, "offs is given with lists"),
        (([a, a.mT], list(b)), {}, r"group 1: .*\(4, 8\).*\(4, 6\)"),
        (([a, a.half()], [b[0], b[1].half()]), {}, "group 1: a is torch.float16.*bfloat16"),
    ]:
        with pytest.raises(InvalidProblemError, match=words):
            bt.grouped_gemm(*arguments, **keywords)
    with pytest.raises(NotSupportedError, match="gradient through out="):
        bt.grouped_gemm([a.requires_grad_()], [b[0]], out=[host(8, 6)])


def test_one_long_group_does_not_lengthen_the_scales_of_the_others(host, monkeypatch):
    monkeypatch.setattr(list_launch, "_FREE_PADDING", 0)
    rows = [2, 1, 200, 3, 1, 2]
    a, b, scales = [host(m, 16) for m in rows], [host(16, 8) for _ in rows], [host.scales(m, 1) for m in rows]
    with recording() as problems:
        results = bt.grouped_gemm(a, b, scale_a=scales)
    assert sum(problem.batch * problem.scale_a.batch_stride for problem in problems) <= 2 * sum(rows)
    for result, x, y, scale in zip(results, a, b, scales, strict=True):
        bt.reference.assert_within_bound(result, x, y, scale_a=scale)
