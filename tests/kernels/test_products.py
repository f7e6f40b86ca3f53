"""Plain and batched products of every kind, on every path, each element against its bound."""

import pytest
import torch

from baracuda_triton.planner import plan_with
from baracuda_triton.problem import ARITHMETIC, device_for
from baracuda_triton.verification import Workload
from tests.support.cases import Family
from tests.support.paths import PATHS, config_for, prepared

from .shapes import for_shapes

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32
EVERY_TERM = {"c": True, "bias": F32, "scales": True}

CASES = [
    ("pointer", Family("f16")),
    ("pointer", Family("bf16", "ragged", layout="rrr", c=True, bias=BF16, activation="gelu")),
    ("pointer", Family("f16", "unaligned", layout="ccc", out_dtype=F32, **EVERY_TERM)),
    (
        "pointer",
        Family("bf16", "ragged", layout="rrr", gated=True, activation="silu", preactivation=True, **EVERY_TERM),
    ),
    ("pointer", Family("tf32", "ragged", c=True, bias=F32, activation="relu")),
    ("pointer", Family("f32_simt", layout="rrr", bias=F32, activation="gelu_tanh")),
    ("pointer", Family("f64", "ragged", c=True, bias=torch.float64, activation="gelu")),
    ("pointer", Family("s8", out_dtype=torch.int8, c=True, bias=I32, activation="silu")),
    ("pointer", Family("u8", "ragged", layout="rrr", out_dtype=torch.uint8, bias=F32, activation="relu")),
    ("pointer", Family("s4", "ragged")),
    ("pointer", Family("u4", out_dtype=BF16, **EVERY_TERM)),
    ("pointer", Family("bin", "ragged")),
    ("pointer", Family("e4m3", scales=True)),
    ("pointer", Family("e5m2*e4m3", "ragged", out_dtype=torch.float8_e4m3fn, c=True)),
    ("one_warp", Family("bf16", layout="crr")),
    ("one_warp", Family("s8", "unaligned")),
    ("swap", Family("bf16", "ragged", gated=True, activation="gelu_tanh", bias=BF16)),
    ("swap", Family("bin")),
    ("swap", Family("bf16*s8", scales=True, bias=BF16)),
    ("swap", Family("f16*s8", "unaligned", layout="rrr")),
    ("swap", Family("f16*e4m3", "ragged", scales=True)),
    ("swap", Family("bf16*e4m3", layout="rrr")),
    ("swap", Family("bf16*e5m2", gated=True)),
    ("swap", Family("bf16*s4", scale_group=128, gated=True, activation="silu")),
    ("swap", Family("f16*u4", "ragged", scale_group=32)),
    ("swap", Family("f16*s4", "unaligned", layout="rrr", scales=True, out_dtype=F32)),
    ("split", Family("f16", "ragged", gated=True, activation="gelu", preactivation=True, **EVERY_TERM)),
    ("split", Family("f64", layout="rrr")),
    ("split", Family("u4", "ragged")),
    ("split", Family("bin", "unaligned")),
    ("swap_split", Family("bf16*u4", scale_group=64)),
    ("swap_split", Family("f16*e5m2")),
    ("pack", Family("bf16", "unaligned", layout="rrr", bias=BF16)),
    ("pack", Family("tf32", layout="rrr")),
    ("pack", Family("f32_simt", "ragged")),
    ("pack", Family("s8", layout="crr", out_dtype=F16, scales=True)),
    ("pack", Family("f32_simt", "ragged", split_f32="split", c=True, bias=F32, activation="silu")),
    ("gemv_row", Family("bf16", bias=BF16, gated=True, activation="silu")),
    ("gemv_row", Family("tf32", "unaligned", layout="rrr")),
    ("gemv_column", Family("f16", "ragged", c=True)),
    ("gemv_column", Family("f64", layout="crr")),
    ("gemv_split", Family("f32_simt", "ragged", layout="crr")),
    ("tma_1", Family("f16", "ragged", layout="crc", c=True)),
    ("tma_1", Family("tf32", layout="rrr", bias=F32, activation="relu")),
    ("tma_1", Family("e4m3*e5m2", "ragged", out_dtype=F32)),
    ("tma_1", Family("u4", "ragged")),
    ("tma_2", Family("bf16", layout="rrr", activation="gelu", preactivation=True, **EVERY_TERM)),
    ("tma_2", Family("f16", "unaligned", gated=True, activation="silu", preactivation=True)),
    ("tma_2", Family("u8", out_dtype=torch.uint8, c=True, bias=I32)),
    ("tma_2", Family("e4m3", scales=True)),
    ("tma_2", Family("s4")),
    ("tma_pack", Family("f32_simt", "ragged", split_f32="split", c=True, bias=F32, activation="silu")),
    ("tma_2", Family("f32_simt", "ragged", layout="crr", c=True, bias=F32, activation="gelu")),
    ("tma_thin", Family("f32_simt", gated=True, activation="silu")),
    ("tma_narrowed", Family("bf16", c=True)),
    ("tma_narrowed", Family("f16", "ragged", gated=True, activation="gelu", preactivation=True, bias=F16)),
    ("tma_swap", Family("f16*e4m3", "ragged", scales=True)),
    ("tma_swap", Family("f16*u4", "ragged", scales=True)),
    ("tma_swap_2", Family("bf16*s8", scales=True, bias=BF16, activation="gelu")),
    ("tma_swap_2", Family("bf16*s4", "ragged", scale_group=64)),
    ("tma_swap_2", Family("tf32", "ragged", layout="rrr")),
    ("tma_swap", Family("bf16", "ragged", bias=BF16, activation="relu")),
    ("tma_swap", Family("e5m2", scales=True, out_dtype=torch.float8_e5m2)),
    ("tma_split", Family("s8", out_dtype=BF16, **EVERY_TERM)),
    ("pack", Family("f32_simt", "unaligned", split_f32="f16x3", layout="crr", gated=True, **EVERY_TERM)),
    ("tma_pack", Family("f32_simt", split_f32="f16x3", layout="rrr", bias=F32, activation="gelu")),
    ("tma_snake", Family("f32_simt", "ragged", bias=F32)),
    ("tma_thin", Family("f32_simt", "unaligned", split_f32="split")),
    ("tma_2", Family("bf16", "unaligned", bias=BF16)),
    ("tma_multicast", Family("bf16", layout="crr", c=True)),
    ("tma_multicast", Family("s8", "unaligned", out_dtype=torch.int8, bias=F32)),
    ("tma_multicast_swap", Family("f16", "ragged", layout="rrr", bias=F16)),
    ("tma_multicast_swap", Family("bf16*s4", scale_group=64)),
    ("tma_cluster_sum", Family("f16", gated=True, activation="silu", preactivation=True, **EVERY_TERM)),
    ("tma_cluster_sum", Family("u8", "ragged")),
    ("tma_cluster_sum_swap", Family("bf16", "ragged", bias=BF16, activation="gelu")),
    ("tma_cluster_sum_swap", Family("bf16*s4", scale_group=128)),
    ("pointer", Family("bf16", "unaligned", derivative=True, gated=True, activation="clamped_swiglu")),
    ("pointer", Family("f16", "ragged", layout="crr", row_sums=True, out_dtype=F32)),
    ("split", Family("f64", derivative=True, activation="gelu", row_sums=True)),
    ("multistage", Family("bf16", layout="rrr", derivative=True, gated=True, activation="silu")),
    ("tma_2", Family("f16", "ragged", layout="rrr", derivative=True, gated=True, activation="quick_gelu")),
    ("tma_pingpong", Family("bf16", layout="rrr", derivative=True, gated=True)),
    ("tma_multicast_swap", Family("bf16", layout="rrr", derivative=True, activation="gelu")),
    ("tma_cluster_sum_swap", Family("bf16", derivative=True, activation="relu")),
    ("tma_narrowed", Family("bf16", "ragged", layout="crr", row_sums=True, out_dtype=F32)),
    ("tma_multicast", Family("bf16", layout="crr", row_sums=True)),
    ("tma_split", Family("f16", layout="crr", row_sums=True)),
    ("tma_swap", Family("bf16", layout="crr", row_sums=True, activation="tanh")),
    ("multistage", Family("bf16", activation="gelu", preactivation=True, gated=True, **EVERY_TERM)),
    ("multistage", Family("f16", "ragged", layout="crc", c=True)),
    ("multistage", Family("u8", out_dtype=torch.uint8, bias=I32)),
    ("multistage", Family("f64", "unaligned", layout="rrr", activation="silu", gated=True)),
    ("multistage_pack", Family("s8", "unaligned", layout="rrr")),
    ("multistage_split", Family("f64", "ragged", c=True)),
    ("tma_pingpong", Family("bf16", gated=True, activation="gelu", **EVERY_TERM)),
    ("tma_pingpong", Family("s8", "ragged", out_dtype=torch.int8, bias=F32, activation="gelu")),
]


@pytest.mark.parametrize(("path", "family"), CASES, ids=str)
@for_shapes
def test_each_element_is_within_its_bound(path, family, shape):
    config = config_for(path, family)
    batch, outer, shared = [(2, 1, ""), (1, 1, ""), (2, 1, "a"), (3, 1, "b"), (2, 2, "")][shape.seed % 5]
    if config.split > 1:
        outer = 1
    if family.features.get("row_sums"):
        batch = outer = 1
    sizes = shape.sizes(family, config)
    problem = family.problem(shape.device, *sizes, batch=batch, outer=outer, gap=shape.gap, shared=shared)
    in_place = problem.c == problem.d and not problem.gated and shape.gap == 1
    Workload(problem, shape.seed, in_place=in_place).check(plan_with(problem, config))


@pytest.mark.parametrize("path", ["pointer", "tma_1"])
def test_only_the_batch_strides_are_unaligned(path):
    family = Family("f16")
    problem = family.problem(device_for(), 80, 48, 96, batch=3)
    operands = {name: getattr(problem, name) for name in "abd"}
    odd = {name: operand._replace(batch_stride=operand.batch_stride + 1) for name, operand in operands.items()}
    workload, plan = prepared(family, path, 80, 48, 96, batch=3, **odd)
    workload.check(plan)


def test_the_cases_cover_every_path_and_pair():
    assert {path for path, _ in CASES} == set(PATHS)
    assert {(family.a_kind, family.b_kind) for _, family in CASES} == set(ARITHMETIC)
