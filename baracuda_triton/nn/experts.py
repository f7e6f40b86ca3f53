"""A mixture of experts: one launch for each layer of all the experts together."""

import torch
from torch import Tensor

from ..errors import InvalidProblemError
from ..functional import grouped_gemm
from ..functional.modes import autocast
from .linear import FusedLayer


class GroupedLinear(FusedLayer):
    """One linear layer for each group of rows. `weight` is (groups, out_features, in_features)."""

    def __init__(
        self,
        groups: int,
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
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self._set_options(activation, gated, batch_invariant)
        self.weight = torch.nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(groups, out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` does."""
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, offs: Tensor) -> Tensor:
        """`x` is (rows, in_features), sorted by group, and `offs` holds the groups' cumulative ends as int32."""
        x, weight = autocast((x, self.weight), None)  # the cast of a view would not be shared between calls
        return grouped_gemm(x, weight.mT, offs, bias=self.bias, **self._options())

    def extra_repr(self) -> str:
        return f"groups={self.groups}, {super().extra_repr()}"


class GroupedExperts(torch.nn.Module):
    """`experts` two-layer MLPs, gated by default. Nothing here waits for the GPU, so a step can be graph-captured."""

    def __init__(
        self,
        experts: int,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = "silu",
        gated: bool = True,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.experts = experts
        self.up = GroupedLinear(
            experts,
            features,
            2 * hidden_features if gated else hidden_features,
            bias,
            device,
            dtype,
            activation=activation,
            gated=gated,
            batch_invariant=batch_invariant,
        )
        self.down = GroupedLinear(
            experts, hidden_features, features, bias, device, dtype, batch_invariant=batch_invariant
        )

    def forward(self, x: Tensor, offs: Tensor) -> Tensor:
        """`x` is (rows, features), sorted by expert, and `offs` holds the experts' cumulative ends as int32."""
        return self.down(self.up(x, offs), offs)

    def mix(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Send each token of `x` (..., features) to the experts in `choices` (..., k), and sum them by `weights`.

        A choice that names no expert, such as -1, adds nothing, whatever its weight.
        """
        if choices.shape != weights.shape or choices.shape[:-1] != x.shape[:-1] or choices.dim() != x.dim():
            shapes = f"x is {tuple(x.shape)}, choices {tuple(choices.shape)} and weights {tuple(weights.shape)}"
            raise InvalidProblemError(f"{shapes}: they must be (..., features), (..., k) and (..., k)")
        if choices.is_floating_point():
            raise InvalidProblemError(f"choices is {choices.dtype} and must hold the experts' indices as integers")
        # Rows past the last offset come out as zeros, so that is where choices of no expert are sorted to.
        choices = choices.long()
        named = (choices >= 0) & (choices < self.experts)
        ranked, order = choices.where(named, self.experts).flatten().sort(stable=True)
        offs = torch.searchsorted(ranked, torch.arange(self.experts, device=x.device), right=True, out_int32=True)
        rows = self(x.reshape(-1, x.shape[-1])[order // choices.shape[-1]], offs)
        by_token = torch.empty_like(rows).index_copy(0, order, rows).view(*choices.shape, rows.shape[-1])
        return (by_token * weights.where(named, 0).unsqueeze(-1)).sum(-2).to(rows.dtype)
