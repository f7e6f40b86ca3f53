"""The seeded problems that calibration measures: sizes log-uniform over what models use, for each family."""

import math
import random
from collections.abc import Iterator
from typing import Any

import torch

from ..problem import Device, Grouping, Problem
from ..problem.dense import dense_problem
from ..types import ElementKind as Kind

_MOST_ELEMENTS = 150_000_000

_GELU = {"bias": torch.float32, "activation": "gelu"}
_SCALED = {"scales": True, "bias": torch.bfloat16, "out_dtype": torch.bfloat16}
_RRR, _S8 = {"layout": "rrr"}, {"out_dtype": torch.int8}

# Operands, where the sizes come from, how many problems, the largest m * n * k, and options that they take in turn.
_SERIES: list[tuple[Kind, Kind, str, int, float, list[dict[str, Any]]]] = [
    (Kind.BF16, Kind.BF16, "any", 420, 1e11, [{}, {}, _GELU, {}, _RRR, {}, {"grouping": Grouping.ROWS}]),
    (Kind.S8, Kind.S8, "any", 120, 2e11, [_S8, _S8, _GELU | _S8]),
    (Kind.F32, Kind.F32, "any", 90, 5e10, [{}, {}, _RRR]),
    (Kind.FP8_E4M3, Kind.FP8_E4M3, "any", 50, 1e11, [{"scales": True}]),
    (Kind.F32_STRICT, Kind.F32_STRICT, "any", 80, 1e10, [{}, _RRR]),
    (Kind.F32_STRICT, Kind.F32_STRICT, "any", 25, 2e10, [{"split_f32": "split"}]),
    (Kind.F64, Kind.F64, "any", 50, 1e10, [{}]),
    (Kind.S4, Kind.S4, "any", 25, 1e11, [{}]),
    (Kind.BIN, Kind.BIN, "any", 20, 2e11, [{}]),
    (Kind.BF16, Kind.S8, "any", 60, 3e10, [{"scales": True}]),
    (Kind.BF16, Kind.S4, "any", 60, 3e10, [{"scale_group": 128}, {"scale_group": 128}, {"scale_group": 64}]),
    (Kind.BF16, Kind.BF16, "training", 75, 3e11, [{}, {}, _GELU]),
    (Kind.S8, Kind.S8, "training", 36, 3e11, [_S8, _S8, _GELU | _S8]),
    (Kind.F32, Kind.F32, "training", 20, 1e11, [{}, _RRR]),
    (Kind.FP8_E4M3, Kind.FP8_E4M3, "training", 12, 2e11, [{"scales": True}]),
    (Kind.F32_STRICT, Kind.F32_STRICT, "training", 8, 4e10, [{}, _RRR]),
    (Kind.F64, Kind.F64, "training", 6, 4e10, [{}]),
    (Kind.F64, Kind.F64, "training", 20, 1e9, [{}, _RRR]),
    (Kind.BF16, Kind.BF16, "decoding", 50, 1e11, [{}, {}, _RRR]),
    (Kind.S8, Kind.S8, "decoding", 20, 1e11, [_S8]),
    (Kind.BF16, Kind.BF16, "attention", 70, 3e10, [{}]),
    (Kind.S8, Kind.S8, "any", 40, 1e11, [_SCALED, _SCALED, {}]),
    (Kind.S8, Kind.S8, "training", 30, 1e11, [_SCALED, _SCALED, {}]),
]


def sample_problems(device: Device) -> list[Problem]:
    """In a random order, so that a run that is cut short has still seen every family."""
    generator = random.Random(0)
    problems = []
    for a, b, source, count, most_work, choices in _SERIES:
        for index in range(count):
            options = choices[index % len(choices)]
            shapes = _shapes(generator, "grouping" in options, a is not b, 16 * b.packing)
            shapes = shapes if source == "any" else _round_shapes(generator, source)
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


def _round_shapes(generator: random.Random, source: str) -> Iterator[tuple[int, int, int, int]]:
    def power(least: int, most: int) -> int:
        return 1 << generator.randint(least, most)

    while True:
        if source == "attention":
            keys, head = power(5, 11), power(5, 8)
            yield power(3, 12), power(0, 10), *generator.choice([(keys, head), (head, keys)])
        else:
            n, k = (generator.choice([4, 4, 5, 6, 7]) * power(7, 11) for _ in range(2))
            yield 1, power(7, 14) if source == "training" else power(0, 7), n, k


def _affordable(batch: int, m: int, n: int, k: int, most_work: float, grouped: bool) -> bool:
    copies = 1 if grouped else batch
    return copies * m * n * k <= most_work and copies * m * (n + k) + batch * n * k <= _MOST_ELEMENTS
