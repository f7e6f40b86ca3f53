"""The seeded problems that calibration measures: for each family, sizes spread over what models run."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch

from ..problem import Device, Grouping, Problem
from ..problem.dense import dense_problem
from ..types import ElementKind as Kind

Sizes = tuple[int, int, int, int]  # batches or groups, M, N and K

_MOST_ELEMENTS = 150_000_000


def _size(generator: random.Random, least: int, most: int, multiple: int = 1) -> int:
    drawn = math.exp(generator.uniform(math.log(least), math.log(most)))
    return max(1, round(drawn / multiple)) * multiple


def _width(generator: random.Random, unit: int = 8) -> int:
    """Mostly a round one. Others make rows that start off a cache line, or are thin."""
    kind = generator.random()
    if kind < 0.45:
        return generator.choice([4, 4, 4, 5, 6, 6, 7]) << generator.randint(7, 11)
    if kind < 0.78:
        return _size(generator, 256, 32768, 128)
    return _size(generator, 256, 12000, unit) if kind < 0.93 else _size(generator, 8, 256, unit)


def _tokens(generator: random.Random) -> int:
    kind = generator.random()
    if kind < 0.27:
        return _size(generator, 1, 128)
    return 1 << generator.randint(7, 14) if kind < 0.5 else _size(generator, 128, 40000)


def _layer(generator: random.Random) -> Sizes:
    """Its forward product, or its input's gradient."""
    return 1, _tokens(generator), _width(generator), _width(generator)


def _round_layer(generator: random.Random) -> Sizes:
    return 1, _tokens(generator), _width(generator, 256), _width(generator, 256)


def _weight_gradient(generator: random.Random) -> Sizes:
    return 1, _width(generator), _width(generator), max(_tokens(generator), _size(generator, 128, 8192, 128))


def _few_waves(generator: random.Random) -> Sizes:
    """Here the tile matters most, since it decides how many SMs stay idle."""
    while not 2**17 <= (m := generator.choice([_tokens, _width])(generator)) * (n := _width(generator)) <= 2**23:
        pass
    return 1, m, n, _width(generator)


def _square(generator: random.Random) -> Sizes:
    return 1, _size(generator, 1024, 8192, 256), _size(generator, 1024, 8192, 256), _size(generator, 1024, 8192, 256)


def _odd_width(generator: random.Random) -> Sizes:
    return 1, _size(generator, 16, 16384), _size(generator, 16, 50000) | 1, _width(generator)


def _long(generator: random.Random) -> Sizes:
    return 1, _size(generator, 8, 1024, 8), _size(generator, 64, 1024, 8), _size(generator, 16384, 1_000_000, 32)


def _quantised(generator: random.Random) -> Sizes:
    rows = _size(generator, 1, 32) if generator.random() < 0.5 else _size(generator, 32, 4096)
    return 1, rows, _size(generator, 1024, 32768, 128), _size(generator, 1024, 16384, 256)


def _groups(generator: random.Random) -> Sizes:
    widths = _size(generator, 128, 4096, 64), _size(generator, 256, 4096, 64)
    return _size(generator, 4, 256), _size(generator, 128, 16384), *widths


def _batches(generator: random.Random) -> Sizes:
    kind = generator.random()
    if kind < 0.2:
        n, k = _size(generator, 16, 64, 16), _size(generator, 16, 64, 16)
        return _size(generator, 1024, 65536), _size(generator, 8, 64, 8), n, k
    if kind < 0.55:
        return (
            _size(generator, 2, 1024),
            _size(generator, 1, 1024),
            _size(generator, 32, 2048, 16),
            _size(generator, 32, 1024, 16),
        )
    keys, head = 1 << generator.randint(5, 11), 1 << generator.randint(5, 8)  # attention
    return 1 << generator.randint(3, 12), 1 << generator.randint(0, 10), *generator.choice([(keys, head), (head, keys)])


_GELU = {"bias": torch.float32, "activation": "gelu"}
_SCALED = {"scales": True, "bias": torch.bfloat16, "out_dtype": torch.bfloat16}
_RRR, _CRR, _S8 = {"layout": "rrr"}, {"layout": "crr"}, {"out_dtype": torch.int8}
_BF16, _F32 = (Kind.BF16, Kind.BF16), (Kind.F32_STRICT, Kind.F32_STRICT)

# Operands, where the sizes come from, how many problems, the largest m * n * k, and options that they take in turn.
_SERIES: list[tuple[tuple[Kind, Kind], Callable[[random.Random], Sizes], int, float, list[dict[str, Any]]]] = [
    (_BF16, _layer, 520, 2.5e11, [{}, _RRR, {}, _RRR, _GELU]),
    (_BF16, _weight_gradient, 150, 2.5e11, [_CRR]),
    (_BF16, _odd_width, 36, 1.6e11, [{}]),
    (_BF16, _long, 30, 1e11, [{}, _CRR, _RRR]),
    (_BF16, _groups, 60, 1e11, [{"grouping": Grouping.ROWS}]),
    (_BF16, _batches, 100, 3e10, [{}]),
    ((Kind.S8, Kind.S8), _round_layer, 190, 3e11, [_S8, _SCALED, _GELU | _S8, _S8, _SCALED, {}]),
    ((Kind.S8, Kind.S8), _batches, 16, 3e10, [_S8]),
    ((Kind.F32, Kind.F32), _layer, 100, 1e11, [{}, {}, _RRR]),
    ((Kind.FP8_E4M3, Kind.FP8_E4M3), _round_layer, 60, 2e11, [{"scales": True}]),
    (_F32, _layer, 90, 1.5e10, [{}, _RRR]),
    (_F32, _round_layer, 36, 2e10, [{"split_f32": "split"}]),
    (_F32, _round_layer, 50, 4e10, [{"split_f32": "f16x3"}]),
    ((Kind.F64, Kind.F64), _layer, 70, 1e10, [{}, {}, _RRR]),
    ((Kind.S4, Kind.S4), _round_layer, 25, 1e11, [{}]),
    ((Kind.BIN, Kind.BIN), _round_layer, 20, 2e11, [{}]),
    ((Kind.BF16, Kind.S8), _quantised, 60, 3e10, [{"scales": True}]),
    ((Kind.BF16, Kind.S4), _quantised, 60, 3e10, [{"scale_group": 128}, {"scale_group": 128}, {"scale_group": 64}]),
    (_BF16, _few_waves, 660, 1e11, [{}, _RRR, _CRR]),
    (_F32, _square, 14, 7e10, [_RRR, {}]),
    ((Kind.F32, Kind.F32), _square, 14, 1.4e11, [_RRR, {}]),
    ((Kind.S8, Kind.S8), _square, 40, 3e11, [_S8, _SCALED]),
    (_BF16, _square, 45, 2e11, [{}, _RRR, _CRR]),
    (_BF16, _round_layer, 40, 1e11, [{"c": True}]),
]


def sample_problems(device: Device) -> list[Problem]:
    """In a random order, so that a run that is cut short has still seen every family."""
    generator = random.Random(0)
    problems = []
    for kinds, draw, count, most_work, choices in _SERIES:
        for index in range(count):
            options = choices[index % len(choices)]
            while not _affordable(*(sizes := draw(generator)), most_work, "grouping" in options):
                pass
            problems.append(dense_problem(device, *kinds, *sizes[1:], batch=sizes[0], **options))
    generator.shuffle(problems)
    return problems


def _affordable(batch: int, m: int, n: int, k: int, most_work: float, grouped: bool) -> bool:
    copies = 1 if grouped else batch
    return copies * m * n * k <= most_work and copies * m * (n + k) + batch * n * k <= _MOST_ELEMENTS
