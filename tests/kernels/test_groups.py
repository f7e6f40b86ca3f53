"""Uneven groups, whose sizes only the device knows."""

import random

import pytest
import torch

from baracuda_triton.planner import plan_with
from baracuda_triton.problem import Grouping
from baracuda_triton.verification import Workload
from tests.support.cases import Family, group_sizes
from tests.support.paths import config_for, prepared

from .shapes import for_shapes

ROWS, COLUMNS, DEPTH, TABLE = Grouping.ROWS, Grouping.COLUMNS, Grouping.DEPTH, Grouping.POINTER_ARRAY
BF16 = torch.bfloat16

BY_OFFSETS = [
    ("pointer", Family("bf16", grouping=ROWS, bias=BF16, activation="gelu", gated=True, preactivation=True)),
    ("pointer", Family("f16", "ragged", grouping=COLUMNS, layout="rrr", bias=BF16, c=True)),
    ("pointer", Family("bf16", grouping=DEPTH, layout="crr")),
    ("tma_2", Family("bf16", grouping=ROWS, bias=BF16, activation="gelu", gated=True, preactivation=True)),
    ("tma_1", Family("f16", grouping=COLUMNS, bias=BF16, c=True)),
    ("tma_2", Family("bf16", grouping=DEPTH, layout="crr")),
]
CASES = [
    *BY_OFFSETS,
    ("pointer", Family("s8", "ragged", grouping=ROWS, out_dtype=BF16, scales=True, c=True)),
    ("pointer", Family("f32_simt", "unaligned", grouping=DEPTH, bias=BF16)),
    ("pointer", Family("f16", grouping=TABLE, c=True)),
    ("pointer", Family("s8", "unaligned", grouping=TABLE, layout="rrr", out_dtype=BF16, scales=True, bias=BF16)),
    ("swap", Family("bf16*s4", grouping=ROWS, scale_group=32)),
    ("pack", Family("tf32", "unaligned", grouping=ROWS, layout="rrr")),
    ("tma_1", Family("f16", grouping=TABLE, c=True)),
    ("tma_swap", Family("e4m3", "ragged", grouping=ROWS, scales=True)),
    ("tma_swap_2", Family("bf16*s4", grouping=ROWS, scale_group=64)),
    ("tma_swap_2", Family("bf16", grouping=TABLE, out_dtype=torch.float32)),
    ("tma_2", Family("bf16", grouping=TABLE, gated=True, activation="gelu", bias=BF16)),
    ("tma_thin", Family("f32_simt", grouping=DEPTH, layout="crr")),
    ("pack", Family("f32_simt", grouping=ROWS, layout="rrr", split_f32="f16x3", c=True)),
    ("tma_pack", Family("f32_simt", grouping=COLUMNS, split_f32="f16x3", bias=BF16)),
    ("multistage", Family("bf16", grouping=ROWS, layout="rrr", gated=True, activation="silu")),
    ("multistage", Family("f16", grouping=TABLE, c=True)),
    ("multistage", Family("f64", "unaligned", grouping=TABLE)),
    ("multistage", Family("bf16", grouping=DEPTH, layout="crr")),
    ("tma_pingpong", Family("f16", grouping=ROWS, layout="rrr")),
    ("tma_pingpong", Family("bf16", grouping=TABLE)),
]


@pytest.mark.parametrize(("path", "family"), CASES, ids=str)
@for_shapes
def test_groups_with_empty_ones_and_a_tail(path, family, shape):
    config = config_for(path, family)
    problem = family.problem(shape.device, *shape.sizes(family, config), batch=4, gap=shape.gap)
    sizes = group_sizes(family, problem, random.Random(shape.seed))
    Workload(problem, shape.seed, sizes=sizes).check(plan_with(problem, config))


@pytest.mark.parametrize(("path", "family"), [BY_OFFSETS[0], BY_OFFSETS[3]], ids=str)
def test_more_groups_than_one_search_step_covers(path, family):
    sizes = [{0: 3, 255: 70, 256: 1, 599: 9}.get(group, 0) for group in range(600)]
    workload, plan = prepared(family, path, 96, 32, 16, batch=600, sizes=sizes)
    workload.check(plan)


@pytest.mark.parametrize("ends", [[40, 8, 24], [-5, 2**31 - 1, -(2**31)], [16, 49, 1000]], ids=str)
@pytest.mark.parametrize(("path", "family"), BY_OFFSETS, ids=str)
def test_bad_offsets_stay_inside_the_tensors(path, family, ends):
    workload, plan = prepared(family, path, *family.fitted(48, 32, 48), batch=3)
    for name in ("a", "b", "c", "bias"):
        if name in workload.buffers:
            workload.buffers[name].view.fill_(1)
    workload.groups.copy_(torch.tensor(ends))
    workload.run_guarded(plan)
    # Everything around the operands is NaN, and so is any element left unwritten.
    assert workload.buffers["d"].view.isfinite().all()
