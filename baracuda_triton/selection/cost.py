"""How long a config should take: a count of its work, priced at the rates that were measured for its tile."""

import math
from typing import Any, NamedTuple

from ..problem import GROUPED_SIZE, Grouping, Problem
from ..problem.sides import ceil_div, vector_length
from ..vocabulary.kinds import ActivationKind, ArchSku, MathPrecision
from . import fit
from .config import Config
from .staging import Staged

PREFETCHED_WHOLE = 6_500_000  # bytes of A and B that Hopper brings into L2 before a kernel begins
_COPY_START_US, _COPY_US_PER_MB = 1.5, 0.4
_SUM_START_US, _SUM_US_PER_MB, _SUM_US_PER_SLICE = 1.3, 0.45, 0.07
_THROUGH_REGISTERS = 0.1  # as a misfit
_SINGLE_STORE_US = 1.4e-4  # for an element
# Calibration stops short of this K. Beyond it, a tile that rereads more took 1.6 times its estimate.
_LONG_K, _LONG_K_US_PER_MB = 65536, 0.02
_SEARCH_US = 0.7  # to find a tile's group
_ACTIVATION_WEIGHT = {None: 0.0, ActivationKind.RELU: 0.1}  # against one that takes an exponential
_NEVER_TRANSPOSED = (MathPrecision.TF32, MathPrecision.INT8, MathPrecision.FP8)
_LINE = 128
_REGISTERS = 65536
_MOST_RESIDENT = 32


class Rates(NamedTuple):
    """What one tile costs, in microseconds unless said. Fields are arrays while calibration fits them."""

    start: Any  # once
    late: Any  # more, where the next kernel has no room to set itself up meanwhile
    step: Any  # for a step of K, on an SM that is kept busy
    crowding: Any  # more for a step, when every SM draws on L2
    lone_step: Any  # for a step of a block that nothing else hides
    cold: Any  # a factor on that, for operands that were not prefetched
    tile: Any  # to begin and store a tile, on a busy SM
    lone_tile: Any
    epilogue: Any  # more for a tile with a heavy epilogue
    hiding: Any  # how much of that each step of another tile hides
    megabyte: Any  # to or from memory
    reread: Any  # for a megabyte that another tile has brought into L2
    outside: Any  # a factor on steps, for the share of a tile that lies outside the operands
    misfit: Any  # a factor on steps, for operands in the wrong order or type


class Load(NamedTuple):
    """The work of one config on one problem."""

    tiles: Any  # on the busiest SM
    rounds: Any  # of blocks that run together there
    busy: Any  # the average SM's tiles over the busiest one's
    late: Any  # 0 or 1, as is `cold`
    cold: Any
    steps: Any
    slowdown: Any  # from loads that cannot take whole vectors, and tiles that must be transposed
    outside: Any
    misfit: Any
    epilogue: Any
    megabytes: Any
    reread: Any
    extra_us: Any  # what is priced alike for every tile: packing, summing slices, finding groups and so on


def price(load: Load, rates: Rates) -> Any:
    """Throughput, latency and memory each bound the time. Norms blend them, since they overlap only in part."""
    steps = load.steps * load.slowdown * (1 + rates.outside * load.outside + rates.misfit * load.misfit)
    throughput = load.tiles * steps * (rates.step + rates.crowding * load.busy)
    latency = load.rounds * steps * rates.lone_step * (1 + rates.cold * load.cold)
    epilogues = 1 + (load.tiles - 1) / (1 + rates.hiding * steps * (load.rounds < load.tiles))
    ends = load.tiles * rates.tile + load.rounds * rates.lone_tile + epilogues * rates.epilogue * load.epilogue
    compute = (throughput**4 + latency**4) ** 0.25 + ends
    memory = load.megabytes * rates.megabyte + load.reread * rates.reread
    return rates.start + rates.late * load.late + load.extra_us + (compute**3 + memory**3) ** (1 / 3)


def load_of(problem: Problem, config: Config) -> Load:
    a, b = fit.staged_for(problem, config)
    m, n, k, matrices = _typical_matrix(problem)
    tiles = (
        matrices
        * config.split
        * _tiles_along(problem, "m", m, config.tile_m)
        * _tiles_along(problem, "n", n, config.tile_n)
    )
    per_sm = math.ceil(tiles / problem.device.sm_count)
    resident = resident_tiles(problem, config)
    rounds = ceil_div(per_sm, resident)
    overlaps = problem.device.arch is ArchSku.SM90A
    depth = fit.step_depth(problem, config)
    steps = (
        _tiles_along(problem, "k", k, depth) if config.split == 1 else ceil_div(fit.slice_depth(problem, config), depth)
    )

    lines = config.tile_m + config.tile_n
    shares = (a, config.tile_m / lines), (b, config.tile_n / lines)
    inside = (min(m, config.tile_m) + min(n, config.tile_n)) / lines * min(1, k / max(steps * config.split * depth, 1))
    extra_us = sum(_copy_us(operand) for operand in (a, b) if operand.nbytes)
    if partials := fit.partial_bytes(problem, config):
        extra_us += _SUM_START_US + _SUM_US_PER_MB * partials / 1e6 + _SUM_US_PER_SLICE * config.split
    extra_us += per_sm * _single_stores_us(problem, config)
    if problem.grouping is not Grouping.NONE:
        extra_us += _SEARCH_US * (rounds if config.kernel == "pointer" else 1)
    results = (
        m
        * n
        * matrices
        * sum(result.dtype.itemsize for result in (problem.d, problem.c, problem.preactivation) if result)
    )
    narrow_loads = sum(share * _single_loads(side, config) for side, share in shares if not side.vectorised)
    written = results * _short_runs(config.tile_n * problem.d.dtype.itemsize if n > config.tile_n else _LINE, 40)
    moved = _read_bytes(a, config.tile_m) + _read_bytes(b, config.tile_n)
    if fit.in_parts(problem, config):  # six products of parts, in three launches that add to the same sums
        moved = 6 * moved + 4 * partials
    fetched = tiles * steps * inside * fit.stage_bytes(problem, config) / fit.unroll(problem, config)
    reread = max(0, fetched - a.read.nbytes - b.read.nbytes) / 1e6
    if k > _LONG_K:
        extra_us += _LONG_K_US_PER_MB * reread
    return Load(
        tiles=per_sm,
        rounds=rounds,
        busy=tiles / problem.device.sm_count / per_sm,
        late=overlaps and 2 * tiles > problem.device.sm_count * (1 if config.pingpong else resident),
        cold=overlaps and a.read.nbytes + b.read.nbytes > PREFETCHED_WHOLE,
        steps=steps,
        slowdown=1 + narrow_loads + _transposing(problem, config, a if config.swap else b),
        outside=1 - inside,
        misfit=_misfit(problem, config, a, b),
        epilogue=_epilogue_weight(problem) if config.split == 1 else 0,
        megabytes=(moved + written) / 1e6,
        reread=reread,
        extra_us=extra_us,
    )


def resident_tiles(problem: Problem, config: Config) -> int:
    """How many tiles an SM works on at once."""
    if config.kernel == "tma":
        return 2 if config.pingpong else fit.tma_blocks_per_sm(problem, config)
    # `mma.sync` holds one of its stages in registers.
    wgmma = problem.device.target == 90 and min(config.tile_m, config.tile_n) >= 64 and problem.a.dtype.itemsize < 8
    needed = fit.shared_memory(problem, config) - (0 if wgmma else fit.stage_bytes(problem, config))
    by_memory = problem.device.shared_memory // needed
    sums = config.tile_m * config.tile_n * problem.arithmetic.accumulator.itemsize // 4 * (1 + fit.promotes(problem))
    by_registers = _REGISTERS // (sums + 32 * config.warps * 80)
    return max(1, min(by_memory, by_registers, _MOST_RESIDENT))


def _typical_matrix(problem: Problem) -> tuple[float, float, float, int]:
    """m, n and k of an average batch or group, and how many there are."""
    m, n, k, count = problem.m, problem.n, problem.k, problem.batch
    match problem.grouping:
        case Grouping.ROWS | Grouping.TABLE:
            return m / min(count, m), n, k, min(count, m)
        case Grouping.COLUMNS:
            return m, n / min(count, n), k, min(count, n)
        case Grouping.DEPTH:
            return m, n, k / count, count
    return m, n, k, count * problem.outer


def _tiles_along(problem: Problem, axis: str, size: float, tile: int) -> float:
    """Groups are taken to be anything from empty to twice the average."""
    return max(1, size / tile + 0.5) if GROUPED_SIZE.get(problem.grouping) == axis else math.ceil(size / tile)


def _single_loads(staged: Staged, config: Config) -> float:
    """The extra steps that a step is worth when its elements load one by one. Below 4 bytes there is no `cp.async`."""
    size = staged.read.operand.dtype.itemsize
    each_thread = (config.tile_m + config.tile_n) * config.tile_k / staged.read.kind.packing / (32 * config.warps)
    return 12 / size if size >= 4 else each_thread / 12


def _transposing(problem: Problem, config: Config, wide: Staged) -> int:
    """`wgmma` transposes only 16-bit tiles. Any other that it reads from shared memory is first rewritten there."""
    tall, _ = config.sides
    wgmma = problem.device.target == 90 and tall >= 64 and problem.arithmetic.math in _NEVER_TRANSPOSED
    return 3 if wgmma and not wide.read.along_k else 0


def _misfit(problem: Problem, config: Config, a: Staged, b: Staged) -> float:
    """The share of a tile's lines that are read the slow way: in the wrong order or type, or in short runs."""
    lines = _surplus(a, b, config)
    for side, count in ((a, config.tile_m), (b, config.tile_n)):
        short_runs = not side.read.along_k and count * side.read.operand.dtype.itemsize < _LINE // 2
        lines += count * ((side.vectorised and not side.fast) + short_runs)
    transposed = config.kernel == "tma" and not problem.weight_only and fit.via_registers(problem, config)
    return lines / (config.tile_m + config.tile_n) + _THROUGH_REGISTERS * transposed


def _surplus(a: Staged, b: Staged, config: Config) -> int:
    """Lines that TMA loads beyond the tile: where they are contiguous, it takes 64 at a time."""
    wide, lines = (a, config.tile_m) if config.swap else (b, config.tile_n)
    return -lines % 64 if config.kernel == "tma" and not wide.read.along_k and lines > 32 else 0


def _read_bytes(staged: Staged, tile: int) -> float:
    side = staged.read
    return side.nbytes * _short_runs(_LINE if side.along_k else tile * side.operand.dtype.itemsize, 12)


def _short_runs(nbytes: int, overhead: int) -> float:
    """How much longer memory takes where a tile has less than a cache line of each row, at `overhead` bytes a run."""
    return 1 + overhead * max(0, 1 / max(nbytes, 32) - 1 / _LINE)


def _copy_us(staged: Staged) -> float:
    return _COPY_START_US + _COPY_US_PER_MB * (staged.source.nbytes + staged.nbytes) / 1e6


def _epilogue_weight(problem: Problem) -> float:
    weight = _ACTIVATION_WEIGHT.get(problem.activation, 1) / (2 if problem.gated else 1)
    weight += 0.1 * sum(vector is not None for vector in (problem.bias, problem.scale_a, problem.scale_b))
    weight += 0.15 * max(0, problem.d.dtype.itemsize - problem.a.dtype.itemsize)
    return weight + sum(matrix is not None for matrix in (problem.c, problem.preactivation))


def _single_stores_us(problem: Problem, config: Config) -> float:
    """More for a tile whose rows of D are unaligned. No product hides it: beside one, TMA's kernel stores slower."""
    vector = vector_length(problem.d)
    if config.split > 1 or (vector > 1 and problem.width % vector == 0 and problem.grouping is not Grouping.COLUMNS):
        return 0
    slowdown = 1.0
    if config.kernel == "tma":
        short_rows = 1 if config.swap else max(1, 32 / fit.store_piece(problem, config))
        slowdown = resident_tiles(problem, config) * short_rows
    return _SINGLE_STORE_US * slowdown * min(problem.m, config.tile_m) * min(problem.n, config.tile_n)
