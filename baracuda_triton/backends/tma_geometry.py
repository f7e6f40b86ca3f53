"""How the TMA backend cuts a tile: among warp groups, into TMA's boxes, and into the epilogue's subtiles."""

from dataclasses import dataclass, replace

import torch

from ..kernels.parameters import BARRIER_BYTES, MOST_C_STAGES, RAGGED_ROWS, Spec
from ..problem import ALIGNMENT, Grouping, ceil_div, round_up
from ..runtime.launch import Descriptor, Place
from ..types import ActivationKind, ElementKind
from .arguments import Located
from .epilogue import store_vector
from .staging import MainLoop

LARGEST_STRIDE = 2**34  # bytes
_SWIZZLE = 128
_STAGED_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_LONG_ACTIVATIONS = (ActivationKind.GELU, ActivationKind.TANH)


@dataclass(frozen=True)
class TmaSpec(Spec):
    tile_k: int = 0
    stages: int = 0
    swap: bool = False
    pingpong: bool = False
    consumers: int = 0  # warp groups that multiply
    a_k_major: bool = True
    b_k_major: bool = True
    a_size: int = 0  # bytes in a stored element
    b_size: int = 0
    d_size: int = 0
    subtile: int = 0  # how much of the MMA's N is staged for one store
    loop_subtiles: bool = False  # unrolled, the activation would overflow the instruction cache
    via_registers: bool = False  # the M-side operand is widened or transposed on its way to `wgmma`
    promote: bool = False
    f16x3: bool = False  # the first two thirds of K are terms too small to need promoting
    ieee: bool = False  # f32 multiply-adds in place of `wgmma`
    by_rows: bool = False  # D's rows are unaligned, so each is shifted in shared memory and stored in vectors
    b_coding: int = 0
    b_packing: int = 1
    # The epilogue's loads come as early as registers allow: before the main loop, together after it, or by subtile.
    early_vectors: bool = False
    loads_together: bool = False
    c_stages: int = 0  # in each consumer's ring of C's subtiles, if TMA loads those
    c_halves: int = 1

    @property
    def parts(self) -> int:
        """Warp groups that share a tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def mma_m(self) -> int:
        """The rows of one part's accumulator."""
        return (self.tile_n if self.swap else self.tile_m) // self.parts

    @property
    def mma_n(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def padded_n(self) -> int:
        """Triton's tensors are powers of two. The rest is left empty, and `wgmma` is narrowed in the PTX."""
        return 1 << (self.mma_n - 1).bit_length()

    @property
    def narrowed(self) -> bool:
        return self.mma_n < self.padded_n

    @property
    def multicasts(self) -> bool:
        return self.cluster_m * self.cluster_n > 1

    @property
    def subtiles(self) -> int:
        return self.mma_n // self.halves // self.subtile

    # The buffers, and the boxes that TMA fills them with, as (outer, batch, slow, fast).

    @property
    def rhs_k_major(self) -> bool:
        return self.a_k_major if self.swap else self.b_k_major

    @property
    def rhs_size(self) -> int:
        return self.a_size if self.swap else self.b_size

    @property
    def rhs_box(self) -> int:
        """How much of the MMA's N is in one box. Where that is contiguous, a box has at least 128 bytes of it."""
        half = self.mma_n // self.halves
        return half & -half if self.rhs_k_major else max(half & -half, min(64, self.padded_n))

    @property
    def rhs_boxes(self) -> int:
        return ceil_div(self.mma_n, self.rhs_box)

    # Each load takes its time, so the descriptor of a K-major operand has a taller box than its type in Triton says.

    @property
    def lhs_lines(self) -> int:
        k_major, size = (self.b_k_major, self.b_size) if self.swap else (self.a_k_major, self.a_size)
        adjacent = k_major and self.tile_k * size // self.b_packing <= _SWIZZLE and self.parts * self.mma_m <= 256
        return self.parts * self.mma_m if adjacent and self.grouping != "table" else self.mma_m

    @property
    def rhs_lines(self) -> int:
        return self.mma_n // self.halves if self.rhs_k_major and self.grouping != "table" else self.rhs_box

    @property
    def lhs_stage(self) -> list[int]:
        return self._block(self.mma_m, self.b_k_major if self.swap else self.a_k_major, self.b_packing)

    @property
    def rhs_stage(self) -> list[int]:
        return self._block(self.padded_n, self.rhs_k_major)

    @property
    def rhs_pitch(self) -> int:
        """Bytes from one stage to the next. Their padding overlaps, unless it lies between two swizzled columns."""
        line = self.tile_k * self.rhs_size
        return line * (self.padded_n if self.rhs_k_major and line > _SWIZZLE else self.rhs_boxes * self.rhs_box)

    @property
    def rhs_buffers(self) -> int:
        return ceil_div(self.stages * self.rhs_pitch, self.padded_n * self.tile_k * self.rhs_size)

    @property
    def inbox_bytes(self) -> int:
        """For the slices of a cluster's K that one consumer adds up."""
        return (
            4 * self.mma_m * self.subtile * self.halves * round_up(self.subtiles, self.cluster_k) * (self.cluster_k > 1)
        )

    @property
    def rows_bytes(self) -> int:
        return self.d_block[2] * (self.d_block[3] * self.d_size + ALIGNMENT) * self.by_rows

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def reserved_bytes(self) -> int:
        return BARRIER_BYTES.value + self.consumers * (self.inbox_bytes + self.rows_bytes)

    @property
    def a_block(self) -> list[int]:
        return _box(self._block(self.rhs_box if self.swap else self.mma_m, self.a_k_major), self.a_size)

    @property
    def b_block(self) -> list[int]:
        return _box(self._block(self.mma_m if self.swap else self.rhs_box, self.b_k_major, self.b_packing), self.b_size)

    @property
    def d_block(self) -> list[int]:
        return [1, 1, self.subtile, self.mma_m] if self.swap else [1, 1, self.mma_m, self.subtile]

    @property
    def c_block(self) -> list[int]:
        return _box(self.d_block, self.d_size)

    def _block(self, rows: int, k_major: bool, packing: int = 1) -> list[int]:
        return [1, 1, rows, self.tile_k // packing] if k_major else [1, 1, self.tile_k, rows]


def _box(block: list[int], size: int) -> list[int]:
    """One instruction loads one swizzled column. Triton would give any others to warps that the producer lacks."""
    return [*block[:3], min(block[3], _SWIZZLE // size)]


def geometry(loop: MainLoop) -> TmaSpec:
    """The fields that decide whether a config fits, and what it costs."""
    problem, config, b = loop.problem, loop.config, loop.b.read
    gated = problem.gated and loop.is_final
    derives = loop.is_final and bool(problem.derivative)
    looped = loop.is_final and problem.activation in _LONG_ACTIVATIONS and not derives
    mma_m, mma_n = config.mma_shape
    widest = 32 if derives else 64 if looped else 128  # as registers allow
    # The largest tiles need the shared memory for their stages.
    nbytes = 128 if mma_m * mma_n <= 128 * 128 * (1 if config.pingpong else config.warps // 4) else 64
    unaligned = problem.d.col_stride == 1 and store_vector(problem, problem.d, problem.width) == 1
    by_rows = (
        loop.is_final and unaligned and not (problem.preactivation or problem.parts or problem.derivative == "gated")
    )
    nbytes *= 1 + by_rows  # it has one buffer in place of two
    width = mma_n // 2 if gated else mma_n
    if config.cluster_k > 1:  # a subtile for each block, if it has whole vectors of D and of the accumulator
        share = 1 << max(width // config.cluster_k, 8).bit_length() - 1
        nbytes = min(nbytes, max(share * stored_size(loop), ALIGNMENT))
    spec = TmaSpec(
        config.tile_m,
        config.tile_n,
        gated=gated,
        cluster_m=config.cluster_m,
        cluster_n=config.cluster_n,
        cluster_k=config.cluster_k,
        tile_k=config.tile_k,
        stages=config.stages,
        swap=config.swap,
        pingpong=config.pingpong,
        consumers=config.warps // 4,
        a_k_major=loop.a.read.k_major,
        b_k_major=b.k_major,
        a_size=loop.a.read.kind.dtype.itemsize,
        b_size=b.kind.dtype.itemsize,
        subtile=min(width & -width, nbytes // stored_size(loop), widest),
        ieee=b.kind is ElementKind.F32_STRICT,
        by_rows=by_rows,
        d_size=stored_size(loop),
        loop_subtiles=looped,
        c_stages=MOST_C_STAGES * _stages_c(loop),
        c_halves=1 + (problem.derivative == "gated"),
        via_registers=problem.weight_only or (b.kind is ElementKind.F32 and not b.k_major),
    )
    if spec.c_stages and (spec.subtiles <= 2 or shared_bytes(loop, spec) > problem.device.shared_memory):
        spec = replace(spec, c_stages=2)
    while spec.subtile * spec.d_size > 64 and shared_bytes(loop, spec) > problem.device.shared_memory:
        spec = replace(spec, subtile=spec.subtile // 2)
    return spec


def _stages_c(loop: MainLoop) -> bool:
    """Whether C is a matrix like D, which TMA can load. A cluster's sum has too few subtiles to gain by it."""
    problem, c = loop.problem, loop.problem.c
    plain = loop.is_final and loop.config.cluster_k == 1 and problem.grouping is Grouping.NONE and not problem.gated
    if not (plain and c and c.row_stride and c.dtype == problem.d.dtype and c.dtype in _STAGED_TYPES):
        return False
    return all(store_vector(problem, x, problem.n) > 1 and max(x.strides) < LARGEST_STRIDE // 4 for x in (c, problem.d))


def lhs_bytes(loop: MainLoop) -> int:
    return loop.step_bytes(*((0, loop.config.tile_n) if loop.config.swap else (loop.config.tile_m, 0)))


def buffer_bytes(loop: MainLoop, spec: TmaSpec) -> int:
    ring = spec.stages * lhs_bytes(loop) + spec.rhs_buffers * spec.padded_n * spec.tile_k * spec.rhs_size
    subtiles = 2 * (not spec.by_rows) + spec.c_stages * spec.c_halves
    staging = subtiles * spec.consumers * spec.mma_m * spec.subtile * spec.d_size
    return ring + staging + (256 if loop.problem.grouping is Grouping.POINTER_ARRAY else 16)  # see `Pipeline.stand_in`


def shared_bytes(loop: MainLoop, spec: TmaSpec) -> int:
    return buffer_bytes(loop, spec) + spec.reserved_bytes


def stored_size(loop: MainLoop) -> int:
    return loop.problem.d.dtype.itemsize if loop.is_final else 4


def descriptor_argument(located: Located, shape: tuple[int, ...], block: list[int], ragged: bool) -> Descriptor:
    """TMA's view of a row-major operand of shape (outer, batch, rows, columns). `kernels.tma.descriptors` explains
    `ragged`, and how the kernel replaces the guess made here for a pointer array."""
    (dtype, leading, _, batch_stride, outer_stride, _), place, in_array = located
    many, vector = RAGGED_ROWS.value, ALIGNMENT // dtype.itemsize
    if in_array:
        length = round_up(shape[-1], vector)
        guess = (many, many, many, length), (many * vector, vector, length, 1)
        return Descriptor(Place("workspace"), *guess, dtype, tuple(block))
    strides = (outer_stride, batch_stride, leading, 1)
    dimensions = [(size, stride) if stride else (1, leading) for size, stride in zip(shape, strides, strict=True)]
    if ragged:
        dimensions[:3] = (many + 1, 2**64 // many - leading), (many + 1, leading), (many, leading)
    sizes, steps = zip(*dimensions, strict=True)
    return Descriptor(place, sizes, steps, dtype, tuple(block))
