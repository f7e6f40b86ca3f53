"""Kernel arguments that every backend builds alike: what is compiled in, and what alignment is promised."""

import itertools
import math
from typing import Any, NamedTuple

import torch

from ..kernels.parameters import E4M3, E5M2, FROM_ARRAY, S4, U4, Extent, Matrix, Part, Pdl
from ..problem import ALIGNMENT, DECLARED, Device, Grouping, Layout, Problem
from ..problem.operands import IN_PARTS, VECTORS, part_slot
from ..problem.overlap import Window
from ..runtime.launch import OVERLAPS, Address, DeviceFunction, Instruction, Integer, Kernel, Launch, Place, Scalar
from ..runtime.tracing import if_at_most, minimum
from ..types import ElementKind
from .config import slice_count, slice_depth
from .staging import MainLoop

PREFETCHED_WHOLE = 6_500_000  # bytes of A and B that Hopper brings into L2 before a kernel begins
# Every integer kind is compiled as another, and the instruction then says what the bytes hold.
INSTRUCTIONS: dict[ElementKind, Instruction] = {
    ElementKind.U8: "u8",
    ElementKind.S4: "s4",
    ElementKind.U4: "u4",
    ElementKind.BIN: "b1",
}
NIBBLE_CODINGS = {ElementKind.S4: S4.value, ElementKind.U4: U4.value}

_CODINGS = {torch.float8_e4m3fn: E4M3.value, torch.float8_e5m2: E5M2.value}
_ACCUMULATORS = {torch.int32: "int32", torch.float32: "fp32", torch.float64: "fp64"}
_LARGEST_32_BIT_STRIDE = 2**21  # times a tile's side, it still fits
# Bytes, as measured. A longer prefetch holds up the loads that are needed first, or leaves L2 before it is used.
_OF_BATCHES = 2_500_000  # for each operand, whose first bytes are its first tiles
_THIN = 256  # rows or columns. With more, the products hide memory's latency, and a prefetch of part only delays them.
_LEAST_SHARE, _MOST_SHARE = 2048, 1 << 18
# With more steps left, the next kernel's prefetch would compete with this one's loads.
_LEAD, _AT_ONCE = 2, 1 << 30


class Located(NamedTuple):
    """An operand, and where a run will find it."""

    layout: Layout
    place: Place
    in_array: bool = False  # `place` holds the address of each group's matrix


def launch_of(device: Device, function: str, arguments: tuple[Any, ...], blocks: int, **options: Any) -> Launch:
    """`function` is a dotted name within `kernels`, and `options` are fields of `Kernel`."""
    options = {"stages": 1, "gpu": device.capability, "target": device.target} | options
    return Launch(Kernel(DeviceFunction(*function.rsplit(".", 1)), arguments, **options), blocks, device.has_pdl)


def spec_fields(problem: Problem, gated: bool, split: int = 1) -> dict[str, Any]:
    """The fields of a `Spec` that the problem settles."""
    accumulator = _ACCUMULATORS[problem.arithmetic.accumulator]
    return {
        "grouping": problem.grouping.value,
        "single": problem.grouping is Grouping.NONE and problem.batch == problem.outer == split == 1,
        "gated": gated,
        "up_apart": bool(problem.parts) and problem.gated,
        "side_by_side": bool(problem.parts) and not problem.gated,
        "pdl": problem.device.has_pdl,
        "accumulator": accumulator,
        "epilogue_type": "fp32" if accumulator == "int32" and not problem.exact else accumulator,
    }


def matrix_argument(located: Located, *, dtype: torch.dtype | None = None, coding: int = 0, vector: int = 1) -> Matrix:
    """`vector` is for a kernel that chooses the width of its stores itself."""
    layout, place, in_array = located
    unit = ALIGNMENT // layout.dtype.itemsize
    address = Address(place, dtype or layout.dtype, layout.aligned and not in_array)
    coding = coding or _CODINGS.get(layout.dtype, 0)
    if in_array:
        row_stride, col_stride = (FROM_ARRAY.value, 1) if layout.col_stride == 1 else (1, FROM_ARRAY.value)
        leading = Address(Place("ld" + place.slot), torch.int64, aligned=False)
        return Matrix(address, 0, 0, row_stride, col_stride, coding, unit if layout.aligned else 1, True, leading)

    def stride(value: int) -> Integer | int:
        return int(value) if value <= 1 else size_argument(value, unit, 32 if value < _LARGEST_32_BIT_STRIDE else 64)

    outer, batch = (size_argument(value, unit, 64) for value in (layout.outer_stride, layout.batch_stride))
    return Matrix(address, outer, batch, stride(layout.row_stride), stride(layout.col_stride), coding, vector)


def operand_argument(problem: Problem, located: Located, **options: Any) -> Matrix:
    """`matrix_argument`, for one that may lie in parts."""
    first, *later = (matrix_argument(x, **options) for x in parts_of(problem, located))
    if not later or problem.gated:
        return first._replace(up=later[0].address) if later else first
    starts, own_rows = part_starts(problem), located.place.slot == "d"
    parts = (Part(start, x.address, x.row_stride if own_rows else 0) for start, x in zip(starts, later, strict=True))
    return first._replace(later=tuple(parts))


def parts_of(problem: Problem, located: Located) -> list[Located]:
    name = located.place.slot
    if not problem.parts or name not in IN_PARTS or (problem.gated and name == "d"):
        return [located]
    layouts = (
        located.layout._replace(row_stride=x * problem.n) if name == "d" else located.layout for x in problem.parts
    )
    return [Located(layout, Place(part_slot(name, part))) for part, layout in enumerate(layouts)]


def part_starts(problem: Problem) -> list[Integer]:
    """The first batch of each part but the first."""
    return list(map(Integer, itertools.accumulate(problem.parts[:-1])))


def size_argument(value: int, unit: int = 1, bits: int = 32) -> Integer:
    """An integer that is known to be a multiple of `unit`, if it is one."""
    return Integer(value, 1 if unit == 1 or value % unit else unit, bits)


def input_matrices(loop: MainLoop) -> tuple[Matrix, Matrix]:
    a, b, in_array = loop.a.read, loop.b.read, loop.problem.grouping is Grouping.POINTER_ARRAY
    dtype = torch.int8 if a.kind in INSTRUCTIONS else None
    coding = NIBBLE_CODINGS.get(b.kind, 0) if loop.problem.weight_only else 0
    a_matrix = matrix_argument(Located(a.layout, a.place, in_array), dtype=dtype)
    b_located = Located(b.layout.transposed, b.place, in_array)
    return a_matrix, operand_argument(loop.problem, b_located, dtype=dtype, coding=coding)


def block_scales(problem: Problem) -> Matrix | None:
    """The scales that the main loop applies: a row for each block of K."""
    return (
        operand_argument(problem, Located(problem.scale_b, Place("scale_b"))) if problem.b_format.scale_block else None
    )


def extent_of(problem: Problem, d: Layout, width: int, depth: int = 0, n_unit: int = 1, k_unit: int = 1) -> Extent:
    """Sizes are compiled in only as being multiples of a unit or not, which decides whether whole vectors move."""
    m_unit, n_unit = (1, max(d.vector, n_unit)) if d.col_stride == 1 else (d.vector, n_unit)
    counts = Integer(problem.batch), Integer(problem.outer)
    groups = None if problem.grouping is Grouping.NONE else Address(Place("offs"), torch.int32, aligned=False)
    if problem.grouping is Grouping.POINTER_ARRAY:
        return Extent(Integer(0), Integer(0), Integer(0), *counts, groups=groups, n_multiple=n_unit, k_multiple=k_unit)
    sizes = size_argument(problem.m, m_unit), size_argument(width, n_unit), size_argument(depth, k_unit)
    return Extent(*sizes, *counts, groups=groups)


def in_slices(extent: Extent, loop: MainLoop) -> Extent:
    """Split-K: the slices take the place of the outer batches, unless they go to a cluster's blocks."""
    problem, config = loop.problem, loop.config
    if config.split == config.cluster_k == 1:
        return extent
    length = slice_depth(problem, config) // loop.a.read.kind.packing
    return extent._replace(
        outer=Integer(problem.outer * slice_count(problem, config)), k_slice=size_argument(length, 32)
    )


def pdl_argument(loop: MainLoop, blocks: int, of_large_operands: int) -> Pdl | None:
    """`of_large_operands` is how many bytes to prefetch of each, where a thin product is too large to take whole."""
    problem, a, b = loop.problem, loop.a.read, loop.b.read
    if not problem.device.has_pdl:
        return None
    if problem.parts:  # the first stands for all
        problem = problem._replace(n=problem.width, batch=problem.parts[0])
        b = b._replace(rows=problem.n)
    # Operands that are being packed count as none.
    sizes = {x.name: _dense_bytes(problem, x.layout, x.rows, x.depth) * (x.place.slot == x.name) for x in (a, b)}
    total = sum(sizes.values())
    thin = if_at_most(minimum(problem.m, problem.n), _THIN, of_large_operands, 0)
    most = if_at_most(total, PREFETCHED_WHOLE, total, _OF_BATCHES if a.matrices > 1 and b.matrices > 1 else thin)
    sizes = {name: minimum(size, most) for name, size in sizes.items()}
    for name in VECTORS:
        if layout := getattr(problem, name):
            rows = problem.b_format.scale_rows(problem.k) if DECLARED[name].axes[0] == "s" else problem.m
            sizes[name] = minimum(_dense_bytes(problem, layout, rows, problem.n), PREFETCHED_WHOLE)
    shares = minimum(blocks, problem.device.sm_count) * _LEAST_SHARE
    spans = tuple(
        (
            Address(Place(slot), torch.uint8, aligned=False),
            Integer(size // ALIGNMENT * ALIGNMENT),
            Integer(minimum((size // shares + 1) * _LEAST_SHARE, _MOST_SHARE)),
        )
        for slot, size in sizes.items()
    )
    return Pdl(spans, Scalar(OVERLAPS), Integer(if_at_most(a.nbytes + b.nbytes, PREFETCHED_WHOLE, _AT_ONCE, _LEAD)))


def _dense_bytes(problem: Problem, layout: Layout, rows: int, columns: int) -> int:
    """The bytes from an operand's first element to its last; 0 unless they are known, aligned and mostly its own."""
    if not layout.aligned or problem.grouping is Grouping.POINTER_ARRAY:
        return 0
    shape = rows, columns, problem.batch, problem.outer
    span = Window(0, layout.dtype.itemsize, shape, layout.strides).nbytes
    own = layout.dtype.itemsize * math.prod(size for size, stride in zip(shape, layout.strides, strict=True) if stride)
    return span if 4 * span <= 5 * own else 0
