"""The three ways of a call: straight to a launch, the same under autograd, or through the registered operator."""

from typing import Any

import torch
from torch import Tensor

from ..errors import NotSupportedError
from ..problem import Operands
from ..problem.operands import DIFFERENTIABLE, INPUTS
from ..problem.overlap import check_memory
from .activations import activate
from .arguments import (
    Fields,
    Options,
    Tensors,
    View,
    as_matrices,
    call_operator,
    checked_options,
    real_number,
    untransposed,
    unwrap,
)
from .eager import Purpose, find_call
from .gradients import Gradients, check_differentiable, inside_groups, refuse_gradient
from .meta import check_out, signature_of
from .modes import autocast, has_saved_hooks, is_autocasting, is_differentiating, is_eager, is_watched, without_autocast

_PRECISION = Options._fields.index("precision")
_OFFER, _TAKEN = "baracuda_offer", "baracuda_taken"  # a node's attributes: see `offer_derivative`
_is_grad_enabled = torch.is_grad_enabled
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def multiply(
    tensors: Fields, alpha: float, beta: float, options: Fields, out: Tensor | None = None, view: View = ""
) -> Tensor:
    """The product of anything that a user may pass."""
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = real_number("alpha", alpha), real_number("beta", beta)
    uncast = tensors
    if ((watched := is_watched()) or is_autocasting()) and out is None:
        tensors = autocast(tensors, options[_PRECISION])
    purpose: Purpose = "train" if _is_grad_enabled() else "run"
    given = tensors if out is None else (*tensors, out)
    if not watched and (found := find_call(given, alpha, beta, options, purpose, view)):
        call, addresses = found
        if call.gradients:
            # Gradients go straight to what autocast was given, with no cast on the way.
            gradients = call.gradients if tensors is uncast else call.gradients.before_autocast(uncast)
            recipe = tensors, alpha, beta, gradients, True, call.run, addresses
            source = _source_of(*tensors[:2]) if hasattr(uncast[0].grad_fn, _OFFER) else ()
            results = record(*uncast[: len(DIFFERENTIABLE)], *source, recipe)
            return results[0] if call.wide else results
        if out is None:
            return call.run(addresses, alpha, beta)
        if call.in_place.allows(addresses) and (not out.is_inference() or torch.is_inference_mode_enabled()):
            torch.autograd.graph.increment_version(call.run(addresses, alpha, beta, out))
            return out
    if isinstance(tensors[0], Tensor) and tensors[0].is_nested and out is None and not view:
        return _of_nested(Operands(*tensors), alpha, beta, options)

    operands, alpha, unwrapped = unwrap(given, alpha, checked_options(options), view)
    if out is not None and purpose == "train" and any(x.requires_grad for x in operands.present().values()):
        refuse_gradient("through out=")
    for x in () if watched else operands:  # torch itself would crash in a copy
        check_memory(x)
    operands, added = as_matrices(operands._replace(d=None), unwrapped, view)
    inputs = operands[: len(INPUTS)]
    with without_autocast(None if out is None else operands.a):
        if not watched and find_call(inputs, alpha, beta, unwrapped, purpose):
            result = multiply(inputs, alpha, beta, unwrapped)
        else:
            result = _through_operator(operands, alpha, beta, unwrapped)
    result = result.squeeze(added) if added else result
    if out is not None:
        check_out(out, result.shape, result.dtype, result.device)
    return result if out is None else out.copy_(result)


def _through_operator(operands: Tensors, alpha: float, beta: float, options: Options) -> Tensor:
    """B stays as it is stored, so that both routes save the same tensors: a checkpoint may recompute by the other."""
    if hasattr(operands.a, "device_mesh") or hasattr(operands.b, "device_mesh"):
        from .dtensor import multiply_sharded  # it imports DTensor, which is slow to import

        return multiply_sharded(operands, alpha, beta, options)
    return (_transformed if is_differentiating() else call_operator)(operands, alpha, beta, options)


def _of_nested(operands: Tensors, alpha: float, beta: float, options: Fields) -> Tensor:
    """The rows of all of a nested tensor's members, as one product."""
    a, rest = operands.a, operands[1 : len(INPUTS)]
    shared = all(getattr(x, "ndim", 0) < 2 for x in (operands.c, operands.bias, operands.scale_a))
    ragged_k = a.layout is torch.jagged and a._ragged_idx == a.dim() - 1
    if not shared or getattr(operands.b, "ndim", 0) != 2 or operands.offs is not None or a.dim() < 3 or ragged_k:
        raise NotSupportedError(
            "this product of a nested tensor is not supported: its last dimension must be regular, "
            "b one matrix, and c, bias and scale_a at most vectors"
        )
    if a.layout is torch.jagged:
        values = multiply((a.values(), *rest), alpha, beta, options)
        lengths = a._maybe_min_seqlen, a._maybe_max_seqlen  # attention would wait for the GPU to find them again
        return torch.nested.nested_tensor_from_jagged(values, a.offsets(), a.lengths(), a._ragged_idx, *lengths)
    members = a.unbind()
    rows = [x.flatten(0, -2) for x in members]
    results = multiply((torch.cat(rows), *rest), alpha, beta, options).split([len(x) for x in rows])
    return torch.nested.as_nested_tensor([y.unflatten(0, x.shape[:-1]) for x, y in zip(members, results, strict=True)])


def direct_for(grad: Tensor) -> Any:
    """A way to launch a backward pass's products that nothing records; None if they must go through `multiply`."""
    return None if _is_grad_enabled() or is_watched() or (grad.itemsize > 2 and is_autocasting()) else run_directly


def run_directly(tensors: Fields, alpha: float, options: Fields, purpose: Purpose, view: View = "") -> Any:
    """None unless they are plain tensors that need no copy."""
    found = find_call(tensors, alpha, 1.0, options, purpose, view)
    return found and found[0].run(found[1], alpha, 1.0)


def offer_derivative(ctx: Any, gradients: Gradients) -> None:
    """For a node whose second result is its preactivation, and the first tensor that it saves.

    A product of its first result takes that as an input too. Its backward pass can then apply the derivative in an
    epilogue, and pass on the preactivation's gradient in place of the result's.
    """
    if gradients.derives and not has_saved_hooks():
        setattr(ctx, _OFFER, gradients)


def _source_of(a: Tensor, b: Tensor) -> Fields:
    """The preactivation that a's node offers. a must be saved, for b's gradient, so that its hooks can be seen."""
    if a.output_nr or not b.requires_grad or has_saved_hooks():
        return ()
    node: Any = a.grad_fn
    try:
        source = node.saved_tensors[:1]
    except (AttributeError, RuntimeError):  # a was cast, or its node has run and let go of them
        return ()
    setattr(node, _TAKEN, True)
    return source


def _is_unobserved(a: Tensor) -> bool:
    """Whether nothing can ask for its gradient: no hook, and no backward pass that names its inputs."""
    return not (a._backward_hooks or a.retains_grad) and torch.autograd._is_checkpoint_valid()


class Product(torch.autograd.Function):
    """The autograd node of both eager calls and the operators. The preactivation, if kept, is a second result."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """The differentiable inputs, and a preactivation if one was offered; then, as one tuple: all the inputs, alpha,
        beta, `Gradients`, whether the preactivation is this node's alone, and `run` with its first argument."""
        tensors, alpha, beta, gradients, owns, run, first = arguments[-1]
        results = run(first, alpha, beta)
        kept = type(results) is tuple
        if kept:
            x = results[1] if gradients.options.needs_preactivation else results[0]
        else:
            x = results if gradients.options.activation else None
        offered = arguments[len(DIFFERENTIABLE) : -1]
        ctx.save_for_backward(x, *offered, *gradients.to_save(tensors, ctx.needs_input_grad))
        ctx.set_materialize_grads(False)
        ctx.recipe = gradients, alpha, beta, owns and kept, offered and getattr(arguments[0].grad_fn, _OFFER)
        if owns and kept:
            offer_derivative(ctx, gradients)
        return results

    @staticmethod
    def backward(ctx: Any, of_result: Any, of_preactivation: Tensor | None = None) -> Any:
        gradients, alpha, beta, owns, before = ctx.recipe
        x, *saved = ctx.saved_tensors
        alone = owns and of_result is not None and not hasattr(ctx, _TAKEN)
        spent = alone and is_eager(of_result) and type(x) is Tensor and not _keeps_graph()
        if (grad := gradients.of_preactivation(of_result, of_preactivation, x, spent)) is None:
            return (None,) * len(ctx.needs_input_grad)
        call, direct = (alpha, beta, ctx.needs_input_grad), direct_for(grad)
        if not before:
            return *gradients.of_inputs(multiply, grad, of_result, saved, call, direct), None
        source = (before, saved[0]) if direct and _is_unobserved(saved[1]) else None
        to_a, *others = gradients.of_inputs(multiply, grad, of_result, saved[1:], call, direct, source)
        return (None, *others, to_a, None) if source else (to_a, *others, None, None)


# `Product.apply` without its preparations for torch.func, which direct calls are never under.
record = super(torch.autograd.Function, Product).apply


def _transformed(operands: Tensors, alpha: float, beta: float, options: Options) -> Tensor:
    """The part that is linear in each operand is ours, and torch differentiates the activation."""
    signature = signature_of(untransposed(operands, options), alpha, beta, options)
    if any(x is not None and x.requires_grad for x in operands):
        check_differentiable(operands, signature.dtype)
    if not options.nonlinear:
        return Multilinear.apply(alpha, beta, options, *operands)
    wide = torch.float64 if signature.dtype is torch.float64 else torch.float32
    x = Multilinear.apply(alpha, beta, options._replace(activation=None, gated=False, out_dtype=wide), *operands)
    result = activate(x, options.activation, options.gated)
    if (inside := inside_groups(x, operands.offs, signature.grouping)) is not None:
        result = torch.where(inside, result, 0 if options.gated else x)
    return result.to(signature.dtype)


class Multilinear(torch.autograd.Function):
    """A product with no activation, in the form that `torch.func` and forward mode need."""

    generate_vmap_rule = True

    @staticmethod
    def forward(alpha: float, beta: float, options: Options, *tensors: Any) -> Tensor:
        return call_operator(Operands(*tensors), alpha, beta, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Fields, output: Tensor) -> None:
        ctx.alpha, ctx.beta, ctx.options, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operands, wanted = Operands(*ctx.saved_tensors), ctx.needs_input_grad[3:]
        gradients = Gradients.of(operands, ctx.alpha, ctx.options)
        saved = gradients.to_save(operands, wanted)
        found = gradients.of_inputs(multiply, grad, grad, saved, (ctx.alpha, ctx.beta, wanted))
        return None, None, None, *found, *[None] * (len(operands) - len(found))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        operands, tangent = Operands(*ctx.saved_tensors), Operands(*tangents[3:])
        if tangent.scale_a is not None or tangent.scale_b is not None:
            refuse_gradient("for a scale")
        along_a = torch.zeros_like(operands.a) if tangent.a is None else tangent.a
        terms = [operands._replace(a=along_a, c=tangent.c, bias=tangent.bias)]
        terms += [operands._replace(b=tangent.b, c=None, bias=None)] if tangent.b is not None else []
        first, *others = (Multilinear.apply(ctx.alpha, ctx.beta, ctx.options, *term) for term in terms)
        return sum(others, first)
