"""Shapes on the command line: sizes as MxNxK, and an option for each other field of `Shape`."""

import argparse
import re

from ..errors import InvalidProblemError
from ..tuning.shapes import CHOICES, OPTIONS, SMALLEST, Shape

_MEANINGS = {
    "dtype": "the type of A, and of B unless that is named",
    "b_dtype": "the type of B, for quantised weights or mixed fp8",
    "out_dtype": "the type of the result, if not the usual one",
    "precision": "the math for f32 operands, if not what torch's own switch says",
    "layout": "row- or column-major for A, B and D; rcr is a linear layer's",
    "batch": "the number of equal products",
    "groups": "the number of uneven groups; the size that they split is then their total",
    "grouping": "what the groups split: M, N, K, or a table of separate matrices",
    "scales": "scale the rows and columns",
    "scale_group": "values of K under one scale, for 4-bit weights",
    "c": "add beta * C",
    "bias": "add a bias",
    "bias_dtype": "the type of the bias, if not that of 16- to 64-bit operands, or f32",
    "activation": "the function applied last",
    "gated": "the N columns are [gate | up]",
    "preactivation": "also store the activation's input, as a training step does",
}


def add_shape_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "sizes", nargs="+" if required else "*", metavar="MxNxK", help="the sizes of a product, such as 16x4096x4096"
    )
    group = parser.add_argument_group("the products")
    for field in OPTIONS:
        flag, meaning = f"--{field.name.replace('_', '-')}", _MEANINGS[field.name]
        if field.name in CHOICES:
            choices = ", ".join(f"{word} (default)" if word == field.default else word for word in CHOICES[field.name])
            group.add_argument(flag, metavar="NAME", help=f"{meaning}: {choices}")
        elif field.name in SMALLEST:
            group.add_argument(flag, type=int, metavar="COUNT", help=meaning)
        else:
            group.add_argument(flag, action="store_true", default=None, help=meaning)


def shapes_from(args: argparse.Namespace) -> list[Shape]:
    """One shape for each MxNxK, all with the same options. Raises a `BaracudaError` that names what is wrong."""
    options = {field.name: value for field in OPTIONS if (value := getattr(args, field.name)) is not None}
    sizes = args.sizes
    if options and not sizes:
        raise InvalidProblemError(f"--{next(iter(options)).replace('_', '-')} applies to sizes given as MxNxK only")
    if len(sizes) == 3 and all(size.isdecimal() for size in sizes):
        sizes = ["x".join(sizes)]
    return [Shape(*_three_sizes(text), **options) for text in sizes]


def _three_sizes(text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"(\d{1,20})[xX,](\d{1,20})[xX,](\d{1,20})", text)
    if not match:
        raise InvalidProblemError(f"{text!r} is not the three sizes of a product: write MxNxK, as in 16x4096x4096")
    return int(match[1]), int(match[2]), int(match[3])
