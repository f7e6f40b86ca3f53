"""The launches of a plan, in order: packing, the product, and the sum of its slices."""

from ..launch.arguments import Launch, Place
from ..problem import Problem
from ..problem.sides import transposed
from ..selection import Config, fit, ranked_configs
from ..selection.staging import SPLIT_PARTS
from ..vocabulary.kinds import ElementKind
from ..vocabulary.preference import PlanPreference
from .pack_launch import pack_launch
from .pointer_launches import pointer_launch, rescue_launch, sum_launch
from .product import Input, Product
from .results import final_results, partial_results
from .tma_launch import tma_launch

_MAIN_LOOPS = {"pointer": pointer_launch, "tma": tma_launch}
_RESCUE = Config("pointer", 64, 64, 16, warps=4, stages=2)


def launches_of(problem: Problem, config: Config) -> list[Launch]:
    launches, originals, inputs, free = [], [], [], Place("workspace")
    for name, operand in zip("ab", fit.staged_for(problem, config), strict=True):
        originals.append(Input(operand.source, Place(name)))
        inputs.append(Input(operand.read, free if operand.nbytes else Place(name)))
        if operand.nbytes:
            launches.append(pack_launch(problem, config, name, operand, free))
            free = free.shifted(operand.nbytes)
    a, b = inputs

    if fit.in_parts(problem, config):
        in_ieee = Product(problem, _RESCUE, originals[0], originals[1], final_results(problem), promote=True)
        rescue = rescue_launch(in_ieee, partial_results(problem, free))
        return [*launches, *_products_of_parts(problem, config, a, b, free), rescue]
    results = partial_results(problem, free) if config.split > 1 else final_results(problem)
    launches.append(_MAIN_LOOPS[config.kernel](Product(problem, config, a, b, results, fit.promotes(problem))))
    return [*launches, sum_launch(problem, results, config.split)] if config.split > 1 else launches


def _products_of_parts(problem: Problem, config: Config, a: Input, b: Input, sums: Place) -> list[Launch]:
    """Split f32, as three bf16 products that add up in the workspace, the smallest first.

    A's lines are [low | middle | high] and B's are [high | middle | low]. So the terms of one size are a product of
    A's last parts with B's first. The terms that this leaves out are below f32's precision.
    """
    launches = []
    for count in range(SPLIT_PARTS, 0, -1):
        depth = count * a.side.depth
        skipped = (SPLIT_PARTS - count) * a.side.depth * a.side.operand.dtype.itemsize
        a_parts = Input(a.side._replace(depth=depth), a.place.shifted(skipped))
        b_parts = Input(b.side._replace(depth=depth), b.place)
        results = partial_results(problem, sums, add=count < SPLIT_PARTS)
        operands = a.side.operand, transposed(b.side.operand), results.operands["d"].operand
        parts = Problem(problem.device, ElementKind.BF16, ElementKind.BF16, problem.m, problem.n, depth, *operands)
        parts = parts._replace(batch=problem.batch, outer=problem.outer, grouping=problem.grouping)
        chosen = config._replace(pack=False)
        # Only the largest term is promoted, so the others have registers for a larger tile.
        if count > 1 and config.kernel == "tma":
            others = ranked_configs(parts, PlanPreference(max_workspace_bytes=0))
            chosen = next(other for other in [*others, chosen] if other.kernel == "tma")
        launches.append(_MAIN_LOOPS[config.kernel](Product(parts, chosen, a_parts, b_parts, results, count == 1)))
    return launches
