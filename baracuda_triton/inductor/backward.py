"""Finding what can join the products of a backward graph: an activation's derivative, and a bias's gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from ..functional.activations import activations_with_slope, probe
from .epilogues import ancestors, is_in_formulas, on_probe
from .graph import RESHAPES, Step, are_equal, aten, is_contiguous, value


class Derivative(NamedTuple):
    step: Step
    name: str
    x: Node  # what the activation was given


def find_derivative(product: Node) -> Derivative | None:
    """Operators that multiply the product by an activation's slope at one other tensor."""
    dtype, after = value(product).dtype, _formula_after(product)
    for end in reversed(after):
        inner = ancestors(end, after)
        leaves = {
            x
            for node in inner | {end}
            if node is not product
            for y in node.all_input_nodes
            if y not in after
            for x in _leaves(y)
        }
        private = all(set(node.users) <= inner | {end} for node in inner)
        if len(leaves) != 1 or not private or value(end).dtype != dtype or not is_contiguous(end):
            continue
        [x] = leaves
        if (
            value(x).dtype != dtype
            or not is_contiguous(x)
            or not are_equal([value(x).numel()], [value(product).numel()])
        ):
            continue
        with unset_fake_temporarily():
            grad = torch.linspace(-3, 3, len(probe()), dtype=torch.float64, device="cpu").roll(77)
            result = _evaluated(end, {x: probe(), product: grad}, dtype)
            names = [] if result is None else activations_with_slope(result / grad, dtype)
        if names:
            reshape = next((node for node in sorted(inner, reverse=True) if node.target in RESHAPES), None)
            return Derivative(Step(end, end if end.target in RESHAPES else reshape), names[0], x)
    return None


def find_row_sums(a: Node, product: Node) -> Node | None:
    """A later sum over the rows of the matrix whose transpose is `a`."""
    if a.target is not aten.permute.default or a.args[1] != [1, 0]:
        return None
    matrix: Any = a.args[0]
    for user in matrix.users:
        if user.target is aten.sum.dim_IntList and user.args[1] == [0] and user > product:
            return user
    return None


def _formula_after(start: Node) -> dict[Node, Any]:
    """It and the elementwise operators that follow from it, in order."""
    found, waiting = {start: None}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if is_in_formulas(node):
            found[node] = None
            waiting.update(node.users)
    return found


def _leaves(node: Node) -> set[Node]:
    """The tensors that a formula starts from."""
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) not in seen and isinstance(value(node), Tensor):
            seen.add(node)
            waiting += node.all_input_nodes if is_in_formulas(node) else ()
    return {node for node in seen if not is_in_formulas(node) and node.target is not aten.full.default}


def _evaluated(node: Any, values: dict[Node, Any], dtype: torch.dtype) -> Tensor | None:
    if node not in values:
        if node.target is aten.full.default and isinstance(node.args[1], int | float):
            values[node] = torch.full_like(probe(), node.args[1])
        else:
            tensors = [x for x in node.all_input_nodes if isinstance(value(x), Tensor)]
            known = is_in_formulas(node) and all(_evaluated(x, values, dtype) is not None for x in tensors)
            values[node] = on_probe(node, values, dtype) if known else None
    return values[node]
