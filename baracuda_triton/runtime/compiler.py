"""From a `Kernel` to a cubin. Needs no GPU."""

import re
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from ..errors import NotSupportedError
from ..kernels.tma.layouts import shared_layout
from ..problem import ALIGNMENT, round_up
from ..versions import mismatch, require
from .launch import (
    RUNTIME_ARGUMENTS,
    TRITON_LOCK,
    TRITON_TYPES,
    Address,
    Binary,
    Box,
    Descriptor,
    DeviceFunction,
    Integer,
    Kernel,
    Scalar,
    leaves,
    map_leaves,
)
from .ptx import rewrite

_DESCRIPTOR_TYPES = TRITON_TYPES | {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}

require(
    "triton",
    {
        "compiler:compile": "src target options",
        "compiler:ASTSource": "fn signature constexprs attrs",
        "compiler:ASTSource.hash": "self",
        "backends.nvidia.compiler:CUDABackend.make_cubin": "self src metadata opt capability",
        **{
            f"backends.nvidia.compiler:CUDAOptions.{name}": ""
            for name in ("arch", "maxnreg", "enable_fp_fusion", "ptx_options")
        },
    },
)


class Compiled(NamedTuple):
    binary: Binary
    ptx: str


def compile_kernel(kernel: Kernel, key: str) -> Compiled:
    """`key` names the kernel in Triton's cache."""
    target = GPUTarget("cuda", kernel.gpu, 32)
    options = {
        "arch": f"sm{kernel.target}",
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "maxnreg": kernel.max_registers,
        "enable_fp_fusion": False,  # the compiler would fuse differently from one tile, or row, to the next
        "enable_reflect_ftz": True,  # only the exponentials of the activations see it
        "sanitize_overflow": False,
    }
    if kernel.gpu == 110 and triton.__version__.startswith("3.6."):
        raise NotSupportedError("sm_110 is not supported by Triton 3.6: install Triton 3.7 or later")
    with TRITON_LOCK:
        source = _source(kernel)
        source.hash = lambda: key  # Triton's own misses the code of a constant's properties
        compiled = triton.compile(source, target, options)
    metadata, cubin = compiled.metadata, compiled.asm["cubin"]
    ptx = rewrite(compiled.asm["ptx"], kernel)
    if ptx != compiled.asm["ptx"]:
        backend = make_backend(target)
        options |= {"ptx_options": "-O1"} if kernel.ordered_fmas else {}  # or the assembler would undo the order
        cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), kernel.gpu)
    _check_needs(kernel, metadata)
    boxes = [Box(box["block_size"], box["swizzle"]) for box in getattr(metadata, "tensordesc_meta", None) or ()]
    shared = round_up(metadata.shared, ALIGNMENT) + kernel.reserved_shared
    return Compiled(
        Binary(
            metadata.name, cubin, 32 * metadata.num_warps * kernel.warp_groups, shared, _parameter_sizes(ptx), boxes
        ),
        ptx,
    )


def _check_needs(kernel: Kernel, metadata: Any) -> None:
    """Raise if the binary expects of its launch what ours does not give."""
    descriptors = sum(isinstance(argument, Descriptor) for argument in kernel.runtime_arguments)
    boxes = getattr(metadata, "tensordesc_meta", None) or ()
    if len(boxes) != descriptors or not all(box["swizzle"] in range(4) for box in boxes):
        raise mismatch("triton", "it describes TMA's boxes in another way")
    if kernel.warp_groups > 1 and metadata.shared > kernel.buffer_bytes:
        raise mismatch("triton", f"it wants {metadata.shared} bytes of shared memory, and not {kernel.buffer_bytes}")
    if metadata.num_ctas != 1 or metadata.profile_scratch_size or metadata.global_scratch_size != kernel.scratch_bytes:
        raise mismatch("triton", "its kernel wants a cluster or other scratch memory, as when it is instrumented")


def _parameter_sizes(ptx: str) -> list[int]:
    declarations = ptx.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def type_name(argument: Any) -> str:
    """An argument's type, as a Triton signature spells it."""
    match argument:
        case Address(dtype=dtype):
            return "*" + TRITON_TYPES[dtype]
        case Integer(bits=bits):
            return f"i{bits}"
        case Scalar():
            return "fp64"
        case Descriptor(dtype=dtype, block=block):
            element = _DESCRIPTOR_TYPES[dtype]
            return f"tensordesc<{element}{list(block)},{shared_layout(block, tl.str_to_ty(element, None))!r}>"
    return "constexpr"


def constant(argument: Any) -> Any:
    return argument.resolve() if isinstance(argument, DeviceFunction) else argument


def _source(kernel: Kernel) -> ASTSource:
    function = kernel.function.resolve()
    signature = dict(zip(function.arg_names, map_leaves(type_name, kernel.arguments), strict=True))
    constants, hints = {}, {}
    for path, argument in leaves(kernel.arguments):
        if not isinstance(argument, RUNTIME_ARGUMENTS):
            constants[path] = constant(argument)
        elif isinstance(argument, Address) and argument.aligned:
            hints[path] = [["tt.divisibility", ALIGNMENT]]
        elif isinstance(argument, Integer) and argument.multiple_of > 1:
            hints[path] = [["tt.divisibility", argument.multiple_of]]
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)
