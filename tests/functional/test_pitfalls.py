"""Faults that GEMM libraries are known for, each at its smallest."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import baracuda_triton as bt
from baracuda_triton.planner import forget_plans

from .support import checked_gemm


@pytest.mark.parametrize("strides", [(2**30, 64, 1), (64, 2**30, 1)], ids=["batches", "rows"])
def test_offsets_past_32_bits(random, strides):
    shape = (3, 64, 64) if strides[0] > strides[1] else (64, 3, 64)
    a = torch.empty(2**31 + 4096, dtype=torch.int8, device=random.device).as_strided(shape, strides)
    a = a if shape[0] == 3 else a[0]
    checked_gemm(a.copy_(random.integers(*a.shape)), random.integers(64, 64).mT)


def test_c_is_not_read_when_beta_is_zero(random):
    a, b = random(32, 64), random(64, 48)
    assert torch.equal(bt.gemm(a, b, random(32, 48).fill_(torch.nan), beta=0), bt.gemm(a, b))


def test_an_empty_sum_still_gets_its_epilogue(random, poisoned):
    bias = random(8)
    result = bt.gemm(random(4, 0), random(0, 8), bias=bias, activation="relu")
    assert torch.equal(result, bias.relu().expand(4, 8))


def test_a_cold_in_place_call_runs_once(device):
    a, c = (torch.ones(32, 32, dtype=torch.bfloat16, device=device) for _ in "ac")
    forget_plans()
    assert (bt.gemm(a, a, c, out=c) == 33).all()


def test_unaligned_views(random):
    a = random(64 * 65 + 1, dtype=torch.float16).as_strided((64, 64), (65, 1), 1)
    checked_gemm(a, a)


def test_a_warm_call_notices_a_new_alignment(random):
    buffer, b = random(32 * 64 + 1), random(64, 48)
    for start in (0, 1):
        checked_gemm(buffer[start : start + 32 * 64].view(32, 64), b)


def test_fp8_sums_lose_nothing(device):
    a = torch.tensor([[256] + [1 / 16] * 4095], device=device).to(torch.float8_e4m3fn)
    assert bt.gemm(a, a.mT, out_dtype=torch.float32).item() == pytest.approx(65552, abs=0.6)


def test_integer_sums_saturate(device):
    a = torch.full((1, 40000), 255, dtype=torch.uint8, device=device)
    assert bt.gemm(a, a.mT, alpha=2**-24, out_dtype=torch.uint8).item() == 128


def test_ties_and_saturation(device):
    a, b = (torch.tensor(x, dtype=torch.int8, device=device) for x in ([[1, 5]], [[1, 3, 5, -3, 0], [0, 0, 0, 0, 120]]))
    assert bt.gemm(a, b, alpha=0.5, out_dtype=torch.int8).tolist() == [[0, 2, 2, -2, 127]]


@pytest.mark.parametrize(("activation", "value"), [("gelu", -0.004050), ("gelu_tanh", -0.003637)])
def test_the_two_gelus(device, activation, value):
    one = torch.ones(1, 1, device=device)
    assert bt.gemm(one, one, alpha=-3, activation=activation).item() == pytest.approx(value, abs=2e-6)


def test_one_scale_and_then_many(random):
    a, b = random(16, 32, dtype=torch.float8_e4m3fn), random(32, 32, dtype=torch.float8_e4m3fn).mT
    for scale in (random.scales(), random.scales(16, 1), random.scales(1, 1)):
        checked_gemm(a, b, scale_a=scale)


@pytest.mark.parametrize("k", [32, 40, 96])
def test_packed_tails(random, k):
    a, b = random.integers(1, k, low=0, high=1), random.integers(k, 16, low=0, high=1)
    result = bt.gemm(bt.pack(a, bt.ElementKind.BIN, 1), bt.pack(b, bt.ElementKind.BIN, 0))
    assert torch.equal(result[0].long(), (a.mT ^ b).sum(0))


def test_a_row_does_not_depend_on_its_batch(random):
    size = 2048 if random.device.type == "cuda" else 128
    x, weight = random(257, size), random(size, size)
    whole = bt.linear(x, weight, batch_invariant=True)
    for rows in (slice(1), slice(2), slice(17), slice(200, 217)):
        assert torch.equal(bt.linear(x[rows], weight, batch_invariant=True), whole[rows])


def test_a_new_thread_and_the_callers_triton_allocator(random):
    from triton.runtime import _allocation

    def theirs(size, alignment, stream):
        raise AssertionError("the caller's allocator was used")

    def work():
        triton.set_allocator(theirs)
        checked_gemm(random(32, 64), random(64, 48))
        return _allocation._allocator.get()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is theirs


@pytest.mark.gpu
def test_a_side_stream_and_a_dirty_workspace(random, poisoned):
    a, b = random(16, 8192), random(16, 8192).mT
    checked_gemm(a, b)
    late = torch.zeros_like(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        result = bt.gemm(late.copy_(a), b)
    torch.cuda.synchronize()
    bt.reference.assert_within_bound(result, a, b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(random):
    assert checked_gemm(random(32, 64).to(1), random(64, 48).to(1)).device == torch.device("cuda", 1)
