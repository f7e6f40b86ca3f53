"""`baracuda-triton tune`: find and save the fastest configurations of some shapes on this GPU."""

import argparse
import sys
from typing import Any

from ..errors import InvalidProblemError
from ..planner.user_tables import FOLDER_VARIABLE
from ..problem import device_for
from ..tuning import tuner
from ..tuning.shape_lists import read_shapes
from .shape_arguments import add_shape_arguments, shapes_from


def add_parser(subparsers: Any) -> None:
    summary = "time the likeliest kernels for some shapes on this GPU, and save those that win"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    parser.add_argument("--shapes", metavar="FILE", action="append", default=[], help="a shape list, as CSV")
    parser.add_argument("--budget", metavar="SECONDS", type=float, help="begin no shape after this long")
    parser.add_argument(
        "--candidates", metavar="COUNT", type=int, default=tuner.CANDIDATES, help="tried for each shape (%(default)s)"
    )
    parser.add_argument("--tables", metavar="FOLDER", help=f"where to save, in place of {FOLDER_VARIABLE}")
    parser.add_argument("--device", help="the GPU to tune on, such as cuda:1")
    parser.add_argument("--calibrate", metavar="FILE", help="instead, measure a table for autotune_configs/")
    add_shape_arguments(parser, required=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    shapes = shapes_from(args) + [shape for path in args.shapes for shape in read_shapes(path)]
    if args.calibrate:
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
    if has_shapes or args.tables or args.device:
        raise InvalidProblemError("--calibrate measures its own shapes on the current GPU, and takes --budget only")
    from ..tuning.calibrate import calibrate

    calibrate(args.calibrate, args.budget)
    return 0
