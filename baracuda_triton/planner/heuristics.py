"""The config for a problem: a user's tuned entry if there is one, else the table's tile with the best estimate.

Sizes along a layer's row axis fall into buckets, which are chosen for by their largest size, an octave at a time.
So a new row count costs a look-up, and a choice depends on nothing that ran before.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..backends import BACKENDS, Config, can_run
from ..backends.lowering import obstacle_to, runnable_loop, workspace_bytes
from ..backends.staging import UNREADABLE
from ..errors import NotSupportedError
from ..problem import ALIGNMENT, HOST, SIZE_LIMIT, Grouping, Layout, Problem
from ..types import ArchSku, PlanPreference
from .cache import PlanCache, forget_plans
from .candidates import Candidates, family_of, workspace_limit
from .cost_tables import calibration_of, tiles_for
from .outline import Outline, along_m, outline_of
from .user_tables import tuned_config, warn_of_entry

_FIRST_OCTAVE = (*range(1, 17), *range(32, 513, 16))  # tiles' sides are 1, 8 or multiples of 16
_BUCKETS_AN_OCTAVE = 32
_TYPICAL_SIZE = 1024
# Up to the last of these sizes, a layer keeps to the few configs that serve them best, so that it compiles few kernels.
_SIZES = [1, 4, 8, 16, 32, 48, 64, 96, *(eighths << bit for bit in range(4, 9) for eighths in range(8, 16)), 4096]
_PROBES = np.array([1 << bit for bit in range(4, 13)] * 2 + _SIZES, dtype=float)  # powers of two are the commonest
_SHORTLIST, _OFF_THE_LIST = 11, 1.3  # how many; and the factor on the others' estimates
_INVARIANT_ROWS = 256  # batch-invariant plans are chosen as if for this many rows, and `_TYPICAL_SIZE` for N or K
_layers: PlanCache["LayerChoices"] = PlanCache(512)


class Choice(NamedTuple):
    config: Config
    reason: str
    table: Path | None = None  # the user's, if it came from there


def choose(problem: Problem, outline: Outline, preference: PlanPreference, use_tuned: bool = True) -> Choice:
    if use_tuned and not preference.batch_invariant and (tuned := tuned_config(problem)):
        config, path = tuned
        if _allowed(problem, config, preference):
            return Choice(config, f"tuned on this GPU, in {path}", path)
        # An entry also stands for operands that lie otherwise than those it was tuned on, and may not suit them.
        if (obstacle := obstacle_to(problem, config)) not in (None, UNREADABLE):
            warn_of_entry(path, problem, obstacle)
    if preference.batch_invariant:  # its choice is made for one M, so it must not be shared along K
        outline = along_m(outline)
    # Any other limit on the workspace may fall within a bucket.
    choice = None if preference.max_workspace_bytes else choices_of(outline, preference).choice_at(outline.size)
    if choice := choice or next(_ranked(problem, preference), None):
        return choice
    raise NotSupportedError("a product with 2^31 tiles or more is not supported")


def ranked_configs(problem: Problem, preference: PlanPreference = PlanPreference()) -> list[Config]:  # noqa: B008
    """Every sensible config, best estimate first."""
    return list(dict.fromkeys(choice.config for choice in _ranked(problem, preference)))


@functools.cache
def bucket_tops(octave: int) -> Sequence[int]:
    """Octave 0 reaches 512, and each later one twice as far."""
    if not octave:
        return _FIRST_OCTAVE
    step = (256 << octave) // _BUCKETS_AN_OCTAVE
    return [min(top, SIZE_LIMIT - 1) for top in range((256 << octave) + step, (512 << octave) + 1, step)]


def bucket_of(size: int) -> tuple[int, int]:
    """Its octave, and its index there."""
    octave = max((size - 1).bit_length() - 9, 0)
    return octave, bisect.bisect_left(bucket_tops(octave), size)


def _ranked(problem: Problem, preference: PlanPreference) -> Iterator[Choice]:
    outline = along_m(outline_of(problem)) if preference.batch_invariant else outline_of(problem)
    unlimited = preference._replace(max_workspace_bytes=None)
    choices = choices_of(outline, unlimited).ranking(*bucket_of(outline.size))
    return (choice for choice in choices if _allowed(problem, choice.config, preference))


def read_tables_again() -> None:
    """After a calibration."""
    calibration_of.cache_clear()
    _candidates_for.cache_clear()
    forget_plans()


def choices_of(outline: Outline, preference: PlanPreference) -> "LayerChoices":
    key = (outline.layer, preference)
    return _layers.get(key) or _layers.keep(key, LayerChoices(outline, preference))


class LayerChoices:
    """The choices for all problems that differ only along their row axis."""

    def __init__(self, outline: Outline, preference: PlanPreference) -> None:
        self._outline, self._preference = outline, preference
        problem = outline.problem_at(_TYPICAL_SIZE)
        self._fixed = _without_batch(problem) if preference.batch_invariant else None
        self._candidates, self._reason = _candidates_for(_typical(self._fixed or problem), preference)
        self._cheapest: dict[int, list[tuple[int, float, float]]] = {}  # by octave: each bucket's row, time and split
        self._choices: dict[tuple[int, int], Choice | None] = {}
        odd = outline.axis == "k"  # a bucket holds sizes of K that do not end on a whole vector
        self._allowed_at = functools.cache(lambda size, x: _allowed(outline.problem_at(size | odd), x, preference))

    def choice_at(self, size: int) -> Choice | None:
        bucket = bucket_of(size)
        if bucket not in self._choices:
            self._choices[bucket] = self._best_of(*bucket)
        return self._choices[bucket]

    def ranking(self, octave: int, index: int) -> Iterator[Choice]:
        """The untuned choice, and then the others by their estimates."""
        times, splits = (x[:, index] for x in self._bucket_estimates(octave))
        rows, first = times.argsort(kind="stable")[: np.isfinite(times).sum()], self._winners(times[:, None], octave)[0]
        return (self._choice(row, times[row], splits[row]) for row in sorted(rows, key=lambda row: row != first))

    def _best_of(self, octave: int, index: int) -> Choice | None:
        if octave not in self._cheapest:
            times, splits = self._bucket_estimates(octave)
            at = self._winners(times, octave), np.arange(times.shape[1])
            self._cheapest[octave] = list(zip(*(x.tolist() for x in (at[0], times[at], splits[at])), strict=True))
        choice, tops = self._choice(*self._cheapest[octave][index]), bucket_tops(octave)
        # What can run one size can run any smaller, so one check mostly serves a whole octave.
        if self._allowed_at(tops[-1], choice.config) or self._allowed_at(tops[index], choice.config):
            return choice
        return next((x for x in self.ranking(octave, index) if self._allowed_at(tops[index], x.config)), None)

    def _winners(self, times: np.ndarray, octave: int) -> np.ndarray:
        """The row for each column."""
        if self._fixed or bucket_tops(octave)[-1] > _PROBES[-1]:
            return times.argmin(0)
        return np.where(self._shortlist[:, None], times, times * _OFF_THE_LIST).argmin(0)

    @functools.cached_property
    def _shortlist(self) -> np.ndarray:
        return self._candidates.fewest_for(self._estimates(_PROBES, _PROBES)[0], _SHORTLIST)

    def _bucket_estimates(self, octave: int) -> list[np.ndarray]:
        tops = np.array(bucket_tops(octave), dtype=float)
        return self._estimates(np.concatenate([[(256 << octave) * bool(octave)], tops[:-1]]) + 1, tops)

    def _estimates(self, bottoms: np.ndarray, tops: np.ndarray) -> list[np.ndarray]:
        most, least = (self._fixed or self._outline.problem_at(sizes) for sizes in (tops, bottoms))
        found = self._candidates.estimate(most, workspace_limit(least) * (self._preference.max_workspace_bytes != 0))
        return [np.broadcast_to(x, (len(x), len(tops))) for x in found]

    def _choice(self, row: int, microseconds: float, split: float) -> Choice:
        config = self._candidates.configs[row]
        return Choice(config._replace(split=int(split)) if split > 2 else config, self._reason % {"us": microseconds})


@functools.lru_cache(maxsize=256)
def _candidates_for(typical: Problem, preference: PlanPreference) -> tuple[Candidates, str]:
    """With the reason to give for the best of them."""
    device, family = typical.device, family_of(typical)
    arch = device.arch if preference.allow_sm90a else ArchSku.SM80
    tiles, table = tiles_for(device, arch, family, calibrated=not preference.batch_invariant)
    reason = f"the best estimate (%(us).1f us) among the {family} tiles of {table.replace('%', '%%')}"
    reason += f", for {_INVARIANT_ROWS} rows: the same whatever the batch" * preference.batch_invariant
    candidates = Candidates(typical, tiles, functools.partial(_preferred, typical, preference))
    return candidates, "the tile that needs the fewest steps of the interpreter" if typical.device == HOST else reason


def _typical(problem: Problem) -> Problem:
    """With only as much of its sizes as decides how its operands are read and stored, so that layers share it."""
    n = (_TYPICAL_SIZE + math.gcd(problem.width, ALIGNMENT)) * (1 + problem.gated)
    batch, outer = min(problem.batch, 2), min(problem.outer, 2)
    return problem._replace(m=_TYPICAL_SIZE, n=n, k=_TYPICAL_SIZE * bool(problem.k), batch=batch, outer=outer)


def _preferred(problem: Problem, preference: PlanPreference, config: Config) -> bool:
    backend, limit = BACKENDS[config.kernel], preference.max_workspace_bytes
    if (backend.ARCH is ArchSku.SM90A and not preference.allow_sm90a) or (
        limit == 0 and backend.scratch_bytes(problem)
    ):
        return False
    # Whether an operand could be packed would depend on the batch; so does the order of a GEMV tile's sum.
    cannot_pack = limit is not None or problem.grouping is Grouping.POINTER_ARRAY
    varies = config.split * config.cluster_k > 1 or config.mma_shape[1] == 1
    varies |= cannot_pack and (config.pack or backend.PACKS_AS_NEEDED)
    return not (varies and preference.batch_invariant)


def _allowed(problem: Problem, config: Config, preference: PlanPreference) -> bool:
    if not (_preferred(problem, preference, config) and can_run(problem, config)):
        return False
    wanted, limit = workspace_bytes(runnable_loop(problem, config)), preference.max_workspace_bytes
    return preference.batch_invariant or wanted <= min(workspace_limit(problem), wanted if limit is None else limit)


def _without_batch(problem: Problem) -> Problem:
    """The problem with all replaced that other rows or groups could change: their sizes, and where operands lie."""
    apart = problem.grouping is Grouping.POINTER_ARRAY
    n = _TYPICAL_SIZE if apart or problem.grouping is Grouping.COLUMNS else problem.n
    k = _TYPICAL_SIZE if apart or problem.grouping is Grouping.DEPTH else problem.k
    by_rows = problem.b.col_stride == 1 and not apart and min(n, k) > 1
    a, d = (Layout(x.dtype, _TYPICAL_SIZE, 1) for x in (problem.a, problem.d))
    b = Layout(problem.b.dtype, *((_TYPICAL_SIZE, 1) if by_rows else (1, _TYPICAL_SIZE)))
    layouts = problem.layouts._replace(a=a, b=b, d=d, c=None, preactivation=None)
    batch = 1 if problem.grouping is Grouping.NONE else 2
    return problem._replace(m=_INVARIANT_ROWS, n=n, k=k, batch=batch, outer=1, layouts=layouts)
