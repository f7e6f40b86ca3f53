"""PyTorch's routes to a product with the same numerics as ours. Whichever is fastest is the peer.

What a user could do once for a model, such as widening, padding or repacking an operand, is done before the timing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from baracuda_triton.nn import QuantizedWeight
from baracuda_triton.packing import Packed, unpack
from baracuda_triton.problem import ALIGNMENT, Grouping, Problem
from baracuda_triton.reference.product import ACTIVATIONS
from baracuda_triton.types import ActivationKind, ElementKind, MathPrecision

from .contest import Route
from .operands import Operands

Activate = Callable[[Tensor], Tensor] | None

_FEWEST_INTEGER_ROWS = 17  # `_int_mm` refuses fewer
_PADDED_ROWS = 32


def torch_routes(problem: Problem) -> dict[str, Route | str]:
    if problem.a_kind is ElementKind.U8:
        return {"_int_mm": "PyTorch has no u8 product on a GPU"}
    if problem.grouping is not Grouping.NONE and problem.a_kind is not ElementKind.BF16:
        return {"_grouped_mm": "it reads the offsets on the host for this type, so it cannot be captured"}
    name, route = _product_route(problem)
    routes: dict[str, Route | str] = {name: route}
    integer_epilogue = problem.arithmetic.accumulator == torch.int32 and not problem.bare
    ragged = any(size * problem.a.dtype.itemsize % ALIGNMENT for size in (problem.n, problem.k))  # Inductor pads
    if problem.activation or problem.gated or problem.bias or integer_epilogue or ragged:
        routes[f"{name} compiled"] = route.compiled()
    # cuBLAS's fused GELU is the tanh form, so it is no peer for the erf form.
    fusable = problem.activation in (ActivationKind.RELU, ActivationKind.GELU_TANH) and not problem.gated
    if route is FLOATING and problem.bias and fusable and problem.batch == 1:
        routes["_addmm_activation"] = Route(_addmm_activation)
    if problem.b_format.scale_block:
        routes["int4 kernel"] = Route(_int4_product, _int4_arguments)
    return routes


def _product_route(problem: Problem) -> tuple[str, Route]:
    if problem.weight_only:
        return f"{problem.a_kind} weights", Route(_floating_product, _with_wide_weights)
    if problem.arithmetic.math is MathPrecision.FP8:
        return "_scaled_mm", Route(_fp8_product, _with_activation)
    if problem.arithmetic.accumulator == torch.int32:
        return "_int_mm", Route(_integer_product, _as_int8, same_result=problem.a_kind is not ElementKind.BIN)
    return "cuBLAS" if problem.grouping is Grouping.NONE else "_grouped_mm", FLOATING


def activated(y: Tensor, activate: Activate, gated: bool) -> Tensor:
    if gated:
        gate, up = y.chunk(2, -1)
        return activated(gate, activate, False) * up
    return y if activate is None else activate(y)


def _with_activation(x: Operands) -> tuple[Operands, Activate]:
    return x, ACTIVATIONS[ActivationKind(x.activation)] if x.activation else None


def _floating_product(x: Operands, activate: Activate) -> Tensor:
    if x.offs is not None:
        y = torch._grouped_mm(x.a, x.b, x.offs)
    elif x.bias is None:
        y = x.a @ x.b
    else:
        y = torch.addmm(x.bias, x.a, x.b) if x.a.dim() == 2 else torch.baddbmm(x.bias, x.a, x.b)
    return activated(y, activate, x.gated)


FLOATING = Route(_floating_product, _with_activation)


def _addmm_activation(x: Operands) -> Tensor:
    assert x.bias is not None
    return torch._addmm_activation(x.bias, x.a, x.b, use_gelu=x.activation != "relu")


def _fp8_product(x: Operands, activate: Activate) -> Tensor:
    assert x.scale_a is not None and x.scale_b is not None
    y = torch._scaled_mm(x.a, x.b, x.scale_a, x.scale_b, x.bias, out_dtype=x.out_dtype, use_fast_accum=False)
    return activated(y, activate, x.gated)


def _integer_product(x: Operands, activate: Activate) -> Tensor:
    y = torch._int_mm(x.a, x.b)[: x.rows]
    if x.out_dtype == torch.int32:
        return y
    y = y.float() * x.alpha
    for scale in (x.scale_a, x.scale_b):
        y = y if scale is None else y * scale
    y = activated(y if x.bias is None else y + x.bias, activate, x.gated)
    return (y.round().clamp(-128, 127) if x.out_dtype == torch.int8 else y).to(x.out_dtype)


def int8_values(operand: Tensor | Packed) -> Tensor:
    """Bits become +1 and -1, whose product is K less twice the XOR count."""
    if not isinstance(operand, Packed):
        return operand
    values = unpack(operand).to(torch.int8)
    return 1 - 2 * values if operand.kind is ElementKind.BIN else values


def _as_int8(x: Operands) -> tuple[Operands, Activate]:
    a = int8_values(x.a)
    a = a if x.rows >= _FEWEST_INTEGER_ROWS else functional.pad(a, (0, 0, 0, _PADDED_ROWS - x.rows))
    return _with_activation(x._replace(a=a, b=int8_values(x.b)))


def _with_wide_weights(x: Operands) -> tuple[Operands, Activate]:
    assert x.scale_b is not None
    weight = QuantizedWeight(x.b.mT, x.scale_b).dequantize(x.a.dtype)
    return _with_activation(x._replace(b=weight.contiguous().mT, scale_b=None))


def _int4_arguments(x: Operands) -> tuple[Any, ...]:
    """That kernel computes (code - 8) * scale + zero, from codes with the even index in the high nibble."""
    assert x.scale_b is not None
    codes = (unpack(x.b.mT) + 8).to(torch.uint8)
    weight = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    scales_and_zeros = torch.stack([x.scale_b, torch.zeros_like(x.scale_b)], -1).to(x.a.dtype)
    return *_with_activation(x), weight, scales_and_zeros


def _int4_product(x: Operands, activate: Activate, weight: Tensor, scales_and_zeros: Tensor) -> Tensor:
    y = torch._weight_int4pack_mm(x.a, weight, x.a.shape[1] // len(scales_and_zeros), scales_and_zeros)
    return activated(y if x.bias is None else y + x.bias, activate, x.gated)
