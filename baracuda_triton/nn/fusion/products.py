"""What a fusion computes: a tree of layers' products. It names layers and inputs by position, and so holds neither."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional.activations import activate
from ...functional.modes import is_autocast
from ..linear import run_together


class Input(NamedTuple):
    position: int

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return inputs[self.position]


class Residual(NamedTuple):
    value: Input
    add: Callable[[Any, Any], Any]  # of the product and the value, as the model wrote it


class Opening(NamedTuple):
    """Layers of one input, with their activation."""

    x: Any
    layers: Sequence[Any]
    activation: str | None
    gated: bool

    def run(self, down: Any = None) -> Any:
        return run_together(self.x, self.layers, self.activation, self.gated, down)


class Product(NamedTuple):
    """`activation(layer(x) + residual)`, gated or not."""

    layer: int
    x: "Tree"
    residual: Residual | None = None
    activation: str | None = None
    gated: bool = False

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        layer, c = layers[self.layer], self.residual and self.residual.value.run(layers, inputs)
        if torch.is_grad_enabled() and self.ends_an_mlp and (opening := self.x.opening(layers, inputs)):  # type: ignore[union-attr]
            joins = self.residual and _can_join(layer, opening.x, c, is_cast=True)
            if (result := opening.run((layer, c if joins else None))) is not None:
                return self.residual.add(result, c) if self.residual and not joins else result
        x = self.x.run(layers, inputs)
        if self.residual and not _can_join(layer, x, c):
            return activate(self.residual.add(layer.forward(x), c), self.activation, self.gated)
        if (hook := vars(layer).get("_hf_hook")) is None:
            return layer.fused_product(x, c, self.activation, self.gated)
        (x,), _ = hook.pre_forward(layer, x)  # accelerate brings the weight, and the input to it
        return hook.post_forward(layer, layer.fused_product(x, c, self.activation, self.gated))

    def opening(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Opening | None:
        if self.residual or not isinstance(self.x, Input):
            return None
        return Opening(inputs[self.x.position], [layers[self.layer]], self.activation, self.gated)

    @property
    def ends_an_mlp(self) -> bool:
        opens = isinstance(self.x, Gate) or (isinstance(self.x, Product) and (self.x.activation or self.x.gated))
        return bool(opens) and not (self.activation or self.gated)

    @property
    def epilogue(self) -> list[str]:
        return [step for step in (self.residual and "residual", self.activation, self.gated and "gating") if step]


class Gate(NamedTuple):
    """The elementwise product of two layers' results."""

    left: Product
    right: Product

    def run(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        opening = self.opening(layers, inputs)
        result = opening and opening.run()
        return self.left.run(layers, inputs) * self.right.run(layers, inputs) if result is None else result

    def opening(self, layers: Sequence[Any], inputs: Sequence[Any]) -> Opening | None:
        gate, up = (x.opening(layers, inputs) for x in (self[::-1] if self.right.activation else self))
        if not (gate and up and gate.x is up.x) or gate.gated or up.gated or up.activation:
            return None
        return Opening(gate.x, [*gate.layers, *up.layers], gate.activation, True)


class Siblings:
    """Every layer's result for one input."""

    @staticmethod
    def run(layers: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return run_together(inputs[0], layers, None, False) or [layer.forward(inputs[0]) for layer in layers]


Tree = Input | Product | Gate


def products_in(tree: Tree) -> list[Product]:
    if isinstance(tree, Gate):
        return products_in(tree.left) + products_in(tree.right)
    return [*products_in(tree.x), tree] if isinstance(tree, Product) else []


def epilogues_in(tree: Tree) -> list[tuple[int, list[str]]]:
    """By layer."""
    if isinstance(tree, Gate):
        return [(layer, steps + ["gating"] * (layer == x.layer)) for x in tree for layer, steps in epilogues_in(x)]
    return [*epilogues_in(tree.x), (tree.layer, tree.epilogue)] if isinstance(tree, Product) else []


def _can_join(layer: Any, x: Any, c: Any, is_cast: bool = False) -> bool:
    """Whether the sum has the product's own shape, strides, type and device. With `is_cast`, the layer takes an earlier
    one's result for x."""
    if type(x) is not Tensor or type(c) is not Tensor or x.is_nested or c.is_nested or "_hf_hook" in vars(layer):
        return False
    if layer.batch_invariant:  # the answer can depend on the batch, and a row's rounding must not
        return False
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
    if is_autocast(x) and (layer.precision or not (is_cast or x.dtype == dtype)):
        return False
    alike = c.dtype == dtype and c.device == x.device and c.layout is x.layout is torch.strided
    return alike and c.shape == (*x.shape[:-1], layer.out_features) and c.is_contiguous()
