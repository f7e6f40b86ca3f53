"""Seeded random problems of every family, with sizes log-uniform over what real models use."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from baracuda_triton.tuning.shapes import Shape

from ..cases import Case, describe, label_of
from ..comparison import Comparison
from ..products import gemv_contest, product_contest

# Larger problems are drawn again: they take longer to time and tell no more.
_MOST_ELEMENTS = 2**28
_MOST_FLOPS = 2**39
_WIDE_SLOWDOWN = 8


class _Draw(random.Random):
    def size(self, low: int, high: int, multiple: int = 1) -> int:
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(high))) / multiple)) * multiple

    def layer(self, fewest_rows: int = 1, most_rows: int = 16384, multiple: int = 64) -> tuple[int, int, int]:
        """Any number of tokens, through a layer of usual widths."""
        return self.size(fewest_rows, most_rows), self.size(256, 32768, multiple), self.size(256, 16384, multiple)

    def half(self) -> dict[str, Any]:
        return {"dtype": self.choice(["bf16", "f16"]), "layout": self.choice(["rcr", "rcr", "rrr"])}

    def epilogue(self) -> dict[str, Any]:
        return {"bias": True, "activation": self.choice([None, "relu", "gelu", "gelu_tanh", "silu"])}


def _int8(draw: _Draw) -> Shape:
    scaled = {"scales": True, "bias": True, "out_dtype": "bf16"}
    options: dict[str, Any] = draw.choice([{}, scaled, {"out_dtype": "s8", **draw.epilogue()}])
    return Shape(*draw.layer(), dtype="s8", **options)


def _wide(draw: _Draw) -> Shape:
    types: dict[str, Any] = draw.choice(
        [{"dtype": "tf32"}, {"dtype": "f32_simt"}, {"dtype": "f64"}, {"dtype": "f32", "precision": "split"}]
    )
    options: dict[str, Any] = draw.half() | types | draw.choice([{}, draw.epilogue()])
    return Shape(*draw.layer(), **options)


def _weight_only(draw: _Draw) -> Shape:
    weights: dict[str, Any] = draw.choice(
        [{"b_dtype": "s8"}, {"b_dtype": "e4m3"}, {"b_dtype": "s4", "scale_group": 128}]
    )
    return Shape(*draw.layer(most_rows=256, multiple=256), scales=True, **weights)


def _batched(draw: _Draw) -> Shape:
    sizes = draw.size(4, 2048), draw.size(16, 2048, 16), draw.size(16, 1024, 16)
    return Shape(*sizes, batch=draw.size(4, 16384), **draw.half())


def _grouped(draw: _Draw) -> Shape:
    sizes = draw.size(256, 32768), draw.size(256, 8192, 64), draw.size(256, 8192, 64)
    swiglu: dict[str, Any] = draw.choice([{}, {"gated": True, "activation": "silu"}])
    return Shape(*sizes, groups=draw.size(4, 128), **swiglu)


FAMILIES: dict[str, Callable[[_Draw], Shape]] = {
    "large": lambda draw: Shape(*draw.layer(1024), **draw.half()),
    "medium": lambda draw: Shape(*draw.layer(64, 1024), **draw.half()),
    "skinny": lambda draw: Shape(*draw.layer(2, 64), **draw.half()),
    "fused": lambda draw: Shape(*draw.layer(), **draw.half() | draw.epilogue()),
    "gated": lambda draw: Shape(*draw.layer(), gated=True, activation=draw.choice(["silu", "gelu"])),
    "odd": lambda draw: Shape(*draw.layer(multiple=1), **draw.half()),
    "int8": _int8,
    "wide": _wide,
    "batched": _batched,
    "grouped": _grouped,
    "fp8": lambda draw: Shape(*draw.layer(), dtype="e4m3", scales=True),
    "weight_only": _weight_only,
    "packed": lambda draw: Shape(*draw.layer(multiple=128), dtype=draw.choice(["s4", "u4", "bin"])),
    "gemv": lambda draw: Shape(*draw.layer(1, 1), **draw.half()),
}


def random_shapes(seed: int) -> Iterator[tuple[str, Shape]]:
    """Endless problems, each with its family. The families take turns."""
    draw = _Draw(seed)
    for family in itertools.cycle(FAMILIES):
        shape = FAMILIES[family](draw)
        while not _affordable(shape, _WIDE_SLOWDOWN if family == "wide" else 1):
            shape = FAMILIES[family](draw)
        yield family, shape


def _affordable(shape: Shape, cost: int) -> bool:
    m, n, k = shape.m, shape.n, shape.k
    elements = shape.batch * (m * k + m * n + max(shape.groups, 1) * n * k)
    return elements <= _MOST_ELEMENTS and cost * 2 * shape.batch * m * n * k <= _MOST_FLOPS


def cases(seed: int, count: int) -> list[Case]:
    return [
        Comparison(
            label_of("random", family, describe(shape), shape),
            shape,
            gemv_contest if family == "gemv" else product_contest,
            rounds=5,
            replay_us=1000,
        )
        for family, shape in itertools.islice(random_shapes(seed), count)
    ]
