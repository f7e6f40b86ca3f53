"""`Workload.check` must fail for each way in which a plan can misbehave."""

import pytest
import torch

from baracuda_triton.planner import plan_for
from baracuda_triton.problem import HOST, Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.types import ElementKind as Kind
from baracuda_triton.verification import Workload, uneven_sizes

PROBLEM = dense_problem(HOST, Kind.F16, Kind.F16, 9, 12, 20)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"m": 8}, "outside the bound"),
        ({"k": 19}, "outside the bound"),
        ({"k": 21}, "is nan"),
        ({"m": 10}, "memory outside d"),
    ],
)
def test_a_plan_for_other_sizes_fails(fault, message):
    workload = Workload(PROBLEM)
    workload.check(plan_for(PROBLEM))
    if fault == {"m": 10}:  # a finite extra row, since NaN is what the surroundings already hold
        workload.buffers["a"].view.as_strided((20,), (1,), workload.buffers["a"].view.storage_offset() + 180).zero_()
    with pytest.raises(AssertionError, match=message):
        workload.check(plan_for(PROBLEM.replace(**fault)))


def test_the_seed_decides_the_values():
    first, again, other = (Workload(PROBLEM, seed).buffers["a"].view for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_nbytes_counts_each_operand_once():
    grouped = dense_problem(HOST, Kind.F16, Kind.F16, 18, 8, 16, batch=3, grouping=Grouping.ROWS)
    assert uneven_sizes(18, 3) == [1, 6, 11]
    assert Workload(grouped).nbytes == 2 * (18 * 16 + 3 * 16 * 8 + 18 * 8)


@pytest.mark.parametrize("kind", [Kind.S8, Kind.U8, Kind.S4, Kind.U4], ids=str)
@pytest.mark.parametrize("k", [8, 4096])
def test_integer_results_stay_off_saturation(kind, k):
    out_dtype = torch.int8 if kind in (Kind.S8, Kind.S4) else torch.uint8
    problem = dense_problem(HOST, kind, kind, 32, 32, k, out_dtype=out_dtype, bias=torch.int32)
    low = Workload(problem).expectations["d"].low
    limits = torch.iinfo(out_dtype)
    assert ((low > limits.min) & (low < limits.max)).float().mean() > 0.9
    assert low.unique().numel() > 20
