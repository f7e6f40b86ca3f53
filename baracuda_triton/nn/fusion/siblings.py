"""Finding, in a few plain assignments, calls that all take the same variable: as the layers of Q, K and V do."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...problem.operands import MOST_PARTS

_UNCONDITIONAL = (ast.Call, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.Subscript, ast.Starred, ast.keyword)
_PROPERTIES = ("shape", "size", "dtype", "device")
_VIEWS = ("view", "reshape", "unflatten", "transpose", "permute", "split", "chunk")


def sibling_calls(
    block: Sequence[ast.stmt], is_layer: Callable[[ast.Call], bool], is_harmless: Callable[[str], bool]
) -> list[tuple[int, ast.Call]]:
    """Each with its statement's index. They can all run before the first statement: nothing up to the last of them is
    given a value from before it, which might share their input's memory, except as a shape."""
    found: list[tuple[int, Any]] = []
    fresh: set[str] = set()
    for index, statement in enumerate(block):
        if not isinstance(statement, ast.Assign):
            break
        calls: list[Any] = [x for x in _calls_of_a_name(statement) if is_layer(x)]
        if not (found or calls):
            break
        name = (found[0][1] if found else calls[0]).args[0].id
        calls = [call for call in calls if call.args[0].id == name]
        stores = [
            x for target in statement.targets for x in ast.walk(target) if not isinstance(x, ast.Tuple | ast.Store)
        ]
        if not all(is_harmless(x) or x.partition(".")[0] in fresh for x in _given(statement.value, calls)):
            break
        if not all(isinstance(x, ast.Name) for x in stores):
            break
        found += [(index, call) for call in calls]
        fresh.update(map(ast.unparse, stores))
        if name in fresh:
            break
    return found[:MOST_PARTS] if len(found) > 1 else []


def _calls_of_a_name(node: Any) -> Iterator[ast.Call]:
    """Those that are sure to run."""
    match node:
        case ast.Call(_, [ast.Name()], []):
            yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _UNCONDITIONAL):
            yield from _calls_of_a_name(child)


def _given(node: Any, calls: Sequence[ast.Call]) -> Iterator[str]:
    """The dotted names whose values an expression passes on, other than to those calls or as sizes."""
    match node:
        case ast.Attribute(ast.Name(), name) if name in _PROPERTIES:
            pass
        case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
            yield dotted
        case ast.Call(ast.Attribute(receiver, name), arguments, []) if name in _VIEWS:
            sizes = [x.value if isinstance(x, ast.Starred) else x for x in arguments]
            for part in (receiver, *(x for x in sizes if not isinstance(x, ast.Name))):
                yield from _given(part, calls)
        case _ if not any(node is call for call in calls):
            for child in ast.iter_child_nodes(node):
                yield from _given(child, calls)
