"""`baracuda-triton check`: every SKU and every further kind of product, against the reference."""

import argparse
import sys
from typing import Any

from ..planning import compile_plans
from ..problem import device_for
from ..verification import Workload
from ..vocabulary.errors import BaracudaError, InvalidProblemError
from .check_cases import cases_on


def add_parser(subparsers: Any) -> None:
    summary = "check every SKU and kind of product against the reference, on this machine's best device"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("words", nargs="*", metavar="WORD", help="check only those whose names contain one of these")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    device = device_for()
    cases = [case for case in cases_on(device) if any(word in case.name for word in args.words or [""])]
    if not cases:
        raise InvalidProblemError(f"no product's name contains {' or '.join(args.words)}; `list` shows the SKUs")
    print(f"Checking {len(cases)} products on {device.name} ({device.backend}, {device.arch} kernels)", flush=True)
    try:
        compile_plans([case.plan for case in cases], progress=True)
    except BaracudaError as error:  # the case that needs the kernel fails below, and the others still run
        print(error, file=sys.stderr)
    wrong = 0
    for number, case in enumerate(cases, 1):
        print(f"[{number:2}/{len(cases)}]", end=" ", flush=True)
        try:
            Workload(case.plan.problem).check(case.runner)
            print(f"ok     {case.name}")
        except (AssertionError, RuntimeError) as error:
            wrong += 1
            print(f"WRONG  {case.name}: {error}")
    print(f"{wrong} of {len(cases)} products are wrong" if wrong else f"All {len(cases)} products are right")
    return int(wrong > 0)
