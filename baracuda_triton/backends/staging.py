"""A config applied to a problem, with A and B as the main loop reads them: where they lie, or packed first."""

from typing import NamedTuple

import torch

from ..kernels.parameters import MAXIMA, SUM_STRETCH
from ..problem import ALIGNMENT, Grouping, Layout, Problem, ceil_div, round_up
from ..runtime.launch import Place
from ..runtime.tracing import if_at_most
from ..types import ElementKind
from .config import Config, step_depth

REGION_ALIGNMENT = 256
UNREADABLE = "that kernel cannot read these operands"
SPLIT_PARTS = 3
BOOKKEEPING_BYTES = 1024  # of shared memory: barriers, and what Triton passes between warps


class Multiplicand(NamedTuple):
    """A, or B transposed: so that both have K as their columns."""

    name: str
    kind: ElementKind
    rows: int
    depth: int  # stored elements along K
    layout: Layout
    matrices: int  # that differ, among the batches or groups
    place: Place

    @property
    def nbytes(self) -> int:
        return self.matrices * self.rows * self.depth * self.layout.dtype.itemsize

    @property
    def k_major(self) -> bool:
        return self.layout.col_stride == 1


class Staged(NamedTuple):
    source: Multiplicand
    read: Multiplicand  # the source, or its packed copy
    nbytes: int = 0  # of that copy
    vectorised: bool = True  # whether `read` can be loaded 16 bytes at a time
    fast: bool = True  # whether, besides, it is in the order and the type that the loop wants
    round_tf32: bool = False  # as it is copied


class MainLoop(NamedTuple):
    """A config on a problem, with the operands as its backend reads them."""

    problem: Problem
    config: Config
    a: Staged
    b: Staged

    @property
    def in_parts(self) -> bool:
        """Whether f32 operands are multiplied as bf16 parts."""
        return self.problem.split_f32 == "split" and self.config.pack

    @property
    def is_f16x3(self) -> bool:
        return self.problem.split_f32 == "f16x3" and self.config.pack

    @property
    def is_final(self) -> bool:
        """Whether it writes D itself, and not partial sums for `reduce`."""
        return self.config.split == 1 and not self.in_parts

    def step_bytes(self, rows: int, columns: int) -> int:
        """Of A and B, in a step of K."""
        a, b = (8 * x.read.kind.dtype.itemsize // x.read.kind.packing for x in (self.a, self.b))
        return (rows * a + columns * b) * step_depth(self.problem, self.config) // 8


def multiplicands(problem: Problem) -> tuple[Multiplicand, Multiplicand]:
    def one(name: str, kind: ElementKind, rows: int, layout: Layout, one_for_each: bool) -> Multiplicand:
        batches = problem.batch if layout.batch_stride or one_for_each else 1
        matrices = batches * (problem.outer if layout.outer_stride else 1)
        return Multiplicand(name, kind, rows, ceil_div(problem.k, kind.packing), layout, matrices, Place(name))

    apart = problem.grouping is Grouping.POINTER_ARRAY  # whose m is already the total
    a = one("a", problem.a_kind, problem.m, problem.layouts.a, False)
    return a, one("b", problem.b_kind, problem.n, problem.layouts.b.transposed, apart)


def reads_vectors(problem: Problem, x: Multiplicand) -> bool:
    """Whether every tile of an operand starts on a 16-byte boundary."""
    if (vector := x.layout.vector) == 1:
        return False
    return problem.grouping is not Grouping.DEPTH if x.k_major else _rows_start_on_vectors(problem, x, vector)


def _rows_start_on_vectors(problem: Problem, x: Multiplicand, vector: int) -> bool:
    ragged = problem.grouping is (Grouping.ROWS if x.name == "a" else Grouping.COLUMNS)
    return not ragged and not (x.name == "b" and problem.gated and problem.width % vector)


def prefers_k_major(problem: Problem, config: Config, x: Multiplicand) -> bool:
    size = x.layout.dtype.itemsize
    if problem.split_f32 and config.pack:
        return True
    if problem.grouping is Grouping.DEPTH:
        return False
    if not _rows_start_on_vectors(problem, x, ALIGNMENT // size):
        return True
    if x.kind is ElementKind.F32_STRICT and min(config.mma_shape) > 1 and (x.name == "a") == config.swap:
        return False  # a thread's multiply-adds walk along the MMA's N
    either_way = size in (2, 8) or x.kind is ElementKind.F32_STRICT
    return x.k_major or x.layout.row_stride != 1 or not either_way


def packed(problem: Problem, config: Config, x: Multiplicand, kind: ElementKind) -> Staged | None:
    """A copy as `kind`, or in parts for split f32. None where there can be none."""
    if problem.grouping is Grouping.POINTER_ARRAY or not problem.k or (problem.parts and x.name == "b"):
        return None
    depth, planes = ceil_div(problem.k, kind.packing), 1
    if problem.split_f32 and config.pack:
        kind = ElementKind.BF16 if problem.split_f32 == "split" else ElementKind.F16
        # The parts of a row follow each other, each padded with zeros, so that a product can run across several.
        depth, planes = round_up(depth, ALIGNMENT // 2), SPLIT_PARTS
    size, k_major = kind.dtype.itemsize, prefers_k_major(problem, config, x)
    slow, fast = (x.rows, planes * depth) if k_major else (depth, x.rows)
    leading = round_up(fast * size, if_at_most(1024, fast * size, 128, ALIGNMENT)) // size
    batches, one = problem.batch if x.layout.batch_stride else 1, slow * leading
    row_stride, col_stride = (leading, 1) if k_major else (1, leading)
    layout = Layout(kind.dtype, row_stride, col_stride, one * (batches > 1), batches * one * (x.matrices > batches))
    copy = Multiplicand(x.name, kind, x.rows, depth, layout, x.matrices, Place("workspace"))
    scales = 4 * x.matrices * (MAXIMA + 1) * round_up(x.rows, 4) * (planes > 1 and kind is ElementKind.F16)
    return Staged(x, copy, round_up(x.matrices * one * size + scales, REGION_ALIGNMENT))


def line_scales(problem: Problem, copy: Multiplicand) -> tuple[Layout, Place]:
    """After an f16x3 copy: a column with the root of each line's inverse scale, and then `MAXIMA` columns."""
    leading, batches = round_up(copy.rows, 4), problem.batch if copy.layout.batch_stride else 1
    one = (MAXIMA + 1) * leading
    layout = Layout(torch.float32, 1, leading, one * (batches > 1), batches * one * (copy.matrices > batches))
    return layout, copy.place.shifted(2 * copy.matrices * copy.rows * copy.layout.row_stride)


def partial_sums(problem: Problem) -> Layout:
    """How unfinished sums lie in the workspace. Slices of K take the place of the outer batches."""
    leading, dtype = round_up(problem.n, 4), problem.arithmetic.accumulator
    one = problem.m * leading
    if problem.grouping is not Grouping.NONE:
        return Layout(dtype, leading, 1, 0, one)
    return Layout(dtype, leading, 1, one, problem.batch * one)


def partial_row_sums(problem: Problem) -> tuple[Layout, int]:
    """How the sums of A's rows lie in the workspace, a column for each stretch of K; and their bytes."""
    layout = Layout(problem.arithmetic.accumulator, 1, round_up(problem.m, 4))
    nbytes = layout.dtype.itemsize * layout.col_stride * ceil_div(problem.k, SUM_STRETCH.value)
    return layout, round_up(nbytes, REGION_ALIGNMENT) if problem.row_sums else 0
