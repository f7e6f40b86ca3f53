"""The scoreboard: the catalogue on the problems for which the C library's times were recorded."""

import csv
import dataclasses
import functools
import re
from pathlib import Path

from baracuda_triton.tuning.shapes import Shape

from ..cases import Case, label_of
from ..catalogue_calls import catalogue_contest
from ..comparison import Comparison

_PROBLEMS = Path(__file__).parents[1] / "scoreboard.csv"
_SKU = re.compile(
    r"(?P<grouped>grouped_)?gemm_(batched_)?(?P<bias>bias_)?((?P<activation>relu|gelu|silu)_)?"
    r"((?P<bias_dtype>[fi]32)bias_)?(?P<dtype>\w+)_(?P<layout>r[cr]r)"
)
# The names of the cards that the times were recorded on. PCIe and NVL models are slower, so they do not match.
_RECORDED = {"NVIDIA H100 80GB HBM3": "cutlass_h100_us", "NVIDIA H200": "cutlass_h200_us"}


def cases(gpu: str) -> list[Case]:
    with _PROBLEMS.open(newline="") as file:
        return [_case(line, _RECORDED.get(gpu)) for line in csv.DictReader(file)]


def _case(line: dict[str, str], recorded: str | None) -> Comparison:
    shape = shape_of(line["sku"], *(int(line[name]) for name in ("count", "m", "n", "k")))
    label = label_of("scoreboard", line["family"], line["sku"], shape)
    label = dataclasses.replace(label, c_library_recorded_us=float(line[recorded]) if recorded else None)
    return Comparison(label, shape, functools.partial(catalogue_contest, line["sku"]))


def shape_of(sku: str, count: int, m: int, n: int, k: int) -> Shape:
    parts = _SKU.fullmatch(sku)
    if not parts:
        raise ValueError(f"{sku!r} is not the name of a SKU")
    return Shape(
        m,
        n,
        k,
        dtype=parts["dtype"],
        out_dtype=parts["dtype"] if parts["dtype"] in ("s8", "u8") else None,
        layout=parts["layout"],
        batch=1 if parts["grouped"] else count,
        groups=count if parts["grouped"] else 0,
        bias=bool(parts["bias"]),
        bias_dtype=parts["bias_dtype"],
        activation=parts["activation"],
    )
