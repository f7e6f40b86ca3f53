import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from baracuda_triton.planner import forget_plans
from baracuda_triton.problem.device import KNOWN_GPUS
from tests.support.mock_gpu import MockGpu

HAS_GPU = torch.cuda.is_available()

# Set before anything reads the tables, and inherited by subprocesses: a developer's own tuning must not matter.
_tables = tempfile.TemporaryDirectory(prefix="baracuda-tables-")
os.environ["BARACUDA_TRITON_TABLES"] = _tables.name
torch.set_num_threads(1)

# On a GPU an example may need a kernel of its own, and compiling one takes seconds: few are run, and none shrunk.
settings.register_profile(
    "seeded",
    max_examples=8 if HAS_GPU else 20,
    phases=[Phase.explicit, Phase.generate, *([] if HAS_GPU else [Phase.shrink])],
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


def pytest_unconfigure():
    _tables.cleanup()


@pytest.fixture(scope="session")
def device():
    """The `torch.device` that the suite runs on: the GPU when there is one."""
    return torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def mock_gpu(request, monkeypatch):
    """A Hopper card, unless the test names another of `KNOWN_GPUS`."""
    forget_plans()
    yield MockGpu(monkeypatch, KNOWN_GPUS[getattr(request, "param", "sm90")])
    forget_plans()
