"""The config for a problem: a user's tuned entry if there is one, else the shipped tile with the best estimate."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..problem import ALIGNMENT, HOST, Grouping, Operand, Problem
from ..problem.sides import ceil_div, round_up, sides_of
from ..vocabulary.errors import NotSupportedError
from ..vocabulary.kinds import ArchSku
from ..vocabulary.preference import PlanPreference
from . import fit
from .config import Config
from .cost import load_of, price
from .shipped_tables import family_of, shipped_table
from .staging import stage_operands
from .user_tables import tuned_config, warn_of_entry

_FREE_WORKSPACE = 64 << 20  # a plan may want this, and twice its operands' bytes
_INVARIANT_ROWS = 256  # batch-invariant plans are chosen as if for this many rows
_INVARIANT_SIZE = 1024  # and this N or K, where groups differ in it
_MOST_SLICES = 128


class Choice(NamedTuple):
    config: Config
    reason: str
    table: Path | None = None  # the user's, if it came from there


def choose(problem: Problem, preference: PlanPreference, use_tuned: bool = True) -> Choice:
    if use_tuned and not preference.batch_invariant and (tuned := tuned_config(problem)):
        config, path = tuned
        if _allowed(problem, config, preference):
            return Choice(config, f"tuned on this GPU, in {path}", path)
        # An entry also stands for operands that lie otherwise than those it was tuned on, and may not suit them.
        if stage_operands(problem, config) and (obstacle := fit.obstacle(problem, config)):
            warn_of_entry(path, problem, obstacle)
    microseconds, config = next(_estimates(problem, preference), (0, None))
    if config is None:
        raise NotSupportedError("a product with 2^31 tiles or more is not supported")
    if problem.device == HOST:
        return Choice(config, "the tile that needs the fewest steps of the interpreter")
    table = f"{family_of(problem)} tiles of the shipped {_table_arch(problem, preference)} table"
    reason = f"the best estimate ({microseconds:.1f} us) among the {table}"
    if preference.batch_invariant:
        reason += f", for {_INVARIANT_ROWS} rows: the same whatever the batch"
    return Choice(config, reason)


def ranked_configs(problem: Problem, preference: PlanPreference = PlanPreference()) -> list[Config]:  # noqa: B008
    """Every sensible config, best estimate first."""
    return [config for _, config in _estimates(problem, preference)]


def variants(problem: Problem, tile: Config) -> Iterator[Config]:
    """A table's tile as this problem may use it: with the stages that fit, packed or not, and split in several ways."""
    if stage_operands(problem, tile) is None:
        return
    packings = [tile.pack]
    if tile.kernel == "pointer" and not problem.split_f32:
        staged = stage_operands(problem, tile._replace(pack=True))
        packings = [False, True] if staged and (staged[0].nbytes or staged[1].nbytes) else [False]
    for pack in packings:
        for split in _splits(problem, tile):
            config = tile._replace(pack=pack, split=split)
            excess = fit.shared_memory(problem, config) - problem.device.shared_memory
            if excess > 0:
                config = config._replace(
                    stages=max(2, tile.stages - ceil_div(excess, fit.stage_bytes(problem, config)))
                )
            yield config


def _splits(problem: Problem, tile: Config) -> list[int]:
    """None, and the slices of K that would give every SM one, two or four blocks."""
    if problem.grouping is not Grouping.NONE or problem.outer > 1:
        return [1]
    tiles, step = fit.tile_count(problem, tile), fit.step_depth(problem, tile)
    wanted = {blocks * problem.device.sm_count // tiles for blocks in (1, 2, 4)}
    wanted = {min(count, problem.k // (2 * step), _MOST_SLICES) for count in wanted}
    wanted.add(ceil_div(problem.k, fit.exact_depth(problem) // 2) if problem.k > fit.exact_depth(problem) else 1)
    even = {ceil_div(problem.k, fit.slice_depth(problem, tile._replace(split=count))) for count in wanted if count > 1}
    return sorted(even | {1})


def _table_arch(problem: Problem, preference: PlanPreference) -> ArchSku:
    return problem.device.arch if preference.allow_sm90a else ArchSku.SM80


def _estimates(problem: Problem, preference: PlanPreference) -> Iterator[tuple[float, Config]]:
    basis = _without_batch(problem) if preference.batch_invariant else problem
    estimates = [
        (_interpreter_steps(basis, config) if problem.device == HOST else price(load_of(basis, config), rates), config)
        for tile, rates in shipped_table(_table_arch(problem, preference))[family_of(problem)]
        for config in variants(basis, tile)
    ]
    for estimate, config in sorted(estimates):
        if _allowed(basis, config, preference) and (basis is problem or fit.can_run(problem, config)):
            yield estimate, config


def _allowed(problem: Problem, config: Config, preference: PlanPreference) -> bool:
    if (config.kernel == "tma" and not preference.allow_sm90a) or not fit.can_run(problem, config):
        return False
    if preference.batch_invariant:
        # Under a limit on the workspace, whether an operand could be packed would depend on the batch.
        may_pack = config.pack or config.kernel == "tma"
        # A GEMV tile's order of summation follows the operands' alignment.
        return (
            config.split == 1
            and config.sides[1] > 1
            and not (may_pack and (preference.max_workspace_bytes is not None or problem.grouping is Grouping.TABLE))
        )
    wanted = fit.workspace_bytes(problem, config)
    if not wanted:
        return True
    limit = _FREE_WORKSPACE + 2 * _operand_bytes(problem)
    return wanted <= (limit if preference.max_workspace_bytes is None else min(limit, preference.max_workspace_bytes))


def _operand_bytes(problem: Problem) -> int:
    return sum(side.nbytes for side in sides_of(problem)) + problem.d_bytes


def _without_batch(problem: Problem) -> Problem:
    """The problem with all replaced that other rows or groups could change: their sizes, and where operands lie."""
    grouped = problem.grouping is not Grouping.NONE
    in_table = problem.grouping is Grouping.TABLE
    n = _INVARIANT_SIZE if in_table or problem.grouping is Grouping.COLUMNS else problem.n
    k = _INVARIANT_SIZE if in_table or problem.grouping is Grouping.DEPTH else problem.k
    depth = round_up(max(k, 1), 128)
    a, d = Operand(problem.a.dtype, depth, 1), Operand(problem.d.dtype, round_up(n, ALIGNMENT), 1)
    by_rows = problem.b.col_stride == 1 and not in_table and min(n, k) > 1
    b = Operand(problem.b.dtype, *((d.row_stride, 1) if by_rows else (1, depth)))
    sizes = {"m": _INVARIANT_ROWS, "n": n, "k": k, "batch": 2 if grouped else 1, "outer": 1}
    return problem._replace(**sizes, a=a, b=b, d=d, c=None, preactivation=None)


def _interpreter_steps(problem: Problem, config: Config) -> float:
    """Python's overhead for each step, and NumPy's time for each element, in units of the former."""
    steps = 2 + ceil_div(problem.k, fit.step_depth(problem, config))
    elements = (config.tile_m + config.tile_n) * config.tile_k + config.tile_m * config.tile_n * (
        1 + config.tile_k / 64
    )
    detour = 1 if config.pack == problem.split_f32 else 100
    return fit.tile_count(problem, config) * steps * (1 + elements / 30_000) * detour
