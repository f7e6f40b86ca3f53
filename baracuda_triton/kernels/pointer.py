"""The pointer backend's kernel: `cp.async` into `mma.sync`, or into `wgmma` on Hopper."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .addressing import pointers, select_matrix, tile_columns, tile_lines, up_distance, with_up_half
from .conversions import as_fp8, round_to_tf32, unpack_nibbles, widen
from .epilogue import write_results
from .parameters import S4, U4, Epilogue, Extent, Matrix, Pdl, View, Work
from .pdl import launch_dependents, prefetch, wait_for_previous, wait_with
from .schedule import LANES, ceil_div, count_tiles, first_cursor, locate


@triton.jit
def pointer_gemm(
    a: Matrix, b: Matrix, scales: Matrix, extent: Extent, epilogue: Epilogue, pdl: Pdl, spec: tl.constexpr
) -> None:
    """One tile a block or, if persistent, as many as fall to it."""
    prefetch(pdl, 0)
    lanes = tl.arange(0, LANES)
    cursor = first_cursor()
    if spec.persistent:
        wait_for_previous(spec)
        launch_dependents(spec)
        for tile in tl.range(tl.program_id(0), count_tiles(extent, lanes, spec), tl.num_programs(0)):
            work, cursor = locate(tile, cursor, extent, lanes, spec)
            write_results(main_loop(a, b, scales, extent, work, spec), epilogue, work, spec)
    else:
        work, cursor = locate(tl.program_id(0), cursor, extent, lanes, spec)
        wait_with(work, spec)
        launch_dependents(spec)
        write_results(main_loop(a, b, scales, extent, work, spec), epilogue, work, spec)


class Inputs(NamedTuple):
    a: Any
    b: Any  # transposed, so that its columns are K as A's are
    to_up: Any  # see `up_distance`


@triton.jit
def main_loop(a: Matrix, b: Matrix, scales: Matrix, extent: Extent, work: Work, spec: tl.constexpr) -> tl.tensor:
    """A tile of A @ B. `scales`, if given, has a row for each `tile_k` values of K."""
    b_view = select_matrix(b, work)
    b_across = View(b_view.address, b_view.col_stride, b_view.row_stride)
    inputs = Inputs(select_matrix(a, work), b_across, up_distance(b) if spec.up_apart else 0)
    if spec.exact_depth:
        total = tl.full((spec.tile_m, spec.tile_n), 0, tl.int64)
        for run in tl.range(ceil_div(work.depth, spec.exact_depth)):
            start = run * spec.exact_depth
            depth = tl.minimum(work.depth - start, spec.exact_depth)
            total += _sum_run(inputs, scales, extent, work, work.k + start, depth, spec)
        return total
    else:
        return _sum_run(inputs, scales, extent, work, work.k, work.depth, spec)


@triton.jit
def _sum_run(
    inputs: Inputs, scales: Matrix, extent: Extent, work: Work, k: tl.tensor, depth: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    # A single row or column is multiplied element by element, and summed along K only at the end.
    acc = tl.full((spec.mma_m, spec.tile_k if spec.mma_n == 1 else spec.mma_n), 0, _accumulator(spec))
    whole = depth
    if spec.k_remainder:
        whole = tl.maximum(depth - 1, 0) // spec.remainder * spec.remainder
    for step in tl.range(ceil_div(whole, spec.tile_k), num_stages=spec.stages, loop_unroll_factor=spec.unroll):
        done = step * spec.tile_k
        acc = _step(acc, inputs, scales, work, k + done, whole - done, None, True, spec)
    if spec.k_remainder:
        last_byte = extent.last_byte
        if extent.last_byte is not None:
            last_byte = tl.where(k + depth == extent.k, last_byte, -1)
        acc = _step(acc, inputs, scales, work, k + whole, depth - whole, last_byte, False, spec)
    if spec.mma_n == 1:
        acc = tl.sum(acc, 1, keep_dims=True)
    return acc.T if spec.swap else acc


@triton.jit
def _step(
    acc: tl.tensor,
    inputs: Inputs,
    scales: Matrix,
    work: Work,
    k: tl.tensor,
    left: tl.tensor,
    last_byte: tl.tensor,
    in_loop: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Add the products of one step of the loop, or of K's remainder. From `k` on, `left` values exist."""
    by_element: tl.constexpr = spec.mma_n == 1
    i, i_inside = tile_lines(tl.arange(0, spec.tile_m), work.rows, spec.row_vector, spec)
    j, j_inside = tile_columns(tl.arange(0, spec.tile_n), work, spec)
    a_k_axis: tl.constexpr = 1 if by_element or not spec.swap else 0
    b_k_axis: tl.constexpr = 1 if by_element or spec.swap else 0
    a_tile = _load(inputs.a, work.row, i, i_inside, k, left, last_byte, in_loop, 1, a_k_axis, spec)
    b = inputs.b
    if spec.up_apart:
        b = with_up_half(b, inputs.to_up, tl.expand_dims(tl.arange(0, spec.tile_n), b_k_axis), spec)
    b_tile = _load(b, work.col, j, j_inside, k, left, last_byte, in_loop, spec.b_packing, b_k_axis, spec)
    a_tile = _operand(a_tile, spec.a_coding, inputs, spec)
    b_tile = _operand(b_tile, spec.b_coding, inputs, spec)
    lhs = b_tile if spec.swap else a_tile
    rhs = a_tile if spec.swap else b_tile

    precision: tl.constexpr = "tf32" if spec.tf32 else "ieee"
    if by_element:
        return tl.fma(lhs.to(acc.dtype), rhs.to(acc.dtype), acc)
    elif spec.promote:
        factor = 1.0
        if scales is not None:
            view = select_matrix(scales, work)
            if spec.up_apart:
                view = with_up_half(view, up_distance(scales), tl.arange(0, spec.tile_n), spec)
            group = pointers(view, k // spec.tile_k, work.col, 0, j)
            factor = tl.load(group, mask=j_inside & (left > 0), other=0).to(tl.float32)[:, None]
        # An addition would be folded back into the dot.
        return tl.fma(tl.dot(lhs, rhs, input_precision=precision), factor, acc)
    else:
        return tl.dot(lhs, rhs, acc, input_precision=precision, out_dtype=acc.dtype)


@triton.jit
def _load(
    matrix: View,
    first: tl.tensor,
    lines: tl.tensor,
    inside: tl.tensor,
    k: tl.tensor,
    left: tl.tensor,
    last_byte: tl.tensor,
    in_loop: tl.constexpr,
    packing: tl.constexpr,
    k_axis: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Rows `first + lines` of a matrix whose columns are K, with K along `k_axis`, and zeros outside."""
    length: tl.constexpr = spec.tile_k if in_loop or spec.mma_n == 1 else spec.remainder
    ks = tl.expand_dims(tl.arange(0, length // packing), 1 - k_axis)
    source = pointers(matrix, first, k // packing, tl.expand_dims(lines, k_axis), ks)
    mask = tl.expand_dims(inside, k_axis)
    if not spec.even_k:
        mask &= ks < (left // packing if in_loop else (left + (packing - 1)) // packing)
    tile = tl.load(source, mask=mask, other=0)
    if last_byte is not None:
        tile = tl.where(ks == left - 1, tile & last_byte.to(tile.dtype), tile)
    return tile


@triton.jit
def _operand(tile: tl.tensor, coding: tl.constexpr, inputs: Inputs, spec: tl.constexpr) -> tl.tensor:
    """A tile as the instruction takes it. Weights take the type of A."""
    if spec.round_tf32:
        return round_to_tf32(tile)
    elif coding == S4 or coding == U4:
        return unpack_nibbles(tile, coding, inputs.a.address.dtype.element_ty)
    elif not spec.a_coding:
        return widen(tile, coding, inputs.a.address.dtype.element_ty, spec.native_fp8)
    elif spec.native_fp8:
        return as_fp8(tile, coding)
    else:
        return widen(tile, coding, tl.float16, False)


@triton.constexpr_function
def _accumulator(spec: tl.constexpr) -> tl.dtype:
    return tl.dtype(spec.accumulator)
