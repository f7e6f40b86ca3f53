"""C's way through shared memory. Loaded by the consumers, each subtile would queue behind the next tile's stages.

A spare warp for each consumer fills a small ring of that one's own, a subtile at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..parameters import Epilogue, Extent, Pipeline, Work
from ..pdl import wait_for_previous
from ..schedule import first_cursor, locate
from . import primitives
from .descriptors import tensor_origin
from .layouts import share_of, subtile_of
from .pipeline import C_EMPTY, C_FULL, barrier, own_tiles
from .producer import load_box


@gluon.jit
def load_addends(
    sources: gl.tuple, extent: Extent, pipeline: Pipeline, consumer: gl.tensor, spec: gl.constexpr
) -> None:
    """`sources` has C's descriptor, or one for each of its halves."""
    first, tiles, stride, lanes = own_tiles(extent, spec)
    turns: gl.constexpr = 2 if spec.pingpong else 1
    wait_for_previous(spec)
    position = 0
    for tile in range(first + consumer % turns * stride, tiles, turns * stride):
        work = share_of(locate(tile, first_cursor(), extent, lanes, spec)[0], consumer, spec)
        for index in range(spec.subtiles):
            slot, phase = _place(position, consumer, spec)
            if position >= spec.c_stages:
                primitives.wait(barrier(C_EMPTY, slot), phase ^ 1)
            primitives.expect(barrier(C_FULL, slot), len(sources) * spec.mma_m * spec.subtile * spec.d_size)
            primitives.route_loads(barrier(C_FULL, slot), 1, 0)
            at = subtile_of(work, index, spec)
            for half in gl.static_range(len(sources)):
                source = sources[half], tensor_origin(sources[half], work, 0, False)
                load_box(source, at.row, at.col, pipeline.c.index(slot * len(sources) + half), pipeline, True)
            position += 1


@gluon.jit
def with_addend(
    x: gl.tensor,
    epilogue: Epilogue,
    work: Work,
    pipeline: Pipeline,
    position: gl.tensor,
    consumer: gl.tensor,
    spec: gl.constexpr,
) -> gl.tuple:
    """Apply the operation that takes C to the consumer's `position`th subtile."""
    slot, phase = _place(position, consumer, spec)
    primitives.wait(barrier(C_FULL, slot), phase)
    first = _read(pipeline, slot * spec.c_halves, x)
    last = _read(pipeline, slot * 2 + 1, x) if spec.c_halves == 2 else first
    primitives.arrive(barrier(C_EMPTY, slot))
    return epilogue.staged[0].apply(x, first.to(gl.float32), last.to(gl.float32), epilogue.staged[0], work)


@gluon.jit
def _read(pipeline: Pipeline, buffer: gl.tensor, like: gl.tensor) -> gl.tensor:
    return pipeline.c.index(buffer).reshape((like.shape[0], like.shape[1])).load(like.type.layout)


@gluon.jit
def _place(position: gl.tensor, consumer: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    return consumer * spec.c_stages + position % spec.c_stages, position // spec.c_stages & 1
