"""The kernels that run before and after a main loop: packing an operand, and reducing partial sums."""

import triton
import triton.language as tl

from .addressing import pointers, select_matrix, tile_columns
from .conversions import nibbles_to_bytes, round_to_tf32, widen
from .epilogue import write_results
from .parameters import MAXIMA, S4, U4, Epilogue, Extent, Matrix, View, Work
from .pdl import launch_dependents, wait_for_previous, wait_with
from .pointer import main_loop
from .schedule import LANES, ceil_div, count_tiles, first_cursor, locate

_MAXIMA = tl.constexpr(MAXIMA)


@triton.jit
def pack(
    source: Matrix, target: Matrix, extent: Extent, plane_stride: tl.tensor, scales: Matrix, spec: tl.constexpr
) -> None:
    """Copy an m x n matrix. The target's rows are contiguous, and `extent.k` long with their padding of zeros.

    4-bit values become bytes, and fp8 becomes f16 if the target is not fp8.
    With `plane_stride`, f32 values become three bf16 parts that far apart; with `scales` too, f16x3's.
    """
    work, _ = locate(tl.program_id(0), first_cursor(), extent, None, spec)
    wait_with(work, spec)
    launch_dependents(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    j = tl.arange(0, spec.tile_n)[None, :]
    origin = pointers(select_matrix(source, work), work.row, work.col, i, j)
    values = tl.load(origin, mask=(i < work.rows) & (j < work.cols), other=0, eviction_policy="evict_first")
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
    elif scales is not None:
        _store_f16x3(values, destination, inside, plane_stride, select_matrix(scales, work), work, spec)
    else:
        # Within this range no part, and no product of parts, overflows or underflows. NaN marks the rest.
        size = tl.abs(values)
        values = tl.where((size == 0) | ((size >= 2.0**-50) & (size <= 2.0**48)), values, float("nan"))
        for _ in tl.static_range(3):
            part = values.to(tl.bfloat16)
            tl.store(destination, part, mask=inside)
            values -= part.to(tl.float32)
            destination += plane_stride


@triton.jit
def maxima(source: Matrix, scales: Matrix, extent: Extent, stretch: tl.tensor, spec: tl.constexpr) -> None:
    """The largest finite magnitude in each row's `stretch` of K. A tile's column says which stretch."""
    work, _ = locate(tl.program_id(0), first_cursor(), extent, None, spec)
    wait_with(work, spec)
    launch_dependents(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    ks = tl.arange(0, spec.tile_k)[None, :]
    largest = tl.full((spec.tile_m, spec.tile_k), 0, tl.float32)
    for k in tl.range(work.col * stretch, tl.minimum((work.col + 1) * stretch, extent.k), spec.tile_k):
        origin = pointers(select_matrix(source, work), work.row, k, i, ks)
        size = tl.abs(tl.load(origin, mask=(i < work.rows) & (ks < extent.k - k), other=0))
        largest = tl.where((size > largest) & (size < float("inf")), size, largest)
    target = pointers(select_matrix(scales, work), work.row, work.col + 1, i, 0)
    tl.store(target, tl.max(largest, 1, keep_dims=True), mask=i < work.rows)


@triton.jit
def sum_rows(source: Matrix, target: Matrix, extent: Extent, stretch: tl.tensor, spec: tl.constexpr) -> None:
    """The sum of each row's `stretch` of K. A tile's column says which stretch."""
    work, _ = locate(tl.program_id(0), first_cursor(), extent, None, spec)
    wait_with(work, spec)
    launch_dependents(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    ks = tl.arange(0, spec.tile_k)[None, :]
    total = tl.full((spec.tile_m, spec.tile_k), 0, tl.float64 if spec.accumulator == "fp64" else tl.float32)
    start = work.col * stretch
    for step in tl.range(ceil_div(tl.minimum(stretch, extent.k - start), spec.tile_k)):
        k = start + step * spec.tile_k
        origin = pointers(select_matrix(source, work), work.row, k, i, ks)
        total += tl.load(origin, mask=(i < work.rows) & (ks < extent.k - k), other=0).to(total.dtype)
    sums = tl.sum(total, 1, keep_dims=True).to(target.address.dtype.element_ty)
    tl.store(pointers(select_matrix(target, work), work.row, work.col, i, 0), sums, mask=i < work.rows)


@triton.jit
def _store_f16x3(
    values: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    plane: tl.tensor,
    scales: View,
    work: Work,
    spec: tl.constexpr,
) -> None:
    """Each row is scaled by an even power of two, which brings its largest value to between 2^13 and 2^15."""
    i = tl.arange(0, spec.tile_m)[:, None]
    root = pointers(scales, work.row, work.row * 0, i, 0)
    found = tl.load(
        root + (1 + tl.arange(0, _MAXIMA)[None, :]).to(tl.int64) * scales.col_stride, mask=i < work.rows, other=0
    )
    exponent = (tl.max(found, 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23) - 127
    half = tl.minimum(14 - exponent, 126) >> 1
    tl.store(root, (127 - half << 23).to(tl.float32, bitcast=True), mask=(i < work.rows) & (work.col == 0))
    scaled = values * (127 + 2 * half << 23).to(tl.float32, bitcast=True)
    high = scaled.to(tl.float16).to(tl.float32)
    # A value that is not 0 keeps its sign, which an infinite partner needs.
    high = tl.where((high == 0) & (values != 0), tl.where(values < 0, -(2.0**-24), 2.0**-24), high)
    finite = tl.abs(values) < float("inf")  # the others count once, in the third product
    low, partner = tl.where(finite, scaled - high, 0), tl.where(finite, high, 0)
    tl.store(target, (low if spec.low_first else partner).to(tl.float16), mask=inside)
    tl.store(target + plane, (partner if spec.low_first else low).to(tl.float16), mask=inside)
    tl.store(target + 2 * plane, high.to(tl.float16), mask=inside)


@triton.jit
def reduce(
    partials: Matrix, slices: tl.tensor, a: Matrix, b: Matrix, extent: Extent, epilogue: Epilogue, spec: tl.constexpr
) -> None:
    """Add up partial results in a fixed order, and apply the epilogue.

    Given A and B, it computes from them any element that came out as NaN: that is how split f32 marks values
    that bf16 parts cannot carry.
    """
    lanes = tl.arange(0, LANES)
    if spec.grouping != "none":
        wait_for_previous(spec)
        if tl.program_id(0) >= count_tiles(extent, lanes, spec):
            return
    work, _ = locate(tl.program_id(0), first_cursor(), extent, lanes, spec)
    wait_with(work, spec)
    launch_dependents(spec)
    i = tl.arange(0, spec.tile_m)[:, None]
    j, j_inside = tile_columns(tl.arange(0, spec.tile_n), work, spec)
    source = pointers(select_matrix(partials, work), work.row, work.col, i, j[None, :])
    inside = (i < work.rows) & j_inside[None, :]
    acc = tl.load(source, mask=inside, other=0)
    if spec.accumulator == "int32":
        acc = acc.to(tl.int64)
    if a is None:
        for first in tl.range(1, slices, 4):
            for offset in tl.static_range(4):  # four loads in flight
                source += partials.outer_stride
                acc += tl.load(source, mask=inside & (first + offset < slices), other=0)
    elif tl.max((acc != acc).to(tl.int32)) > 0:
        acc = tl.where(acc == acc, acc, main_loop(a, b, None, extent, work, spec))
    write_results(acc, epilogue, work, spec)
