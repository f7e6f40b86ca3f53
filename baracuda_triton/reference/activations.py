"""Each activation and its derivative in torch's own operators: one row for each `ActivationKind`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from ..vocabulary.kinds import ActivationKind

_aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[torch.Tensor], torch.Tensor]
    backward: Callable[..., torch.Tensor]  # (the result's gradient, x) -> x's gradient, into `grad_input=` if given


ACTIVATIONS: dict[ActivationKind, Activation] = {
    ActivationKind.RELU: Activation(functional.relu, partial(_aten.threshold_backward, threshold=0)),
    ActivationKind.GELU: Activation(functional.gelu, _aten.gelu_backward),
    ActivationKind.GELU_TANH: Activation(
        partial(functional.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
    ),
    ActivationKind.SILU: Activation(functional.silu, _aten.silu_backward),
}
