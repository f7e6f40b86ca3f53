"""What selection promises for any problem, on cards that need not be present."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baracuda_triton import PlanPreference
from baracuda_triton.backends import Config, can_run
from baracuda_triton.backends.config import tile_count
from baracuda_triton.backends.staging import multiplicands
from baracuda_triton.kernels.parameters import Pdl
from baracuda_triton.planner import plan_for
from baracuda_triton.problem import ARITHMETIC, Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.types import ElementKind as Kind

sizes = st.integers(0, 16).flatmap(lambda bits: st.integers(1, 2**bits))


@st.composite
def problems(draw):
    a, b = draw(st.sampled_from(list(ARITHMETIC)))
    groupings = [Grouping.NONE] * 4 + [Grouping.ROWS, Grouping.COLUMNS]
    grouping = draw(st.sampled_from(groupings + [Grouping.DEPTH, Grouping.POINTER_ARRAY] * (b.packing == 1)))
    return dense_problem(
        draw(st.sampled_from(list(KNOWN_GPUS.values()))),
        a,
        b,
        draw(sizes),
        2 * draw(sizes),
        draw(sizes) - 1,
        layout=draw(st.sampled_from(["rcr", "rrr", "crr", "ccc"])),
        batch=draw(st.sampled_from([1, 1, 3, 200])),
        gated=a is not Kind.BIN and grouping is not Grouping.COLUMNS and draw(st.booleans()),
        split_f32=a is Kind.F32_STRICT and draw(st.booleans()),
        grouping=grouping,
    )


@settings(max_examples=500)
@given(problems(), st.sampled_from([None, 0, 1 << 20]), st.booleans(), st.booleans())
def test_every_problem_has_a_plan_within_its_limits(problem, limit, allow_sm90a, invariant):
    plan = plan_for(problem, PlanPreference(limit, allow_sm90a, invariant))
    count = problem.batch * (
        problem.m * problem.k * problem.a.dtype.itemsize + problem.k * problem.n * problem.b.dtype.itemsize
    )
    count += problem.batch * problem.m * problem.n * problem.d.dtype.itemsize
    assert plan.workspace_bytes <= ((64 << 20) + 2 * count if limit is None else limit)
    assert can_run(problem, plan.config)
    assert allow_sm90a or plan.config.kernel != "tma"
    assert all(0 < launch.blocks < 2**31 for launch in plan.launches)


@settings(max_examples=300)
@given(problems())
def test_a_prefetch_stays_inside_its_operand(problem):
    owned = {x.name: x.nbytes for x in multiplicands(problem)}
    for launch in plan_for(problem).launches:
        for pdl in (argument for argument in launch.kernel.arguments if isinstance(argument, Pdl)):
            assert all(nbytes.value <= owned.get(at.place.slot, 0) for at, nbytes, _ in pdl.spans)


@settings(max_examples=200)
@given(problems(), sizes, st.sampled_from([None, 0]))
def test_a_batch_invariant_config_does_not_depend_on_the_rows(problem, m, limit):
    preference = PlanPreference(max_workspace_bytes=limit, batch_invariant=True)
    assert plan_for(problem, preference).config == plan_for(problem.replace(m=m), preference).config


@pytest.mark.parametrize(
    ("card", "n", "k", "most"),
    [("sm90", 4096, 4096, 12), ("sm90", 768, 3072, 12), *((card, 4096, 4096, 16) for card in ("sm80", "sm86", "sm89"))],
)
def test_a_few_kernels_serve_every_m(card, n, k, most):
    plans = (plan_for(dense_problem(KNOWN_GPUS[card], Kind.BF16, Kind.BF16, m, n, k)) for m in range(1, 4097))
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= most


@pytest.mark.parametrize("card", ["sm80", "sm86"])
def test_a_choice_that_is_shared_along_k_can_run_a_ragged_k(card):
    for size, k in itertools.product(range(4096, 12000, 1024), range(201, 1400, 200)):
        for sizes, layout in (((size, 1, k), "crr"), ((1, size, k), "rrr")):
            problem = dense_problem(KNOWN_GPUS[card], Kind.BF16, Kind.BF16, *sizes, layout=layout)
            assert can_run(problem, plan_for(problem).config)


def test_one_row_by_a_row_major_b_keeps_the_batch_invariant_config_under_a_limit():
    preference = PlanPreference(1 << 20, batch_invariant=True)
    one, two = (dense_problem(KNOWN_GPUS["sm80"], Kind.BF16, Kind.BF16, m, 4096, 4096, layout="rrr") for m in (1, 2))
    assert plan_for(one, preference).config == plan_for(two, preference).config


@pytest.mark.parametrize("card", ["sm80", "sm90"])
def test_no_block_counts_its_tiles_past_32_bits(card):
    problem = dense_problem(KNOWN_GPUS[card], Kind.F16, Kind.F16, 1, 1, 1, batch=2**31 - 1)
    assert [launch.blocks for launch in plan_for(problem).launches] == [problem.batch]


def test_a_tile_too_large_for_the_card_is_refused():
    config = Config("pointer", 128, 256, 64, warps=8, stages=3)
    large, small = (dense_problem(KNOWN_GPUS[card], Kind.F16, Kind.F16, 1024, 1024, 1024) for card in ("sm80", "sm86"))
    assert can_run(large, config) and not can_run(small, config)


def test_few_tiles_with_a_long_k_are_split():
    problem = dense_problem(KNOWN_GPUS["sm80"], Kind.F16, Kind.F16, 64, 64, 65536, out_dtype=torch.float32)
    assert tile_count(problem, plan_for(problem).config) >= problem.device.sm_count // 2
