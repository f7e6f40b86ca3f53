"""Every path compiles for the cards that run it, with the intended instruction, and fits their shared memory."""

import re

import pytest
import torch
import triton

from baracuda_triton import NotSupportedError
from baracuda_triton.backends import BACKENDS, Config
from baracuda_triton.backends.lowering import runnable_loop
from baracuda_triton.planner import plan_for, plan_with
from baracuda_triton.problem import Device, Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.runtime.binaries import key_of
from baracuda_triton.runtime.compiler import compile_kernel
from baracuda_triton.runtime.cuda import parameter_sizes
from baracuda_triton.types import ElementKind as Kind

from .cases import TMA_CASES, build, needs_hopper_kernels

# With a GPU, the rest of the suite compiles these paths and runs them too.
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")

MMA = r"mma\.sync\S*\."
WGMMA = r"wgmma\.mma_async\S*\."
FUSED = {"bias": torch.float32, "activation": "gelu"}

# name: operands, options, and the instruction of a large product on sm_80 and on sm_90.
PRODUCTS = {
    "bf16": (Kind.BF16, Kind.BF16, FUSED | {"c": True}, MMA + "bf16.bf16", WGMMA + "bf16.bf16"),
    "f16 gated": (Kind.F16, Kind.F16, {"layout": "rrr", "gated": True}, MMA + "f16.f16", WGMMA + "f16.f16"),
    "f16 odd": (Kind.F16, Kind.F16, {"n": 2049, "k": 2047}, MMA + "f16.f16", WGMMA + "f16.f16"),
    "tf32": (Kind.F32, Kind.F32, {"layout": "rrr"}, MMA + "tf32.tf32", WGMMA + "tf32.tf32"),
    "f32": (Kind.F32_STRICT, Kind.F32_STRICT, {}, r"fma\.rn\.f32", r"fma\.rn\.f32"),
    "split f32": (Kind.F32_STRICT, Kind.F32_STRICT, {"split_f32": "split"}, MMA + "bf16.bf16", WGMMA + "bf16.bf16"),
    "f16x3": (Kind.F32_STRICT, Kind.F32_STRICT, {"split_f32": "f16x3"}, MMA + "f16.f16", WGMMA + "f16.f16"),
    "f64": (Kind.F64, Kind.F64, {"activation": "silu"}, MMA + "f64.f64", MMA + "f64.f64"),
    "s8": (Kind.S8, Kind.S8, FUSED | {"out_dtype": torch.int8}, MMA + "s8.s8", WGMMA + "s8.s8"),
    "u8": (Kind.U8, Kind.U8, {}, MMA + "u8.u8", WGMMA + "u8.u8"),
    "u8 long": (Kind.U8, Kind.U8, {"k": 40000, "grouping": Grouping.ROWS}, MMA + "u8.u8", r"mma\S*\.u8\.u8"),
    "s4": (Kind.S4, Kind.S4, {}, MMA + "s4.s4", WGMMA + "s8.s8"),
    "u4 thin": (Kind.U4, Kind.U4, {"m": 16}, MMA + "u4.u4", MMA + "s8.s8"),
    "1-bit": (Kind.BIN, Kind.BIN, {"k": 4093}, MMA + r"b1\.b1\.s32\.xor", MMA + r"b1\.b1\.s32\.and"),
    "fp8": (Kind.FP8_E4M3, Kind.FP8_E5M2, {"out_dtype": torch.float8_e4m3fn}, MMA + "f16.f16", WGMMA + "e[45]m"),
    "s8 weights": (Kind.BF16, Kind.S8, {"m": 16, "scales": True}, MMA + "bf16.bf16", r"mma\S*\.bf16\.bf16"),
    "fp8 weights": (Kind.F16, Kind.FP8_E4M3, {}, MMA + "f16.f16", WGMMA + "f16.f16"),
    "s4 weights": (Kind.BF16, Kind.S4, {"scale_group": 64}, MMA + "bf16.bf16", WGMMA + "bf16.bf16"),
    "long K": (Kind.BF16, Kind.BF16, {"m": 16, "n": 64, "k": 32768}, MMA + "bf16.bf16", r"mma\S*\.bf16\.bf16"),
    "fp8 table": (Kind.FP8_E4M3, Kind.FP8_E4M3, {"grouping": Grouping.POINTER_ARRAY}, MMA + "f16.f16", r"mma\S*\.e4m3"),
    "GEMV": (Kind.F32_STRICT, Kind.F32_STRICT, {"m": 1}, r"fma\.rn\.f32", r"fma\.rn\.f32"),
    **{
        f"groups by {grouping}": (
            Kind.BF16,
            Kind.BF16,
            {"grouping": grouping, "batch": 4},
            MMA + "bf16",
            WGMMA + "bf16",
        )
        for grouping in Grouping
    },
}
NEWER_GPU = Device("sm_120 GPU", 120, 170, 101376)


def compiled_ptx(plan):
    texts = []
    for launch in plan.launches:
        binary, ptx = compile_kernel(launch.kernel, key_of(launch.kernel))
        assert binary.parameter_sizes == parameter_sizes(launch.kernel)
        assert binary.shared_memory <= plan.problem.device.shared_memory
        if launch.kernel.function.name in ("tma_gemm", "multistage_gemm") and not plan.problem.split_f32:
            loop = runnable_loop(plan.problem, plan.config)
            assert binary.shared_memory <= BACKENDS[plan.config.kernel].shared_memory(loop)
        texts.append(ptx)
    return "\n".join(texts)


def large_plan(device, name):
    a, b, options, *_ = PRODUCTS[name]
    return plan_for(dense_problem(device, a, b, **{"m": 4096, "n": 4096, "k": 4096} | options))


@pytest.mark.parametrize("name", PRODUCTS)
def test_sm80(name):
    ptx = compiled_ptx(large_plan(KNOWN_GPUS["sm80"], name))
    assert re.search(PRODUCTS[name][3], ptx)
    assert "cp.async.cg" in ptx and "wgmma" not in ptx


@needs_hopper_kernels
@pytest.mark.parametrize("name", PRODUCTS)
def test_sm90(name):
    assert re.search(PRODUCTS[name][4], compiled_ptx(large_plan(KNOWN_GPUS["sm90"], name)))


@pytest.mark.parametrize("device", [KNOWN_GPUS["sm86"], KNOWN_GPUS["sm89"], NEWER_GPU], ids=lambda device: device.name)
@pytest.mark.parametrize("name", ["bf16", "u8", "tf32", "f64", "fp8", "1-bit", "s4 weights", "long K"])
def test_cards_with_less_shared_memory(device, name):
    has_tensor_cores = name != "f64" or device is NEWER_GPU
    assert ("mma.sync" if has_tensor_cores else "fma.rn.f64") in compiled_ptx(large_plan(device, name))


@needs_hopper_kernels
@pytest.mark.parametrize("name", TMA_CASES)
def test_tma_paths(name):
    problem, config = build(KNOWN_GPUS["sm90"], *TMA_CASES[name])
    ptx = compiled_ptx(plan_with(problem, config))
    assert "cp.async.bulk.tensor" in ptx
    if problem.a_kind is Kind.F32_STRICT and not (problem.split_f32 and config.pack):
        assert "mma.sync" not in ptx and "wgmma" not in ptx
    else:
        assert f"wgmma.mma_async.sync.aligned.m64n{config.mma_shape[1]}k" in ptx


@pytest.mark.parametrize(
    ("gpu", "config", "kind", "options", "instruction"),
    [
        ("sm80", "128x256x64, 8 warps, 3 stages", Kind.BF16, {"layout": "crr", "c": True}, "m16n8k16"),
        ("sm86", "64x128x32, 4 warps, 4 stages, split 2", Kind.F16, {"batch": 2}, "m16n8k16"),
        ("sm80", "128x128x128, 4 warps, 3 stages", Kind.U8, {"k": 272, "grouping": Grouping.ROWS}, "m16n8k32.*u8.u8"),
        ("sm80", "64x64x16, 4 warps, 4 stages", Kind.F64, {"k": 263}, "m8n8k4"),
        pytest.param("sm90", "128x128x16, 8 warps, 4 stages", Kind.F64, {}, "m16n8k", marks=needs_hopper_kernels),
    ],
)
def test_multistage_paths(gpu, config, kind, options, instruction):
    """Triton's own f64 instruction changes with its version, and the smaller one has half the speed on Hopper."""
    ptx = compiled_ptx(plan_with(*build(KNOWN_GPUS[gpu], f"multistage {config}", kind, options)))
    assert re.search(r"mma\.sync\.aligned\." + instruction, ptx) and "cp.async" in ptx


@needs_hopper_kernels
@pytest.mark.parametrize(("m", "streams"), [(4096, False), (16384, True)])
def test_only_a_result_far_larger_than_l2_is_stored_to_leave_it_first(m, streams):
    ptx = compiled_ptx(plan_for(dense_problem(KNOWN_GPUS["sm90"], Kind.BF16, Kind.BF16, m, 4096, 4096)))
    assert ("bulk_group.L2::cache_hint" in ptx) == streams


def test_f32_never_reaches_a_tensor_core():
    problem = dense_problem(KNOWN_GPUS["sm80"], Kind.F32_STRICT, Kind.F32_STRICT, 256, 256, 256)
    assert "mma" not in compiled_ptx(plan_with(problem, Config("pointer", 64, 64, 16, warps=4, stages=2)))


@pytest.mark.parametrize("capability", [100, 120])
def test_newer_cards_keep_fp8_and_take_one_product_for_bits(capability):
    device = NEWER_GPU._replace(capability=capability)
    assert re.search(MMA + "e[45]m", compiled_ptx(large_plan(device, "fp8")))
    bits = compiled_ptx(large_plan(device, "1-bit"))
    assert "xor.popc" in bits and "and.popc" not in bits


def test_sm_110_compiles_or_names_the_triton_that_it_needs():
    plan = large_plan(NEWER_GPU._replace(capability=110), "bf16")
    if triton.__version__.startswith("3.6."):
        with pytest.raises(NotSupportedError, match=r"sm_110.*Triton 3\.6"):
            compiled_ptx(plan)
    else:
        assert "mma.sync" in compiled_ptx(plan)
