"""What a workload is made of: memory with poison around its elements, random values, and the parts of its groups."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..problem import DECLARED, GROUPED_SIZE, Grouping, Layout, Problem
from ..types import ElementKind, MathPrecision

# Past this K, and for fp8, the bound on rounding would hide a lost product. Sums of whole numbers are exact.
_LONG_SUM = 2**14
_WHOLE_SPREAD, _WHOLE_LIMIT = 2.5, 8
GroupSizes = Sequence[int] | Sequence[tuple[int, int, int]]


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


class Buffer:
    """`view` is (outer, batch, rows, columns), with size 1 along each dimension that the operand repeats."""

    def __init__(self, operand: Layout, shape: tuple[int, ...], device: torch.device, margin: int) -> None:
        dtype = operand.dtype
        strides = (operand.outer_stride, operand.batch_stride, operand.row_stride, operand.col_stride)
        sizes = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
        offset = margin // dtype.itemsize + (not operand.aligned)
        # NaN in every floating-point type, and a large value in every integer type.
        self._poison = 0xFF if dtype.is_floating_point else 0x7F
        self._bytes = allocate((offset + extent) * dtype.itemsize + margin, device)
        self._strides = strides
        self.view = self._bytes.view(dtype)[offset:].as_strided(sizes, strides)
        self.address = self._bytes.data_ptr() + offset * dtype.itemsize
        self.poison()

    def copy(self) -> "Buffer":
        other, start = copy.copy(self), self.address - self._bytes.data_ptr()
        other._bytes = self._bytes.clone()
        other.address = other._bytes.data_ptr() + start
        other.view = other._bytes.view(self.view.dtype)[start // self.view.itemsize :].as_strided(
            self.view.shape, self._strides
        )
        return other

    def poison(self) -> None:
        self._bytes.fill_(self._poison)

    def window(self, batches: range, rows: range, columns: range, like: torch.Tensor | None = None) -> torch.Tensor:
        """Part of `view`, or of a tensor with its shape. Repeated dimensions keep their size of 1."""
        spans = zip((batches, rows, columns), self._strides[1:], strict=True)
        index = [slice(span.start, span.stop) if stride else slice(None) for span, stride in spans]
        return (self.view if like is None else like)[:, *index]

    def check_surroundings(self, name: str) -> None:
        """Raise an `AssertionError` if anything outside the elements was written."""
        view, width = self.view, self.view.itemsize
        changed = self._bytes != self._poison
        start = self.address - self._bytes.data_ptr()
        changed.as_strided((*view.shape, width), (*(stride * width for stride in view.stride()), 1), start).zero_()
        if changed.any():
            first = int(changed.byte().argmax()) - start
            raise AssertionError(f"memory outside {name} was written, first at {first} bytes from its address")


class Values:
    """Draws the operands of one problem, and chooses `alpha` and `beta` to suit them."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._device = problem.device.torch_device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._whole = problem.arithmetic.math is MathPrecision.FP8 or problem.k > _LONG_SUM
        self._typical = 1.5 if problem.d.dtype.is_floating_point else 6.0 if problem.gated else 30.0
        if problem.d.dtype == torch.uint8:  # only positive results are in range
            self._typical *= 2
        (mean_a, spread_a), (mean_b, spread_b) = self._moments(problem.a_kind), self._moments(problem.b_kind)
        k = max(problem.k, 1)
        typical_sum = k * mean_a * mean_b + math.sqrt(k) * math.hypot(mean_a, spread_a) * math.hypot(mean_b, spread_b)
        self.alpha = 1.0 if problem.exact else float(f"{self._typical / typical_sum:.3g}")
        self.beta = 0.0 if problem.c is None else 1.0 if problem.exact else -0.7

    def draw(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Values for the operand `name`, to be copied into `like`."""
        dtype = like.dtype
        if name in ("a", "b") and not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            return self._empty(like, dtype).random_(limits.min, limits.max + 1, generator=self._generator)
        x = self._empty(like, torch.float64 if dtype == torch.float64 else torch.float32)
        if DECLARED[name].role == "scale":
            return x.uniform_(0.5, 1.5, generator=self._generator)
        x.normal_(generator=self._generator)
        if name in ("a", "b"):
            return (x * _WHOLE_SPREAD).round().clamp(-_WHOLE_LIMIT, _WHOLE_LIMIT) if self._whole else x
        x = x.clamp(-4, 4) * min(self._typical, 30.0) / 2
        return x if dtype.is_signed else x.abs()

    def _empty(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(like.shape, dtype=dtype, device=self._device)

    def _moments(self, kind: ElementKind) -> tuple[float, float]:
        """The mean and the standard deviation of an operand's values."""
        if kind.dtype.is_floating_point:
            return 0.0, _WHOLE_SPREAD if self._whole else 1.0
        levels = 2 ** (8 // kind.packing)
        return 0.0 if kind in (ElementKind.S8, ElementKind.S4) else levels / 2, levels / math.sqrt(12)


class Part(NamedTuple):
    batches: range
    m: range
    n: range
    k: range


def uneven_sizes(total: int, count: int) -> list[int]:
    """`count` sizes of at least 1, the largest 13 times the smallest, that add up to about `total`."""
    weights = [1 + 5 * i % 13 for i in range(count)]
    whole = sum(weights)
    return [max(1, total * weight // whole) for weight in weights]


def parts_of(problem: Problem, sizes: GroupSizes | None) -> list[Part]:
    """`sizes` holds each group's share of the dimension that is split or, for pointer arrays, its m, n and k."""
    whole = Part(range(problem.batch), range(problem.m), range(problem.n), range(problem.k))
    if problem.grouping is Grouping.NONE:
        return [whole]
    axis = GROUPED_SIZE[problem.grouping]
    total = getattr(problem, axis)
    sizes = uneven_sizes(total, problem.batch) if sizes is None else sizes
    if len(sizes) != problem.batch:
        raise ValueError(f"{len(sizes)} sizes were given for {problem.batch} groups")
    triples = [size if isinstance(size, tuple) else (size, problem.n, problem.k) for size in sizes]
    if problem.grouping is Grouping.POINTER_ARRAY:
        return [Part(range(i, i + 1), *map(range, triple)) for i, triple in enumerate(triples)]
    ends = [min(end, total) for end in itertools.accumulate((triple[0] for triple in triples), initial=0)]
    spans = itertools.starmap(range, itertools.pairwise(ends))
    return [whole._replace(batches=range(i, i + 1), **{axis: span}) for i, span in enumerate(spans)]


def group_ends(problem: Problem, parts: Sequence[Part]) -> list[int]:
    return [getattr(part, GROUPED_SIZE[problem.grouping]).stop for part in parts]
