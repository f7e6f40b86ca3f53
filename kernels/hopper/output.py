"""From a consumer's registers to memory: in pieces, through two staging buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import halves, shifted, store_tile
from ..epilogue import evaluate, split_gated
from ..parameters import Epilogue, Matrix, Work
from .layouts import row_layout
from .renamed import async_store, barrier
from .windows import coordinates


@gluon.jit
def write_part(
    sums: gl.tensor,
    epilogue: Epilogue,
    descriptors: gl.tuple,
    work: Work,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """Evaluate and store a consumer's sums. `stores` counts its pieces, to alternate the buffers."""
    tiles = split_gated(sums.permute(1, 0) if spec.swap else sums, spec)
    # A whole tile has all its loads of bias and scales in flight at once. C, or more sums, leave no registers for it.
    whole: gl.constexpr = epilogue.c is None and spec.tall * spec.used <= 128 * 128
    height: gl.constexpr = tiles[0].shape[0] if whole else staging.shape[3]
    width: gl.constexpr = tiles[0].shape[1] if whole else staging.shape[4]
    gates = _cut(tiles[0], height, width)
    ups = _cut(tiles[len(tiles) - 1], height, width)
    layout: gl.constexpr = gates[0].type.layout
    i = gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
    j = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    for index in gl.static_range(_count(len(gates), height if spec.swap else width, spec)):
        at = shifted(work, index * height if spec.swap else 0, 0 if spec.swap else index * width)
        result, preactivations = evaluate((gates[index], ups[index]), epilogue, at, i, j, spec)
        for half in gl.static_range(len(preactivations)):
            stores = _write(
                preactivations[half],
                epilogue.preactivation,
                descriptors[1 + half],
                at,
                half,
                staging,
                stores,
                consumer,
                spec,
            )
        stores = _write(result, epilogue.d, descriptors[0], at, 0, staging, stores, consumer, spec)
    return stores


@gluon.jit
def _write(
    values: gl.tensor,
    matrix: Matrix,
    descriptor: tma.tensor_descriptor,
    work: Work,
    up: gl.constexpr,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """Store through TMA, or through pointers where the matrix has no descriptor."""
    height: gl.constexpr = staging.shape[3]
    width: gl.constexpr = staging.shape[4]
    layout: gl.constexpr = row_layout(width, matrix.vector)
    pieces = _cut(values, height, width)
    for index in gl.static_range(_count(len(pieces), spec.piece, spec)):
        at = shifted(work, index * height if spec.swap else 0, 0 if spec.swap else index * width)
        buffer = staging.index(2 * consumer + stores % 2)
        stores += 1
        tma.store_wait(0 if descriptor is None else 1)
        barrier()
        buffer.reshape((height, width)).store(pieces[index])
        if descriptor is None:
            i = gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
            j = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
            barrier()
            store_tile(matrix, buffer.reshape((height, width)).load(layout), at, up, i, j)
        else:
            fence_async_shared()
            barrier()
            async_store(
                descriptor, coordinates(descriptor, at, at.row, at.rows, at.col, spec.grouping == "rows"), buffer
            )
    return stores


@gluon.constexpr_function
def _count(pieces: int, length: int, spec: gl.constexpr) -> int:
    """How many of the pieces hold results."""
    return min(pieces, -(-spec.used // length))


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
