"""The form in which a call travels: a tuple of tensors, alpha, beta and its options."""

import numbers
from typing import Any, NamedTuple

import torch

from ..problem import PRECISIONS
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.kinds import ActivationKind

# Warm calls pass plain tuples with the fields of `Operands` and `Options`: naming them takes too long.
Fields = tuple[Any, ...]


class Operands(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    offs: torch.Tensor | None = None

    def untransposed(self, options: "Options") -> "Operands":
        """With b as K x N."""
        return Operands(self.a, self.b.mT, *self[2:]) if options.transposed else self


class Options(NamedTuple):
    packed_k: int = 0  # K, which the shape of packed bytes does not tell
    a_packing: str | None = None  # the name of a packed `ElementKind`
    b_packing: str | None = None
    transposed: bool = False  # b is stored N x K, as a layer's weight is
    activation: str | None = None
    gated: bool = False
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    batch_invariant: bool = False

    @property
    def activation_kind(self) -> ActivationKind | None:
        return None if self.activation is None else ActivationKind(self.activation)

    @property
    def nonlinear(self) -> bool:
        return self.gated or self.activation is not None

    @property
    def needs_preactivation(self) -> bool:
        """Whether the gradient needs what the activation was given. ReLU's can be told from its result."""
        return self.gated or self.activation not in (None, "relu")


ACTIVATIONS = tuple(kind.value for kind in ActivationKind)

# What `torch.backends.cuda.matmul.fp32_precision` calls, in an eighth of the time.
precision_switch = torch._C._get_fp32_precision_getter


def checked_activation(activation: Any) -> str | None:
    name = activation.value if isinstance(activation, ActivationKind) else activation
    if name is not None and name not in ACTIVATIONS:
        raise InvalidProblemError(f"activation is {name!r}; it must be None or one of {', '.join(ACTIVATIONS)}")
    return name


def checked_options(fields: Fields) -> Options:
    options = Options(*fields)
    options = options._replace(activation=checked_activation(options.activation))
    if options.precision not in (None, *PRECISIONS):
        raise InvalidProblemError(f"precision is {options.precision!r}; it must be None or one of {PRECISIONS}")
    if options.out_dtype is not None and not isinstance(options.out_dtype, torch.dtype):
        raise InvalidProblemError(f"out_dtype is {options.out_dtype!r}; it must be None or a torch.dtype")
    return options


def with_precision(options: Options) -> Options:
    """The options, with torch's switch read where they leave the precision open."""
    follows = "tf32" if precision_switch("cuda", "matmul") == "tf32" else "ieee"
    return options._replace(precision=options.precision or follows)


def real_number(name: str, value: Any) -> float:
    """Reading a tensor as a number would synchronise, and would lose its gradient."""
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        hint = "; a tensor of factors goes in scale_a or scale_b" if isinstance(value, torch.Tensor) else ""
        raise InvalidProblemError(f"{name} is a {type(value).__name__}; it must be a real number{hint}")
    return float(value)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidProblemError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.layout is not torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise InvalidProblemError(f"{name} is a {layout} tensor; it must be a dense (torch.strided) one")
