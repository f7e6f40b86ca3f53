"""The ring of stages between the producer and the consumers, and the barriers that pass them round.

In a cluster, blocks that share an operand take turns, by stage, to load it for all of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gluon_helpers import lanes
from ..parameters import BARRIER_BYTES, MOST_C_STAGES, MOST_STAGES, Extent, Pipeline
from ..pdl import wait_for_previous
from ..schedule import LANES, count_tiles, place_in_cluster
from . import primitives

# Kinds of barrier, for each stage and for each consumer.
FULL = gl.constexpr(0)  # the stage has landed
EMPTY = gl.constexpr(MOST_STAGES)  # it has been multiplied, in every block that this one loads it for
TURN = gl.constexpr(2 * MOST_STAGES)  # the consumer may start its tile in ping-pong, or add up its slices of K
LOCK = gl.constexpr(2 * MOST_STAGES + 2)  # no barrier: a role holds it while it makes a descriptor
C_FULL = gl.constexpr(2 * MOST_STAGES + 4)  # the same two for the rings of C, of both consumers
C_EMPTY = gl.constexpr(2 * MOST_STAGES + 4 + 2 * MOST_C_STAGES)
_WITH_PRODUCER, _WITH_CONSUMERS = gl.constexpr(2), gl.constexpr(3)  # 0 and 1 are the consumers' own


@gluon.jit
def barrier(kind: gl.constexpr, index: gl.tensor) -> gl.tensor:
    return primitives.reserved(BARRIER_BYTES) + 8 * (kind + index)


@gluon.jit
def set_up_barriers(spec: gl.constexpr) -> None:
    """For the three warps beside the producer, which meanwhile finds its first tile."""
    warp = primitives.warp_index() % 4
    if warp < 2:
        for stage in gl.static_range(gl.constexpr(spec.stages)):
            primitives.init(barrier(FULL, stage), 1)
    if warp % 2 == 0:
        for stage in gl.static_range(gl.constexpr(spec.stages)):
            loads_a, loads_b = loads_stage(stage, spec)
            blocks = 1 + gl.where(loads_a, spec.cluster_n - 1, 0) + gl.where(loads_b, spec.cluster_m - 1, 0)
            primitives.init(barrier(EMPTY, stage), 4 * spec.parts * blocks)
    if spec.c_stages > 0 and warp <= spec.consumers:  # the ring that this warp fills
        for slot in gl.static_range(gl.constexpr(spec.c_stages)):
            primitives.init(barrier(C_FULL, (warp - 1) * spec.c_stages + slot), 1)
            primitives.init(barrier(C_EMPTY, (warp - 1) * spec.c_stages + slot), 4)
    if warp > 2:
        primitives.prefetch_descriptors()
        for consumer in gl.static_range(gl.constexpr(spec.consumers if spec.pingpong or spec.cluster_k > 1 else 0)):
            primitives.init(barrier(TURN, consumer), 4)
        if spec.grouping == "table":
            primitives.clear(barrier(LOCK, 0))
    primitives.publish_barriers()
    primitives.signal_meeting(_WITH_PRODUCER, 128)
    primitives.signal_meeting(_WITH_CONSUMERS, spec.threads - 32)


@gluon.jit
def wait_for_barriers(is_producer: gl.constexpr, spec: gl.constexpr) -> None:
    primitives.wait_at_meeting(
        _WITH_PRODUCER if is_producer else _WITH_CONSUMERS, 128 if is_producer else spec.threads - 32
    )


@gluon.jit
def loads_stage(stage: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """Whether this block loads that stage's A, and its B."""
    m, n, _ = place_in_cluster(spec)
    return stage & spec.cluster_n - 1 == n, stage & spec.cluster_m - 1 == m


@gluon.jit
def block_at(m: gl.tensor, n: gl.tensor, k: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    return m + spec.cluster_m * (n + spec.cluster_n * k)


@gluon.jit
def release(stage: gl.tensor, spec: gl.constexpr) -> None:
    """Tell the blocks that fill a stage that this warp has done with it."""
    empty = barrier(EMPTY, stage)
    primitives.arrive(empty)
    m, n, k = place_in_cluster(spec)
    loads_a, loads_b = loads_stage(stage, spec)
    if spec.cluster_n > 1:
        primitives.arrive_at(block_at(m, stage & spec.cluster_n - 1, k, spec), empty, not loads_a)
    if spec.cluster_m > 1:
        primitives.arrive_at(block_at(stage & spec.cluster_m - 1, n, k, spec), empty, not loads_b)


@gluon.jit
def rhs_of(pipeline: Pipeline, stage: gl.tensor, spec: gl.constexpr) -> gl.shared_memory_descriptor:
    """Stages that are narrower than their tensors lie closer together than those would."""
    return primitives.skewed(pipeline.rhs, stage * spec.rhs_pitch) if spec.narrowed else pipeline.rhs.index(stage)


@gluon.jit
def place_of(position: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The stage that a block's `position`th step uses, and the parity of that round."""
    return position % spec.stages, position // spec.stages & 1


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The next place, without a division."""
    wraps = stage == spec.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def own_tiles(extent: Extent, spec: gl.constexpr) -> gl.tuple:
    """The range of the cluster's tiles, and lanes for `locate`. Each search resumes the last, so 32 will do."""
    if spec.grouping != "none":
        wait_for_previous(spec)  # which may be writing the groups' sizes
    tiles = count_tiles(extent, lanes(LANES, 4), spec)
    first, step = gl.program_id(0) // spec.cluster_size, gl.num_programs(0) // spec.cluster_size
    return first, tiles, step, lanes(32, 4)
