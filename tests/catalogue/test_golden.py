"""Every SKU against the C library's own outputs."""

import functools
from pathlib import Path

import pytest
import torch

from baracuda_triton import catalogue

from .calls import SKUS, ask, dense_call, grouped_call, run_and_check

TOLERANCES = {"bf16": 1e-3, "f16": 2e-4, "tf32": 5e-5, "f32_simt": 2e-6, "f64": 1e-14}
UNRECORDED = ["gemm_bias_relu_f32bias_u8_rcr", "gemm_bias_relu_i32bias_u8_rcr"]


@functools.cache
def golden():
    return torch.load(Path(__file__).parent / "data" / "cutlass_outputs.pt")


def assert_agrees(name, actual, recorded):
    actual, recorded = actual.cpu().double(), recorded.cpu().double()
    if tolerance := TOLERANCES.get(str(SKUS[name].element)):
        assert (actual - recorded).norm() < tolerance * recorded.norm()
    else:
        assert (actual - recorded).abs().max() <= 1
        assert (actual != recorded).double().mean() < 0.01


def tensors_of(case, device):
    return {name: golden()["tensors"][case[name]].to(device) for name in ("a", "b", "c", "d", "bias") if case.get(name)}


def replay_dense(case, device):
    name, n = case["sku"], case["n"]
    tensors = {"c": None, "bias": None} | tensors_of(case, device)
    recorded, tensors["d"] = tensors["d"], torch.zeros_like(tensors["d"])
    call = case | tensors | {"batch_count": len(recorded), "stream": None}
    for operand in "abcd":
        tensor = tensors[operand]
        call[f"ld{operand}"], call[f"stride_{operand}"] = (
            (0, 0) if tensor is None else (tensor.stride(-2), tensor.stride(0))
        )
    size = ask(name, "workspace_size", call)
    call |= {"workspace": torch.empty(size, dtype=torch.uint8, device=device), "workspace_bytes": size}
    assert ask(name, "can_implement", call) == ask(name, "run", call) == 0, catalogue.last_error()
    assert_agrees(name, call["d"][..., :n], recorded[..., :n])
    assert not call["d"][..., n:].any()


def replay_grouped(case, device):
    name, recorded = case["sku"], [tensors_of(group, device) for group in case["groups"]]
    groups = [group | {"d": torch.zeros_like(group["d"])} for group in recorded]
    call = grouped_call(groups, device, case["alpha"], case["beta"])
    call["threadblock_count"] = ask(name, "sufficient", call)
    size = ask(name, "scratch_bytes", call)
    call |= {"scratch": torch.empty(size, dtype=torch.uint8, device=device), "scratch_bytes": size}
    assert ask(name, "can_implement", call) == ask(name, "run", call) == 0, catalogue.last_error()
    for group, theirs in zip(groups, recorded, strict=True):
        assert_agrees(name, group["d"], theirs["d"])


@pytest.mark.parametrize("name", [name for name in SKUS if name not in UNRECORDED])
def test_agrees_with_the_c_library(name, device):
    cases = [case for case in golden()["cases"] if case["sku"] == name]
    assert cases
    for case in cases:
        (replay_grouped if "groups" in case else replay_dense)(case, device)


@pytest.mark.parametrize("name", UNRECORDED)
def test_agrees_with_the_reference(name, device):
    call = dense_call(name, device, alpha=2.0**-12)
    run_and_check(name, call)
    assert len(call["d"].unique()) > 20
