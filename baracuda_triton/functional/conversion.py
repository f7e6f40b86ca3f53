"""Bringing what a user may pass to plain matrices: packed operands, scales that are numbers, autocast, vectors."""

import torch

from ..packing import Packed
from ..vocabulary.errors import InvalidProblemError
from .arguments import Fields, Operands, Options, check_tensor

_AUTOCAST_FROM = (torch.float16, torch.bfloat16, torch.float32)


def unwrap(tensors: Fields, alpha: float, options: Options, vector: str) -> tuple[Operands, float, Options]:
    a, b, c, bias, scale_a, scale_b, offs = tensors
    if isinstance(a, Packed) or isinstance(b, Packed):
        options = _with_packing(a, b, options, vector)
        a, b = (x.data if isinstance(x, Packed) else x for x in (a, b))
    if isinstance(scale_a, (int, float)):
        alpha, scale_a = alpha * scale_a, None
    if isinstance(scale_b, (int, float)):
        alpha, scale_b = alpha * scale_b, None
    operands = Operands(a, b, c, bias, scale_a, scale_b, offs)
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None or name in ("a", "b"):
            check_tensor(name, tensor)
    return operands, alpha, options


def _with_packing(a: torch.Tensor | Packed, b: torch.Tensor | Packed, options: Options, vector: str) -> Options:
    lengths = []
    for name, x in (("a", a), ("b", b)):
        if not isinstance(x, Packed):
            check_tensor(name, x)
        if x.ndim == 0:
            raise InvalidProblemError(f"{name} has no dimensions; it must have at least one")
        along_k = -1 if name in ("a", vector) or options.transposed or x.ndim == 1 else -2
        if isinstance(x, Packed) and x.dim != along_k:
            raise InvalidProblemError(f"{name} is packed along dim {x.dim}; it must be packed along K, dim {along_k}")
        lengths.append(x.length if isinstance(x, Packed) else x.shape[along_k])
    if lengths[0] != lengths[1]:
        raise InvalidProblemError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}; their K, {lengths[0]} and {lengths[1]}, "
            "must match"
        )
    a_packing, b_packing = (x.kind.value if isinstance(x, Packed) else None for x in (a, b))
    return options._replace(packed_k=lengths[0], a_packing=a_packing, b_packing=b_packing)


def autocast(operands: Operands) -> Operands:
    """A, B, C and the bias in autocast's type, as for `torch.addmm`. Products of integers or fp8 stay as they are."""
    device = operands.a.device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device) or operands.a.dtype not in _AUTOCAST_FROM:
        return operands
    dtype = torch.get_autocast_dtype(device)
    a, b, c, bias = (x.to(dtype) if x is not None and x.dtype in _AUTOCAST_FROM else x for x in operands[:4])
    return Operands(a, b, c, bias, *operands[4:])


def vectors_as_matrices(operands: Operands, options: Options, vector: str) -> tuple[Operands, tuple[int, ...]]:
    """The operands, and the dimensions of size 1 that this adds to the result."""
    a, b, c, bias, *rest = operands
    if a.dim() == 0 or b.dim() == 0:
        raise InvalidProblemError(f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}; neither may be 0D")
    added: tuple[int, ...] = ()
    if b.dim() == 1 or vector == "b":
        b, added = b.unsqueeze(-2 if options.transposed else -1), (-1,)
    if a.dim() == 1 or vector == "a":
        a, added = a.unsqueeze(-2), (*added, -2)
    for dim in added:
        c, bias = (x.unsqueeze(dim) if x is not None and x.dim() >= -dim else x for x in (c, bias))
    return Operands(a, b, c, bias, *rest) if added else operands, added
