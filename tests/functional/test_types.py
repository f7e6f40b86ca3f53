"""Each kind of operand, with the epilogue."""

import functools

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ElementKind

from .support import ACTIVATIONS, checked_gemm, problems_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RANGES = {ElementKind.S4: (-8, 7), ElementKind.U4: (0, 15), ElementKind.BIN: (0, 1)}


def packed(random, kind, *shape, dim):
    low, high = RANGES[kind]
    return bt.pack(random.integers(*shape, low=low, high=high), kind, dim)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_floats_keep_their_type(random, dtype):
    a, b, c, bias = (random(*shape, dtype=dtype) for shape in ((32, 64), (64, 48), (32, 48), (48,)))
    assert checked_gemm(a, b, c, bias=bias, alpha=0.1, beta=0.3, activation="gelu").dtype == dtype


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gating(random, activation):
    result = checked_gemm(random(32, 64), random(96, 64).mT, bias=random(96), activation=activation, gated=True)
    assert result.shape == (32, 48)


def test_gated_inference_has_no_wide_result(host):
    with torch.no_grad():
        (problem,) = problems_of(bt.linear, host(4, 8), host(6, 8, grad=True), activation="silu", gated=True)
    assert problem.preactivation is None


def test_f32_results_and_terms_with_16_bit_operands(random):
    wide = {"c": random(32, 48, dtype=torch.float32), "bias": random(48, dtype=torch.float32)}
    assert checked_gemm(random(32, 64), random(64, 48), **wide, out_dtype=torch.float32).dtype == torch.float32


def test_bare_integer_products_are_exact(random):
    a, b = random.integers(32, 2048, low=100), random.integers(48, 2048, low=100).mT
    result = bt.gemm(a, b)
    assert result.dtype == torch.int32 and result.min() > 2**24
    assert torch.equal(result.cpu().long(), a.cpu().long() @ b.cpu().long())


@pytest.mark.parametrize("out_dtype", [torch.int32, torch.float32, torch.float16, torch.bfloat16])
def test_int8_with_scales_and_bias(random, out_dtype):
    a, b = random.integers(32, 64), random.integers(48, 64).mT
    scales = {"scale_a": random.scales(32, 1) / 16, "scale_b": random.scales(48)}
    assert checked_gemm(a, b, **scales, bias=random.scales(48), out_dtype=out_dtype).dtype == out_dtype


def test_alpha_is_not_lost_to_an_earlier_bare_call(host):
    a, b = host.integers(4, 8), host.integers(8, 4)
    assert torch.equal(2 * bt.gemm(a, b, out_dtype=torch.int32), bt.gemm(a, b, alpha=2, out_dtype=torch.int32))


@pytest.mark.parametrize(("a_type", "b_type", "out_dtype"), [(E4M3, E5M2, None), (E5M2, E5M2, E4M3)])
def test_fp8(random, a_type, b_type, out_dtype):
    a, b = random(32, 64, dtype=a_type), random(48, 64, dtype=b_type).mT
    result = checked_gemm(a, b, scale_a=random.scales(32, 1), scale_b=random.scales(1, 48), out_dtype=out_dtype)
    assert result.dtype == (out_dtype or torch.bfloat16)


def test_scales_may_be_numbers(random):
    checked_gemm(random(32, 64), random(64, 48), scale_a=0.5, scale_b=3)


@pytest.mark.parametrize("kind", RANGES)
def test_packed_batches_with_a_partial_last_byte(random, kind):
    a, b = packed(random, kind, 2, 5, 77, dim=-1), packed(random, kind, 2, 77, 9, dim=-2)
    assert checked_gemm(a, b).dtype == torch.int32


@pytest.mark.parametrize("weights", [torch.int8, E4M3])
def test_weight_only_with_column_scales(random, weights):
    x, scale = random(2, 8, 64, dtype=torch.float16), random.scales(48)
    weight = random.integers(48, 64, dtype=weights)
    bt.reference.assert_within_bound(bt.linear(x, weight, scale_b=scale), x, weight.mT, scale_b=scale)


@pytest.mark.parametrize(("k", "rows"), [(256, 1), (256, 8), (256, 4), (256, 2), (160, 3)])
def test_4_bit_weights_with_group_scales(random, k, rows):
    x, weight, scale = random(16, k), packed(random, ElementKind.S4, 48, k, dim=-1), random.scales(rows, 48)
    bt.reference.assert_within_bound(bt.linear(x, weight, scale_b=scale), x, weight.mT, scale_b=scale)


def test_batches_of_4_bit_weights_have_their_own_scales(host):
    checked_gemm(host(2, 1, 64), packed(host, ElementKind.U4, 2, 64, 5, dim=-2), scale_b=host.scales(2, 2, 5))
    checked_gemm(host(2, 3, 64), packed(host, ElementKind.U4, 64, 5, dim=-2), scale_b=host.scales(2, 2, 5))


def test_gemv_takes_quantised_weights_on_either_side(host):
    matrix, x, scale = packed(host, ElementKind.S4, 6, 64, dim=-1), host(3, 64), host.scales(6, 2)
    bt.reference.assert_within_bound(bt.gemv(matrix, x, scale_a=scale), x, matrix.mT, scale_b=scale.mT)
    a, vector, bias = host(6, 64), packed(host, ElementKind.S4, 64, dim=0), host(6)
    bt.reference.assert_within_bound(bt.gemv(a, vector, bias=bias), a, vector, bias=bias)


@pytest.mark.parametrize("precision", ["split", "f16x3"])
def test_f32_on_tensor_cores_keeps_its_bound(random, precision):
    a, b = random(32, 64, dtype=torch.float32), random(64, 48, dtype=torch.float32)
    (problem,) = problems_of(checked_gemm, a, b, precision=precision)
    assert problem.split_f32 == precision


def test_precision_follows_the_switch_at_every_call(random, request):
    a = torch.full((32, 32), 1 + 3 * 2.0**-12, device=random.device)
    identity = torch.eye(32, device=random.device)
    rounded = torch.full_like(a, 1 + 2.0**-10)
    assert torch.equal(bt.gemm(a, identity), a)
    assert torch.equal(bt.gemm(a, identity, precision="tf32"), rounded)
    switch = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    assert torch.equal(bt.gemm(a, identity), rounded)
    assert torch.equal(bt.gemm(a, identity, precision="ieee"), a)


@pytest.mark.parametrize(("k", "rows"), [(96, 2), (192, 2), (256, 16)])
def test_equal_scale_groups_of_another_size_are_refused(device, k, rows):
    weights = bt.pack(torch.zeros(k, 8, dtype=torch.int8, device=device), bt.ElementKind.S4, 0)
    x = torch.ones(2, k, dtype=torch.bfloat16, device=device)
    with pytest.raises(bt.NotSupportedError, match="K / g rows"):
        bt.gemm(x, weights, scale_b=torch.ones(rows, 8, device=device))
