"""The fused linear layer, and the gated MLP made of two."""

import torch
from torch import Tensor

from ..functional import linear
from ..vocabulary.errors import InvalidProblemError
from .fused import FusedLayer

torch.fx.wrap("linear")  # a converted model can still be traced symbolically


class Linear(FusedLayer, torch.nn.Linear):
    """`activation(x @ weight.T + bias)`, with the parameters and the initialisation of `torch.nn.Linear`.

    With `gated=True` the weight's rows are [gate | up], and the result is `out_features // 2` wide.
    """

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
        return linear(input, self.weight, self.bias, **self._options())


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
    def from_linears(
        cls, gate: torch.nn.Linear, up: torch.nn.Linear, down: torch.nn.Linear, *, activation: str | None = "silu"
    ) -> "GatedMLP":
        """A gated MLP with copies of three layers' parameters."""
        layers = {"gate": gate, "up": up, "down": down}
        has_bias = gate.bias is not None
        fitting = gate.weight.shape == up.weight.shape == down.weight.T.shape
        if not fitting or any((layer.bias is not None) != has_bias for layer in layers.values()):
            found = "; ".join(f"{name} is {layer}" for name, layer in layers.items())
            raise InvalidProblemError(f"gate and up must be alike, down their reverse, and all or none biased: {found}")
        mlp = cls(gate.in_features, gate.out_features, has_bias, "meta", activation=activation)
        for name in ("weight", "bias") if has_bias else ("weight",):
            joined = torch.cat([getattr(gate, name), getattr(up, name)])
            setattr(mlp.gate_up, name, torch.nn.Parameter(joined.detach()))
            setattr(mlp.down, name, torch.nn.Parameter(getattr(down, name).detach().clone()))
        return mlp

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gate_up(x))
