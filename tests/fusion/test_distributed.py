"""Two real processes, which talk through gloo on the loopback interface."""

import copy
import datetime

import torch
import torch.distributed as dist

import baracuda_triton as bt

from .support import WIDTH, epilogues
from .test_watchers import Block


def run(rank, store):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2,))

    def sharded(*names):
        return lambda model: [fully_shard(model.get_submodule(name), mesh=mesh) for name in (*names, "")][-1]

    torch.manual_seed(0)
    stock, (x, r) = Block().eval(), torch.randn(2, 2, 4, WIDTH)
    (stock(x, r).square().sum() / 2).backward()
    for wrap, steps in [
        (torch.nn.parallel.DistributedDataParallel, {"gelu", "residual"}),
        (sharded(), {"gelu", "residual"}),
        (sharded("mlp"), {"gelu"}),
        (sharded("mlp.up", "mlp.down"), set()),
    ]:
        bt.nn.convert(ours := copy.deepcopy(stock))
        ours.zero_grad()
        wrapped = wrap(ours)
        wrapped(x[rank], r[rank]).square().sum().backward()
        for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
            grad = mine.grad.full_tensor() if hasattr(mine.grad, "full_tensor") else mine.grad
            torch.testing.assert_close(grad, theirs.grad, rtol=1e-4, atol=1e-4)
        bt.nn.convert(ours)  # too late to change anything
        assert epilogues(wrapped, x[rank], r[rank]) == steps
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(run, (tmp_path / "store",), nprocs=2)
