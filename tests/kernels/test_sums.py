"""Sums at their extremes: empty, very long, far apart in memory, and holding infinities or NaN."""

import random

import pytest
import torch

from baracuda_triton.backends import Config
from baracuda_triton.planner import plan_for, plan_with
from baracuda_triton.problem import Layout, device_for
from baracuda_triton.runtime.launch import in_slot_order
from baracuda_triton.verification import Workload
from tests.support.cases import Family, plant
from tests.support.paths import multiply, prepared

SPLIT_F32 = Family("f32_simt", "ragged", split_f32="split")
F16X3 = Family("f32_simt", "ragged", split_f32="f16x3")


def planned(family, m, n, k, **changes):
    """With the planner's own choice, whose deep tiles get the interpreter through a long K."""
    problem = family.problem(device_for(), m, n, k).replace(**changes)
    return Workload(problem), plan_for(problem)


def test_an_empty_sum_leaves_the_activation_of_the_bias():
    family, bias = Family("f16", bias=torch.float16, activation="relu"), torch.arange(-4.0, 4.0).half()
    result = multiply(family, "pointer", torch.zeros(4, 0), torch.zeros(0, 8), bias=bias)
    assert torch.equal(result, bias.relu().expand(4, 8))


def test_an_integer_bias_is_added_after_alpha():
    family, ones = Family("s8", out_dtype=torch.int8, bias=torch.int32), torch.ones(16, 16)
    assert (multiply(family, "pointer", ones, ones, alpha=0.5, bias=torch.full((16,), 40).int()) == 48).all()


def test_f64_keeps_alpha_and_beta_in_f64():
    eye = torch.eye(16, dtype=torch.float64)
    result = multiply(Family("f64", c=True), "pointer", eye, eye, alpha=1 + 2**-40, beta=1 + 2**-50, c=1 - eye)
    assert result[0, :2].tolist() == [1 + 2**-40, 1 + 2**-50]


@pytest.mark.parametrize("split", [None, 1, 2], ids=["as planned", "in one block", "split"])
@pytest.mark.parametrize(
    ("kind", "k", "left", "right", "expected"),
    [("u8", 40000, 255, 255, 128), ("s8", 135000, -128, 127, -128)],
)
def test_a_long_integer_sum_saturates(kind, k, left, right, expected, split):
    workload, plan = planned(Family(kind, out_dtype=torch.float32), 16, 16, k)
    workload.buffers["a"].view.fill_(left)
    workload.buffers["b"].view.fill_(right)
    workload.alpha = 2**-24
    if split:
        plan = plan_with(plan.problem, Config("pointer", 16, 16, 512, warps=4, stages=2, split=split))
    workload.run_guarded(plan)
    assert (workload.buffers["d"].view == expected).all()


def test_an_integer_sum_may_leave_int32_and_come_back():
    workload, plan = planned(Family("s8"), 16, 16, 2 * 140000)
    workload.buffers["a"].view.fill_(127)
    workload.buffers["b"].view.fill_(127)[..., 140001:, :] = -127
    workload.run_guarded(plan)
    assert (workload.buffers["d"].view == 2 * 127 * 127).all()


@pytest.mark.parametrize("path", ["pointer", "tma_1"])
def test_a_long_fp8_sum_keeps_its_small_terms(path):
    a = torch.full((16, 4096), 1 / 16)
    a[:, 0] = 256
    result = multiply(Family("e4m3", out_dtype=torch.float32), path, a, a.T)
    assert (result - 65552).abs().max() <= 0.51  # only the 127 terms that share a run with the large one may go


def test_one_scale_is_not_read_as_many():
    single = Layout(torch.float32, 0, 0)
    for changes in ({"scale_a": single, "scale_b": single}, {}):
        workload, plan = prepared(Family("e4m3", scales=True), "pointer", 16, 32, 32, **changes)
        workload.check(plan)


@pytest.mark.parametrize(
    ("path", "family"),
    [
        ("pointer", Family("f16")),
        ("pointer", Family("bf16", "ragged", layout="rrr", c=True, bias=torch.bfloat16, activation="gelu")),
        ("split", Family("f64", layout="rrr")),
        ("swap", Family("f16*u4", "ragged", scale_group=32)),
        ("pack", SPLIT_F32),
        ("tma_narrowed", Family("bf16", c=True)),
        ("tma_pack", SPLIT_F32),
        ("pack", F16X3),
        ("tma_pack", F16X3),
        ("multistage", Family("f64", "ragged")),
    ],
    ids=str,
)
@pytest.mark.parametrize("alpha", [1.0, 0.0])
def test_infinities_and_nan_reach_only_their_own_rows_and_columns(path, family, alpha):
    workload, plan = prepared(family, path, *family.fitted(40, 40, 90))
    generator = random.Random(0)
    for name in "ab" if family.b_kind.dtype.is_floating_point else "a":
        plant(workload.buffers[name].view, [torch.inf, -torch.inf, torch.nan], generator)
    workload.alpha = alpha
    workload.check(plan)
    assert 0 < workload.buffers["d"].view.isfinite().float().mean() < 1


@pytest.mark.parametrize("family", [SPLIT_F32, F16X3], ids=str)
@pytest.mark.parametrize("path", ["pack", "tma_pack"])
@pytest.mark.parametrize(
    ("left", "right"), [(0, 0), (-45, -45), (44, 44), (-55, 50), (124, -20), (-130, 100), (-145, 120), (-70, -68)]
)
def test_split_f32_over_every_exponent(family, path, left, right):
    workload, plan = prepared(family, path, 33, 17, 75)
    for name, exponent in (("a", left), ("b", right)):
        view = workload.buffers[name].view
        view.copy_(view.double() * 2.0**exponent)
    workload.alpha = 1.0
    workload.check(plan)
    assert workload.buffers["d"].view.isfinite().all()


@pytest.mark.parametrize("family", [SPLIT_F32, F16X3], ids=str)
@pytest.mark.parametrize("path", ["pack", "tma_pack"])
def test_split_f32_is_as_accurate_as_torchs_ieee_product(device, family, path):
    generator = torch.Generator().manual_seed(0)
    m, k = (1025, 1025) if device.type == "cuda" else (33, 513)
    a, b = torch.randn(m, k, generator=generator), torch.randn(k, m, generator=generator)
    exact = a.double() @ b.double()
    ieee = (a.to(device) @ b.to(device)).cpu()
    assert (multiply(family, path, a, b) - exact).norm() <= (ieee - exact).norm()


@pytest.mark.parametrize("path", ["pack", "tma_pack"])
def test_f16x3_scales_each_row_and_column_alone_and_keeps_a_tiny_factor_of_infinity(path):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(33, 75, generator=generator), torch.randn(75, 17, generator=generator)
    rows, columns = (2.0 ** torch.randint(-60, 60, shape, generator=generator) for shape in ((33, 1), (1, 17)))
    assert torch.equal(multiply(F16X3, path, a * rows, b * columns), multiply(F16X3, path, a, b) * rows * columns)
    a[0, 0], b[0, 0] = torch.inf, -1e-30
    assert multiply(F16X3, path, a, b)[0, 0] == -torch.inf


@pytest.mark.parametrize("path", ["pointer", "tma_1"])
@pytest.mark.parametrize("stride", ["batch_stride", "row_stride"])
def test_offsets_past_32_bits(device, path, stride):
    family = Family("s8")
    m, batch = (64, 3) if stride == "batch_stride" else (3, 1)
    workload, plan = prepared(family, path, m, 64, 64, batch=batch)
    far = plan.problem.a._replace(**{stride: 2**30})
    # Left uninitialised, so that the host never commits the pages in between.
    memory = torch.empty(2**31 + 64 * 64, dtype=torch.int8, device=device)
    memory.as_strided((batch, m, 64), (far.batch_stride, far.row_stride, 1)).copy_(workload.buffers["a"].view[0])
    b, d = workload.buffers["b"], workload.buffers["d"]
    plan = plan_with(plan.problem.replace(a=far), plan.config)
    assert plan.workspace_bytes == 0
    plan.run(0, 0, 1.0, 0.0, in_slot_order({"a": memory.data_ptr(), "b": b.address, "d": d.address}))
    workload.expectations["d"].check(d.view)
