"""Bringing what a user may pass to plain matrices: packed operands, scales that are numbers, vectors."""

from typing import Any

from ..packing import Packed
from ..vocabulary.errors import InvalidProblemError
from .arguments import Fields, Operands, Options, check_tensor
from .signature import different_depths


def unwrap(tensors: Fields, alpha: float, options: Options, vector: str) -> tuple[Operands, float, Options]:
    a, b, c, bias, scale_a, scale_b, offs = tensors
    a_k = _depth("a", a, -1)
    b_k = _depth("b", b, -1 if options.transposed or vector == "b" else -2)
    if a_k != b_k and not options.packed_k:  # operands that are unwrapped already count bytes
        raise different_depths(a.shape, b.shape, a_k, b_k)
    if isinstance(a, Packed) or isinstance(b, Packed):
        a_packing, b_packing = (x.kind.value if isinstance(x, Packed) else None for x in (a, b))
        options = Options(a_k, a_packing, b_packing, *options[3:])
        a, b = stored(a), stored(b)
    if isinstance(scale_a, (int, float)):
        alpha, scale_a = alpha * scale_a, None
    if isinstance(scale_b, (int, float)):
        alpha, scale_b = alpha * scale_b, None
    operands = Operands(a, b, c, bias, scale_a, scale_b, offs)
    for name, tensor in zip(Operands._fields[2:], operands[2:], strict=True):
        if tensor is not None:
            check_tensor(name, tensor)
    return operands, alpha, options


def stored(operand: Any) -> Any:
    return operand.data if isinstance(operand, Packed) else operand


def _depth(name: str, operand: Any, dim: int) -> int:
    """K, which lies along `dim` unless the operand is a vector."""
    check_tensor(name, stored(operand))
    if operand.ndim == 0:
        raise InvalidProblemError(f"{name} is 0D; it must have at least one dimension")
    dim = max(dim, -operand.ndim)
    if not isinstance(operand, Packed):
        return operand.shape[dim]
    if operand.dim != dim:
        raise InvalidProblemError(f"{name} is packed along dim {operand.dim}; it must be packed along K, dim {dim}")
    return operand.length


def vectors_as_matrices(operands: Operands, options: Options, vector: str) -> tuple[Operands, tuple[int, ...]]:
    """The operands, and the dimensions of size 1 that this adds to the result."""
    a, b, c, bias, *rest = operands
    added: tuple[int, ...] = ()
    if b.dim() == 1 or vector == "b":
        b, added = b.unsqueeze(-2 if options.transposed else -1), (-1,)
    if a.dim() == 1 or vector == "a":
        a, added = a.unsqueeze(-2), (*added, -2)
    for dim in added:
        c, bias = (x.unsqueeze(dim) if x is not None and x.dim() >= -dim else x for x in (c, bias))
    return Operands(a, b, c, bias, *rest) if added else operands, added
