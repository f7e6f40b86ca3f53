"""The backward products of a plain `linear`, with one lookup and no views: eager training is bound by the host."""

import torch
from torch import Tensor

from ..planning import PlanCache
from .arguments import Operands, Options, precision_switch
from .calls import Call, find_call, locate

_calls: PlanCache[list[Call | None]] = PlanCache()


def layer_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, alpha: float, precision: str | None
) -> tuple[Tensor | None, Tensor | None] | None:
    """Those of x, if the weight is given, and of the weight, if x is; None where `Gradients` has to compute them."""
    key = [precision, precision_switch("cuda", "matmul")]
    addresses = locate((grad, x, weight), key, False)
    if addresses is None:
        return None
    calls = _calls.get(tuple(key))
    if calls is None:
        calls = _calls.keep(tuple(key), _prepare(grad, x, weight, Options(precision=precision)))
    if not calls:
        return None
    (for_x, for_weight), (at_grad, at_x, at_weight) = calls, addresses
    return (
        for_x.run([at_grad, at_weight, 0, 0, 0, 0, 0], alpha, 1.0) if for_x else None,
        for_weight.run([at_grad, at_x, 0, 0, 0, 0, 0], alpha, 1.0) if for_weight else None,
    )


def _prepare(grad: Tensor, x: Tensor | None, weight: Tensor | None, options: Options) -> list[Call | None]:
    """No calls unless the batches can join the rows where they lie."""
    if not grad.is_contiguous() or (x is not None and not x.is_contiguous()):
        return []
    calls: list[Call | None] = []
    for pair in (
        None if weight is None else Operands(grad, weight),
        None if x is None else Operands(torch.flatten(grad, 0, -2).mT, torch.flatten(x, 0, -2)),
    ):
        found = pair and find_call(pair, 1.0, 1.0, options, False)
        if pair and not found:
            return []
        calls.append(found[0] if found else None)
    return calls
