"""What every layer here shares: the options that it hands to its product."""

from typing import Any

import torch

from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.kinds import ActivationKind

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
        known = [str(kind) for kind in ActivationKind]
        if activation is not None and str(activation) not in known:
            raise InvalidProblemError(f"activation is {activation!r} and must be None or one of {', '.join(known)}")
        if gated and self.out_features % 2:
            raise InvalidProblemError(f"out_features is {self.out_features} and must be even to hold [gate | up]")
        self.activation = None if activation is None else str(activation)
        self.gated = gated
        self.batch_invariant = batch_invariant

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}

    def extra_repr(self) -> str:
        chosen = "".join(f", {name}={value}" for name, value in self._options().items() if value)
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}{chosen}"
