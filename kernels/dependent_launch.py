"""Starting while the previous kernel still runs, on Hopper."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MOST_BLOCKS = tl.constexpr(4096)  # the GPU takes in about 800 signals a microsecond, fewer than tiny blocks send


@triton.jit
def await_previous_kernel(spec: tl.constexpr) -> None:
    """Nothing may be read or written before this. After it, the next kernel may start."""
    if spec.overlap_launch:
        gdc_wait()
        if tl.num_programs(0) <= MOST_BLOCKS:
            gdc_launch_dependents()
