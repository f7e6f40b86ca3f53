"""Past 2^31 elements, 65,535 batches and 10,000 groups; and past the stated limit."""

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.planner import plan_for
from baracuda_triton.problem import Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.reference import assert_within_bound

from . import ON_GPU

pytestmark = pytest.mark.soak


@pytest.fixture
def normal(device):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(2**20 + 200, 24, 2056), (24, 2**20 + 200, 2056), (46400, 46400, 16), (46401, 46403, 17)],
    ids=["a", "b", "d", "unaligned d"],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_31_elements(normal, m, n, k, transposed):
    if not ON_GPU:
        m, n, k = (min(size, 99) for size in (m, n, k))
    a, b = (normal(k, m).T, normal(n, k).T) if transposed else (normal(m, k), normal(k, n))
    d = bt.gemm(a, b, out=torch.full((m, n), torch.nan, dtype=a.dtype, device=a.device))
    assert not d.sum(dtype=torch.float32).isnan()
    rows, columns = (torch.linspace(0, size - 1, min(size, 2000), device=a.device).long() for size in (m, n))
    assert_within_bound(d[rows][:, columns], a[rows], b[:, columns])


def test_more_than_65535_batches(normal):
    batch = 70_000 if ON_GPU else 7
    a, b = normal(batch, 16, 24), normal(batch, 24, 16)
    assert_within_bound(bt.gemm(a, b), a, b)


def test_10000_groups(device, normal):
    count = 10_000 if ON_GPU else 30
    sizes = torch.arange(count, device=device) * 5 % 13
    a, b, bias = normal(int(sizes.sum()), 32), normal(count, 32, 16), normal(count, 16)
    d = bt.grouped_gemm(a, b, sizes.cumsum(0).int(), bias=bias)
    group = torch.repeat_interleave(sizes)
    assert_within_bound(d[:, None], a[:, None], b[group], bias=bias[group, None])


@pytest.mark.parametrize("gpu", ["sm80", "sm90"])
@pytest.mark.parametrize("grown", ["m", "n", "k", "batch"])
@pytest.mark.parametrize("grouping", [Grouping.NONE, Grouping.ROWS], ids=str)
@pytest.mark.parametrize("size", [4096, 4095])
def test_ten_times_the_job_takes_at_most_ten_times_the_workspace(gpu, grown, grouping, size):
    usual = {"m": size, "n": size, "k": size, "batch": 2}
    small, large = (
        plan_for(dense_problem(KNOWN_GPUS[gpu], bt.ElementKind.BF16, bt.ElementKind.BF16, **sizes, grouping=grouping))
        for sizes in (usual, usual | {grown: 10 * usual[grown] - (usual[grown] % 2)})
    )
    assert large.workspace_bytes <= 10 * small.workspace_bytes + 2**26
    assert len(large.launches) <= 4


@pytest.mark.parametrize("shapes", [((2**31, 8), (8, 8)), ((8, 8), (8, 2**31)), ((8, 2**31), (2**31, 8))], ids=str)
def test_a_size_past_the_limit_is_refused_with_nothing_allocated(normal, shapes):
    a, b = (normal(1, 1).expand(shape) for shape in shapes)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"] if ON_GPU else None
    with pytest.raises(bt.NotSupportedError, match=r"2\^31"):
        bt.gemm(a, b)
    if ON_GPU:
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
