"""One run of a main loop, and the arguments that both loops take."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..kernels.parameters import Extent, Matrix, Spec
from ..launch.arguments import DeviceFunction, Instruction, Integer, Kernel, Launch, Place, Pointer
from ..problem import Device, Grouping, Problem
from ..problem.sides import Side, transposed
from ..selection import Config, fit
from ..vocabulary.kinds import ArchSku, ElementKind
from .operands import NIBBLE_CODINGS, Located, matrix_argument, size_argument
from .results import Results

INSTRUCTIONS: dict[ElementKind, Instruction] = {
    ElementKind.U8: "u8",
    ElementKind.S4: "s4",
    ElementKind.U4: "u4",
    ElementKind.BIN: "b1",
}
_ACCUMULATORS = {torch.int32: "int32", torch.float32: "fp32", torch.float64: "fp64"}


class Input(NamedTuple):
    side: Side
    place: Place


class Product(NamedTuple):
    """`problem` gives the shape, the groups and the arithmetic. Its operands are replaced by those here."""

    problem: Problem
    config: Config
    a: Input
    b: Input
    results: Results
    promote: bool = False


def launch_of(
    device: Device, function: DeviceFunction, arguments: tuple[Any, ...], spec: Spec, blocks: int, **options: Any
) -> Launch:
    """`options` are fields of `Kernel`."""
    overlap = device.arch is ArchSku.SM90A
    options = {"stages": 1, "gpu": device.capability, "target": device.target} | options
    return Launch(Kernel(function, (*arguments, replace(spec, overlap_launch=overlap)), **options), blocks, overlap)


def base_spec(problem: Problem, tile_m: int, tile_n: int, results: Results) -> Spec:
    accumulator = _ACCUMULATORS[problem.arithmetic.accumulator]
    epilogue_type = "fp32" if accumulator == "int32" and not problem.exact else accumulator
    types = {"accumulator": accumulator, "epilogue_type": epilogue_type}
    return Spec(tile_m, tile_n, grouping=problem.grouping.value, gated=results.gated, **types)  # type: ignore[arg-type]


def extent_of(problem: Problem, results: Results, depth: int = 0, n_unit: int = 1, k_unit: int = 1) -> Extent:
    """Sizes are compiled in only as being multiples of a unit or not, which decides whether whole vectors move."""
    m_unit, n_unit = results.units[0], max(results.units[1], n_unit)
    counts = Integer(problem.batch), Integer(problem.outer)
    groups = None if problem.grouping is Grouping.NONE else Pointer(Place("groups"), torch.int32, aligned=False)
    if problem.grouping is Grouping.TABLE:
        return Extent(Integer(0), Integer(0), Integer(0), *counts, groups=groups, n_multiple=n_unit, k_multiple=k_unit)
    sizes = size_argument(problem.m, m_unit), size_argument(results.width, n_unit), size_argument(depth, k_unit)
    return Extent(*sizes, *counts, groups=groups)


def in_slices(extent: Extent, product: Product) -> Extent:
    """Split-K: the slices take the place of the outer batches."""
    if product.config.split == 1:
        return extent
    length = fit.slice_depth(product.problem, product.config) // product.a.side.kind.packing
    return extent._replace(outer=Integer(product.config.split), k_slice=size_argument(length, 32))


def group_scales(problem: Problem) -> Matrix | None:
    """The scales that the main loop applies: a row for each group of K."""
    if problem.scale_group and problem.scale_b:
        return matrix_argument(Located(problem.scale_b, Place("scale_b")))
    return None


def input_matrices(product: Product) -> tuple[Matrix, Matrix]:
    problem, a, b = product.problem, product.a, product.b
    in_table = problem.grouping is Grouping.TABLE
    # Every integer kind is multiplied as s8, and the instruction says what the bytes hold.
    dtype = torch.int8 if a.side.kind in INSTRUCTIONS else None
    coding = NIBBLE_CODINGS.get(b.side.kind, 0) if problem.weight_only else 0
    return (
        matrix_argument(Located(a.side.operand, a.place, in_table), dtype=dtype),
        matrix_argument(Located(transposed(b.side.operand), b.place, in_table), dtype=dtype, coding=coding),
    )
