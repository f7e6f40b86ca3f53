"""`torch.autocast`, for eager calls and for the operators."""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .arguments import Fields

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_TERMS = 4  # A, B, C and the bias
_region = threading.local()


def is_autocast(a: Any) -> bool:
    """Whether a product of `a` is cast. Those of float64, integers or fp8 are not."""
    return _is_float(a) and not a.is_meta and torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu")


def autocast(tensors: Fields, precision: str | None) -> Fields:
    """A, B, C and the bias in autocast's type, as for `torch.addmm`; in f32 if a precision is named for f32."""
    a, b = tensors[:2]
    if not is_autocast(a):
        return tensors
    pinned = precision is not None and _is_float(b) and torch.float32 in (a.dtype, b.dtype)
    dtype = torch.float32 if pinned else torch.get_autocast_dtype("cuda" if a.is_cuda else "cpu")
    return *[_cast(x, dtype) if _is_float(x) and x.dtype != dtype else x for x in tensors[:_TERMS]], *tensors[_TERMS:]


def without_autocast(a: Any) -> contextlib.AbstractContextManager[Any]:
    """For a product of `a` with `out=`, which torch leaves alone too."""
    return torch.autocast(a.device.type, enabled=False) if is_autocast(a) else contextlib.nullcontext()


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _FLOATS


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A trainable weight is cast once in a region, as torch does, unless it has changed since."""
    if (
        torch.compiler.is_compiling()
        or not (x.requires_grad and x.is_leaf and type(x) in (torch.nn.Parameter, Tensor))
        or not torch.is_autocast_cache_enabled()
        or torch._C._are_functorch_transforms_active()
        or x.is_inference()
    ):
        return x.to(dtype)
    casts = _casts_of_region(x.device)
    key, state = (id(x), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()), (x._version, x.data_ptr())
    if key not in casts or casts[key][0] != state:
        casts[key] = state, x.to(dtype), x  # holding x keeps its id
    return casts[key][1]


def _casts_of_region(device: torch.device) -> dict[Any, Any]:
    """A cache that ends with torch's own, which Python cannot read: it hangs on a tensor that torch's cache holds."""
    anchor = getattr(_region, "anchor", lambda: None)()
    if anchor is None:
        unseen = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: Tensor())  # by checkpointing
        with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad(), unseen:
            anchor = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
            torch.prelu(anchor.detach()[None], anchor)  # any operator that autocast casts for
        _region.anchor = weakref.ref(anchor)
    return vars(anchor)
