"""The main loop: each stage is multiplied as it lands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from ..addressing import pointers, select_matrix
from ..conversions import unpack_nibbles, widen
from ..parameters import Matrix, Pipeline, Work
from ..schedule import ceil_div
from . import primitives
from .layouts import accumulator_layout, operand_layout
from .pipeline import FULL, TURN, advance, barrier, place_of, release, rhs_of


@gluon.jit
def consume_tile(
    acc: gl.tensor,
    pipeline: Pipeline,
    scales: Matrix,
    sums: Matrix,
    work: Work,
    first: gl.tensor,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    """A consumer's part of a tile, from the block's `first`th step on.

    `acc` holds zeros, and `scales`, if given, has a row for each step.
    """
    if spec.ieee:
        acc = _without_tensor_cores(acc, pipeline, work, first, consumer, spec)
    elif spec.f16x3:
        steps, small = work.depth // 3 * 2 // spec.tile_k, acc
        if steps > 0:
            small = _overlapped(acc, pipeline, None, work, steps, first, consumer, spec)
        rest = Work(
            work.outer,
            work.batch,
            work.row,
            work.col,
            0,
            work.rows,
            work.cols,
            work.depth - steps * spec.tile_k,
            work.live,
        )
        acc = _one_at_a_time(small, acc, pipeline, scales, rest, first + steps, consumer, spec)
    elif spec.promote or spec.via_registers:
        acc = _one_at_a_time(acc, acc, pipeline, scales, work, first, consumer, spec)
    elif (spec.grouping == "none" and spec.cluster_k == 1) or work.depth > 0:
        acc = _overlapped(acc, pipeline, sums, work, ceil_div(work.depth, spec.tile_k), first, consumer, spec)
    else:
        _pass_turn(consumer, spec)
    # Integers are compiled as fp8, whose instruction Triton knows in every width, and the instruction then replaced.
    return acc.to(gl.int32, bitcast=True) if spec.accumulator == "int32" else acc


@gluon.jit
def _overlapped(
    zeros: gl.tensor,
    pipeline: Pipeline,
    sums: Matrix,
    work: Work,
    steps: gl.tensor,
    first: gl.tensor,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    """One product stays in flight, so it is the stage before that comes free. The first overwrites `zeros`."""
    stage, phase = place_of(first, spec)
    lhs, rhs = _operands(pipeline, stage, phase, consumer, spec)
    acc = warpgroup_mma(lhs, rhs, zeros, use_acc=False, is_async=True)
    if sums is not None:
        due = _sum_rows(lhs, sums, work, 0, _first_due(work, spec), spec)
    for step in range(1, steps):
        previous = stage
        stage, phase = advance(stage, phase, spec)
        lhs, rhs = _operands(pipeline, stage, phase, consumer, spec)
        acc = warpgroup_mma_init(warpgroup_mma_wait(1, (warpgroup_mma(lhs, rhs, acc, is_async=True),)))
        release(previous, spec)
        if sums is not None:
            due = _sum_rows(lhs, sums, work, step, due, spec)
    _pass_turn(consumer, spec)
    acc = warpgroup_mma_wait(0, (acc,))
    release(stage, spec)
    return acc


@gluon.jit
def _first_due(work: Work, spec: gl.constexpr) -> gl.tensor:
    """The tiles that share rows of A take turns to sum them, a step each."""
    across = ceil_div(work.col + work.cols, spec.tile_n)
    column = ceil_div(work.col, spec.tile_n)  # the last tile may have moved back
    return gl.where(column < across, (column + across - work.k // spec.tile_k % across) % across, -1)


@gluon.jit
def _sum_rows(
    tile: gl.shared_memory_descriptor, sums: Matrix, work: Work, step: gl.tensor, due: gl.tensor, spec: gl.constexpr
) -> gl.tensor:
    """Of a column-major stage of A, while the tensor cores multiply it. Returns the next step that is due."""
    if step == due:
        layout: gl.constexpr = gl.BlockedLayout([8, 1], [2, 16], [4, 1], [1, 0])
        i = gl.arange(0, spec.mma_m, gl.SliceLayout(1, layout))
        target = pointers(select_matrix(sums, work), work.row, work.k // spec.tile_k + step, i, 0)
        gl.store(target, gl.sum(tile.load(layout).to(gl.float32), 1), mask=i < work.rows)
        due += ceil_div(work.col + work.cols, spec.tile_n)
    return due


@gluon.jit
def _one_at_a_time(
    acc: gl.tensor,
    zeros: gl.tensor,
    pipeline: Pipeline,
    scales: Matrix,
    work: Work,
    first: gl.tensor,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    """For steps with work of their own in registers. Another warp group keeps the tensor cores busy meanwhile."""
    stage, phase = place_of(first, spec)
    factor = _factor(scales, work, 0, pipeline, spec)
    for step in range(ceil_div(work.depth, spec.tile_k)):
        next_factor = _factor(scales, work, step + 1, pipeline, spec)
        lhs, rhs = _operands(pipeline, stage, phase, consumer, spec)
        product = warpgroup_mma(lhs, rhs, zeros if spec.promote else acc, use_acc=not spec.promote, is_async=True)
        product = warpgroup_mma_wait(0, (product,))
        release(stage, spec)
        if scales is not None:
            acc = gl.fma(product, factor, acc)
        else:
            acc = acc + product if spec.promote else product
        factor = next_factor
        stage, phase = advance(stage, phase, spec)
    _pass_turn(consumer, spec)
    return acc


@gluon.jit
def _without_tensor_cores(
    acc: gl.tensor, pipeline: Pipeline, work: Work, first: gl.tensor, consumer: gl.tensor, spec: gl.constexpr
) -> gl.tensor:
    """IEEE f32 multiply-adds."""
    layout: gl.constexpr = acc.type.layout
    stage, phase = place_of(first, spec)
    for _ in range(ceil_div(work.depth, spec.tile_k)):
        lhs, rhs = _operands(pipeline, stage, phase, consumer, spec)
        left, right = lhs.load(gl.DotOperandLayout(0, layout, 0)), rhs.load(gl.DotOperandLayout(1, layout, 0))
        acc = gl.dot_fma(left, right, acc)
        release(stage, spec)
        stage, phase = advance(stage, phase, spec)
    _pass_turn(consumer, spec)
    return acc


@gluon.jit
def _pass_turn(consumer: gl.tensor, spec: gl.constexpr) -> None:
    if spec.pingpong:
        primitives.arrive(barrier(TURN, 1 - consumer))


@gluon.jit
def _operands(
    pipeline: Pipeline, stage: gl.tensor, phase: gl.tensor, consumer: gl.tensor, spec: gl.constexpr
) -> gl.tuple:
    """The M-side and N-side tiles of a stage, once it has landed."""
    primitives.wait(barrier(FULL, stage), phase)
    own = pipeline.lhs.index(stage * spec.parts + consumer % spec.parts)
    lhs = _as_matrix(own, spec.b_k_major if spec.swap else spec.a_k_major)
    rhs = _as_matrix(rhs_of(pipeline, stage, spec), not spec.rhs_k_major)
    return _through_registers(lhs, rhs.dtype, spec) if spec.via_registers else lhs, rhs


@gluon.jit
def _as_matrix(tile: gl.shared_memory_descriptor, as_stored: gl.constexpr) -> gl.shared_memory_descriptor:
    matrix = tile.reshape((tile.shape[2], tile.shape[3]))
    return matrix if as_stored else matrix.permute((1, 0))


@gluon.jit
def _through_registers(tile: gl.shared_memory_descriptor, dtype: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    stored = tile.load(operand_layout(spec, dtype, spec.b_packing))
    if spec.b_packing == 2:
        values = unpack_nibbles(stored, spec.b_coding, dtype)
        return gl.convert_layout(values, operand_layout(spec, dtype, 1), assert_trivial=True)
    else:
        return widen(stored, spec.b_coding, dtype, True)


@gluon.jit
def _factor(scales: Matrix, work: Work, step: gl.tensor, pipeline: Pipeline, spec: gl.constexpr) -> gl.tensor:
    """A step's scale for each row of the accumulator."""
    if scales is None:
        return 1.0
    else:
        j = gl.arange(0, spec.mma_m, gl.SliceLayout(1, accumulator_layout(spec, pipeline.rhs.dtype)))[:, None]
        group = pointers(select_matrix(scales, work), work.k // spec.tile_k + step, work.col, 0, j)
        return gl.load(group, mask=(j < work.cols) & (step * spec.tile_k < work.depth), other=0).to(gl.float32)
