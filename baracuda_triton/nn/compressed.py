"""Quantised layers in the compressed-tensors format, which transformers and vLLM open."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..errors import NotSupportedError
from ..problem import Format, ceil_div
from ..types import ElementKind

_LAYOUTS = {ElementKind.S8: "int-quantized", ElementKind.S4: "pack-quantized", ElementKind.FP8_E4M3: "float-quantized"}
_OFFSET = 0x88  # a nibble is stored as its value + 8: that is, with its sign bit flipped


def compress(form: Format, k: int, codes: Tensor, scale: Tensor) -> dict[str, Tensor]:
    scales = {"weight_scale": torch.atleast_2d(scale).T.contiguous()}
    if form.element is not ElementKind.S4:
        return scales | {"weight": codes}
    words = torch.nn.functional.pad(codes ^ _OFFSET, (0, -codes.shape[1] % 4)).view(torch.int32)
    return scales | {"weight_packed": words, "weight_shape": torch.tensor([len(codes), k])}


def take_compressed(state: dict[str, Any], prefix: str, form: Format, k: int) -> None:
    """Put a layer's own keys in place of those of `compress`, if the state has them."""
    stored = "weight_packed" if form.element is ElementKind.S4 else "weight"
    if prefix + stored in state and prefix + "weight_scale" in state:
        codes, scale = state.pop(prefix + stored), state.pop(prefix + "weight_scale").T
        if form.element is ElementKind.S4 and list(state.pop(prefix + "weight_shape", [k]))[-1] == k:
            codes = codes.view(torch.uint8)[:, : ceil_div(k, 2)] ^ _OFFSET
        state[prefix + "codes"] = codes
        state[prefix + "scale"] = scale.contiguous() if form.scale_block else scale.squeeze(0)


def extend_transformers() -> None:
    """Make `save_pretrained` describe our layers, or `from_pretrained` would pass over them and draw random weights.

    It changes the base class, since a layer cannot know which models hold it. Other models are saved as before.
    """
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base and not hasattr(base.save_pretrained, "writes_compressed_tensors"):
        base.save_pretrained = _compressing(base.save_pretrained)


def _compressing(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False) or not (layers := _layers_unknown_to(model)):
            return save(model, *arguments, **options)
        call = inspect.signature(save).bind(model, *arguments, **options)
        state = dict(call.arguments.get("state_dict") or model.state_dict())
        for name, layer in layers.items():
            if f"{name}.codes" in state:
                parts = compress(
                    layer.format, layer.in_features, state.pop(f"{name}.codes"), state.pop(f"{name}.scale")
                )
                state |= {f"{name}.{key}": tensor for key, tensor in parts.items()}
        # A return to the first checkpoint's keys may cut or join weights, and would miss their scales.
        call.arguments |= {"state_dict": state, "save_original_format": False}
        with _described(model.config, _description(model, layers)):
            return save(*call.args, **call.kwargs)

    save_pretrained.writes_compressed_tensors = True  # type: ignore[attr-defined]
    return save_pretrained


def _layers_unknown_to(model: Any) -> dict[str, Any]:
    """The quantised layers, unless the model's class builds them itself."""

    def layers_of(whole: Any) -> dict[str, Any]:
        named = whole.named_modules(remove_duplicate=False)
        return {name: layer for name, layer in named if isinstance(vars(layer).get("format"), Format)}

    layers = layers_of(model)
    takes_config = list(inspect.signature(type(model).__init__).parameters)[1:] == ["config"]
    if layers and takes_config and not type(model).__module__.startswith("transformers."):
        with torch.device("meta"):
            return {} if layers_of(type(model)(model.config)).keys() == layers.keys() else layers
    return layers


def _description(model: Any, layers: Mapping[str, Any]) -> dict[str, Any]:
    if getattr(model.config, "quantization_config", None):
        raise NotSupportedError("this model was quantised when it was loaded, and cannot be saved in two schemes")
    prefix = f"{model.base_model_prefix}."

    def pattern(name: str) -> str:  # the file may be opened with another head, or none
        return f"re:({re.escape(prefix)})?{re.escape(name.removeprefix(prefix))}$"

    groups: dict[Format, dict[str, Any]] = {}
    for name, layer in layers.items():
        if layer.format.element not in _LAYOUTS or layer.activation or layer.gated:
            raise NotSupportedError(f"compressed-tensors cannot describe {name}, a {layer}; save the `state_dict`")
        groups.setdefault(layer.format, _scheme(layer.format))["targets"].append(pattern(name))
    layouts = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups.values())},
        "ignore": [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)],
    }


def _scheme(form: Format) -> dict[str, Any]:
    weights = {
        "num_bits": 8 // form.element.packing,
        "type": "float" if form.element.dtype.is_floating_point else "int",
        "symmetric": True,
        "strategy": "group" if form.scale_block else "channel",
        "group_size": form.scale_block or None,
    }
    return {"targets": [], "weights": weights, "format": _LAYOUTS[form.element]}


@contextmanager
def _described(config: Any, description: dict[str, Any]) -> Iterator[None]:
    config.quantization_config = description
    try:
        yield
    finally:
        del config.quantization_config
