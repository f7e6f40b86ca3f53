"""Finding, after a product in a graph, the operators that its epilogue can do."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, map_arg

from ..functional.activations import FORMULA_OPERATORS, activations_giving, probe
from .graph import CAST, COPIES, RESHAPES, Step, are_equal, aten, chain, is_contiguous, only_user, readers, value

_IN_FORMULAS = [getattr(aten, name) for name in FORMULA_OPERATORS]


class Sum(NamedTuple):
    step: Step
    addend: Node
    is_bias: bool


class Activation(NamedTuple):
    step: Step
    name: str | None
    gated: bool
    keeps: bool  # something else reads the preactivation, as a backward pass does


def find_sum(product: Node, start: Step) -> Sum | None:
    """A bias; or a residual that is ready when the product starts, so that no operand has to wait for it."""
    before = after_reshapes(start)
    add = only_user(before.end)
    if not add or add.target is not aten.add.Tensor or add.kwargs or add.args[0] is add.args[1]:
        return None
    addend = add.args[add.args[0] is before.end]
    x, y, total = value(addend), value(before.end), value(add)
    if not isinstance(x, Tensor) or (x.dtype, x.device) != (y.dtype, y.device) or not is_contiguous(add):
        return None
    if not are_equal(total.shape, y.shape):
        return None
    step, columns = Step(add, before.reshape), value(product).shape[-1:]
    if are_equal(x.shape, columns) and are_equal(y.shape[-1:], columns):
        return Sum(step, addend, True)
    can_reshape = are_equal(x.shape, value(product).shape) or (value(product).dim() == 2 and is_contiguous(addend))
    return Sum(step, addend, False) if are_equal(x.shape, y.shape) and can_reshape and addend < product else None


def find_activation(product: Node, start: Step) -> Activation | None:
    """One that saves a kernel. Inductor fuses any other with its elementwise neighbours for nothing."""
    found = _find_gating(product, start) or next((x for x in formulas(start) if x.name), None)
    if found and all(torch.Tag.pointwise in getattr(x.target, "tags", ()) for x in readers(found.step.end)):
        return None
    return found


def find_widening(start: Step) -> list[Node]:
    """The views, and then a cast to f32 whose result leaves the graph, as a weight's gradient does under autocast."""
    views = chain(start.end, (*RESHAPES, aten.permute.default))
    cast = only_user(views[-1])
    if not cast or cast.target is not CAST or cast.args[1] is not torch.float32 or value(start.end).itemsize != 2:
        return []
    return [*views[1:], cast] if all(x.op == "output" for x in readers(cast)) else []


def after_reshapes(start: Step) -> Step:
    nodes = chain(start.end, RESHAPES + COPIES)
    return Step(nodes[-1], next((x for x in reversed(nodes) if x.target in RESHAPES), start.reshape))


def formulas(start: Step) -> list[Activation]:
    """The results of `start` alone that are an activation of it, or itself, from the last."""
    dtype = value(start.end).dtype
    with unset_fake_temporarily():
        values, steps = {start.end: probe()}, {start.end: start}
        waiting = set(start.end.users)
        while waiting:
            waiting.remove(node := min(waiting))
            if (result := on_probe(node, values, dtype)) is not None:
                reshape = node if node.target in RESHAPES else steps[node.all_input_nodes[0]].reshape
                values[node], steps[node] = result, Step(node, reshape)
                waiting.update(node.users)
        names = {
            node: activations_giving(result, dtype) for node, result in values.items() if value(node).dtype == dtype
        }
    same = {node for node in names if names[node] == [None]}
    found = []
    for node in reversed(names):
        inner = ancestors(node, values)
        shared = {x for x in inner if not set(x.users) <= inner | {node}}
        if names[node] and shared <= same and (node is start.end or is_contiguous(node)):
            found.append(Activation(steps[node], names[node][0], False, bool(shared)))
    return found


def is_in_formulas(node: Any) -> bool:
    is_elementwise = getattr(node.target, "overloadpacket", None) in _IN_FORMULAS and "rounding_mode" not in node.kwargs
    return is_elementwise or node.target in (*RESHAPES, *COPIES, CAST)


def on_probe(node: Any, values: dict[Node, Tensor], dtype: torch.dtype) -> Tensor | None:
    if node.target in RESHAPES + COPIES:
        return values.get(node.args[0])
    if node.target is CAST:  # a narrower type would round
        return values[node.args[0]] if torch.promote_types(node.args[1], dtype) == node.args[1] else None
    if not is_in_formulas(node):
        return None
    if all(x in values and are_equal(value(x).shape, value(node).shape) for x in node.all_input_nodes):
        return node.target(*map_arg(node.args, values.__getitem__), **node.kwargs)
    return None


def ancestors(node: Node, among: dict[Node, Tensor]) -> set[Node]:
    found = {node}
    for other in reversed(among):
        if other in found:
            found.update(x for x in other.all_input_nodes if x in among)
    return found - {node}


def _find_gating(product: Node, start: Step) -> Activation | None:
    """`activation(gate) * up`, of the halves of one product."""
    split: Any = next((x for x in readers(start.end) if x.target is aten.split.Tensor), None)
    if not split or split.args[2:] not in ((-1,), (value(split.args[0]).dim() - 1,)):
        return None
    whole, width = split.args[:2]
    halves = {x.args[1]: x for x in split.users if x.target is operator.getitem}
    sizes = value(whole).shape[-1], 2 * value(width)
    if len(split.users) != 2 or set(halves) != {0, 1} or not are_equal(sizes, [value(product).shape[-1]] * 2):
        return None
    while whole is not start.end and whole.target not in RESHAPES:
        whole = whole.args[0]
    for gate in formulas(Step(halves[0], None)):
        mul = only_user(gate.step.end)
        if mul and mul.target is aten.mul.Tensor and set(mul.args) == {gate.step.end, halves[1]} and is_contiguous(mul):
            keeps = gate.keeps or len(halves[1].users) > 1 or len(list(readers(start.end))) > 1
            step = Step(mul, start.reshape if whole is start.end else whole)
            return None if gate.step.reshape else Activation(step, gate.name, True, keeps)
    return None
