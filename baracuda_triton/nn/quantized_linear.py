"""A linear layer whose weight stays in 8 or 4 bits until it is in the kernel's registers."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ..functional import linear
from ..functional.arguments import stored
from ..functional.modes import is_autocast
from ..packing import Packed
from ..problem import Format
from ..types import ElementKind
from .compressed import extend_transformers, take_compressed
from .dequantized import DequantizedWeight, refuse_write
from .linear import FusedLayer, Linear, options_of
from .quantizer import QuantizedWeight, format_named, quantize, scale_shape

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class QuantizedLinear(FusedLayer):
    """`Linear` with a frozen, quantised weight. Its state is `codes`, `scale` and `bias`.

    A new layer's weight is zero: fill it by `load_state_dict`, or start with `from_linear`.
    """

    codes: Tensor
    scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kind: ElementKind | str = "s8",
        group_size: int | None = None,
        activation: str | None = None,
        gated: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._set_options(activation, gated, batch_invariant)
        form, like = format_named(kind, group_size), torch.empty(0, device=device, dtype=dtype)
        self._hold(form, *_zeros(form, out_features, in_features, like.device), like.dtype)
        self.register_parameter("bias", torch.nn.Parameter(like.new_zeros(out_features)) if bias else None)

    @classmethod
    def from_linear(
        cls, layer: torch.nn.Linear, kind: ElementKind | str = "s8", *, group_size: int | None = None
    ) -> Self:
        """A quantised copy of a layer, fused or not."""
        options = {name: value for name, value in options_of("layer", layer).items() if name != "precision"}
        quantized = cls(
            layer.in_features, layer.out_features, False, "meta", kind=kind, group_size=group_size, **options
        )
        quantized._hold(quantized.format, *_quantized(layer.weight, quantized.format), layer.weight.dtype)
        quantized.bias = copy.deepcopy(layer.bias)
        return quantized.train(layer.training)

    @property
    def quantized_weight(self) -> QuantizedWeight:
        return QuantizedWeight(self._values(), self.scale)

    @property
    def weight(self) -> Tensor:
        """For models that look at their layers' weights."""
        dequantize = functools.partial(self.quantized_weight.dequantize, self._float_type)
        if torch.compiler.is_compiling():  # it drops what is not used
            return dequantize()
        like = torch.empty(self.out_features, self.in_features, dtype=self._float_type, device="meta")
        return DequantizedWeight(dequantize, like, self.codes.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        extend_transformers()

    forward = Linear.forward

    def fused_product(self, input: Tensor, c: Tensor | None, activation: str | None, gated: bool) -> Tensor:
        if input.layout in _SPARSE:
            input = input.to_dense()
        options: Any = {"c": c, "activation": activation, "gated": gated, "batch_invariant": self.batch_invariant}
        apply: Any = functools.partial(linear, weight=self._values(), bias=self.bias, scale_b=self.scale, **options)
        # Weight-only products take 16-bit activations, which autocast provides if it is on.
        if input.dtype is not torch.float32 or is_autocast(input):
            return apply(input)
        if not torch.compiler.is_exporting():
            return apply(input.bfloat16(), out_dtype=torch.float32)
        empty = input.new_empty(0, 0)  # its product has autocast's type, if the program is run under that
        narrow = input.type_as(input.new_empty(0, dtype=torch.bfloat16))  # `to` would assert the input's type
        return apply(narrow, out_dtype=torch.float32).type_as(empty @ empty)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format}"

    def _values(self) -> Tensor | Packed:
        kind = self.format.element
        return Packed(self.codes, kind, -1, self.in_features) if kind is ElementKind.S4 else self.codes

    def _hold(self, form: Format, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.format, self._float_type = form, dtype
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)
        extend_transformers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to(dtype)` would round the scales and widen fp8 codes, so those two only follow the device."""

        def apply(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            fixed = tensor is self.codes or tensor is self.scale
            return tensor.to(result.device) if fixed and result.dtype != tensor.dtype else result

        self._float_type = fn(self.scale.new_empty(0, dtype=self._float_type)).dtype
        return super()._apply(apply, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loading casts silently, which would turn codes of another kind into nonsense."""
        errors = rest[-1]
        take_compressed(state_dict, prefix, self.format, self.in_features)
        if prefix + "weight" in state_dict:  # without `strict`, it would be dropped in silence
            errors.append(f"{prefix}weight cannot be loaded into a layer that holds {self.format}: load, then quantise")
        codes = state_dict.get(prefix + "codes", self.codes)
        if codes.dtype != self.codes.dtype:
            errors.append(f"{prefix}codes is {codes.dtype}, but this layer holds {self.format} as {self.codes.dtype}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def quantize_in_place(layer: torch.nn.Linear, form: Format) -> None:
    """Make the same object a `QuantizedLinear`, so that its hooks, its bias and every reference to it stay."""
    dtype, parts = layer.weight.dtype, _quantized(layer.weight, form)
    del layer.weight
    layer.__class__ = QuantizedLinear  # type: ignore[assignment]
    assert isinstance(layer, QuantizedLinear)
    layer._hold(form, *parts, dtype)


def _quantized(weight: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """Codes and scales. A weight on the meta device has no values: its layer is about to be loaded."""
    if weight.is_meta:
        return _zeros(form, weight.shape[0], weight.shape[1], weight.device)
    values, scale = quantize(weight, form.element, group_size=form.scale_block)
    return stored(values), scale


def _zeros(form: Format, n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    scale = torch.ones(scale_shape(form, n, k), dtype=form.scale_dtype, device=device)
    return torch.zeros(n, -(-k // form.element.packing), dtype=form.element.dtype, device=device), scale
