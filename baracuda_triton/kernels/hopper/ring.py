"""Places in the ring of stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def place_of(position: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The stage that a block's `position`th step uses, and the parity of that round."""
    return position % spec.stages, position // spec.stages & 1


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """The next place, without a division."""
    wraps = stage == spec.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
