"""Every way through the kernels, by name."""

import pytest

from baracuda_triton.backends import Config
from baracuda_triton.planner import plan_with
from baracuda_triton.problem import device_for
from baracuda_triton.types import ArchSku
from baracuda_triton.verification import Workload

# Here tile_k counts bytes of A.
PATHS = {
    "pointer": Config("pointer", 64, 32, 64, warps=4, stages=3),
    "one_warp": Config("pointer", 16, 16, 64, warps=1, stages=1),
    "swap": Config("pointer", 16, 64, 128, warps=4, stages=3, swap=True),
    "split": Config("pointer", 32, 32, 64, warps=2, stages=2, split=3),
    "swap_split": Config("pointer", 16, 64, 128, warps=4, stages=2, swap=True, split=2),
    "pack": Config("pointer", 64, 32, 64, warps=4, stages=3, pack=True),
    "gemv_row": Config("pointer", 1, 16, 256, warps=4, stages=1, swap=True),
    "gemv_column": Config("pointer", 16, 1, 256, warps=4, stages=1),
    "gemv_split": Config("pointer", 16, 1, 256, warps=4, stages=1, split=2),
    "tma_1": Config("tma", 64, 64, 128, warps=4, stages=3),
    "tma_2": Config("tma", 128, 128, 128, warps=8, stages=3),
    "tma_narrowed": Config("tma", 128, 96, 128, warps=8, stages=3),
    "tma_swap": Config("tma", 16, 64, 128, warps=4, stages=4, swap=True),
    "tma_swap_2": Config("tma", 48, 128, 128, warps=8, stages=3, swap=True),
    "tma_thin": Config("tma", 16, 64, 128, warps=4, stages=3),
    "tma_split": Config("tma", 64, 64, 128, warps=4, stages=2, split=3),
    "tma_multicast": Config("tma", 64, 64, 128, warps=4, stages=3, cluster_m=2, cluster_n=2),
    "tma_multicast_swap": Config("tma", 48, 128, 128, warps=8, stages=5, swap=True, cluster_n=2),
    "tma_cluster_sum": Config("tma", 128, 64, 128, warps=8, stages=3, cluster_k=2),
    "tma_cluster_sum_swap": Config("tma", 16, 64, 256, warps=4, stages=3, swap=True, cluster_k=4),
    "tma_pack": Config("tma", 128, 128, 128, warps=8, stages=3, pack=True),
    "tma_snake": Config("tma", 128, 128, 64, warps=4, stages=3, pack=True),
    "multistage": Config("multistage", 64, 64, 128, warps=4, stages=3),
    "multistage_pack": Config("multistage", 128, 64, 128, warps=8, stages=2, pack=True),
    "multistage_split": Config("multistage", 64, 64, 128, warps=4, stages=4, split=2),
    "tma_pingpong": Config("tma", 64, 128, 128, warps=8, stages=4, pingpong=True),
}


def config_for(path, family):
    """The path's config for a family's types. Skips the test where this machine has no such path."""
    config = PATHS[path]
    if config.kernel == "tma" and device_for().arch is not ArchSku.SM90A:
        pytest.skip("needs Hopper's kernels")
    if config.kernel == "multistage" and device_for().ordinal is None:
        pytest.skip("needs a GPU")
    size = 2 if family.features.get("split_f32") and config.pack else family.a_kind.dtype.itemsize
    packing = family.a_kind.packing if config.kernel == "pointer" else 1
    return config._replace(tile_k=max(16, config.tile_k // size) * packing)


def prepared(family, path, m, n, k, *, batch=1, sizes=None, **changes):
    """A workload of these sizes and its plan. `changes` replaces fields of the problem."""
    problem = family.problem(device_for(), m, n, k, batch=batch).replace(**changes)
    return Workload(problem, sizes=sizes), plan_with(problem, config_for(path, family))


def multiply(family, path, a, b, *, alpha=1.0, beta=1.0, **operands):
    """D for the given values, on the CPU. C, the bias and the scales keep their own types."""
    problem = family.problem(device_for(), a.shape[0], b.shape[1], a.shape[1])
    types = {name: getattr(problem, name)._replace(dtype=values.dtype) for name, values in operands.items()}
    workload, plan = prepared(family, path, problem.m, problem.n, problem.k, **types)
    plan = plan_with(plan.problem.replace(alpha=alpha, beta=beta or 1), plan.config)
    for name, values in {"a": a, "b": b, **operands}.items():
        workload.buffers[name].view.copy_(values)
    workload.alpha, workload.beta = alpha, beta
    workload.run_guarded(plan)
    return workload.buffers["d"].view[0, 0].cpu()
