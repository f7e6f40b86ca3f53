"""The seeded problems that calibration measures: sizes log-uniform over what models use, for each family."""

import math
import random
from collections.abc import Iterator
from typing import Any

import torch

from ..problem import Device, Grouping, Problem
from ..verification import dense_problem
from ..vocabulary.kinds import ElementKind as Kind

_MOST_ELEMENTS = 150_000_000

# For each family: operands, number of problems, largest m * n * k, and the options that its problems take in turn.
_GELU = {"bias": torch.float32, "activation": "gelu"}
_FAMILIES: list[tuple[Kind, Kind, int, float, list[dict[str, Any]]]] = [
    (Kind.BF16, Kind.BF16, 420, 1e11, [{}, {}, _GELU, {}, {"layout": "rrr"}, {}, {"grouping": Grouping.ROWS}]),
    (
        Kind.S8,
        Kind.S8,
        120,
        2e11,
        [{"out_dtype": torch.int8}, {"out_dtype": torch.int8}, _GELU | {"out_dtype": torch.int8}],
    ),
    (Kind.F32, Kind.F32, 90, 5e10, [{}, {}, {"layout": "rrr"}]),
    (Kind.FP8_E4M3, Kind.FP8_E4M3, 50, 1e11, [{"scales": True}]),
    (Kind.F32_STRICT, Kind.F32_STRICT, 80, 1e10, [{}, {"layout": "rrr"}]),
    (Kind.F32_STRICT, Kind.F32_STRICT, 25, 2e10, [{"split_f32": True}]),
    (Kind.F64, Kind.F64, 50, 1e10, [{}]),
    (Kind.S4, Kind.S4, 25, 1e11, [{}]),
    (Kind.BIN, Kind.BIN, 20, 2e11, [{}]),
    (Kind.BF16, Kind.S8, 60, 3e10, [{"scales": True}]),
    (Kind.BF16, Kind.S4, 60, 3e10, [{"scale_group": 128}, {"scale_group": 128}, {"scale_group": 64}]),
]
# Likewise, with the round sizes of whole training batches.
_ROUND_FAMILIES: list[tuple[Kind, Kind, int, float, list[dict[str, Any]]]] = [
    (Kind.BF16, Kind.BF16, 75, 3e11, [{}, {}, _GELU]),
    (
        Kind.S8,
        Kind.S8,
        36,
        3e11,
        [{"out_dtype": torch.int8}, {"out_dtype": torch.int8}, _GELU | {"out_dtype": torch.int8}],
    ),
    (Kind.F32, Kind.F32, 20, 1e11, [{}, {"layout": "rrr"}]),
    (Kind.FP8_E4M3, Kind.FP8_E4M3, 12, 2e11, [{"scales": True}]),
    (Kind.F32_STRICT, Kind.F32_STRICT, 8, 4e10, [{}, {"layout": "rrr"}]),
    (Kind.F64, Kind.F64, 6, 4e10, [{}]),
]


def sample_problems(device: Device) -> list[Problem]:
    """In a random order, so that a run that is cut short has still seen every family."""
    generator = random.Random(0)
    problems = []
    for family in _FAMILIES + _ROUND_FAMILIES:
        a, b, count, most_work, choices = family
        for index in range(count):
            options = choices[index % len(choices)]
            shapes = _shapes(generator, "grouping" in options, a is not b, 16 * b.packing)
            shapes = _round_shapes(generator) if family in _ROUND_FAMILIES else shapes
            batch, m, n, k = next(shape for shape in shapes if _affordable(*shape, most_work, "grouping" in options))
            problems.append(dense_problem(device, a, b, m, n, k, batch=batch, **options))
    generator.shuffle(problems)
    return problems


def _shapes(generator: random.Random, grouped: bool, weights: bool, unit: int) -> Iterator[tuple[int, int, int, int]]:
    def size(least: int, most: int, multiple: int = 1) -> int:
        drawn = math.exp(generator.uniform(math.log(least), math.log(most)))
        return max(1, round(drawn / multiple)) * multiple

    kind = generator.random()
    while True:
        if grouped:
            yield size(4, 256), size(128, 16384), size(128, 4096, 64), size(256, 4096, 64)
        elif weights:
            yield 1, size(1, 32) if kind < 0.5 else size(32, 4096), size(1024, 32768, 128), size(1024, 16384, 256)
        elif kind < 0.06:
            yield size(1024, 65536), size(8, 64, 8), size(16, 64, 16), size(16, 64, unit)
        elif kind < 0.2:
            yield size(2, 1024), size(1, 1024), size(32, 2048, 16), size(32, 1024, unit)
        elif kind < 0.6:
            yield 1, size(1, 16384), size(16, 32768, 16 if kind < 0.3 else 128), size(128, 32768, 8 * unit)
        else:
            yield 1, size(128, 16384), size(512, 16384, 128), size(256, 16384, 8 * unit)


def _round_shapes(generator: random.Random) -> Iterator[tuple[int, int, int, int]]:
    while True:
        n, k = (generator.choice([4, 4, 5, 6, 7]) << generator.randint(7, 11) for _ in range(2))
        yield 1, 1 << generator.randint(7, 14), n, k


def _affordable(batch: int, m: int, n: int, k: int, most_work: float, grouped: bool) -> bool:
    copies = 1 if grouped else batch
    return copies * m * n * k <= most_work and copies * m * (n + k) + batch * n * k <= _MOST_ELEMENTS
