"""The consumers' epilogue: accumulators are cut into subtiles, which are stored through two staging buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import halves, store_tile
from ..epilogue import apply_loading, apply_storing, load_operands
from ..gluon_helpers import indices, indices_in, sync_warps, tma_store
from ..parameters import BARRIER_BYTES, Epilogue, Output, Pipeline, Work
from ..schedule import ceil_div, place_in_cluster
from . import primitives
from .addend import with_addend
from .descriptors import Origin, corner
from .layouts import row_layout, subtile_of
from .pipeline import TURN, barrier, block_at
from .unaligned import store_by_rows


@gluon.jit
def early_vectors(zeros: gl.tensor, epilogue: Epilogue, work: Work, spec: gl.constexpr) -> gl.tuple:
    """Each subtile's scales and bias. Loaded after the main loop, they would queue behind the next tile's stages."""
    i, j = indices(cut(zeros, spec)[0])
    vectors = ()
    for index in gl.static_range(gl.constexpr(spec.subtiles)):
        vectors += (load_operands(epilogue.loading, subtile_of(work, index, spec), i, j, spec),)
    return vectors


@gluon.jit
def write_part(
    acc: gl.tensor,
    vectors: gl.tuple,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    origin: Origin,
    work: Work,
    pipeline: Pipeline,
    stores: gl.tensor,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    """Evaluate and store a consumer's accumulator. `stores` counts its subtiles, to alternate the buffers."""
    cuts = cut(acc, spec)
    subtiles = ()
    for index in gl.static_range(gl.constexpr(spec.subtiles)):
        subtile = (cuts[index], cuts[spec.subtiles + index]) if spec.gated else (cuts[index],)
        if spec.loads_together:  # before the first barrier, so that they are all in flight
            subtile = _inputs(subtile, vectors[index] if spec.early_vectors else None, epilogue, work, index, spec)
        subtiles += (subtile,)
    if spec.loop_subtiles:
        for turn in range(len(subtiles)):
            subtile = pick(subtiles, turn, 0)
            stores = _write_subtile(
                subtile, epilogue, descriptors, origin, work, turn, pipeline, consumer, stores, spec
            )
    else:
        for index in gl.static_range(len(subtiles)):
            stores = _write_subtile(
                subtiles[index], epilogue, descriptors, origin, work, index, pipeline, consumer, stores, spec
            )
    return stores


@gluon.jit
def write_sum_of_slices(
    acc: gl.tensor,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    origin: Origin,
    work: Work,
    pipeline: Pipeline,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> None:
    """A cluster's blocks each hold one slice of K. They deal the subtiles out, and each adds up its own in order."""
    cuts = cut(acc, spec)
    m, n, own = place_in_cluster(spec)
    arrived = barrier(TURN, consumer)
    size: gl.constexpr = 4 * spec.mma_m * spec.subtile
    # It holds, for each subtile and each half of that, every block's slice.
    inbox = primitives.reserved(BARRIER_BYTES) - (1 + consumer) * spec.inbox_bytes
    slices: gl.constexpr = spec.cluster_k * size
    primitives.expect(arrived, ceil_div(spec.subtiles - own, spec.cluster_k) * (spec.halves * (slices - size) // 4))
    primitives.wait_for_cluster(spec.cluster_k)
    for half in gl.static_range(gl.constexpr(spec.halves)):
        for index in gl.static_range(gl.constexpr(spec.subtiles)):
            place = inbox + (index // spec.cluster_k * spec.halves + half) * slices + own * size
            primitives.send(
                cuts[half * spec.subtiles + index], block_at(m, n, index % spec.cluster_k, spec), place, arrived
            )
    stores = 0
    i, j = indices(cuts[0])
    for dealt in range(own, spec.subtiles, spec.cluster_k):
        at = subtile_of(work, dealt, spec)
        loaded = load_operands(epilogue.loading, at, i, j, spec)
        primitives.wait(arrived, 0)
        sums = ()
        for _ in gl.static_range(gl.constexpr(spec.halves)):
            total = primitives.receive(cuts[0], inbox)
            for block in gl.static_range(1, gl.constexpr(spec.cluster_k)):
                total += primitives.receive(cuts[0], inbox + block * size)
            sums += (total,)
            inbox += slices
        inputs = apply_loading(epilogue, sums, loaded, at)
        stores = _write_subtile(inputs, epilogue, descriptors, origin, work, dealt, pipeline, consumer, stores, spec)


@gluon.jit
def _inputs(
    acc: gl.tuple, vectors: gl.tuple, epilogue: Epilogue, work: Work, index: gl.tensor, spec: gl.constexpr
) -> gl.tuple:
    at = subtile_of(work, index, spec)
    i, j = indices(acc[0])
    loaded = load_operands(epilogue.loading, at, i, j, spec) if vectors is None else vectors
    return apply_loading(epilogue, acc, loaded, at)


@gluon.jit
def _write_subtile(
    subtile: gl.tuple,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    origin: Origin,
    work: Work,
    index: gl.tensor,
    pipeline: Pipeline,
    consumer: gl.tensor,
    stores: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    ready: gl.constexpr = spec.loads_together or spec.cluster_k > 1
    inputs = subtile if ready else _inputs(subtile, None, epilogue, work, index, spec)
    at = subtile_of(work, index, spec)
    if spec.c_stages > 0:
        inputs = with_addend(inputs[0], epilogue, at, pipeline, stores // len(epilogue.outputs), consumer, spec)
    results = apply_storing(epilogue, inputs, at)
    for output in gl.static_range(len(results)):
        if spec.by_rows:
            rows = primitives.reserved(spec.reserved_bytes) + consumer * spec.rows_bytes
            store_by_rows(results[output], epilogue.outputs[output].matrix, at, rows, spec.swap)
        else:
            buffer = pipeline.d.index(2 * consumer + (stores + output) % 2)
            _store(results[output], epilogue.outputs[output], descriptors[output], origin, at, buffer)
    return stores + len(results)


@gluon.jit
def _store(
    values: gl.tensor,
    output: Output,
    descriptor: tma.tensor_descriptor,
    origin: Origin,
    work: Work,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Store through TMA, or through pointers where the matrix has no descriptor."""
    tile = buffer.reshape((values.shape[0], values.shape[1]))
    tma.store_wait(0 if descriptor is None else 1)
    sync_warps()
    tile.store(values)
    if descriptor is None:
        layout: gl.constexpr = row_layout(values.shape[1], output.matrix.vector)
        i, j = indices_in(values.shape[0], values.shape[1], layout)
        sync_warps()
        store_tile(output.matrix, tile.load(layout), work, output.up, i, j)
    else:
        fence_async_shared()
        sync_warps()
        # A subtile beyond the edge is moved back to it, as its corner may have passed 2^31.
        row, col = work.row + gl.minimum(work.rows, 0), work.col + gl.minimum(work.cols, 0)
        tma_store(descriptor, corner(origin, row, col), buffer)


@gluon.jit
def cut(acc: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """Subtiles of D's orientation, in order. The cuts fall between registers, so they cost nothing."""
    if acc.shape[1] > spec.subtile:
        left, right = halves(acc)
        return cut(left, spec) + cut(right, spec)
    else:
        return (acc.permute(1, 0) if spec.swap else acc,)


@gluon.jit
def pick(subtiles: gl.tuple, index: gl.tensor, first: gl.constexpr) -> gl.tuple:
    """`subtiles[index]`, by branches: registers have no index."""
    if first == len(subtiles) - 1:
        picked = subtiles[first]
    elif index == first:
        picked = _copied(subtiles[first])
    else:
        picked = pick(subtiles, index, first + 1)
    return picked


@gluon.jit
def _copied(tiles: gl.tuple) -> gl.tuple:
    """A copy that must stay in its branch. The compiler would turn a plain one into a select for every value."""
    copies = ()
    for half in gl.static_range(len(tiles)):
        copies += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tiles[half]], tiles[half].dtype, False, 1),)
    return copies
