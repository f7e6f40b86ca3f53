"""`GroupedGemmPlan`."""

import dataclasses
import gc
import weakref

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ActivationKind, ElementKind, EpilogueKind, GemmDescriptor, Group, GroupedGemmPlan, LayoutSku

from .operands import operands_for, values, workspace_for

E = ElementKind
ALIGNED, RAGGED = [(5, 48, 80), (0, 16, 16), (70, 16, 32), (1, 144, 16)], [(3, 2, 1), (9, 34, 21), (1, 6, 40)]


def select(element=E.F16, **fields):
    return GroupedGemmPlan.select(GemmDescriptor(32, 48, 32, element, batch=4, **fields), bt.PlanPreference())


def groups_for(plan, sizes, device):
    products = [dataclasses.replace(plan.descriptor, m=m, n=n, k=k, batch=1) for m, n, k in sizes]
    return [Group(*map(operands_for(product, device).get, "abd")) for product in products]


@pytest.mark.parametrize(
    ("sizes", "fields"),
    [
        (ALIGNED, {}),
        (ALIGNED, {"element": E.S8, "out_dtype": torch.int32}),
        (RAGGED, {"element": E.BF16, "layout": LayoutSku.RRR}),
        (RAGGED, {"activation": ActivationKind.SILU, "gated": True}),
    ],
)
def test_prepared_once_and_run_on_changing_values(sizes, fields, device):
    plan = select(**fields)
    groups = groups_for(plan, sizes, device)
    assert plan.can_implement(groups) is bt.Status.SUCCESS
    prepared = plan.prepare(groups)
    for _ in range(2):
        plan.run(prepared, workspace=workspace_for(plan, device))
        for a, b, d, _ in groups:
            bt.reference.assert_within_bound(
                d, a, b, activation="silu" if "gated" in fields else None, gated="gated" in fields
            )
            a.copy_(a.flip(-1))


def test_c_bias_and_scales(device):
    plan = select(E.FP8_E4M3, epilogue=EpilogueKind.BIAS_RELU, scale_a=True, scale_b=True)
    groups = groups_for(plan, ALIGNED, device)
    groups[0] = groups[0]._replace(c=groups[0].d)
    groups[2] = groups[2]._replace(c=values(E.BF16, (70, 16), device))
    cs = [group.c if group.c is None else group.c.clone() for group in groups]
    bias, scale_a, scale_b = (
        values(E.BF16, (4, 144), device),
        values(E.F32, (4, 70, 1), device),
        values(E.F32, (1,), device),
    )
    prepared = plan.prepare(groups, bias=bias, scale_a=scale_a, scale_b=scale_b)
    plan.run(prepared, alpha=0.5, beta=-2, workspace=workspace_for(plan, device))
    for i, ((a, b, d, _), c, (m, n, _)) in enumerate(zip(groups, cs, ALIGNED, strict=True)):
        terms = {"bias": bias[i, :n], "scale_a": scale_a[i, :m], "scale_b": scale_b, "activation": "relu"}
        bt.reference.assert_within_bound(d, a, b, c, alpha=0.5, beta=-2, **terms)


def test_views_and_results_that_are_column_slices(device):
    plan, d = select(), torch.zeros(5, 96, dtype=torch.half, device=device)
    a, b = values(E.F16, (5, 80), device), values(E.F16, (96, 80), device)
    groups = [
        Group(bt.MatrixRef(a.data_ptr(), 5, 80, 80), bt.MatrixRef(b[n:], 80, 48, 80), bt.MatrixMut(d[:, n:], 5, 48, 96))
        for n in (0, 48)
    ]
    prepared = plan.prepare(groups)
    plan.run(prepared, workspace=workspace_for(plan, device))
    bt.reference.assert_within_bound(d, a, b.T)


def test_only_the_prepared_groups_keep_memory(device):
    plan = select()
    groups = groups_for(plan, ALIGNED, device)
    prepared, a = plan.prepare(groups), weakref.ref(groups[0].a)
    del groups
    plan.run(prepared, workspace=workspace_for(plan, device))
    assert a() is not None
    del prepared
    gc.collect()
    assert a() is None


def test_it_describes_itself():
    plan = GroupedGemmPlan.select(GemmDescriptor(32, 48, 32, E.BF16), bt.PlanPreference(allow_sm90a=False))
    assert str(plan.sku) == "grouped_gemm_bf16_rcr_sm80"
    assert plan.precision_guarantee.math_precision is bt.MathPrecision.BF16
    assert "why:" in str(plan)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda first, second: [], "0 groups"),
        (lambda first, second: [first, second._replace(b=second.b[1:])], "group 1: b is 15 x 16 and must be 16 x 16"),
        (lambda first, second: [first._replace(a=first.a[0])], "group 0: a has shape"),
        (lambda first, second: [first._replace(d=first.d.float())], "must be torch.float16"),
        (lambda first, second: [first, second._replace(d=first.d)], "d of group . overlaps d of group ."),
        (lambda first, second: [first, second._replace(a=first.d)], "d of group 0 overlaps a of group 1"),
        (lambda first, second: [first, second._replace(c=first.d)], "d of group 0 overlaps c of group 1"),
    ],
)
def test_prepare_refuses(change, words, device):
    plan = select()
    groups = change(*groups_for(plan, [(16, 16, 16)] * 2, device))
    for question in (plan.can_implement, plan.prepare):
        with pytest.raises(bt.InvalidProblemError, match=words):
            question(groups)


def test_run_refuses(device):
    plan = select()
    groups = groups_for(plan, ALIGNED, device)
    prepared = plan.prepare(groups)
    with pytest.raises(bt.InvalidProblemError, match="no group has a c"):
        plan.run(prepared, beta=1.0)
    with pytest.raises(bt.InvalidProblemError, match="overlaps a of group 2"):
        plan.run(prepared, workspace=groups[2].a)
    with pytest.raises(bt.InvalidProblemError, match="this plan's prepare"):
        select(E.BF16).run(prepared)
    assert all((group.d == 7).all() for group in groups)


def test_packed_operands_are_not_supported():
    with pytest.raises(bt.NotSupportedError, match="packed"):
        select(E.S4)


def test_gated_halves_need_not_be_aligned_where_the_whole_is(device):
    plan = select(layout=LayoutSku.RRR, gated=True)
    [group] = groups_for(plan, [(5, 24, 16)], device)
    group.d.fill_(torch.nan)
    plan.run(plan.prepare([group]), workspace=workspace_for(plan, device))
    bt.reference.assert_within_bound(group.d, group.a, group.b, gated=True)
