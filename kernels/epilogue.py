"""From sums to results. Every kernel that writes D comes through `preactivate` and `activate`."""

import triton
import triton.language as tl

from .addressing import halves, pointers, select_matrix, store_tile, up_column
from .conversions import narrow, widen
from .parameters import Epilogue, Matrix, Work


@triton.jit
def preactivate(
    sums: tl.tuple, epilogue: Epilogue, work: Work, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """What the activation is given. `sums` holds one tile, or a gate tile and an up tile."""
    inputs = (_affine(sums[0], epilogue, work, work.col, i, j, spec),)
    if spec.gated:
        inputs += (_affine(sums[1], epilogue, work, up_column(work), i, j, spec),)
    return inputs


@triton.jit
def activate(inputs: tl.tuple, epilogue: Epilogue, work: Work, spec: tl.constexpr) -> tl.tuple:
    """D's values and the preactivations, as stored."""
    result = inputs[0]
    if epilogue.activation is not None:
        result = epilogue.activation(result)
    if spec.gated:
        result *= inputs[1]
    preactivations = ()
    if epilogue.preactivation is not None:
        for half in tl.static_range(len(inputs)):
            preactivations += (_stored(inputs[half], epilogue.preactivation, work, spec),)
    return _stored(result, epilogue.d, work, spec), preactivations


@triton.jit
def write_results(sums: tl.tensor, epilogue: Epilogue, work: Work, spec: tl.constexpr) -> None:
    """Evaluate a tile and store it through pointers."""
    i = tl.arange(0, spec.tile_m)[:, None]
    j = tl.arange(0, spec.tile_width)[None, :]
    inputs = preactivate(halves(sums) if spec.gated else (sums,), epilogue, work, i, j, spec)
    result, preactivations = activate(inputs, epilogue, work, spec)
    store_tile(epilogue.d, result, work, False, i, j)
    for half in tl.static_range(len(preactivations)):
        store_tile(epilogue.preactivation, preactivations[half], work, half, i, j)


@triton.jit
def _affine(
    x: tl.tensor, epilogue: Epilogue, work: Work, col: tl.tensor, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    real: tl.constexpr = tl.float64 if spec.accumulator == "fp64" else tl.float32
    if epilogue.alpha is not None:
        factor = epilogue.alpha.to(real)
        x = x.to(real)
        if epilogue.scale_a is not None:
            x *= _load(epilogue.scale_a, work, col, i, j, real)
        if epilogue.scale_b is not None:
            factor = factor * _load(epilogue.scale_b, work, col, i, j, real)
        x *= factor
    if epilogue.c is not None:
        c = _load(epilogue.c, work, col, i, j, real)
        if epilogue.beta is not None:
            c *= epilogue.beta.to(real)
        x = x.to(real) + c
    if epilogue.bias is not None:
        x = x.to(real) + _load(epilogue.bias, work, col, i, j, real)
    return x


@triton.jit
def _load(operand: Matrix, work: Work, col: tl.tensor, i: tl.tensor, j: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """A tile of an operand; just a row or a column of it where a stride is 0."""
    matrix = select_matrix(operand, work)
    if _is_zero(operand.row_stride):
        i = 0
    if _is_zero(operand.col_stride):
        j = 0
    inside = (i < work.rows) & (j < work.cols)
    if operand.in_table:
        inside &= matrix.address.to(tl.int64) != 0
    return widen(tl.load(pointers(matrix, work.row, col, i, j), mask=inside, other=0), operand.coding, real, False)


@triton.constexpr_function
def _is_zero(stride: object) -> bool:
    return isinstance(stride, int) and stride == 0


@triton.jit
def _stored(x: tl.tensor, target: Matrix, work: Work, spec: tl.constexpr) -> tl.tensor:
    if spec.grouping == "rows" or spec.grouping == "columns":
        x = tl.where(work.live, x, 0)
    return narrow(x, target.coding, target.address.dtype.element_ty)
