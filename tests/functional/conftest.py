import pytest
import torch

from baracuda_triton.functional import eager, list_launch
from baracuda_triton.planner import forget_plans

from .support import Random


@pytest.fixture
def random(device):
    return Random(device)


@pytest.fixture
def host():
    """Random CPU tensors, for logic of the API that would cost a GPU many kernels and teach it nothing."""
    return Random(torch.device("cpu"))


@pytest.fixture
def poisoned(monkeypatch):
    """Results and workspaces begin full of NaN."""

    def allocator(device):
        def allocate(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device.torch_device)
            return tensor.fill_(torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max)

        return allocate

    for module in (eager, list_launch):
        monkeypatch.setattr(module, "allocator", allocator)
    forget_plans()
    yield
    forget_plans()
