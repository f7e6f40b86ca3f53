"""How long a config should take: a count of its work, priced at rates that were measured for its tile."""

from typing import NamedTuple

from ..problem import Grouping, Problem
from ..problem.sides import ceil_div
from . import fit
from .config import Config
from .staging import stage_operands


class Rates(NamedTuple):
    resident: int
    start: float
    step: float
    tile: float
    lone_step: float
    lone_tile: float
    megabyte: float


def estimate_us(problem: Problem, config: Config, rates: Rates) -> float:
    staged = stage_operands(problem, config.kernel, config.pack)
    assert staged is not None
    per_sm = ceil_div(fit.tile_count(problem, config), problem.device.sm_count)
    steps = ceil_div(fit.slice_depth(problem, config), fit.step_depth(problem, config))
    slow = 1 if staged[0].fast and staged[1].fast else 3
    busy = per_sm * (steps * rates.step * slow + rates.tile)
    waiting = ceil_div(per_sm, rates.resident) * (steps * rates.lone_step * slow + rates.lone_tile)
    copies = sum(2 + operand.nbytes * 8e-7 for operand in staged if operand.nbytes)
    partials = fit.partial_bytes(problem, config)
    return rates.start + max(busy, waiting) + copies + (2 + partials * 6e-7 if partials else 0)
