"""Starting while the previous kernel still runs, on Hopper."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .addressing import select_matrix
from .parameters import Matrix, Work

EARLY_BLOCKS = tl.constexpr(528)  # later ones start after the wait anyway


@triton.jit
def await_previous_kernel(spec: tl.constexpr) -> None:
    """Nothing may be read or written before this."""
    if spec.overlap_launch:
        gdc_wait()
        if not spec.experiment & 1:
            gdc_launch_dependents()


@triton.jit
def prefetch_operands(a: Matrix, b: Matrix, work: Work, lanes: tl.tensor, spec: tl.constexpr) -> None:
    """Ask L2 for a tile's first steps. That is safe before the wait: L2 sees whatever is written later."""
    if tl.program_id(0) < EARLY_BLOCKS:
        if work.col == 0:
            view = select_matrix(a, work)
            rows = tl.minimum(work.rows, spec.tile_m)
            _prefetch(view.address, view.row_stride, view.col_stride, work.row, rows, work, lanes, spec.a_along_k, 1, spec)
        if work.row == 0:
            view = select_matrix(b, work)
            cols = tl.minimum(work.cols, spec.tile_width)
            packing: tl.constexpr = spec.b_packing
            _prefetch(view.address, view.col_stride, view.row_stride, work.col, cols, work, lanes, spec.b_along_k, packing, spec)


@triton.jit
def _prefetch(
    address: tl.tensor,
    line_stride: tl.tensor,
    k_stride: tl.tensor,
    first: tl.tensor,
    lines: tl.tensor,
    work: Work,
    lanes: tl.tensor,
    along_k: tl.constexpr,
    packing: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    depth = tl.minimum(work.depth, spec.stages * spec.tile_k * (4 if spec.experiment & 8 else 1)) // packing
    address += first.to(tl.int64) * line_stride + (work.k // packing).to(tl.int64) * k_stride
    size: tl.constexpr = address.dtype.element_ty.primitive_bitwidth // 8
    if along_k:
        starts, nbytes = address + lanes * line_stride, tl.where(lanes < lines, depth * size, 0)
    else:
        starts, nbytes = address + lanes * k_stride, tl.where(lanes < depth, lines * size, 0)
    request: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    tl.inline_asm_elementwise(request, "=r,l,r", [starts, nbytes & -16], tl.int32, is_pure=False, pack=1)
