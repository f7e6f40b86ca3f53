"""The launch of Hopper's kernel."""

from dataclasses import replace

import torch

from ..kernels.parameters import Table
from ..launch.arguments import Descriptor, DeviceFunction, Launch, Place, Pointer
from ..problem import Grouping, Problem
from ..problem.sides import transposed
from ..selection import Config, fit
from ..vocabulary.kinds import ElementKind, MathPrecision
from .head_start import head_start
from .operands import Located, descriptor_argument
from .product import (
    INSTRUCTIONS,
    Input,
    Product,
    base_spec,
    extent_of,
    group_scales,
    in_slices,
    input_matrices,
    launch_of,
)
from .results import Results

_GEMM = DeviceFunction("hopper.tma_gemm", "tma_gemm")
_STREAMED_RESULTS = 100_000_000  # twice L2: they cannot stay there, and would only push the operands out
_HELD_REGISTERS = 176  # of a thread's 232, for sums and vectors
_REGISTERS = {1: 128, 2: 168}  # for each thread at the start, by consumers; one leaves room for a second block


def tma_launch(product: Product) -> Launch:
    problem, config, a, b, results, promote = product
    a_matrix, b_matrix = input_matrices(product)
    together = _loads_together(results, config)
    spec = replace(
        base_spec(problem, config.tile_m, config.tile_n, results),
        tile_k=config.tile_k,
        stages=config.stages,
        swap=config.swap,
        promote=promote,
        consumers=config.warps // 4,
        pingpong=config.pingpong,
        a_along_k=a.side.along_k,
        b_along_k=b.side.along_k,
        ieee=a.side.kind is ElementKind.F32_STRICT,
        via_registers=fit.via_registers(problem, config),
        b_coding=b_matrix.coding if problem.weight_only else 0,
        overlap_edges="c" not in results.operands,
        piece=fit.store_piece(problem, config),
        early_vectors=together and results.final and _holds_vectors(problem, config),
        loads_together=together,
        loop_pieces=fit.loops_pieces(problem, config),
    )
    in_table = problem.grouping is Grouping.TABLE
    blocks = fit.tma_blocks_per_sm(problem, config) * problem.device.sm_count
    if not in_table:  # whose sizes are only hints
        blocks = min(blocks, fit.tile_count(problem, config))
    launch = launch_of(
        problem.device,
        _GEMM,
        (
            _source(problem, a, spec.a_block),
            _source(problem, b, spec.b_block),
            Table(Pointer(Place("workspace"), torch.uint8, True), a_matrix, b_matrix) if in_table else None,
            group_scales(problem),
            in_slices(extent_of(problem, results, a.side.depth), product),
            results.epilogue(staged=True),
            results.descriptors(spec.d_block, config.split),
            head_start(product, blocks),
        ),
        spec,
        blocks,
        warps=4,
        streaming_stores=results.final and problem.d_bytes > _STREAMED_RESULTS,
        instruction=None if a.side.kind.dtype.is_floating_point else INSTRUCTIONS.get(a.side.kind, "s8"),
        width=spec.used if spec.used < spec.wide else None,
        scratch_bytes=fit.TABLE_SCRATCH_PER_BLOCK if in_table else 0,
        max_registers=_REGISTERS[spec.consumers],
    )
    return replace(launch, scratch=Place("workspace")) if in_table else launch


def _loads_together(results: Results, config: Config) -> bool:
    """Whether a warp group has registers for all that its epilogue loads. C never fits."""
    vectors = results.operands.keys() & {"bias", "scale_a", "scale_b"}
    return "c" not in results.operands and (max(fit.part_shape(config)) <= 128 or len(vectors) <= 1)


def _holds_vectors(problem: Problem, config: Config) -> bool:
    """Whether a warp group has registers to load the bias and scales before its sums."""
    tall, wide = fit.part_shape(config)
    vectors = [vector for vector in (problem.bias, problem.scale_a, problem.scale_b) if vector]
    along_wide = sum(bool(vector.row_stride if config.swap else vector.col_stride) for vector in vectors)
    busy = fit.promotes(problem) or problem.arithmetic.math is MathPrecision.F32 or fit.via_registers(problem, config)
    registers = tall * wide // 128 * (2 if busy else 1) + along_wide * wide // 4
    plain = not any(vector.row_stride and vector.col_stride for vector in vectors)
    return bool(vectors) and plain and registers <= _HELD_REGISTERS


def _source(problem: Problem, source: Input, block: list[int]) -> Descriptor:
    side = source.side
    operand, shape = side.operand, (side.lines, side.depth)
    if not side.along_k:
        operand, shape = transposed(operand), shape[::-1]
    if problem.weight_only and operand.dtype.itemsize == 1:
        operand = operand._replace(dtype=torch.int8 if side.kind is ElementKind.S8 else torch.uint8)
    elif not operand.dtype.is_floating_point:
        operand = operand._replace(dtype=torch.float8_e4m3fn)  # until the instruction is replaced
    batches = (problem.outer, problem.batch)
    descriptor = descriptor_argument(
        Located(operand, source.place, problem.grouping is Grouping.TABLE),
        (*batches, *shape),
        block,
        problem.grouping is Grouping.DEPTH,
    )
    return replace(descriptor, round_tf32=side.kind is ElementKind.F32)
