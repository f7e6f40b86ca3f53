"""The backend for large tiles on `mma.sync`: 16-bit and 8-bit products before Hopper, and f64 everywhere."""

import functools
from dataclasses import dataclass, replace

from ..problem import HOST, Grouping
from ..runtime.launch import Launch
from ..types import ArchSku, ElementKind
from . import pointer
from .arguments import INSTRUCTIONS, launch_of, pdl_argument
from .config import Config, are_powers_of_two, may_overflow, parse_tiles
from .epilogue import Results
from .interface import Prior, Traits
from .pointer import PointerSpec, stage_bytes
from .staging import BOOKKEEPING_BYTES, UNREADABLE, MainLoop, Staged

ARCH = ArchSku.SM80
PACKS_AS_NEEDED = False
PRIOR = Prior(start_us=2.0, mma_slowdown=1.35, fetches_outside=False)
stage, scratch_bytes = pointer.stage, pointer.scratch_bytes

_KINDS = (ElementKind.F16, ElementKind.BF16, ElementKind.S8, ElementKind.U8, ElementKind.F64)
_NARROW = "128x256x128/8/3 256x128x128/8/3 128x128x128/4/3 128x128x64/4/4 128x64x128/4/3 64x128x128/4/3 64x64x128/4/4"
_F64 = "128x128x256/8/3 128x128x128/8/4 128x64x128/4/4 64x128x128/4/4 64x64x128/4/4 64x32x256/4/4 32x32x256/4/3"


@dataclass(frozen=True)
class MultistageSpec(PointerSpec):
    size: int = 0  # bytes in an element
    warps: int = 0
    target: int = 0
    a_k_major: bool = True
    b_k_major: bool = True
    a_vector: int = 1  # values of K in one copy
    b_vector: int = 1

    @property
    def clamps_lines(self) -> bool:
        return not self.persistent  # a group may have no lines

    @property
    def chunk(self) -> int:
        return 32 // self.size

    @property
    def warps_m(self) -> int:
        return self.warps // 2 if self.tile_m > self.tile_n else 2

    @property
    def warps_n(self) -> int:
        return self.warps // self.warps_m


def tiles(arch: ArchSku) -> dict[str, list[Config]]:
    parse = functools.partial(parse_tiles, "multistage")
    narrow = {"16-bit": parse(_NARROW, 16), "int8": parse(_NARROW, 8)} if arch is ARCH else {}
    return narrow | {"f64": parse(_F64, 64)}


def obstacle(loop: MainLoop) -> str | None:
    problem, config, size = loop.problem, loop.config, loop.problem.a.dtype.itemsize
    if problem.device == HOST:
        return "the interpreter has no Gluon"
    if problem.a_kind not in _KINDS or problem.weight_only or (size == 8 and problem.device.capability in (86, 87, 89)):
        return "it is for 16-bit floats, 8-bit integers, and f64 on tensor cores"
    if config.swap or config.pingpong or config.cluster_size > 1 or config.warps not in (4, 8) or config.stages < 2:
        return "it has 4 or 8 warps and two stages or more, and no swapping, ping-pong or clusters"
    sides, least = (config.tile_m, config.tile_n // (1 + problem.gated)), 8 * config.warps
    if not are_powers_of_two(*sides, config.tile_k) or min(sides) < least:
        return "its tile must be powers of two, with an instruction for every warp"
    if max(sides) > 256 or config.tile_m * config.tile_n * (2 if size == 8 else 1) > 4096 * config.warps:
        return "the tile is too large"
    if not (128 if size == 8 else 64) <= config.tile_k * size <= 256:
        return "its depth must be 64 to 256 bytes, and at least 128 for f64"
    return None if _reads(loop.a) and _reads(loop.b) else UNREADABLE


def _reads(x: Staged) -> bool:
    """`cp.async` can copy f64 a value at a time, and `ldmatrix` transposes only 16-bit tiles."""
    size = x.read.kind.dtype.itemsize
    return 1 in x.read.layout.strides[:2] if size == 8 else x.fast and (size == 2 or x.read.k_major)


def size_obstacle(loop: MainLoop) -> str | None:
    problem = loop.problem
    if loop.config.split == 1 and may_overflow(problem):
        return "the sum could overflow"
    ragged = (_vector(x) > 1 and not x.nbytes and problem.k % _vector(x) for x in (loop.a, loop.b))
    return UNREADABLE if any(ragged) else None


def _vector(x: Staged) -> int:
    """What K is taken to be a multiple of: it must be one, or be followed by a packed copy's zeros."""
    return x.read.layout.vector if x.read.k_major and x.read.kind is not ElementKind.F64 else 1


def shared_memory(loop: MainLoop) -> int:
    """The results pass through the rings' memory."""
    results = loop.config.tile_m * loop.config.tile_n * min(loop.problem.d.dtype.itemsize, 2)
    return max(loop.config.stages * stage_bytes(loop), results) + BOOKKEEPING_BYTES


def traits(loop: MainLoop) -> Traits:
    return pointer.traits_with(loop, shared_memory(loop))


def launch(loop: MainLoop, results: Results, promote: bool) -> Launch:
    problem, config, kind = loop.problem, loop.config, loop.a.read.kind
    a, b, extent, shared = pointer.loop_arguments(loop, results, promote)
    target = 90 if kind is ElementKind.F64 and problem.device.target == 90 else 80
    spec = MultistageSpec(
        **vars(replace(shared, persistent=problem.grouping is not Grouping.NONE)),
        size=kind.dtype.itemsize,
        warps=config.warps,
        target=target,
        a_k_major=loop.a.read.k_major,
        b_k_major=loop.b.read.k_major,
        a_vector=_vector(loop.a),
        b_vector=_vector(loop.b),
    )
    blocks = pointer.block_count(loop, spec)
    arguments = a, b, extent, results.epilogue(staged=True), pdl_argument(loop, blocks, 0), spec
    options = {
        "warps": config.warps,
        "instruction": INSTRUCTIONS.get(kind),
        "target": max(target, problem.device.has_pdl * 90),
    }
    return launch_of(problem.device, "multistage.kernel.multistage_gemm", arguments, blocks, **options)
