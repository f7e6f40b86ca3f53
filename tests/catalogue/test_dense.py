"""Calls that are accepted, however unusual, and faults that other libraries have had."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baracuda_triton import catalogue

from .calls import SENTINEL, ask, assert_frame_intact, dense_call, expectation, random, run_and_check

PLAIN, BATCHED = "gemm_f16_rcr", "gemm_batched_f16_rcr"
EDGES = st.sampled_from([1, 2, 15, 17, 33, 64, 65, 130])


def with_workspace(name, call, device):
    size = ask(name, "workspace_size", call)
    return call | {
        "workspace": torch.full((size + 64,), 0xFF, dtype=torch.uint8, device=device),
        "workspace_bytes": size,
    }


@pytest.mark.parametrize(
    "name",
    [
        BATCHED,
        "gemm_bias_gelu_bf16_rrr",
        "gemm_tf32_rrr",
        "gemm_f32_simt_rcr",
        "gemm_f64_rcr",
        "gemm_bias_i32bias_u8_rcr",
    ],
)
@settings(max_examples=3 if torch.cuda.is_available() else 10)
@given(m=EDGES, n=EDGES, k=EDGES, c=st.sampled_from(["none", "own", "d"]), alpha=st.sampled_from([2.0**-10, -1.5, 0]))
def test_any_size_is_right_and_stays_inside_its_windows(name, device, m, n, k, c, alpha):
    gap = 1 if "simt" in name or "f64" in name else 16
    call = with_workspace(name, dense_call(name, device, m, n, k, 2, gap, c != "none", alpha), device)
    if c == "d":
        call["c"] = call["d"].copy_(call["c"])
    run_and_check(name, call)
    assert_frame_intact(call["d"])
    assert (call["workspace"][call["workspace_bytes"] :] == 0xFF).all()


@pytest.mark.parametrize("number", [int, np.int64])
def test_addresses_and_numpy_integers(number, device):
    call = dense_call(PLAIN, device)
    numbers = {name: number(call[name]) for name in ("m", "n", "k", "lda", "ldb", "ldc", "ldd")}
    run_and_check(
        PLAIN, call, **numbers, **{name: number(call[name].data_ptr()) for name in "abcd"}, workspace=0, stream=0
    )


def test_a_remembered_call_follows_new_tensors_and_factors(device):
    calls = [dense_call(PLAIN, device, alpha=alpha, beta=beta) for alpha, beta in ((1, 2), (-3.0, 0.5), (0.0, 1.0))]
    for seed, call in enumerate(calls):
        call["a"].copy_(random((21, 80), torch.half, device, 10 + seed))
        run_and_check(PLAIN, call)


def test_a_size_held_in_a_tensor_is_read_each_time(device):
    call, m = dense_call(PLAIN, device), torch.tensor(21)
    assert ask(PLAIN, "can_implement", call | {"m": m}) == 0
    assert ask(PLAIN, "can_implement", call | {"m": m.fill_(22)}) == 2


def test_null_c_ignores_its_strides(device):
    run_and_check(BATCHED, dense_call(BATCHED, device, with_c=False), ldc=-3, stride_c=-1)


def test_c_is_not_read_when_beta_is_zero(device):
    call = dense_call(PLAIN, device, beta=0.0)
    call["c"].fill_(torch.nan)
    run_and_check(PLAIN, call)
    assert call["d"].isfinite().all()


def test_zero_strides_repeat_a_matrix_or_a_row(device):
    call = dense_call(BATCHED, device)
    call |= {"a": call["a"][0], "stride_a": 0, "c": call["c"][:, :1], "ldc": 0}
    run_and_check(BATCHED, call)


def test_column_slices_of_one_buffer(device):
    a, c, d = random((21, 176), torch.half, device).split([80, 48, 48], dim=1)
    call = dense_call(PLAIN, device) | {"a": a, "c": c, "d": d, "lda": 176, "ldc": 176, "ldd": 176}
    for _ in range(2):
        run_and_check(PLAIN, call)


def test_batches_may_interleave_in_d(device):
    d = torch.zeros(21, 3, 48, dtype=torch.half, device=device).transpose(0, 1)
    run_and_check(BATCHED, dense_call(BATCHED, device) | {"d": d, "ldd": 144, "stride_d": 48})


def test_bias_and_f32_simt_need_only_their_elements_aligned(device):
    name = "gemm_bias_f32_simt_rcr"
    call = dense_call(name, device, gap=1)
    run_and_check(name, call)
    call["a"] = random((21, 81), torch.float, device, 8)[:, 1:]
    call["bias"] = random((49,), torch.float, device, 9)[1:]
    run_and_check(name, call)


def test_cpu_tensors_run_wherever_the_gpu_is():
    run_and_check(PLAIN, with_workspace(PLAIN, dense_call(PLAIN, "cpu"), "cpu"))


def test_a_call_from_a_new_thread(device):
    with ThreadPoolExecutor(1) as other:
        other.submit(run_and_check, PLAIN, dense_call(PLAIN, device)).result()


def test_the_first_call_in_place_runs_once(device):
    call = dense_call(PLAIN, device, 32, 32, 32, alpha=1.0, beta=1.0)
    for name in "abd":
        call[name].fill_(1)
    assert ask(PLAIN, "run", call | {"c": call["d"]}) == 0
    assert (call["d"] == 33).all()


@pytest.mark.parametrize("workspace", [False, True])
def test_tf32_rounds_its_inputs(workspace, device):
    name = "gemm_tf32_rcr"
    call = dense_call(name, device, 32, 32, 32, with_c=False, alpha=1.0)
    call["a"].fill_(1 + 3 * 2**-12)
    call["b"].copy_(torch.eye(32))
    assert ask(name, "run", with_workspace(name, call, device) if workspace else call) == 0
    assert (call["d"] == 1 + 2**-10).all()


def test_a_long_integer_sum_is_clamped_not_wrapped(device):
    name = "gemm_u8_rcr"
    call = dense_call(name, device, 2, 16, 40000, with_c=False, alpha=2.0**-24)
    call["a"].fill_(255)
    call["b"].fill_(255)
    assert ask(name, "run", call) == 0
    assert (call["d"] == 128).all()


def test_ties_go_to_even_and_results_saturate(device):
    name = "gemm_s8_rcr"
    call = dense_call(name, device, with_c=False, alpha=0.5)
    call["a"].zero_()[:, :2] = torch.tensor([1, 6])
    call["b"].zero_()[:5, :2] = torch.tensor([[1, 0], [3, 0], [5, 0], [-3, 0], [0, 100]])
    assert ask(name, "run", call) == 0
    assert call["d"][0, :5].tolist() == [0, 2, 2, -2, 127]


def test_an_i32_bias_is_added_after_alpha(device):
    name = "gemm_bias_i32bias_s8_rcr"
    call = dense_call(name, device, with_c=False, alpha=0.5)
    call["a"].zero_()[:, :16] = 1
    call["b"].fill_(1)
    call["bias"].fill_(40)
    assert ask(name, "run", call) == 0
    assert (call["d"] == 48).all()


def test_gelu_is_the_erf_form(device):
    name = "gemm_bias_gelu_f32_simt_rcr"
    call = dense_call(name, device, with_c=False, alpha=0.0)
    call["bias"].fill_(-3)
    assert ask(name, "run", call) == 0
    assert (call["d"] + 0.004050).abs().max() < 2e-6


@pytest.mark.parametrize(
    "layout", [{"size": (64, 64), "stride": (65, 1)}, {"size": (64, 64), "stride": (64, 1), "storage_offset": 1}]
)
def test_an_unaligned_view_is_status_1(layout, device):
    a = torch.zeros(65 * 64, dtype=torch.half, device=device).as_strided(**layout)
    call = dense_call(PLAIN, device, 64, 64, 64) | {"a": a, "lda": a.stride(0)}
    assert ask(PLAIN, "run", call) == 1
    assert (call["d"] == SENTINEL).all()


def test_rows_2_to_the_30_apart(device):
    name = "gemm_s8_rcr"
    call = dense_call(name, device, 3, 64, 64, with_c=False, alpha=2.0**-9)
    a = torch.empty(2**31 + 64, dtype=torch.int8, device=device).as_strided((3, 64), (2**30, 1))
    run_and_check(name, call, a=a.copy_(call["a"]), lda=2**30)


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_a_side_stream_with_a_dirty_workspace(as_handle, device):
    call = with_workspace(PLAIN, dense_call(PLAIN, device, 16, 16, 8192), device)
    expected, a, side = expectation(PLAIN, call), call["a"].clone(), torch.cuda.Stream()
    assert ask(PLAIN, "run", call) == 0  # compiled, so that the launch below does not wait for that
    call["a"].fill_(torch.nan)
    call["workspace"].fill_(0xFF)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):  # on any other stream, the product would run before A is back
        torch.cuda._sleep(100_000_000)
        call["a"].copy_(a)
    assert ask(PLAIN, "run", call | {"stream": side.cuda_stream if as_handle else side}) == 0
    torch.cuda.synchronize()
    expected.check(call["d"])


@pytest.mark.gpu
def test_the_first_call_can_be_captured_and_allocates_nothing(device):
    name = "gemm_bias_silu_bf16_rrr"
    call = with_workspace(name, dense_call(name, device, 520, 264, 1032), device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        status = ask(name, "run", call)
        allocations -= torch.cuda.memory_stats()["allocation.all.allocated"]
    assert (status, allocations) == (0, 0), catalogue.last_error()
    assert (call["d"] == SENTINEL).all()
    call["a"].neg_()
    graph.replay()
    expectation(name, call).check(call["d"])


@pytest.mark.gpu
def test_tensors_on_the_cpu_and_the_gpu_do_not_mix(device):
    call = dense_call(PLAIN, device)
    assert ask(PLAIN, "run", call | {"b": dense_call(PLAIN, "cpu")["b"]}) == 2
    assert "b is on device cpu" in catalogue.last_error()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_choose_the_gpu():
    with torch.cuda.device(0):
        run_and_check(PLAIN, dense_call(PLAIN, "cuda:1"))
        assert torch.cuda.current_device() == 0
