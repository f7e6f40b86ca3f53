"""Several layers as one autograd node: those that share their input, a gate's two, or a whole MLP."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem.operands import DIFFERENTIABLE, INPUTS
from .activations import activate, halves
from .arguments import Fields, Options
from .autograd import direct_for, multiply, offer_derivative, record
from .eager import Purpose, find_call
from .gradients import Gradients
from .modes import autocast, has_saved_hooks, is_autocasting, is_watched
from .parts import find_joint_call, inputs_of, run_joint

_PRECISION = Options._fields.index("precision")
_INPUTS = len(DIFFERENTIABLE)  # that the node has for each product
_SAVED = 2 + len(INPUTS) - len(DIFFERENTIABLE)  # see `Gradients.to_save`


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
    if down and not any(getattr(b, "requires_grad", False) for b, _, _ in parts):  # the node would save x for nothing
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
    call, results = found[0], run_joint(*found)
    if not call.gradients:
        return results if down is None else multiply(inputs_of(results, down.part, down.c), 1.0, 1.0, down.options)
    gradients = [call.gradients] if len(parts) == 1 else list(call.gradients)
    kept = results[1] if call.wide else None
    if down:
        hidden = results[0] if call.wide else results
        given = inputs_of(hidden.requires_grad_(), down.part, down.c)  # so that the call has its gradient
        last = autocast(given, down.options[_PRECISION]) if is_autocasting() else given
        if not (found := find_call(last, 1.0, 1.0, down.options, "train")):
            return None
        hidden.requires_grad_(False)
        results, kept = found[0].run(found[1], 1.0, 1.0), hidden if kept is None else kept
        uncast, cast, gradients = [*uncast, given], [*cast, last], [*gradients, found[0].gradients]
    if cast[0] is not uncast[0]:
        gradients = list(map(Gradients.before_autocast, gradients, uncast))
    if len(parts) > 1 and kept is None and not _share_a_backward_pass(uncast):
        return tuple(map(_own_node, uncast, cast, gradients, results))
    inputs = [each for tensors in uncast for each in tensors[:_INPUTS]]
    results = _record(*inputs, (results, kept, cast, gradients, len(parts)))
    return results[0] if call.wide and not down else results


def _share_a_backward_pass(siblings: Sequence[Fields]) -> bool:
    """Whether one node will do, which sums x's gradient in its epilogues. With no graph behind x, each result may
    have a backward pass; and the hooks of a part whose result is unused must not run."""
    parameters = (x for tensors in siblings for x in tensors[1:_INPUTS] if x is not None)
    hooked = any(x._backward_hooks or x._post_accumulate_grad_hooks for x in parameters)
    return siblings[0][0].grad_fn is not None and not hooked


def _own_node(uncast: Fields, cast: Fields, gradients: Gradients, result: Tensor) -> Tensor:
    return record(*uncast[:_INPUTS], (cast, 1.0, 1.0, gradients, True, lambda launched, *_: launched, result))


class Layers(torch.autograd.Function):
    """`count` products of one input, and perhaps one of their result. They have been launched already."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        """Each product's differentiable inputs; then, as one tuple: the results, what the activation's derivative
        needs, each product's inputs as it ran, their `Gradients`, and `count`."""
        results, kept, cast, gradients, count = arguments[-1]
        wanted = _chunks(ctx.needs_input_grad[:-1], _INPUTS)
        wanted[count:] = [(True, *needs[1:]) for needs in wanted[count:]]
        # Higher orders compute an MLP's hidden values again, which takes all of their inputs.
        whole = cast[:count] if len(cast) > count else ()
        ctx.save_for_backward(kept, *itertools.chain(*map(Gradients.to_save, cast, wanted), *whole))
        ctx.set_materialize_grads(False)
        ctx.recipe = gradients, count, wanted
        if kept is not None and not whole:
            offer_derivative(ctx, gradients[0])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (gradients, count, wanted), (kept, *flat) = ctx.recipe, ctx.saved_tensors
        if not (defined := [grad for grad in grads if grad is not None]):
            return (None,) * len(ctx.needs_input_grad)
        saved, whole = _chunks(flat[: _SAVED * len(gradients)], _SAVED), flat[_SAVED * len(gradients) :]
        first, direct = gradients[0], direct_for(defined[0])
        found: list[Sequence[Any]] = [(None,) * _INPUTS] * len(gradients)
        if whole:
            if torch.is_grad_enabled():
                kept, hidden = _hidden_values(whole, first.options)
                saved[count][0] = hidden if wanted[count][1] else None
            call, source = (1.0, 1.0, wanted[count]), (first, kept)
            found[count] = gradients[count].of_inputs(multiply, grads[0], None, saved[count], call, direct, source)
            grads = halves(found[count][0]) if count > 1 else found[count][:1]
        elif kept is not None:
            grads = halves(first.of_preactivation(grads[0], grads[1], kept))
        to_x = None
        for index, grad in enumerate(grads):
            if grad is not None:
                call = 1.0, 1.0, wanted[index]
                found[index] = gradients[index].of_inputs(multiply, grad, None, saved[index], call, direct, None, to_x)
                to_x = found[index][0]
        # The first product's input takes the sum of all.
        return to_x, *[each for own in found for each in (None, *own[1:])][1:], None


_record = super(torch.autograd.Function, Layers).apply


def _chunks(items: Sequence[Any], size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _hidden_values(inputs: Sequence[Any], options: Options) -> tuple[Tensor, Tensor]:
    """What an MLP keeps for its activation's derivative, and that activation's result, with their own gradients."""
    plain = options.without_activation
    x = torch.cat([multiply(tuple(each), 1.0, 1.0, plain) for each in _chunks(inputs, len(INPUTS))], -1)
    hidden = activate(x, options.activation, options.gated)
    return x if options.needs_preactivation else hidden, hidden
