"""Programmatic dependent launch (PDL): on Hopper, a kernel starts while the previous one still runs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .parameters import Pdl, Work

MOST_BLOCKS = tl.constexpr(4096)  # the GPU takes in about 800 signals a microsecond, fewer than tiny blocks send
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; .reg .b32 thread; mov.b32 thread, %tid.x; setp.eq.s32 p, thread, $3; "
    "setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def prefetch(pdl: Pdl, thread: tl.constexpr) -> None:
    """Ask L2 for this block's share of each span. That is safe before the wait: L2 sees whatever is written later."""
    if pdl is not None:
        for index in tl.static_range(len(pdl.spans)):
            address, nbytes, share = pdl.spans[index]
            start = tl.minimum(tl.program_id(0), MOST_BLOCKS) * share
            wanted = tl.where(pdl.overlaps != 0, nbytes, 0) if index < 2 else nbytes
            request = [address + start, tl.minimum(share, wanted - start), thread]
            tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r", request, tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_for_previous(spec: tl.constexpr) -> None:
    """The PDL wait: nothing may be read or written before it."""
    if spec.pdl:
        gdc_wait()


@triton.jit
def launch_dependents(spec: tl.constexpr) -> None:
    """Once every block has said so, the next kernel may start."""
    if spec.pdl and tl.num_programs(0) <= MOST_BLOCKS:
        gdc_launch_dependents()


@triton.jit
def wait_with(work: Work, spec: tl.constexpr) -> None:
    """Wait, with the tile already found. The test always holds: it keeps the compiler from finding it afterwards."""
    if spec.pdl and (work.outer | work.batch | work.row | work.col) >= 0:
        wait_for_previous(spec)
