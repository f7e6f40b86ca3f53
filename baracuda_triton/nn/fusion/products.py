"""What a fusion computes: a tree of layers' products. It names layers and inputs by position, and so holds neither."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional.activations import activate
from ...functional.modes import is_autocast


class Input(NamedTuple):
    position: int

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return inputs[self.position]


class Residual(NamedTuple):
    value: Input
    add: Callable[[Any, Any], Any]  # of the product and the value, as the model wrote it


class Product(NamedTuple):
    """`activation(layer(x) + residual)`, gated or not."""

    layer: int
    x: "Tree"
    residual: Residual | None = None
    activation: str | None = None
    gated: bool = False

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        layer, x = layers[self.layer], self.x.run(layers, inputs)
        c = self.residual and self.residual.value.run(layers, inputs)
        if self.residual and not _can_join(layer, x, c):
            return activate(self.residual.add(layer.forward(x), c), self.activation, self.gated)
        if (hook := vars(layer).get("_hf_hook")) is None:
            return layer.fused_product(x, c, self.activation, self.gated)
        (x,), _ = hook.pre_forward(layer, x)  # accelerate brings the weight, and the input to it
        return hook.post_forward(layer, layer.fused_product(x, c, self.activation, self.gated))

    @property
    def epilogue(self) -> list[str]:
        return [step for step in (self.residual and "residual", self.activation, self.gated and "gating") if step]


class Gate(NamedTuple):
    """The elementwise product of two layers' results."""

    left: Product
    right: Product

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return self.left.run(layers, inputs) * self.right.run(layers, inputs)


Tree = Input | Product | Gate


def products_in(tree: Tree) -> list[Product]:
    if isinstance(tree, Gate):
        return products_in(tree.left) + products_in(tree.right)
    return [*products_in(tree.x), tree] if isinstance(tree, Product) else []


def _can_join(layer: Any, x: Any, c: Any) -> bool:
    """Whether the sum has the product's own shape, strides, type and device."""
    if type(x) is not Tensor or type(c) is not Tensor or x.is_nested or c.is_nested or "_hf_hook" in vars(layer):
        return False
    if layer.batch_invariant:  # the answer can depend on the batch, and a row's rounding must not
        return False
    if is_autocast(x) and (layer.precision or x.dtype != torch.get_autocast_dtype(x.device.type)):
        return False
    alike = c.dtype == x.dtype and c.device == x.device and c.layout is x.layout is torch.strided
    return alike and c.shape == (*x.shape[:-1], layer.out_features) and c.is_contiguous()
