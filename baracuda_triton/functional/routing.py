"""The three ways of a call: straight to a launch, the same under autograd, or through the registered operator."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ..packing import Packed
from ..vocabulary.errors import NotSupportedError
from .arguments import Fields, Operands, Options, check_tensor, checked_options, real_number
from .autocast import autocast, without_autocast
from .calls import find_call
from .conversion import unwrap, vectors_as_matrices
from .gradients import Gradients, activate, check_differentiable, inside_groups, refuse_gradient
from .layer_gradients import layer_gradients
from .signature import check_out, signature_of

_PRECISION = Options._fields.index("precision")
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
        tensors = autocast(tensors, options[_PRECISION])
    if not watched and (result := _directly(tensors, alpha, beta, options, out, vector)) is not None:
        return result

    if isinstance(tensors[0], torch.Tensor) and tensors[0].is_nested and out is None and not vector:
        return _of_nested(tensors, alpha, beta, options)
    operands, alpha, unwrapped = unwrap(tensors, alpha, checked_options(options), vector)
    if out is not None:
        check_tensor("out", out)
        if _is_grad_enabled() and any(x is not None and x.requires_grad for x in (*operands, out)):
            refuse_gradient("through out=")
    operands, added = vectors_as_matrices(operands, unwrapped, vector)
    if watched or (result := _directly(operands, alpha, beta, unwrapped, None, "")) is None:
        with without_autocast(None if out is None else operands.a):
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
    if is_differentiating():
        return _transformed(operands, alpha, beta, options)
    return torch.ops.baracuda_triton.gemm.default(*operands, *options, alpha, beta)


def _of_nested(tensors: Fields, alpha: float, beta: float, options: Fields) -> torch.Tensor:
    """The rows of all of a nested tensor's members, as one product."""
    a, b, c, bias, scale_a, _, offs = tensors
    shared = all(getattr(x, "ndim", 0) < 2 for x in (c, bias, scale_a)) and getattr(b, "ndim", 0) == 2 and offs is None
    if not shared or a.dim() < 3 or (a.layout is torch.jagged and a._ragged_idx == a.dim() - 1):
        raise NotSupportedError(
            "this product of a nested tensor is not supported: its last dimension must be regular, "
            "b one matrix, and c, bias and scale_a at most vectors"
        )
    if a.layout is torch.jagged:
        values = multiply((a.values(), *tensors[1:]), alpha, beta, options)
        lengths = a._maybe_min_seqlen, a._maybe_max_seqlen  # attention would wait for the GPU to find them again
        return torch.nested.nested_tensor_from_jagged(values, a.offsets(), a.lengths(), a._ragged_idx, *lengths)
    members = a.unbind()
    rows = [x.flatten(0, -2) for x in members]
    results = multiply((torch.cat(rows), *tensors[1:]), alpha, beta, options).split([len(x) for x in rows])
    return torch.nested.as_nested_tensor([y.unflatten(0, x.shape[:-1]) for x, y in zip(members, results, strict=True)])


def is_differentiating() -> bool:
    """Whether forward mode or `torch.func` is taking derivatives, which the operators cannot give."""
    if _is_compiling():
        return False
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(transform.key().name == "Grad" for transform in transforms)


def _transformed(operands: Operands, alpha: float, beta: float, options: Options) -> torch.Tensor:
    """The part that is linear in each operand is ours, and torch differentiates the activation."""
    signature = signature_of(operands.untransposed(options), alpha, beta, options)
    if any(x is not None and x.requires_grad for x in operands):
        check_differentiable(operands, signature.dtype)
    if not options.nonlinear:
        return Multilinear.apply(alpha, beta, options, *operands)
    wide = torch.float64 if signature.dtype is torch.float64 else torch.float32
    x = Multilinear.apply(alpha, beta, options._replace(activation=None, gated=False, out_dtype=wide), *operands)
    result = activate(x, options)
    if (inside := inside_groups(x, operands.offs, signature.grouping)) is not None:
        result = torch.where(inside, result, 0 if options.gated else x)
    return result.to(signature.dtype)


class Multilinear(torch.autograd.Function):
    """A product with no activation, in the form that `torch.func` and forward mode need."""

    generate_vmap_rule = True

    @staticmethod
    def forward(alpha: float, beta: float, options: Options, *tensors: Any) -> torch.Tensor:
        return torch.ops.baracuda_triton.gemm.default(*tensors, *options, alpha, beta)

    @staticmethod
    def setup_context(ctx: Any, inputs: Fields, output: torch.Tensor) -> None:
        ctx.alpha, ctx.beta, ctx.options, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operands, wanted = Operands(*ctx.saved_tensors), ctx.needs_input_grad[3:]
        gradients = Gradients(operands, ctx.options, multiply)
        to_a, to_b = gradients.through_product(grad, gradients.to_save(operands, wanted), ctx.alpha)
        to_c = gradients.gradient_of_c(grad, ctx.beta) if wanted[2] else None
        to_bias = gradients.gradient_of_bias(grad, operands.offs) if wanted[3] else None
        return None, None, None, to_a, to_b, to_c, to_bias, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        operands, tangent = Operands(*ctx.saved_tensors), Operands(*tangents[3:])
        if tangent.scale_a is not None or tangent.scale_b is not None:
            refuse_gradient("for a scale")
        along_a = torch.zeros_like(operands.a) if tangent.a is None else tangent.a
        terms = [operands._replace(a=along_a, c=tangent.c, bias=tangent.bias)]
        terms += [operands._replace(b=tangent.b, c=None, bias=None)] if tangent.b is not None else []
        first, *others = (Multilinear.apply(ctx.alpha, ctx.beta, ctx.options, *term) for term in terms)
        return sum(others, first)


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
        of_result = grad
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
        to_c = gradients.gradient_of_c(grad, beta, saved[-1], of_result) if wants_c else None
        return to_a, to_b, to_c, gradients.gradient_of_bias(grad, saved[-1], eager) if wants_bias else None, None


# `Product.apply` without its preparations for torch.func, which direct calls are never under.
_record = super(torch.autograd.Function, Product).apply
