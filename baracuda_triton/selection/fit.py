"""Whether a config can run a problem on its device, and what memory it then needs."""

from ..problem import Grouping, Operand, Problem
from ..problem.checks import SIZE_LIMIT
from ..problem.sides import ceil_div, round_up
from ..vocabulary.kinds import ActivationKind, ArchSku, ElementKind, MathPrecision
from .config import Config
from .staging import REGION_ALIGNMENT, Staged, stage_operands

TABLE_SCRATCH_PER_BLOCK = 512  # four TMA descriptors
_TMA_MATH = {
    MathPrecision.F16,
    MathPrecision.BF16,
    MathPrecision.TF32,
    MathPrecision.F32,
    MathPrecision.F32_SPLIT,
    MathPrecision.INT8,
    MathPrecision.INT4,
    MathPrecision.FP8,
}
_LARGEST_PRODUCT = {ElementKind.S8: 128**2, ElementKind.U8: 255**2, ElementKind.S4: 8**2, ElementKind.U4: 15**2}
_FP8_RUN = 128  # values of K that Hopper may sum in its short fp8 accumulator
_REGISTERS = 65536
_BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes between warps


def can_run(problem: Problem, config: Config) -> bool:
    return obstacle(problem, config) is None


def obstacle(problem: Problem, config: Config) -> str | None:
    """Why this config cannot run this problem, if it cannot. Tables that users edit come through here."""
    if stage_operands(problem, config) is None:
        return "that kernel cannot read these operands"
    if reason := (_tma_obstacle if config.kernel == "tma" else _pointer_obstacle)(problem, config):
        return reason
    if in_parts(problem, config) and problem.grouping in (Grouping.DEPTH, Grouping.TABLE):
        return "groups that differ in K are not multiplied in parts"
    if problem.arithmetic.math is MathPrecision.FP8 and config.tile_k > _FP8_RUN:
        return f"fp8 sums are promoted every {_FP8_RUN} values of K at most"
    if config.split > 1:
        if problem.grouping is not Grouping.NONE or problem.outer > 1 or in_parts(problem, config):
            return "only plain and batched products split K"
        if not 0 < (config.split - 1) * slice_depth(problem, config) < problem.k:
            return "a slice of K would be empty"
        if slice_depth(problem, config) > exact_depth(problem):
            return "a slice's sum could overflow"
    if tile_count(problem, config) >= SIZE_LIMIT:
        return "there would be 2^31 tiles or more"
    if shared_memory(problem, config) > problem.device.shared_memory:
        return f"it needs more than the {problem.device.shared_memory} bytes of shared memory that a block may use"
    return None


def _pointer_obstacle(problem: Problem, config: Config) -> str | None:
    tall, wide = config.sides
    if not _powers_of_two(tall, wide, config.tile_k, config.warps) or config.pingpong or config.warps > 16:
        return "its tile and warps must be powers of two, and it has no ping-pong"
    if max(tall, wide) > 256 or tall * wide > 8192 * config.warps or config.tile_k > 512 * problem.a_kind.packing:
        return "the tile is too large"
    sums = tall * (config.tile_k if wide == 1 else wide) * problem.arithmetic.accumulator.itemsize // 4
    if sums >= _REGISTERS:
        return "its accumulators would take all of the registers"
    if problem.gated and config.tile_n < 2:
        return "a gated tile needs two columns"
    if wide == 1:
        plain_floats = problem.a_kind is problem.b_kind and problem.a.dtype.itemsize > 1
        return None if plain_floats and config.tile_k >= 32 and not in_parts(problem, config) else "it needs floats"
    least_depth = 32 * problem.a_kind.packing if problem.b.dtype.itemsize == 1 else 16
    if tall < 16 or wide < 8 or config.tile_k < least_depth:
        return "the tile is smaller than one instruction"
    if problem.weight_only and not config.swap:
        return "weights must be the tall side"
    return None


def _tma_obstacle(problem: Problem, config: Config) -> str | None:
    if problem.device.arch is not ArchSku.SM90A or problem.arithmetic.math not in _TMA_MATH:
        return "it needs Hopper, and is not for f64 or 1-bit operands"
    if problem.weight_only and not (config.swap and problem.scale_group in (0, config.tile_k) and config.tile_k >= 32):
        return "weights must be the tall side, with at least 32 values and at most one scale in a step"
    if config.warps not in ((8,) if config.pingpong else (4, 8)) or config.stages < 2:
        return "it has one or two groups of four warps (two in ping-pong), and two stages or more"
    tall, wide = part_shape(config)
    if problem.arithmetic.math is MathPrecision.F32:
        if config.swap or not _powers_of_two(tall, wide) or min(tall, wide // 2, config.tile_k) < 16:
            return "without tensor cores a warp group takes powers of two from 16 x 32 x 16, and does not swap"
    elif tall not in (64, 128) or wide % 16:
        return "a warp group takes 64 or 128 lines by a multiple of 16"
    if max(tall, wide) > 256 or not _powers_of_two(config.tile_k):
        return "its sides are at most 256, and its depth is a power of two"
    if config.sides[0] % tall or not 32 <= config.tile_k * _size(problem, config) <= 256:
        return "the tile does not divide among the warp groups, or its depth is not 32 to 256 bytes"
    if tall * wide > (64 * 128 if config.warps != 8 else 64 * 192 if promotes(problem) else 128 * 192):
        return "the sums would not fit in registers"
    if problem.gated and (config.swap or wide % (32 if staged_for(problem, config)[1].read.along_k else 128)):
        return "gate and up must lie in one thread's registers, and each be whole boxes of B"
    if problem.preactivation and problem.preactivation.dtype != problem.d.dtype:
        return "both results must have one type"
    if problem.preactivation and problem.grouping is Grouping.TABLE:
        return "it stores one result for each group of a table"
    if max(problem.m, problem.n, problem.k, tile_count(problem, config)) >= SIZE_LIMIT // 2:
        return "its coordinates need sizes, and a number of tiles, below 2^30"
    if problem.k == 0 or (config.split == 1 and sums_in_runs(problem)):
        return "K is empty, or its sum could overflow"
    return None


def _powers_of_two(*sizes: int) -> bool:
    return all(size > 0 and size & (size - 1) == 0 for size in sizes)


def _size(problem: Problem, config: Config) -> int:
    """Bytes in an element of A, as the TMA kernel reads it."""
    return 2 if in_parts(problem, config) else problem.a.dtype.itemsize


def in_parts(problem: Problem, config: Config) -> bool:
    """Whether f32 operands are multiplied as bf16 parts."""
    return problem.split_f32 and (config.pack or config.kernel == "tma")


def promotes(problem: Problem) -> bool:
    return problem.arithmetic.math in (MathPrecision.FP8, MathPrecision.F32_SPLIT) or problem.scale_group > 0


def via_registers(problem: Problem, config: Config) -> bool:
    """Whether the TMA kernel widens or transposes B in registers."""
    b = staged_for(problem, config)[1].read
    return problem.weight_only or (b.kind is ElementKind.F32 and not b.along_k)


def is_persistent(problem: Problem, config: Config) -> bool:
    """Whether a pointer block takes many tiles: those of groups are counted on the device, and tiny ones are quicker
    to multiply than to start."""
    tiny = config.tile_m * config.tile_n <= 256 and config.tile_k <= 32 and config.warps == 1
    countable = tile_count(problem, config) < SIZE_LIMIT // 2  # the loop steps past the last tile in 32 bits
    return problem.grouping is not Grouping.NONE or (tiny and countable)


def exact_depth(problem: Problem) -> int:
    """The longest K whose sum is sure to fit the accumulator."""
    return (SIZE_LIMIT - 1) // _LARGEST_PRODUCT.get(problem.a_kind, 1)


def sums_in_runs(problem: Problem) -> bool:
    """Whether K may be longer than that. A table's K is known only on the device."""
    return problem.a_kind in _LARGEST_PRODUCT and (
        problem.grouping is Grouping.TABLE or problem.k > exact_depth(problem)
    )


def step_depth(problem: Problem, config: Config) -> int:
    """Values of K in one step of the loop. A step has one scale."""
    return problem.scale_group or config.tile_k


def unroll(problem: Problem, config: Config) -> int:
    return max(1, config.tile_k // step_depth(problem, config))


def slice_depth(problem: Problem, config: Config) -> int:
    return round_up(ceil_div(problem.k, config.split), max(step_depth(problem, config), 32 * problem.a_kind.packing))


def part_shape(config: Config) -> tuple[int, int]:
    """The sums that one warp group of the TMA kernel holds."""
    tall, wide = config.sides
    return tall if config.pingpong else tall // (config.warps // 4), wide


def store_piece(problem: Problem, config: Config) -> int:
    """How much of the wide side the TMA kernel stages for one store."""
    tall, wide = part_shape(config)
    nbytes = 128 if tall * wide <= 128 * 128 else 64  # the largest tiles need the shared memory for their stages
    wide //= 2 if problem.gated and _stores_results(problem, config) else 1
    longest = 64 if loops_pieces(problem, config) else 128
    return min(wide & -wide, nbytes // _stored_size(problem, config), longest)


def loops_pieces(problem: Problem, config: Config) -> bool:
    """Whether the TMA kernel's epilogue is too long to unroll."""
    return _stores_results(problem, config) and problem.activation is ActivationKind.GELU


def _stores_results(problem: Problem, config: Config) -> bool:
    """Whether the TMA kernel writes D itself, and not sums for a later kernel."""
    return config.split == 1 and not problem.split_f32


def _stored_size(problem: Problem, config: Config) -> int:
    return problem.d.dtype.itemsize if _stores_results(problem, config) else 4


def tile_count(problem: Problem, config: Config) -> int:
    """Exact for equal batches. Where the device divides the groups, each may add one partial line of tiles."""
    down, across = ceil_div(problem.m, config.tile_m), ceil_div(problem.n, config.tile_n)
    if problem.grouping in (Grouping.ROWS, Grouping.TABLE):
        return (down + problem.batch) * across
    if problem.grouping is Grouping.COLUMNS:
        return down * (across + problem.batch)
    return problem.outer * problem.batch * config.split * down * across


def stage_bytes(problem: Problem, config: Config) -> int:
    a_bits, b_bits = (
        8 * operand.read.kind.dtype.itemsize // operand.read.kind.packing for operand in staged_for(problem, config)
    )
    rows, cols = config.tile_m, config.tile_n
    rows, cols = (1 << (rows - 1).bit_length(), cols) if config.swap else (rows, 1 << (cols - 1).bit_length())
    return (rows * a_bits + cols * b_bits) * step_depth(problem, config) * unroll(problem, config) // 8


def staged_for(problem: Problem, config: Config) -> tuple[Staged, Staged]:
    staged = stage_operands(problem, config)
    assert staged is not None, "ask `can_run` first"
    return staged


def shared_memory(problem: Problem, config: Config) -> int:
    """An upper bound: the compiler does not check what it allocates against the card."""
    ring = config.stages * stage_bytes(problem, config) + _BOOKKEEPING_BYTES
    if config.kernel == "pointer":
        return ring
    size = _stored_size(problem, config)
    return ring + 2 * (config.warps // 4) * part_shape(config)[0] * store_piece(problem, config) * size


def tma_blocks_per_sm(problem: Problem, config: Config) -> int:
    return 2 if config.warps == 4 and 2 * shared_memory(problem, config) <= problem.device.shared_memory else 1


def partial_sums(problem: Problem) -> Operand:
    """How unfinished sums lie in the workspace. Slices of K take the place of the outer batches."""
    leading = round_up(problem.n, 4)
    one, dtype = problem.m * leading, problem.arithmetic.accumulator
    if problem.grouping is not Grouping.NONE:
        return Operand(dtype, leading, 1, 0, one)
    return Operand(dtype, leading, 1, one, problem.batch * one)


def partial_bytes(problem: Problem, config: Config) -> int:
    """Sums that wait in the workspace for a second kernel."""
    if config.split == 1 and not in_parts(problem, config):
        return 0
    sums = partial_sums(problem)
    return round_up(problem.outer * config.split * sums.outer_stride * sums.dtype.itemsize, REGION_ALIGNMENT)


def workspace_bytes(problem: Problem, config: Config) -> int:
    if config.kernel == "tma" and problem.grouping is Grouping.TABLE:
        return TABLE_SCRATCH_PER_BLOCK * (2 * problem.device.sm_count + 1)  # for any tile, with room to align them
    return sum(operand.nbytes for operand in staged_for(problem, config)) + partial_bytes(problem, config)
