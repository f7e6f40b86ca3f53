"""What only a new process can measure: `python -m bench.first_use PROBE DEVICE M N K` prints one number."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor

import baracuda_triton as bt


def first_call(x: Tensor, weight: Tensor) -> float:
    """Seconds until the first product is done, with the package imported and the GPU already in use."""
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    result = bt.gemm(x, weight.T)
    synchronize()
    seconds = time.perf_counter() - start
    bt.reference.assert_within_bound(result, x, weight.T)
    return seconds


def kernel_count(x: Tensor, weight: Tensor) -> int:
    """The binaries in a compile cache that was empty, after a product with each number of rows."""
    for rows in range(1, len(x) + 1):
        bt.gemm(x[:rows], weight.T)
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")))


if __name__ == "__main__":
    probe, device, m, n, k = sys.argv[1:]
    operands = [torch.randn(int(rows), int(k), dtype=torch.bfloat16, device=device) for rows in (m, n)]
    print({"first_call": first_call, "kernel_count": kernel_count}[probe](*operands))
