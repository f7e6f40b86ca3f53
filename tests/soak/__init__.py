"""Long runs, apart from the quick suite: `pytest -m soak tests/soak -n 16`. Without a GPU they are scaled down."""

import torch

ON_GPU = torch.cuda.is_available()
