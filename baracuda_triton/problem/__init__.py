"""A product, described without its data: the one thing that every door hands to the planner."""

from .arithmetic import ARITHMETIC, Arithmetic, arithmetic_for
from .description import ALIGNMENT, Grouping, Operand, Problem
from .device import HOST, Device, device_for

__all__ = [
    "ALIGNMENT",
    "ARITHMETIC",
    "HOST",
    "Arithmetic",
    "Device",
    "Grouping",
    "Operand",
    "Problem",
    "arithmetic_for",
    "device_for",
]
