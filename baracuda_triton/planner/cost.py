"""How long a config should take: features that count its work, times coefficients that were fitted to its tile.

What does not change with a layer's rows is worked out once, as a `Profile`. The rest is written for NumPy, so that
one pass predicts every config at many sizes.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..backends import BACKENDS
from ..backends.config import step_depth
from ..backends.staging import MainLoop, multiplicands, partial_sums
from ..problem import DECLARED, GROUPED_SIZE, Grouping, Problem
from ..problem.operands import CACHE_LINE
from ..types import ActivationKind, MathPrecision

_COPY_START_US, _COPY_US_PER_MB = 1.5, 0.4
_SUM_START_US, _SUM_US_PER_MB, _SUM_US_PER_SLICE = 1.3, 0.45, 0.07
_DRIFT_STEPS = 512  # over so many, blocks that share an operand drift apart, and find less of it in L2
_SMALL_MB = 6.5  # operands that arrive without queueing in memory
# Against rows that are aligned to 16 bytes: those aligned to more, and a tile that takes part of a line of each.
_OFF_LINE, _PART_OF_A_LINE = {CACHE_LINE: 0, 64: 0.18, 32: 0.35}, 0.25
_SEARCH_US = 0.7  # to find a tile's group
# Against an activation that takes an exponential.
_ACTIVATION_WEIGHT: dict[Any, float] = {None: 0.0, ActivationKind.RELU: 0.1, ActivationKind.RELU2: 0.1}
_NEVER_TRANSPOSED = (MathPrecision.TF32, MathPrecision.INT8, MathPrecision.FP8)


class Coefficients(NamedTuple):
    """What one tile costs, in microseconds unless said. Here and below, fields may be arrays."""

    start: Any  # once
    step: Any  # for a step of K, on an SM that is kept busy
    crowding: Any  # more for a step, when every SM draws on L2
    lone_step: Any  # for a step of a block that nothing else hides
    cold: Any  # a factor on that, for large operands
    tile: Any  # to begin and store a tile, on a busy SM
    lone_tile: Any
    epilogue: Any  # more for a tile with a heavy epilogue
    hiding: Any  # how much of that each step of another tile hides
    megabyte: Any  # to or from memory
    reread: Any  # for a megabyte that another tile has brought into L2
    drift: Any  # more for that, late in a long K
    outside: Any  # a factor on steps, for the share of a tile that lies outside the operands
    misfit: Any  # a factor on steps, for operands in the wrong order or type
    off_line: Any  # a factor on steps, for the share of a tile whose rows start within a cache line
    transposed: Any  # a factor on steps, for the share of a tile that is not K-major
    unaligned: Any  # more for a tile whose rows of D are not aligned
    passes: Any  # a factor on the time of other kernels and of searches


class Features(NamedTuple):
    """The work of one config on one problem."""

    tiles: Any  # on the busiest SM
    rounds: Any  # of blocks that run together there
    busy: Any  # the average SM's tiles over the busiest one's
    cold: Any  # 0 or 1
    steps: Any
    slowdown: Any  # from loads that cannot take whole vectors, and tiles that must be transposed
    outside: Any
    misfit: Any
    off_line: Any
    transposed: Any
    unaligned: Any
    epilogue: Any
    megabytes: Any
    reread: Any
    drift: Any
    extra_us: Any  # on Hopper: packing, summing slices and finding groups


def predict(work: Features, cost: Coefficients) -> Any:
    """Throughput, latency and memory each bound the time. Norms blend them, since they overlap only in part."""
    layouts = cost.misfit * work.misfit + cost.off_line * work.off_line + cost.transposed * work.transposed
    steps = work.steps * work.slowdown * (1 + cost.outside * work.outside + layouts)
    throughput = work.tiles * steps * (cost.step + cost.crowding * work.busy)
    latency = work.rounds * steps * cost.lone_step * (1 + cost.cold * work.cold)
    epilogues = 1 + (work.tiles - 1) / (1 + cost.hiding * steps * (work.rounds < work.tiles))
    ends = work.tiles * (cost.tile + cost.unaligned * work.unaligned) + work.rounds * cost.lone_tile
    ends = ends + epilogues * cost.epilogue * work.epilogue
    compute = ((throughput**2) ** 2 + (latency**2) ** 2) ** 0.25 + ends
    memory = work.megabytes * cost.megabyte + work.reread * (cost.reread + cost.drift * work.drift)
    return cost.start + cost.passes * work.extra_us + (compute**2 * compute + memory**2 * memory) ** (1 / 3)


class Profile(NamedTuple):
    tile_m: Any
    tile_n: Any
    step: Any
    cluster_m: Any
    cluster_n: Any
    cluster_k: Any
    in_parts: Any
    is_f16x3: Any
    slowdown: Any
    off_line: Any
    transposed: Any
    # For each byte of A, and of B: the bytes of its copy, those that the main loop reads, and what that counts as.
    a_copy: Any
    a_read: Any
    a_moved: Any
    b_copy: Any
    b_read: Any
    b_moved: Any
    d_moved: Any
    # The backend's `Traits`, with what is common to all added to the misfit.
    step_bytes: Any
    resident: Any
    single_stores: Any
    misfit: Any
    searches_each_round: Any
    sums_rows: Any


def profile_of(loop: MainLoop) -> Profile:
    problem, config = loop.problem, loop.config
    own = BACKENDS[config.kernel].traits(loop)
    slowdown, misfit, ratios = 1 + _transposing(loop), own.misfit, []
    off_line = transposed = 0.0
    for x, rows in ((loop.a, config.tile_m), (loop.b, config.tile_n)):
        size, share = x.read.layout.dtype.itemsize, rows / (config.tile_m + config.tile_n)
        run = CACHE_LINE if x.read.k_major else rows * size
        misfit += share * ((x.vectorised and not x.fast) + (run < CACHE_LINE // 2))
        of_rows = _OFF_LINE.get(math.gcd(max(x.read.layout.strides[:2]) * size, CACHE_LINE), 1)
        off_line += share * (of_rows or _PART_OF_A_LINE * (run % CACHE_LINE > 0))
        transposed += share * (not x.read.k_major)
        if not x.vectorised:  # its elements load one by one, and below 4 bytes without `cp.async`
            each_thread = (config.tile_m + config.tile_n) * config.tile_k / x.read.kind.packing / (32 * config.warps)
            slowdown += share * (12 / size if size >= 4 else each_thread / 12)
        source = x.source.nbytes or 1
        read = x.read.nbytes / source
        ratios += [x.nbytes / source, read, read * _short_runs(run, 12)]
    d_moved = _short_runs(config.tile_n * problem.d.dtype.itemsize, 40)
    tile = config.tile_m, config.tile_n, step_depth(problem, config), *config[-3:]
    reading = loop.in_parts, loop.is_f16x3, slowdown, off_line, transposed
    return Profile._make([*tile, *reading, *ratios, d_moved, *own._replace(misfit=misfit)])


def features_of(problem: Problem, profile: Profile, split: Any) -> Features:
    """The problem's m or k, the profile's fields and `split` may be arrays that broadcast together."""
    m, n, k, matrices = _typical_matrix(problem)
    tile_m, tile_n, step, cluster_m, cluster_n, cluster_k = profile[:6]
    cluster, slices = cluster_m * cluster_n * cluster_k, split * cluster_k
    clusters = _tiles_along(problem, "m", m, cluster_m * tile_m) * _tiles_along(problem, "n", n, cluster_n * tile_n)
    tiles, sm_count = matrices * split * cluster * clusters, problem.device.sms_for(cluster)
    per_sm = np.ceil(tiles / sm_count)
    rounds = np.ceil(per_sm / profile.resident)
    steps = np.where(
        slices == 1, _tiles_along(problem, "k", k, step), np.ceil(sliced_depth(problem, step, slices) / step)
    )
    rows, columns = np.minimum(m, tile_m), np.minimum(n, tile_n)
    inside = (rows + columns) / (tile_m + tile_n) * np.minimum(1, k / np.maximum(steps * slices * step, 1))

    a, b = (x.nbytes / 1e6 for x in multiplicands(problem))
    read = a * profile.a_read + b * profile.b_read
    partials = partial_bytes(problem, profile, split) / 1e6
    extra_us = (partials > 0) * (_SUM_START_US + _SUM_US_PER_MB * partials + _SUM_US_PER_SLICE * split)
    for size, copy in ((a, profile.a_copy), (b, profile.b_copy)):
        extra_us = extra_us + (copy > 0) * (_COPY_START_US + _COPY_US_PER_MB * size * (1 + copy))
    extra_us = extra_us + profile.is_f16x3 * (2 * _COPY_START_US + _COPY_US_PER_MB * (a + b))
    if problem.row_sums:
        extra_us = extra_us + (1 - profile.sums_rows) * (_COPY_START_US + _COPY_US_PER_MB * a)
    if problem.grouping is not Grouping.NONE:
        extra_us = extra_us + _SEARCH_US * np.where(profile.searches_each_round, rounds, 1)
    moved = a * profile.a_moved + b * profile.b_moved
    # Split f32 is six products of parts, in three launches that add to the same sums. f16x3 is three.
    moved = moved + profile.in_parts * (5 * moved + 4 * partials) + profile.is_f16x3 * 2 * moved
    result_size = sum(x.dtype.itemsize for x in (problem.d, problem.c, problem.preactivation) if x)
    reread = np.maximum(0, tiles * steps * inside * (profile.step_bytes / 1e6) - read)
    return Features(
        tiles=per_sm,
        rounds=rounds,
        busy=tiles / sm_count / per_sm,
        cold=read > _SMALL_MB,
        steps=steps,
        slowdown=profile.slowdown,
        outside=1 - inside,
        misfit=profile.misfit,
        off_line=profile.off_line,
        transposed=profile.transposed,
        unaligned=profile.single_stores * rows * columns / (tile_m * tile_n),
        epilogue=(split == 1) * _epilogue_weight(problem),
        megabytes=moved + m * n * matrices * result_size / 1e6 * np.where(problem.n > tile_n, profile.d_moved, 1),
        reread=reread,
        drift=steps / (steps + _DRIFT_STEPS),
        extra_us=extra_us,
    )


def sliced_depth(problem: Problem, step: Any, split: Any) -> Any:
    """`slice_depth`, for arrays."""
    unit = np.maximum(step, 32 * problem.a_kind.packing)
    return np.ceil(problem.k / (split * unit)) * unit


def partial_bytes(problem: Problem, profile: Profile, split: Any) -> Any:
    sums = partial_sums(problem)
    return np.where(split > 1, split, profile.in_parts) * (problem.outer * sums.outer_stride * sums.dtype.itemsize)


def _typical_matrix(problem: Problem) -> tuple[Any, Any, Any, Any]:
    """m, n and k of an average batch or group, and how many there are."""
    m, n, k, count = problem.m, problem.n, problem.k, problem.batch
    match problem.grouping:
        case Grouping.ROWS | Grouping.POINTER_ARRAY:
            return m / np.minimum(count, m), n, k, np.minimum(count, m)
        case Grouping.COLUMNS:
            return m, n / min(count, n), k, min(count, n)
        case Grouping.DEPTH:
            return m, n, k / count, count
    return m, n, k, count * problem.outer


def _tiles_along(problem: Problem, axis: str, size: Any, tile: Any) -> Any:
    """Groups are taken to be anything from empty to twice the average."""
    return np.maximum(1, size / tile + 0.5) if GROUPED_SIZE.get(problem.grouping) == axis else np.ceil(size / tile)


def _transposing(loop: MainLoop) -> float:
    """`wgmma` transposes only 16-bit tiles. Any other that it reads from shared memory is first rewritten there."""
    if (loop.a if loop.config.swap else loop.b).read.k_major or loop.config.mma_shape[0] < 64:
        return 0
    return 3 * (loop.problem.device.target == 90 and loop.problem.arithmetic.math in _NEVER_TRANSPOSED)


def _short_runs(nbytes: int, overhead: int) -> float:
    """How much longer memory takes where a tile has less than a cache line of each row, at `overhead` bytes a run."""
    return 1 + overhead * max(0, 1 / max(nbytes, 32) - 1 / CACHE_LINE)


def _epilogue_weight(problem: Problem) -> float:
    weight = _ACTIVATION_WEIGHT.get(problem.activation, 1) / (2 if problem.gated else 1)
    weight += 2 * (problem.derivative == "gated")  # twice as much to load and to store
    weight += 0.15 * max(0, problem.d.dtype.itemsize - problem.a.dtype.itemsize)
    others = problem.layouts.present().keys() - {"a", "b", "d"}
    return weight + sum(1 if DECLARED[name].is_matrix else 0.1 for name in sorted(others))
