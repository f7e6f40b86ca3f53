"""The torch functions.

`api` names the arguments, and `routing` sends a call to a cached launch (`calls`), through autograd (`gradients`) or
to the registered `operators`. `signature` checks shapes and types for all three, and `layout` describes the memory.
"""

from . import operators
from .api import gemm, gemv, linear
from .grouped import grouped_gemm

__all__ = ["gemm", "gemv", "grouped_gemm", "linear", "operators"]
