"""From sums to results. Every kernel that writes D comes through `preactivate` and `activate`."""

import triton
import triton.language as tl

from .addressing import halves, pointers, select_matrix, store_tile, up_column
from .conversions import narrow, widen
from .parameters import Epilogue, Matrix, Work


@triton.jit
def load_vectors(epilogue: Epilogue, work: Work, i: tl.tensor, j: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The scales and the bias of a tile; if gated, then those of its up half."""
    vectors = ()
    for half in tl.static_range(tl.constexpr(spec.halves)):
        scale_a = _load(epilogue.scale_a, work, half, i, j, spec)
        scale_b = _load(epilogue.scale_b, work, half, i, j, spec)
        vectors += ((scale_a, scale_b, _load(epilogue.bias, work, half, i, j, spec)),)
    return vectors


@triton.jit
def preactivate(
    sums: tl.tuple, vectors: tl.tuple, epilogue: Epilogue, work: Work, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """What the activation is given. `sums` holds one tile, or a gate tile and an up tile."""
    inputs = ()
    for half in tl.static_range(len(sums)):
        c = _load(epilogue.c, work, half, i, j, spec)
        inputs += (_affine(sums[half], c, vectors[half], epilogue, spec),)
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
    vectors = load_vectors(epilogue, work, i, j, spec)
    inputs = preactivate(halves(sums) if spec.gated else (sums,), vectors, epilogue, work, i, j, spec)
    result, preactivations = activate(inputs, epilogue, work, spec)
    store_tile(epilogue.d, result, work, False, i, j)
    for half in tl.static_range(len(preactivations)):
        store_tile(epilogue.preactivation, preactivations[half], work, half, i, j)


@triton.jit
def _affine(x: tl.tensor, c: tl.tensor, vectors: tl.tuple, epilogue: Epilogue, spec: tl.constexpr) -> tl.tensor:
    scale_a, scale_b, bias = vectors
    real: tl.constexpr = _real(spec)
    if epilogue.alpha is not None:
        factor = epilogue.alpha.to(real)
        x = x.to(real)
        if epilogue.scale_a is not None:
            x *= scale_a
        if epilogue.scale_b is not None:
            factor = factor * scale_b
        x *= factor
    if epilogue.c is not None:
        if epilogue.beta is not None:
            c *= epilogue.beta.to(real)
        x = x.to(real) + c
    if epilogue.bias is not None:
        x = x.to(real) + bias
    return x


@triton.jit
def _load(operand: Matrix, work: Work, up: tl.constexpr, i: tl.tensor, j: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A tile of an operand; just a row or a column of it where a stride is 0. Triton cannot return None."""
    if operand is None:
        return 0
    else:
        matrix = select_matrix(operand, work)
        if _is_zero(operand.row_stride):
            i = 0
        if _is_zero(operand.col_stride):
            j = 0
        inside = (i < work.rows) & (j < work.cols)
        if operand.in_table:
            inside &= matrix.address.to(tl.int64) != 0
        source = pointers(matrix, work.row, up_column(work) if up else work.col, i, j)
        return widen(tl.load(source, mask=inside, other=0), operand.coding, _real(spec), False)


@triton.constexpr_function
def _real(spec: tl.constexpr) -> tl.dtype:
    return tl.float64 if spec.accumulator == "fp64" else tl.float32


@triton.constexpr_function
def _is_zero(stride: object) -> bool:
    return isinstance(stride, int) and stride == 0


@triton.jit
def _stored(x: tl.tensor, target: Matrix, work: Work, spec: tl.constexpr) -> tl.tensor:
    if spec.grouping == "rows" or spec.grouping == "columns":
        x = tl.where(work.live, x, 0)
    return narrow(x, target.coding, target.address.dtype.element_ty)
