"""The launch of Hopper's kernel."""

from dataclasses import replace

import torch

from ..launch.arguments import Descriptor, DeviceFunction, Launch, Place
from ..problem import Grouping, Problem
from ..problem.sides import transposed
from ..selection import fit
from ..vocabulary.kinds import ElementKind
from .operands import Located, descriptor_argument
from .product import INSTRUCTIONS, Input, Product, base_spec, extent_of, in_slices, input_matrices, launch_of

_GEMM = DeviceFunction("hopper.tma_gemm", "tma_gemm")
_REGISTERS = {1: 128, 2: 168}  # for each thread at the start, by consumers; one leaves room for a second block


def tma_launch(product: Product) -> Launch:
    problem, config, a, b, results, promote = product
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
        overlap_edges="c" not in results.operands,
        piece=fit.store_piece(problem, config),
    )
    in_table = problem.grouping is Grouping.TABLE
    sm_count = problem.device.sm_count
    launch = launch_of(
        problem.device,
        _GEMM,
        (
            *(
                input_matrices(product)
                if in_table
                else (_source(problem, a, spec.a_block), _source(problem, b, spec.b_block))
            ),
            in_slices(extent_of(problem, results, a.side.depth), product),
            results.epilogue(staged=True),
            results.descriptors(spec.d_block, config.split),
        ),
        spec,
        sm_count
        if in_table
        else min(fit.tile_count(problem, config), fit.tma_blocks_per_sm(problem, config) * sm_count),
        warps=4,
        instruction=None if a.side.kind.dtype.is_floating_point else INSTRUCTIONS.get(a.side.kind, "s8"),
        width=spec.used if spec.used < spec.wide else None,
        max_registers=_REGISTERS[spec.consumers],
    )
    return replace(launch, scratch=Place("workspace")) if in_table else launch


def _source(problem: Problem, source: Input, block: list[int]) -> Descriptor:
    side = source.side
    operand, shape = side.operand, (side.lines, side.depth)
    if not side.along_k:
        operand, shape = transposed(operand), shape[::-1]
    if not operand.dtype.is_floating_point:
        operand = operand._replace(dtype=torch.float8_e4m3fn)  # until the instruction is replaced
    batches = (problem.outer, problem.batch)
    descriptor = descriptor_argument(
        Located(operand, source.place), (*batches, *shape), block, problem.grouping is Grouping.DEPTH
    )
    return replace(descriptor, round_tf32=side.kind is ElementKind.F32)
