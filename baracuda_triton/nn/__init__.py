"""Layers whose products, with their bias, activation and gating, each run as one kernel."""

from .conversion import convert
from .experts import GroupedExperts, GroupedLinear
from .linear import GatedMLP, Linear
from .quantized_linear import QuantizedLinear
from .quantizer import QuantizedWeight, quantize
from .report import ConversionReport

__all__ = [
    "ConversionReport",
    "GatedMLP",
    "GroupedExperts",
    "GroupedLinear",
    "Linear",
    "QuantizedLinear",
    "QuantizedWeight",
    "convert",
    "quantize",
]
