"""What a main loop asks L2 for while the previous kernel ends, and when it lets the next one start."""

import math

import torch

from ..kernels.parameters import HeadStart
from ..launch.arguments import Integer, Place, Pointer
from ..problem import ALIGNMENT, Grouping, Operand, Problem
from ..problem.overlap import Window
from ..problem.sides import ceil_div, round_up
from ..selection.cost import PREFETCHED_WHOLE
from ..vocabulary.kinds import ArchSku
from .product import Input, Product

# Bytes, as measured. A longer prefetch holds up the loads that are needed first, or leaves L2 before it is used.
_OF_BATCHES = 5_000_000  # whose first bytes are their first tiles
_SMALL_OPERAND = 4_000_000  # is taken whole, since every block would wait for the same lines of it
_OF_LARGE_OPERANDS = 3_000_000  # what memory delivers between two kernels
_LEAST_SHARE, _MOST_SHARE = 2048, 1 << 18
# With more steps left, the next kernel's prefetch would compete with this one's loads.
_LEAD, _AT_ONCE = 2, 1 << 30


def head_start(product: Product, blocks: int) -> HeadStart | None:
    problem = product.problem
    if problem.device.arch is not ArchSku.SM90A:
        return None
    sizes = _operand_sizes(product) | _vector_sizes(problem)
    blocks = min(blocks, problem.device.sm_count)
    spans = tuple(
        (
            Pointer(place, torch.uint8, aligned=False),
            Integer(nbytes // ALIGNMENT * ALIGNMENT),
            Integer(min(round_up(ceil_div(nbytes, blocks), _LEAST_SHARE), _MOST_SHARE)),
        )
        for place, nbytes in sizes.items()
    )
    small = product.a.side.nbytes + product.b.side.nbytes <= PREFETCHED_WHOLE
    return HeadStart(spans, Integer(_AT_ONCE if small else _LEAD))


def _operand_sizes(product: Product) -> dict[Place, int]:
    """How many of the first bytes of A and of B to prefetch."""
    a, b = product.a, product.b
    sizes = {source.place: _source_bytes(product.problem, source) for source in (a, b)}
    total = sum(sizes.values())
    if total <= PREFETCHED_WHOLE:
        return sizes
    if min(a.side.matrices, b.side.matrices) > 1:
        return {place: nbytes * _OF_BATCHES // total for place, nbytes in sizes.items()}
    budget = _OF_LARGE_OPERANDS if product.config.kernel == "tma" else 0  # a pointer kernel is let in too early for it
    return {place: nbytes if nbytes <= _SMALL_OPERAND else nbytes * budget // total for place, nbytes in sizes.items()}


def _source_bytes(problem: Problem, source: Input) -> int:
    side = source.side
    being_packed = source.place.slot == "workspace"
    return 0 if being_packed else _dense_bytes(problem, side.operand, side.lines, side.depth)


def _vector_sizes(problem: Problem) -> dict[Place, int]:
    scale_rows = ceil_div(problem.k, problem.scale_group) if problem.scale_group else 1
    return {
        Place(name): min(_dense_bytes(problem, operand, rows, problem.n), PREFETCHED_WHOLE)
        for name, rows in {"bias": problem.m, "scale_a": problem.m, "scale_b": scale_rows}.items()
        if (operand := getattr(problem, name))
    }


def _dense_bytes(problem: Problem, operand: Operand, rows: int, cols: int) -> int:
    """The bytes from an operand's first element to its last; 0 unless they are known, aligned and mostly its own."""
    shape = problem.outer, problem.batch, rows, cols
    strides = operand.outer_stride, operand.batch_stride, operand.row_stride, operand.col_stride
    span = Window(0, operand.dtype.itemsize, shape, strides).nbytes
    own = operand.dtype.itemsize * math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    return span if span <= 1.25 * own and operand.aligned and problem.grouping is not Grouping.TABLE else 0
