"""The torch functions.

`api` names the arguments, and `autograd` sends a call to a cached launch (`eager`) or to the registered operators
(`ops`). `meta` checks shapes and types for both, `layout` describes the memory, and `gradients` has the formulas.
`parts` joins several matrices B into one launch, and `layers` several products into one autograd node.
"""

from . import (
    fused_ops,
    ops,
)
from .api import gemm, gemv, grouped_gemm, linear
