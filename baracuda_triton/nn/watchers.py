"""Whether anything watches or wraps a module, so that a call of it cannot be skipped."""

from types import MethodType
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from ..functional.modes import has_saved_hooks

_CALL, _CALL_IMPL = torch.nn.Module.__call__, torch.nn.Module._call_impl  # tracers and profilers replace them


def is_unwatched(module: Any) -> bool:
    """Whether calling it runs its class's `forward` and nothing else, bar accelerate's moves between devices."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return False
    if type(module).__call__ is not _CALL or own.get("_compiled_call_impl"):
        return False
    if "forward" not in own:
        return "_hf_hook" not in own
    hook = own.get("_hf_hook")
    moves_only = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.no_grad)
    return moves_only and bound_forward(module) == ("forward" if hook is None else "_old_forward")


def bound_forward(module: Any) -> str | None:
    """The attribute through which calls reach the class's `forward`, where the object has a `forward` of its own.

    accelerate's hooks call `_old_forward`, and leave that as `forward` when they are removed.
    """
    own = vars(module)
    hooked = getattr(getattr(own.get("forward"), "func", None), "__module__", "") == "accelerate.hooks"
    name = "_old_forward" if hooked else "forward"
    return name if own.get(name) == MethodType(type(module).forward, module) else None


def sees_every_module() -> bool:
    """Whether a compiler, a tracer, a global hook or a mode expects each module and function to be called.

    Checkpointing's hooks count too. It pairs the tensors of two runs by their order, and a guard could differ in them.
    """
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch_module._has_any_global_hook()
        or torch.nn.Module._call_impl is not _CALL_IMPL
        or has_saved_hooks()
        or (torch._C._is_torch_function_mode_enabled() and _has_own_function_mode())
    )


def _has_own_function_mode() -> bool:
    """Any but that of `torch.set_default_device`."""
    return any(type(mode).__name__ != "DeviceContext" for mode in torch.overrides._get_current_function_mode_stack())
