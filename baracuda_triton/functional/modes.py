"""The state of torch that a call must heed: who is watching its operators, and autocast."""

import contextlib
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from ..problem.operands import DIFFERENTIABLE
from ..problem.overlap import PLAIN_TYPES
from .arguments import Fields

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CAST = len(DIFFERENTIABLE)  # A, B, C and the bias
_region = threading.local()

is_autocasting = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_watched() -> bool:
    """Whether a compiler, a mode or a transform expects to see each operator."""
    return (
        _is_compiling()
        or _dispatch_modes() > 0
        or _has_function_mode()
        or _is_transforming()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def has_saved_hooks() -> bool:
    """Whether something packs the tensors that are saved for a backward pass, as checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_eager(x: Tensor) -> bool:
    """Whether it is a plain tensor in memory, whose operators nobody watches."""
    return type(x) is Tensor and not is_watched() and torch._C._has_storage(x)


def is_differentiating() -> bool:
    """Whether forward mode or `torch.func` is taking derivatives, which the operators cannot give."""
    if _is_compiling():
        return False
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(transform.key().name == "Grad" for transform in transforms)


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
    return *[_cast(x, dtype) if _is_float(x) and x.dtype != dtype else x for x in tensors[:_CAST]], *tensors[_CAST:]


def without_autocast(a: Any) -> contextlib.AbstractContextManager[Any]:
    """For a product of `a` with `out=`, which torch leaves alone too."""
    return torch.autocast(a.device.type, enabled=False) if is_autocast(a) else contextlib.nullcontext()


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _FLOATS


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A trainable weight is cast once in a region, as torch does, unless it has changed since."""
    if (
        torch.compiler.is_compiling()
        or not (x.requires_grad and x.is_leaf and type(x) in PLAIN_TYPES)
        or not torch.is_autocast_cache_enabled()
        or _is_transforming()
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
