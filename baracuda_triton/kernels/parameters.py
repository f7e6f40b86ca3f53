"""What the kernels are given: a `Spec` that is compiled in, and tuples of run-time values.

A field that arrives as a constant (a stride of 0 or 1, or None for what is absent) is compiled in too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

# What bytes hold, where Triton has no type for it; else 0. Triton's tuples cannot carry strings.
E4M3, E5M2, S4, U4 = (tl.constexpr(code) for code in range(1, 5))
FROM_TABLE = tl.constexpr(-1)  # in place of a stride
RAGGED_ROWS = tl.constexpr(2**30)  # see `hopper.windows`


@dataclass(frozen=True)
class Spec:
    tile_m: int
    tile_n: int  # columns of B: half as many of D when gated
    tile_k: int = 0
    stages: int = 0
    grouping: str = "none"
    gated: bool = False
    swap: bool = False  # N is the tall side of the instruction
    overlap_launch: bool = False  # programmatic dependent launch
    overlap_edges: bool = False  # some results are written twice, alike; not where C might be D
    accumulator: str = "fp32"
    epilogue_type: str = "fp32"  # what its operands are converted to
    tf32: bool = False
    promote: bool = False  # sum each step of K apart, then add it outside the tensor core
    native_fp8: bool = False
    a_coding: int = 0
    b_coding: int = 0
    # For the pointer loop.
    persistent: bool = False  # a block takes more than one tile
    round_tf32: bool = False
    unroll: int = 1
    even_k: bool = False  # K is whole steps, so loads need no mask along it
    exact_depth: int = 0  # sum K in runs of this length, each of which fits int32
    k_remainder: bool = False  # K does not end on a whole vector, so its end is loaded apart
    row_vector: int = 1  # how many rows of A, and columns of B, one load fetches
    col_vector: int = 1
    # For the TMA loop.
    consumers: int = 0  # warp groups that multiply
    pingpong: bool = False
    a_along_k: bool = True  # whether K is the contiguous dimension
    b_along_k: bool = True
    ieee: bool = False  # f32 multiply-adds in place of `wgmma`
    via_registers: bool = False  # the tall operand is widened or transposed on its way to `wgmma`
    piece: int = 0  # how much of the wide side is staged for one store
    # The epilogue's loads come as early as registers allow: before the main loop, together after it, or piece by piece.
    early_vectors: bool = False
    loads_together: bool = False
    loop_pieces: bool = False  # unrolled, the activation would overflow the instruction cache

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def tile_width(self) -> int:
        """Columns of D in a tile."""
        return self.tile_n // self.halves

    @property
    def remainder(self) -> int:
        """K's remainder starts with an instruction, or a promoted step, so the bits are the same without it."""
        return self.tile_k if self.promote else 32

    @property
    def b_packing(self) -> int:
        return 2 if self.b_coding in (S4.value, U4.value) else 1

    @property
    def parts(self) -> int:
        """Warp groups that share a tile."""
        return 1 if self.pingpong or not self.consumers else self.consumers

    @property
    def tall(self) -> int:
        """The rows of one part's sums, as the instruction sees them."""
        return (self.tile_n if self.swap else self.tile_m) // self.parts

    @property
    def used(self) -> int:
        """The columns of the sums, as the instruction sees them."""
        return self.tile_m if self.swap else self.tile_n

    @property
    def wide(self) -> int:
        """Triton's tensors are powers of two. The TMA kernel leaves the rest empty, and its `wgmma` is narrowed."""
        return 1 << (self.used - 1).bit_length()

    # The TMA kernel's buffers, and the boxes that TMA fills them with, as (outer, batch, slow, fast).

    @property
    def wide_box(self) -> int:
        """Lines of the wide operand in one box. Where they are contiguous, a box has at least 128 bytes of them."""
        half = self.used // self.halves
        lines = half & -half
        return lines if (self.a_along_k if self.swap else self.b_along_k) else max(lines, min(64, self.wide))

    @property
    def wide_boxes(self) -> int:
        return -(-self.used // self.wide_box)

    @property
    def a_stage(self) -> list[int]:
        return self._block(self.wide if self.swap else self.tall, self.a_along_k)

    @property
    def b_stage(self) -> list[int]:
        return self._block(self.tall if self.swap else self.wide, self.b_along_k, self.b_packing)

    @property
    def a_block(self) -> list[int]:
        return self._block(self.wide_box if self.swap else self.tall, self.a_along_k)

    @property
    def b_block(self) -> list[int]:
        return self._block(self.tall if self.swap else self.wide_box, self.b_along_k, self.b_packing)

    @property
    def pieces(self) -> int:
        return self.used // self.halves // self.piece

    @property
    def d_block(self) -> list[int]:
        return [1, 1, self.piece, self.tall] if self.swap else [1, 1, self.tall, self.piece]

    def _block(self, lines: int, along_k: bool, packing: int = 1) -> list[int]:
        return [1, 1, lines, self.tile_k // packing] if along_k else [1, 1, self.tile_k, lines]


class Matrix(NamedTuple):
    address: Any
    outer_stride: Any
    batch_stride: Any
    row_stride: Any
    col_stride: Any
    coding: Any = 0
    vector: Any = 1  # elements that an access may take at once, where the compiler cannot tell
    in_table: Any = False  # `address` is an array of addresses, and `leading` one of strides
    leading: Any = 0


class View(NamedTuple):
    """One matrix of a `Matrix`."""

    address: Any
    row_stride: Any
    col_stride: Any


class Extent(NamedTuple):
    m: Any
    n: Any  # columns of D
    k: Any  # in stored elements of A
    batch: Any
    outer: Any
    k_slice: Any = None  # split-K: `outer` counts slices of this length
    groups: Any = None  # cumulative ends, or (m, n, k) triples
    n_multiple: Any = 1  # in a table of groups: what every n and k is a multiple of
    k_multiple: Any = 1
    last_byte: Any = None  # the bits that count in the last byte of K, if not all


class Operation(NamedTuple):
    """One step of an epilogue. 0 stands for what it lacks: Triton cannot take the length of a tuple with None in it."""

    apply: Any  # a function of `epilogue.py`
    scalar: Any = 0  # alpha or beta
    factor: Any = 0  # matrices that are loaded for it
    addend: Any = 0
    function: Any = 0  # an activation


class Output(NamedTuple):
    matrix: Any
    up: Any = False  # it goes to the matrix's up half


class Epilogue(NamedTuple):
    """Operations that load come first, so that a main loop can issue their loads early."""

    loading: Any
    storing: Any
    outputs: Any  # of what `keep` kept, and then D


class Work(NamedTuple):
    """One tile: where it starts, and how much of its matrix or group lies from there on."""

    outer: Any
    batch: Any
    row: Any
    col: Any
    k: Any
    rows: Any
    cols: Any
    depth: Any
    live: Any  # false past the last group


class HeadStart(NamedTuple):
    """How a kernel overlaps its neighbours in the stream."""

    spans: Any  # to prefetch: each an address, a number of bytes, and one block's share of them
    lead: Any  # the TMA kernel lets the next one in when it has this many steps left to load


class Table(NamedTuple):
    """Separate matrices, for the TMA kernel."""

    origin: Any  # the address that their descriptors count from
    a: Any
    b: Any


class Pipeline(NamedTuple):
    """The TMA kernel's shared memory: a ring of stages, and the barriers that pass them round."""

    tall: Any  # for each stage and part
    wide: Any  # for each stage
    full: Any  # a stage has landed
    empty: Any  # a stage has been multiplied
    turn: Any  # ping-pong: a consumer may start its tile
