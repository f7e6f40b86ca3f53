"""`baracuda-triton list` and `explain`: the SKUs, and the plan for a product. Nothing is compiled or run."""

import argparse
from typing import Any

from tabulate import tabulate

from ..catalogue import SKUS
from ..errors import InvalidProblemError
from ..planner import plan_for
from ..problem import Device, device_for
from ..problem.device import KNOWN_GPUS
from ..tuning.shapes import Shape
from ..types import PlanPreference
from .shape_arguments import add_shape_arguments, shapes_from


def add_list_parser(subparsers: Any) -> None:
    summary = "list the catalogue's SKUs; their functions are baracuda_cutlass_<SKU>_run and so on"
    subparsers.add_parser("list", help=summary, description=summary).set_defaults(run=_list)


def _list(args: argparse.Namespace) -> int:
    rows = [
        (str(sku), sku.family.name.lower(), sku.element, sku.layout, sku.epilogue, sku.bias_element) for sku in SKUS
    ]
    print(tabulate(rows, headers=("SKU", "family", "operands", "layout", "epilogue", "integer bias")))
    return 0


def add_parser(subparsers: Any) -> None:
    summary = "show the kernel, tile and workspace chosen for a product, and why"
    parser = subparsers.add_parser("explain", help=summary, description=summary)
    parser.add_argument(
        "--gpu", choices=KNOWN_GPUS, help="plan for such a card, in place of this machine's best device"
    )
    parser.add_argument("--max-workspace-bytes", metavar="COUNT", type=int, help="a limit on the plan's workspace")
    parser.add_argument("--batch-invariant", action="store_true", help="a row's bits may not depend on other rows")
    add_shape_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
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
