"""What we assume of torch's and Triton's private API. Newer releases are not refused, but held to it."""

import inspect
import pkgutil
from collections.abc import Mapping
from importlib import import_module

from .errors import NotSupportedError

TESTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}

_OF_TORCH = """
    _C._are_functorch_transforms_active _C._AutoDispatchBelowAutograd _C._dynamo.guards._empty_strided_cpu
    _C._autograd._get_current_graph_task_keep_graph _C._functorch.get_interpreter_stack _C._has_storage
    _C._get_fp32_precision_getter _C._is_any_autocast_enabled _C._is_torch_function_mode_enabled _C._is_tracing
    _C._len_torch_dispatch_stack _C._ExcludeDispatchKeyGuard autograd.forward_ad._current_level
    _C._autograd._top_saved_tensors_default_hooks nn.modules.module._has_any_global_hook
"""
_OF_CUDA = "_C._cuda_getCurrentRawStream _C._cuda_getDevice _C._dynamo.guards._empty_strided_cuda"


def is_tested(package: str) -> bool:
    oldest, newest = TESTED[package]
    return oldest <= tuple(map(int, import_module(package).__version__.split(".")[:2])) <= newest


def remark(package: str) -> str:
    """For an error that an untested release may have caused."""
    if is_tested(package):
        return ""
    oldest, newest = (".".join(map(str, version)) for version in TESTED[package])
    installed = import_module(package).__version__
    return f" ({package} {installed} is untested: upgrade baracuda-triton, or use {package} {oldest} to {newest})"


def mismatch(package: str, what: str) -> NotSupportedError:
    return NotSupportedError(f"this release of {package} is not supported: {what}{remark(package)}")


def require(package: str, assumed: Mapping[str, str]) -> None:
    """`assumed` maps each dotted name to the parameters that it must begin with, if any."""
    for name, parameters in assumed.items():
        try:
            found = pkgutil.resolve_name(f"{package}:{name}" if package == "torch" else f"{package}.{name}")
        except (ImportError, AttributeError):
            raise mismatch(package, f"it has no {package}.{name}") from None
        wanted = parameters.split()
        if wanted and list(inspect.signature(found).parameters)[: len(wanted)] != wanted:
            raise mismatch(package, f"{package}.{name} does not take {', '.join(wanted)}")


def check_torch() -> None:
    torch = import_module("torch")
    require("torch", dict.fromkeys((_OF_TORCH + _OF_CUDA * bool(torch.version.cuda)).split(), ""))
    try:
        made = torch._C._dynamo.guards._empty_strided_cpu((2, 3), (1, 2), torch.int8)
        same = (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.int8)
        same &= torch._C._get_fp32_precision_getter("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision
    except (TypeError, RuntimeError):
        same = False
    if not same:
        raise mismatch("torch", "its quick allocator or its precision switch has changed")


check_torch()
