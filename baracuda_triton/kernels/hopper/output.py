"""From a consumer's registers to memory: in pieces, through two staging buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import store_tile
from ..epilogue import apply_loading, apply_storing, load_operands
from ..parameters import Epilogue, Output, Work
from .layouts import row_layout
from .pieces import cut, indices, pick, work_of
from .renamed import async_store, barrier
from .windows import Window, corner


@gluon.jit
def early_vectors(zeros: gl.tensor, epilogue: Epilogue, work: Work, spec: gl.constexpr) -> gl.tuple:
    """Each piece's scales and bias. Loaded after the sums, they would queue behind the next tile's stages."""
    i, j = indices(cut(zeros, spec)[0])
    vectors = ()
    for index in gl.static_range(gl.constexpr(spec.pieces)):
        vectors += (load_operands(epilogue.loading, work_of(work, index, spec), i, j, spec),)
    return vectors


@gluon.jit
def write_part(
    sums: gl.tensor,
    vectors: gl.tuple,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    window: Window,
    work: Work,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """Evaluate and store a consumer's sums. `stores` counts its pieces, to alternate the buffers."""
    cuts = cut(sums, spec)
    pieces = ()
    for index in gl.static_range(gl.constexpr(spec.pieces)):
        piece = (cuts[index], cuts[spec.pieces + index]) if spec.gated else (cuts[index],)
        if spec.loads_together:  # before the first barrier, so that they are all in flight
            piece = _inputs(piece, vectors[index] if spec.early_vectors else None, epilogue, work, index, spec)
        pieces += (piece,)
    own: gl.constexpr = 2 * consumer
    if spec.loop_pieces:
        for turn in range(len(pieces)):
            piece = pick(pieces, turn, 0)
            stores = _write_piece(piece, epilogue, descriptors, window, work, turn, staging, own, stores, spec)
    else:
        for index in gl.static_range(len(pieces)):
            stores = _write_piece(pieces[index], epilogue, descriptors, window, work, index, staging, own, stores, spec)
    return stores


@gluon.jit
def _inputs(
    sums: gl.tuple, vectors: gl.tuple, epilogue: Epilogue, work: Work, index: gl.tensor, spec: gl.constexpr
) -> gl.tuple:
    at = work_of(work, index, spec)
    i, j = indices(sums[0])
    loaded = load_operands(epilogue.loading, at, i, j, spec) if vectors is None else vectors
    return apply_loading(epilogue, sums, loaded, at)


@gluon.jit
def _write_piece(
    piece: gl.tuple,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    window: Window,
    work: Work,
    index: gl.tensor,
    staging: gl.shared_memory_descriptor,
    own: gl.constexpr,
    stores: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    inputs = piece if spec.loads_together else _inputs(piece, None, epilogue, work, index, spec)
    at = work_of(work, index, spec)
    results = apply_storing(epilogue, inputs, at)
    for output in gl.static_range(len(results)):
        buffer = staging.index(own + (stores + output) % 2)
        _store(results[output], epilogue.outputs[output], descriptors[output], window, at, buffer)
    return stores + len(results)


@gluon.jit
def _store(
    values: gl.tensor,
    output: Output,
    descriptor: tma.tensor_descriptor,
    window: Window,
    work: Work,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Store through TMA, or through pointers where the matrix has no descriptor."""
    tile = buffer.reshape((values.shape[0], values.shape[1]))
    tma.store_wait(0 if descriptor is None else 1)
    barrier()
    tile.store(values)
    if descriptor is None:
        layout: gl.constexpr = row_layout(values.shape[1], output.matrix.vector)
        i = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
        j = gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
        barrier()
        store_tile(output.matrix, tile.load(layout), work, output.up, i, j)
    else:
        fence_async_shared()
        barrier()
        # A piece beyond the edge is moved back to it, as its corner may have passed 2^31.
        row, col = work.row + gl.minimum(work.rows, 0), work.col + gl.minimum(work.cols, 0)
        async_store(descriptor, corner(window, row, col), buffer)
