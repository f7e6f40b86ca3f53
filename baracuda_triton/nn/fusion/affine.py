"""Telling whether a subclass's own `forward` is a linear layer's after all, as Falcon's is."""

import ast
import operator
from typing import Any

import torch

from .guards import Known
from .symbolic import Evaluator, Method, NotFusableError, Scope

# What each operation makes of the terms that it may be given.
_TERMS: dict[tuple[Any, ...], str] = {
    (torch.Tensor.t, "weight"): "weight.T",
    (torch.matmul, "x", "weight.T"): "product",
    (torch.nn.functional.linear, "x", "weight"): "product",
    (torch.nn.functional.linear, "x", "weight", Known(None)): "product",
    (torch.nn.functional.linear, "x", "weight", "bias"): "product + bias",
    (operator.add, "product", "bias"): "product + bias",
    (operator.add, "bias", "product"): "product + bias",
}


def is_affine(layer: torch.nn.Linear) -> bool:
    """Whether it returns `x @ weight.T + bias`, and reads nothing else."""
    forward: Any = type(layer).forward
    has_bias = "bias" not in layer._parameters or layer._parameters["bias"] is not None
    try:
        result = _Affine(has_bias).call(Known(forward, "forward"), ["self", "x"], {})
    except NotFusableError:
        return False
    takes_one = forward.__code__.co_argcount == 2 and not forward.__code__.co_kwonlyargcount
    return takes_one and result == ("product + bias" if has_bias else "product")


class _Affine(Evaluator):
    def __init__(self, has_bias: bool) -> None:
        super().__init__()
        self._attributes = {
            ("self", "weight"): "weight",
            ("self", "bias"): "bias" if has_bias else Known(None),
            ("weight", "T"): "weight.T",
            ("weight", "mT"): "weight.T",
            ("weight", "t"): Method(Known(torch.Tensor.t), "weight"),
            ("x", "matmul"): Method(Known(torch.matmul), "x"),
        }

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return self._apply(torch.matmul, [self.evaluate(x, scope) for x in (node.left, node.right)], {})
        return super().evaluate(node, scope)

    def call(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, Known) and any(callee.value is key[0] for key in _TERMS):
            return self._apply(callee.value, arguments, keywords)
        if isinstance(callee, Method) or arguments[:1] == ["self"]:
            return super().call(callee, arguments, keywords)
        raise NotFusableError

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is not str:
            return super()._attribute(owner, name)
        if (owner, name) not in self._attributes:
            raise NotFusableError
        return self._attributes[owner, name]

    def _is_none(self, known: Any) -> bool:
        return type(known) is not str and self._scalar(known) is None

    def _scalar(self, known: Any) -> Any:
        """A converted layer has no guards, so it must not depend on what can change."""
        if getattr(known, "path", ""):
            raise NotFusableError
        return super()._scalar(known)

    def _apply(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        for key, term in _TERMS.items():
            if key == (function, *arguments) and not keywords:
                return term
        raise NotFusableError
