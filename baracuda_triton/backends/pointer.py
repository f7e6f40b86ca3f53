"""The backend that loads through pointers. It runs on every GPU, and takes every type, stride and grouping."""

import functools
from dataclasses import dataclass

from ..kernels.parameters import Extent, Matrix, Spec
from ..problem import SIZE_LIMIT, Grouping, Problem
from ..runtime.launch import Integer, Launch
from ..runtime.tracing import if_at_most, minimum
from ..types import ArchSku, ElementKind, MathPrecision
from .arguments import (
    INSTRUCTIONS,
    block_scales,
    extent_of,
    in_slices,
    input_matrices,
    launch_of,
    pdl_argument,
    spec_fields,
)
from .config import Config, are_powers_of_two, exact_depth, may_overflow, parse_tiles, promotes, step_depth, tile_count
from .epilogue import Results, store_vector
from .interface import Prior, Traits
from .staging import BOOKKEEPING_BYTES, MainLoop, Multiplicand, Staged, packed, prefers_k_major, reads_vectors

ARCH = ArchSku.SM80
PACKS_AS_NEEDED = False
PRIOR = Prior(start_us=2.0, mma_slowdown=1.5, fetches_outside=False)

_REGISTERS = 65536  # of an SM
_MOST_RESIDENT = 32
_MOST_BLOCKS_PER_SM = 31  # of a persistent kernel; with more, Hopper would not start the next kernel early

_LARGE = "128x256x128/8/3 256x128x64/8/4 128x128x64/4/4 128x128x128/4/3 128x128x64/8/4 128x64x128/4/3 64x128x128/4/4"
_LARGE += " 64x256x64/4/4"
_THIN = """
    64x64x128/4/4 64x32x256/4/4 32x64x256/4/4/swap 32x128x128/4/4/swap 32x32x256/4/4 32x16x512/2/4 16x64x256/4/4/swap
    16x32x512/2/4/swap 16x16x512/1/5/swap 16x128x128/4/3/swap 64x64x64/4/2 32x32x64/1/2 16x16x32/1/2
"""
_GEMV = "1x8x1024/4/3/swap 1x64x128/4/3/swap 8x1x1024/4/3 64x1x128/4/3"
_F32 = """
    128x128x64/8/3 128x128x64/4/3 128x64x64/4/3 64x128x64/4/3 64x128x128/4/3 64x64x64/4/3 64x64x64/2/3 32x64x128/4/3
    128x64x128/4/3/swap 64x64x64/4/3/swap 64x32x128/4/3/swap 32x64x128/4/3/swap 16x64x128/2/3/swap 32x32x128/4/3
    8x64x128/2/3/swap 16x16x64/1/2
"""
_F64 = """
    128x64x128/4/4 32x32x256/4/3 16x32x512/2/3/swap 16x16x128/1/2
"""
_WEIGHTS = """
    128x256x128/8/3 128x128x128/8/4 64x128x256/4/3 32x64x256/4/4 16x128x256/4/4 16x64x256/4/5 16x64x512/4/4
    16x32x512/2/4 8x64x512/4/4 8x32x512/2/4 16x16x512/1/4 8x128x512/4/4
"""


@dataclass(frozen=True)
class PointerSpec(Spec):
    tile_k: int = 0
    stages: int = 0
    swap: bool = False
    persistent: bool = False  # a block takes more than one tile
    tf32: bool = False
    round_tf32: bool = False
    promote: bool = False
    native_fp8: bool = False
    a_coding: int = 0
    b_coding: int = 0
    b_packing: int = 1
    unroll: int = 1
    even_k: bool = False  # K is whole steps, so loads need no mask along it
    exact_depth: int = 0  # sum K in runs of this length, each of which fits int32
    k_remainder: bool = False  # K does not end on a whole vector, so its end is loaded apart
    row_vector: int = 1  # how many rows of A, and columns of B, one load fetches
    col_vector: int = 1

    @property
    def mma_m(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @property
    def mma_n(self) -> int:
        """1 makes it a GEMV kernel."""
        return self.tile_m if self.swap else self.tile_n

    @property
    def clamps_lines(self) -> bool:
        return self.overlap_edges

    @property
    def remainder(self) -> int:
        """K's remainder starts with an instruction, or a promoted step, so the bits are the same without it."""
        return self.tile_k if self.promote else 32


def tiles(arch: ArchSku) -> dict[str, list[Config]]:
    lists = _LARGE, _THIN, _GEMV, _F32, _F64, _WEIGHTS
    large, thin, gemv, f32, f64, weights = (functools.partial(parse_tiles, "pointer", text) for text in lists)
    # On Hopper a large tile only stands in where TMA cannot read the operands.
    some = slice(3, 4) if arch is ArchSku.SM90A else slice(None)
    in_parts = [tile._replace(pack=True) for tile in (large(16)[4], thin(16)[0])]
    return {
        "16-bit": large(16)[some] + thin(16) + gemv(16)[::2],
        "int8": large(8)[some] + thin(8),
        "tf32": large(32)[some] + thin(32)[:-1] + gemv(32),
        "fp8": large(8, 128)[4:7] + thin(8, 128),
        "int4": large(4)[2:3] + thin(4)[:8],
        "1-bit": large(1)[5:7] + thin(1)[:8:2],
        "f32": f32(32) + gemv(32),
        **{name: [*in_parts, f32(32)[5], *f32(32)[-3:], *gemv(32)] for name in ("split f32", "f16x3")},
        "f64": f64(64) + gemv(64),
        **{f"{bits}-bit weights": [tile._replace(swap=True) for tile in weights(16)] for bits in (8, 4)},
    }


def stage(problem: Problem, config: Config, x: Multiplicand) -> Staged | None:
    widens_fp8 = problem.arithmetic.math is MathPrecision.FP8 and not problem.device.has_fp8
    converts = problem.split_f32 or x.kind is ElementKind.F32 or widens_fp8
    vectorised = reads_vectors(problem, x)
    fast = vectorised and not converts and x.k_major == prefers_k_major(problem, config, x)
    # Weights are read once, so a copy of them never pays.
    if fast or not config.pack or (x.name == "b" and problem.weight_only):
        return Staged(x, x, 0, vectorised, fast)
    copy = packed(problem, config, x, ElementKind.F16 if widens_fp8 else x.kind)
    return copy and copy._replace(round_tf32=x.kind is ElementKind.F32)


def obstacle(loop: MainLoop) -> str | None:
    problem, config = loop.problem, loop.config
    mma_m, mma_n = config.mma_shape
    if not are_powers_of_two(mma_m, mma_n, config.tile_k, config.warps) or config.pingpong or config.warps > 16:
        return "its tile and warps must be powers of two, and it has no ping-pong"
    if config.cluster_size > 1:
        return "it has no clusters"
    if max(mma_m, mma_n) > 256 or mma_m * mma_n > 8192 * config.warps or config.tile_k > 512 * problem.a_kind.packing:
        return "the tile is too large"
    if mma_m * (config.tile_k if mma_n == 1 else mma_n) * problem.arithmetic.accumulator.itemsize >= 4 * _REGISTERS:
        return "its accumulators would take all of the registers"
    if problem.gated and config.tile_n < 2:
        return "a gated tile needs two columns"
    if mma_n == 1:
        plain_floats = problem.a_kind is problem.b_kind and problem.a_kind.dtype.itemsize > 1
        return (
            None
            if plain_floats and config.tile_k >= 32 and not (problem.split_f32 and config.pack)
            else "it needs floats"
        )
    least_depth = 32 * problem.a_kind.packing if problem.b_kind.dtype.itemsize == 1 else 16
    if mma_m < 16 or mma_n < 8 or config.tile_k < least_depth:
        return "the tile is smaller than one instruction"
    return "weights must be the MMA's M side" if problem.weight_only and not config.swap else None


def size_obstacle(loop: MainLoop) -> str | None:
    return None


def stage_bytes(loop: MainLoop) -> int:
    return loop.step_bytes(loop.config.tile_m, loop.config.tile_n) * _unroll(loop)


def shared_memory(loop: MainLoop) -> int:
    return loop.config.stages * stage_bytes(loop) + BOOKKEEPING_BYTES


def scratch_bytes(problem: Problem) -> int:
    return 0


def traits(loop: MainLoop) -> Traits:
    problem, config = loop.problem, loop.config
    # `mma.sync` holds one of its stages in registers.
    wgmma = problem.device.target == 90 and min(config.mma_shape) >= 64 and problem.a_kind.dtype.itemsize < 8
    return traits_with(loop, shared_memory(loop) - (0 if wgmma else stage_bytes(loop)))


def traits_with(loop: MainLoop, shared_bytes: int) -> Traits:
    problem, config, stage = loop.problem, loop.config, stage_bytes(loop)
    by_memory = problem.device.shared_memory // shared_bytes
    held = config.tile_m * config.tile_n * problem.arithmetic.accumulator.itemsize // 4 * (1 + promotes(problem))
    resident = max(1, min(by_memory, _REGISTERS // (held + 32 * config.warps * 80), _MOST_RESIDENT))
    d = problem.d if problem.d.col_stride == 1 else problem.d.transposed  # it stores along either dimension
    single_stores = config.split == 1 and store_vector(problem, d, problem.width) == 1
    return Traits(stage // _unroll(loop), resident, single_stores, searches_each_round=True)


def launch(loop: MainLoop, results: Results, promote: bool) -> Launch:
    problem, config, kind = loop.problem, loop.config, loop.a.read.kind
    a, b, extent, spec = loop_arguments(loop, results, promote)
    device, target, blocks = problem.device, problem.device.target, block_count(loop, spec)
    if kind.packing > 1 or (problem.weight_only and config.tile_m <= 32):
        target = min(target, 89)  # `wgmma` has no 4-bit form, and Triton feeds it widened weights through narrow loads
    elif kind is ElementKind.F64 and device.capability > 90:
        target = 80  # sm_89 has no f64 tensor cores
    # This kernel launches too early for a prefetch of large operands.
    arguments = a, b, block_scales(problem), extent, results.epilogue(), pdl_argument(loop, blocks, 0), spec
    options = {"warps": config.warps, "stages": config.stages, "instruction": INSTRUCTIONS.get(kind), "target": target}
    return launch_of(device, "pointer.pointer_gemm", arguments, blocks, **options)


def block_count(loop: MainLoop, spec: PointerSpec) -> int:
    tiles, sm_count = tile_count(loop.problem, loop.config), loop.problem.device.sm_count
    if not spec.persistent:
        return tiles
    least = sm_count if loop.problem.grouping is Grouping.POINTER_ARRAY else 1  # whose sizes are only hints
    return minimum(if_at_most(tiles, least, least, tiles), _MOST_BLOCKS_PER_SM * sm_count)


def loop_arguments(loop: MainLoop, results: Results, promote: bool) -> tuple[Matrix, Matrix, Extent, PointerSpec]:
    problem, config, a, b = loop.problem, loop.config, loop.a.read, loop.b.read
    packing, step = a.kind.packing, step_depth(problem, config)
    vectors = [x.layout.vector if reads_vectors(problem, x) else 1 for x in (a, b)]
    # What K must be a multiple of, in stored elements of A, for no load to straddle its end.
    k_unit = max(vectors[0] if a.k_major else 1, b.kind.packing * (vectors[1] if b.k_major else 1) // packing)
    last_bits = int(problem.k % packing) * 8 // packing  # that count in K's last byte, if not all
    # The up half of a row-major B starts on a vector only if the width is whole vectors.
    n_unit = b.layout.vector if results.gated and not b.k_major else 1
    extent = in_slices(extent_of(problem, results.d, results.width, a.depth, n_unit, k_unit), loop)
    a_matrix, b_matrix = input_matrices(loop)
    dense, unknown_k = problem.grouping is Grouping.NONE, problem.grouping is Grouping.POINTER_ARRAY
    # Tiny tiles are quicker to multiply than to start. Their loop steps past the last tile in 32 bits.
    tiny = config.tile_m * config.tile_n <= 256 and config.tile_k <= 32 and config.warps == 1
    whole_tiles = 64 <= config.tile_m <= problem.m and 64 <= config.tile_n <= problem.n
    spec = PointerSpec(
        config.tile_m,
        config.tile_n,
        **spec_fields(problem, results.gated, config.split),
        overlap_edges=whole_tiles and dense and "c" not in results.operands,
        tile_k=step // packing,
        stages=config.stages,
        swap=config.swap,
        persistent=not dense or (tiny and tile_count(problem, config) < SIZE_LIMIT // 2),
        tf32=a.kind is ElementKind.F32,
        round_tf32=a.kind is ElementKind.F32 and not config.pack,
        promote=promote,
        native_fp8=problem.device.has_fp8,
        a_coding=a_matrix.coding,
        b_coding=b_matrix.coding,
        b_packing=b.kind.packing // packing,
        unroll=_unroll(loop),
        even_k=not unknown_k and problem.grouping is not Grouping.DEPTH and problem.k % step == 0,
        exact_depth=exact_depth(problem) // packing // 512 * 512 if may_overflow(problem) and config.split == 1 else 0,
        k_remainder=last_bits > 0 or not (unknown_k or a.depth % k_unit == 0),
        row_vector=1 if a.k_major else vectors[0],
        col_vector=1 if b.k_major else vectors[1],
    )
    return a_matrix, b_matrix, extent._replace(last_byte=Integer((1 << last_bits) - 1) if last_bits else None), spec


def _unroll(loop: MainLoop) -> int:
    return max(1, loop.config.tile_k // step_depth(loop.problem, loop.config))
