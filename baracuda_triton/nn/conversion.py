"""Converting a model in place: first its linear layers, and then the modules that call them.

Each changes its class and stays the same object, so its parameters, its hooks and whatever refers to it stay too.
"""

import collections
import fnmatch
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from ..errors import InvalidProblemError
from ..functional.arguments import checked_precision
from ..functional.meta import FLOATS
from ..problem import Format
from ..types import ElementKind
from .fusion import change_class, fuse, is_affine
from .linear import LAYER_OPTIONS, Conv1D, FusedLayer, Linear, forward_taking, is_our_forward, nonlinear_class
from .quantized_linear import quantize_in_place
from .quantizer import format_named
from .report import ConversionReport
from .watchers import bound_forward

_STOCK_MODULES = ("torch.nn.modules.linear", "transformers.pytorch_utils")
_EXCLUDED = "it is excluded"
_OTHER_USES = {
    torch.nn.Embedding: "it is looked up, not multiplied",
    torch.nn.EmbeddingBag: "it is looked up, not multiplied",
    torch.nn.modules.conv._ConvNd: "it is a convolution's",
}


def convert(
    model: Module,
    *,
    quantize: ElementKind | str | None = None,
    group_size: int | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    exclude: str | Iterable[str] = (),
) -> ConversionReport:
    """Make the model's linear layers run on this library, with the activations and residuals that follow them.

    `quantize` and `group_size` are the `kind` and `group_size` of `nn.quantize`; `precision` and `batch_invariant`
    are `gemm`'s. `exclude` names layers to leave alone, or their parents: in full or by the last parts of the name,
    with shell wildcards.
    """
    if quantize is None and group_size is not None:
        raise InvalidProblemError(f"group_size = {group_size} needs quantize to be set")
    form = None if quantize is None else format_named(quantize, group_size)
    options = {"precision": checked_precision(precision), "batch_invariant": bool(batch_invariant)}
    modules = dict(model.named_modules())
    excluded = _excluded(model, [exclude] if isinstance(exclude, str) else list(exclude))
    unquantized = _kept_from_quantizing(model)
    report = ConversionReport()
    for name, module in modules.items():
        if _is_linear(module):
            obstacle = _EXCLUDED if module in excluded else _why_not_convert(module)
            outcome, remark = ("skipped", obstacle) if obstacle else _convert_layer(module, form, unquantized)
            getattr(report, outcome)[name] = remark
        if isinstance(module, FusedLayer) and module not in excluded:
            vars(module).update((option, value) for option, value in options.items() if value)
    _fuse_modules({name: module for name, module in modules.items() if module not in excluded}, report)
    _note_bypasses(modules, report)
    report.left = _other_matrices(modules, excluded)
    return report


def _is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | Linear) or _is_conv1d(type(module))


def _is_conv1d(cls: type) -> bool:
    return any((base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D") for base in cls.__mro__)


def _excluded(model: Module, patterns: list[str]) -> set[Module]:
    """A module that has several names is excluded by any. A pattern that matches a whole name means no other."""
    modules, excluded = dict(model.named_modules(remove_duplicate=False)), set[Module]()
    for pattern in patterns:
        names = fnmatch.filter(modules, pattern) or fnmatch.filter(modules, f"*.{pattern}")
        if not names:
            raise InvalidProblemError(f"exclude has {pattern!r}, which matches the name of no module in the model")
        excluded.update(inner for name in names if name for inner in modules[name].modules())
        excluded.update(modules[name] for name in names)
    return excluded


def _why_not_convert(layer: Any) -> str:
    forward = type(layer).forward
    is_stock = getattr(forward, "__globals__", {}).get("__name__") in _STOCK_MODULES  # a patch comes from elsewhere
    if "forward" in vars(layer) and not bound_forward(layer):
        return f"this {type(layer).__name__} object has its own forward"
    if not (is_stock or is_our_forward(forward) or (isinstance(layer, torch.nn.Linear) and is_affine(layer))):
        return f"this {type(layer).__name__} has its own forward, which is not a linear layer's"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "MultiheadAttention uses its weight without calling it"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy: run the model once first"
    if not isinstance(layer, FusedLayer) and (taken := [name for name in LAYER_OPTIONS if hasattr(layer, name)]):
        return f"it has its own attribute {taken[0]!r}"
    # Reading `layer.weight` would run a parametrisation, and some of those have side effects.
    for parameter in layer.parameters(recurse=parametrize.is_parametrized(layer)):
        if type(parameter) not in (torch.nn.Parameter, torch.Tensor):
            return f"it holds a {type(parameter).__name__}"
        if parameter.dtype not in FLOATS:
            return f"it holds {parameter.dtype}"
    return ""


def _kept_from_quantizing(model: Module) -> dict[int, str]:
    """The weights that other parts of the model need as they are, by their ids."""
    owners = collections.Counter(id(x) for module in model.modules() for x in module._parameters.values())
    kept = {key: "its weight is tied to another" for key, count in owners.items() if count > 1}
    for module in model.modules():
        adapters = [getattr(module, name, None) for name in getattr(type(module), "adapter_layer_names", ())]
        weights = [x for adapter in adapters if isinstance(adapter, Module) for x in adapter.parameters()]
        weights += [x for x in module.parameters() if x.requires_grad] if _is_peft_model(module) else []
        kept |= dict.fromkeys(map(id, weights), "peft trains it")
    return kept


def _is_peft_model(module: Module) -> bool:
    return "peft_config" in vars(module) or "_peft_config" in vars(module)


def _convert_layer(layer: Any, form: Format | None, unquantized: dict[int, str]) -> tuple[str, str]:
    """The field of the report that it goes in, and its remark there."""
    obstacle = _try_quantizing(layer, form, unquantized) if form else ""
    if form and not obstacle:
        return "quantized", str(form)
    if isinstance(layer, FusedLayer):
        return "skipped", "it is fused already" + (obstacle and f"; not quantised: {obstacle}")
    change_class(layer, _fused_class_of(layer))
    return "converted", obstacle and f"not quantised: {obstacle}"


def _try_quantizing(layer: torch.nn.Linear, form: Format, unquantized: dict[int, str]) -> str:
    """Quantise the layer, or leave it as it is and say why."""
    if parametrize.is_parametrized(layer) or "weight" not in layer._parameters:
        return "it is parametrised"
    if "forward" in vars(layer):
        return "it has accelerate's hook"
    if type(layer) not in (torch.nn.Linear, Linear, nonlinear_class(Linear)):
        return f"it is a {type(layer).__name__}"
    if id(layer.weight) in unquantized:
        return unquantized[id(layer.weight)]
    if layer.weight.dtype == torch.float64:
        return "it holds torch.float64"
    try:
        quantize_in_place(layer, form)
    except InvalidProblemError as error:
        return str(error)
    return ""


def _fuse_modules(modules: dict[str, Module], report: ConversionReport) -> None:
    steps: dict[Module, list[str]] = collections.defaultdict(list)
    for name, module in modules.items():
        epilogues, obstacle = fuse(module)
        if obstacle:
            report.unsearched[name] = obstacle
        for layer, epilogue in epilogues:
            steps[layer] += epilogue
    report.fused = {name: ", ".join(dict.fromkeys(steps[layer])) for name, layer in modules.items() if steps[layer]}


def _note_bypasses(modules: dict[str, Module], report: ConversionReport) -> None:
    for name in report.converted:
        parent = modules.get(name.rpartition(".")[0])
        if isinstance(parent, torch.nn.TransformerEncoderLayer) and parent.self_attn.batch_first:
            remark = "in inference, its parent's fast path multiplies without it"
            report.converted[name] = "; ".join(filter(None, [report.converted[name], remark]))


def _other_matrices(modules: dict[str, Module], excluded: set[Module]) -> dict[str, str]:
    """The parameters of two or more dimensions that belong to no linear layer."""
    layers = [module for module in modules.values() if _is_linear(module) or isinstance(module, FusedLayer)]
    in_layers = {id(x) for layer in layers for x in layer.parameters(recurse=parametrize.is_parametrized(layer))}
    left = {}
    for name, module in modules.items():
        reasons = [why for cls, why in _OTHER_USES.items() if isinstance(module, cls)]
        reasons += [_EXCLUDED if module in excluded else f"{type(module).__name__} uses it without a linear layer"]
        for key, parameter in module.named_parameters(name, recurse=False):
            if id(parameter) not in in_layers and (torch.nn.parameter.is_lazy(parameter) or parameter.dim() > 1):
                left[key] = reasons[0]
    return left


def _fused_class_of(layer: torch.nn.Linear) -> type[Any]:
    fused = _fused_class(parametrize.type_before_parametrizations(layer))
    if not parametrize.is_parametrized(layer):
        return fused
    # torch keeps the parametrised tensors as properties of a class of their own, whose base it restores on removal.
    return type(type(layer).__name__, (fused,), dict(vars(type(layer))))


@functools.lru_cache(maxsize=256)
def _fused_class(original: type[torch.nn.Linear]) -> type[Any]:
    """A subclass keeps its other methods."""
    if original is torch.nn.Linear:
        return Linear

    def reduce(layer: Linear, protocol: int) -> tuple[Any, ...]:  # pickle cannot find the new class by name
        return _blank_layer, (original,), layer.__getstate__()

    members = {"__reduce_ex__": reduce, "forward": forward_taking(original.forward.__code__.co_varnames[1])}
    return type(original.__name__, (original, Conv1D if _is_conv1d(original) else Linear), members)


def _blank_layer(original: type[torch.nn.Linear]) -> Linear:
    return object.__new__(_fused_class(original))  # type: ignore[arg-type]
