"""What the kernels are given: a `Spec` that is compiled in, and tuples of run-time values.

A field that arrives as a constant (a stride of 0 or 1, or None for what is absent) is compiled in too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

# What bytes hold, where Triton has no type for it; else 0. Triton's tuples cannot carry strings.
E4M3, E5M2, S4, U4 = (tl.constexpr(code) for code in range(1, 5))
FROM_ARRAY = tl.constexpr(-1)  # in place of a stride
RAGGED_ROWS = tl.constexpr(2**30)  # see `tma.descriptors`
MAXIMA = 16  # for each line of an f16x3 operand: those of as many stretches of K
SUM_STRETCH = tl.constexpr(64)  # values of K in each of the partial sums of a row of A
MOST_STAGES = 30  # of the TMA kernel
MOST_C_STAGES = 4
BARRIER_BYTES = tl.constexpr(8 * (2 * MOST_STAGES + 4 + 4 * MOST_C_STAGES))


@dataclass(frozen=True)
class Spec:
    """What the schedule and the epilogue read. Each backend extends it with its own geometry."""

    tile_m: int
    tile_n: int  # columns of B: half as many of D when gated
    grouping: str = "none"
    gated: bool = False
    up_apart: bool = False  # B's up half has an address of its own
    side_by_side: bool = False  # the batches share A, and are rastered as the columns of one product
    pdl: bool = False
    single: bool = False  # one matrix, with no batches, groups or slices to tell apart
    overlap_edges: bool = False  # some results are written twice, alike; not where C might be D
    accumulator: str = "fp32"
    epilogue_type: str = "fp32"  # what its operands are converted to
    # The blocks of a cluster take neighbouring tiles, or slices of one tile's K.
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def tile_width(self) -> int:
        """Columns of D in a tile."""
        return self.tile_n // self.halves


class Matrix(NamedTuple):
    address: Any
    outer_stride: Any
    batch_stride: Any
    row_stride: Any
    col_stride: Any
    coding: Any = 0
    vector: Any = 1  # elements that an access may take at once, where the compiler cannot tell
    in_array: Any = False  # `address` is an array of addresses, and `leading` one of strides
    leading: Any = 0
    up: Any = 0  # the address of its up half, if that lies apart
    later: Any = ()  # `Part`s


class Part(NamedTuple):
    """Where the batches from `first` on lie."""

    first: Any
    address: Any  # or their TMA descriptor
    row_stride: Any = 0  # if it differs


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
    n_multiple: Any = 1  # with pointer arrays: what every n and k is a multiple of
    k_multiple: Any = 1
    last_byte: Any = None  # the bits that count in the last byte of K, if not all


class Operation(NamedTuple):
    """One step of an epilogue. 0 stands for what it lacks: Triton cannot take the length of a tuple with None in it."""

    apply: Any  # a function of `epilogue.py`
    scalar: Any = 0  # alpha or beta
    factor: Any = 0  # matrices that are loaded for it
    addend: Any = 0
    function: Any = 0  # an activation
    derivative: Any = 0
    of_up: Any = 0  # what a gate does to its up half, if anything
    of_up_derivative: Any = 0


class Output(NamedTuple):
    matrix: Any
    up: Any = False  # it goes to the matrix's up half


class Epilogue(NamedTuple):
    """Operations that load come first, so that a main loop can issue their loads early."""

    loading: Any
    storing: Any
    outputs: Any  # of what `keep` kept, and then D
    staged: Any = ()  # the operation that takes C, where TMA loads that; it comes between the two lists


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


class Pdl(NamedTuple):
    """What a kernel asks L2 for before its PDL wait, and when it lets its dependents launch."""

    spans: Any  # to prefetch, for A, B and then the vectors: each an address, a number of bytes, and one block's share
    overlaps: Any  # unless the kernel may have started early, a prefetch of A and B only delays their first loads
    lead: Any  # the TMA kernel signals when it has this many steps left to load


class PointerArrays(NamedTuple):
    """A and B as pointer arrays, for the TMA kernel."""

    base: Any  # the address that their descriptors count from
    a: Any
    b: Any


class Pipeline(NamedTuple):
    """The TMA kernel's buffers in shared memory: the ring of stages, and the epilogue's."""

    lhs: Any  # the MMA's M-side operand, for each stage and part
    rhs: Any  # its N-side operand, for each stage
    c: Any  # subtiles on their way in
    d: Any  # and on their way out
    stand_in: Any  # for the barrier of a load
