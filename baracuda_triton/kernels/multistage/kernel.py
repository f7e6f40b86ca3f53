"""A main loop whose fragments are double-buffered in registers.

A step of K is cut into chunks of one instruction's depth, and each is loaded while the one before is multiplied. The
step's barriers come before its last chunk is multiplied, so the next stage's first loads hide behind that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..addressing import (
    halves,
    pointers,
    select_matrix,
    store_tile,
    tile_columns,
    tile_lines,
    up_distance,
    with_up_half,
)
from ..epilogue import apply_loading, apply_storing, load_operands
from ..gluon_helpers import copy_to_shared, indices, lanes, sync_warps
from ..parameters import Epilogue, Extent, Matrix, Pdl, View, Work
from ..pdl import launch_dependents, prefetch, wait_for_previous
from ..schedule import LANES, ceil_div, count_tiles, first_cursor, locate
from .fragments import as_words, from_words, load_fragments, multiply, stage_layout, vector_layout, zeros


@gluon.jit
def multistage_gemm(a: Matrix, b: Matrix, extent: Extent, epilogue: Epilogue, pdl: Pdl, spec: gl.constexpr) -> None:
    """One tile a block or, if persistent, as many as fall to it."""
    prefetch(pdl, 0)
    wait_for_previous(spec)
    launch_dependents(spec)
    cursor = first_cursor()
    if spec.persistent:
        for tile in range(gl.program_id(0), count_tiles(extent, lanes(LANES, spec.warps), spec), gl.num_programs(0)):
            work, cursor = locate(tile, cursor, extent, lanes(32, spec.warps), spec)
            _write(_main_loop(a, b, work, spec), epilogue, work, spec)
    else:
        work, cursor = locate(gl.program_id(0), cursor, extent, None, spec)
        _write(_main_loop(a, b, work, spec), epilogue, work, spec)


@gluon.jit
def _main_loop(a: Matrix, b: Matrix, work: Work, spec: gl.constexpr) -> gl.tensor:
    dtype: gl.constexpr = a.address.dtype.element_ty
    a_ring = gl.allocate_shared_memory(
        dtype, [spec.stages, spec.tile_m, spec.tile_k], stage_layout(spec, spec.a_k_major)
    )
    b_ring = gl.allocate_shared_memory(
        dtype, [spec.stages, spec.tile_n, spec.tile_k], stage_layout(spec, spec.b_k_major)
    )
    a_view, b_view = select_matrix(a, work), select_matrix(b, work)
    b_view = View(b_view.address, b_view.col_stride, b_view.row_stride)
    # Each is seen from the tile's corner in the next stage to copy.
    a_view = View(pointers(a_view, work.row, work.k, 0, 0), a_view.row_stride, a_view.col_stride)
    b_view = View(pointers(b_view, work.col, work.k, 0, 0), b_view.row_stride, b_view.col_stride)
    left = work.depth
    to_up = up_distance(b) if spec.up_apart else 0
    for first in gl.static_range(gl.constexpr(spec.stages)):
        a_view, b_view, left = _copy(a_ring.index(first), b_ring.index(first), a_view, b_view, to_up, left, work, spec)
    async_copy.wait_group(spec.stages - 1)

    acc = zeros(spec)
    stage = gl.to_tensor(0)
    carried = as_words(load_fragments(a_ring.index(0), b_ring.index(0), 0, spec))
    for _ in range(ceil_div(work.depth, spec.tile_k)):
        held = from_words(carried, a_ring)
        for chunk in gl.static_range(1, gl.constexpr(spec.tile_k // spec.chunk)):
            following = load_fragments(a_ring.index(stage), b_ring.index(stage), chunk, spec)
            acc = multiply(held, acc, spec)
            held = following
        a_view, b_view, left = _copy(a_ring.index(stage), b_ring.index(stage), a_view, b_view, to_up, left, work, spec)
        async_copy.wait_group(spec.stages - 1)
        stage = gl.where(stage == spec.stages - 1, 0, stage + 1)
        following = load_fragments(a_ring.index(stage), b_ring.index(stage), 0, spec)
        acc = multiply(held, acc, spec)
        carried = as_words(following)
    async_copy.wait_group(0)
    sync_warps()  # the epilogue takes over the rings' memory
    return acc.reshape((spec.tile_m, spec.tile_n))


@gluon.jit
def _copy(
    a_tile: gl.shared_memory_descriptor,
    b_tile: gl.shared_memory_descriptor,
    a: View,
    b: View,
    to_up: gl.tensor,
    left: gl.tensor,
    work: Work,
    spec: gl.constexpr,
) -> gl.tuple:
    """Start to copy a stage, and move on by one. `left` values of K exist; zeros stand for any others."""
    layout: gl.constexpr = vector_layout(spec, spec.tile_m, spec.tile_k, spec.size, spec.a_k_major)
    i, inside = tile_lines(gl.arange(0, spec.tile_m, gl.SliceLayout(1, layout)), work.rows, spec.row_vector, spec)
    _copy_tile(a_tile, a, i[:, None], inside[:, None], left, spec.a_vector, spec)
    other: gl.constexpr = vector_layout(spec, spec.tile_n, spec.tile_k, spec.size, spec.b_k_major)
    columns = gl.arange(0, spec.tile_n, gl.SliceLayout(1, other))
    j, inside = tile_columns(columns, work, spec)
    both = with_up_half(b, to_up, columns[:, None], spec) if spec.up_apart else b
    _copy_tile(b_tile, both, j[:, None], inside[:, None], left, spec.b_vector, spec)
    async_copy.commit_group()
    a = View(a.address + spec.tile_k * a.col_stride, a.row_stride, a.col_stride)
    return a, View(b.address + spec.tile_k * b.col_stride, b.row_stride, b.col_stride), left - spec.tile_k


@gluon.jit
def _copy_tile(
    tile: gl.shared_memory_descriptor,
    matrix: View,
    lines: gl.tensor,
    inside: gl.tensor,
    left: gl.tensor,
    vector: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    """K is read to the end of a `vector`."""
    ks = gl.arange(0, spec.tile_k, gl.SliceLayout(0, lines.type.layout))[None, :]
    inside &= left > 0 if spec.even_k else ks < (left + (vector - 1)) // vector * vector
    copy_to_shared(tile, matrix.address + (lines * matrix.row_stride + ks * matrix.col_stride), inside)


@gluon.jit
def _write(acc: gl.tensor, epilogue: Epilogue, work: Work, spec: gl.constexpr) -> None:
    tiles = halves(acc) if spec.gated else (acc,)
    i, j = indices(tiles[0])
    tiles = apply_loading(epilogue, tiles, load_operands(epilogue.loading, work, i, j, spec), work)
    results = apply_storing(epilogue, tiles, work)
    for index in gl.static_range(len(results)):
        _store(results[index], epilogue.outputs[index].matrix, epilogue.outputs[index].up, work, spec)


@gluon.jit
def _store(values: gl.tensor, matrix: Matrix, up: gl.constexpr, work: Work, spec: gl.constexpr) -> None:
    """Pairs of accumulators fill a sector only if they are wide."""
    size: gl.constexpr = values.dtype.primitive_bitwidth // 8
    if size < 4:
        values = gl.convert_layout(values, vector_layout(spec, spec.tile_m, spec.tile_width, size, True, matrix.vector))
    i, j = indices(values)
    store_tile(matrix, values, work, up, i, j)
