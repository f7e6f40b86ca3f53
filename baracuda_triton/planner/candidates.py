"""The configs that a table's tiles give for one layer."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..backends import BACKENDS, Config
from ..backends.config import exact_depth
from ..backends.lowering import fixed_obstacle, main_loop_of
from ..backends.staging import MainLoop, multiplicands
from ..problem import HOST, Problem
from ..types import MathPrecision
from .cost import Coefficients, Profile, features_of, partial_bytes, predict, profile_of, sliced_depth

_FREE_WORKSPACE = 64 << 20  # a plan may want this, and twice its operands' bytes
_MOST_SLICES = 128
_BLOCKS_PER_SM = (1, 2, 4)  # what splits of K aim for
_FAMILIES = {
    MathPrecision.F16: "16-bit",
    MathPrecision.BF16: "16-bit",
    MathPrecision.INT8: "int8",
    MathPrecision.INT4: "int4",
    MathPrecision.BINARY: "1-bit",
    MathPrecision.FP8: "fp8",
    MathPrecision.TF32: "tf32",
    MathPrecision.F32: "f32",
    MathPrecision.F32_SPLIT: "split f32",
    MathPrecision.F16X3: "f16x3",
    MathPrecision.F64: "f64",
}


def family_of(problem: Problem) -> str:
    return f"{8 // problem.b_kind.packing}-bit weights" if problem.weight_only else _FAMILIES[problem.arithmetic.math]


class Candidates:
    """Each tile as a layer may use it: with the stages that fit, packed or not, and split in several ways."""

    def __init__(
        self, problem: Problem, tiles: Mapping[Config, Coefficients], wanted: Callable[[Config], bool] = bool
    ) -> None:
        """The problem's sizes need only be typical."""
        self.tiles: list[Config] = []
        self.configs: list[Config] = []  # a split of 2 stands for any
        rows = []
        # The split that aims for 0 blocks is the one that keeps an integer sum from overflowing.
        aims = (*_BLOCKS_PER_SM, 0) if problem.arithmetic.accumulator == torch.int32 else _BLOCKS_PER_SM
        for tile, loop in (variant for variant in _variants(problem, tiles) if wanted(variant[1].config)):
            profile = profile_of(loop)
            for aim in aims if loop.config.split > 1 else (-1,):
                self.tiles.append(tile)
                self.configs.append(loop.config)
                rows.append((aim, *profile, *tiles[tile]))
        fields = len(Profile._fields)
        self._aims, *columns = np.array(rows, dtype=float).T.copy()[:, :, None]
        self._profile, self._coefficients = Profile(*columns[:fields]), Coefficients(*columns[fields:])

    def estimate(self, problem: Problem, limit: Any) -> tuple[np.ndarray, np.ndarray]:
        """Times and splits, by config and by size. `problem` may have an array of sizes, and `limit` one of workspaces.
        A time is infinite where the config makes no sense."""
        profile, (a, b), batches = self._profile, multiplicands(problem), problem.outer * problem.batch
        tiles = np.ceil(problem.m / profile.tile_m) * np.ceil(problem.n / profile.tile_n) * batches
        wanted = np.floor(np.minimum(self._aims * problem.device.sm_count / tiles, problem.k / (2 * profile.step)))
        exact = np.where(problem.k > exact_depth(problem), np.ceil(problem.k / (exact_depth(problem) // 2)), 1)
        wanted = np.maximum(1, np.where(self._aims == 0, exact, np.minimum(wanted, _MOST_SLICES)))
        splits = np.maximum(1, np.ceil(problem.k / np.maximum(1, sliced_depth(problem, profile.step, wanted))))
        if problem.device == HOST:
            times = _interpreter_steps(problem, profile, tiles * splits)
        else:
            times = predict(features_of(problem, profile, splits), self._coefficients)
        workspace = a.nbytes * profile.a_copy + b.nbytes * profile.b_copy + partial_bytes(problem, profile, splits)
        pointless = ((self._aims >= 0) & (splits == 1)) | (workspace > limit)
        return np.where(pointless, np.inf, times), np.broadcast_to(splits, pointless.shape)

    def fewest_for(self, times: np.ndarray, most: int) -> np.ndarray:
        """Whether each row is of the `most` configs, taken greedily, that between them come nearest the best times."""
        starts = np.flatnonzero(abs(self._aims) == 1)  # each config's first row
        logs = np.log(np.minimum.reduceat(times, starts).clip(1e-9, 1e30))
        losses, left, kept = (
            np.minimum(logs - logs.min(0), 1) ** 2,
            np.ones(times.shape[1]),
            np.zeros(len(starts), bool),
        )
        for _ in range(most):
            best = np.minimum(losses, left).sum(1).argmin()
            if (losses[best] < left).any():
                left, kept[best] = np.minimum(losses[best], left), True
        return kept.repeat(np.diff(starts, append=len(times)))


def workspace_limit(problem: Problem) -> Any:
    return _FREE_WORKSPACE + 2 * (sum(x.nbytes for x in multiplicands(problem)) + problem.d_bytes)


def _variants(problem: Problem, tiles: Iterable[Config]) -> Iterator[tuple[Config, MainLoop]]:
    staged: dict[Hashable, MainLoop | None] = {}  # staging looks at little of a config
    for tile in tiles:
        backend = BACKENDS[tile.kernel]
        for pack in (tile.pack,) if backend.PACKS_AS_NEEDED or problem.split_f32 else (False, True):
            key = (tile.kernel, pack, tile.swap, min(tile.mma_shape) == 1)
            if key not in staged:
                staged[key] = main_loop_of(problem, tile._replace(pack=pack))
            if (like := staged[key]) is None or (pack and not (like.a.nbytes or like.b.nbytes)):
                continue
            for split in (1, 2) if tile.cluster_size == 1 else (1,):
                loop = MainLoop(problem, tile._replace(pack=pack, split=split), like.a, like.b)
                if fixed_obstacle(loop):
                    break
                while loop.config.stages >= 2 and backend.shared_memory(loop) > problem.device.shared_memory:
                    loop = loop._replace(config=loop.config._replace(stages=loop.config.stages - 1))
                if loop.config.stages >= 2:
                    yield tile, loop


def _interpreter_steps(problem: Problem, profile: Profile, tiles: Any) -> Any:
    """Python's overhead for each step, and NumPy's time for each element, in units of the former."""
    tile_m, tile_n, step = profile[:3]
    elements = (tile_m + tile_n) * step + tile_m * tile_n * (1 + step / 64)
    detour = np.where((profile.a_copy + profile.b_copy > 0) == bool(problem.split_f32), 1, 100)
    return tiles * (2 + np.ceil(problem.k / step)) * (1 + elements / 30_000) * detour
