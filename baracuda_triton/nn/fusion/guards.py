"""What a fusion assumes of its module, as a function that checks it at every call.

A guard reaches objects by their path from the module, so equal modules share it, and it keeps none of them alive.
"""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from ..linear import is_our_forward

SCALARS = (bool, int, float, str, type(None))
STOCK_SEQUENCE = torch.nn.Sequential.forward
ORIGINAL_CLASSES: dict[Any, type] = {}  # by rewritten method
_CALL, _CALL_IMPL = torch.nn.Module.__call__, torch.nn.Module._call_impl  # tracers and profilers replace them


class Known(NamedTuple):
    """An object that the module's code reaches."""

    value: Any
    path: str = ""  # the guard's variable for it; a constant has none


class Guards:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._constants: list[Any] = []

    def copy(self) -> "Guards":
        other = Guards()
        vars(other).update((name, part.copy()) for name, part in vars(self).items())
        return other

    def read(self, value: Any, path: str) -> Known:
        variable = self._variables.setdefault(path, f"v{len(self._variables)}")
        self._lines[f"{variable} = {path}"] = None
        return Known(value, variable)

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def name(self, known: Known) -> str:
        if not known.path and not any(known.value is other for other in self._constants):
            self._constants.append(known.value)
        return known.path or f"k{[other is known.value for other in self._constants].index(True)}"

    def pin(self, known: Known) -> Any:
        """Its value, which must stay as it is."""
        if known.path:
            path, same = known.path, self.name(Known(known.value))
            is_scalar = type(known.value) in SCALARS
            self.require(f"type({path}) is type({same}) and {path} == {same}" if is_scalar else f"{path} is {same}")
        return known.value

    def compile(self, roots: Sequence[str], layers: Sequence[Known]) -> Callable[..., tuple[Any, ...] | None]:
        """A function of the roots that gives the layers, or None if anything is not as it was."""
        lines = [
            "if sees_every_module(): return None",
            *self._lines,
            f"return {', '.join(layer.path for layer in layers)},",
        ]
        identities = tuple(id(value) for value in self._constants if type(value) not in SCALARS)
        return _compiled(", ".join(roots), "\n        ".join(lines), identities, *self._constants)


@functools.lru_cache(maxsize=1024, typed=True)
def _compiled(roots: str, body: str, identities: tuple[int, ...], *constants: Any) -> Any:
    """`identities` keeps equal objects apart in the cache."""
    names = globals() | {f"k{index}": value for index, value in enumerate(constants)}
    gone = "except (AttributeError, LookupError, TypeError): return None"
    exec(f"def guard({roots}):\n    try:\n        {body}\n    {gone}", names)
    return names["guard"]


def is_layer(module: Any) -> bool:
    """Whether it is one of our layers, and computes a product and a bias alone."""
    return is_our_forward(getattr(type(module), "forward", None)) and not (module.activation or module.gated)


def is_unwatched(module: Any) -> bool:
    """Whether calling it runs its class's `forward` and nothing else, bar accelerate's moves between devices."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return False
    if type(module).__call__ is not _CALL or own.get("_compiled_call_impl"):
        return False
    if "forward" not in own:
        return "_hf_hook" not in own
    hook = own.get("_hf_hook")
    moves_only = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.no_grad)
    return moves_only and bound_forward(module) == ("forward" if hook is None else "_old_forward")


def bound_forward(module: Any) -> str | None:
    """The attribute through which calls reach the class's `forward`, where the object has a `forward` of its own.

    accelerate's hooks call `_old_forward`, and leave that as `forward` when they are removed.
    """
    own = vars(module)
    hooked = getattr(getattr(own.get("forward"), "func", None), "__module__", "") == "accelerate.hooks"
    name = "_old_forward" if hooked else "forward"
    return name if own.get(name) == MethodType(type(module).forward, module) else None


def method_of(module: Any, name: str) -> Any:
    """Its class's function, or the one that this stands for if it is rewritten."""
    function = getattr(type(module), name)
    return getattr(ORIGINAL_CLASSES[function], name) if function in ORIGINAL_CLASSES else function


def is_double(layer: Any) -> bool:
    return getattr(layer._parameters.get("weight"), "dtype", None) is torch.float64


def sees_every_module() -> bool:
    """Whether a compiler, a tracer, a global hook or a mode expects each module and function to be called.

    Checkpointing's hooks count too. It pairs the tensors of two runs by their order, and a guard could differ in them.
    """
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch_module._has_any_global_hook()
        or torch.nn.Module._call_impl is not _CALL_IMPL
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or (torch._C._is_torch_function_mode_enabled() and _has_own_function_mode())
    )


def _has_own_function_mode() -> bool:
    """Any but that of `torch.set_default_device`."""
    return any(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack())
