"""The activations in torch's operators, telling one from its values, and registering a user's."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import InvalidProblemError
from ..planner import forget_plans
from ..problem.activations import ACTIVATIONS_BY_NAME, RegisteredActivation
from ..types import ActivationKind

_aten = torch.ops.aten
_TANH: dict[str, Any] = {"approximate": "tanh"}
_LIMIT = 7.0


class Definition(NamedTuple):
    forward: Callable[..., Any]
    # x's gradient from the result's and x, into `grad_input=` if that is given. Without one, autograd finds it.
    backward: Callable[..., Any] | None = None
    from_result: Callable[..., Any] | None = None  # the same from the result in place of x, so that x need not be kept
    of_up: Callable[..., Any] | None = None  # what a gate does to its up half


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def _out_of_place(backward: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda g, x, grad_input=None: backward(g, x) if grad_input is None else grad_input.copy_(backward(g, x))


_relu_backward = functools.partial(_aten.threshold_backward, threshold=0)
ACTIVATIONS: dict[str | None, Definition] = {
    None: Definition(lambda x: x, _out_of_place(lambda g, x: g)),
    "relu": Definition(functional.relu, _relu_backward, _relu_backward),
    "gelu": Definition(functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Definition(*(functools.partial(f, **_TANH) for f in (functional.gelu, _aten.gelu_backward))),
    "silu": Definition(functional.silu, _aten.silu_backward),
    "relu2": Definition(lambda x: functional.relu(x).square(), _out_of_place(lambda g, x: 2 * g * functional.relu(x))),
    "quick_gelu": Definition(_quick_gelu, _out_of_place(lambda g, x: _aten.silu_backward(g, 1.702 * x))),
    "sigmoid": Definition(torch.sigmoid, from_result=_aten.sigmoid_backward),
    "tanh": Definition(torch.tanh, from_result=_aten.tanh_backward),
    "clamped_swiglu": Definition(
        lambda x: _quick_gelu(x.clamp(max=_LIMIT)), of_up=lambda x: x.clamp(-_LIMIT, _LIMIT) + 1
    ),
}
# What a formula may be made of. All are continuous, so one that agrees on the probe has no step between its points.
FORMULA_OPERATORS = "add sub rsub mul div neg pow square reciprocal sqrt exp erf tanh sigmoid relu gelu silu".split()  # noqa: SIM905
_TOLERANCE = 2.0**-26  # below f32's rounding, and wide enough for constants written to eight digits
_F64_TOLERANCE = 2.0**-50


def register_activation(name: str, function: Any, derivative: Any, definition: Callable[[Tensor], Tensor]) -> None:
    """Let products take `activation=name`, and let `convert` and the backend recognise its formula.

    `function` and `derivative` are elementwise `@triton.jit` functions of one f32 tile (f64, in an f64 product).
    `definition` is `function` in torch's operators. A name may be registered again, with the same meaning.
    """
    from triton.runtime import JITFunction, KernelInterface

    if not isinstance(name, str) or not re.fullmatch(r"[a-z]\w*", name, re.ASCII) or not name.islower():
        raise InvalidProblemError(f"name is {name!r}; it must be lower-case letters, digits and underscores")
    if name == "none" or isinstance(ACTIVATIONS_BY_NAME.get(name), ActivationKind):
        raise InvalidProblemError(f"{name} is built in; choose another name")
    for role, given in (("function", function), ("derivative", derivative)):
        if not isinstance(given, KernelInterface):
            raise InvalidProblemError(f"{role} is a {type(given).__name__}; it must be a @triton.jit function")
    with torch.inference_mode(False), torch.enable_grad():
        values = definition(probe().requires_grad_()) if callable(definition) else None
    if not isinstance(values, Tensor) or (values.shape, values.dtype) != (probe().shape, torch.float64):
        raise InvalidProblemError("definition must map a float64 tensor to one of the same shape and type")
    if not values.requires_grad:
        raise InvalidProblemError("definition must be made of operators that torch can differentiate")
    if name in ACTIVATIONS and not torch.allclose(values, ACTIVATIONS[name].forward(probe()), 1e-12, 0, True):
        raise InvalidProblemError(
            f"{name} is registered with other values, which models may rely on; choose another name"
        )
    sources = [x.cache_key if isinstance(x, JITFunction) else "interpreted" for x in (function, derivative)]
    digest = hashlib.sha256(repr((sources, values.tolist())).encode()).hexdigest()
    ACTIVATIONS_BY_NAME[name] = RegisteredActivation(name, function, derivative, definition, digest)
    ACTIVATIONS[name] = Definition(definition)
    forget_plans()


def activate(x: Tensor, activation: str | None, gated: bool) -> Tensor:
    """The result for a preactivation."""
    forward, _, _, of_up = ACTIVATIONS[activation]
    if not gated:
        return forward(x)
    gate, up = halves(x)
    return forward(gate) * (of_up(up) if of_up else up)


def through_activation(grad: Tensor, x: Tensor, activation: str | None, gated: bool, in_place: bool = False) -> Tensor:
    """The gradient of the preactivation `x`. `in_place` may write it over `x`."""
    forward, backward, _, _ = ACTIVATIONS[activation]
    # For a higher order: not every fused derivative of torch's has one itself.
    if (higher := torch.is_grad_enabled() and x.requires_grad) or backward is None:
        with torch.enable_grad():
            leaf = x if higher else x.detach().requires_grad_()
            result = activate(leaf, activation, gated)
        return torch.autograd.grad(result, leaf, grad, create_graph=torch.is_grad_enabled())[0]
    if not gated:
        return backward(grad, x, grad_input=x) if in_place else backward(grad, x)
    gate, up = halves(x)
    if not in_place:
        return torch.cat([backward(grad * up, gate), grad * forward(gate)], dim=-1)
    to_activation = grad * up
    torch.mul(grad, forward(gate), out=up)
    backward(to_activation, gate, grad_input=gate)
    return x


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
    x = probe()
    exact = {name: row.forward(x) for name, row in ACTIVATIONS.items() if not row.of_up}
    return [name for name, y in exact.items() if _agree(values, y, y.abs().maximum(x.abs().clamp(max=1)), dtype)]


def activations_with_slope(values: Tensor, dtype: torch.dtype) -> list[str]:
    """The same, for their derivatives."""
    x, names = probe(), (name for name, row in ACTIVATIONS.items() if name and not row.of_up)
    with torch.no_grad():
        exact = {name: through_activation(torch.ones_like(x), x, name, False) for name in names}
    return [name for name, y in exact.items() if _agree(values, y, y.abs().clamp(min=1), dtype)]


def _agree(values: Tensor, exact: Tensor, scale: Tensor, dtype: torch.dtype) -> bool:
    tolerance = _F64_TOLERANCE if dtype is torch.float64 else _TOLERANCE
    return bool(((values - exact).abs() <= tolerance * scale).all())
