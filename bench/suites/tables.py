"""The suites `torch`, `kinds` and `growth`. Beside each size that has a target stand sizes that nobody tuned on."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from baracuda_triton.tuning.shapes import Shape

from ..blocks import block_contest
from ..cases import Case, describe, label_of
from ..comparison import Comparison
from ..contest import Contest
from ..products import bandwidth_contest, nibble_contest, product_contest, training_contest

Sizes = dict[tuple[int, int, int], float | None]  # M, N and K, and the least speed-up that is aimed for


def _rows(
    suite: str,
    family: str,
    sizes: Sizes,
    contest: Callable[[Shape, torch.device], Contest] = product_contest,
    against: str = "",
    **options: Any,
) -> Iterator[Comparison]:
    for size, target in sizes.items():
        shape = Shape(*size, **options)
        yield Comparison(label_of(suite, family, describe(shape), shape, target), shape, contest, against=against)


def _blocks(name: str, shape: Shape, target: float | None) -> Iterator[Comparison]:
    for training in (True, False):
        work = "training" if training else "inference"
        contest = functools.partial(block_contest, llama=name == "Llama", training=training)
        label = dataclasses.replace(label_of("torch", "blocks", f"{name} {work}", shape, target), flops=None)
        yield Comparison(label, shape, contest, clocks=("eager", "graph"), rounds=5)


def torch_cases() -> list[Case]:
    rows = functools.partial(_rows, "torch")
    gelu: dict[str, Any] = {"bias": True, "activation": "gelu"}
    int8: dict[str, Any] = {"dtype": "s8", "scales": True, "bias": True, "out_dtype": "bf16"}
    swiglu: Sizes = {
        (4096, 28672, 4096): 1.05,
        (32, 4096, 1024): 1.2,
        (1500, 22016, 4096): None,
        (8, 11264, 2048): None,
    }
    return [
        *_blocks("BERT-base", Shape(512, 3072, 768, batch=16), 1.0),
        *_blocks("BERT-base", Shape(200, 3072, 768, batch=6), None),
        *_blocks("Llama", Shape(2048, 14336, 4096, batch=2), 1.0),
        *_blocks("Llama", Shape(600, 8192, 2048, batch=3), None),
        *rows("gelu", {(8192, 3072, 768): 1.4, (6000, 4096, 1024): None, (1576, 5120, 1280): None}, **gelu),
        *rows("gelu_training", {(8192, 3072, 768): 1.0, (6000, 4096, 1024): None}, training_contest, **gelu),
        *rows("swiglu", swiglu, activation="silu", gated=True),
        *rows("int8", {(4096, 4096, 4096): 1.7, (8192, 3072, 768): 1.7, (3000, 5120, 2560): None}, **int8),
        *rows("odd", {(4096, 50257, 768): 3.0, (4095, 4097, 4093): 2.5}),
        *rows("odd", {(3000, 30522, 1024): None, (2001, 3003, 5005): None}),
        *rows("experts", {(16384, 1536, 2048): 1.15}, groups=64),
        *rows("experts", {(10000, 2816, 1024): None}, groups=40),
        *rows("experts_training", {(16384, 1536, 2048): 1.0}, training_contest, groups=64),
        *rows("experts_training", {(10000, 2816, 1024): None}, training_contest, groups=40),
    ]


def kinds_cases() -> list[Case]:
    rows = functools.partial(_rows, "kinds")
    fp8: Sizes = {(4096, 4096, 4096): 0.95, (16, 8192, 8192): 0.95, (3000, 5120, 2560): None, (48, 7168, 5120): None}
    f16x3: Sizes = {(4096, 4096, 4096): 3.0, (8192, 3072, 768): 2.5, (33, 8256, 5824): 1.0, (3000, 5120, 2560): None}

    def weights(family: str, target: float, **options: Any) -> Iterator[Comparison]:
        sizes: Sizes = {(1, 8192, 8192): target, (16, 8192, 8192): target}
        others: Sizes = {(4, 11008, 4096): None, (48, 5120, 13824): None}
        return rows(family, sizes | others, against="bf16 weights", **options)

    def gemv(layout: str) -> Iterator[Comparison]:
        for batch, n, k, target in (
            (1, 16384, 16384, 0.85),
            (4096, 256, 256, 0.85),
            (1, 28672, 5120, None),
            (1500, 640, 128, None),
        ):
            yield from rows("gemv", {(1, n, k): target}, bandwidth_contest, "copy", batch=batch, layout=layout)

    return [
        *rows("fp8", fp8, dtype="e4m3", scales=True),
        *weights("s8_weights", 1.7, b_dtype="s8", scales=True),
        *weights("s4_weights", 2.5, b_dtype="s4", scale_group=128),
        *rows("s4", {(4096, 4096, 4096): 0.7, (3000, 5120, 2560): None}, nibble_contest, "our s8", dtype="s4"),
        *rows("bits", {(4096, 4096, 4096): 1.0, (16, 8192, 8192): 4.0}, dtype="bin"),
        *rows("bits", {(3000, 5120, 2560): None, (8, 11008, 4096): None}, dtype="bin"),
        *gemv("rcr"),
        *gemv("rrr"),
        *rows("split_f32", {(4096, 4096, 4096): 2.0, (3000, 5120, 2560): None}, dtype="f32", precision="split"),
        *rows("f16x3", f16x3, dtype="f32", precision="f16x3"),
    ]


def growth_cases() -> list[Case]:
    """Pairs of rows, the second ten times the work of the first."""
    rows = functools.partial(_rows, "growth")
    return [
        *rows("rows", {(4096, 2048, 2048): None, (40960, 2048, 2048): None}),
        *rows("depth", {(512, 512, 32768): None, (512, 512, 327680): None}),
        *(row for batch in (20_000, 200_000) for row in rows("batches", {(32, 32, 32): None}, batch=batch)),
        *(row for count in (1000, 10_000) for row in rows("groups", {(32 * count, 128, 256): None}, groups=count)),
    ]
