"""Copying an operand into the layout and type that a main loop reads fastest."""

import triton
import triton.language as tl

from .addressing import pointers, select_matrix
from .conversions import nibbles_to_bytes, round_to_tf32, widen
from .dependent_launch import admit_next_kernel, await_with
from .parameters import S4, U4, Extent, Matrix
from .schedule import first_cursor, locate


@triton.jit
def pack(source: Matrix, target: Matrix, extent: Extent, plane_stride: tl.tensor, spec: tl.constexpr) -> None:
    """Copy an m x n matrix. The target's rows are contiguous, and `extent.k` long with their padding of zeros.

    4-bit values become bytes, and fp8 becomes f16 if the target is not fp8.
    With `plane_stride`, f32 values become three bf16 parts that far apart.
    """
    work, _ = locate(tl.program_id(0), first_cursor(), extent, None, spec)
    await_with(work, spec)
    admit_next_kernel(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    j = tl.arange(0, spec.tile_n)[None, :]
    origin = pointers(select_matrix(source, work), work.row, work.col, i, j)
    values = tl.load(origin, mask=(i < work.rows) & (j < work.cols), other=0)
    if source.coding == S4 or source.coding == U4:
        values = nibbles_to_bytes(values, source.coding)
    elif source.coding != target.coding:
        values = widen(values, source.coding, tl.float16, False)
    if spec.round_tf32:
        values = round_to_tf32(values)

    destination = pointers(select_matrix(target, work), work.row, work.col, i, j)
    inside = (i < work.rows) & (j < extent.k - work.col)
    if plane_stride is None:
        tl.store(destination, values, mask=inside)
    else:
        # Within this range no part, and no product of parts, overflows or underflows. NaN marks the rest.
        size = tl.abs(values)
        values = tl.where((size == 0) | ((size >= 2.0**-50) & (size <= 2.0**48)), values, float("nan"))
        for _ in tl.static_range(3):
            part = values.to(tl.bfloat16)
            tl.store(destination, part, mask=inside)
            values -= part.to(tl.float32)
            destination += plane_stride
