"""The `baracuda-triton` command. Each subcommand's parser sets `run`."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import BaracudaError
from . import shapes, skus


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result, 2 for a request that was refused."""
    parser = argparse.ArgumentParser(prog="baracuda-triton", description="Matrix products for PyTorch, in Triton.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_parser in (skus.add_list_parser, skus.add_check_parser, shapes.add_explain_parser, shapes.add_tune_parser):
        add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except BaracudaError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
