"""Hopper's backend: a persistent, warp-specialised kernel that feeds `wgmma` through TMA."""

import functools
from dataclasses import replace
from typing import Any

import torch

from ..kernels.parameters import MOST_STAGES, SUM_STRETCH, Part, PointerArrays
from ..problem import SIZE_LIMIT, Grouping, Problem
from ..problem.operands import VECTORS
from ..runtime.launch import Address, Descriptor, Launch, Place
from ..runtime.tracing import minimum
from ..types import ArchSku, ElementKind
from .arguments import (
    INSTRUCTIONS,
    Located,
    block_scales,
    extent_of,
    in_slices,
    input_matrices,
    launch_of,
    matrix_argument,
    part_starts,
    parts_of,
    pdl_argument,
    spec_fields,
)
from .config import Config, are_powers_of_two, may_overflow, parse_tiles, promotes, slice_count, step_depth, tile_count
from .epilogue import Results, store_vector
from .interface import Prior, Traits
from .staging import MainLoop, Multiplicand, Staged, packed, reads_vectors
from .tma_geometry import LARGEST_STRIDE, TmaSpec, buffer_bytes, descriptor_argument, geometry, shared_bytes

ARCH = ArchSku.SM90A
PACKS_AS_NEEDED = True
PRIOR = Prior(start_us=2.0, mma_slowdown=1, fetches_outside=True)

_DESCRIPTOR_BYTES = 128
_PREFETCH_OF_LARGE_OPERANDS = 3_000_000  # what memory delivers between two kernels
_STREAMED_RESULTS = 100_000_000  # twice L2: they cannot stay there, and would only push the operands out
_HELD_REGISTERS = 176  # of a thread's 232, for accumulators and vectors
_REGISTERS = {1: 128, 2: 168}  # for each thread at the start, by consumers; one leaves room for a second block
_BY_ELEMENT = 3  # storing so, against storing unaligned rows in vectors
_THROUGH_REGISTERS = 0.1  # as a misfit

# M x N x bytes of K / warps / stages. A tile gives up stages that do not fit.
_LARGE = """
    128x256x128/8/4 256x128x128/8/4/swap 128x192x128/8/4/pingpong 128x128x128/8/6/pingpong 64x256x128/8/4/pingpong
    128x256x128/8/4/cluster2x1x1 128x224x128/8/4/cluster2x1x1 224x128x128/8/4/swap/cluster1x2x1
    208x128x128/8/4/swap/cluster1x2x1 192x128x128/8/4/swap/pingpong/cluster1x2x1
"""
# These leave registers to promote their accumulators.
_SMALLER = """
    128x192x128/8/5 192x128x128/8/5/swap 128x160x128/8/5 160x128x128/8/5/swap 128x128x128/8/6 128x96x128/8/7
    96x128x128/8/7/swap 128x192x128/8/5/cluster2x1x1 192x128x128/8/5/swap/cluster1x2x1 128x64x128/8/8 64x128x128/4/8
    64x128x128/4/4 64x128x128/8/8/pingpong 64x96x128/4/10 96x64x128/4/10/swap 48x128x128/8/9/swap 64x64x128/4/12
    64x64x128/4/6 64x32x256/4/8 32x64x256/4/8/swap 32x64x256/4/4/swap 32x128x256/8/5/swap 16x64x256/4/5/swap
    16x64x256/4/10/swap 16x128x128/8/6/swap 16x64x256/4/5/swap/cluster1x1x4 32x64x256/4/4/swap/cluster1x1x2
    64x64x128/4/12/cluster1x1x2
"""
# Worth their time in calibration for the commonest family alone.
_FINER = """
    256x128x128/8/4/swap/cluster1x2x1 128x208x128/8/4/cluster2x1x1 128x192x128/8/4/pingpong/cluster2x1x1
    128x128x128/8/6/pingpong/cluster2x1x1 64x192x128/8/5/pingpong 176x128x128/8/5/swap/cluster1x2x1
    128x160x128/8/5/cluster2x1x1 160x128x128/8/5/swap/cluster1x2x1 128x144x128/8/5 144x128x128/8/5/swap 128x112x128/8/6
    112x128x128/8/6/swap 128x80x128/8/8 80x128x128/8/8/swap 128x48x128/8/9 128x32x128/8/10 64x80x128/4/11
    80x64x128/4/11/swap 64x48x128/4/15 48x64x128/4/15/swap 32x64x128/4/16/swap 16x64x128/4/20/swap 64x16x256/4/10
    64x32x256/4/4 16x64x256/4/5/swap/cluster1x1x2 16x64x256/4/5/swap/cluster1x1x8 32x64x256/4/4/swap/cluster1x1x4
    64x16x256/4/5/cluster1x1x2 64x32x256/4/4/cluster1x1x4 64x64x128/4/12/cluster1x1x4 64x128x128/4/7/cluster1x1x2
    64x128x128/4/7/cluster1x1x4 160x256x128/8/3/swap/cluster2x1x1 144x256x128/8/3/swap/cluster2x1x1
    256x160x128/8/3/cluster1x2x1 256x144x128/8/3/cluster1x2x1 128x128x128/8/5/pingpong/cluster1x2x1
"""
_FEW = "128x256x128/8/4 128x192x128/8/4 128x128x128/8/6 64x64x128/4/6"
_IN_PARTS = """
    128x192x128/8/5/pack 128x192x128/8/5/pack/cluster2x1x1 128x128x128/8/6/pack 64x128x128/4/8/pack 64x64x128/4/6/pack
"""
_LARGE_F32 = "128x128x64/4/4 128x128x64/4/4/pack 256x64x64/8/6 128x64x64/4/4 64x128x64/4/4 128x64x64/8/6 "
_F32 = """
    64x64x64/4/6 64x64x128/4/3 64x32x128/4/4 32x64x128/4/4 32x32x128/4/6 16x32x128/4/6 16x64x128/4/6 16x128x128/4/4
"""
_WEIGHTS = """
    256x128x128/8/5 192x128x128/8/5 128x128x128/8/8 128x128x256/8/4 96x128x256/8/4 64x128x256/8/6 64x64x256/4/4
    48x64x256/4/4 32x64x256/4/6 16x64x256/4/8 16x64x256/4/6/cluster1x1x2 16x64x256/4/6/cluster1x1x4
    32x64x256/4/5/cluster1x1x2 64x64x256/4/4/cluster1x1x2
"""


def tiles(arch: ArchSku) -> dict[str, list[Config]]:
    if arch is not ARCH:
        return {}
    parse = functools.partial(parse_tiles, "tma")
    return {
        "16-bit": parse(_LARGE + _SMALLER + _FINER, 16),
        "int8": parse(_LARGE + _SMALLER, 8),
        "tf32": parse(_LARGE + _SMALLER, 32),
        "fp8": parse(_SMALLER, 8, 128),
        "int4": parse(_FEW, 8),
        "f32": parse(_LARGE_F32 + _F32, 32),
        **dict.fromkeys(("split f32", "f16x3"), parse(_IN_PARTS, 16) + parse(_F32, 32)),
        **{f"{bits}-bit weights": [tile._replace(swap=True) for tile in parse(_WEIGHTS, 16)] for bits in (8, 4)},
    }


def stage(problem: Problem, config: Config, x: Multiplicand) -> Staged | None:
    # IEEE multiply-adds are quickest on an N-major B.
    wants_copy = config.pack and (
        problem.split_f32 or (x.name == "b" and x.k_major and x.kind is ElementKind.F32_STRICT)
    )
    if not wants_copy and _reads(problem, x, in_registers=x.name == "b" and config.swap and not config.pack):
        return Staged(x, x)
    if x.name == "b" and problem.weight_only:  # they are read once, so a copy never pays
        return None
    copy = packed(problem, config, x, ElementKind.S8 if x.kind.packing == 2 else x.kind)
    return copy if copy and ((problem.split_f32 and config.pack) or _reads(problem, copy.read)) else None


def _reads(problem: Problem, x: Multiplicand, in_registers: bool = False) -> bool:
    layout, size = x.layout, x.layout.dtype.itemsize
    if (x.kind.packing > 1 and not problem.weight_only) or not reads_vectors(problem, x):
        return False
    if not (layout.row_stride and layout.col_stride) or any(x >= LARGEST_STRIDE // size for x in layout.strides):
        return False
    if problem.grouping is Grouping.POINTER_ARRAY:  # descriptors made on the device neither round nor read bytes as fp8
        return x.k_major and size == 2
    if problem.grouping is Grouping.DEPTH and (layout.batch_stride or layout.outer_stride):
        return False
    # `wgmma` transposes only 16-bit tiles. Registers can do it for f32, while bytes would take too many loads.
    return x.k_major or size == 2 or x.kind is ElementKind.F32_STRICT or (x.kind is ElementKind.F32 and in_registers)


def obstacle(loop: MainLoop) -> str | None:
    problem, config = loop.problem, loop.config
    if problem.device.arch is not ARCH or problem.a_kind in (ElementKind.F64, ElementKind.BIN):
        return "it needs Hopper, and is not for f64 or 1-bit operands"
    if problem.weight_only and not (config.swap and config.tile_k == step_depth(problem, config) >= 32):
        return "weights must be the MMA's M side, with at least 32 values and at most one scale in a step"
    if config.warps not in ((8,) if config.pingpong else (4, 8)) or not 2 <= config.stages <= MOST_STAGES:
        return f"it has one or two groups of four warps (two in ping-pong), and 2 to {MOST_STAGES} stages"
    if config.cluster_size > 8 or not are_powers_of_two(config.cluster_size):
        return "a cluster has 2, 4 or 8 blocks"
    if config.cluster_size > 1 and (
        problem.grouping is not Grouping.NONE or loop.a.read.kind is ElementKind.F32_STRICT
    ):
        return "clusters are for plain and batched products on tensor cores"
    if config.cluster_k > 1 and (config.pingpong or config.split > 1):
        return "a cluster that splits K takes neither ping-pong nor a further split"
    if loop.is_f16x3 and (config.pingpong or config.cluster_k > 1):
        return "f16x3 takes neither ping-pong nor a split of K"
    spec = geometry(loop)
    mma_m, mma_n = spec.mma_m, spec.mma_n
    if spec.ieee:
        if config.swap or not are_powers_of_two(mma_m, mma_n) or min(mma_m, mma_n // 2, config.tile_k) < 16:
            return "without tensor cores a warp group takes powers of two from 16 x 32 x 16, and does not swap"
    elif mma_m not in (64, 128) or mma_n % 16:
        return "a warp group takes 64 or 128 rows by a multiple of 16"
    if max(mma_m, mma_n) > 256 or not are_powers_of_two(config.tile_k):
        return "its sides are at most 256, and its depth is a power of two"
    if config.mma_shape[0] % mma_m or not 32 <= config.tile_k * loop.a.read.kind.dtype.itemsize <= 256:
        return "the tile does not divide among the warp groups, or its depth is not 32 to 256 bytes"
    most = 128 * 128 if spec.ieee else 64 * 128 if config.warps != 8 else 64 * 192 if promotes(problem) else 128 * 192
    if mma_m * mma_n > most:
        return "the accumulators would not fit in registers"
    if problem.derivative == "gated" and mma_m * mma_n > 128 * 128:
        return "gate and up would leave it too few registers and stages"
    if problem.gated and (config.swap or mma_n % (32 if spec.b_k_major else 128)):
        return "gate and up must lie in one thread's registers, and each be whole boxes of B"
    if problem.preactivation and (problem.preactivation.dtype != problem.d.dtype or scratch_bytes(problem)):
        return "both results must have one type, and a pointer array has one result"
    return None


def size_obstacle(loop: MainLoop) -> str | None:
    problem, config = loop.problem, loop.config
    if problem.k == 0 or (config.split == 1 and may_overflow(problem)):
        return "K is empty, or its sum could overflow"
    if max(problem.m, problem.n, problem.k, tile_count(problem, config)) >= SIZE_LIMIT // 2:
        return "its coordinates need sizes, and a number of tiles, below 2^30"
    return None


def shared_memory(loop: MainLoop) -> int:
    return shared_bytes(loop, geometry(loop))


def scratch_bytes(problem: Problem) -> int:
    """For any tile, with room to align the descriptors."""
    return 4 * _DESCRIPTOR_BYTES * (2 * problem.device.sm_count + 1) * (problem.grouping is Grouping.POINTER_ARRAY)


def _blocks_per_sm(loop: MainLoop, spec: TmaSpec) -> int:
    return 2 if spec.consumers == 1 and 2 * shared_bytes(loop, spec) <= loop.problem.device.shared_memory else 1


def traits(loop: MainLoop) -> Traits:
    spec = geometry(loop)
    resident = 2 if spec.pingpong else _blocks_per_sm(loop, spec)
    single_stores = loop.config.split == 1 and store_vector(loop.problem, loop.problem.d, loop.problem.width) == 1
    surplus = -spec.mma_n % 64 if not spec.rhs_k_major and spec.mma_n > 32 else 0  # that whole boxes fetch
    transposes = spec.via_registers and not loop.problem.weight_only
    misfit = surplus / (spec.tile_m + spec.tile_n) + _THROUGH_REGISTERS * transposes
    stores = single_stores * (1 if spec.by_rows else _BY_ELEMENT)
    has_registers = spec.mma_m * spec.mma_n <= 128 * 128
    column_major = loop.problem.a.dtype.itemsize == 2 and not (spec.a_k_major or spec.swap)
    sums_rows = column_major and has_registers and spec.tile_k == SUM_STRETCH.value
    return Traits(loop.step_bytes(spec.tile_m, spec.tile_n), resident, stores, misfit, sums_rows=sums_rows)


def launch(loop: MainLoop, results: Results, promote: bool) -> Launch:
    problem, config, a, b = loop.problem, loop.config, loop.a.read, loop.b.read
    a_matrix, b_matrix = input_matrices(loop)
    spec = geometry(loop)
    # Whether a warp group has registers for all that its epilogue loads. C never fits, unless TMA loads it.
    vectors, loads_c = results.operands.keys() & VECTORS, "c" in results.operands and not spec.c_stages
    together = not (loads_c or results.roots) and (max(spec.mma_m, spec.mma_n) <= 128 or len(vectors) <= 1)
    spec = replace(
        spec,
        **spec_fields(problem, results.gated, config.split),
        overlap_edges="c" not in results.operands,
        promote=promote,
        f16x3=bool(results.roots),
        b_coding=b_matrix.coding if problem.weight_only else 0,
        b_packing=b.kind.packing,
        early_vectors=together and results.final and config.cluster_k == 1 and _holds_vectors(problem, spec),
        loads_together=together,
    )
    in_array = problem.grouping is Grouping.POINTER_ARRAY
    blocks = _blocks_per_sm(loop, spec) * problem.device.sms_for(config.cluster_size)
    if config.cluster_k > 1:  # it has one inbox, so takes one tile
        blocks = tile_count(problem, config)
    elif not in_array:  # whose sizes are only hints
        blocks = minimum(blocks, tile_count(problem, config))
    targets = tuple(_target(loop, results, name, up, spec.d_block)[0] for name, up in results.outputs)
    later_d = _target(loop, results, "d", False, spec.d_block)[1:]
    first_b, *later_b = _sources(problem, b, spec.b_block, spec.lhs_lines if spec.swap else spec.rhs_lines)
    arguments = (
        _sources(problem, a, spec.a_block, spec.rhs_lines if spec.swap else spec.lhs_lines)[0],
        first_b,
        tuple(map(Part, part_starts(problem), later_b)),
        _addends(problem, spec),
        PointerArrays(Address(Place("workspace"), torch.uint8, True), a_matrix, b_matrix) if in_array else None,
        block_scales(problem),
        in_slices(extent_of(problem, results.d, results.width, a.depth), loop),
        results.epilogue(staged=True, stages_c=spec.c_stages > 0),
        targets,
        tuple(map(Part, part_starts(problem), later_d)),
        results.row_sums and matrix_argument(results.row_sums),
        pdl_argument(loop, blocks, _PREFETCH_OF_LARGE_OPERANDS),
        spec,
    )
    return launch_of(
        problem.device,
        "tma.kernel.tma_gemm",
        arguments,
        blocks,
        warps=4,
        streaming_stores=results.final and problem.d_bytes > _STREAMED_RESULTS,
        instruction=None if a.kind.dtype.is_floating_point else INSTRUCTIONS.get(a.kind, "s8"),
        width=spec.mma_n if spec.narrowed else None,
        ordered_fmas=spec.ieee and not spec.b_k_major and spec.mma_m * spec.mma_n == 128 * 128,
        warp_groups=spec.consumers + 1,
        buffer_bytes=buffer_bytes(loop, spec),
        reserved_shared=spec.reserved_bytes,
        cluster=config.cluster_size,
        scratch_bytes=_DESCRIPTOR_BYTES * (2 + spec.consumers * any(targets)) * in_array,
        max_registers=_REGISTERS[spec.consumers],
    )


def _holds_vectors(problem: Problem, spec: TmaSpec) -> bool:
    """Whether a warp group has registers to load the bias and scales before its main loop."""
    vectors = [layout for name in VECTORS if (layout := getattr(problem, name))]
    along_n = sum(bool(vector.row_stride if spec.swap else vector.col_stride) for vector in vectors)
    busy = promotes(problem) or spec.ieee or spec.via_registers
    registers = spec.mma_m * spec.mma_n // 128 * (2 if busy else 1) + along_n * spec.mma_n // 4
    plain = not any(vector.row_stride and vector.col_stride for vector in vectors)
    return bool(vectors) and plain and registers <= _HELD_REGISTERS


def _sources(problem: Problem, x: Multiplicand, block: list[int], lines: int) -> list[Descriptor]:
    """One for each part."""
    rows = problem.width if x.name == "b" and problem.parts else x.rows
    layout, shape = (x.layout, (rows, x.depth)) if x.k_major else (x.layout.transposed, (x.depth, rows))
    if problem.weight_only and layout.dtype.itemsize == 1:
        layout = layout._replace(dtype=torch.int8 if x.kind is ElementKind.S8 else torch.uint8)
    elif not layout.dtype.is_floating_point:
        layout = layout._replace(dtype=torch.float8_e4m3fn)  # until the instruction is replaced
    located = Located(layout, x.place, problem.grouping is Grouping.POINTER_ARRAY)
    ragged = problem.grouping is Grouping.DEPTH
    views = _descriptors(problem, located, problem.outer, shape, block, ragged)
    return [replace(view, lines=lines * x.k_major, round_tf32=x.kind is ElementKind.F32) for view in views]


def _addends(problem: Problem, spec: TmaSpec) -> tuple[Descriptor, ...]:
    shape = problem.outer, problem.batch, problem.m, problem.n
    places = (Place("c", half * problem.n * spec.d_size) for half in range(spec.c_halves if spec.c_stages else 0))
    return tuple(descriptor_argument(Located(problem.c, place), shape, spec.c_block, False) for place in places)


def _target(loop: MainLoop, results: Results, name: str, up: bool, block: list[int]) -> list[Any]:
    """A descriptor for each part, or one None where TMA cannot store that output."""
    problem, (layout, place, in_array) = loop.problem, results.operands[name]
    ragged, size = problem.grouping is Grouping.ROWS, layout.dtype.itemsize
    if results.store_vector(name) == 1 or (ragged and layout.batch_stride):
        return [None]
    if size == 1 and layout.dtype.is_floating_point:
        layout = layout._replace(dtype=torch.uint8)  # the epilogue writes fp8 as bytes
    outer = problem.outer * slice_count(problem, loop.config)
    located = Located(layout, place.shifted(results.width * size) if up else place, in_array)
    return _descriptors(problem, located, outer, (problem.m, results.width), block, ragged)


def _descriptors(
    problem: Problem, located: Located, outer: int, shape: tuple[int, int], block: list[int], ragged: bool
) -> list[Descriptor]:
    parts = parts_of(problem, located)
    batches = problem.parts if len(parts) > 1 and not problem.gated else [problem.batch] * len(parts)
    return [descriptor_argument(x, (outer, n, *shape), block, ragged) for x, n in zip(parts, batches, strict=True)]
