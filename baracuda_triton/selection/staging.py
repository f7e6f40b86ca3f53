"""Which operands a main loop reads in place, and what it reads instead of the others."""

import functools
from typing import NamedTuple

from ..problem import ALIGNMENT, Grouping, Operand, Problem
from ..problem.sides import Side, round_up, sides_of
from ..vocabulary.kinds import ElementKind, MathPrecision
from .config import Config

REGION_ALIGNMENT = 256
SPLIT_PARTS = 3
_LARGEST_TMA_STRIDE = 2**34


class Staged(NamedTuple):
    source: Side
    read: Side  # the source, or its packed copy
    nbytes: int  # of that copy; 0 if there is none
    vectorised: bool = True  # whether `read` can be loaded 16 bytes at a time
    fast: bool = True  # whether, besides, it is in the order and the type that the loop wants


def stage_operands(problem: Problem, config: Config) -> tuple[Staged, Staged] | None:
    """None if that kernel cannot be given the operands in any form."""
    wide = None if min(config.tile_m, config.tile_n) == 1 else "a" if config.swap else "b"
    return _stage(problem, config.kernel, config.pack, wide)


@functools.lru_cache(maxsize=64)
def _stage(problem: Problem, kernel: str, pack: bool, wide: str | None) -> tuple[Staged, Staged] | None:
    staged = []
    for name, side in zip("ab", sides_of(problem), strict=True):
        along_k = _best_direction(problem, name, side, name == wide)
        if kernel == "tma":
            fast = _tma_reads(problem, name, side, in_registers=name == "b" and wide == "a" and not pack)
        else:
            fast = _pointers_read_fast(problem, name, side, along_k)
        # Weights are read once, so a copy of them never pays.
        if fast or (kernel == "pointer" and (not pack or (name == "b" and problem.weight_only))):
            staged.append(Staged(side, side, 0, reads_vectors(problem, name, side), fast))
            continue
        if problem.grouping is Grouping.TABLE or not problem.k or (name == "b" and problem.weight_only):
            return None
        copy = _packed(problem, side, along_k, kernel)
        if kernel == "tma" and not problem.split_f32 and not _tma_reads(problem, name, copy.read):
            return None
        staged.append(copy)
    return staged[0], staged[1]


def _widens_fp8(problem: Problem) -> bool:
    return problem.arithmetic.math is MathPrecision.FP8 and not problem.device.has_fp8


def _ragged(problem: Problem, name: str) -> bool:
    """Whether groups begin at arbitrary lines of this operand."""
    return problem.grouping is (Grouping.ROWS if name == "a" else Grouping.COLUMNS)


def _lines_start_on_vectors(problem: Problem, name: str, vector: int) -> bool:
    return not _ragged(problem, name) and not (name == "b" and problem.gated and problem.width % vector)


def reads_vectors(problem: Problem, name: str, side: Side) -> bool:
    """Whether every tile of an operand starts on a 16-byte boundary."""
    if side.vector == 1:
        return False
    return (
        problem.grouping is not Grouping.DEPTH if side.along_k else _lines_start_on_vectors(problem, name, side.vector)
    )


def _tma_reads(problem: Problem, name: str, side: Side, in_registers: bool = False) -> bool:
    operand = side.operand
    strides = (operand.row_stride, operand.col_stride, operand.batch_stride, operand.outer_stride)
    if (
        problem.split_f32
        or (side.kind.packing > 1 and not problem.weight_only)
        or not reads_vectors(problem, name, side)
    ):
        return False
    if 0 in strides[:2] or max(strides) * operand.dtype.itemsize >= _LARGEST_TMA_STRIDE:
        return False
    if problem.grouping is Grouping.TABLE:  # descriptors made on the device neither round to tf32 nor read bytes as fp8
        return side.along_k and operand.dtype.itemsize == 2
    if problem.grouping is Grouping.DEPTH and (operand.batch_stride or operand.outer_stride):
        return False
    # `wgmma` transposes only 16-bit tiles. Registers can do it for f32, while bytes would take too many loads.
    through_registers = side.kind is ElementKind.F32_STRICT or (side.kind is ElementKind.F32 and in_registers)
    return side.along_k or operand.dtype.itemsize == 2 or through_registers


def _pointers_read_fast(problem: Problem, name: str, side: Side, along_k: bool) -> bool:
    if problem.split_f32 or side.kind is ElementKind.F32 or _widens_fp8(problem):
        return False
    return reads_vectors(problem, name, side) and side.along_k == along_k


def _best_direction(problem: Problem, name: str, side: Side, wide: bool) -> bool:
    """Whether the main loop would rather have K contiguous than the lines."""
    size = side.operand.dtype.itemsize
    if problem.split_f32:
        return True
    if problem.grouping is Grouping.DEPTH:
        return False
    if not _lines_start_on_vectors(problem, name, ALIGNMENT // size):
        return True
    if side.kind is ElementKind.F32_STRICT and wide:
        return False  # a thread's multiply-adds walk across the wide operand's lines
    either_way = size in (2, 8) or side.kind is ElementKind.F32_STRICT
    return side.along_k or side.operand.row_stride != 1 or not either_way


def _packed(problem: Problem, side: Side, along_k: bool, kernel: str) -> Staged:
    kind, depth, planes = side.kind, side.depth, 1
    if problem.split_f32:
        # The parts of a line follow each other, each padded with zeros, so that a product can run across several.
        kind, depth, planes = ElementKind.BF16, round_up(depth, ALIGNMENT // 2), SPLIT_PARTS
    elif kernel == "tma" and kind.packing == 2:
        kind, depth = ElementKind.S8, problem.k
    elif _widens_fp8(problem):
        kind = ElementKind.F16
    size = kind.dtype.itemsize
    slow, fast = (side.lines, planes * depth) if along_k else (depth, side.lines)
    leading = round_up(fast * size, 128 if fast * size >= 1024 else ALIGNMENT) // size
    batches = problem.batch if side.operand.batch_stride else 1
    one = slow * leading
    strides = (leading, 1) if along_k else (1, leading)
    operand = Operand(
        kind.dtype, *strides, one if batches > 1 else 0, batches * one if side.operand.outer_stride else 0
    )
    return Staged(
        side,
        Side(kind, side.lines, depth, operand, side.matrices),
        round_up(side.matrices * one * size, REGION_ALIGNMENT),
    )
