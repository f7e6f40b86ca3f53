"""`torch.ops.baracuda_triton`: what compilers, modes and tensor subclasses see of a product."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from ..errors import InvalidProblemError, NotSupportedError
from ..problem import DECLARED, Grouping
from ..problem.operands import DIFFERENTIABLE, INPUTS
from ..problem.overlap import NO_MEMORY, PLAIN_TYPES, check_memory
from .arguments import Fields, split_arguments
from .autograd import Product
from .eager import find_call
from .gradients import Gradients, check_differentiable
from .meta import signature_of_operator
from .modes import autocast

# DTensor tells calls apart by their arguments from the first integer on, so `packed_k` comes before the other options.
OPTIONS = (
    "int packed_k, str? a_packing, str? b_packing, bool transposed, str? activation, bool gated, "
    "ScalarType? out_dtype, str? precision, bool batch_invariant, float alpha, float beta"
)
# Exported programs store the operators' arguments by name, so a later input must have a default.
_TENSORS = ", ".join(f"Tensor{'?' * (DECLARED[name].role != 'multiplicand')} {name}" for name in INPUTS)

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)

library = torch.library.Library("baracuda_triton", "DEF")


def define(schema: str, real: Any, fake: Any) -> None:
    # A compiler may choose other strides than eager mode would: the kernels take any, but are fast on these.
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    library.impl(name, real, "CPU")
    library.impl(name, real, "CUDA")
    torch.library.register_fake(f"baracuda_triton::{name}", fake, lib=library)


def register(name: str, schema: str, real: Any, fake: Any, autograd: Any, *, cast: Callable, flops: Callable) -> None:
    """`Library` costs a fifth of `custom_op`'s time a call, and lets the autograd kernel choose its own forward."""
    define(name + schema, real, fake)
    library.impl(name, autograd, "Autograd")
    operator = getattr(torch.ops.baracuda_triton, name)
    register_flop_formula(operator, get_raw=True)(flops)

    def under_autocast(*arguments: Any) -> Any:
        arguments = cast(*arguments)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return operator.default(*arguments)

    library.impl(name, under_autocast, "AutocastCPU")
    library.impl(name, under_autocast, "AutocastCUDA")


def is_recorded(tensors: Fields) -> bool:
    """Whether autograd must record this call. Raises where it would take a derivative that we cannot give."""
    present = [x for x in tensors if x is not None]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in present):
        raise NotSupportedError("forward-mode differentiation of the operator is not supported; call the function")
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in present)
    if recorded and torch._C._are_functorch_transforms_active():
        raise NotSupportedError("torch.func gradients of the operator are not supported; call the function")
    return recorded


def below_autograd(operator: Callable, arguments: Fields, *_: float) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def plain(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A subclass that gets as far as a backend's kernel has ordinary memory."""
    return tensor if tensor is None or type(tensor) in PLAIN_TYPES else tensor.as_subclass(torch.Tensor)


def _real(keep: bool, *arguments: Any) -> Any:
    operands, alpha, beta, options = split_arguments(arguments)
    check_memory(operands.offs)
    operands = operands._replace(offs=None if operands.offs is None else operands.offs.contiguous())
    found = find_call(tuple(map(plain, operands[: len(INPUTS)])), alpha, beta, options, "keep" if keep else "run")
    if found is None or not found[0].as_given:
        signature_of_operator(arguments)
        raise InvalidProblemError(NO_MEMORY)
    return found[0].run(found[1], alpha, beta)


def _fake(keep: bool, *arguments: Any) -> Any:
    signature = signature_of_operator(arguments)
    empty = functools.partial(arguments[0].new_empty, dtype=signature.dtype)
    return (empty(signature.shape), empty(signature.wide_shape)) if keep else empty(signature.shape)


def _autograd(keep: bool, *arguments: Any) -> Any:
    ops = torch.ops.baracuda_triton
    if not is_recorded(arguments[: len(INPUTS)]):
        return below_autograd(ops.gemm_and_preactivation.default if keep else ops.gemm.default, arguments)
    operands, alpha, beta, options = split_arguments(arguments)
    check_differentiable(operands, signature_of_operator(arguments).dtype)
    gradients = Gradients.of(operands, alpha, options)
    both = keep or options.needs_preactivation
    run = functools.partial(below_autograd, ops.gemm_and_preactivation.default if both else ops.gemm.default)
    recipe = operands, alpha, beta, gradients, not keep, run, arguments
    results = Product.apply(*operands[: len(DIFFERENTIABLE)], recipe)
    return results[0] if both and not keep else results


def _autocast(*arguments: Any) -> Fields:
    return autocast(arguments, split_arguments(arguments)[3].precision)


def _flops(*arguments: Any, **_: Any) -> int:
    signature = signature_of_operator(arguments)
    batches = math.prod(signature.batch) if signature.grouping is Grouping.NONE else 1
    return 2 * batches * signature.m * signature.n * signature.k


for _name, _results, _keep in (("gemm", "Tensor", False), ("gemm_and_preactivation", "(Tensor, Tensor)", True)):
    _kernels: Any = (functools.partial(kernel, _keep) for kernel in (_real, _fake, _autograd))
    register(_name, f"({_TENSORS}, {OPTIONS}) -> {_results}", *_kernels, cast=_autocast, flops=_flops)
