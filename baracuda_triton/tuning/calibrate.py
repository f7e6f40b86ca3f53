"""Making a shipped table on this GPU."""

import functools
import json
import math
import os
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
from ..planner.heuristics import bucket_of, bucket_tops
from ..problem import Device, Problem, device_for
from ..problem.dense import dense_problem
from ..types import ArchSku, ElementKind
from .fitting import Sample, choose_tiles, fit_coefficients
from .measure import compile_what_compiles, measure
from .samples import sample_problems
from .tuner import require_gpu

_HOPELESS = 1.8  # times the best estimate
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
    "f64": (2.1e5, 64),
    "8-bit weights": (3e6, 16),
    "4-bit weights": (3e6, 16),
}


def calibrate(path: str | os.PathLike[str], budget_s: float | None = None) -> None:
    """Measure the search space on random problems, fit the cost model to the times, and write the table."""
    device = device_for()
    require_gpu(device)
    deadline = time.monotonic() + (budget_s or math.inf)
    contenders = {problem: contenders_for(problem) for problem in sample_problems(device)}
    compile_what_compiles([plan_with(problem, config) for problem, tiles in contenders.items() for config in tiles])
    samples = []
    for problem, tiles in tqdm(contenders.items(), desc="measuring"):
        if time.monotonic() < deadline:
            samples += measure_samples(problem, tiles)
    Path(path).write_text(table_text(samples, device))


def contenders_for(problem: Problem) -> dict[Config, Config]:
    """The configs worth measuring, each with the tile that it comes from."""
    found = _estimated(problem, _priors(family_of(problem), problem.device.arch))
    best = min(sample.microseconds for sample in found)
    return {sample.config: sample.tile for sample in found if sample.microseconds < _HOPELESS * best}


def _estimated(problem: Problem, tiles: dict[Config, Coefficients]) -> list[Sample]:
    candidates = Candidates(problem, tiles)
    times, splits = (x[:, 0].tolist() for x in candidates.estimate(problem, math.inf))
    rows = zip(candidates.tiles, candidates.configs, splits, times, strict=True)
    samples = (Sample(problem, tile, x._replace(split=int(split)), us) for tile, x, split, us in rows if us < math.inf)
    return [sample for sample in dict.fromkeys(samples) if can_run(problem, sample.config)]


def measure_samples(problem: Problem, tiles: dict[Config, Config]) -> list[Sample]:
    timings = measure(problem, tiles, rounds=3, replay_us=300)
    return [Sample(problem, tiles[config], config, timing.median_us) for config, timing in timings.items()]


def _sweep(device: Device, fitted: dict[Config, Coefficients]) -> list[Sample]:
    """One layer with every bucket of rows up to 4096, at estimated times."""
    rows = (top for octave in range(bucket_of(4096)[0] + 1) for top in bucket_tops(octave))
    layers = (dense_problem(device, ElementKind.BF16, ElementKind.BF16, m, 4096, 4096) for m in rows)
    return [sample for layer in layers for sample in _estimated(layer, fitted)]


def table_text(samples: list[Sample], device: Device) -> str:
    """JSON, with one line for each tile."""
    families = []
    for family, tiles in search_space(device.arch).items():
        own = [sample for sample in samples if family_of(sample.problem) == family]
        if not own:
            raise NotSupportedError(f"no {family} product was measured: allow more time")
        priors = _priors(family, device.arch)
        coefficients, required = fit_coefficients(own, priors), fallbacks(family, device.arch)
        sweep = _sweep(device, coefficients) if family == "16-bit" else []
        kept = {tile: priors[tile] for tile in required} | choose_tiles(own, coefficients, required, sweep)
        lines = (f'      "{tile}": {json.dumps(kept[tile])}' for tile in tiles if tile in kept)
        families.append(f'    "{family}": {{\n' + ",\n".join(lines) + "\n    }")
    count = len({sample.problem for sample in samples})
    source = (
        f"{device.arch} code on {device.name}, torch {torch.__version__}, Triton {triton.__version__}: {count} problems"
    )
    head = f'  "measured": {json.dumps(source)},\n  "coefficients": {json.dumps(Coefficients._fields)},\n'
    return "{\n" + head + '  "families": {\n' + ",\n".join(families) + "\n  }\n}\n"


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
    pointer = [tile for tile in search_space(arch)[family] if not (tile.pack or BACKENDS[tile.kernel].PACKS_AS_NEEDED)]
    shapes = [(128, 128), (32, 32)]
    if family in ("int8", "fp8") and arch is ArchSku.SM90A:
        shapes += [(16, 64), (32, 128)]  # TMA would need a copy of a row-major B, which few rows cannot repay
    return [
        min(pointer, key=lambda tile: (abs(tile.tile_m - m) + abs(tile.tile_n - n), tile.tile_k)) for m, n in shapes
    ]


def prior_coefficients(family: str, tile: Config) -> Coefficients:
    """A guess from Hopper's data sheet: it prunes hopeless configs, and steadies what few samples touch."""
    products, bits = _PEAKS[family]
    if family == "split f32" and not (tile.pack or BACKENDS[tile.kernel].PACKS_AS_NEEDED):
        products, bits = _PEAKS["f32"]
    prior, area = BACKENDS[tile.kernel].PRIOR, tile.tile_m * tile.tile_n
    multiply = area * tile.tile_k / products * (prior.mma_slowdown if products > 1e6 else 1)
    fetch = (tile.tile_m + tile.tile_n) * tile.tile_k * bits / 8 / 90e3
    step, store = max(multiply, fetch), 0.05 + area / 40e3
    guess = Coefficients(
        start=prior.start_us,
        late=0.4,
        step=0.8 * step,
        crowding=0.25 * step,
        lone_step=max(0.8 * step, 0.15),
        cold=0.3,
        tile=store / 2,
        lone_tile=0.2 + store / 2,
        epilogue=area / 20e3,
        hiding=0.1,
        megabyte=0.35,
        reread=0.03,
        outside=(fetch / step) ** 4 if prior.fetches_outside else 0.05,
        misfit=1.5,
    )
    return Coefficients(*(float(f"{value:.3g}") for value in guess))
