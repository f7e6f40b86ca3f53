"""A problem taken apart, so that all the calls of one layer share their selection and their lowering."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..problem import ALIGNMENT, DECLARED, Grouping, Layout, Operands, Problem
from ..problem.operands import CACHE_LINE

_TYPICAL_STRIDE, _HUGE_STRIDE = 1024, 2**34
_SIZES = ("m", "n", "k", "batch", "outer")


class Outline(NamedTuple):
    form: Problem  # with no sizes, and of each stride only what a kernel is chosen by
    numbers: tuple[int, ...]  # what the form leaves out
    axis: str  # "m" or "k": the size that a layer's rows change
    size: int  # along that axis
    layer: tuple[Any, ...]  # the form, and the other sizes

    def problem_at(self, size: Any) -> Problem:
        """What selection sees of this layer at a size, or an array of them: it does not depend on the present one."""
        sizes: dict[str, Any] = dict(zip(_SIZES, self.numbers, strict=False))
        return self.form._replace(**sizes | {self.axis: size})


def outline_of(problem: Problem) -> Outline:
    numbers, layouts = [getattr(problem, name) for name in _SIZES], {}
    for name, layout in problem.layouts.present().items():
        strides = [_stand_in(stride, layout.dtype.itemsize) for stride in layout.strides]
        if DECLARED[name].role == "multiplicand":
            strides[:2] = (
                _off_line(*pair, layout.dtype.itemsize) for pair in zip(strides, layout.strides[:2], strict=False)
            )
        numbers += [stride for stride, kind in zip(layout.strides, strides, strict=True) if kind > 1]
        layouts[name] = Layout(layout.dtype, *strides, layout.aligned)  # type: ignore[call-arg,arg-type]
    form = problem._replace(m=0, n=0, k=0, batch=0, outer=0, layouts=Operands(**layouts))
    return _along(row_axis(problem), form, tuple(numbers))


def along_m(outline: Outline) -> Outline:
    return outline if outline.axis == "m" else _along("m", outline.form, outline.numbers)


def _along(axis: str, form: Problem, numbers: tuple[int, ...]) -> Outline:
    others = (axis if name == axis else size for name, size in zip(_SIZES, numbers, strict=False))
    return Outline(form, numbers, axis, numbers[_SIZES.index(axis)], (form, *others))


def problem_from(form: Problem, numbers: Sequence[int]) -> Problem:
    """The inverse of `outline_of`."""
    left = iter(numbers)
    sizes: dict[str, Any] = {name: next(left) for name in _SIZES}
    layouts = form.layouts.present()
    for name, x in layouts.items():
        layouts[name] = Layout._make([x.dtype, *(next(left) if kind > 1 else kind for kind in x.strides), x.aligned])
    return form._replace(**sizes, layouts=Operands(**layouts))


def row_axis(problem: Problem) -> str:
    """A layer's rows are M, but K in the gradients of its parameters, where both operands have K as their rows."""
    summed = may_sum_rows(problem) and (problem.m == 1 or problem.a.col_stride != 1)
    return "k" if summed and problem.k > 1 else "m"


def may_sum_rows(problem: Problem) -> bool:
    """Whether its B and its grouping could be those of a parameter's gradient."""
    return (problem.n == 1 or problem.b.col_stride == 1) and problem.grouping in (Grouping.NONE, Grouping.DEPTH)


def with_rows(problem: Problem, axis: str, size: int) -> Problem:
    """The problem that the same layer makes of another number of rows. Dense operands stay dense."""
    layouts: dict[str, Any] = {}
    resized = problem.replace(**{axis: size})
    for name, layout in problem.layouts.present().items():
        if not (DECLARED[name].is_matrix and layout.row_stride and axis in DECLARED[name].axes):
            continue
        dim, single = DECLARED[name].axes.index(axis), getattr(problem, axis) == 1
        before, after = problem.shape_of(name), resized.shape_of(name)
        turned = layout.transposed if dim else layout  # so that the axis is its rows
        if single:  # a single row has no stride to keep
            turned = turned._replace(row_stride=after[1 - dim], col_stride=1)
        elif turned.strides[:2] == (1, before[dim]):
            turned = turned._replace(col_stride=after[dim])
        if turned.batch_stride == math.prod(before):
            turned = turned._replace(batch_stride=math.prod(after))
        layouts[name] = turned.transposed if dim else turned
    return resized.replace(**layouts)


def _stand_in(stride: int, itemsize: int) -> int:
    if stride <= 1:
        return int(stride)
    nbytes = stride * itemsize
    return (_HUGE_STRIDE if nbytes >= _HUGE_STRIDE else _TYPICAL_STRIDE) + (nbytes % ALIGNMENT != 0)


def _off_line(stand_in: int, stride: int, itemsize: int) -> int:
    """Aligned rows that start within a cache line take longer to load, by how finely they are aligned."""
    if stand_in != _TYPICAL_STRIDE:
        return stand_in
    # Not `math.gcd`, which would tie a trace to this very stride.
    alignment = next(unit for unit in (CACHE_LINE, 64, 32, ALIGNMENT) if stride * itemsize % unit == 0)
    return stand_in + alignment % CACHE_LINE // itemsize
