"""What every layer shares, the fused linear layer, and the gated MLP made of two."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError, NotSupportedError
from ..functional import gemm, linear
from ..functional.activations import activate
from ..functional.arguments import Fields, checked_activation
from ..functional.layers import Down, multiply_layers
from ..problem.description import check_activation, check_gating
from .watchers import is_unwatched, sees_every_module

LAYER_OPTIONS = ("activation", "gated", "precision", "batch_invariant")
torch.fx.wrap("apply_layer")  # a converted model can still be traced symbolically


class FusedLayer(torch.nn.Module):
    """A layer of one product. The options' defaults are on the class, so a converted `nn.Linear` has them too."""

    bias: Any  # a Parameter, or None
    in_features: int
    out_features: int  # rows of the weight: a gated layer returns half as many columns
    activation: str | None = None
    gated: bool = False
    precision: str | None = None
    batch_invariant: bool = False

    def _set_options(self, activation: str | None, gated: bool, batch_invariant: bool) -> None:
        self.activation = checked_activation(activation)
        check_activation(self.activation, gated)
        check_gating(gated, self.out_features, "out_features")
        self.gated = gated
        self.batch_invariant = batch_invariant

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LAYER_OPTIONS}

    def as_part(self, activation: str | None, gated: bool) -> tuple[Fields, Fields] | None:
        """Its tensors and its options, if it can share a launch or an autograd node with others."""
        own, transposed = self._parameters, not isinstance(self, Conv1D)
        if "weight" not in own or "bias" not in own or self.batch_invariant or "_hf_hook" in self.__dict__:
            return None
        return (own["weight"], own["bias"], None), (
            0,
            None,
            None,
            transposed,
            activation,
            gated,
            None,
            self.precision,
            False,
        )

    def extra_repr(self) -> str:
        chosen = "".join(f", {name}={value}" for name, value in self._options().items() if value)
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}{chosen}"


class Linear(FusedLayer, torch.nn.Linear):
    """`activation(x @ weight.T + bias)`, with the parameters and the initialisation of `torch.nn.Linear`.

    With `gated=True` the weight's rows are [gate | up], and the result is `out_features // 2` wide. Only a layer with
    neither is also a `torch.nn.Linear`: tools such as peft add to the result of one, or replace it.
    """

    reset_parameters = torch.nn.Linear.reset_parameters  # `nonlinear_class` does not inherit it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_options(activation, gated, batch_invariant)

    def forward(self, input: Tensor) -> Tensor:
        return self.fused_product(input, None, self.activation, self.gated)

    def fused_product(self, x: Tensor, c: Tensor | None, activation: str | None, gated: bool) -> Tensor:
        """The layer with another epilogue."""
        return apply_layer(x, self.weight, self.bias, activation, gated, self.batch_invariant, self.precision, c)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("activation", "gated"):
            self._choose_class()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_class()

    def _choose_class(self) -> None:
        if (self.activation or self.gated) and torch.nn.Linear in type(self).__mro__:
            self.__class__ = nonlinear_class(type(self))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def nonlinear_class(plain: Any) -> type[Any]:
    """A subclass that has all of a layer's ancestors but `torch.nn.Linear`."""

    class WithoutTorchLinear(type(plain)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            return [base for base in super().mro() if base is not torch.nn.Linear]

        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return plain(*arguments, **options)

    def reduce(layer: Linear, protocol: int) -> tuple[Any, ...]:
        return blank_layer, (plain,), layer.__getstate__()

    return WithoutTorchLinear(plain.__name__, (plain,), {"__reduce_ex__": reduce, "__module__": plain.__module__})


def blank_layer(plain: type[Linear]) -> Linear:
    """Pickles of fused layers name this function."""
    return plain.__new__(plain)


torch.serialization.add_safe_globals([blank_layer])


class Conv1D(FusedLayer):
    """What transformers' `Conv1D` becomes: a linear layer whose weight is K x N."""

    weight: Tensor
    nx: int
    nf: int
    in_features = property(lambda self: self.nx)
    out_features = property(lambda self: self.nf)

    def fused_product(self, x: Tensor, c: Tensor | None, activation: str | None, gated: bool) -> Tensor:
        return apply_layer(x, self.weight, self.bias, activation, gated, self.batch_invariant, self.precision, c, True)


_FORWARDS = {"input": Linear.forward}


def forward_taking(name: str) -> Callable[..., Tensor]:
    """`Linear.forward`, for a class whose callers know its argument by another name."""
    code = Linear.forward.__code__.replace(co_varnames=("self", name))
    return _FORWARDS.setdefault(name, FunctionType(code, globals()))


def is_our_forward(forward: Any) -> bool:
    """Whether it is `fused_product` with the layer's own options."""
    return forward in _FORWARDS.values()


def apply_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    batch_invariant: bool,
    precision: str | None = None,
    c: Tensor | None = None,
    k_by_n: bool = False,
) -> Tensor:
    """`linear`, for all that `torch.nn.Linear` takes."""
    if not (_is_foreign(x) or _is_foreign(weight)):
        return (gemm if k_by_n else linear)(
            x,
            weight,
            c=c,
            bias=bias,
            activation=activation,
            gated=gated,
            precision=precision,
            batch_invariant=batch_invariant,
        )
    if batch_invariant:
        raise NotSupportedError("batch_invariant is not supported for sparse or complex tensors, or subclasses")
    result = torch.nn.functional.linear(x, weight.mT if k_by_n else weight, bias)
    return activate(result if c is None else result + c, activation, gated)


def run_together(x: Any, layers: Sequence[Any], activation: str | None, gated: bool, down: Any = None) -> Any:
    """`multiply_layers`, for modules. `down` is the layer that ends an MLP, and its residual or None."""
    if type(x) is not Tensor or _is_foreign(x):
        return None
    found, last = [layer.as_part(activation, gated) for layer in layers], down and down[0].as_part(None, False)
    if None in found or (down and not last) or any(each[1] != found[0][1] for each in found):
        return None
    return multiply_layers(x, [part for part, _ in found], found[0][1], last and Down(last[0], last[1], down[1]))


def _is_foreign(x: Tensor) -> bool:
    """Whether its product is not one of dense real matrices: it is sparse, complex, or has one of its own."""
    if type(x) is Tensor or type(x) is torch.nn.Parameter:
        return not (x.layout is torch.strided and x.is_floating_point())
    if not isinstance(x, Tensor) or x.is_nested or hasattr(x, "device_mesh"):
        return False
    return hasattr(x, "__tensor_flatten__")  # it wraps other tensors, as a quantised weight does


def options_of(name: str, layer: torch.nn.Module) -> dict[str, Any]:
    """The options of a layer that is to be copied, which must compute nothing beyond them."""
    if isinstance(layer, FusedLayer) and not isinstance(layer, Conv1D) and is_our_forward(type(layer).forward):
        return layer._options()
    if type(layer).forward is not torch.nn.Linear.forward:
        raise InvalidProblemError(f"{name} is a {type(layer).__name__} with its own forward, which a copy would lose")
    return {}


class GatedMLP(torch.nn.Module):
    """`down(activation(gate(x)) * up(x))` in two products: SwiGLU by default, GeGLU with `activation="gelu"`."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = "silu",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.gate_up = Linear(
            features,
            2 * hidden_features,
            bias,
            device,
            dtype,
            activation=activation,
            gated=True,
            batch_invariant=batch_invariant,
        )
        self.down = Linear(hidden_features, features, bias, device, dtype, batch_invariant=batch_invariant)

    @classmethod
    @torch.enable_grad()  # a parametrised weight shows only so whether it is frozen
    def from_linears(
        cls, gate: torch.nn.Linear, up: torch.nn.Linear, down: torch.nn.Linear, *, activation: str | None = "silu"
    ) -> "GatedMLP":
        """A gated MLP with copies of three layers' parameters, frozen where those are."""
        layers = {"gate": gate, "up": up, "down": down}
        options = {name: options_of(name, layer) for name, layer in layers.items()}
        for name in (name for name in layers if options[name].get("activation") or options[name].get("gated")):
            raise InvalidProblemError(f"{name} is {layers[name]}; it must have no activation or gating of its own")
        has_bias = gate.bias is not None
        fitting = gate.weight.shape == up.weight.shape == down.weight.T.shape
        if not fitting or any((layer.bias is not None) != has_bias for layer in layers.values()):
            found = "; ".join(f"{name} is {layer}" for name, layer in layers.items())
            raise InvalidProblemError(f"gate and up must be alike, down their reverse, and all or none biased: {found}")
        invariant = any(chosen.get("batch_invariant") for chosen in options.values())
        mlp = cls(
            gate.in_features, gate.out_features, has_bias, "meta", activation=activation, batch_invariant=invariant
        )
        mlp.gate_up.precision, mlp.down.precision = (options[name].get("precision") for name in ("gate", "down"))
        for name in ("weight", "bias") if has_bias else ("weight",):
            first, second, last = (getattr(layer, name) for layer in layers.values())
            if first.requires_grad != second.requires_grad:
                raise InvalidProblemError(f"gate and up become one {name}, so both must be frozen or neither")
            setattr(mlp.gate_up, name, torch.nn.Parameter(torch.cat([first, second]).detach(), first.requires_grad))
            setattr(mlp.down, name, torch.nn.Parameter(last.detach().clone(), last.requires_grad))
        return mlp.train(gate.training)

    def forward(self, x: Tensor) -> Tensor:
        first, down = self.gate_up, self.down
        if torch.is_grad_enabled() and not sees_every_module() and all(map(_runs_alone, (first, down))):
            plain = not (down.activation or down.gated) and (first.activation or first.gated)
            if plain and (result := run_together(x, [first], first.activation, first.gated, (down, None))) is not None:
                return result
        return down(first(x))


def _runs_alone(layer: Any) -> bool:
    return is_our_forward(getattr(type(layer), "forward", None)) and is_unwatched(layer)
