"""The grouped functions."""

import numpy as np
import pytest
import torch

from baracuda_triton import catalogue, reference

from .calls import SENTINEL, ask, assert_frame_intact, dense_call, function, grouped_call

NAME = "grouped_gemm_f16_rcr"
SIZES = [(5, 48, 80), (70, 8, 24), (1, 136, 8)]


@pytest.fixture
def groups(device):
    return [dense_call("gemm_f16_rcr", device, *sizes) for sizes in SIZES]


def assert_right(groups, beta=-0.75):
    for group in groups:
        reference.assert_within_bound(group["d"], group["a"], group["b"].T, group["c"], alpha=0.5, beta=beta)
        assert_frame_intact(group["d"])


def run(call):
    assert ask(NAME, "run", call) == 0, catalogue.last_error()


@pytest.mark.parametrize("hint", [None, [0] * 9, np.array(SIZES[::-1]), [(-5, 2**40, 8)] * 3, [1] * 9])
def test_the_hint_changes_neither_the_result_nor_the_scratch(hint, groups, device):
    call = grouped_call(groups, device) | {"h_problem_sizes": hint}
    size = ask(NAME, "scratch_bytes", call)
    run(call | {"scratch": torch.full((size,), 0xFF, dtype=torch.uint8, device=device), "scratch_bytes": size})
    assert_right(groups)


@pytest.mark.parametrize("threadblock_count", [1, 100_000])
def test_addresses_alone_and_any_threadblock_count(threadblock_count, groups, device):
    call = grouped_call(groups, device) | {"threadblock_count": threadblock_count}
    run({name: value.data_ptr() if torch.is_tensor(value) else value for name, value in call.items()})
    assert_right(groups)


def test_null_c(groups, device):
    run(grouped_call(groups, device, beta=0.0) | {"d_ptr_c": None, "d_ldc": 0})
    assert_right(groups, beta=0.0)


def test_tables_need_only_their_elements_aligned(groups, device):
    call = grouped_call(groups, device)
    run(call | {name: torch.cat([x.flatten()[:1], x.flatten()])[1:] for name, x in call.items() if name[:2] == "d_"})
    assert_right(groups)


def test_run_follows_the_sizes_on_the_device_and_skips_an_empty_group(groups, device):
    call = grouped_call(groups, device)
    call["d_problem_sizes"][1, 0] = 0
    call["d_ptr_a"][1] = 0
    run(call)
    assert_right(groups[::2])
    assert (groups[1]["d"] == SENTINEL).all()


def test_sizes_that_the_hint_shows_to_be_ragged_stay_inside_their_windows(device):
    groups = [dense_call("gemm_f16_rcr", device, *sizes) for sizes in [(5, 13, 21), (3, 8, 8)]]
    run(grouped_call(groups, device))
    assert_right(groups)


@pytest.mark.gpu
def test_a_replay_follows_the_sizes_on_the_device(groups, device):
    call, graph = grouped_call(groups, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        status = ask(NAME, "run", call)
    assert status == 0, catalogue.last_error()
    call["d_problem_sizes"][1, 0] = 9
    graph.replay()
    assert (groups[1]["d"][9:] == SENTINEL).all()
    call["d_problem_sizes"][1, 0] = 70
    graph.replay()
    assert_right(groups)


@pytest.mark.parametrize("form", [list, tuple, lambda x: np.array(x, np.int32), torch.IntTensor])
def test_host_arrays_in_each_form(form):
    m, n, k = (form([size, 16, 0]) for size in (5, 8, 24))
    assert function(NAME, "can_implement")(m, n, k, 2) == 0
    assert function(NAME, "can_implement")(m, n, k, 3) == 2
    assert function(NAME, "sufficient")(m, n, k, 2) > 0


def test_host_arrays_by_address():
    arrays = np.array([[5, 3], [8, 12], [8, 8]], np.int32)
    addresses = [row.ctypes.data for row in arrays]
    assert [function(NAME, "can_implement")(*addresses, count) for count in (1, 2, 2**31)] == [0, 1, 3]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"group_count": 0}, 2, "group_count is 0"),
        ({"group_count": 3}, 2, "h_m is too small"),
        ({"h_n": None}, 2, "h_n is null"),
        ({"h_k": 0}, 2, "h_k is null"),
        ({"h_k": torch.tensor([8, 8])}, 2, "torch.int64"),
        ({"h_k": [8.5, 8]}, 2, "whole numbers"),
        ({"h_m": [4, 0]}, 2, "m of group 1 is 0"),
        ({"h_k": [-8, 8]}, 2, "k of group 0 is -8"),
        ({"h_m": [2**31, 1]}, 3, "2^31"),
        ({"h_n": [8, 12]}, 1, "n of group 1 is 12"),
        ({"h_k": [4, 8]}, 1, "k of group 0 is 4"),
        ({"h_n": [12, 8], "h_k": [8, 0]}, 2, "k of group 1"),
        ({"h_n": [12, 8], "h_k": [8, 2**31]}, 3, "2^31"),
    ],
)
def test_can_implement_refuses(change, status, words):
    call = {"h_m": [3, 5], "h_n": [8, 16], "h_k": [24, 8], "group_count": 2}
    assert ask(NAME, "can_implement", call | change) == status
    assert words in catalogue.last_error()


@pytest.mark.parametrize("operation", ["sufficient", "scratch_bytes"])
def test_no_groups_want_nothing(operation):
    assert ask(NAME, operation, {"h_m": [], "h_n": [], "h_k": [], "group_count": 0, "threadblock_count": 1}) == 0


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda call: {"group_count": 0}, 2, "group_count is 0"),
        (lambda call: {"group_count": 4, "h_problem_sizes": None}, 2, "d_problem_sizes is too small"),
        (lambda call: {"threadblock_count": -1}, 2, "threadblock_count is -1"),
        (lambda call: {"d_problem_sizes": None}, 2, "d_problem_sizes is null"),
        (lambda call: {"d_ptr_c": None}, 2, "d_ptr_c is null"),
        (lambda call: {"d_ldd": 0}, 2, "d_ldd is null"),
        (lambda call: {"d_lda": call["d_lda"].int()}, 2, "must be torch.int64"),
        (lambda call: {"d_lda": call["d_lda"].repeat(2)[::2]}, 2, "contiguous"),
        (lambda call: {"h_problem_sizes": [1, 8, 8]}, 2, "h_problem_sizes is too small"),
        (lambda call: {"scratch": call["d_ptr_a"], "scratch_bytes": 16}, 2, "overlaps d_ptr_a"),
        (lambda call: {"d_ldb": call["d_ldb"].data_ptr() + 4}, 1, "d_ldb is misaligned"),
        (lambda call: {"scratch": call["d_lda"].clone()[1:], "scratch_bytes": 0}, 1, "misaligned"),
        (lambda call: {"scratch_bytes": 1}, 4, "null"),
    ],
)
def test_run_refuses(change, status, words, groups, device):
    call = grouped_call(groups, device)
    assert ask(NAME, "run", call | change(call)) == status
    assert words in catalogue.last_error()
    assert all((group["d"] == SENTINEL).all() for group in groups)
