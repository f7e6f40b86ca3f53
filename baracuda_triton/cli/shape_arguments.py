"""Shapes on the command line: sizes as MxNxK, and an option for each other field of `Shape`."""

import argparse
import re

from ..tuning.shapes import CHOICES, OPTIONS, SMALLEST, Shape
from ..vocabulary.errors import InvalidProblemError


def add_shape_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "sizes", nargs="+" if required else "*", metavar="MxNxK", help="the sizes of a product, such as 16x4096x4096"
    )
    group = parser.add_argument_group("the products")
    for field in OPTIONS:
        flag, meaning = f"--{field.name.replace('_', '-')}", field.metadata["help"]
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
