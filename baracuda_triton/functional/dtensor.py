"""How DTensor may divide a product. Importing this registers the rules."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..errors import InvalidProblemError
from ..problem.operands import INPUTS
from .activations import activate
from .arguments import Options, Tensors, call_operator, split_arguments, untransposed

_ops = torch.ops.baracuda_triton


def _placements(results: int, *arguments: Any) -> list[tuple[list, list]]:
    """The choices for one dimension of the mesh. Operands arrive as descriptions of tensors."""
    operands, _, _, options = split_arguments(arguments)
    a, b = operands.a, operands.b
    present = operands.present()
    plain = operands.offs is None
    rank = max(a.ndim, b.ndim) if plain else 5 - max(a.ndim, b.ndim)

    def choice(result: Any, dims: dict[str, int]) -> tuple[list, list]:
        inputs = {name: Shard(x.ndim + dims[name]) if name in dims else Replicate() for name, x in present.items()}
        return [result] * results, [inputs.get(name) for name in INPUTS] + [None] * (len(arguments) - len(INPUTS))

    def along(dim: int, *apart: str) -> list[tuple[list, list]]:
        """Divide a dimension of the result, and each operand that does not broadcast along it."""
        dims = {name: dim for name, x in present.items() if name not in apart and x.ndim >= -dim and x.shape[dim] != 1}
        return [choice(Shard(rank + dim), dims)] if dims else []

    choices = [choice(Replicate(), {})]
    if options.transposed:  # `multiply_sharded` never passes that
        return choices
    for dim in range(-rank, -2) if plain else ():
        choices += along(dim)
    if plain or a.ndim == 3 or b.ndim == 2:
        choices += along(-2, "b", "scale_b", "offs")
    if (plain or a.ndim == 2) and not options.gated:  # a shard of [gate | up] would lack one half
        choices += along(-1, "a", "offs")
    if (plain or a.ndim != b.ndim) and _is_linear(operands, options) and _can_sum(operands, options):
        choices.append(choice(Partial(), {"a": -1, "b": -2}))
    return choices


def _is_linear(operands: Tensors, options: Options) -> bool:
    return operands.c is None and operands.bias is None and not options.nonlinear


def _can_sum(operands: Any, options: Options) -> bool:
    """Whether results for slices of K may be added: they must not saturate, nor a slice cut through a byte."""
    floats = options.out_dtype is None or (options.out_dtype.is_floating_point and options.out_dtype.itemsize > 1)
    a = getattr(operands.a, "tensor_meta", operands.a)
    return floats and a.dtype.is_floating_point and not (options.a_packing or options.b_packing)


register_sharding(_ops.gemm.default)(lambda *arguments: _placements(1, *arguments))
register_sharding(_ops.gemm_and_preactivation.default)(lambda *arguments: _placements(2, *arguments))


def multiply_sharded(operands: Tensors, alpha: float, beta: float, options: Options) -> torch.Tensor:
    """Where K is divided, the sums are reduced before the epilogue. One operator would have to gather A and B."""
    for name, tensor in operands.present().items():
        if not isinstance(tensor, DTensor):
            raise InvalidProblemError(f"{name} is a plain tensor among DTensors; it must be a DTensor too")
    operands, options = untransposed(operands, options), options._replace(transposed=False)
    a, b, c, bias = operands[:4]
    depths: tuple[Any, ...] = ((a, a.dim() - 1), (b, b.dim() - 2))
    divides_k = any(placement.is_shard(dim) for x, dim in depths for placement in x.placements)
    if not divides_k or _is_linear(operands, options) or operands.offs is not None or not _can_sum(operands, options):
        return call_operator(operands, alpha, beta, options)

    dtype = options.out_dtype or (a.dtype if a.dtype.itemsize > 1 else torch.bfloat16)
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    bare = options._replace(activation=None, gated=False, out_dtype=wide)
    x: Any = call_operator(operands._replace(c=None, bias=None), alpha, beta, bare)
    x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
    if c is not None and beta != 0:
        x = x + beta * c.to(wide)
    if bias is not None:
        x = x + bias
    return activate(x, options.activation, options.gated).to(dtype)
