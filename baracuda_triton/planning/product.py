"""The launch of a main loop: one product, from operands that it can read to results that it can write."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..kernels.parameters import Extent, Matrix, Spec
from ..launch.arguments import TRITON_TYPES, DeviceFunction, Instruction, Integer, Kernel, Launch, Place, Pointer
from ..problem import Grouping, Problem
from ..problem.sides import Side, transposed
from ..selection import Config, fit
from ..selection.staging import reads_vectors
from ..vocabulary.kinds import ArchSku, ElementKind, MathPrecision
from .operands import NIBBLE_CODINGS, Located, descriptor_argument, matrix_argument, size_argument
from .results import Results

_INSTRUCTIONS: dict[ElementKind, Instruction] = {
    ElementKind.U8: "u8",
    ElementKind.S4: "s4",
    ElementKind.U4: "u4",
    ElementKind.BIN: "b1",
}
_MOST_BLOCKS_PER_SM = 32  # where only the device knows the tiles; each block reads all the groups' sizes


class Input(NamedTuple):
    side: Side
    place: Place


class Product(NamedTuple):
    """`problem` gives the shape, the groups and the arithmetic. Its operands are replaced by those here."""

    problem: Problem
    config: Config
    a: Input
    b: Input
    results: Results
    promote: bool = False
    round_tf32: bool = False


def product_launch(product: Product) -> Launch:
    return _tma_launch(product) if product.config.kernel == "tma" else _pointer_launch(product)


def launch_of(
    problem: Problem,
    function: DeviceFunction,
    arguments: tuple[Any, ...],
    blocks: int,
    warps: int,
    stages: int = 1,
    **rest: Any,
) -> Launch:
    """The last argument is the `Spec`."""
    device = problem.device
    hopper = device.arch is ArchSku.SM90A
    target = rest.pop("target", problem.device.target)
    arguments = (*arguments[:-1], replace(arguments[-1], overlap_launch=hopper))
    return Launch(Kernel(function, arguments, warps, stages, device.capability, target, **rest), blocks, hopper)


def base_spec(problem: Problem, tile_m: int, tile_n: int, gated: bool) -> Spec:
    accumulator = {torch.int32: "int32"}.get(problem.arithmetic.accumulator) or TRITON_TYPES[
        problem.arithmetic.accumulator
    ]
    return Spec(tile_m, tile_n, grouping=problem.grouping.value, gated=gated, accumulator=accumulator)


def extent_of(product: Product) -> Extent:
    problem, config, a, b, results = product[:5]
    # Sizes are compiled in only as far as they decide whether whole vectors move.
    m_unit, n_unit = results.units
    k_unit = _k_vector(product) if config.kernel == "pointer" else 1
    width = problem.width if results.gated else problem.n
    if results.gated and config.kernel == "pointer" and not b.side.along_k:
        n_unit = max(n_unit, b.side.vector)
    split = config.split > 1
    extent = Extent(
        m=size_argument(problem.m, m_unit),
        n=size_argument(width, n_unit),
        k=size_argument(a.side.depth, k_unit),
        batch=Integer(problem.batch),
        outer=Integer(config.split if split else problem.outer),
        k_slice=size_argument(fit.slice_depth(problem, config) // a.side.kind.packing, 32) if split else None,
        last_byte=Integer((1 << _last_bits(product)) - 1) if _last_bits(product) else None,
    )
    if problem.grouping is Grouping.NONE:
        return extent
    extent = extent._replace(groups=Pointer(Place("groups"), torch.int32, aligned=False))
    if problem.grouping is Grouping.TABLE:
        extent = extent._replace(m=Integer(0), n=Integer(0), k=Integer(0), n_multiple=n_unit, k_multiple=k_unit)
    return extent


def pointer_spec(product: Product) -> Spec:
    problem, config, a, b, results = product[:5]

    def line_vector(name: str, side: Side) -> int:
        return side.vector if not side.along_k and reads_vectors(problem, name, side) else 1

    in_runs = fit.sums_in_runs(problem) and config.split == 1
    whole_vectors = problem.grouping is Grouping.TABLE or a.side.depth % _k_vector(product) == 0
    known_k = problem.grouping not in (Grouping.TABLE, Grouping.DEPTH)
    a_matrix, b_matrix = input_arguments(product)
    return replace(
        base_spec(problem, config.tile_m, config.tile_n, results.gated),
        tile_k=fit.step_depth(problem, config) // a.side.kind.packing,
        unroll=fit.unroll(problem, config),
        stages=config.stages,
        swap=config.swap,
        tf32=problem.arithmetic.math is MathPrecision.TF32,
        promote=product.promote,
        native_fp8=problem.device.has_fp8,
        a_coding=a_matrix.coding,
        b_coding=b_matrix.coding,
        round_tf32=product.round_tf32,
        exact_depth=fit.exact_depth(problem) // a.side.kind.packing // 512 * 512 if in_runs else 0,
        even_k=known_k and problem.k % fit.step_depth(problem, config) == 0,
        k_remainder=not whole_vectors or _last_bits(product) > 0,
        row_vector=line_vector("a", a.side),
        col_vector=line_vector("b", b.side),
    )


def input_arguments(product: Product) -> tuple[Matrix, Matrix]:
    problem, _, a, b = product[:4]
    in_table = problem.grouping is Grouping.TABLE
    # The kernels multiply every integer kind as s8, and the instruction says what the bytes hold.
    dtype = torch.int8 if a.side.kind in _INSTRUCTIONS else None
    coding = NIBBLE_CODINGS.get(b.side.kind, 0) if problem.weight_only else 0
    return (
        matrix_argument(Located(a.side.operand, a.place, in_table), dtype=dtype),
        matrix_argument(Located(transposed(b.side.operand), b.place, in_table), dtype=dtype, coding=coding),
    )


def _k_vector(product: Product) -> int:
    """What K must be a multiple of, in stored elements of A, for no load to straddle its end."""
    problem, _, a, b = product[:4]
    vectors = [
        side.vector * side.kind.packing // a.side.kind.packing
        for name, side in (("a", a.side), ("b", b.side))
        if side.along_k and reads_vectors(problem, name, side)
    ]
    return max([b.side.kind.packing // a.side.kind.packing, *vectors])


def _last_bits(product: Product) -> int:
    packing = product.a.side.kind.packing
    return product.problem.k % packing * 8 // packing


def _pointer_launch(product: Product) -> Launch:
    problem, config = product[:2]
    scales = (
        matrix_argument(Located(problem.scale_b, Place("scale_b"))) if problem.scale_group and problem.scale_b else None
    )
    arguments = (
        *input_arguments(product),
        scales,
        extent_of(product),
        product.results.epilogue(),
        pointer_spec(product),
    )
    blocks = fit.tile_count(problem, config)
    if problem.grouping is not Grouping.NONE:
        # A table's sizes are only hints, so it never gets fewer blocks than would fill the GPU.
        least = problem.device.sm_count if problem.grouping is Grouping.TABLE else 1
        blocks = min(max(blocks, least), _MOST_BLOCKS_PER_SM * problem.device.sm_count)
    instruction = _INSTRUCTIONS.get(product.a.side.kind)
    target = problem.device.target
    if product.a.side.kind.packing > 1 or (problem.weight_only and config.tile_m <= 32):
        # `wgmma` has no 4-bit form, and Triton feeds it widened weights through narrow loads.
        target = min(target, 89)
    function = DeviceFunction("pointer_gemm", "pointer_gemm")
    return launch_of(
        problem, function, arguments, blocks, config.warps, config.stages, instruction=instruction, target=target
    )


def _tma_launch(product: Product) -> Launch:
    problem, config, a, b, results = product[:5]
    tf32 = problem.arithmetic.math is MathPrecision.TF32
    spec = replace(
        base_spec(problem, config.tile_m, config.tile_n, results.gated),
        tile_k=config.tile_k,
        stages=config.stages,
        swap=config.swap,
        promote=product.promote,
        consumers=config.warps // 4,
        pingpong=config.pingpong,
        a_along_k=a.side.along_k,
        b_along_k=b.side.along_k,
        overlap_edges="c" not in results.operands,
        piece=fit.store_piece(problem, config),
    )

    integers = not a.side.operand.dtype.is_floating_point

    def source(input: Input, block: list[int]) -> Any:
        side = input.side
        if side.along_k:
            operand, rows, cols = side.operand, side.lines, side.depth
        else:
            operand, rows, cols = transposed(side.operand), side.depth, side.lines
        ragged = problem.grouping is Grouping.DEPTH
        operand = operand._replace(dtype=torch.float8_e4m3fn) if integers else operand
        return descriptor_argument(
            problem, Located(operand, input.place), rows, cols, block, ragged=ragged, round_tf32=tf32
        )

    in_table = problem.grouping is Grouping.TABLE
    sources = input_arguments(product) if in_table else (source(a, spec.a_block), source(b, spec.b_block))
    layout = problem._replace(outer=config.split) if config.split > 1 else problem
    arguments = (
        *sources,
        extent_of(product),
        results.epilogue(staged=True),
        results.descriptors(layout, spec.d_block),
        spec,
    )
    sm_count = problem.device.sm_count
    # A lone consumer leaves registers for a second block, and for the next kernel to start early.
    resident = (
        2 if spec.consumers == 1 and 2 * fit.shared_memory(problem, config) <= problem.device.shared_memory else 1
    )
    blocks = min(fit.tile_count(problem, config), resident * sm_count)
    launch = launch_of(
        problem,
        DeviceFunction("hopper.tma_gemm", "tma_gemm"),
        arguments,
        sm_count if in_table else blocks,
        warps=4,
        instruction=_INSTRUCTIONS.get(a.side.kind, "s8") if integers else None,
        width=spec.used if spec.used < spec.wide else None,
        max_registers=128 if spec.consumers == 1 else 168,
    )
    return replace(launch, scratch=Place("workspace")) if in_table else launch
