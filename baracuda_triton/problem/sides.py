"""A and B seen alike: as lines (rows of A, columns of B) that run along K."""

from typing import NamedTuple

from ..vocabulary.kinds import ElementKind
from .description import ALIGNMENT, Grouping, Operand, Problem


class Side(NamedTuple):
    kind: ElementKind
    lines: int
    depth: int  # stored elements along K
    operand: Operand  # with lines as rows, and K as columns
    matrices: int  # that differ, among the batches or groups

    @property
    def nbytes(self) -> int:
        return self.matrices * self.lines * self.depth * self.operand.dtype.itemsize

    @property
    def along_k(self) -> bool:
        return self.operand.col_stride == 1

    @property
    def vector(self) -> int:
        return vector_length(self.operand)


def sides_of(problem: Problem) -> tuple[Side, Side]:
    def side(kind: ElementKind, lines: int, operand: Operand, one_for_each: bool) -> Side:
        depth = ceil_div(problem.k, kind.packing)
        batches = problem.batch if operand.batch_stride or one_for_each else 1
        matrices = batches * (problem.outer if operand.outer_stride else 1)
        return Side(kind, lines, depth, settled(problem, operand, lines, depth), matrices)

    in_table = problem.grouping is Grouping.TABLE  # whose m is already the total
    return side(problem.a_kind, problem.m, problem.a, False), side(
        problem.b_kind, problem.n, transposed(problem.b), in_table
    )


def transposed(operand: Operand) -> Operand:
    return operand._replace(row_stride=operand.col_stride, col_stride=operand.row_stride)


def settled(problem: Problem, operand: Operand, rows: int, cols: int) -> Operand:
    """The stride along a dimension of one element is never used, so give it the value that loads fastest."""
    dtype, row_stride, col_stride, batch_stride, outer_stride, aligned = operand
    if problem.grouping is not Grouping.TABLE:
        vector = ALIGNMENT // dtype.itemsize
        if cols <= 1:
            col_stride = round_up(rows, vector) if row_stride == 1 and rows > 1 else 1
        if rows == 1:
            row_stride = round_up(max(cols, 1), vector) if col_stride == 1 else 1
    batch_stride = batch_stride if problem.batch > 1 else 0
    return Operand(dtype, row_stride, col_stride, batch_stride, outer_stride if problem.outer > 1 else 0, aligned)


def vector_length(operand: Operand) -> int:
    """How many elements one 16-byte access can move, from the start of any row or column; else 1."""
    vector = ALIGNMENT // operand.dtype.itemsize
    leading = operand.row_stride if operand.col_stride == 1 else operand.col_stride
    contiguous = 1 in (operand.row_stride, operand.col_stride)
    even = leading % vector == operand.batch_stride % vector == operand.outer_stride % vector == 0
    return vector if operand.aligned and contiguous and even else 1


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
