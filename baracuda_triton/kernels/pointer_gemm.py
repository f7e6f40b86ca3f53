"""The kernels that run on every GPU, and in the interpreter."""

import triton
import triton.language as tl

from .addressing import pointers, select_matrix
from .dependent_launch import admit_next_kernel, await_previous_kernel, await_with, prefetch
from .epilogue import write_results
from .parameters import Epilogue, Extent, HeadStart, Matrix
from .pointer_loop import sum_products, tile_columns
from .schedule import LANES, count_tiles, first_cursor, locate


@triton.jit
def pointer_gemm(
    a: Matrix, b: Matrix, scales: Matrix, extent: Extent, epilogue: Epilogue, head_start: HeadStart, spec: tl.constexpr
) -> None:
    """One tile a block or, if persistent, as many as fall to it."""
    prefetch(head_start)
    lanes = tl.arange(0, LANES)
    cursor = first_cursor()
    if spec.persistent:
        await_previous_kernel(spec)
        admit_next_kernel(spec)
        for tile in tl.range(tl.program_id(0), count_tiles(extent, lanes, spec), tl.num_programs(0)):
            work, cursor = locate(tile, cursor, extent, lanes, spec)
            write_results(sum_products(a, b, scales, extent, work, spec), epilogue, work, spec)
    else:
        work, cursor = locate(tl.program_id(0), cursor, extent, lanes, spec)
        await_with(work, spec)
        admit_next_kernel(spec)
        write_results(sum_products(a, b, scales, extent, work, spec), epilogue, work, spec)


@triton.jit
def finish_sums(
    partials: Matrix, slices: tl.tensor, a: Matrix, b: Matrix, extent: Extent, epilogue: Epilogue, spec: tl.constexpr
) -> None:
    """Add up partial sums in a fixed order, and apply the epilogue.

    Given A and B, it computes from them any sum that came out as NaN: that is how split f32 marks values
    that bf16 parts cannot carry.
    """
    lanes = tl.arange(0, LANES)
    if spec.grouping != "none":
        await_previous_kernel(spec)
        if tl.program_id(0) >= count_tiles(extent, lanes, spec):
            return
    work, _ = locate(tl.program_id(0), first_cursor(), extent, lanes, spec)
    await_with(work, spec)
    admit_next_kernel(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    j, j_inside = tile_columns(work, spec)
    source = pointers(select_matrix(partials, work), work.row, work.col, i, j[None, :])
    inside = (i < work.rows) & j_inside[None, :]
    sums = tl.load(source, mask=inside, other=0)
    if spec.accumulator == "int32":
        sums = sums.to(tl.int64)
    if a is None:
        for first in tl.range(1, slices, 4):
            for offset in tl.static_range(4):  # four loads in flight
                source += partials.outer_stride
                sums += tl.load(source, mask=inside & (first + offset < slices), other=0)
    elif tl.max((sums != sums).to(tl.int32)) > 0:
        sums = tl.where(sums == sums, sums, sum_products(a, b, None, extent, work, spec))
    write_results(sums, epilogue, work, spec)
