"""Random tensors for a shape, and the check of every element of their product."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baracuda_triton.packing import Packed
from baracuda_triton.problem import Layout, Problem
from baracuda_triton.reference import assert_within_bound
from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.verification import uneven_sizes
from baracuda_triton.verification.data import Values

_CHECKED_AT_ONCE = 2**25  # elements of the result: the reference holds a dozen float64 copies of them
_PRECISIONS = {"tf32": "tf32", "f32_simt": "ieee"}


class Operands(NamedTuple):
    a: Any  # a Tensor, or Packed
    b: Any
    bias: Tensor | None
    scale_a: Tensor | None
    scale_b: Tensor | None
    offs: Tensor | None
    rows: int
    alpha: float
    activation: str | None
    gated: bool
    out_dtype: torch.dtype
    precision: str | None

    def keywords(self) -> dict[str, Any]:
        """For `gemm` and its reference."""
        names = ("bias", "scale_a", "scale_b", "alpha", "activation", "gated", "out_dtype", "precision")
        return {name: getattr(self, name) for name in names}


def draw_operands(shape: Shape, device: torch.device) -> Operands:
    """Groups split M as `uneven_sizes` does. Results are near 1, or spread over the range of an 8-bit type."""
    problem = shape.problem(device)
    values = Values(problem, seed=0)

    def draw(name: str, *size: int, factor: float = 1.0) -> Any:
        operand: Layout | None = getattr(problem, name)
        if operand is None:
            return None
        drawn = values.draw(name, torch.empty(size, dtype=operand.dtype, device="meta"))
        return (drawn if factor == 1 else drawn.mul_(factor)).to(operand.dtype)

    ends = list(itertools.accumulate(uneven_sizes(shape.m, shape.groups)))
    m, n, k = ends[-1] if ends else shape.m, shape.n, shape.k
    batch = (shape.batch,) if shape.batch > 1 else ()
    stack = (shape.groups,) if shape.groups else batch
    # The factor that tames the sums goes where a model would have it: in the scales, or in the weights.
    tamed = "scale_b" if problem.scale_b else "b" if problem.b.dtype.itemsize > 1 else "alpha"
    factors = {"scale_b": 1.0, "b": 1.0, "alpha": 1.0, tamed: values.alpha}
    if shape.layout[0] == "c":
        a = draw("a", *batch, -(-k // problem.a_kind.packing), m).mT
    else:
        a = draw("a", *batch, m, -(-k // problem.a_kind.packing))
    depth = -(-k // problem.b_kind.packing)
    if shape.layout[1] == "c":
        b = draw("b", *stack, n, depth, factor=factors["b"]).mT
    else:
        b = draw("b", *stack, depth, n, factor=factors["b"])
    return Operands(
        a if problem.a_kind.packing == 1 else Packed(a, problem.a_kind, -1, k),
        b if problem.b_kind.packing == 1 else Packed(b, problem.b_kind, -2, k),
        bias=draw("bias", n),
        scale_a=draw("scale_a", m, 1),
        scale_b=draw("scale_b", _scale_rows(problem), n, factor=factors["scale_b"]),
        offs=torch.tensor(ends, dtype=torch.int32, device=device) if ends else None,
        rows=m,
        alpha=factors["alpha"],
        activation=str(problem.activation) if problem.activation else None,
        gated=shape.gated,
        out_dtype=problem.d.dtype,
        precision=shape.precision or _PRECISIONS.get(str(problem.a_kind)),
    )


def _scale_rows(problem: Problem) -> int:
    return problem.k // problem.b_format.scale_block if problem.b_format.scale_block else 1


def check_product(x: Operands, result: Tensor) -> None:
    """Hold each element to the reference's bound, a group or a band of rows at a time."""
    if x.offs is None:
        band = max(1, _CHECKED_AT_ONCE * x.rows // result.numel())
        bands = [(start, start + band, x.b) for start in range(0, x.rows, band)]
    else:
        bands = [(*ends, b) for ends, b in zip(itertools.pairwise([0, *x.offs.tolist()]), x.b, strict=True)]
    for start, end, b in bands:
        rows = (..., slice(start, end), slice(None))
        a = Packed(x.a.data[rows], x.a.kind, -1, x.a.length) if isinstance(x.a, Packed) else x.a[rows]
        keywords: dict[str, Any] = x.keywords() | {"scale_a": None if x.scale_a is None else x.scale_a[rows]}
        assert_within_bound(result[rows], a, b, **keywords)
