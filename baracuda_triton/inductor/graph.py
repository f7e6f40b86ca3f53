"""Reading and writing Inductor's graphs of ATen operators."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
COPIES = (aten.clone.default, aten.alias.default)  # a dropout in inference leaves one


class Step(NamedTuple):
    """Where some operators end, and the last reshape among them."""

    end: Node
    reshape: Node | None


def value(node: Any) -> Any:
    """Its fake tensor."""
    return node.meta.get("val") if isinstance(node, Node) else node


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every input. Asking adds no guard."""
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def is_contiguous(node: Node) -> bool:
    x, size = value(node), 1
    for length, stride in reversed(list(zip(x.shape, x.stride(), strict=True))):
        if not (are_equal([length], [1]) or are_equal([stride], [size])):
            return False
        size *= length
    return True


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def chain(node: Node, operators: Sequence[Any]) -> list[Node]:
    """The node, and those of these operators that follow it with nothing branching off."""
    user = only_user(node)
    return [node, *chain(user, operators)] if user and user.target in operators else [node]


def readers(node: Node) -> Iterator[Node]:
    """Its users, past any reshapes and copies."""
    for user in node.users:
        yield from readers(user) if user.target in RESHAPES + COPIES else [user]


def emit(before: Node, operator: Callable[..., Any], *arguments: Any) -> Node:
    """A new node, with its fake tensor. Raises as the operator would, and then adds nothing."""
    fakes = map_arg(arguments, value)
    with detect_fake_mode(fakes) or torch.no_grad():
        result = operator(*fakes)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, arguments)
    node.meta = {key: before.meta[key] for key in ("stack_trace", "nn_module_stack") if key in before.meta}
    node.meta["val"] = result
    return node


def replace(old: Node, new: Node) -> None:
    """And erase what only `old` needed, so that each node's users stay true."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        node = unused.pop()
        if not (node.users or node._erased or node.is_impure()):
            unused += node.all_input_nodes
            node.graph.erase_node(node)


def put(result: Node, step: Step, halved: bool = False) -> None:
    """In place of the step's end, and in its shape."""
    if step.reshape:
        shape = list(cast(list[Any], step.reshape.args[1]))
        if halved:
            shape[-1] = size_of(step.end, result, value(result).dim() - 1)
        result = emit(step.end, aten.reshape.default, result, shape)
    replace(step.end, result)


def size_of(before: Node, node: Node, dim: int) -> int | Node:
    size = value(node).shape[dim]
    return size if isinstance(size, int) else emit(before, aten.sym_size.int, node, dim)
