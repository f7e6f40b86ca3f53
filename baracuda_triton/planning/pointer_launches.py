"""Launches of the kernels in `kernels.pointer_gemm`."""

import math
from dataclasses import replace

from ..kernels.parameters import Extent, Spec
from ..launch.arguments import DeviceFunction, Integer, Launch
from ..problem import Grouping, Problem
from ..problem.sides import Side, ceil_div
from ..selection import fit
from ..selection.staging import reads_vectors
from ..vocabulary.kinds import ElementKind
from .head_start import head_start
from .operands import matrix_argument
from .product import INSTRUCTIONS, Product, base_spec, extent_of, group_scales, in_slices, input_matrices, launch_of
from .results import Results, final_results

_GEMM = DeviceFunction("pointer_gemm", "pointer_gemm")
_FINISH = DeviceFunction("pointer_gemm", "finish_sums")
_MOST_BLOCKS_PER_SM = 31  # of a persistent kernel; with more, Hopper would not start the next kernel early


def pointer_launch(product: Product) -> Launch:
    problem, config, kind = product.problem, product.config, product.a.side.kind
    device = problem.device
    blocks = fit.tile_count(problem, config)
    if fit.is_persistent(problem, config):
        least = device.sm_count if problem.grouping is Grouping.TABLE else 1  # a table's sizes are only hints
        blocks = min(max(blocks, least), _MOST_BLOCKS_PER_SM * device.sm_count)
    arguments = (
        *input_matrices(product),
        group_scales(problem),
        _extent(product),
        product.results.epilogue(),
        head_start(product, blocks),
    )
    # `wgmma` has no 4-bit form, and Triton feeds it widened weights through narrow loads.
    without_wgmma = kind.packing > 1 or (problem.weight_only and config.tile_m <= 32)
    return launch_of(
        device,
        _GEMM,
        arguments,
        _spec(product),
        blocks,
        warps=config.warps,
        stages=config.stages,
        instruction=INSTRUCTIONS.get(kind),
        target=min(device.target, 89) if without_wgmma else device.target,
    )


def sum_launch(problem: Problem, partials: Results, slices: int) -> Launch:
    """Add the slices of a split K, and apply the epilogue."""
    tile_m, tile_n = (1, 256) if problem.n > 64 else (8, 32)  # small, so that a small result spreads over the GPU
    results = final_results(problem)
    vector = math.gcd(4, problem.width) if problem.gated else 4
    spec = replace(base_spec(problem, tile_m, tile_n, results), col_vector=vector)
    sums = matrix_argument(partials.operands["d"])
    arguments = (sums, Integer(slices), None, None, extent_of(problem, results), results.epilogue())
    blocks = problem.batch * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    return launch_of(problem.device, _FINISH, arguments, spec, blocks, warps=2)


def rescue_launch(product: Product, partials: Results) -> Launch:
    """Apply the epilogue to finished sums, with `product` in place of any that is NaN."""
    problem, config = product.problem, product.config
    sums = matrix_argument(partials.operands["d"])
    arguments = (sums, 1, *input_matrices(product), _extent(product), product.results.epilogue())
    blocks = fit.tile_count(problem, config)
    return launch_of(
        problem.device, _FINISH, arguments, _spec(product), blocks, warps=config.warps, stages=config.stages
    )


def _extent(product: Product) -> Extent:
    b = product.b.side
    # The up half of a row-major B starts on a vector only if the width is whole vectors.
    n_unit = b.vector if product.results.gated and not b.along_k else 1
    extent = extent_of(product.problem, product.results, product.a.side.depth, n_unit, _k_unit(product))
    bits = _last_bits(product)
    return in_slices(extent, product)._replace(last_byte=Integer((1 << bits) - 1) if bits else None)


def _spec(product: Product) -> Spec:
    problem, config, a, b = product.problem, product.config, product.a.side, product.b.side

    def line_vector(name: str, side: Side) -> int:
        return side.vector if not side.along_k and reads_vectors(problem, name, side) else 1

    step = fit.step_depth(problem, config)
    in_runs = fit.sums_in_runs(problem) and config.split == 1
    whole_vectors = problem.grouping is Grouping.TABLE or a.depth % _k_unit(product) == 0
    whole_tiles = 64 <= config.tile_m <= problem.m and 64 <= config.tile_n <= problem.n
    a_matrix, b_matrix = input_matrices(product)
    return replace(
        base_spec(problem, config.tile_m, config.tile_n, product.results),
        tile_k=step // a.kind.packing,
        overlap_edges=whole_tiles and problem.grouping is Grouping.NONE and "c" not in product.results.operands,
        persistent=fit.is_persistent(problem, config),
        unroll=fit.unroll(problem, config),
        stages=config.stages,
        swap=config.swap,
        tf32=a.kind is ElementKind.F32,
        round_tf32=a.kind is ElementKind.F32 and not config.pack,
        promote=product.promote,
        native_fp8=problem.device.has_fp8,
        a_coding=a_matrix.coding,
        b_coding=b_matrix.coding,
        exact_depth=fit.exact_depth(problem) // a.kind.packing // 512 * 512 if in_runs else 0,
        even_k=problem.grouping not in (Grouping.TABLE, Grouping.DEPTH) and problem.k % step == 0,
        k_remainder=not whole_vectors or _last_bits(product) > 0,
        row_vector=line_vector("a", a),
        col_vector=line_vector("b", b),
    )


def _k_unit(product: Product) -> int:
    """What K must be a multiple of, in stored elements of A, for no load to straddle its end."""
    sides = {"a": product.a.side, "b": product.b.side}
    values = (
        side.kind.packing * (side.vector if side.along_k and reads_vectors(product.problem, name, side) else 1)
        for name, side in sides.items()
    )
    return max(values) // product.a.side.kind.packing


def _last_bits(product: Product) -> int:
    """The bits that count in K's last byte, if not all."""
    packing = product.a.side.kind.packing
    return product.problem.k % packing * 8 // packing
