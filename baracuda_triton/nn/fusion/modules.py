"""Giving a module its fusions. It stays the same object, in a subclass that has the rewritten methods."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.nn import Module, Sequential
from torch.nn.utils import parametrize

from ...errors import NotSupportedError
from .guards import bound_forward, is_layer, sees_every_module, unfused_class
from .rewriting import SITES, Rewriter, Site
from .source import definition_of, innermost, recompiled

_PICKLE_FORMAT = 1
_classes: dict[Any, type] = {}


def fuse(module: Module) -> tuple[list[tuple[Module, list[str]]], str]:
    """Each layer that the module's methods now run with an epilogue; and why they were not searched, if so."""
    if is_layer(module) or not any(map(is_layer, module.modules())):
        return [], ""
    if obstacle := _why_not_fuse(module):
        return [], obstacle
    original, methods, epilogues = unfused_class(module), {}, []
    for name, function, definition in _methods(module):
        if definition is None:
            obstacle = f"the source of its {name} is not available"
            continue
        rewriter, definition = Rewriter(function), copy.copy(definition)
        receiver = [*definition.args.posonlyargs, *definition.args.args][:1]
        definition.body = rewriter.rewrite(definition.body, [], {x.arg: module for x in receiver})
        if rewriter.sites:
            methods[name] = definition, tuple(rewriter.sites)
            epilogues += rewriter.epilogues
    change_class(module, _fused_class(original, methods) if methods else original)
    return epilogues, obstacle


def change_class(module: Module, new: type) -> None:
    bound = bound_forward(module)
    module.__class__ = new
    if bound:
        vars(module)[bound] = MethodType(new.forward, module)  # type: ignore[attr-defined]


def _why_not_fuse(module: Module) -> str:
    cls = unfused_class(module)
    if "forward" in vars(module) and not bound_forward(module):
        return "this object has its own forward"
    if parametrize.is_parametrized(module) or hasattr(cls, "_get_fsdp_state") or hasattr(cls, "_unfused_class"):
        return "another tool has changed its class"
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return "its class is pickled in its own way"
    return ""


def _methods(module: Module) -> Iterator[tuple[str, Any, ast.FunctionDef | None]]:
    """`forward`, and the methods that it may call."""
    cls, names = unfused_class(module), ["forward"]
    if cls.forward is Sequential.forward and cls.__iter__ is Sequential.__iter__:
        yield "forward", _sequence, _unrolled(module)
        return
    for name in names:
        function = innermost(inspect.getattr_static(cls, name, None))
        if function and getattr(cls, name) is not getattr(Module, name, None) and not name.startswith("__"):
            names += [called for called in function.__code__.co_names if called not in names]
            yield name, function, definition_of(function.__code__)


def _sequence(self: Any, input: Any) -> Any:
    """Lends its variables and globals to `_unrolled`."""


def _unrolled(sequence: Module) -> ast.FunctionDef:
    changed = f"if tuple(self._modules) != {tuple(sequence._modules)!r}: return Sequential.forward(self, input)"
    lines = [changed, *(f"input = self._modules[{name!r}](input)" for name in sequence._modules), "return input"]
    definition: Any = ast.parse("\n    ".join(["def forward(self, input):", *lines])).body[0]
    for node in ast.walk(definition):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = _sequence.__code__.co_firstlineno  # type: ignore[attr-defined]
    return definition


def _fused_class(original: Any, methods: dict[str, tuple[ast.FunctionDef, tuple[Site, ...]]]) -> type:
    """Equal modules share it."""
    functions = {name: getattr(original, name) for name in methods}
    key = original, *((functions[name], ast.dump(definition), sites) for name, (definition, sites) in methods.items())
    if key not in _classes:
        members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
        for name, (definition, sites) in methods.items():
            like: Any = _sequence if functions[name] is Sequential.forward else functions[name]
            members[name] = _method(original, name, recompiled(like, definition, {SITES: sites}))
        members |= {"_unfused_class": original, "__reduce_ex__": _reduce, "__setstate__": _set_state}
        _classes[key] = type(original)(original.__name__, (original,), members)
    return _classes[key]


def _method(original: type, name: str, fused: Callable[..., Any]) -> Callable[..., Any]:
    """It gives way to a later patch of the class, and to whatever has to see each module."""
    function = getattr(original, name)

    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        current = getattr(original, name)
        return (current if sees_every_module() or current is not function else fused)(self, *arguments, **keywords)

    method.__code__ = method.__code__.replace()  # Dynamo counts its recompilations by code object
    return functools.update_wrapper(method, function)


def _reduce(module: Module, protocol: int) -> tuple[Any, ...]:
    """Rewritten methods cannot be pickled, so they are found again on loading."""
    return blank_module, (unfused_class(module), _PICKLE_FORMAT), module.__getstate__()


def _set_state(module: Module, state: Any) -> None:
    unfused_class(module).__setstate__(module, state)
    module.__class__ = unfused_class(module)
    fuse(module)


def blank_module(original: type, version: int) -> Module:
    """Pickles of fused modules name this function."""
    if version != _PICKLE_FORMAT:
        raise NotSupportedError(f"this model was pickled in format {version}: upgrade baracuda-triton to load it")
    return object.__new__(_fused_class(original, {}))


torch.serialization.add_safe_globals([blank_module])
