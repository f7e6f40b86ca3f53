"""The activations that a product may name: the built-in kinds, and those that a user has registered."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import InvalidProblemError
from ..types import ActivationKind


@dataclasses.dataclass(frozen=True, eq=False)
class RegisteredActivation:
    value: str  # its name, as an enumeration calls it
    function: Any  # `@triton.jit` functions
    derivative: Any
    definition: Callable[[Tensor], Tensor]  # in torch's operators
    digest: str  # of all three, for the compilers' caches

    def __str__(self) -> str:
        return self.value


Activation = ActivationKind | RegisteredActivation
ACTIVATIONS_BY_NAME: dict[str, Activation] = {kind.value: kind for kind in ActivationKind}


def activation_named(name: Any) -> Activation | None:
    if name is None or isinstance(name, ActivationKind):
        return name
    if not isinstance(name, str) or name not in ACTIVATIONS_BY_NAME:
        raise InvalidProblemError(f"activation is {name!r}; it must be None or one of {', '.join(ACTIVATIONS_BY_NAME)}")
    return ACTIVATIONS_BY_NAME[name]
