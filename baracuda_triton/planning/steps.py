"""The launches of a plan, in order: packing, the product, and the sum of its slices."""

import math
from dataclasses import replace

import torch

from ..kernels.parameters import Extent, Spec
from ..launch.arguments import DeviceFunction, Integer, Launch, Place
from ..problem import Operand, Problem
from ..problem.sides import ceil_div, round_up, transposed
from ..selection import Config, fit, ranked_configs
from ..selection.staging import SPLIT_PARTS, Staged, stage_operands
from ..vocabulary.kinds import ElementKind
from ..vocabulary.preference import PlanPreference
from .operands import NIBBLE_CODINGS, Located, matrix_argument, size_argument
from .product import Input, Product, base_spec, extent_of, input_arguments, launch_of, pointer_spec, product_launch
from .results import Results, final_results, partial_results

_FINISH = DeviceFunction("pointer_gemm", "finish_sums")
_PACK_ROWS = 32
_RESCUE = Config("pointer", 64, 64, 16, warps=4, stages=2)


def launches_of(problem: Problem, config: Config) -> list[Launch]:
    staged = stage_operands(problem, config.kernel, config.pack)
    assert staged is not None
    launches, inputs, free = [], [], Place("workspace")
    for name, operand in zip("ab", staged, strict=True):
        inputs.append(Input(operand.read, free if operand.nbytes else Place(name)))
        if operand.nbytes:
            launches.append(_pack(problem, config, name, operand, free))
            free = free.shifted(operand.nbytes)
    a, b = inputs

    if fit.in_parts(problem, config):
        originals = [Input(operand.source, Place(name)) for name, operand in zip("ab", staged, strict=True)]
        return [*launches, *_products_of_parts(problem, config, a, b, free), _rescue(problem, originals, free)]
    round_tf32 = problem.a_kind is ElementKind.F32 and not config.pack
    results = partial_results(problem, free) if config.split > 1 else final_results(problem)
    launches.append(product_launch(Product(problem, config, a, b, results, fit.promotes(problem), round_tf32)))
    return [*launches, _sum_slices(problem, config, results)] if config.split > 1 else launches


def _pack(problem: Problem, config: Config, name: str, staged: Staged, place: Place) -> Launch:
    side, copy = staged.source, staged.read
    widens = side.kind.packing > copy.kind.packing
    source, target = side.operand, copy.operand
    if widens:  # a byte becomes two, which the kernel writes as one int16
        _, leading, _, batch_stride, outer_stride, _ = target
        target = Operand(torch.int16, leading // 2, 1, batch_stride // 2, outer_stride // 2)
    rows, cols, padded = side.lines, side.depth, side.depth
    if not copy.along_k:
        source, target, rows, cols, padded = transposed(source), transposed(target), side.depth, side.lines, side.lines
    vector = 16 // target.dtype.itemsize
    plane_stride = None
    if problem.split_f32:
        # A holds its parts smallest first, and B largest first: see `_products_of_parts`.
        plane_stride = Integer(-copy.depth if name == "a" else copy.depth, vector)
        place = place.shifted((SPLIT_PARTS - 1) * copy.depth * target.dtype.itemsize if name == "a" else 0)
    tile_m, tile_n = (
        (_PACK_ROWS // source.dtype.itemsize, 256)
        if source.col_stride == 1
        else (64, max(64, 128 // source.dtype.itemsize))
    )
    outer, batch = problem.outer if target.outer_stride else 1, problem.batch if target.batch_stride else 1
    arguments = (
        matrix_argument(Located(source, Place(name)), coding=NIBBLE_CODINGS[side.kind] if widens else 0),
        matrix_argument(Located(target, place)),
        Extent(
            size_argument(rows, 1 if source.col_stride == 1 else vector),
            size_argument(cols, 16 // source.dtype.itemsize),
            Integer(round_up(padded, vector), vector),
            Integer(batch),
            Integer(outer),
        ),
        plane_stride,
        Spec(tile_m, tile_n, round_tf32=side.kind is ElementKind.F32 and config.kernel == "pointer"),
    )
    blocks = outer * batch * ceil_div(rows, tile_m) * ceil_div(cols, tile_n)
    return launch_of(problem, DeviceFunction("pack", "pack"), arguments, blocks, warps=4)


def _sum_slices(problem: Problem, config: Config, partials: Results) -> Launch:
    # Small tiles, so that even a small result spreads over the GPU.
    tile_m, tile_n = (1, 256) if problem.n > 64 else (8, 32)
    results = final_results(problem)
    m_unit, n_unit = results.units
    extent = Extent(
        size_argument(problem.m, m_unit),
        size_argument(problem.width, n_unit),
        Integer(0),
        Integer(problem.batch),
        Integer(1),
    )
    spec = replace(
        base_spec(problem, tile_m, tile_n, problem.gated), col_vector=math.gcd(4, problem.width) if problem.gated else 4
    )
    arguments = (
        matrix_argument(partials.operands["d"]),
        Integer(config.split),
        None,
        None,
        extent,
        results.epilogue(),
        spec,
    )
    blocks = problem.batch * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    return launch_of(problem, _FINISH, arguments, blocks, warps=2)


def _products_of_parts(problem: Problem, config: Config, a: Input, b: Input, sums: Place) -> list[Launch]:
    """With A's lines as [low | middle | high] and B's as [high | middle | low], the terms of equal size are products
    over the last parts of A and the first parts of B. The smallest are summed first. The rest are negligible.
    """
    launches = []
    for count in range(SPLIT_PARTS, 0, -1):
        depth = count * a.side.depth
        start = (SPLIT_PARTS - count) * a.side.depth * a.side.operand.dtype.itemsize
        a_parts = Input(a.side._replace(depth=depth), a.place.shifted(start))
        b_parts = Input(b.side._replace(depth=depth), b.place)
        results = partial_results(problem, sums, add=count < SPLIT_PARTS)
        parts = Problem(
            problem.device,
            ElementKind.BF16,
            ElementKind.BF16,
            problem.m,
            problem.n,
            depth,
            a.side.operand,
            transposed(b.side.operand),
            results.operands["d"].operand,
            batch=problem.batch,
            outer=problem.outer,
        )
        chosen = config._replace(pack=False)
        if (
            count > 1 and config.kernel == "tma"
        ):  # only the largest term is promoted, so these have room for a larger tile
            others = ranked_configs(parts, PlanPreference(max_workspace_bytes=0))
            chosen = next(other for other in [*others, chosen] if other.kernel == "tma")
        launches.append(product_launch(Product(parts, chosen, a_parts, b_parts, results, promote=count == 1)))
    return launches


def _rescue(problem: Problem, originals: list[Input], sums: Place) -> Launch:
    """The epilogue of a product in parts, with IEEE arithmetic for the sums that the parts could not give."""
    product = Product(problem, _RESCUE, originals[0], originals[1], final_results(problem), promote=True)
    partials = matrix_argument(partial_results(problem, sums).operands["d"])
    arguments = (
        partials,
        1,
        *input_arguments(product),
        extent_of(product),
        product.results.epilogue(),
        pointer_spec(product),
    )
    return launch_of(problem, _FINISH, arguments, fit.tile_count(problem, _RESCUE), _RESCUE.warps, _RESCUE.stages)
