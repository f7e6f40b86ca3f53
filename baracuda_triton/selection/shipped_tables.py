"""The tables in `autotune_configs`: for each family of products, a few tiles and what each was measured to cost."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from ..problem import Problem
from ..vocabulary.kinds import ArchSku, MathPrecision
from .config import Config
from .cost import Rates

FOLDER = Path(__file__).parent.parent / "autotune_configs"

_FAMILIES = {
    MathPrecision.F16: "16-bit",
    MathPrecision.BF16: "16-bit",
    MathPrecision.INT8: "int8",
    MathPrecision.INT4: "int4",
    MathPrecision.BINARY: "1-bit",
    MathPrecision.FP8: "fp8",
    MathPrecision.TF32: "tf32",
    MathPrecision.F32: "f32",
    MathPrecision.F32_SPLIT: "split f32",
    MathPrecision.F64: "f64",
}


class Entry(NamedTuple):
    config: Config
    rates: Rates


def family_of(problem: Problem) -> str:
    if problem.weight_only:
        return f"{8 // problem.b_kind.packing}-bit weights"
    return _FAMILIES[problem.arithmetic.math]


@functools.cache
def shipped_table(arch: ArchSku) -> dict[str, list[Entry]]:
    families = json.loads((FOLDER / f"{arch}.json").read_bytes())["families"]
    return {
        family: [Entry(Config.parse(tile), Rates(*rates)) for tile, rates in tiles.items()]
        for family, tiles in families.items()
    }
