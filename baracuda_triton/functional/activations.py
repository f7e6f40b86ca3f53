"""The activations in torch's operators, and telling one from its values."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
_TANH: dict[str, Any] = {"approximate": "tanh"}
# Each activation; and x's gradient from the result's and x, into `grad_input=` if that is given.
ACTIVATIONS: dict[str | None, tuple[Callable[..., Any], Callable[..., Any]]] = {
    None: (lambda x: x, lambda grad, x, grad_input=None: grad if grad_input is None else grad_input.copy_(grad)),
    "relu": (functional.relu, functools.partial(_aten.threshold_backward, threshold=0)),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (functools.partial(functional.gelu, **_TANH), functools.partial(_aten.gelu_backward, **_TANH)),
    "silu": (functional.silu, _aten.silu_backward),
}
# What a formula may be made of. All are continuous, so one that agrees on the probe has no step between its points.
FORMULA_OPERATORS = "add sub rsub mul div neg pow square reciprocal sqrt exp erf tanh sigmoid relu gelu silu".split()  # noqa: SIM905
_TOLERANCE = 2.0**-26  # of |x|: below f32's rounding, and wide enough for constants written to eight digits
_F64_TOLERANCE = 2.0**-50


def activate(x: Tensor, activation: str | None, gated: bool) -> Tensor:
    """The result for a preactivation."""
    forward = ACTIVATIONS[activation][0]
    if not gated:
        return forward(x)
    gate, up = halves(x)
    return forward(gate) * up


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1] // 2
    return x[..., :width], x[..., width:]


def probe() -> Tensor:
    """The values to try a formula on: all of f32's range, and densely where activations bend."""
    like: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    sizes = torch.cat([torch.logspace(-38, 38, 153, **like), torch.linspace(0, 12, 193, **like)])
    return torch.cat([sizes, -sizes])


def activations_giving(values: Tensor, dtype: torch.dtype = torch.float32) -> list[str | None]:
    """The activation that turns `probe()` into these values, or None for the identity; an empty list if none does."""
    x, tolerance = probe(), _F64_TOLERANCE if dtype is torch.float64 else _TOLERANCE
    errors = {name: (forward(x) - values).abs() for name, (forward, _) in ACTIVATIONS.items()}
    return [name for name, error in errors.items() if (error <= tolerance * x.abs()).all()]
