"""Evaluating a module's statements without running them, to learn whether they are products and epilogues alone.

It follows calls into other modules and functions, and gives up at anything that it does not know to be free of side
effects. An elementwise formula is recognised by its values, so it may be spelled in any way.
"""

import ast
import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ...functional.activations import FORMULA_OPERATORS, activations_giving, probe
from .guards import SCALARS, STOCK_SEQUENCE, Guards, Known, is_layer, method_of
from .products import Gate, Input, Product, Residual, Tree
from .source import definition_of

_MAX_DEPTH = 12
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
}
_IN_PLACE: dict[type, Callable[..., Any]] = {ast.Add: operator.iadd, ast.Mult: operator.imul}
_FUNCTIONS = [
    getattr(owner, name + suffix)
    for owner in (torch, functional, torch.Tensor, math)
    for name in FORMULA_OPERATORS
    for suffix in ("", "_")
    if hasattr(owner, name + suffix)
]


class NotFusableError(Exception):
    pass


class LongChainError(NotFusableError):
    """A product of another's result would take an activation."""


class Half(NamedTuple):
    whole: Product
    position: int


@dataclasses.dataclass(eq=False)
class Formula:
    """A tensor that is an elementwise function of `base`. Operations in place change it, as they would the tensor."""

    base: Product | Gate | Half
    values: torch.Tensor = dataclasses.field(default_factory=probe)

    def tree(self) -> Product | Gate:
        activation = _activation(self)
        if isinstance(self.base, Product | Gate) and activation is None:
            return self.base
        return _without_activation(self.base)._replace(activation=activation)


class Method(NamedTuple):
    function: Any
    receiver: Any


class Evaluator:
    """A value is `Known`, an `Input` that only the running code has, a `Formula`, a `Method`, or a tuple of values."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.layers: list[Known] = []  # one for each call
        self.has_constants = False  # in a formula: they may be too short for f64
        self._depth = 0

    def evaluate(self, node: ast.expr, scope: "Scope") -> Any:
        match node:
            case ast.Constant(value):
                return Known(value)
            case ast.Name(name):
                return scope.load(name, self)
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner, scope), name)
            case ast.Subscript(owner, key):
                return self._item(self.evaluate(owner, scope), self._scalar(self.evaluate(key, scope)))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                return Known(self._is_none(self.evaluate(left, scope)) == isinstance(op, ast.Is))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [self.evaluate(x, scope) for x in (left, right)], {})
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [self.evaluate(operand, scope)], {})
            case ast.BoolOp(op, operands):
                for operand in operands:
                    if bool(self._scalar(result := self.evaluate(operand, scope))) == isinstance(op, ast.Or):
                        break
                return result
            case ast.Call(callee, positional, keywords) if all(keyword.arg for keyword in keywords):
                function, arguments = self.evaluate(callee, scope), [self.evaluate(x, scope) for x in positional]
                return self.call(function, arguments, {str(x.arg): self.evaluate(x.value, scope) for x in keywords})
        raise NotFusableError

    def execute(self, statements: Sequence[ast.stmt], scope: "Scope") -> Any:
        """What they return; None if they end without."""
        for statement in statements:
            match statement:
                case ast.Return(ast.expr() as value):
                    return self.evaluate(value, scope)
                case ast.Assign([target], value):
                    scope.store(target, self.evaluate(value, scope))
                case ast.AugAssign(ast.Name(name), op, value) if type(op) in _IN_PLACE:
                    self._in_place(_IN_PLACE[type(op)], scope.load(name, self), self.evaluate(value, scope))
                case ast.If(test, body, otherwise):
                    taken = body if self._scalar(self.evaluate(test, scope)) else otherwise
                    if (result := self.execute(taken, scope)) is not None:
                        return result
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise NotFusableError
        return None

    def call(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(callee, Method):
            return self.call(callee.function, [callee.receiver, *arguments], keywords)
        if not isinstance(callee, Known):
            raise NotFusableError
        function = callee.value
        if isinstance(function, torch.nn.Module):
            return self._call_module(callee, arguments, keywords)
        if type(function) in (MethodType, functools.partial):
            return self._call_bound(callee, arguments, keywords)
        for known, special in self._special_functions():
            if function is known:
                self.guards.pin(callee)
                return special(**_bound(inspect.signature(special), arguments, keywords))
        if any(function is known for known in _FUNCTIONS):
            return self._apply(self.guards.pin(callee), arguments, keywords)
        return self._inline(callee, arguments, keywords)

    def _special_functions(self) -> list[tuple[Any, Callable[..., Any]]]:
        halving = [(chunk, self._chunk) for chunk in (torch.chunk, torch.Tensor.chunk)]
        return [(functional.dropout, self._dropout), (STOCK_SEQUENCE, self._sequence), *halving]

    def _call_module(self, module: Known, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        self.guards.require(f"is_unwatched({module.path})")
        if not is_layer(module.value):
            if next(module.value.children(), None) is not None:  # its hook's device may not be theirs
                self.guards.require(f"'_hf_hook' not in vars({module.path})")
            return self.call(self._method(module, "forward"), arguments, keywords)
        if keywords or len(arguments) != 1 or not isinstance(arguments[0], Input | Formula):
            raise NotFusableError
        self.guards.require(f"is_layer({module.path})")
        self.layers.append(module)
        x: Tree = arguments[0].tree() if isinstance(arguments[0], Formula) else arguments[0]
        return Formula(Product(len(self.layers) - 1, x))

    def _call_bound(self, callee: Known, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Each module has such an object of its own, so the guards are on its parts."""
        self.guards.pin(self.guards.read(type(callee.value), f"type({callee.path})"))
        if type(callee.value) is MethodType:
            return self.call(self._read(callee, "__func__"), [self._read(callee, "__self__"), *arguments], keywords)
        given = self._read(callee, "keywords")
        self.guards.require(f"not {callee.path}.args and len({given.path}) == {len(given.value)}")
        keywords = {name: self._item(given, name) for name in given.value} | keywords
        return self.call(self._read(callee, "func"), [*callee.value.args, *arguments], keywords)

    def _inline(self, callee: Known, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        function = callee.value
        definition = definition_of(function.__code__) if type(function) is FunctionType else None
        if definition is None or self._depth == _MAX_DEPTH or not callee.path:
            raise NotFusableError
        self.guards.pin(self._read(callee, "__code__"))
        signature = inspect.signature(function, follow_wrapped=False)
        given = _bound(signature, arguments, keywords)
        for offset, (name, parameter) in enumerate(signature.parameters.items(), -function.__code__.co_argcount):
            if name not in given and parameter.default is not parameter.empty:
                defaults, key = ("__defaults__", offset) if offset < 0 else ("__kwdefaults__", name)
                given[name] = self._item(self._read(callee, defaults), key)
        self._depth += 1
        try:
            result = self.execute(definition.body, Scope(callee, given))
        finally:
            self._depth -= 1
        return Known(None) if result is None else result

    def _read(self, owner: Known, name: str) -> Known:
        return self.guards.read(getattr(owner.value, name), f"{owner.path}.{name}")

    def _method(self, module: Known, name: str) -> Method:
        if isinstance(module.value, torch.jit.ScriptModule):
            raise NotFusableError
        return Method(self.guards.read(method_of(module.value, name), f"method_of({module.path}, {name!r})"), module)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Formula) and callable(getattr(torch.Tensor, name, None)):
            return Method(Known(getattr(torch.Tensor, name)), owner)
        if not isinstance(owner, Known) or not isinstance(owner.value, torch.nn.Module | ModuleType):
            raise NotFusableError
        own, inherited = vars(owner.value), inspect.getattr_static(type(owner.value), name, None)
        if inspect.isdatadescriptor(inherited):
            raise NotFusableError
        if name in own:  # the fusions are those of inference, and hold in training where they do not depend on that
            return self.guards.read(False if name == "training" else own[name], f"{owner.path}.{name}")
        if type(inherited) is FunctionType:
            self.guards.require(f"{name!r} not in vars({owner.path})")
            return self._method(owner, name)
        looks_up = getattr(type(owner.value), "__getattr__", None) is torch.nn.Module.__getattr__
        if inherited is None and looks_up and name in own["_modules"]:
            return self.guards.read(own["_modules"][name], f"{owner.path}._modules[{name!r}]")
        raise NotFusableError

    def _item(self, owner: Any, key: Any) -> Known:
        plain = (dict, tuple, list, torch.nn.ModuleList, torch.nn.ModuleDict)
        if not isinstance(owner, Known) or type(owner.value) not in plain:
            raise NotFusableError
        try:
            return self.guards.read(owner.value[key], f"{owner.path}[{key!r}]")
        except (LookupError, TypeError):
            raise NotFusableError from None

    def _scalar(self, known: Any) -> Any:
        if not isinstance(known, Known) or type(known.value) not in SCALARS:
            raise NotFusableError
        return self.guards.pin(known)

    def _is_none(self, known: Any) -> bool:
        if not isinstance(known, Known):
            raise NotFusableError
        self.guards.require(f"({self.guards.name(known)} is None) is {known.value is None}")
        return known.value is None

    def _apply(self, function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]) -> Any:
        match arguments:
            case [Formula() as x, Input() as other] if function is operator.add:
                return Formula(_with_residual(x, other, function))
            case [Input() as other, Formula() as x] if function is operator.add:
                return Formula(_with_residual(x, other, _add_to))
            case [Formula() as left, Formula() as right] if function is operator.mul and left.base != right.base:
                return Formula(_gated(left, right))
        formulas = [x for x in arguments if isinstance(x, Formula)]
        values = [x.values if isinstance(x, Formula) else self._scalar(x) for x in arguments]
        options = {name: self._scalar(x) for name, x in keywords.items()}
        if "rounding_mode" in options or any(x.base != formulas[0].base for x in formulas):
            raise NotFusableError
        try:
            result = function(*values, **options)
        except (ArithmeticError, RuntimeError, TypeError, ValueError):
            raise NotFusableError from None
        if not formulas:
            return Known(result)
        self.has_constants |= len(formulas) < len(values)
        if not isinstance(result, torch.Tensor) or result.dtype != torch.float64:
            raise NotFusableError
        return formulas[0] if result is formulas[0].values else Formula(formulas[0].base, result)

    def _in_place(self, function: Callable[..., Any], target: Any, other: Any) -> None:
        if not isinstance(target, Formula):
            raise NotFusableError
        if isinstance(other, Input) and function is operator.iadd:
            target.base, target.values = _with_residual(target, other, function), probe()
        else:
            self._apply(function, [target, other], {})

    def _dropout(self, input: Any, p: Any = None, training: Any = None, inplace: Any = None) -> Any:
        switches = [x for x in (p, training) if isinstance(x, Known) and type(x.value) in SCALARS]
        if all(x.value for x in switches):
            raise NotFusableError
        self.guards.require(f"not ({' and '.join(map(self.guards.name, switches))})")
        return input

    def _chunk(self, input: Any, chunks: Any, dim: Any = None) -> tuple[Formula, ...]:
        if not isinstance(input, Formula) or (self._scalar(chunks), self._scalar(dim)) != (2, -1):
            raise NotFusableError
        whole = _without_activation(input.tree())
        self.guards.require(f"{self.layers[whole.layer].path}.out_features % 2 == 0")
        return Formula(Half(whole, 0)), Formula(Half(whole, 1))

    def _sequence(self, sequence: Known, input: Any) -> Any:
        if type(sequence.value).__iter__ is not torch.nn.Sequential.__iter__:
            raise NotFusableError
        members = self._read(sequence, "_modules")
        self.guards.require(f"tuple({members.path}) == {tuple(members.value)!r}")
        for name in members.value:
            input = self.call(self._item(members, name), [input], {})
        return input


class Scope:
    """The variables of one call of a function."""

    def __init__(self, function: Known, variables: Mapping[str, Any]) -> None:
        self.function, self.variables = function, dict(variables)

    def load(self, name: str, evaluator: Evaluator) -> Any:
        if name in self.variables:
            return self.variables[name]
        function, path = self.function.value, evaluator.guards.name(self.function)
        code = function.__code__
        if name in code.co_freevars:
            index = code.co_freevars.index(name)
            value = function.__closure__[index].cell_contents
            return evaluator.guards.read(value, f"{path}.__closure__[{index}].cell_contents")
        if name in (*code.co_varnames, *code.co_cellvars) or name not in function.__globals__:
            raise NotFusableError
        return evaluator.guards.read(function.__globals__[name], f"{path}.__globals__[{name!r}]")

    def store(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple) and type(value) is tuple and len(value) == len(target.elts):
            for part, each in zip(target.elts, value, strict=True):
                self.store(part, each)
        else:
            raise NotFusableError


def _bound(signature: inspect.Signature, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name."""
    try:
        return dict(signature.bind(*arguments, **keywords).arguments)
    except TypeError:
        raise NotFusableError from None


def _activation(formula: Formula) -> str | None:
    for activation in activations_giving(formula.values):
        return activation
    raise NotFusableError


def _without_activation(product: Any) -> Product:
    """One that can still take an activation. In a longer chain, the first input would outlive its last use."""
    if not isinstance(product, Product) or product.activation or product.gated:
        raise NotFusableError
    if not isinstance(product.x, Input):
        raise LongChainError
    return product


def _with_residual(formula: Formula, value: Input, add: Callable[[Any, Any], Any]) -> Product:
    product = formula.tree()
    if not isinstance(product, Product) or product.epilogue:
        raise NotFusableError
    return product._replace(residual=Residual(value, add))


def _add_to(product: Any, value: Any) -> Any:
    return value + product


def _gated(left: Formula, right: Formula) -> Product | Gate:
    if isinstance(left.base, Half) and isinstance(right.base, Half) and left.base.whole == right.base.whole:
        gate, up = (right, left) if left.base.position else (left, right)
        if _activation(up) is not None:
            raise NotFusableError
        return left.base.whole._replace(activation=_activation(gate), gated=True)
    first, second = left.tree(), right.tree()
    if not (isinstance(first, Product) and isinstance(second, Product)):
        raise NotFusableError
    return Gate(first, second)
