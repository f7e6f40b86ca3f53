"""One problem for each way through the TMA kernel, at sizes that cross its tiles' edges."""

import pytest
import torch

from baracuda_triton.backends import Config
from baracuda_triton.problem import Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.types import ArchSku
from baracuda_triton.types import ElementKind as Kind

needs_hopper_kernels = pytest.mark.skipif(
    KNOWN_GPUS["sm90"].arch is not ArchSku.SM90A, reason="the process is limited to the sm_80 kernels"
)

BF16 = torch.bfloat16
TWO_GROUPS = "tma 128x256x64, 8 warps, 3 stages"
PINGPONG = "tma 128x128x64, 8 warps, 3 stages, pingpong"
SWAPPED = "tma 224x128x64, 8 warps, 2 stages, swap"
THIN = "tma 16x64x128, 4 warps, 2 stages, swap"

TMA_CASES = {
    "plain": (TWO_GROUPS, Kind.BF16, {}),
    "epilogue with C": (
        TWO_GROUPS,
        Kind.F16,
        {"c": True, "bias": torch.float16, "activation": "gelu", "layout": "rrr"},
    ),
    "ping-pong batches": (PINGPONG, Kind.BF16, {"batch": 2, "layout": "crr", "out_dtype": torch.float32}),
    "odd sizes": (PINGPONG, Kind.BF16, {"n": 133, "k": 203}),
    "swapped": (SWAPPED, Kind.BF16, {"c": True, "bias": BF16}),
    "narrowed": ("tma 128x208x64, 8 warps, 3 stages", Kind.BF16, {"bias": BF16}),
    "narrowed row-major": ("tma 128x160x64, 8 warps, 3 stages", Kind.BF16, {"layout": "rrr", "c": True}),
    "most sums": ("tma 128x192x64, 8 warps, 3 stages, pingpong", Kind.BF16, {"bias": BF16, "activation": "gelu"}),
    "narrowed swapped": ("tma 48x128x256, 8 warps, 3 stages, swap", Kind.S8, {"m": 100, "k": 528}),
    "split": (THIN + ", split 2", Kind.BF16, {"m": 5, "batch": 2, "activation": "relu"}),
    "gated": (
        TWO_GROUPS,
        Kind.BF16,
        {"n": 272, "gated": True, "activation": "silu", "preactivation": True, "bias": BF16},
    ),
    "gated narrowed": ("tma 128x160x64, 8 warps, 3 stages", Kind.BF16, {"n": 368, "gated": True, "activation": "gelu"}),
    "gated row-major": (PINGPONG, Kind.F16, {"n": 272, "gated": True, "layout": "rrr", "c": True}),
    "tf32": ("tma 128x128x32, 8 warps, 4 stages", Kind.F32, {"layout": "rrr"}),
    "tf32 row-major B": ("tma 48x128x32, 8 warps, 4 stages, swap", Kind.F32, {"layout": "rrr"}),
    "s8 weights": ("tma 96x128x64, 8 warps, 3 stages, swap", Kind.BF16, {"b_kind": Kind.S8, "k": 208, "scales": True}),
    "fp8 weights": (THIN, Kind.F16, {"b_kind": Kind.FP8_E4M3, "m": 20, "k": 400}),
    "s4 weights": (THIN + ", split 2", Kind.BF16, {"b_kind": Kind.S4, "m": 20, "k": 384, "scale_group": 128}),
    "f32": ("tma 128x64x16, 4 warps, 3 stages", Kind.F32_STRICT, {"k": 72, "activation": "gelu"}),
    "f32 by lines": ("tma 32x32x32, 8 warps, 2 stages", Kind.F32_STRICT, {"m": 40, "n": 72, "layout": "crr"}),
    "u8": (
        "tma 128x256x128, 8 warps, 2 stages",
        Kind.U8,
        {"k": 208, "n": 272, "out_dtype": torch.uint8, "bias": torch.int32},
    ),
    "s4": ("tma 64x64x128, 4 warps, 2 stages", Kind.S4, {"m": 70, "k": 255}),
    "fp8": ("tma 192x128x128, 8 warps, 2 stages, swap", Kind.FP8_E4M3, {"k": 400, "scales": True}),
    "split f32": (
        "tma 128x128x64, 8 warps, 3 stages, pack",
        Kind.F32_STRICT,
        {"m": 70, "n": 72, "k": 100, "split_f32": "split"},
    ),
    "split f32 by rows": (
        "tma 128x128x64, 8 warps, 3 stages, pack",
        Kind.F32_STRICT,
        {"n": 72, "k": 100, "split_f32": "split", "grouping": Grouping.ROWS, "batch": 3, "c": True},
    ),
    "multicast": ("tma 64x64x64, 4 warps, 3 stages, cluster 2x1x1", Kind.BF16, {"m": 130, "batch": 2}),
    "multicast with C": (
        "tma 128x96x64, 8 warps, 3 stages, cluster 2x2x1",
        Kind.BF16,
        {"m": 264, "c": True, "layout": "crr"},
    ),
    "multicast in turns": (PINGPONG + ", cluster 1x2x1, split 2", Kind.F16, {"layout": "rrr"}),
    "multicast weights": (THIN + ", cluster 1x4x1", Kind.F16, {"b_kind": Kind.FP8_E4M3, "m": 20, "k": 400}),
    "cluster sum": ("tma 128x96x64, 8 warps, 3 stages, cluster 1x1x2", Kind.BF16, {"bias": BF16, "c": True}),
    "cluster sum, empty slices": (THIN + ", cluster 1x1x8", Kind.BF16, {"m": 20, "n": 72, "activation": "gelu"}),
    "cluster sum, gated": (
        "tma 64x128x64, 4 warps, 3 stages, cluster 2x1x4",
        Kind.BF16,
        {"m": 70, "n": 272, "gated": True, "activation": "silu", "preactivation": True},
    ),
    "cluster sum, integers": (
        "tma 64x64x128, 4 warps, 2 stages, cluster 1x1x4",
        Kind.S8,
        {"m": 70, "n": 80, "k": 528, "out_dtype": torch.int8, "scales": True},
    ),
    "C in turns": (PINGPONG, Kind.BF16, {"c": True, "batch": 2, "bias": BF16, "out_dtype": torch.float32}),
    "derivative": (PINGPONG, Kind.BF16, {"layout": "rrr", "derivative": True, "activation": "gelu"}),
    "gated derivative": (SWAPPED, Kind.BF16, {"derivative": True, "gated": True, "activation": "clamped_swiglu"}),
    "row sums": ("tma 128x96x64, 8 warps, 3 stages", Kind.BF16, {"layout": "crr", "row_sums": True}),
    "row sums, split": (PINGPONG + ", cluster 1x2x1, split 2", Kind.F16, {"layout": "crr", "row_sums": True}),
    "siblings": ("tma 64x96x64, 4 warps, 3 stages", Kind.BF16, {"m": 70, "n": 128, "bias": BF16, "parts": (2, 1, 1)}),
    "siblings, cluster sum": (THIN + ", cluster 1x1x2", Kind.BF16, {"m": 9, "n": 64, "parts": (1, 2)}),
    "up apart": (PINGPONG, Kind.BF16, {"n": 288, "bias": BF16, "gated": True, "preactivation": True, "parts": (1, 1)}),
    "f16x3": (
        "tma 128x128x64, 8 warps, 3 stages, pack",
        Kind.F32_STRICT,
        {"m": 70, "n": 72, "k": 100, "split_f32": "f16x3", "layout": "rrr", "bias": torch.float32},
    ),
    "split f32 without parts": (
        "tma 32x64x32, 4 warps, 3 stages",
        Kind.F32_STRICT,
        {"m": 20, "k": 70, "split_f32": "split"},
    ),
    "f32 in snake order": ("tma 128x128x16, 4 warps, 3 stages, pack", Kind.F32_STRICT, {"k": 72}),
    "unaligned rows": (TWO_GROUPS, Kind.BF16, {"n": 301, "bias": BF16}),
    "unaligned bytes": (
        "tma 48x128x128, 8 warps, 3 stages, swap",
        Kind.S8,
        {"m": 70, "n": 141, "k": 272, "out_dtype": torch.int8},
    ),
    "column-major D": (PINGPONG, Kind.BF16, {"layout": "rcc"}),
    "tanh": (THIN, Kind.F16, {"m": 20, "activation": "gelu_tanh"}),
    "exact": (PINGPONG, Kind.S8, {"k": 208, "c": True, "bias": torch.int32, "activation": "relu"}),
    "rows with C": (TWO_GROUPS, Kind.BF16, {"grouping": Grouping.ROWS, "batch": 4, "c": True, "activation": "gelu"}),
    "rows": (PINGPONG, Kind.BF16, {"grouping": Grouping.ROWS, "batch": 4, "bias": BF16}),
    "rows swapped": (THIN, Kind.BF16, {"m": 40, "n": 72, "grouping": Grouping.ROWS, "batch": 4}),
    "columns": (SWAPPED, Kind.BF16, {"grouping": Grouping.COLUMNS, "batch": 3}),
    "depth": (SWAPPED, Kind.BF16, {"grouping": Grouping.DEPTH, "batch": 3, "layout": "crr"}),
    "table": (PINGPONG, Kind.F16, {"grouping": Grouping.POINTER_ARRAY, "batch": 3, "c": True}),
}


def build(device, config, kind, options):
    options = {"m": 200, "n": 264, "k": 264, "b_kind": kind} | options
    parts = options.pop("parts", ())
    batch = {"batch": sum(parts)} if parts and not options.get("gated") else {}
    return dense_problem(device, kind, **options, **batch).replace(parts=parts), Config.parse(config)
