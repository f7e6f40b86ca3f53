"""The bound must pass every honest way of computing a product, and catch the usual faults."""

import pytest
import torch

from baracuda_triton import reference
from baracuda_triton.problem import ARITHMETIC, HOST
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.reference import assert_within_bound
from baracuda_triton.types import ElementKind as Kind
from baracuda_triton.verification import Workload


def arguments(a_kind, b_kind, k, **features):
    workload = Workload(dense_problem(HOST, a_kind, b_kind, 24, 24, k, **features))
    return workload.arguments(workload.parts[0])


@pytest.mark.parametrize("k", [33, 4096, 20000])
@pytest.mark.parametrize("kinds", [pair for pair in ARITHMETIC if pair[0] is pair[1]], ids=lambda pair: str(pair[0]))
def test_one_lost_product_is_caught(kinds, k):
    call = arguments(*kinds, k)
    expectation = reference.expect(**call)
    expectation.check(reference.gemm(**call))
    stored = call["a"] if kinds[0].packing == 1 else call["a"].data
    stored[..., 0] = 0
    with pytest.raises(AssertionError, match="outside the bound"):
        expectation.check(reference.gemm(**call))


@pytest.mark.parametrize("k", [16, 1024])
def test_a_truncating_store_is_caught(k):
    call = arguments(Kind.BF16, Kind.BF16, k)
    wide = reference.gemm(**call | {"out_dtype": torch.float32})
    with pytest.raises(AssertionError, match="outside the bound"):
        assert_within_bound((wide.view(torch.int32) & -65536).view(torch.float32).bfloat16(), **call)


@pytest.mark.parametrize(("kind", "out_dtype"), [(Kind.BF16, None), (Kind.S8, torch.int8), (Kind.U8, torch.uint8)])
def test_a_shifted_bias_is_caught(kind, out_dtype):
    call = arguments(kind, kind, 512, bias=torch.float32, activation="gelu", out_dtype=out_dtype)
    with pytest.raises(AssertionError, match="outside the bound"):
        assert_within_bound(reference.gemm(**call | {"bias": call["bias"].roll(1, -1)}), **call)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.F32_STRICT], ids=str)
def test_the_other_gelu_is_caught(kind):
    call = arguments(kind, kind, 64, activation="gelu")
    with pytest.raises(AssertionError, match="outside the bound"):
        assert_within_bound(reference.gemm(**call | {"activation": "gelu_tanh"}), **call)


def test_tf32_may_break_ties_either_way_but_not_truncate():
    one = torch.ones(1, 1)
    for result in (1.0, 1 + 2**-10):
        assert_within_bound(one * result, one * (1 + 2**-11), one, precision="tf32")
    with pytest.raises(AssertionError, match="outside the bound"):
        assert_within_bound(one, one * (1 + 3 * 2**-12), one, precision="tf32")


@pytest.mark.parametrize("signs", ["random", "positive", "cancelling"])
def test_an_accumulator_that_truncates_every_addition_passes(signs):
    a, b = torch.randn(2, 8, 3000, generator=torch.Generator().manual_seed(0)).bfloat16()
    if signs != "random":
        a, b = a.abs(), b.abs()
    if signs == "cancelling":
        a[:, 1500:], b[:, 1500:] = -a[:, :1500], b[:, :1500]
    total = torch.zeros(8, 8, dtype=torch.float64)
    for products in torch.einsum("mk,nk->kmn", a.double(), b.double()):
        total = ((total + products).view(torch.int64) & -(2**29)).view(torch.float64)
    assert_within_bound(total.float(), a, b.T)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize(
    ("value", "wrong"), [(torch.nan, 0), (torch.inf, torch.nan), (torch.inf, 3e38), (1, torch.nan)]
)
def test_nan_and_infinity_must_match(device, activation, value, wrong):
    a, b = torch.tensor([[1.0], [value]], device=device), torch.ones(1, 3, device=device)
    result = reference.gemm(a, b, activation=activation)
    assert_within_bound(result, a, b, activation=activation)
    result[1, 2] = wrong
    with pytest.raises(AssertionError, match=r"1 of 6 .* at \(1, 2\)"):
        assert_within_bound(result, a, b, activation=activation)


def test_shape_and_type_must_match():
    a = torch.ones(2, 2)
    with pytest.raises(AssertionError, match=r"\(2,\)"):
        assert_within_bound(a[0] * 2, a, a)
    with pytest.raises(AssertionError, match="float16"):
        assert_within_bound(a.half() * 2, a, a, out_dtype=torch.float32)
