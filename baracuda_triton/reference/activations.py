"""Each activation and its derivative in torch's own operators: one row for each `ActivationKind`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from ..vocabulary.kinds import ActivationKind

_aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (the result's gradient, x) -> x's gradient


ACTIVATIONS: dict[ActivationKind, Activation] = {
    ActivationKind.RELU: Activation(functional.relu, lambda grad, x: _aten.threshold_backward(grad, x, 0)),
    ActivationKind.GELU: Activation(functional.gelu, lambda grad, x: _aten.gelu_backward(grad, x)),
    ActivationKind.GELU_TANH: Activation(
        lambda x: functional.gelu(x, approximate="tanh"),
        lambda grad, x: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    ActivationKind.SILU: Activation(functional.silu, lambda grad, x: _aten.silu_backward(grad, x)),
}
