"""A product, described without its data: the one thing that every door hands to the planner."""

from .arithmetic import ARITHMETIC, PRECISIONS, Arithmetic, arithmetic_for
from .description import ALIGNMENT, GROUPED_SIZE, Grouping, Operand, Problem
from .device import HOST, Device, device_for

__all__ = [
    "ALIGNMENT",
    "ARITHMETIC",
    "GROUPED_SIZE",
    "HOST",
    "PRECISIONS",
    "Arithmetic",
    "Device",
    "Grouping",
    "Operand",
    "Problem",
    "arithmetic_for",
    "device_for",
]
