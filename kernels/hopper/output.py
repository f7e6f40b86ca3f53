"""From a consumer's registers to memory: in pieces, through two staging buffers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..addressing import halves, store_tile, up_column
from ..epilogue import evaluate, split_gated
from ..parameters import Epilogue, Matrix, Work
from .layouts import row_layout
from .renamed import async_store, barrier
from .windows import coordinates


@gluon.jit
def write_part(
    sums: gl.tensor,
    epilogue: Epilogue,
    descriptors: tuple,
    work: Work,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """Evaluate and store a consumer's sums. `stores` counts its pieces, to alternate the buffers."""
    tiles = split_gated(sums.permute(1, 0) if spec.swap else sums, spec)
    layout: gl.constexpr = tiles[0].type.layout
    i = gl.arange(0, tiles[0].shape[0], gl.SliceLayout(1, layout))[:, None]
    j = gl.arange(0, tiles[0].shape[1], gl.SliceLayout(0, layout))[None, :]
    result, preactivations = evaluate(tiles, epilogue, work, i, j, spec)
    for half in gl.static_range(len(preactivations)):
        col = up_column(work) if half else work.col
        stores = _write(preactivations[half], epilogue.preactivation, descriptors[1 + half], work, col, staging, stores, consumer, spec)
    return _write(result, epilogue.d, descriptors[0], work, work.col, staging, stores, consumer, spec)


@gluon.jit
def _write(
    values: gl.tensor,
    matrix: Matrix,
    descriptor: tma.tensor_descriptor,
    work: Work,
    col: gl.tensor,
    staging: gl.shared_memory_descriptor,
    stores: gl.tensor,
    consumer: gl.constexpr,
    spec: gl.constexpr,
) -> gl.tensor:
    """Store through TMA, or through pointers where the matrix has no descriptor."""
    height: gl.constexpr = staging.shape[3]
    width: gl.constexpr = staging.shape[4]
    pieces = _cut(values, height, width)
    for index in gl.static_range(len(pieces)):
        down = index * height if spec.swap else 0
        across = 0 if spec.swap else index * width
        buffer = staging.index(2 * consumer + stores % 2)
        stores += 1
        tma.store_wait(0 if descriptor is None else 1)
        barrier()
        buffer.reshape((height, width)).store(pieces[index])
        if descriptor is None:
            layout: gl.constexpr = row_layout(width, matrix.vector)
            i = down + gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
            j = across + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
            barrier()
            store_tile(matrix, buffer.reshape((height, width)).load(layout), work, col, i, j)
        else:
            fence_async_shared()
            barrier()
            at = coordinates(descriptor, work, work.row + down, work.rows - down, work.col + across, spec.grouping == "rows")
            async_store(descriptor, at, buffer)
    return stores


@gluon.jit
def _cut(values: gl.tensor, height: gl.constexpr, width: gl.constexpr) -> tuple:
    """Pieces of one size, in order. The cuts fall between registers, so they cost nothing."""
    if values.shape[1] > width:
        left, right = halves(values)
        return _cut(left, height, width) + _cut(right, height, width)
    elif values.shape[0] > height:
        top, bottom = halves(values.permute(1, 0))
        return _cut(top.permute(1, 0), height, width) + _cut(bottom.permute(1, 0), height, width)
    else:
        return (values,)
