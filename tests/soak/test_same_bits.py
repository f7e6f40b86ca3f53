"""Split and grouped paths repeat their bits while another stream competes for the GPU."""

import pytest
import torch

from baracuda_triton.problem import Grouping
from tests.kernels import test_groups, test_products
from tests.support.paths import PATHS, config_for, prepared

from . import ON_GPU

pytestmark = pytest.mark.soak

RUNS = 1000 if ON_GPU else 2
SPLIT = [case for case in test_products.CASES if PATHS[case[0]].split > 1 or case[1].features.get("split_f32")]


@pytest.mark.parametrize(("path", "family"), SPLIT + test_groups.CASES, ids=str)
def test_every_run_gives_the_same_bits(device, path, family):
    config = config_for(path, family)
    m, n, k = (400, 400, 2000) if ON_GPU else (40, 40, 100)
    m, n, k = family.fitted(m, n, family.depth_for(config, k))
    batch = 1 if family.grouping is Grouping.NONE else 5
    workload, plan = prepared(family, path, m, 1 if config.tile_n == 1 else n, k, batch=batch)
    workload.check(plan)
    d = workload.buffers["d"]
    bits = d.view.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[d.view.itemsize])
    first, differences = bits.clone(), torch.zeros_like(bits, dtype=torch.bool)
    rival, load = ON_GPU and torch.cuda.Stream(device), torch.ones(2048, 2048, dtype=torch.bfloat16, device=device)
    for _ in range(RUNS):
        if ON_GPU:
            with torch.cuda.stream(rival):
                load @ load
        d.poison()
        workload.run(plan)
        differences |= bits != first
    if ON_GPU:
        rival.synchronize()
    assert not differences.any()
