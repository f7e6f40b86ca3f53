"""What a few statements evaluate first, read and assign."""

import ast
import copy
from collections.abc import Sequence
from typing import Any


def first_evaluated(statement: ast.stmt) -> list[ast.expr]:
    """The statement's value, and its parts that only names and callees come before, from the outermost."""
    node: Any = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
    found = []
    while node and is_expression(node):
        found.append(node)
        match node:
            case ast.Call(callee, arguments, keywords):
                parts = [callee] * (not is_load(callee)) + arguments + [keyword.value for keyword in keywords]
            case ast.BinOp() | ast.Tuple() | ast.Attribute() | ast.Subscript() | ast.UnaryOp():
                parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            case _:
                parts = []
        node = next((part for part in parts if not isinstance(part, ast.Name | ast.Constant)), None)
    return found


def is_load(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return is_load(node.value) and isinstance(node.slice, ast.Constant)
    return is_load(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name | ast.Constant)


def is_expression(node: ast.expr) -> bool:
    """Whether it can be moved into a tuple, and binds no name."""
    binds = any(isinstance(x, ast.NamedExpr | ast.Yield | ast.YieldFrom) for x in ast.walk(node))
    return not binds and not isinstance(node, ast.Starred | ast.Slice)


def assigned_in(statement: ast.stmt) -> set[str]:
    return {ast.unparse(x) for x in ast.walk(statement) if isinstance(getattr(x, "ctx", None), ast.Store)}


def names_in(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}


def is_read(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Whether they might use the variable's present value."""
    may_be_skipped = False
    for statement in statements:
        nodes = list(ast.walk(statement))
        stores = {x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        stores -= {x.target for x in nodes if isinstance(x, ast.AugAssign)}
        if any(isinstance(x, ast.Name) and x not in stores and x.id in (name, "locals", "vars", "eval") for x in nodes):
            return True
        may_be_skipped |= any(isinstance(x, ast.Break | ast.Continue) for x in nodes)
        overwrites = isinstance(statement, ast.Assign) and name in map(ast.unparse, statement.targets)
        if not may_be_skipped and (overwrites or isinstance(statement, ast.Return)):
            return False
    return False


def with_replaced(statement: ast.stmt, old: ast.expr, new: ast.expr) -> ast.stmt:
    return copy.deepcopy(statement, {id(old): new})
