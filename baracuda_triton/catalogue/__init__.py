"""The functions of the CUTLASS C library, under its names and with its argument order.

Each is `baracuda_cutlass_<sku>_<operation>`, for the SKUs in `SKUS`. A pointer is a tensor, an address, or None.
Problems are reported as a `Status`, never raised, and `last_error()` says why.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import Status
from .signatures import functions_of
from .skus import SKUS
from .status import last_error

_FUNCTIONS = {name: function for sku in SKUS for name, function in functions_of(sku).items()}
globals().update(_FUNCTIONS)

__all__ = ["SKUS", "Status", "last_error"]
__all__ += sorted(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
