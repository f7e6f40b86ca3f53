"""Putting each fusion of a method beside the statements that it stands for:

if layers := guard(self):
    h = tree.run(layers, (x,))
else:
    h = self.up(x)
    h = self.activation(h)
"""

import ast
import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch

from .guards import SCALARS, Known, is_layer
from .products import Input, Product, Siblings, Tree, epilogues_in, products_in
from .siblings import sibling_calls
from .source import parsed
from .symbolic import Evaluator, Formula, LongChainError, NotFusableError, Scope
from .syntax import assigned_in, first_evaluated, is_expression, is_load, is_read, names_in, with_replaced

SITES = "__fusions__"  # the rewritten method's name for its sites
_TEMPORARY = "__input"
_MAX_STATEMENTS = 10
_LIST_OF_SELF = re.compile(r"(enumerate\()?(self(\.\w+)+(\[[-:\d]*\])?)(?(1)\))")
Block = list[ast.stmt]


class Site(NamedTuple):
    guard: Callable[..., Any]
    tree: Tree | type[Siblings]


class Candidate(NamedTuple):
    window: "Window"
    tree: Tree
    length: int  # in statements
    last: ast.stmt  # what is left of them
    replaced: ast.expr  # the part of that which the tree computes

    @property
    def gain(self) -> int:
        steps = sum(len(epilogue) for _, epilogue in epilogues_in(self.tree))
        return steps + sum(product.ends_an_mlp for product in products_in(self.tree))


class Window(Evaluator, Scope):
    """A few statements of a running method, whose other variables are inputs."""

    def __init__(self, function: FunctionType, roots: Mapping[str, Any]) -> None:
        Evaluator.__init__(self)
        Scope.__init__(self, Known(function), {})
        self.roots = {name: Known(value, f"r{index}") for index, (name, value) in enumerate(roots.items())}
        self.inputs: list[ast.expr] = []
        self.results = 0  # of the method's own expressions
        self._keeps_order = False  # no expression may move ahead: it is conditional, or follows a lookup

    def is_private(self, name: str) -> bool:
        """Whether it is a variable that only the method's own statements can read."""
        code = self.function.value.__code__
        return name.startswith(_TEMPORARY) or (name in code.co_varnames and name not in code.co_cellvars)

    def execute(self, statements: Sequence[ast.stmt], scope: Scope) -> Any:
        self._keeps_order |= scope is self and any(isinstance(x, ast.If) for x in statements[:1])
        return super().execute(statements, scope)

    def load(self, name: str, evaluator: Evaluator) -> Any:
        if name in self.variables or not (self.is_private(name) or name in self.function.value.__code__.co_cellvars):
            return super().load(name, evaluator)
        return self.roots.get(name) or self._input(ast.Name(name, ast.Load()))

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        """Any expression can be an input, as long as it is sure to run, and before the first product."""
        if scope is not self:
            return super().evaluate(node, scope)
        guards, inputs, started = self.guards.copy(), self.inputs.copy(), bool(self.layers)
        try:
            value = super().evaluate(node, scope)
        except NotFusableError:
            if started or self._keeps_order or names_in(node) & set(self.variables) or not is_expression(node):
                raise
            self.guards, self.inputs, self.layers, self.results = guards, inputs, [], 0
            return self._input(node)
        self.results += isinstance(value, Formula)
        self._keeps_order |= isinstance(node, ast.Subscript) and not is_load(node)
        return value

    def _input(self, node: ast.expr) -> Input:
        self.inputs.append(node)
        return Input(len(self.inputs) - 1)


class Rewriter:
    def __init__(self, function: FunctionType) -> None:
        self.sites: list[Site] = []
        self.epilogues: list[tuple[torch.nn.Module, list[str]]] = []  # by layer
        self._function = function
        self._temporaries = (f"{_TEMPORARY}{index}__" for index in itertools.count())
        self._looped: dict[torch.nn.Module, list[Any]] = {}  # the layers that a loop's first one stands for

    def rewrite(self, block: Block, after: Block, roots: Mapping[str, Any], below: float = math.inf) -> Block:
        """`after` is all that can run after the block, in order. `roots` are variables with a typical value."""
        result: Block = []
        while block:
            best = self._best(block, after, roots, below)
            if not best and below == math.inf and (calls := self._sibling_calls(block, after, roots)):
                own, block = block[: calls[-1][0] + 1], block[calls[-1][0] + 1 :]
                result.append(self._joined(own, calls, roots))
            elif not best:
                first, *block = block
                result.append(self._descend(first, block + after, roots))
            elif expressions := [x for x in best.window.inputs if not isinstance(x, ast.Name)]:
                block = self._hoisted(block[0], expressions) + block[1:]
            else:
                own, block = block[: best.length], block[best.length :]
                result.append(self._branch(best, own, block + after, roots))
        return result

    def _best(self, block: Block, after: Block, roots: Mapping[str, Any], below: float = math.inf) -> Candidate | None:
        """None if that is one call, whose callee has its own fusions."""
        candidates: list[Candidate] = []
        try:
            candidates += self._candidates(block, after, roots)
        except LongChainError:  # the second product is better off with its own activation
            candidates = [x for x in candidates if not (isinstance(x.tree, Product) and x.tree.ends_an_mlp)]
        best = max((x for x in candidates if 0 < x.gain < below), key=lambda x: x.gain, default=None)
        return best if best and best.window.results > 1 else None

    def _sibling_calls(self, block: Block, after: Block, roots: Mapping[str, Any]) -> list[tuple[int, ast.Call]]:
        """Up to the first statement that has a fusion of its own."""
        calls = sibling_calls(
            block[:_MAX_STATEMENTS],
            lambda call: self._layer_calls([call], roots) is not None,
            lambda dotted: self._is_harmless(dotted, roots),
        )
        later = range(1, calls[-1][0] + 1 if calls else 0)
        end = next((index for index in later if self._best(block[index:], after, roots)), _MAX_STATEMENTS)
        calls = [call for call in calls if call[0] < end]
        rebinds = calls and any(assigned_in(statement) & set(roots) for statement in block[: calls[-1][0]])
        return calls if len(calls) > 1 and not rebinds else []

    def _is_harmless(self, dotted: str, roots: Mapping[str, Any]) -> bool:
        """Whether it is a global, or the module's own child or number: not a variable, and no method of the module."""
        (name, _, attribute), code = dotted.partition("."), self._function.__code__
        if name in roots:
            own = vars(roots[name])
            return attribute in own["_modules"] or (attribute in own and type(own[attribute]) in SCALARS)
        return not (name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) or name.startswith(_TEMPORARY))

    def _layer_calls(self, calls: Sequence[ast.Call], roots: Mapping[str, Any]) -> Window | None:
        """None unless each is one layer's product of a variable, and nothing else."""
        window = Window(self._function, roots)
        try:
            values = [window.evaluate(call, window) for call in calls]
            trees = [value.tree() for value in values if isinstance(value, Formula)]
        except NotFusableError:
            return None
        plain = [Product(index, Input(index)) for index in range(len(calls))]
        private = all(isinstance(x, ast.Name) and window.is_private(x.id) for x in window.inputs)
        return window if trees == plain and len(window.layers) == len(calls) and private else None

    def _joined(self, statements: Block, calls: list[tuple[int, ast.Call]], roots: Mapping[str, Any]) -> ast.stmt:
        """The calls run first, and the statements take their results."""
        window = self._layer_calls([call for _, call in calls], roots)
        assert window is not None
        names = [next(self._temporaries) for _ in calls]
        branch, run = self._guarded(window, Siblings, statements[0], roots)
        self.epilogues += [(layer.value, ["shared input"]) for layer in window.layers]
        branch.body = [parsed(f"{', '.join(names)} = {run}({ast.unparse(window.inputs[0])},))", statements[0])]
        results = {id(call): parsed(name, call).value for (_, call), name in zip(calls, names, strict=True)}
        for index, statement in enumerate(statements):
            branch.body.append(copy.deepcopy(statement, dict(results)))
            branch.body += [
                parsed(f"{x} = None", statement) for (at, _), x in zip(calls, names, strict=True) if at == index
            ]
        branch.orelse = statements
        return ast.fix_missing_locations(branch)

    def _guarded(self, window: Window, tree: Any, place: ast.stmt, roots: Mapping[str, Any]) -> tuple[Any, str]:
        """A new site's empty branch, and the call of its tree up to the inputs."""
        site, layers = f"{SITES}[{len(self.sites)}]", f"__layers{len(self.sites)}__"
        for known in window.layers if window.has_constants else ():
            window.guards.require(f"not is_double({known.path})")
        self.sites.append(Site(window.guards.compile([x.path for x in window.roots.values()], window.layers), tree))
        return parsed(f"if {layers} := {site}.guard({', '.join(roots)}): pass", place), f"{site}.tree.run({layers}, "

    def _hoisted(self, statement: ast.stmt, expressions: list[ast.expr]) -> Block:
        """The expressions get statements of their own, since they may change what a guard reads."""
        before, freeing, names = [], [], {}
        for expression, name in zip(expressions, self._temporaries, strict=False):
            before.append(parsed(f"{name} = 0", expression))
            before[-1].value, names[id(expression)] = expression, parsed(name, expression).value
            freeing.append(parsed(f"{name} = None", statement))
        return [*before, copy.deepcopy(statement, names), *freeing]

    def _descend(self, statement: ast.stmt, after: Block, roots: Mapping[str, Any]) -> ast.stmt:
        if not isinstance(statement, ast.If | ast.With | ast.For):
            return statement
        statement = copy.copy(statement)
        if isinstance(statement, ast.For):
            after, roots = [copy.copy(statement), *after], {**roots, **self._loop_variable(statement, roots)}
        for part in ("body", "orelse"):
            if hasattr(statement, part):
                setattr(statement, part, self.rewrite(getattr(statement, part), after, roots))
        return statement

    def _loop_variable(self, loop: ast.For, roots: Mapping[str, Any]) -> dict[str, Any]:
        """In a loop over a list of layers."""
        listed = _LIST_OF_SELF.fullmatch(ast.unparse(loop.iter))
        target = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
        try:
            members = listed and eval(listed[2], dict(roots))
        except (AttributeError, LookupError, NameError, TypeError):
            return {}
        layers = list(filter(is_layer, members)) if isinstance(members, torch.nn.ModuleList) else []
        if not layers or not isinstance(target, ast.Name):
            return {}
        self._looped[layers[0]] = layers
        return {target.id: layers[0]}

    def _candidates(self, block: Block, after: Block, roots: Mapping[str, Any]) -> Iterator[Candidate]:
        """Those that start with the block's first statement, from the shortest."""
        for length, last in enumerate(block[:_MAX_STATEMENTS], 1):
            before, later = block[: length - 1], block[length:] + after
            for expression in reversed(first_evaluated(last)):
                if window := self._executed(before, roots):
                    yield from self._candidate(window, length, last, expression, later)
            window = self._executed([*before, last], roots)
            if not window or not window.layers:
                return
            live = [name for name in window.variables if is_read(name, later)]
            if len(live) == 1 and not isinstance(last, ast.Assign):
                kept = parsed(f"{live[0]} = {live[0]}", last)
                yield from self._candidate(window, length, kept, kept.value, later)

    def _executed(self, statements: Block, roots: Mapping[str, Any]) -> Window | None:
        window = Window(self._function, roots)
        try:
            return window if window.execute(statements, window) is None else None
        except NotFusableError:
            return None

    def _candidate(self, window: Window, length: int, last: Any, part: ast.expr, later: Block) -> Iterator[Candidate]:
        """None if the tree would skip or repeat a product, or if anything else needs a variable that it hides."""
        try:
            value = window.evaluate(part, window)
            tree = value.tree() if isinstance(value, Formula) else Input(0)
        except LongChainError:
            raise
        except NotFusableError:
            return
        rest = [with_replaced(last, part, ast.Constant(None)), *later]
        whole = sorted(product.layer for product in products_in(tree)) == list(range(len(window.layers)))
        if whole and all(window.is_private(name) and not is_read(name, rest) for name in window.variables):
            yield Candidate(window, tree, length, last, part)

    def _branch(self, found: Candidate, statements: Block, after: Block, roots: Mapping[str, Any]) -> ast.stmt:
        window = found.window
        branch, run = self._guarded(window, found.tree, statements[0], roots)
        for index, epilogue in epilogues_in(found.tree):
            layer = window.layers[index].value
            self.epilogues += [(each, epilogue) for each in self._looped.get(layer, [layer])]
        call = parsed(f"{run}())", found.replaced).value
        call.args[1].elts = window.inputs
        branch.body = self.rewrite([with_replaced(found.last, found.replaced, call)], after, roots)
        assigned = assigned_in(found.last)
        branch.body += [parsed(f"{name} = None", found.last) for name in window.variables if name not in assigned]
        branch.orelse = self.rewrite(statements, after, roots, below=found.gain)
        return ast.fix_missing_locations(branch)
