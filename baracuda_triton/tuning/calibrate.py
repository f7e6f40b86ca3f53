"""Making a shipped table on this GPU."""

import json
import math
import os
import time
from pathlib import Path

import torch
import triton
from tqdm import tqdm

from ..planning import plan_with
from ..problem import Device, Problem, device_for
from ..selection import Config, fit
from ..selection.choice import variants
from ..selection.cost import Rates, load_of, price
from ..selection.shipped_tables import family_of
from ..verification import dense_problem
from ..vocabulary.errors import NotSupportedError
from ..vocabulary.kinds import ElementKind
from .fitting import Sample, choose_tiles, fit_rates
from .measure import compile_what_compiles, measure
from .samples import sample_problems
from .search_space import fallbacks, prior_rates, search_space
from .tuner import require_gpu

_HOPELESS = 1.8  # times the best estimate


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
    family = family_of(problem)
    estimates = {
        (config, tile): price(load_of(problem, config), prior_rates(family, tile))
        for tile in search_space(problem.device.arch)[family]
        for config in variants(problem, tile)
        if fit.can_run(problem, config)
    }
    best = min(estimates.values())
    return dict(pair for pair, estimate in estimates.items() if estimate < _HOPELESS * best)


def measure_samples(problem: Problem, tiles: dict[Config, Config]) -> list[Sample]:
    timings = measure(problem, tiles, rounds=3, replay_us=300)
    return [Sample(problem, tiles[config], config, timing.median_us) for config, timing in timings.items()]


def _sweep(device: Device, rates: dict[Config, Rates]) -> list[Sample]:
    """One layer with every number of rows, at estimated times."""
    layers = (dense_problem(device, ElementKind.BF16, ElementKind.BF16, m, 4096, 4096) for m in range(1, 4097))
    return [
        Sample(layer, tile, config, price(load_of(layer, config), rates[tile]))
        for layer in layers
        for config, tile in contenders_for(layer).items()
        if tile in rates
    ]


def table_text(samples: list[Sample], device: Device) -> str:
    """JSON, with one line for each tile."""
    families = []
    for family, tiles in search_space(device.arch).items():
        own = [sample for sample in samples if family_of(sample.problem) == family]
        if not own:
            raise NotSupportedError(f"no {family} product was measured: allow more time")
        priors = {tile: prior_rates(family, tile) for tile in tiles}
        rates, required = fit_rates(own, priors), fallbacks(family, device.arch)
        sweep = _sweep(device, rates) if family == "16-bit" else []
        kept = {tile: priors[tile] for tile in required} | choose_tiles(own, rates, required, sweep)
        lines = (f'      "{tile}": {json.dumps(kept[tile])}' for tile in tiles if tile in kept)
        families.append(f'    "{family}": {{\n' + ",\n".join(lines) + "\n    }")
    count = len({sample.problem for sample in samples})
    source = (
        f"{device.arch} code on {device.name}, torch {torch.__version__}, Triton {triton.__version__}: {count} problems"
    )
    head = f'  "measured": {json.dumps(source)},\n  "rates": {json.dumps(Rates._fields)},\n'
    return "{\n" + head + '  "families": {\n' + ",\n".join(families) + "\n  }\n}\n"
