"""Converting a model's linear layers in place.

A layer changes its class and stays the same object, so its parameters, its hooks and whatever refers to it stay too.
"""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from ..errors import InvalidProblemError
from ..problem import Format
from ..types import ElementKind
from .linear import LAYER_OPTIONS, Linear, nonlinear_class
from .quantized_linear import quantize_in_place
from .quantizer import format_named

_LAYERS: Any = (torch.nn.Linear, Linear)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclasses.dataclass
class ConversionReport:
    """What `convert` did. Each linear layer of the model is in exactly one of these, under its name."""

    converted: dict[str, str] = dataclasses.field(default_factory=dict)  # why it is not quantised, if that was asked
    quantized: dict[str, str] = dataclasses.field(default_factory=dict)  # its format
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # why it is untouched

    def __str__(self) -> str:
        from tabulate import tabulate  # slow to import

        outcomes = dataclasses.asdict(self)
        rows = [(name or "(the model)", what, why) for what, layers in outcomes.items() for name, why in layers.items()]
        totals = ", ".join(f"{len(layers)} {what}" for what, layers in outcomes.items())
        return f"{tabulate(rows, tablefmt='plain', disable_numparse=True)}\n{totals}".strip()


def convert(
    model: torch.nn.Module,
    *,
    quantize: ElementKind | str | None = None,
    group_size: int | None = None,
    exclude: str | Iterable[str] = (),
) -> ConversionReport:
    """Make the model's `nn.Linear` layers run on this library, in place, and report on each.

    `quantize` and `group_size` are the `kind` and `group_size` of `nn.quantize`. `exclude` holds names of layers
    to leave alone, with shell wildcards.
    """
    if quantize is None and group_size is not None:
        raise InvalidProblemError(f"group_size = {group_size} needs quantize to be set")
    form = None if quantize is None else format_named(quantize, group_size)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, _LAYERS)}
    excluded = _matching(layers, [exclude] if isinstance(exclude, str) else exclude)
    owners = collections.Counter(id(tensor) for module in model.modules() for tensor in module._parameters.values())
    report = ConversionReport()
    for name, layer in layers.items():
        if obstacle := "it is excluded" if name in excluded else _why_not_convert(layer):
            report.skipped[name] = obstacle
            continue
        obstacle = _try_quantizing(layer, form, owners) if form else ""
        if form and not obstacle:
            report.quantized[name] = str(form)
        elif isinstance(layer, Linear):
            report.skipped[name] = "it is fused already" + (obstacle and f"; not quantised: {obstacle}")
        else:
            layer.__class__ = _fused_class_of(layer)
            report.converted[name] = obstacle and f"not quantised: {obstacle}"
    return report


def _matching(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    matches = {pattern: fnmatch.filter(names, pattern) for pattern in patterns}
    if unused := [pattern for pattern, found in matches.items() if not found]:
        raise InvalidProblemError(f"exclude has {unused}, which match the name of no linear layer in the model")
    return set().union(*matches.values())


def _why_not_convert(layer: torch.nn.Linear) -> str:
    if "forward" in vars(layer) or type(layer).forward not in (torch.nn.Linear.forward, Linear.forward):
        return f"this {type(layer).__name__} has its own forward"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "MultiheadAttention uses its weight without calling it"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy: run the model once first"
    if not isinstance(layer, Linear) and (taken := [name for name in LAYER_OPTIONS if hasattr(layer, name)]):
        return f"it has its own attribute {taken[0]!r}"
    # Reading `layer.weight` would run a parametrisation, and some of those have side effects.
    for parameter in layer.parameters(recurse=parametrize.is_parametrized(layer)):
        if type(parameter) not in (torch.nn.Parameter, torch.Tensor):
            return f"it holds a {type(parameter).__name__}"
        if parameter.dtype not in _FLOATS:
            return f"it holds {parameter.dtype}"
    return ""


def _try_quantizing(layer: torch.nn.Linear, form: Format, owners: collections.Counter[int]) -> str:
    """Quantise the layer, or leave it as it is and say why."""
    if parametrize.is_parametrized(layer) or "weight" not in layer._parameters:
        return "it is parametrised"
    if type(layer) not in (torch.nn.Linear, Linear, nonlinear_class(Linear)):
        return f"it is a {type(layer).__name__}"
    if owners[id(layer.weight)] > 1:
        return "its weight is tied to another"
    if layer.weight.dtype == torch.float64:
        return "it holds torch.float64"
    try:
        quantize_in_place(layer, form)
    except InvalidProblemError as error:
        return str(error)
    return ""


def _fused_class_of(layer: torch.nn.Linear) -> type[Any]:
    fused = _fused_class(parametrize.type_before_parametrizations(layer))
    if not parametrize.is_parametrized(layer):
        return fused
    # torch keeps the parametrised tensors as properties of a class of their own, whose base it restores on removal.
    return type(type(layer).__name__, (fused,), dict(vars(type(layer))))


@functools.lru_cache(maxsize=256)
def _fused_class(original: type[torch.nn.Linear]) -> type[Any]:
    """A subclass keeps its methods, and inherits the fused `forward`."""
    if original is torch.nn.Linear:
        return Linear

    def reduce(layer: Linear, protocol: int) -> tuple[Any, ...]:  # pickle cannot find the new class by name
        return _blank_layer, (original,), layer.__getstate__()

    return type(original.__name__, (original, Linear), {"__reduce_ex__": reduce})


def _blank_layer(original: type[torch.nn.Linear]) -> Linear:
    return object.__new__(_fused_class(original))  # type: ignore[arg-type]
