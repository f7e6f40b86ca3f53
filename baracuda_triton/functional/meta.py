"""What a call means: its sizes and types, checked. It reads no strides or data, so it serves fake tensors too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..errors import InvalidProblemError, NotSupportedError, two_readings
from ..problem import DECLARED, SCALE_BLOCKS, Format, Grouping, arithmetic_for, ceil_div
from ..problem.description import check_gating
from ..problem.formats import check_formats
from ..problem.operands import TERMS
from ..types import ElementKind
from .arguments import (
    Fields,
    Options,
    Tensors,
    checked_options,
    different_depths,
    split_arguments,
    untransposed,
)

Sizes = tuple[int, ...]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # those whose products stand in for torch's
_KIND_OF = {kind.dtype: kind for kind in ElementKind if kind.packing == 1} | {torch.float32: ElementKind.F32_STRICT}
_GROUPING_OF_RANKS = {(2, 3): Grouping.ROWS, (3, 2): Grouping.COLUMNS, (2, 2): Grouping.DEPTH}


class Signature(NamedTuple):
    a_format: Format
    b_format: Format
    grouping: Grouping
    batch: Sizes  # the broadcast batch dimensions, or the number of groups
    m: int
    n: int
    k: int
    dtype: torch.dtype
    wide_shape: Sizes  # of the result before gating
    shape: Sizes


def signature_of(operands: Tensors, alpha: float, beta: float, options: Options) -> Signature:
    a, b = operands.a, operands.b
    for name, tensor in operands.present().items():
        check_device(name, tensor, a.device)
    a_kind, b_kind = _kinds(a, b, options)
    m, n, k = _sizes(a, b, a_kind, b_kind, options)
    grouping = grouping_of(operands)
    batch = _broadcast_batch(a, b) if grouping is Grouping.NONE else _group_count(operands)
    stacked = batch if grouping in (Grouping.NONE, Grouping.DEPTH) else ()
    wide_shape, shape = (*stacked, m, n), (*stacked, m, n // 2 if options.gated else n)

    b_format = Format(b_kind, scale_block_of(operands.scale_b, k, n) if b_kind.packing == 2 else 0)
    sizes = {"m": m, "n": n, "s": b_format.scale_rows(k), "1": 1}
    terms = {name: x for name, x in operands.present().items() if name in TERMS}
    for name, x in terms.items():
        declared = DECLARED[name]
        # Outside groups, a bias may be anything that c may.
        like_c = declared.is_matrix or (declared.role == "addend" and grouping is Grouping.NONE)
        _check_broadcast(name, x, wide_shape if like_c else (*batch, *(sizes[axis] for axis in declared.axes)))

    has_epilogue = alpha != 1 or options.nonlinear or any(name != "c" or beta != 0 for name in terms)
    dtype = _result_type(a_kind, b_kind, has_epilogue, options.out_dtype)
    _check_term_types(operands, dtype)
    return Signature(Format(a_kind), b_format, grouping, batch, m, n, k, dtype, wide_shape, shape)


def signature_of_operator(arguments: Fields) -> Signature:
    operands, alpha, beta, options = split_arguments(arguments)
    return signature_of(untransposed(operands, options), alpha, beta, checked_options(options))


def derived_shape(signature: Signature, x: Any, gated: bool) -> Sizes:
    """That of the gradient of `x`, where the product is the gradient of x's activation."""
    shape = (*signature.shape[:-1], signature.n * (1 + gated))
    if tuple(x.shape) != shape or x.dtype != signature.dtype:
        raise InvalidProblemError(
            f"the activation's input is {x.dtype} {tuple(x.shape)}; it must be {signature.dtype} {shape}"
        )
    return shape


def grouping_of(operands: Tensors) -> Grouping:
    if operands.offs is None:
        return Grouping.NONE
    ranks = operands.a.dim(), operands.b.dim()
    if ranks not in _GROUPING_OF_RANKS:
        raise InvalidProblemError(f"{_both(operands.a, operands.b)}; with offs, one must be 2D and the other 2D or 3D")
    return _GROUPING_OF_RANKS[ranks]


def check_device(name: str, tensor: torch.Tensor | None, device: torch.device) -> None:
    if tensor is not None and tensor.device != device:
        raise InvalidProblemError(f"a is on {device} but {name} is on {tensor.device}; they must share a device")


def check_out(out: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_device("out", out, device)
    if tuple(out.shape) != tuple(shape):
        raise InvalidProblemError(f"out has shape {tuple(out.shape)} but the result has shape {tuple(shape)}")
    if out.dtype != dtype:
        raise InvalidProblemError(f"out is {out.dtype} but the result is {dtype}; out_dtype chooses another type")


def _both(a: torch.Tensor, b: torch.Tensor) -> str:
    return f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"


def _kinds(a: torch.Tensor, b: torch.Tensor, options: Options) -> tuple[ElementKind, ElementKind]:
    kinds = []
    for tensor, packing in ((a, options.a_packing), (b, options.b_packing)):
        kind = ElementKind(packing) if packing else _KIND_OF.get(tensor.dtype)
        if kind is None or kind.dtype != tensor.dtype:
            served = ", ".join(map(str, _KIND_OF))
            raise NotSupportedError(f"a product of {a.dtype} by {b.dtype} is not supported; operands may be {served}")
        kinds.append(ElementKind.F32 if kind is ElementKind.F32_STRICT and options.precision == "tf32" else kind)
    try:
        arithmetic_for(*kinds)
    except NotSupportedError as error:
        raise NotSupportedError(f"a is {a.dtype} and b is {b.dtype}: {error}") from None
    return kinds[0], kinds[1]


def _sizes(
    a: torch.Tensor, b: torch.Tensor, a_kind: ElementKind, b_kind: ElementKind, options: Options
) -> tuple[int, int, int]:
    if a.dim() < 2 or b.dim() < 2:
        raise InvalidProblemError(f"{_both(a, b)}; each must be a matrix or a batch of matrices")
    k = options.packed_k if options.a_packing or options.b_packing else a.shape[-1]
    if a.shape[-1] != ceil_div(k, a_kind.packing) or b.shape[-2] != ceil_div(k, b_kind.packing):
        raise different_depths(a.shape, (b.mT if options.transposed else b).shape, a.shape[-1], b.shape[-2])
    check_gating(options.gated, b.shape[-1])
    return a.shape[-2], b.shape[-1], k


def is_one(size: int) -> bool:
    """Asked first, so that a size that depends on data is only ever compared with itself."""
    return isinstance(size, int) and size == 1


def _broadcast_batch(a: torch.Tensor, b: torch.Tensor) -> Sizes:
    # `torch.broadcast_shapes` would import sympy, which takes longer than the rest of a first call.
    rank = max(a.dim(), b.dim())
    left, right = ((1,) * (rank - x.dim()) + tuple(x.shape[:-2]) for x in (a, b))
    batch = []
    for first, second in zip(left, right, strict=True):
        if is_one(first) or is_one(second):
            batch.append(first * second)
        elif first == second or second == 1:
            batch.append(first)
        elif first == 1:
            batch.append(second)
        else:
            raise InvalidProblemError(f"{_both(a, b)}; their batch dimensions do not broadcast")
    return tuple(batch)


def _group_count(operands: Tensors) -> Sizes:
    offs = operands.offs
    assert offs is not None
    if offs.dim() != 1 or offs.dtype != torch.int32:
        raise InvalidProblemError(f"offs is {offs.dtype} of shape {tuple(offs.shape)}; it must be 1D and torch.int32")
    for name, tensor in (("a", operands.a), ("b", operands.b)):
        if tensor.dim() == 3 and tensor.shape[0] != offs.shape[0]:
            raise InvalidProblemError(f"offs has {offs.shape[0]} groups but {name} has shape {tuple(tensor.shape)}")
    return (offs.shape[0],)


def scale_block_of(scale_b: torch.Tensor | None, k: int, n: int) -> int:
    if scale_b is None or scale_b.dim() < 2 or scale_b.shape[-2] == 1:
        return 0
    rows, columns = scale_b.shape[-2:]
    if columns == 1 and rows == n:
        raise two_readings("scale_b", scale_b, ("for each column", (n,)), ("for each run of K", (rows, n)))
    if columns != n:
        raise InvalidProblemError(f"scale_b has shape {tuple(scale_b.shape)}; scales along K need all {n} columns")
    # The last group may be short; but rows that cut K into equal round groups, of 48 say, can only mean those.
    meant_equal = rows > 0 and k % (16 * rows) == 0
    for group in SCALE_BLOCKS:
        if group * rows == k or (not meant_equal and -(-k // group) == rows):
            return group
    raise NotSupportedError(
        f"scale_b of shape {tuple(scale_b.shape)} is not supported with K = {k}: "
        f"it must have one row, or K / g rows for a g in {SCALE_BLOCKS}"
    )


def _check_broadcast(name: str, tensor: torch.Tensor, shape: Sizes) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(is_one(have) or have == want or have == 1 for have, want in pairs):
        raise InvalidProblemError(f"{name} has shape {tuple(tensor.shape)}; it must broadcast to {shape}")


def _result_type(a: ElementKind, b: ElementKind, has_epilogue: bool, asked: torch.dtype | None) -> torch.dtype:
    outputs = arithmetic_for(a, b).outputs
    check_formats(Format(a), Format(b), asked or outputs[0], has_epilogue)
    if asked is None and has_epilogue and outputs[0] == torch.int32:
        raise InvalidProblemError(f"an integer product with an epilogue must name its out_dtype: one of {outputs}")
    return asked or outputs[0]


def _check_term_types(operands: Tensors, result: torch.dtype) -> None:
    """The epilogue could convert anything, but a type that is foreign to the product is more likely a mistake."""
    dtype = operands.a.dtype
    served = [dtype, result, torch.float32]
    if dtype.itemsize == 1:
        served += [torch.float16, torch.bfloat16] + [torch.int32] * (not dtype.is_floating_point)
    for name in TERMS:
        tensor = getattr(operands, name)
        if tensor is not None and tensor.dtype not in served:
            choices = ", ".join(map(str, dict.fromkeys(served)))
            raise InvalidProblemError(f"{name} is {tensor.dtype} but a is {dtype}; {name} must be one of {choices}")
