"""From a function to its syntax tree, and from a changed tree to a function with the same globals and closure."""

import ast
import bisect
import copy
import dis
import functools
import inspect
import linecache
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

# Python compiles a call on an imported name differently, and a function alone does not show what its file imports.
_CALL_DETAILS = ("PUSH_NULL", "EXTENDED_ARG")


@functools.lru_cache(maxsize=1024)
def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """None unless there is source that compiles to the running code: its file may have changed since. Not a copy."""
    for node in _functions_by_line("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, ()):
        if isinstance(node, ast.Lambda):
            named = parsed("def _(): return", node)
            named.args, named.body[0].value, node = node.args, node.body, named
        if _instructions(_compiled(node, code, ())) == _instructions(code):
            return node
    return None


@functools.lru_cache(maxsize=8)
def _functions_by_line(text: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        nodes = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found.setdefault([*getattr(node, "decorator_list", ()), node][0].lineno, []).append(node)
    return found


def _instructions(code: CodeType) -> list[Any]:
    kept = [one for one in dis.get_instructions(code) if one.opname not in _CALL_DETAILS]
    offsets = [one.offset for one in kept]

    def argument(one: dis.Instruction) -> Any:
        if isinstance(one.argval, CodeType):
            return _instructions(one.argval)
        return bisect.bisect_left(offsets, one.argval) if one.opcode in dis.hasjrel else one.argval

    return [(one.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(one)) for one in kept]


def _compiled(definition: ast.FunctionDef, like: CodeType, extra: tuple[str, ...]) -> CodeType:
    """Inside a function that is never run, whose arguments stand for the closure."""
    outer: Any = ast.parse(f"def outer({', '.join((*like.co_freevars, *extra))}): pass")
    inner = copy.copy(definition)
    inner.name, inner.decorator_list = "<inner>", []
    outer.body[0].body = [inner]
    code = compile(outer, like.co_filename, "exec", dont_inherit=True)
    for name in ("outer", inner.name):
        code = next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname)


def recompiled(function: FunctionType, definition: ast.FunctionDef, extra: Mapping[str, Any]) -> FunctionType:
    """`function` with another body, which may also use the names in `extra`. Decorators' wrappers are kept."""
    inner = inspect.unwrap(function)
    code = _compiled(definition, inner.__code__, tuple(extra))
    return _rewrapped(function, inner, _with_cells(inner, code, extra))


def _rewrapped(function: Any, old: FunctionType, new: FunctionType) -> FunctionType:
    if function is old:
        return new
    wrapped = _rewrapped(function.__wrapped__, old, new)
    wrapper = _with_cells(function, function.__code__, dict.fromkeys(_names_of_wrapped(function), wrapped))
    vars(wrapper)["__wrapped__"] = wrapped
    return wrapper


def innermost(function: Any) -> FunctionType | None:
    """The function under any decorators, if each of them holds the next in its closure."""
    if type(function) is not FunctionType or not hasattr(function, "__wrapped__"):
        return function if type(function) is FunctionType else None
    return innermost(function.__wrapped__) if _names_of_wrapped(function) else None


def _names_of_wrapped(wrapper: Any) -> list[str]:
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
    return [name for name, cell in cells if cell != CellType() and cell.cell_contents is wrapper.__wrapped__]


def _with_cells(function: Any, code: CodeType, values: Mapping[str, Any]) -> FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in values.items()}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(result, name, getattr(function, name))
    vars(result).update(vars(function))
    return result


def parsed(text: str, like: ast.AST) -> Any:
    """A statement that tracebacks attribute to the line of `like`."""
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement
