"""Cutting a consumer's sums into the pieces that are staged and stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addressing import halves, shifted
from ..parameters import Work


@gluon.jit
def cut(sums: gl.tensor, spec: gl.constexpr) -> gl.tuple:
    """Pieces of D's orientation, in order. The cuts fall between registers, so they cost nothing."""
    if sums.shape[1] > spec.piece:
        left, right = halves(sums)
        return cut(left, spec) + cut(right, spec)
    else:
        return (sums.permute(1, 0) if spec.swap else sums,)


@gluon.jit
def work_of(work: Work, index: gl.tensor, spec: gl.constexpr) -> Work:
    return shifted(work, index * spec.piece if spec.swap else 0, 0 if spec.swap else index * spec.piece)


@gluon.jit
def indices(piece: gl.tensor) -> gl.tuple:
    i = gl.arange(0, piece.shape[0], gl.SliceLayout(1, piece.type.layout))
    j = gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))
    return i[:, None], j[None, :]


@gluon.jit
def pick(pieces: gl.tuple, index: gl.tensor, first: gl.constexpr) -> gl.tuple:
    """`pieces[index]`, by branches: registers have no index."""
    if first == len(pieces) - 1:
        picked = pieces[first]
    elif index == first:
        picked = _copied(pieces[first])
    else:
        picked = pick(pieces, index, first + 1)
    return picked


@gluon.jit
def _copied(tiles: gl.tuple) -> gl.tuple:
    """A copy that must stay in its branch. The compiler would turn a plain one into a select for every value."""
    copies = ()
    for half in gl.static_range(len(tiles)):
        copies += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tiles[half]], tiles[half].dtype, False, 1),)
    return copies
