"""Arbitrary arguments: the answer is a status, `run` agrees with `can_implement`, and a refusal writes nothing."""

import pytest
import torch
from hypothesis import event, given, settings
from hypothesis import strategies as st

from baracuda_triton import Status, catalogue

from .calls import SKUS, ask, dense_call, grouped_call

NUMBERS = st.one_of(
    st.integers(-2, 100),
    st.integers(0, 12).map(lambda count: 16 * count),
    st.sampled_from([2**31 - 1, 2**31, 2**40, 2**63, 2**70, -(2**63), 1.5, float("nan"), None, "8", [8]]),
)
ALTERATIONS = [
    lambda tensor: None,
    lambda tensor: 0,
    lambda tensor: -1,
    lambda tensor: 2**64,
    lambda tensor: "tensor",
    lambda tensor: tensor[:0],
    lambda tensor: tensor[1:],
    lambda tensor: tensor[..., 1:],
    lambda tensor: tensor.flatten()[:1].expand(tensor.shape),
    lambda tensor: tensor.to(torch.complex64),
    lambda tensor: tensor.bool(),
    lambda tensor: tensor.to("meta"),
]


def memory_of(tensors):
    """Every byte behind the tensors, and around their windows."""
    whole = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in whole])


def altered(data, call, numbers, pointers, swap):
    changed = dict(call)
    for name in data.draw(st.lists(st.sampled_from(numbers + pointers), min_size=1, max_size=3)):
        if name in numbers:
            changed[name] = data.draw(NUMBERS, label=name)
        else:
            source = call[data.draw(st.sampled_from([name] * 4 + pointers * swap))]
            changed[name] = data.draw(st.sampled_from(ALTERATIONS + [lambda tensor: tensor] * 3 * swap), label=name)(
                source
            )
    return changed


@pytest.mark.parametrize("name", ["gemm_bias_relu_f16_rcr", "gemm_batched_bf16_rcr", "gemm_f64_rrr", "gemm_u8_rcr"])
@settings(max_examples=100)
@given(data=st.data())
def test_dense(name, data):
    # On the CPU, since every accepted call could need a kernel of its own, and the checks are the same.
    call = dense_call(name, "cpu", 5, 16, 32, batch=2, beta=1.0)
    numbers = ["m", "n", "k", "lda", "ldb", "ldc", "ldd"]
    numbers += ["stride_a", "stride_b", "stride_c", "stride_d", "batch_count"] * ("batched" in name)
    pointers = ["a", "b", "c", "d"] + ["bias"] * SKUS[name].epilogue.has_bias
    changed = altered(data, call, numbers, pointers, swap=True)
    changed["beta"] = float(torch.is_tensor(changed["c"]))
    before = memory_of(call[pointer] for pointer in pointers)
    verdict = ask(name, "can_implement", changed)
    event(verdict.name)
    assert ask(name, "run", changed) is verdict is not Status.INTERNAL, catalogue.last_error()
    assert verdict is Status.SUCCESS or torch.equal(memory_of(call[pointer] for pointer in pointers), before)
    assert ask(name, "workspace_size", changed) >= 0


@settings(max_examples=100)
@given(data=st.data())
def test_grouped_run(data):
    groups = [dense_call("gemm_f16_rcr", "cpu", m, 8, 8) for m in (3, 2)]
    call = grouped_call(groups, "cpu")
    tables = [name for name in call if name.startswith("d_")]
    changed = altered(
        data, call, ["group_count", "threadblock_count", "scratch_bytes"], [*tables, "h_problem_sizes"], False
    )
    if changed["group_count"] == 1:  # a table without its first entry would pass, and describe other memory
        changed["group_count"] = 2
    before = memory_of(group["d"] for group in groups)
    status = ask("grouped_gemm_f16_rcr", "run", changed)
    assert status in set(Status) - {Status.INTERNAL}, catalogue.last_error()
    assert torch.equal(memory_of(group["d"] for group in groups), before) == (status is not Status.SUCCESS)


@settings(max_examples=100)
@given(arrays=st.tuples(*[st.none() | st.lists(NUMBERS, max_size=3)] * 3), count=st.integers(0, 3) | NUMBERS)
def test_grouped_questions(arrays, count):
    call = dict(zip(("h_m", "h_n", "h_k"), arrays, strict=True)) | {"group_count": count, "threadblock_count": 1}
    verdict = ask("grouped_gemm_f16_rcr", "can_implement", call)
    assert verdict in set(Status) - {Status.INTERNAL}, catalogue.last_error()
    assert ask("grouped_gemm_f16_rcr", "sufficient", call) >= (verdict is Status.SUCCESS)
    assert ask("grouped_gemm_f16_rcr", "scratch_bytes", call) >= 0
