"""The three ways of a call: straight to a launch, the same under autograd, or through the registered operator."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ..packing import Packed
from .arguments import Fields, Operands, Options, check_tensor, checked_options, real_number
from .calls import find_call
from .conversion import autocast, unwrap, vectors_as_matrices
from .gradients import Gradients, refuse_gradient
from .layer_gradients import layer_gradients
from .signature import check_out

_is_compiling = torch.compiler.is_dynamo_compiling
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_transforming = torch._C._are_functorch_transforms_active
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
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
    tensors: Fields, alpha: float, beta: float, options: Fields, out: torch.Tensor | None = None, vector: str = ""
) -> torch.Tensor:
    """The product of anything that a user may pass.

    `vector` names an operand, "a" or "b", whose last dimension is K and whose others are batches.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = real_number("alpha", alpha), real_number("beta", beta)
    watched = is_watched()
    if (watched or _is_autocasting()) and out is None:
        tensors = autocast(tensors)
    if not watched and (result := _directly(tensors, alpha, beta, options, out, vector)) is not None:
        return result

    operands, alpha, unwrapped = unwrap(tensors, alpha, checked_options(options), vector)
    if out is not None:
        check_tensor("out", out)
        if _is_grad_enabled() and any(x is not None and x.requires_grad for x in (*operands, out)):
            refuse_gradient("through out=")
    operands, added = vectors_as_matrices(operands, unwrapped, vector)
    if watched or (result := _directly(operands, alpha, beta, unwrapped, None, "")) is None:
        result = _through_operator(operands, alpha, beta, unwrapped)
    if added:
        result = result.squeeze(added)
    if out is None:
        return result
    check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def _directly(
    tensors: Fields, alpha: float, beta: float, options: Fields, out: torch.Tensor | None, vector: str
) -> torch.Tensor | None:
    found = find_call(tensors, alpha, beta, options, _is_grad_enabled(), out, vector)
    if found is None:
        return None
    call, addresses = found
    if out is not None:
        return call.run_into(out, addresses, alpha, beta)
    if not call.tracked:
        return call.run(addresses, alpha, beta)
    if not call.of_matrices or type(tensors[0]) is Packed or type(tensors[1]) is Packed:
        return None  # autograd must see the conversions
    if call.gradients is None:
        call.gradients = Gradients(Operands(*tensors), call.options, multiply)
    run = call.run_keeping if call.gradients.needs_preactivation else call.run
    results = _record(*tensors[:4], (tensors, alpha, beta, call.gradients, run, addresses))
    return results[0] if type(results) is tuple else results


def _through_operator(operands: Operands, alpha: float, beta: float, options: Options) -> torch.Tensor:
    """B stays as it is stored, so that both routes save the same tensors: a checkpoint may recompute by the other."""
    if hasattr(operands.a, "device_mesh") or hasattr(operands.b, "device_mesh"):
        from . import sharding  # it imports DTensor, which is slow to import

        return sharding.multiply(operands, alpha, beta, options)
    return torch.ops.baracuda_triton.gemm.default(*operands, *options, alpha, beta)


class Product(torch.autograd.Function):
    """The autograd node of both eager calls and the operators. The preactivation, if kept, is a second result."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, c: Any, bias: Any, recipe: Fields) -> Any:
        """`recipe` is all `Operands`, alpha, beta, `Gradients`, and `run` with its first argument."""
        tensors, alpha, beta, gradients, run, first = recipe
        results = run(first, alpha, beta)
        x = results[1] if type(results) is tuple else results if gradients.options.activation else None
        ctx.save_for_backward(x, *gradients.to_save(tensors, ctx.needs_input_grad))
        ctx.set_materialize_grads(False)
        ctx.recipe = gradients, alpha, beta
        return results

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, grad_of_preactivation: torch.Tensor | None = None) -> Any:
        gradients, alpha, beta = ctx.recipe
        x, *saved = ctx.saved_tensors
        watched = is_watched()
        eager = not watched and type(grad) is torch.Tensor and torch._C._has_storage(grad)
        if x is not None and grad is not None:
            spent = eager and gradients.owns_preactivation and type(x) is torch.Tensor and not _keeps_graph()
            grad = gradients.through_activation(grad, x, in_place=spent)
        if grad_of_preactivation is not None:
            grad = grad_of_preactivation if grad is None else grad + grad_of_preactivation
        if grad is None:
            return None, None, None, None, None
        products = None
        if gradients.of_layer and not watched and not _is_grad_enabled():
            products = layer_gradients(grad, saved[0], saved[1], alpha, gradients.options.precision)
        to_a, to_b = products or gradients.through_product(grad, saved, alpha)
        _, _, wants_c, wants_bias, _ = ctx.needs_input_grad
        to_c = gradients.gradient_of_c(grad, beta, saved[-1]) if wants_c else None
        return to_a, to_b, to_c, gradients.gradient_of_bias(grad, saved[-1], eager) if wants_bias else None, None


# `Product.apply` without its preparations for torch.func, which direct calls are never under.
_record = super(torch.autograd.Function, Product).apply
