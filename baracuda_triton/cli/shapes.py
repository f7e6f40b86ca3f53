"""`baracuda-triton explain` and `tune`, which take sizes as MxNxK, and an option for each other field of `Shape`."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from ..errors import InvalidProblemError
from ..planner import plan_for
from ..planner.cost_tables import calibration_path
from ..planner.user_tables import FOLDER_VARIABLE
from ..problem import Device, device_for
from ..problem.device import KNOWN_GPUS
from ..tuning import tuner
from ..tuning.shape_lists import read_shapes
from ..tuning.shapes import CHOICES, OPTIONS, SMALLEST, Shape
from ..types import PlanPreference

_SIZES = r"(\d{1,20})[xX,](\d{1,20})[xX,](\d{1,20})"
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
    "derivative": "multiply by the activation's derivative instead, as a backward pass does",
    "row_sums": "also sum A's rows, as for a bias's gradient",
    "parts": "the separate weights that hold gate and up, or that hold the batches, which then share A",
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
    match = re.fullmatch(_SIZES, text)
    if not match:
        raise InvalidProblemError(f"{text!r} is not the three sizes of a product: write MxNxK, as in 16x4096x4096")
    return int(match[1]), int(match[2]), int(match[3])


def add_explain_parser(subparsers: Any) -> None:
    summary = "show the kernel, tile and workspace chosen for a product, and why"
    parser = subparsers.add_parser("explain", help=summary, description=summary)
    parser.add_argument(
        "--gpu", choices=KNOWN_GPUS, help="plan for such a card, in place of this machine's best device"
    )
    parser.add_argument("--max-workspace-bytes", metavar="COUNT", type=int, help="a limit on the plan's workspace")
    parser.add_argument("--batch-invariant", action="store_true", help="a row's bits may not depend on other rows")
    add_shape_arguments(parser)
    parser.set_defaults(run=_explain)


def _explain(args: argparse.Namespace) -> int:
    if (args.max_workspace_bytes or 0) < 0:
        raise InvalidProblemError(f"--max-workspace-bytes is {args.max_workspace_bytes} and must be 0 or more")
    device = KNOWN_GPUS[args.gpu] if args.gpu else device_for()
    preference = PlanPreference(args.max_workspace_bytes, batch_invariant=args.batch_invariant)
    print(*(_explanation(shape, device, preference) for shape in shapes_from(args)), sep="\n\n")
    return 0


def _explanation(shape: Shape, device: Device, preference: PlanPreference) -> str:
    problem = shape.problem(device)
    math, accumulator, _ = problem.arithmetic
    types = f"{problem.a_kind} x {problem.b_kind} to {problem.d.dtype}; {math} products, summed in {accumulator}"
    return f"product: {shape}\ntypes: {types}\n{plan_for(problem, preference)}"


def add_tune_parser(subparsers: Any) -> None:
    summary = "time the likeliest kernels for some shapes on this GPU, and save those that win"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    parser.add_argument("--shapes", metavar="FILE", action="append", default=[], help="a shape list, as CSV")
    parser.add_argument("--budget", metavar="SECONDS", type=float, help="begin no shape after this long")
    parser.add_argument(
        "--candidates", metavar="COUNT", type=int, default=tuner.CANDIDATES, help="tried for each shape (%(default)s)"
    )
    parser.add_argument("--tables", metavar="FOLDER", help=f"where to save, in place of {FOLDER_VARIABLE}")
    parser.add_argument("--device", help="the GPU to tune on, such as cuda:1")
    parser.add_argument(
        "--calibrate",
        metavar="FILE",
        nargs="?",
        const="",
        help="instead, fit the untuned choice to this GPU; with FILE, write a table for autotune_configs/",
    )
    add_shape_arguments(parser, required=False)
    parser.set_defaults(run=_tune)


def _tune(args: argparse.Namespace) -> int:
    shapes = shapes_from(args) + [shape for path in args.shapes for shape in read_shapes(path)]
    if args.calibrate is not None:
        return _calibrate(args, bool(shapes))
    if not shapes:
        tuner.require_gpu(device_for(args.device))
        raise InvalidProblemError("name what to tune: sizes such as 16x4096x4096, or --shapes FILE")
    try:
        report = tuner.tune(
            shapes, budget_s=args.budget, candidates=args.candidates, tables=args.tables, device=args.device
        )
    except KeyboardInterrupt:
        print("Interrupted. The winners so far are saved.", file=sys.stderr)
        return 130
    print(report)
    if args.tables and report.tables:
        print(f"Programs use them when {FOLDER_VARIABLE}={report.tables[0].parent} is in their environment")
    return int(any(outcome.failed for outcome in report.outcomes))


def _calibrate(args: argparse.Namespace, has_shapes: bool) -> int:
    if has_shapes or re.fullmatch(_SIZES, args.calibrate):
        raise InvalidProblemError("--calibrate measures its own shapes, and takes none")
    if args.calibrate and args.tables:
        raise InvalidProblemError("--calibrate FILE and --tables both say where to save: give one")
    tuner.check_budget(args.budget)
    from ..tuning.calibrate import calibrate

    device = device_for(args.device)
    path = Path(args.calibrate) if args.calibrate else calibration_path(device, args.tables)
    if args.calibrate and path.is_file() and path.stat().st_size and b'"families"' not in _start_of(path):
        raise InvalidProblemError(f"{path} is not a calibration, so it is left as it is: name another file")
    try:
        calibrate(device, path, args.budget)
    except KeyboardInterrupt:
        print("Interrupted. Nothing was saved.", file=sys.stderr)
        return 130
    print(f"Saved in {path}")
    if args.tables:
        print(f"Programs use it when {FOLDER_VARIABLE}={path.parent} is in their environment")
    return 0


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)
