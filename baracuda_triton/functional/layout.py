"""From tensors of any rank to a `Problem`, which has two batch dimensions. Nothing is ever copied for it."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..problem import ALIGNMENT, Device, Grouping, Operand, Problem
from ..problem.checks import SIZE_LIMIT
from ..problem.overlap import Window
from ..vocabulary.kinds import ElementKind
from .arguments import Options
from .signature import Signature

_ALONG_K = ("b", "scale_b")  # their second last dimension is K, not M


class Memory(NamedTuple):
    dtype: torch.dtype
    window: Window

    def strides(self, rank: int) -> tuple[int, ...]:
        """Broadcast to `rank` dimensions: 0 wherever the size is 1, so that equal problems are equal."""
        shape, strides = self.window.shape, self.window.strides
        own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        return (*[0] * (rank - len(shape)), *own)


class Axis(NamedTuple):
    size: int
    strides: dict[str, int]  # by the operand's name in `Problem`

    def continues(self, inner: "Axis") -> bool:
        """Whether one index can walk both, with `inner` running faster."""
        steps = (stride == inner.size * inner.strides[name] for name, stride in self.strides.items())
        return self.size * inner.size < SIZE_LIMIT and (inner.size == 1 or all(steps))

    def joined(self, inner: "Axis") -> "Axis":
        return Axis(self.size * inner.size, self.strides if inner.size == 1 else inner.strides)


def problem_of(
    device: Device, signature: Signature, options: Options, memory: Mapping[str, Memory]
) -> tuple[Problem, list[Axis]]:
    """The problem, and the batch dimensions beyond its two, which the caller loops over."""
    sizes = (*signature.batch, signature.m)
    strides = {name: operand.strides(len(sizes) + 1) for name, operand in memory.items()}
    *batches, rows = (Axis(size, {name: strides[name][dim] for name in memory}) for dim, size in enumerate(sizes))
    rows.strides.update((name, 0) for name in _ALONG_K if name in memory)
    if signature.grouping is Grouping.NONE:
        batches, rows = _fold_into_rows(_merge([axis for axis in batches if axis.size > 1]), rows)
    single = Axis(1, dict.fromkeys(memory, 0))
    largest = sorted(range(len(batches)), key=lambda dim: batches[dim].size)[-2:]
    outer, batch = [single, single, *(batches[dim] for dim in sorted(largest))][-2:]
    loops = [axis for dim, axis in enumerate(batches) if dim not in largest]

    def operand(name: str) -> Operand:
        dtype, window = memory[name]
        row_stride, col_stride = strides[name][-2] if name in _ALONG_K else rows.strides[name], strides[name][-1]
        starts = (window.address, *(axis.strides[name] * window.itemsize for axis in loops))
        aligned = all(start % ALIGNMENT == 0 for start in starts)
        return Operand(dtype, row_stride, col_stride, batch.strides[name], outer.strides[name], aligned)

    problem = Problem(
        device,
        signature.a_kind,
        signature.b_kind,
        rows.size,
        signature.n,
        signature.k,
        **{name: operand(name) for name in memory},
        activation=options.activation_kind,
        gated=bool(options.gated),
        batch=batch.size,
        outer=outer.size,
        grouping=signature.grouping,
        scale_group=signature.scale_group,
        split_f32=options.precision == "split" and signature.a_kind is ElementKind.F32_STRICT,
    )
    return problem, loops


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
