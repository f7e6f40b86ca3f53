"""From a `Kernel` to a cubin. Needs no GPU."""

import re
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from ..kernels.hopper.layouts import shared_layout
from ..problem import ALIGNMENT
from .arguments import (
    RUNTIME_ARGUMENTS,
    TRITON_TYPES,
    Descriptor,
    DeviceFunction,
    Integer,
    Kernel,
    Pointer,
    Scalar,
    leaves,
    map_leaves,
)
from .binary import Binary, Box
from .instructions import rewrite
from .lock import TRITON_LOCK

_DESCRIPTOR_TYPES = TRITON_TYPES | {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}


class Compiled(NamedTuple):
    binary: Binary
    ptx: str


def compile_kernel(kernel: Kernel) -> Compiled:
    target = GPUTarget("cuda", kernel.gpu, 32)
    options = {
        "arch": f"sm{kernel.target}",
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
        "maxnreg": kernel.max_registers,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": True,  # only the exponentials of the activations see it
        "sanitize_overflow": False,
    }
    with TRITON_LOCK:
        compiled = triton.compile(_source(kernel), target, options)
    metadata, cubin = compiled.metadata, compiled.asm["cubin"]
    ptx = rewrite(compiled.asm["ptx"], kernel)
    if ptx != compiled.asm["ptx"]:
        backend = make_backend(target)
        cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), kernel.gpu)
    boxes = [Box(box["block_size"], box["swizzle"]) for box in getattr(metadata, "tensordesc_meta", None) or ()]
    return Compiled(
        Binary(metadata.name, cubin, 32 * metadata.num_warps, metadata.shared, _parameter_sizes(ptx), boxes), ptx
    )


def _parameter_sizes(ptx: str) -> list[int]:
    declarations = ptx.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", declarations)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def type_name(argument: Any) -> str:
    """An argument's type, as a Triton signature spells it."""
    match argument:
        case Pointer(dtype=dtype):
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
        elif isinstance(argument, Pointer) and argument.aligned:
            hints[path] = [["tt.divisibility", ALIGNMENT]]
        elif isinstance(argument, Integer) and argument.multiple_of > 1:
            hints[path] = [["tt.divisibility", argument.multiple_of]]
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)
