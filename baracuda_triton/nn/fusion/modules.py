"""Giving a module its fusions. It stays the same object, in a subclass that has the rewritten methods."""

import ast
import copy
import functools
import inspect
import re
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module, Sequential
from torch.nn.utils import parametrize

from ...errors import NotSupportedError
from ..watchers import bound_forward
from .guards import ORIGINAL_CLASSES, STOCK_SEQUENCE, is_layer
from .rewriting import SITES, Rewriter, Site
from .source import definition_of, innermost, recompiled

Epilogues = list[tuple[Module, list[str]]]  # by layer

_PICKLE_FORMAT = 1
_OWN_CLASS = re.compile(r"(type\(self\)|self\.__class__)(?!\.__name__)")
_classes: dict[Any, type] = {}
_functions: dict[type, dict[str, Any]] = {}  # of each generated class, as it was made


class FusedModule(Module):
    """The first base of each generated class. The second is the module's own."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PickledModule, (), (_PICKLE_FORMAT, unfused_class(self), self.__getstate__())


class PickledModule(Module):
    """Pickles of fused modules name this class. Rewritten methods cannot be stored, so loading finds them again."""

    def __setstate__(self, stored: Any) -> None:
        if stored[0] != _PICKLE_FORMAT:
            raise NotSupportedError(f"this model was pickled in format {stored[0]}: upgrade baracuda-triton to load it")
        vars(self).clear()
        _, self.__class__, state = stored
        self.__setstate__(state)
        fuse(self)


torch.serialization.add_safe_globals([PickledModule])


def fuse(module: Module) -> tuple[Epilogues, str]:
    """Each layer that the module's methods now run with an epilogue; and why they were not searched, if so."""
    try:
        if is_layer(module) or not any(map(is_layer, module.modules())):
            return [], ""
        return ([], obstacle) if (obstacle := _why_not_fuse(module)) else _fuse(module)
    except Exception as error:  # a class can do anything when it is looked at; the module is right as it is
        return [], f"reading it failed: {error!r}"


def _fuse(module: Module) -> tuple[Epilogues, str]:
    original, methods, epilogues, obstacle = unfused_class(module), {}, [], ""
    for name, function, definition in _methods(module):
        if definition is None:
            obstacle = f"the source of its {name} is not available"
            continue
        if _OWN_CLASS.search(ast.unparse(definition)):
            return [], f"its {name} depends on its exact class"
        rewriter, definition = Rewriter(function), copy.copy(definition)
        receiver = [*definition.args.posonlyargs, *definition.args.args][:1]
        definition.body = rewriter.rewrite(definition.body, [], {x.arg: module for x in receiver})
        if rewriter.sites:
            methods[name] = definition, tuple(rewriter.sites)
            epilogues += rewriter.epilogues
    change_class(module, _fused_class(original, methods) if methods else original)
    return epilogues, obstacle


def unfused_class(module: Module) -> Any:
    return type(module).__bases__[-1] if FusedModule in type(module).__bases__ else type(module)


def change_class(module: Module, new: type) -> None:
    bound = bound_forward(module)
    module.__class__ = new
    if bound:
        vars(module)[bound] = MethodType(new.forward, module)  # type: ignore[attr-defined]


def _why_not_fuse(module: Module) -> str:
    cls = unfused_class(module)
    if "forward" in vars(module) and not bound_forward(module):
        return "this object has its own forward"
    is_wrapped = parametrize.is_parametrized(module) or hasattr(cls, "_get_fsdp_state") or issubclass(cls, FusedModule)
    if is_wrapped or _is_patched(type(module)):
        return "another tool has changed its class"
    plain = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return "" if plain and cls.__basicsize__ == Module.__basicsize__ else "its class is pickled in its own way"


def _is_patched(cls: type) -> bool:
    """Whether it is a generated class whose methods have changed since."""
    return cls in _functions and _functions_of(cls) != _functions[cls]


def _functions_of(cls: type) -> dict[str, Any]:
    return {name: member for name, member in vars(cls).items() if callable(member)}


def _methods(module: Module) -> Iterator[tuple[str, Any, ast.FunctionDef | None]]:
    """`forward`, and the methods that it may call."""
    cls, names = unfused_class(module), ["forward"]
    if cls.forward is STOCK_SEQUENCE and cls.__iter__ is Sequential.__iter__:
        yield "forward", Sequential.forward, _unrolled(tuple(module._modules))
        return
    for name in names:
        function = innermost(inspect.getattr_static(cls, name, None))
        if function and getattr(cls, name) is not getattr(Module, name, None) and not name.startswith("__"):
            names += [called for called in function.__code__.co_names if called not in names]
            yield name, function, definition_of(function.__code__)


def _unrolled(names: tuple[str, ...]) -> ast.FunctionDef:
    """`Sequential.forward` for these members, written in its own variables and globals."""
    changed = f"if tuple(self._modules) != {names!r}: return Sequential.forward(self, input)"
    lines = [changed, *(f"input = self._modules[{name!r}](input)" for name in names), "return input"]
    definition: Any = ast.parse("\n    ".join(["def forward(self, input):", *lines])).body[0]
    for node in ast.walk(definition):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = Sequential.forward.__code__.co_firstlineno  # type: ignore[attr-defined]
    return definition


def _fused_class(original: Any, methods: dict[str, tuple[ast.FunctionDef, tuple[Site, ...]]]) -> type:
    """Equal modules share it."""
    functions = {name: getattr(original, name) for name in methods}
    key = original, *((functions[name], ast.dump(definition), sites) for name, (definition, sites) in methods.items())
    if key not in _classes or _is_patched(_classes[key]):
        members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
        for name, (definition, sites) in methods.items():
            members[name] = _method(original, name, recompiled(functions[name], definition, {SITES: sites}))
        _classes[key] = _metaclass(original.__class__)(original.__name__, (FusedModule, original), members)
        _functions[_classes[key]] = _functions_of(_classes[key])
    return _classes[key]


def _method(original: type, name: str, fused: FunctionType) -> Any:
    """It gives way to a later patch of the original class, and to compilers."""
    function = getattr(original, name)

    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        current = getattr(original, name)
        gives_way = torch.compiler.is_compiling() or current is not function
        return (current if gives_way else fused)(self, *arguments, **keywords)

    method.__code__ = method.__code__.replace()  # Dynamo counts its recompilations by code object
    ORIGINAL_CLASSES[method] = original
    return functools.update_wrapper(method, function)


@functools.cache
def _metaclass(base: Any) -> Any:
    class LikeOriginal(base):
        def __instancecheck__(cls, other: object) -> bool:
            """Wrapping policies take one block's class to stand for all, and blocks may differ in their fusions."""
            is_generated = FusedModule in cls.__bases__
            return isinstance(other, cls.__bases__[-1]) if is_generated else super().__instancecheck__(other)

    return LikeOriginal
