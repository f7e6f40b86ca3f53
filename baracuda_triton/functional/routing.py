"""The three ways of a call: straight to a launch, the same under autograd, or through the registered operator."""

from typing import Any

import torch
from torch.autograd import forward_ad

from .arguments import Fields, Operands, Options, check_tensor, checked_options, real_number
from .calls import find_call
from .conversion import autocast, unwrap, vectors_as_matrices
from .gradients import Gradients, refuse_gradient
from .signature import check_out

_is_compiling = torch.compiler.is_dynamo_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_watched() -> bool:
    """Whether a compiler, a mode or a transform expects to see each operator."""
    return (
        _is_compiling()
        or _dispatch_modes() > 0
        or _has_function_mode()
        or _is_transforming()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_direct() -> bool:
    return not (is_watched() or _is_autocasting())


def multiply(
    tensors: Fields, alpha: float, beta: float, options: Fields, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The product of anything that a user may pass."""
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = real_number("alpha", alpha), real_number("beta", beta)
    if is_direct():
        result = _directly(tensors, alpha, beta, options, out)
        if result is not None:
            return result
    return multiply_converted(tensors, alpha, beta, options, out)


def multiply_converted(
    tensors: Fields, alpha: float, beta: float, fields: Fields, out: torch.Tensor | None, vector: str = ""
) -> torch.Tensor:
    """`vector` names an operand, "a" or "b", whose last dimension is K and whose others are batches."""
    operands, alpha, options = unwrap(tensors, alpha, checked_options(fields), vector)
    if out is None:
        operands = autocast(operands)
    else:
        check_tensor("out", out)
    operands, added = vectors_as_matrices(operands, options, vector)
    watched = is_watched()
    if out is not None and not added and not watched and _directly(operands, alpha, beta, options, out) is not None:
        return out
    if out is not None and _is_grad_enabled() and any(x is not None and x.requires_grad for x in (*operands, out)):
        refuse_gradient("through out=")

    result = None if watched else _directly(operands, alpha, beta, options, None)
    if result is None:
        result = _through_operator(operands, alpha, beta, options)
    if added:
        result = result.squeeze(added)
    if out is None:
        return result
    check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def _directly(
    tensors: Fields, alpha: float, beta: float, options: Fields, out: torch.Tensor | None
) -> torch.Tensor | None:
    found = find_call(tensors, alpha, beta, options, _is_grad_enabled(), out)
    if found is None:
        return None
    call, addresses = found
    if out is not None:
        return call.run_into(out, addresses, alpha, beta)
    if not call.tracked:
        return call.run(addresses, alpha, beta)
    if call.gradients is None:
        call.gradients = Gradients(Operands(*tensors), call.options, multiply)
    if call.gradients.needs_preactivation:
        return _record(*tensors, alpha, beta, call.gradients, call.run_keeping, addresses)[0]
    return _record(*tensors, alpha, beta, call.gradients, call.run, addresses)


def _through_operator(operands: Operands, alpha: float, beta: float, options: Options) -> torch.Tensor:
    if options.transposed:
        operands = operands._replace(b=operands.b.mT)
    if hasattr(operands.a, "device_mesh") or hasattr(operands.b, "device_mesh"):
        from . import sharding  # it imports DTensor, which is slow to import

        return sharding.multiply(operands, alpha, beta, options)
    return torch.ops.baracuda_triton.gemm.default(*operands, *options[1:], alpha, beta)


class Product(torch.autograd.Function):
    """The autograd node of both eager calls and the operators. The preactivation, if kept, is a second result."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Takes the tensors of `Operands`, alpha, beta, `Gradients`, and `run` with its first argument."""
        alpha, beta, gradients, run, first = arguments[7:]
        results = run(first, alpha, beta)
        x = results[1] if type(results) is tuple else results if gradients.options.activation else None
        ctx.save_for_backward(x, *gradients.to_save(arguments[:7], ctx.needs_input_grad))
        ctx.set_materialize_grads(False)
        ctx.recipe = gradients, alpha, beta
        return results

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, grad_of_preactivation: torch.Tensor | None = None) -> Any:
        gradients, alpha, beta = ctx.recipe
        x, *saved = ctx.saved_tensors
        if x is not None and grad is not None:
            eager = not is_watched() and type(x) is type(grad) is torch.Tensor and torch._C._has_storage(grad)
            grad = gradients.through_activation(grad, x, in_place=eager)
            if eager:  # let go of x before the products allocate, as separate nodes would
                del x
                ctx.maybe_clear_saved_tensors()
        if grad_of_preactivation is not None:
            grad = grad_of_preactivation if grad is None else grad + grad_of_preactivation
        if grad is None:
            return (None,) * 12
        return *gradients.through_product(grad, saved, ctx.needs_input_grad, alpha, beta), *_NO_GRADIENTS


_NO_GRADIENTS = (None,) * 8
# `Product.apply` without its preparations for torch.func, which direct calls are never under.
_record = super(torch.autograd.Function, Product).apply
