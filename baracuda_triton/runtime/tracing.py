"""Replaying a function's arithmetic on other sizes.

Checking a call and lowering its plan take hundreds of microseconds, nearly all spent on what a new row count does not
change. So each runs once on `Symbol`s, which note every operation and the outcome of every comparison. For other
sizes only that straight-line arithmetic runs; if a comparison comes out otherwise, the function is traced again.
A replay therefore returns exactly what the function would.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from .launch import leaves, map_leaves

_MOST_TRACES = 64
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Traced:
    """The replays of one pure function of integers, whose result is a tuple. Only tuples may hold its symbols."""

    def __init__(self) -> None:
        self._traces: list[_Trace] = []

    def __call__(self, numbers: Sequence[int], function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(numbers, *arguments)`, where the arguments must mean the same at every call."""
        if (result := self.replay(numbers)) is not None:
            return result
        trace = _Trace(numbers)
        trace.result = function(trace.inputs, *arguments)
        self._traces = [trace, *self._traces[: _MOST_TRACES - 1]]
        return map_leaves(lambda x: x.value if type(x) is Symbol else x, trace.result)

    def replay(self, numbers: Sequence[int]) -> Any:
        """None if no trace holds for these numbers."""
        for trace in self._traces:
            if (result := trace.replay(numbers)) is not None:
                return result
        return None


class _Trace:
    def __init__(self, numbers: Sequence[int]) -> None:
        self.inputs = [Symbol(self, f"n{index}", value) for index, value in enumerate(numbers)]
        self.steps: dict[str, Symbol | bool] = {}  # an expression, with its value or a comparison's outcome
        self.result: Any = None

    def compute(self, expression: str, value: int) -> "Symbol":
        return self.steps.setdefault(expression, Symbol(self, f"t{len(self.steps)}", value))  # type: ignore[return-value]

    @functools.cached_property
    def replay(self) -> Callable[[Sequence[int]], Any]:
        """Compiled when first needed, which with fixed shapes may be never."""
        constants: dict[str, Any] = {"new": tuple.__new__}
        lines = ["def replay(numbers):", f"[{', '.join(x.name for x in self.inputs)}] = numbers"]
        for expression, x in self.steps.items():
            lines.append(f"{x.name} = {expression}" if type(x) is Symbol else f"if {'not ' * x}({expression}): return")
        exec("\n ".join([*lines, f"return {_source(self.result, constants)}"]), constants)
        return constants["replay"]


def _source(tree: Any, constants: dict[str, Any]) -> str:
    if type(tree) is Symbol:
        return tree.name
    if not (isinstance(tree, tuple) and any(type(leaf) is Symbol for _, leaf in leaves(tree))):
        constants[name := f"c{len(constants)}"] = tree
        return name
    items = "(" + "".join(f"{_source(branch, constants)}, " for branch in tree) + ")"
    return items if type(tree) is tuple else f"new({_source(type(tree), constants)}, {items})"


class Symbol:
    """An integer that is being traced. It cannot be hashed, since a cache would carry it into another trace."""

    __slots__ = ("name", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: _Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    def __neg__(self) -> "Symbol":
        return self.trace.compute(f"-{self.name}", -self.value)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The trace then holds for this value alone."""
        self.trace.steps[f"{self.name} == {self.value}"] = True
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.value,)


def if_at_most(x: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    """Unlike an `if`, it keeps a trace valid on both sides of the limit."""
    return _apply("{2} if {0} <= {1} else {3}", lambda w, x, y, z: y if w <= x else z, x, limit, then, otherwise)


def minimum(x: Any, y: Any) -> Any:
    return if_at_most(x, y, x, y)


def _apply(form: str, function: Callable[..., Any], *operands: Any) -> Any:
    value = function(*[x.value if type(x) is Symbol else x for x in operands])
    if traces := [x.trace for x in operands if type(x) is Symbol]:
        expression = form.format(*[x.name if type(x) is Symbol else f"({x:d})" for x in operands])
        if type(value) is not bool:
            return traces[0].compute(expression, value)
        traces[0].steps[expression] = value
    return value


def _operator(name: str, sign: str, reflected: bool) -> Callable[[Symbol, Any], Any]:
    form, function = f"{{}} {sign} {{}}", getattr(operator, name)
    neutral = {"+": 0, "*": 1}.get(sign) if reflected else {"+": 0, "-": 0, "*": 1, "//": 1}.get(sign)

    def method(self: Symbol, other: Any) -> Any:
        if type(other) is not Symbol:
            if not isinstance(other, int):
                return NotImplemented
            if other == neutral or (other == 0 and sign == "*"):
                return self if other == neutral else 0
        return _apply(form, function, other, self) if reflected else _apply(form, function, self, other)

    return method


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Symbol, f"__{_name}__", _operator(_name, _sign, reflected=False))
    if _name in _ARITHMETIC:
        setattr(Symbol, f"__r{_name}__", _operator(_name, _sign, reflected=True))
