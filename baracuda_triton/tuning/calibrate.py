"""Measuring and fitting a table of tiles for this GPU: a user's own, or one to ship."""

import collections
import functools
import math
import random
import time
from pathlib import Path

import torch
import triton
from tqdm import tqdm

from ..backends import BACKENDS, Config, can_run
from ..errors import NotSupportedError
from ..planner import plan_with
from ..planner.candidates import Candidates, family_of
from ..planner.cost import Coefficients
from ..planner.cost_tables import Tiles, table_text
from ..planner.heuristics import read_tables_again
from ..planner.user_tables import check_writable, save_text
from ..planner.warming import kernels_of
from ..problem import Device, Problem
from ..runtime.binaries import compile_in_parallel
from ..runtime.launch import Kernel
from ..types import ArchSku, ElementKind
from .fitting import Sample, choose_tiles, fit_coefficients
from .measure import measure
from .samples import sample_problems
from .timing import time_interleaved
from .tuner import require_gpu

_HOPELESS = 1.5  # times the best estimate
_MOST_CONTENDERS, _FAVOURITES, _FEWEST_USES = 28, 2, 6
_SHORTEST_US, _LONGEST_US = 0.5, 3000
_FEWEST_PROBLEMS = 12
_COPIED_MB = 400
# Multiply-adds that an SM does in a microsecond, and the bits that each value takes on its way there.
_PEAKS = {
    "16-bit": (3.4e6, 16),
    "int8": (6.8e6, 8),
    "tf32": (1.7e6, 32),
    "fp8": (6e6, 8),
    "int4": (6.8e6, 8),
    "1-bit": (2e7, 1),
    "f32": (1.8e5, 32),
    "split f32": (5e5, 96),
    "f16x3": (9e5, 48),
    "f64": (2.1e5, 64),
    "8-bit weights": (3e6, 16),
    "4-bit weights": (3e6, 16),
}


def calibrate(device: Device, path: Path, budget_s: float | None = None) -> None:
    """Measure the search space on random problems, fit the cost model to the times, and save the table."""
    require_gpu(device)
    check_writable(path)
    contenders, kernels = planned(sample_problems(device))
    compile_in_parallel(kernels, progress=True)
    samples, deadline = [], time.monotonic() + (budget_s or math.inf)
    with torch.cuda.device(device.ordinal):
        megabyte_us = _megabyte_us()
        for problem, tiles in tqdm(contenders.items(), desc="measuring"):
            if time.monotonic() < deadline:
                samples += measure_samples(problem, tiles)
        samples += _second_look(samples, fitted_families(samples, device, megabyte_us))
    families = fitted_families(samples, device, megabyte_us)
    count = len({sample.problem for sample in samples})
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    save_text(path, table_text(f"{device.arch} code on {device.name}, {versions}: {count} problems", families))
    read_tables_again()


def _megabyte_us() -> float:
    source = torch.randn(_COPIED_MB * 1_000_000 // 8, device="cuda")
    return (
        time_interleaved({"": [functools.partial(torch.neg, source, out=torch.empty_like(source))]})[""][0] / _COPIED_MB
    )


def planned(problems: list[Problem]) -> tuple[dict[Problem, dict[Config, Config]], list[Kernel]]:
    """The configs to measure on each problem, each with the tile that it comes from; and their kernels."""
    likely = {
        problem: [(sample, kernels_of([plan_with(problem, sample.config)])) for sample in _likeliest(problem)]
        for problem in tqdm(problems, desc="planning")
    }
    # Compiling a kernel takes as long as a hundred measurements, so one that is seldom wanted must be a favourite.
    uses = collections.Counter(x for found in likely.values() for x in {x for _, kernels in found for x in kernels})
    contenders: dict[Problem, dict[Config, Config]] = {problem: {} for problem in problems}
    wanted: list[Kernel] = []
    for problem, found in likely.items():
        for rank, (sample, kernels) in enumerate(found):
            if rank < _FAVOURITES or min(uses[kernel] for kernel in kernels) >= _FEWEST_USES:
                contenders[problem][sample.config] = sample.tile
                wanted += kernels
    return contenders, wanted


def _likeliest(problem: Problem) -> list[Sample]:
    """Best estimate first. Estimates are rough as yet, so the later places are spread over all that have a chance."""
    found = _estimated(problem, _priors(family_of(problem), problem.device.arch))
    found.sort(key=lambda sample: sample.microseconds)
    hopeful = [sample for sample in found if sample.microseconds < _HOPELESS * found[0].microseconds]
    first, later = hopeful[: _MOST_CONTENDERS // 2], hopeful[_MOST_CONTENDERS // 2 :]
    return first + random.Random(len(later) + problem.m).sample(later, min(len(later), _MOST_CONTENDERS // 2))


def _estimated(problem: Problem, tiles: dict[Config, Coefficients]) -> list[Sample]:
    candidates = Candidates(problem, tiles)
    times, splits = (x[:, 0].tolist() for x in candidates.estimate(problem, math.inf))
    rows = zip(candidates.tiles, candidates.configs, splits, times, strict=True)
    samples = (Sample(problem, tile, x._replace(split=int(split)), us) for tile, x, split, us in rows if us < math.inf)
    return [sample for sample in dict.fromkeys(samples) if can_run(problem, sample.config)]


def measure_samples(problem: Problem, tiles: dict[Config, Config]) -> list[Sample]:
    """None for a problem that is too large for this card: some have little memory, or slow f64."""
    try:
        if problem.a_kind is ElementKind.F64:
            [probe] = measure(problem, list(tiles)[:1], rounds=1, replay_us=0, check=False).values()
            if probe.median_us > _LONGEST_US:
                return []
        timings = measure(problem, tiles, rounds=3, replay_us=0, check=False)
    except torch.OutOfMemoryError:
        return []
    return [Sample(problem, tiles[config], config, max(x.median_us, _SHORTEST_US)) for config, x in timings.items()]


def unmeasured_favourites(samples: list[Sample], families: dict[str, Tiles]) -> dict[Sample, dict[Config, Config]]:
    """By the fastest sample of each problem, the configs that a fitted model prefers to all that were measured."""
    measured: dict[Problem, dict[Config, Sample]] = collections.defaultdict(dict)
    for sample in samples:
        measured[sample.problem][sample.config] = sample
    favourites = {}
    for problem, known in measured.items():
        if tiles := families.get(family_of(problem)):
            ranked = sorted(_estimated(problem, tiles), key=lambda sample: sample.microseconds)[:_FAVOURITES]
            if ranked[0].config not in known:
                new = {sample.config: sample.tile for sample in ranked if sample.config not in known}
                favourites[min(known.values(), key=lambda sample: sample.microseconds)] = new
    return favourites


def _second_look(samples: list[Sample], families: dict[str, Tiles]) -> list[Sample]:
    """Time those favourites beside the fastest sample again, which shows how the card's clock has moved since."""
    favourites = unmeasured_favourites(samples, families)
    plans = [plan_with(best.problem, config) for best, tiles in favourites.items() for config in (best.config, *tiles)]
    compile_in_parallel(kernels_of(plans), progress=True)
    found: list[Sample] = []
    for best, tiles in tqdm(favourites.items(), desc="measuring the favourites"):
        if timed := measure_samples(best.problem, {best.config: best.tile} | tiles):
            drift = best.microseconds / timed[0].microseconds
            found += [sample._replace(microseconds=sample.microseconds * drift) for sample in timed[1:]]
    return found


def fitted_families(samples: list[Sample], device: Device, megabyte_us: float) -> dict[str, Tiles]:
    """A family with too few problems is left out, and keeps its shipped tiles."""
    families = {}
    for family, tiles in tqdm(search_space(device.arch).items(), desc="fitting"):
        own = [sample for sample in samples if family_of(sample.problem) == family]
        if len({sample.problem for sample in own}) < _FEWEST_PROBLEMS:
            continue
        priors = {tile: x._replace(megabyte=megabyte_us) for tile, x in _priors(family, device.arch).items()}
        coefficients, required = fit_coefficients(own, priors), fallbacks(family, device.arch)
        kept = {tile: priors[tile] for tile in required} | choose_tiles(own, coefficients, required)
        families[family] = {tile: kept[tile] for tile in tiles if tile in kept}
    if not families:
        raise NotSupportedError("too few products were measured to fit any tiles: allow more time")
    return families


@functools.cache
def search_space(arch: ArchSku) -> dict[str, list[Config]]:
    """The tiles to try for each family. The shipped tables keep the few that earn their place."""
    offered = [backend.tiles(arch) for backend in BACKENDS.values()]
    return {family: [tile for tiles in offered for tile in tiles.get(family, ())] for family in _PEAKS}


@functools.cache
def _priors(family: str, arch: ArchSku) -> dict[Config, Coefficients]:
    return {tile: prior_coefficients(family, tile) for tile in search_space(arch)[family]}


def fallbacks(family: str, arch: ArchSku) -> list[Config]:
    """Tiles that a table keeps whatever they measure: between them they run any problem, on the smallest card too."""
    pointer = [tile for tile in search_space(arch)[family] if tile.kernel == "pointer" and not tile.pack]
    shapes = [(128, 128), (32, 32)]
    if family in ("int8", "fp8") and arch is ArchSku.SM90A:
        shapes += [(16, 64), (32, 128)]  # TMA would need a copy of a row-major B, which few rows cannot repay
    return [
        min(pointer, key=lambda tile: (abs(tile.tile_m - m) + abs(tile.tile_n - n), tile.tile_k)) for m, n in shapes
    ]


def prior_coefficients(family: str, tile: Config) -> Coefficients:
    """A guess from Hopper's data sheet: it prunes hopeless configs, and steadies what few samples touch."""
    products, bits = _PEAKS[family]
    if family in ("split f32", "f16x3") and not tile.pack:
        products, bits = _PEAKS["f32"]
    prior, area = BACKENDS[tile.kernel].PRIOR, tile.tile_m * tile.tile_n
    multiply = area * tile.tile_k / products * (prior.mma_slowdown if products > 1e6 else 1)
    fetch = (tile.tile_m + tile.tile_n) * tile.tile_k * bits / 8 / 110e3
    step, store = max(multiply, fetch), 0.05 + area / 40e3
    guess = Coefficients(
        start=prior.start_us + 0.2 * (tile.cluster_size > 1),
        step=0.8 * step,
        crowding=0.25 * step,
        lone_step=max(0.8 * step, 0.1, 0.6 / tile.stages),
        cold=0.15,
        tile=store / 2,
        lone_tile=0.2 + store / 2 + (tile.cluster_k > 1) * area / 12e3,
        epilogue=area / 20e3,
        hiding=0.1,
        megabyte=0.35,
        reread=0.02,
        drift=0.02,
        outside=(fetch / step) ** 4 if prior.fetches_outside else 0.05,
        misfit=0.5 if prior.fetches_outside else 1.5,
        off_line=0.4 * (fetch / step) ** 2 / (tile.cluster_m * tile.cluster_n),
        transposed=0.02,
        unaligned=area / 15e3,
        passes=1,
    )
    return Coefficients(*(float(f"{value:.3g}") for value in guess))
