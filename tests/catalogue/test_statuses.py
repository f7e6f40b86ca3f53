"""Each status of the plain and batched functions, their order, and the words that go with them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baracuda_triton import InternalError, Status, catalogue
from baracuda_triton.backends import Config
from baracuda_triton.planner import Plan, forced, forget_plans
from baracuda_triton.plans import gemm as call_module

from .calls import SENTINEL, ask, dense_call, function, run_and_check

PLAIN, BIAS, BATCHED = "gemm_f16_rcr", "gemm_bias_f16_rcr", "gemm_batched_f16_rcr"
FAR = {"a": 1 << 48, "b": 2 << 48, "c": 3 << 48, "d": 4 << 48}  # addresses for calls that are refused


def shifted(tensor, elements=1):
    return tensor.data_ptr() + elements * tensor.itemsize


def assert_refused(name, call, change, status, words, run_only=False):
    changed = call | change
    for operation in ["can_implement"] * (not run_only) + ["run"]:
        function(PLAIN, "workspace_size")(1, 1, -12345)  # so that the words must be this call's
        assert ask(name, operation, changed) is Status(status), catalogue.last_error()
        assert words in catalogue.last_error()
    assert (call["d"]._base == SENTINEL).all()


REFUSALS = [
    *(
        (PLAIN, lambda call, size=size, bad=bad: {size: bad}, 2, f"{size} is {bad}")
        for size in "mnk"
        for bad in (0, -3)
    ),
    *(
        (BIAS, lambda call, x=x, null=null: {x: null}, 2, f"{x} is null")
        for x in ("a", "b", "d", "bias")
        for null in (None, 0)
    ),
    (BATCHED, lambda call: {"batch_count": 0}, 2, "batch is 0"),
    (PLAIN, lambda call: {"m": 2.5}, 2, "m is 2.5"),
    (PLAIN, lambda call: {"lda": [96]}, 2, "lda is [96]"),
    (PLAIN, lambda call: {"a": "a"}, 2, "is 'a'"),
    (PLAIN, lambda call: {"a": -16}, 2, "a is -16"),
    (PLAIN, lambda call: {"lda": 72}, 2, "lda, the leading dimension of a, is 72 and must be at least 80"),
    (PLAIN, lambda call: {"lda": 0}, 2, "lda"),
    (PLAIN, lambda call: {"ldb": 72}, 2, "at least 80"),
    ("gemm_f16_rrr", lambda call: {"ldb": 40}, 2, "at least 48"),
    (PLAIN, lambda call: {"ldc": 40}, 2, "ldc"),
    (PLAIN, lambda call: {"ldd": 0}, 2, "ldd"),
    (PLAIN, lambda call: {"m": 1, "lda": 8}, 2, "lda"),
    (PLAIN, lambda call: {"a": call["a"][:-1]}, 2, "a is too small"),
    (PLAIN, lambda call: {"b": call["b"][:1].expand(48, 80)}, 2, "b is too small"),
    (PLAIN, lambda call: {"c": call["c"][:0]}, 2, "c is too small"),
    (BIAS, lambda call: {"bias": call["bias"][1:]}, 2, "bias is too small"),
    (BATCHED, lambda call: {"batch_count": 4}, 2, "too small"),
    (PLAIN, lambda call: {"b": call["b"].view(torch.bfloat16)}, 2, "b is a tensor of dtype torch.bfloat16"),
    (PLAIN, lambda call: {"a": call["a"].to_sparse()}, 2, "strided"),
    ("gemm_bias_i32bias_s8_rcr", lambda call: {"bias": call["bias"].float()}, 2, "must be torch.int32"),
    (PLAIN, lambda call: {"b": torch.empty(99, 96, dtype=torch.half, device="meta")[1:]}, 2, "b is on device meta"),
    (BATCHED, lambda call: {"stride_a": -call["stride_a"]}, 2, "stride_a"),
    (BATCHED, lambda call: {"stride_d": 0}, 2, "d overlaps itself"),
    (BATCHED, lambda call: {"stride_d": 20 * call["ldd"]}, 2, "d overlaps itself"),
    (PLAIN, lambda call: {"a": shifted(call["d"], 8)}, 2, "overlaps a"),
    (PLAIN, lambda call: {"b": shifted(call["d"], 20 * 64 + 40)}, 2, "overlaps b"),
    (BIAS, lambda call: {"bias": call["d"][3]}, 2, "overlaps bias"),
    (PLAIN, lambda call: {"c": shifted(call["d"], 64)}, 2, "overlaps c"),
    (PLAIN, lambda call: {"c": call["d"], "ldc": 48}, 2, "overlaps c"),
    (PLAIN, lambda call: {"c": call["d"], "ldc": 0}, 2, "overlaps c"),
    (BATCHED, lambda call: {"c": call["d"], "stride_c": 0}, 2, "overlaps c"),
    (PLAIN, lambda call: FAR | {"m": 2**31}, 3, "m = 2147483648"),
    (PLAIN, lambda call: FAR | {"k": 2**31, "lda": 2**31, "ldb": 2**31}, 3, "k = 2147483648"),
    (BATCHED, lambda call: FAR | {"batch_count": 2**31}, 3, "batch count"),
    (PLAIN, lambda call: FAR | {"a": 5 << 48, "lda": 2**62}, 3, "2^63"),
    *((PLAIN, lambda call, x=x: {x: shifted(call[x], 4)}, 1, f"{x} is misaligned") for x in "abcd"),
    *((PLAIN, lambda call, x=x: {x: call[x] - 4}, 1, "multiple of 8 elements") for x in ("lda", "ldb", "ldc", "ldd")),
    *((BATCHED, lambda call, x=x: {x: call[x] - 1}, 1, x) for x in ("stride_a", "stride_b", "stride_c", "stride_d")),
    ("gemm_s8_rcr", lambda call: {"lda": 88}, 1, "multiple of 16 elements"),
    ("gemm_tf32_rcr", lambda call: {"a": shifted(call["a"])}, 1, "multiple of 16 bytes"),
    ("gemm_f64_rcr", lambda call: {"a": call["a"].data_ptr() + 4}, 1, "multiple of 8 bytes"),
    (BIAS, lambda call: {"bias": call["bias"].data_ptr() + 1}, 1, "multiple of 2 bytes"),
    # Several causes at once
    (PLAIN, lambda call: FAR | {"m": 2**31, "ldb": 8}, 2, "ldb"),
    (PLAIN, lambda call: FAR | {"m": 2**31, "b": FAR["d"]}, 2, "overlaps b"),
    (PLAIN, lambda call: FAR | {"m": 2**31, "lda": 81}, 3, "2^31"),
    (PLAIN, lambda call: {"lda": 81, "ldd": 8}, 2, "ldd"),
    (PLAIN, lambda call: {"lda": 81, "workspace_bytes": 16}, 1, "lda"),
]


@pytest.mark.parametrize(("name", "change", "status", "words"), REFUSALS, ids=[row[-1] for row in REFUSALS])
def test_refusal(name, change, status, words, device):
    call = dense_call(name, device)
    assert ask(name, "can_implement", call) == 0  # so a remembered verdict is at hand, and must not be used
    assert_refused(name, call, change(call), status, words)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda call, spare: {"c": None}, 2, "beta is -0.75"),
        (lambda call, spare: {"c": 0, "beta": float("nan")}, 2, "beta is nan"),
        (lambda call, spare: {"alpha": None}, 2, "alpha is None"),
        (lambda call, spare: {"stream": "main"}, 2, "stream"),
        (lambda call, spare: {"workspace": call["d"], "workspace_bytes": 16}, 2, "overlaps workspace"),
        (lambda call, spare: {"workspace": call["a"], "workspace_bytes": 16}, 2, "overlaps a"),
        (lambda call, spare: {"workspace": spare, "workspace_bytes": len(spare) + 1}, 2, "workspace is too small"),
        (lambda call, spare: {"workspace": spare[1:], "workspace_bytes": 0}, 1, "workspace is misaligned"),
        (lambda call, spare: {"workspace_bytes": 16}, 4, "workspace is null"),
    ],
)
def test_refusal_of_what_only_run_is_given(change, status, words, device):
    call = dense_call(PLAIN, device)
    assert_refused(PLAIN, call, change(call, torch.empty(64, dtype=torch.uint8, device=device)), status, words, True)


@pytest.mark.parametrize("operand", ["a", "b", "c", "bias", "workspace"])
def test_overlap_is_seen_when_only_the_addresses_have_changed(operand, device):
    call, spare = dense_call(BIAS, device), torch.empty(1 << 20, dtype=torch.uint8, device=device)
    addresses = {name: call[name].data_ptr() for name in ("a", "b", "c", "d", "bias")}
    addresses |= {"workspace": spare.data_ptr(), "workspace_bytes": len(spare)}
    run_and_check(BIAS, call, **addresses)
    call["d"].fill_(SENTINEL)
    assert_refused(BIAS, call, addresses | {operand: shifted(call["d"], 20 * 64 + 40)}, 2, "overlaps", run_only=True)


def test_a_workspace_must_be_as_large_as_asked_for_or_null(device):
    split = Config("pointer", 16, 16, 64, 4, 2, split=4)
    with forced(lambda problem, preference: split):
        call = dense_call(PLAIN, device, 16, 16, 1024)
        size = ask(PLAIN, "workspace_size", call)
        spare = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device=device)
        for short in (0, size - 1):
            assert_refused(PLAIN, call, {"workspace": spare, "workspace_bytes": short}, 4, f"must have {size}", True)
        run_and_check(PLAIN, call, workspace=spare, workspace_bytes=size + 32)
    assert (spare[size:] == 0xFF).all()
    assert (spare[:size] != 0xFF).any()
    call["d"].fill_(SENTINEL)
    run_and_check(PLAIN, call)


def test_an_old_gpu_is_not_supported(device, monkeypatch):
    forget_plans()
    old = call_module.device_for(device)._replace(name="V100", capability=70)
    monkeypatch.setattr(call_module, "device_for", lambda device: old)
    assert_refused(PLAIN, dense_call(PLAIN, device), {"lda": 81}, 3, "V100")


@pytest.mark.parametrize("error", [InternalError("ptxas failed"), MemoryError("ptxas failed")])
def test_a_failed_launch_is_status_5_and_the_next_call_works(error, device, monkeypatch):
    def fail(*arguments):
        raise error

    call = dense_call(PLAIN, device)
    with monkeypatch.context() as patch:
        forget_plans()
        patch.setattr(Plan, "load", fail)
        assert_refused(PLAIN, call, {}, 5, "ptxas failed", run_only=True)
    forget_plans()
    run_and_check(PLAIN, call)


def test_last_error_belongs_to_the_thread_and_outlasts_success(device):
    call = dense_call(PLAIN, device)
    ask(PLAIN, "can_implement", call | {"m": -1})
    with ThreadPoolExecutor(1) as other:
        assert other.submit(catalogue.last_error).result() == ""
        other.submit(ask, PLAIN, "can_implement", call | {"n": -2}).result()
        assert "n is -2" in other.submit(catalogue.last_error).result()
    assert ask(PLAIN, "can_implement", call) is Status.SUCCESS
    assert "m is -1" in catalogue.last_error()


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 2**31, 8), (8, 8, None), (8, [8], 8)])
def test_no_workspace_is_wanted_for_a_bad_shape(sizes):
    assert function(PLAIN, "workspace_size")(*sizes) == 0


def test_a_tensor_whose_memory_was_freed_is_null(device):
    call = dense_call(PLAIN, device)
    assert ask(PLAIN, "can_implement", call) == 0
    call["a"].untyped_storage().resize_(0)
    status = ask(PLAIN, "run", call)
    del call  # printing it would read the memory that is gone
    assert status == 2
