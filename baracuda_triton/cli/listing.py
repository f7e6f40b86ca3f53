"""`baracuda-triton list`: the catalogue's SKUs."""

import argparse
from typing import Any

from tabulate import tabulate

from ..catalogue import SKUS


def add_parser(subparsers: Any) -> None:
    summary = "list the catalogue's SKUs; their functions are baracuda_cutlass_<SKU>_run and so on"
    subparsers.add_parser("list", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    rows = [
        (str(sku), sku.family.name.lower(), sku.element, sku.layout, sku.epilogue, sku.bias_element) for sku in SKUS
    ]
    print(tabulate(rows, headers=("SKU", "family", "operands", "layout", "epilogue", "integer bias")))
    return 0
