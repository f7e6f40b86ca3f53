"""Several layers as one autograd node: those that share their input, a gate's two, or a whole MLP."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem.operands import DIFFERENTIABLE
from .activations import activate, halves
from .arguments import Fields, Options
from .autograd import direct_for, multiply, offer_derivative
from .eager import Purpose, find_call
from .gradients import Gradients
from .modes import autocast, has_saved_hooks, is_autocasting, is_watched
from .parts import find_joint_call, inputs_of, run_joint

_PRECISION = Options._fields.index("precision")
_INPUTS = len(DIFFERENTIABLE)  # that the node has for each product
_SAVED = 5  # see `Gradients.to_save`


class Down(NamedTuple):
    """The layer that ends an MLP."""

    part: Fields
    options: Fields
    c: Tensor | None = None


def multiply_layers(x: Any, parts: Sequence[Fields], options: Fields, down: Down | None = None) -> Any:
    """A result for each part; or one, for a gate or with `down`. None where they must run one by one.

    A checkpoint may recompute by another route, which must save the same tensors; so this gives way to its hooks.
    """
    if is_watched() or has_saved_hooks():
        return None
    uncast = cast = [inputs_of(x, part) for part in parts]
    if is_autocasting():
        cast = [autocast(uncast[0], options[_PRECISION])]
        cast += [autocast(inputs_of(cast[0][0], part), options[_PRECISION]) for part in parts[1:]]
        parts = [(b, bias, scale_b) for _, b, _, bias, _, scale_b, _ in cast]
    purpose: Purpose = "train" if torch.is_grad_enabled() else "run"
    if len(parts) > 1:
        found = find_joint_call(cast[0][0], parts, options, purpose)
    else:
        found = find_call(cast[0], 1.0, 1.0, options, purpose)
    if not found:
        return None
    results, gradients = run_joint(*found), found[0].gradients
    if not gradients:
        return results if down is None else multiply(inputs_of(results, down.part, down.c), 1.0, 1.0, down.options)
    gradients, kept = [gradients] if len(parts) == 1 else list(gradients), ()
    if down:
        hidden, preactivation = results if found[0].wide else (results, results)
        last = given = inputs_of(hidden.requires_grad_(), down.part, down.c)
        last = autocast(given, down.options[_PRECISION]) if is_autocasting() else given
        if not (found := find_call(last, 1.0, 1.0, down.options, "train")):
            return None
        results, kept = found[0].run(found[1], 1.0, 1.0), (preactivation.requires_grad_(False),)
        hidden.requires_grad_(False)
        uncast, cast = [*uncast, given], [*cast, last]
        gradients.append(found[0].gradients)
    elif found[0].wide:
        kept = results[1:]
    if cast[0] is not uncast[0]:
        gradients = list(map(Gradients.before_autocast, gradients, uncast))
    inputs = [each for tensors in uncast for each in tensors[:_INPUTS]]
    results = _record(*inputs, (results, kept, cast, gradients, len(parts)))
    return results[0] if kept and not down else results


class Layers(torch.autograd.Function):
    """Its inputs are the differentiable ones of each product. The launches have been made."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results, kept, cast, gradients, count = arguments[-1]
        needs = ctx.needs_input_grad
        ctx.wanted = [needs[start : start + _INPUTS] for start in range(0, _INPUTS * len(cast), _INPUTS)]
        ctx.wanted[count:] = [(True, *wanted[1:]) for wanted in ctx.wanted[count:]]
        # Higher orders compute an MLP's hidden values again, which takes all of their inputs.
        whole = cast[:count] if len(cast) > count else ()
        saved = map(Gradients.to_save, cast, ctx.wanted)
        ctx.save_for_backward(kept[0] if kept else None, *itertools.chain(*saved, *whole))
        ctx.set_materialize_grads(False)
        ctx.recipe = gradients, count
        if kept and not whole:
            offer_derivative(ctx, gradients[0])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (gradients, count), (x, *flat), wanted = ctx.recipe, ctx.saved_tensors, ctx.wanted
        saved = [flat[start : start + _SAVED] for start in range(0, _SAVED * len(gradients), _SAVED)]
        if not (defined := [grad for grad in grads if grad is not None]):
            return (None,) * len(ctx.needs_input_grad)
        first, direct, of_down = gradients[0], direct_for(defined[0]), ()
        if len(gradients) > count:
            if torch.is_grad_enabled():
                x, saved[count][0] = _hidden_values(flat[_SAVED * len(gradients) :], count, first.options)
                saved[count][0] = saved[count][0] if wanted[count][1] else None
            call = 1.0, 1.0, wanted[count]
            grad, *of_down = gradients[count].of_inputs(
                multiply, grads[0], None, saved[count], call, direct, (first, x)
            )
            of_down, grads = (None, *of_down), halves(grad) if count > 1 else (grad,)
        elif x is not None:
            terms = [grads[0] if grads[0] is None else first.through_activation(grads[0], x), grads[1]]
            grads = halves(terms[0] if terms[1] is None else terms[1] if terms[0] is None else terms[0] + terms[1])
        to_x, found = None, []
        for own, grad, tensors, needs in zip(gradients, grads, saved, wanted, strict=False):
            rest = (None,) * (_INPUTS - 1)
            if grad is not None:
                to_x, *rest = own.of_inputs(multiply, grad, None, tensors, (1.0, 1.0, needs), direct, None, to_x)
            found += (None, *rest)
        return to_x, *found[1:], *of_down, None


_record = super(torch.autograd.Function, Layers).apply


def _hidden_values(inputs: Sequence[Any], count: int, options: Options) -> tuple[Tensor, Tensor]:
    """What an MLP keeps for its activation's derivative, and that activation's result, with their own gradients."""
    plain, size = options._replace(activation=None, gated=False), len(inputs) // count
    sums = [multiply(tuple(inputs[start : start + size]), 1.0, 1.0, plain) for start in range(0, len(inputs), size)]
    x = torch.cat(sums, -1)
    hidden = activate(x, options.activation, options.gated)
    return x if options.needs_preactivation else hidden, hidden
