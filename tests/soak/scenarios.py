"""What needs a process of its own: `python -m tests.soak.scenarios NAME` raises if the scenario fails."""

import contextlib
import functools
import gc
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.planner import cache
from baracuda_triton.reference import assert_within_bound

from . import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
# Few rows over a long K, which splits; odd sizes, which are packed; and a plain product.
SHAPES = [(16, 64, 8192), (515, 517, 519), (256, 256, 256)] if ON_GPU else [(16, 16, 128), (19, 17, 23), (32, 32, 32)]


def operands(m, n, k, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16) for shape in ((m, k), (k, n))]


def products():
    for shape in SHAPES:
        a, b = operands(*shape)
        assert_within_bound(bt.gemm(a, b), a, b)


def threads():
    start = threading.Barrier(8, timeout=120)

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext():
            inputs = [operands(*SHAPES[(seed + turn) % len(SHAPES)], seed) for turn in range(len(SHAPES))]
            start.wait()
            results = [[bt.gemm(a, b) for a, b in inputs] for _ in range(50 if ON_GPU else 2)]
            for (a, b), repeats in zip(inputs, zip(*results, strict=True), strict=True):
                assert_within_bound(repeats[0], a, b)
                assert (torch.stack(repeats) == repeats[0]).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def first_calls_in_a_graph():
    inputs = [operands(*shape) for shape in SHAPES]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [bt.gemm(a, b) for a, b in inputs]
    for _ in range(5):
        for a, _ in inputs:
            a.normal_()
        graph.replay()
        for result, (a, b) in zip(results, inputs, strict=True):
            assert_within_bound(result, a, b)


def changing_shapes():
    """Each half of the run sees enough new shapes to fill every cache twice, so both reach the same height."""
    for each in cache._caches:
        each.capacity = min(each.capacity, 4096 if ON_GPU else 16)
    calls, repeats = (100_000, 5) if ON_GPU else (400, 5)
    a, b = operands(128, 16 * 320, 64)
    peaks = [[0, 0, 0], [0, 0, 0]]
    for shape in range(calls // repeats):
        # Both halves draw from the same range of sizes, so that they need the same kernels.
        half, index = divmod(shape, calls // repeats // 2)
        left, right = a[: 2 + 2 * (index % 32) + half], b[:, : 16 * (1 + index // 32)]
        for _ in range(repeats):
            bt.gemm(left, right)
        if index % (256 if ON_GPU else 2) == 0:
            gc.collect()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            now = (sys.getallocatedblocks(), resident, torch.cuda.memory_allocated() if ON_GPU else 0)
            peaks[half] = list(map(max, peaks[half], now))
    print("peak Python objects, host bytes and device bytes in each half:", peaks)
    for first, second in zip(*peaks, strict=True):
        assert second <= 1.1 * first  # the caches are sampled near their fullest, not at it


def out_of_memory():
    a, b = (torch.ones(1, 1, dtype=torch.bfloat16, device=DEVICE).expand(shape) for shape in ((2**19, 8), (8, 2**19)))
    with pytest.raises(torch.OutOfMemoryError):
        bt.gemm(a, b)
    products()


def failed_compile():
    call = functools.partial(bt.gemm, *operands(*SHAPES[0]))
    broken = mock.patch(
        "baracuda_triton.runtime.compiler.compile_kernel", side_effect=RuntimeError("the compiler died")
    )
    with broken, pytest.raises(bt.InternalError, match="the compiler died"):
        call()
    products()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
