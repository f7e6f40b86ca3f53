"""Random shapes, measured in tiles so that they cross tile edges on every path."""

from typing import NamedTuple

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baracuda_triton.problem import device_for

ON_GPU = torch.cuda.is_available()


class Shape(NamedTuple):
    m: int  # hundredths of a tile
    n: int
    k: int
    gap: int = 0
    few_blocks: bool = False  # plan for a GPU of two SMs, so that a persistent block takes many tiles
    seed: int = 0

    def sizes(self, family, config):
        m, n, k = (size * tile // 100 for size, tile in zip(self[:3], config[1:4], strict=True))
        m, n, k = family.fitted(m, n, family.depth_for(config, k * config.split))
        return 1 if config.tile_m == 1 else m, 1 if config.tile_n == 1 else n, k

    @property
    def device(self):
        device = device_for()
        return device._replace(sm_count=2) if self.few_blocks and ON_GPU else device


def for_shapes(test):
    """One shape of several tiles each way, then random ones. A GPU affords more of them, and larger."""
    side, depth = st.integers(1, 520 if ON_GPU else 200), st.integers(1, 1200 if ON_GPU else 260)
    shapes = st.builds(Shape, side, side, depth, st.integers(0, 2), st.booleans(), st.integers(0, 99))
    across_edges = Shape(430, 330, 950, 1, True) if ON_GPU else Shape(130, 130, 230, 1)
    return settings(max_examples=12 if ON_GPU else 6)(example(shape=across_edges)(given(shape=shapes)(test)))
