"""How long a config should take: features that count its work, times coefficients that were fitted to its tile.

What does not change with a layer's rows is worked out once, as a `Profile`. The rest is written for NumPy, so that
one pass predicts every config at many sizes.
"""

from typing import Any, NamedTuple

import numpy as np

from ..backends import BACKENDS
from ..backends.arguments import PREFETCHED_WHOLE
from ..backends.config import step_depth
from ..backends.staging import MainLoop, multiplicands, partial_sums
from ..problem import DECLARED, GROUPED_SIZE, Grouping, Problem
from ..types import ActivationKind, MathPrecision

_COPY_START_US, _COPY_US_PER_MB = 1.5, 0.4
_SUM_START_US, _SUM_US_PER_MB, _SUM_US_PER_SLICE = 1.3, 0.45, 0.07
_SINGLE_STORE_US = 1.4e-4  # for an element
# Calibration stops short of this K. Beyond it, a tile that rereads more took 1.6 times its estimate.
_LONG_K, _LONG_K_US_PER_MB = 65536, 0.02
_SEARCH_US = 0.7  # to find a tile's group
_ACTIVATION_WEIGHT = {None: 0.0, ActivationKind.RELU: 0.1}  # against one that takes an exponential
_NEVER_TRANSPOSED = (MathPrecision.TF32, MathPrecision.INT8, MathPrecision.FP8)
_LINE = 128


class Coefficients(NamedTuple):
    """What one tile costs, in microseconds unless said. Here and below, fields may be arrays."""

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


class Features(NamedTuple):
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
    extra_us: Any  # what is predicted alike for every tile: packing, summing slices, finding groups and so on


def predict(work: Features, cost: Coefficients) -> Any:
    """Throughput, latency and memory each bound the time. Norms blend them, since they overlap only in part."""
    steps = work.steps * work.slowdown * (1 + cost.outside * work.outside + cost.misfit * work.misfit)
    throughput = work.tiles * steps * (cost.step + cost.crowding * work.busy)
    latency = work.rounds * steps * cost.lone_step * (1 + cost.cold * work.cold)
    epilogues = 1 + (work.tiles - 1) / (1 + cost.hiding * steps * (work.rounds < work.tiles))
    ends = work.tiles * cost.tile + work.rounds * cost.lone_tile + epilogues * cost.epilogue * work.epilogue
    compute = ((throughput**2) ** 2 + (latency**2) ** 2) ** 0.25 + ends
    memory = work.megabytes * cost.megabyte + work.reread * cost.reread
    return cost.start + cost.late * work.late + work.extra_us + (compute**2 * compute + memory**2 * memory) ** (1 / 3)


class Profile(NamedTuple):
    tile_m: Any
    tile_n: Any
    step: Any
    in_parts: Any
    slowdown: Any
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
    blocks_per_sm: Any
    single_stores: Any
    misfit: Any
    searches_each_round: Any


def profile_of(loop: MainLoop) -> Profile:
    problem, config = loop.problem, loop.config
    own = BACKENDS[config.kernel].traits(loop)
    slowdown, misfit, ratios = 1 + _transposing(loop), own.misfit, []
    for x, rows in ((loop.a, config.tile_m), (loop.b, config.tile_n)):
        size, share = x.read.layout.dtype.itemsize, rows / (config.tile_m + config.tile_n)
        run = _LINE if x.read.k_major else rows * size
        misfit += share * ((x.vectorised and not x.fast) + (run < _LINE // 2))
        if not x.vectorised:  # its elements load one by one, and below 4 bytes without `cp.async`
            each_thread = (config.tile_m + config.tile_n) * config.tile_k / x.read.kind.packing / (32 * config.warps)
            slowdown += share * (12 / size if size >= 4 else each_thread / 12)
        source = x.source.nbytes or 1
        read = x.read.nbytes / source
        ratios += [x.nbytes / source, read, read * _short_runs(run, 12)]
    d_moved = _short_runs(config.tile_n * problem.d.dtype.itemsize, 40)
    tile = config.tile_m, config.tile_n, step_depth(problem, config)
    return Profile._make([*tile, loop.in_parts, slowdown, *ratios, d_moved, *own._replace(misfit=misfit)])


def features_of(problem: Problem, profile: Profile, split: Any) -> Features:
    """The problem's m or k, the profile's fields and `split` may be arrays that broadcast together."""
    m, n, k, matrices = _typical_matrix(problem)
    tile_m, tile_n, step = profile[:3]
    sm_count, pdl, whole = problem.device.sm_count, problem.device.has_pdl, split == 1
    tiles = matrices * split * _tiles_along(problem, "m", m, tile_m) * _tiles_along(problem, "n", n, tile_n)
    per_sm = np.ceil(tiles / sm_count)
    rounds = np.ceil(per_sm / profile.resident)
    steps = np.where(whole, _tiles_along(problem, "k", k, step), np.ceil(sliced_depth(problem, step, split) / step))
    rows, columns = np.minimum(m, tile_m), np.minimum(n, tile_n)
    inside = (rows + columns) / (tile_m + tile_n) * np.minimum(1, k / np.maximum(steps * split * step, 1))

    a, b = (x.nbytes / 1e6 for x in multiplicands(problem))
    read = a * profile.a_read + b * profile.b_read
    partials = partial_bytes(problem, profile, split) / 1e6
    extra_us = (partials > 0) * (_SUM_START_US + _SUM_US_PER_MB * partials + _SUM_US_PER_SLICE * split)
    for size, copy in ((a, profile.a_copy), (b, profile.b_copy)):
        extra_us = extra_us + (copy > 0) * (_COPY_START_US + _COPY_US_PER_MB * size * (1 + copy))
    stored = np.minimum(problem.m, tile_m) * np.minimum(problem.n, tile_n)
    extra_us = extra_us + per_sm * stored * (_SINGLE_STORE_US * profile.single_stores)
    if problem.grouping is not Grouping.NONE:
        extra_us = extra_us + _SEARCH_US * np.where(profile.searches_each_round, rounds, 1)
    moved = a * profile.a_moved + b * profile.b_moved
    # Split f32 is six products of parts, in three launches that add to the same sums.
    moved = moved + profile.in_parts * (5 * moved + 4 * partials)
    result_size = sum(x.dtype.itemsize for x in (problem.d, problem.c, problem.preactivation) if x)
    reread = np.maximum(0, tiles * steps * inside * (profile.step_bytes / 1e6) - read)
    return Features(
        tiles=per_sm,
        rounds=rounds,
        busy=tiles / sm_count / per_sm,
        late=pdl & (2 * tiles > sm_count * profile.blocks_per_sm),
        cold=pdl & (read > PREFETCHED_WHOLE / 1e6),
        steps=steps,
        slowdown=profile.slowdown,
        outside=1 - inside,
        misfit=profile.misfit,
        epilogue=whole * _epilogue_weight(problem),
        megabytes=moved + m * n * matrices * result_size / 1e6 * np.where(problem.n > tile_n, profile.d_moved, 1),
        reread=reread,
        extra_us=extra_us + (k > _LONG_K) * _LONG_K_US_PER_MB * reread,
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
    return 1 + overhead * max(0, 1 / max(nbytes, 32) - 1 / _LINE)


def _epilogue_weight(problem: Problem) -> float:
    weight = _ACTIVATION_WEIGHT.get(problem.activation, 1) / (2 if problem.gated else 1)
    weight += 0.15 * max(0, problem.d.dtype.itemsize - problem.a.dtype.itemsize)
    others = problem.layouts.present().keys() - {"a", "b", "d"}
    return weight + sum(1 if DECLARED[name].is_matrix else 0.1 for name in sorted(others))
