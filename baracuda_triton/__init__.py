"""Fast, exactly specified matrix products for PyTorch, written in Triton."""

from . import reference
from .packing import Packed, pack, unpack

__all__ = ["Packed", "pack", "reference", "unpack"]
