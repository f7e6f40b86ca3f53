import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def leave_the_gpu_empty():
    """Other workers and their subprocesses share its memory."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 256 << 20:
        gc.collect()
        torch.cuda.empty_cache()
