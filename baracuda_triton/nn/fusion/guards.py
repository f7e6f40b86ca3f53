"""What a fusion assumes of its module, as a function that checks it at every call.

A guard reaches objects by their path from the module, so equal modules share it, and it keeps none of them alive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..linear import is_our_forward
from ..watchers import is_unwatched, sees_every_module  # noqa: F401  (guards call them)

SCALARS = (bool, int, float, str, type(None))
STOCK_SEQUENCE = torch.nn.Sequential.forward
ORIGINAL_CLASSES: dict[Any, type] = {}  # by rewritten method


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


def method_of(module: Any, name: str) -> Any:
    """Its class's function, or the one that this stands for if it is rewritten."""
    function = getattr(type(module), name)
    return getattr(ORIGINAL_CLASSES[function], name) if function in ORIGINAL_CLASSES else function


def is_double(layer: Any) -> bool:
    return getattr(layer._parameters.get("weight"), "dtype", None) is torch.float64
