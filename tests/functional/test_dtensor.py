"""Two real processes, which talk through gloo on the loopback interface."""

import contextlib
import datetime

import pytest
import torch
import torch.distributed as dist

import baracuda_triton as bt

from .support import Random, assert_near, torch_gemm


def check(mesh, expected, collectives=None, function=bt.gemm, **arguments):
    """Each tensor is given as (shape, the dimension to shard or None)."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    host = Random("cpu")
    given = {name: value for name, value in arguments.items() if isinstance(value, tuple)}
    whole = {name: host(*shape, dtype=torch.float64, grad=True) for name, (shape, _) in given.items()}
    parts = {
        name: distribute_tensor(whole[name].detach(), mesh, [Replicate() if dim is None else Shard(dim)])
        for name, (_, dim) in given.items()
    }
    communication = CommDebugMode()
    with contextlib.nullcontext() if collectives is None else communication:
        result = function(**arguments | {name: x.requires_grad_() for name, x in parts.items()})
    assert expected is None or result.placements == (expected,), result.placements
    counts = [str(name).split(".")[-1] for name, count in communication.get_comm_counts().items() for _ in range(count)]
    assert collectives is None or counts == collectives, counts

    result, exact = result.full_tensor(), torch_gemm(**arguments | whole)
    assert_near(result, exact)
    for y in (result, exact):
        y.backward(exact.detach())
    for name in given:
        assert_near(parts[name].grad.full_tensor(), whole[name].grad)


def run(rank, store):
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2,))
    bias, gelu = ((6,), None), {"activation": "gelu"}

    compiled = torch.compile(bt.gemm, fullgraph=True, backend="aot_eager")  # first, before any rule is registered
    check(mesh, Replicate(), function=compiled, a=((4, 8), 1), b=((8, 6), 0), bias=bias, **gelu)
    check(mesh, Shard(0), [], a=((4, 3, 8), 0), b=((4, 8, 6), 0), bias=bias, **gelu)
    check(mesh, Shard(0), [], a=((4, 3, 8), 0), b=((8, 6), None), bias=bias, activation="silu", gated=True)
    check(mesh, Shard(0), [], a=((5, 8), 0), b=((8, 6), None), c=((5, 6), 0), activation="relu")
    check(mesh, Shard(2), [], a=((2, 3, 8), None), b=((8, 6), 1), bias=((6,), 0), **gelu)
    check(mesh, Partial(), [], a=((4, 8), 1), b=((8, 6), 0), alpha=2.0)
    check(mesh, Replicate(), ["all_reduce"], a=((4, 8), 1), b=((8, 6), 0), bias=bias, **gelu)
    check(mesh, Replicate(), ["all_reduce"], a=((2, 4, 8), 2), b=((8, 6), 0), c=((4, 6), None), beta=2.0, gated=True)
    check(mesh, None, a=((4, 8), None), b=((8, 6), 1), bias=((6,), 0), activation="silu", gated=True)

    host = Random("cpu")
    a, b, offs = host(8, 4), host(2, 4, 6), host.offsets(3, 7)
    for places in ((Replicate(), Shard(2)), (Shard(0), Shard(0))):
        parts = (distribute_tensor(x, mesh, [p]) for x, p in zip((a, b, offs), (*places, Replicate()), strict=True))
        assert_near(bt.grouped_gemm(*parts).full_tensor(), bt.grouped_gemm(a, b, offs))
    with pytest.raises(bt.InvalidProblemError, match="b is a plain tensor"):
        bt.gemm(distribute_tensor(a, mesh, [Shard(0)]), b[0])
    dist.destroy_process_group()


def test_batch_column_and_row_parallel_products(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run, (tmp_path / "store",), nprocs=2)
