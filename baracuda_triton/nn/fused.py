"""What every layer here shares: the options that it hands to its product."""

from typing import Any

import torch

from ..functional.arguments import checked_activation
from ..vocabulary.errors import InvalidProblemError

OPTIONS = ("activation", "gated", "batch_invariant")


class FusedLayer(torch.nn.Module):
    """A layer of one product. The options' defaults are on the class, so a converted `nn.Linear` has them too."""

    bias: Any  # a Parameter, or None
    in_features: int
    out_features: int  # rows of the weight: a gated layer returns half as many columns
    activation: str | None = None
    gated: bool = False
    batch_invariant: bool = False

    def _set_options(self, activation: str | None, gated: bool, batch_invariant: bool) -> None:
        self.activation = checked_activation(activation)
        if gated and self.out_features % 2:
            raise InvalidProblemError(f"out_features is {self.out_features} and must be even to hold [gate | up]")
        self.gated = gated
        self.batch_invariant = batch_invariant

    def _options(self) -> dict[str, Any]:
        return {"activation": self.activation, "gated": self.gated, "batch_invariant": self.batch_invariant}

    def extra_repr(self) -> str:
        chosen = "".join(f", {name}={value}" for name, value in self._options().items() if value)
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}{chosen}"
