"""From accumulators to results, as a list of small operations. Every kernel that writes D comes through here.

They work on a tuple of tiles: one, or a gate tile and an up tile. Kernels compile without contraction, so a
multiply-add is fused only where `fma` says so, and a value is rounded alike wherever it stands in whatever tile.
"""

import triton
import triton.language as tl

from .addressing import halves, is_zero, pointers, select_matrix, store_tile, up_column, up_distance
from .conversions import clamp_to_int32, narrow, widen
from .parameters import Epilogue, Matrix, Operation, View, Work


@triton.jit
def write_results(acc: tl.tensor, epilogue: Epilogue, work: Work, spec: tl.constexpr) -> None:
    """Evaluate a tile and store it through pointers."""
    i = tl.arange(0, spec.tile_m)[:, None]
    j = tl.arange(0, spec.tile_width)[None, :]
    loaded = load_operands(epilogue.loading, work, i, j, spec)
    tiles = apply_loading(epilogue, halves(acc) if spec.gated else (acc,), loaded, work)
    results = apply_storing(epilogue, tiles, work)
    for index in tl.static_range(len(results)):
        store_tile(epilogue.outputs[index].matrix, results[index], work, epilogue.outputs[index].up, i, j)


@triton.jit
def load_operands(operations: tl.tuple, work: Work, i: tl.tensor, j: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """For each operation and each half of the tile: its factor and its addend."""
    loaded = ()
    for index in tl.static_range(len(operations)):
        own = ()
        for half in tl.static_range(tl.constexpr(spec.halves)):
            factor = _load(operations[index].factor, work, half, i, j, spec)
            own += ((factor, _load(operations[index].addend, work, half, i, j, spec)),)
        loaded += (own,)
    return loaded


@triton.jit
def apply_loading(epilogue: Epilogue, tiles: tl.tuple, loaded: tl.tuple, work: Work) -> tl.tuple:
    """The operations that take a tile and its operands, and return a tuple of one tile. The last may return two."""
    results = ()
    for half in tl.static_range(len(tiles)):
        x = (tiles[half],)
        for index in tl.static_range(len(epilogue.loading)):
            factor, addend = loaded[index][half]
            x = epilogue.loading[index].apply(x[0], factor, addend, epilogue.loading[index], work)
        results += x
    return results


@triton.jit
def apply_storing(epilogue: Epilogue, tiles: tl.tuple, work: Work) -> tl.tuple:
    """The operations that take and return the tiles and the outputs so far. Returns the outputs, as stored."""
    outputs = ()
    for index in tl.static_range(len(epilogue.storing)):
        tiles, outputs = epilogue.storing[index].apply(tiles, outputs, epilogue.storing[index], work)
    stored = ()
    for index in tl.static_range(len(epilogue.outputs)):
        stored += (_narrowed((outputs + tiles)[index], epilogue.outputs[index].matrix),)
    return stored


@triton.jit
def multiply(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, operation: Operation, work: Work) -> tl.tuple:
    """x * (scalar * factor) + addend, of those that exist. An integer accumulator becomes f32 here."""
    if x.dtype.is_int():
        x = clamp_to_int32(x).to(tl.float32)
    if not is_zero(operation.scalar):
        factor = operation.scalar.to(x.dtype) if is_zero(operation.factor) else operation.scalar.to(x.dtype) * factor
    return (x * factor if is_zero(operation.addend) else tl.fma(x, factor, addend),)


@triton.jit
def unscale(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, operation: Operation, work: Work) -> tl.tuple:
    """Undo f16x3's powers of two, given their roots. The product of those is in range, as theirs need not be."""
    root = factor * addend
    return (x * root * root,)


@triton.jit
def add(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, operation: Operation, work: Work) -> tl.tuple:
    """x + scalar * addend. Integers add up in int64, and so exactly."""
    if not is_zero(operation.scalar):
        return (tl.fma(addend, operation.scalar.to(x.dtype), x),)
    else:
        return ((x.to(tl.int64) if x.dtype.is_int() else x) + addend,)


@triton.jit
def clear_tail(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, operation: Operation, work: Work) -> tl.tuple:
    """Zero past the last group."""
    return (tl.where(work.live, x, 0),)


@triton.jit
def derive(x: tl.tensor, factor: tl.tensor, addend: tl.tensor, operation: Operation, work: Work) -> tl.tuple:
    """From the gradient of an activation's result to that of its input, which is `factor`; or of gate and up."""
    if is_zero(operation.addend):
        return (_chained(x, factor, operation.derivative),)
    elif is_zero(operation.of_up):
        return _chained(x * addend, factor, operation.derivative), x * operation.function(factor)
    else:
        to_gate = _chained(x * operation.of_up(addend), factor, operation.derivative)
        return to_gate, _chained(x * operation.function(factor), addend, operation.of_up_derivative)


@triton.jit
def _chained(grad: tl.tensor, x: tl.tensor, derivative: tl.constexpr) -> tl.tensor:
    """Where the function is flat, not even NaN passes, as in torch's ReLU."""
    slope = derivative(x)
    return tl.where(slope == 0, 0, grad * slope)


@triton.jit
def keep(tiles: tl.tuple, outputs: tl.tuple, operation: Operation, work: Work) -> tl.tuple:
    """Make the tiles, as they are now, the next outputs."""
    return tiles, outputs + tiles


@triton.jit
def activate(tiles: tl.tuple, outputs: tl.tuple, operation: Operation, work: Work) -> tl.tuple:
    """What lies past the last group passes unchanged."""
    x = tl.where(work.live, operation.function(tiles[0]), tiles[0])
    return (x,) if len(tiles) == 1 else (x, tiles[1]), outputs


@triton.jit
def gate(tiles: tl.tuple, outputs: tl.tuple, operation: Operation, work: Work) -> tl.tuple:
    x, up = tiles
    if not is_zero(operation.of_up):
        up = operation.of_up(up)
    if x.dtype.is_int():
        # Beyond 2^31 a factor saturates the result anyway, and within it the product fits int64.
        x = tl.minimum(tl.maximum(x.to(tl.int64), -(2**31)), 2**31)
        up = tl.minimum(tl.maximum(up.to(tl.int64), -(2**31)), 2**31)
    return (tl.where(work.live, x * up, 0),), outputs


@triton.jit
def _load(operand: Matrix, work: Work, up: tl.constexpr, i: tl.tensor, j: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A tile of an operand; just a row or a column of it where a stride is 0. Triton cannot return None."""
    if is_zero(operand):
        return 0
    else:
        matrix = select_matrix(operand, work)
        if is_zero(operand.row_stride):
            i = 0
        if is_zero(operand.col_stride):
            j = 0
        inside = (i < work.rows) & (j < work.cols)
        if operand.in_array:
            inside &= matrix.address.to(tl.int64) != 0
        if up and not is_zero(operand.up):
            matrix = View(matrix.address + up_distance(operand), matrix.row_stride, matrix.col_stride)
        source = pointers(matrix, work.row, up_column(work) if up and is_zero(operand.up) else work.col, i, j)
        return widen(tl.load(source, mask=inside, other=0), operand.coding, _dtype(spec.epilogue_type), False)


@triton.jit
def _narrowed(x: tl.tensor, target: Matrix) -> tl.tensor:
    return narrow(x, target.coding, target.address.dtype.element_ty)


@triton.constexpr_function
def _dtype(name: str) -> tl.dtype:
    return tl.dtype(name)
