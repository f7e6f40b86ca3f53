"""Every kernel path, with each operand ending where its allocation ends, so that an access past it faults.

compute-sanitizer --error-exitcode 1 python -m tests.soak.sanitize [SHARD SHARDS]
"""

import os
import sys
from unittest import mock

import torch

from baracuda_triton.planner import compile_plans, plan_with
from baracuda_triton.problem import ALIGNMENT, Grouping, device_for
from baracuda_triton.types import ArchSku
from baracuda_triton.verification import Workload, data
from tests.kernels import test_groups, test_products
from tests.support.paths import PATHS, config_for

PAGE = 2 << 20


def ragged_plans():
    device = device_for()
    for path, family in test_products.CASES + test_groups.CASES:
        if PATHS[path].kernel != "tma" or device.arch is ArchSku.SM90A:
            config = config_for(path, family)
            m, n, k = family.fitted(
                config.tile_m + 5, config.tile_n + 5, family.depth_for(config, 2 * config.tile_k + 5)
            )
            m, n = 1 if config.tile_m == 1 else m, 1 if config.tile_n == 1 else n
            batch = 1 if family.features.get("row_sums") else 2 if family.grouping is Grouping.NONE else 3
            yield plan_with(family.problem(device, m, n, k, batch=batch), config)


def main(shard=0, shards=1):
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # read at the first allocation
    spacers = []

    def at_the_end(nbytes, device):
        padded = -(-nbytes // ALIGNMENT) * ALIGNMENT
        pages = torch.empty((padded // PAGE + 1) * PAGE, dtype=torch.uint8, device=device)
        spacers.append(torch.empty(PAGE, dtype=torch.uint8, device=device))
        return pages[len(pages) - padded :][:nbytes]

    plans = list(ragged_plans())[shard::shards]
    compile_plans(plans)
    with mock.patch.object(data, "allocate", at_the_end):
        for plan in plans:
            print(plan.config, plan.problem.a_kind, plan.problem.b_kind, plan.problem.grouping, flush=True)
            workload = Workload(plan.problem, margin=0)
            spacers.clear()  # unmaps the pages between the operands
            workload.run_guarded(plan)
    print(len(plans), "plans ran")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
