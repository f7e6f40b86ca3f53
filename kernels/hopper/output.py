"""From a consumer's registers to memory: in pieces, through two staging buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import halves, shifted, store_tile
from ..epilogue import activate, preactivate
from ..parameters import Epilogue, Matrix, Work
from .layouts import row_layout
from .renamed import async_store, barrier
from .windows import Window, corner


@gluon.jit
def write_part(
    sums: gl.tensor,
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
    cuts = _cut(sums.permute(1, 0) if spec.swap else sums, staging.shape[3], staging.shape[4])
    count: gl.constexpr = spec.used // spec.halves // spec.piece
    pieces = ()
    for index in gl.static_range(count):
        piece = (cuts[index], cuts[count + index]) if spec.gated else (cuts[index],)
        # Before the first barrier, all loads of bias and scales can be in flight together. C would not fit.
        pieces += (_inputs(piece, epilogue, _piece_of(work, index, spec), spec) if epilogue.c is None else piece,)
    own: gl.constexpr = 2 * consumer
    if spec.loop_pieces:
        for turn in range(len(pieces)):
            at = _piece_of(work, turn, spec)
            stores = _write_piece(_pick(pieces, turn, 0), epilogue, descriptors, window, at, staging, own, stores, spec)
    else:
        for index in gl.static_range(len(pieces)):
            at = _piece_of(work, index, spec)
            stores = _write_piece(pieces[index], epilogue, descriptors, window, at, staging, own, stores, spec)
    return stores


@gluon.jit
def _piece_of(work: Work, index: gl.tensor, spec: gl.constexpr) -> Work:
    return shifted(work, index * spec.piece if spec.swap else 0, 0 if spec.swap else index * spec.piece)


@gluon.jit
def _inputs(sums: gl.tuple, epilogue: Epilogue, work: Work, spec: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = sums[0].type.layout
    i = gl.arange(0, sums[0].shape[0], gl.SliceLayout(1, layout))[:, None]
    j = gl.arange(0, sums[0].shape[1], gl.SliceLayout(0, layout))[None, :]
    return preactivate(sums, epilogue, work, i, j, spec)


@gluon.jit
def _pick(pieces: gl.tuple, index: gl.tensor, first: gl.constexpr) -> gl.tuple:
    """`pieces[index]`, by branches: registers have no index."""
    if first == len(pieces) - 1:
        picked = pieces[first]
    elif index == first:
        picked = _copied(pieces[first])
    else:
        picked = _pick(pieces, index, first + 1)
    return picked


@gluon.jit
def _copied(tiles: gl.tuple) -> gl.tuple:
    """A copy that must stay in its branch. The compiler would turn a plain one into a select for every value."""
    copies = ()
    for half in gl.static_range(len(tiles)):
        copies += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tiles[half]], tiles[half].dtype, False, 1),)
    return copies


@gluon.jit
def _write_piece(
    piece: gl.tuple,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    window: Window,
    work: Work,
    staging: gl.shared_memory_descriptor,
    own: gl.constexpr,
    stores: gl.tensor,
    spec: gl.constexpr,
) -> gl.tensor:
    inputs = piece if epilogue.c is None else _inputs(piece, epilogue, work, spec)
    result, preactivations = activate(inputs, epilogue, work, spec)
    for half in gl.static_range(len(preactivations)):
        buffer = staging.index(own + (stores + half) % 2)
        _store(preactivations[half], epilogue.preactivation, descriptors[1 + half], window, work, half, buffer)
    stores += len(preactivations)
    _store(result, epilogue.d, descriptors[0], window, work, 0, staging.index(own + stores % 2))
    return stores + 1


@gluon.jit
def _store(
    values: gl.tensor,
    matrix: Matrix,
    descriptor: tma.tensor_descriptor,
    window: Window,
    work: Work,
    up: gl.constexpr,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Store through TMA, or through pointers where the matrix has no descriptor."""
    tile = buffer.reshape((values.shape[0], values.shape[1]))
    tma.store_wait(0 if descriptor is None else 1)
    barrier()
    tile.store(values)
    if descriptor is None:
        layout: gl.constexpr = row_layout(values.shape[1], matrix.vector)
        i = gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
        j = gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
        barrier()
        store_tile(matrix, tile.load(layout), work, up, i, j)
    else:
        fence_async_shared()
        barrier()
        # A piece beyond the edge is moved back to it, as its corner may have passed 2^31.
        row, col = work.row + gl.minimum(work.rows, 0), work.col + gl.minimum(work.cols, 0)
        async_store(descriptor, corner(window, row, col), buffer)


@gluon.jit
def _cut(values: gl.tensor, height: gl.constexpr, width: gl.constexpr) -> gl.tuple:
    """Pieces of one size, in order. The cuts fall between registers, so they cost nothing."""
    if values.shape[1] > width:
        left, right = halves(values)
        return _cut(left, height, width) + _cut(right, height, width)
    elif values.shape[0] > height:
        top, bottom = halves(values.permute(1, 0))
        return _cut(top.permute(1, 0), height, width) + _cut(bottom.permute(1, 0), height, width)
    else:
        return (values,)
