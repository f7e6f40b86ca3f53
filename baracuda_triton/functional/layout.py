"""From tensors of any rank to a `Problem`, which has two batch dimensions. Nothing is ever copied for it."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..problem import ALIGNMENT, DECLARED, SIZE_LIMIT, Format, Grouping, Layout, Problem, device_for, make_problem
from ..problem.operands import OUTPUTS
from .arguments import Options
from .meta import Signature, Sizes

_ALONG_K = tuple(name for name, declared in DECLARED.items() if declared.axes[0] in "ks")  # their rows are not M


class NeedsCopyError(Exception):
    pass


class TensorMeta(NamedTuple):
    """A tensor without its memory, and the few of its views that a call takes."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True

    @classmethod
    def dense(cls, shape: Sizes, dtype: torch.dtype, device: torch.device) -> "TensorMeta":
        strides = tuple(math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(shape, strides, dtype, device)

    def dim(self) -> int:
        return len(self.shape)

    def stride(self) -> Sizes:
        return self.strides

    @property
    def mT(self) -> "TensorMeta":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def unsqueeze(self, dim: int) -> "TensorMeta":
        at = self.dim() + dim + 1
        shape, strides = ((*x[:at], new, *x[at:]) for x, new in ((self.shape, 1), (self.strides, 0)))
        return self._replace(shape=shape, strides=strides)

    def reshape(self, rows: int, columns: int) -> "TensorMeta":
        """All dimensions but the last as one."""
        steps = [(size, stride) for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size != 1]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)):
            raise NeedsCopyError
        return self._replace(shape=(rows, columns), strides=(steps[-1][1] if steps else 0, self.strides[-1]))

    def broadcast_strides(self, rank: int) -> Sizes:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (*[0] * (rank - self.dim()), *own)


class Axis(NamedTuple):
    size: int
    strides: dict[str, int]  # by the operand's name in `Problem`

    def continues(self, inner: "Axis") -> bool:
        """Whether one index can walk both, with `inner` running faster."""
        steps = (stride == inner.size * inner.strides[name] for name, stride in self.strides.items())
        return self.size * inner.size < SIZE_LIMIT and (inner.size == 1 or all(steps))

    def joined(self, inner: "Axis") -> "Axis":
        return Axis(self.size * inner.size, self.strides if inner.size == 1 else inner.strides)


def problem_of_tensors(
    signature: Signature, options: Options, alpha: float, beta: float, metas: dict[str, TensorMeta]
) -> tuple[Problem, Sizes, tuple[Sizes, ...]]:
    """The problem; then the batch dimensions beyond its two, which the caller loops over, and each operand's steps
    along them in bytes."""
    if 0 in signature.batch:  # with no groups all lies past the last offset: that is a product with no K
        plain = Format(signature.b_format.element)
        signature = signature._replace(b_format=plain, grouping=Grouping.NONE, batch=(), k=0)
        kept = OUTPUTS if options.gated else (*OUTPUTS, "c")
        empty = {name: metas[name]._replace(shape=(0, 0), strides=(1, 1)) for name in "ab"}
        metas = empty | {name: metas[name] for name in kept if name in metas}
        options = options._replace(activation=None)
    sizes = (*signature.batch, signature.m)
    strides = {name: meta.broadcast_strides(len(sizes) + 1) for name, meta in metas.items()}
    *batches, rows = (Axis(size, {name: strides[name][dim] for name in metas}) for dim, size in enumerate(sizes))
    rows.strides.update((name, 0) for name in _ALONG_K if name in metas)
    if signature.grouping is Grouping.NONE:
        batches, rows = _fold_into_rows(_merge([axis for axis in batches if axis.size > 1]), rows)
    single = Axis(1, dict.fromkeys(metas, 0))
    largest = sorted(range(len(batches)), key=lambda dim: batches[dim].size if batches[2:] else 0)[-2:]
    outer, batch = [single, single, *(batches[dim] for dim in sorted(largest))][-2:]
    loops = [axis for dim, axis in enumerate(batches) if dim not in largest]
    steps = {name: tuple(axis.strides[name] * x.dtype.itemsize for axis in loops) for name, x in metas.items()}

    def layout(name: str, meta: TensorMeta) -> Layout:
        row_stride = strides[name][-2] if name in _ALONG_K else rows.strides[name]
        aligned = meta.aligned and all(step % ALIGNMENT == 0 for step in steps[name])
        return Layout(meta.dtype, row_stride, strides[name][-1], batch.strides[name], outer.strides[name], aligned)

    layouts = {name: layout(name, meta) for name, meta in metas.items()}
    counts = {"batch": batch.size, "outer": outer.size, "grouping": signature.grouping}
    signature, device = signature._replace(m=rows.size), metas["a"].device
    problem = problem_of_call(signature, options, alpha, beta, device, counts | layouts)
    return problem, tuple(axis.size for axis in loops), tuple(steps.get(name, ()) for name in DECLARED) if loops else ()


def problem_of_call(
    signature: Signature, options: Options, alpha: float, beta: float, device: torch.device, rest: Mapping[str, Any]
) -> Problem:
    """`rest` holds the layouts, and how the product is batched or grouped."""
    return make_problem(
        device_for(device),
        signature.a_format,
        signature.b_format,
        signature.m,
        signature.n,
        signature.k,
        activation=options.activation_kind,
        gated=options.gated,
        split_f32=options.precision,
        alpha=alpha,
        beta=beta,
        **rest,
    )


def _merge(axes: list[Axis]) -> list[Axis]:
    for outer, inner in itertools.permutations(axes, 2):
        if outer.continues(inner):
            return _merge([outer.joined(inner) if axis is inner else axis for axis in axes if axis is not outer])
    return axes


def _fold_into_rows(batches: list[Axis], rows: Axis) -> tuple[list[Axis], Axis]:
    """A batch that shares B and its vectors is more rows of one product."""
    for axis in batches:
        if not any(axis.strides.get(name) for name in (*_ALONG_K, "bias")) and axis.continues(rows):
            return [other for other in batches if other is not axis], axis.joined(rows)
    return batches, rows
