"""What selection promises for any problem, on cards that need not be present."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baracuda_triton import PlanPreference
from baracuda_triton.kernels.parameters import HeadStart
from baracuda_triton.planning import plan_for
from baracuda_triton.problem import ARITHMETIC, Grouping
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.problem.sides import sides_of
from baracuda_triton.selection import Config, can_run, fit
from baracuda_triton.selection.cost import resident_tiles
from baracuda_triton.selection.shipped_tables import shipped_table
from baracuda_triton.verification import dense_problem
from baracuda_triton.vocabulary.kinds import ArchSku
from baracuda_triton.vocabulary.kinds import ElementKind as Kind
from tests.compile.cases import needs_hopper_kernels

sizes = st.integers(0, 16).flatmap(lambda bits: st.integers(1, 2**bits))


@st.composite
def problems(draw):
    a, b = draw(st.sampled_from(list(ARITHMETIC)))
    groupings = [Grouping.NONE] * 4 + [Grouping.ROWS, Grouping.COLUMNS]
    grouping = draw(st.sampled_from(groupings + [Grouping.DEPTH, Grouping.TABLE] * (b.packing == 1)))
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
    assert fit.shared_memory(problem, plan.config) <= problem.device.shared_memory
    assert allow_sm90a or plan.config.kernel == "pointer"
    assert all(0 < launch.blocks < 2**31 for launch in plan.launches)


@settings(max_examples=300)
@given(problems())
def test_a_prefetch_stays_inside_its_operand(problem):
    owned = {name: side.nbytes for name, side in zip("ab", sides_of(problem), strict=True)}
    for launch in plan_for(problem).launches:
        for head_start in (argument for argument in launch.kernel.arguments if isinstance(argument, HeadStart)):
            assert all(nbytes.value <= owned.get(at.place.slot, 0) for at, nbytes, _ in head_start.spans)


@settings(max_examples=200)
@given(problems(), sizes, st.sampled_from([None, 0]))
def test_a_batch_invariant_config_does_not_depend_on_the_rows(problem, m, limit):
    preference = PlanPreference(max_workspace_bytes=limit, batch_invariant=True)
    assert plan_for(problem, preference).config == plan_for(problem._replace(m=m), preference).config


# The tables are pruned to 12 on the card that they are calibrated on; other counts of SMs draw on a few more tiles.
@pytest.mark.parametrize(("card", "most"), [("sm90", 12), ("sm80", 18), ("sm86", 18), ("sm89", 18)])
def test_a_few_kernels_serve_every_m(card, most):
    plans = (plan_for(dense_problem(KNOWN_GPUS[card], Kind.BF16, Kind.BF16, m, 4096, 4096)) for m in range(1, 4097))
    assert len({launch.kernel for plan in plans for launch in plan.launches}) <= most


@pytest.mark.parametrize("card", ["sm80", "sm90"])
def test_no_block_counts_its_tiles_past_32_bits(card):
    problem = dense_problem(KNOWN_GPUS[card], Kind.F16, Kind.F16, 1, 1, 1, batch=2**31 - 1)
    assert [launch.blocks for launch in plan_for(problem).launches] == [problem.batch]


def test_a_tile_too_large_for_the_card_is_refused():
    config = Config("pointer", 128, 256, 64, warps=8, stages=3)
    large, small = (dense_problem(KNOWN_GPUS[card], Kind.F16, Kind.F16, 1024, 1024, 1024) for card in ("sm80", "sm86"))
    assert can_run(large, config) and not can_run(small, config)


@needs_hopper_kernels
@pytest.mark.parametrize(("m", "n", "k"), [(4096, 50257, 768), (9001, 1767, 1280)])
def test_unaligned_rows_of_d_are_not_stored_beside_a_product(m, n, k):
    problem = dense_problem(KNOWN_GPUS["sm90"], Kind.BF16, Kind.BF16, m, n, k)
    assert resident_tiles(problem, plan_for(problem).config) == 1


@needs_hopper_kernels
def test_a_very_long_k_takes_the_tile_that_rereads_least():
    config = plan_for(dense_problem(KNOWN_GPUS["sm90"], Kind.BF16, Kind.BF16, 512, 512, 327680)).config
    assert config.tile_m * config.tile_n >= 128 * 256


def test_few_tiles_with_a_long_k_are_split():
    problem = dense_problem(KNOWN_GPUS["sm80"], Kind.F16, Kind.F16, 64, 64, 65536, out_dtype=torch.float32)
    assert fit.tile_count(problem, plan_for(problem).config) >= problem.device.sm_count // 2


@pytest.mark.parametrize("arch", ArchSku)
def test_shipped_tiles_print_as_they_are_written(arch):
    for entries in shipped_table(arch).values():
        assert all(Config.parse(str(config)) == config and min(rates) > 0 for config, rates in entries)
