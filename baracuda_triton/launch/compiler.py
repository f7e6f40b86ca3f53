"""From a `Kernel` to a cubin. Needs no GPU."""

import hashlib
import re
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.cache import get_cache_manager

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


def compile_kernel(kernel: Kernel) -> Any:
    """Triton's `CompiledKernel`, with every stage's text in `.asm`."""
    with TRITON_LOCK:
        source = _source(kernel)
        target = GPUTarget("cuda", kernel.gpu, 32)
        options = {
            "arch": f"sm{kernel.target}",
            "num_warps": kernel.warps,
            "num_stages": kernel.stages,
            "maxnreg": kernel.max_registers,
            "enable_fp_fusion": True,
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,
        }
        compiled = triton.compile(source, target, options)
        if kernel.instruction:
            override = _cached_file(rewrite(compiled.asm["ptx"], kernel.instruction, kernel.gpu))
            compiled = triton.compile(source, target, options | {"ir_override": override})
        return compiled


def build_binary(kernel: Kernel) -> Binary:
    compiled = compile_kernel(kernel)
    metadata = compiled.metadata
    entry = re.search(r"\.entry [^(]*\(([^)]*)\)", compiled.asm["ptx"])
    assert entry, "the PTX has no entry point"
    parameters = re.findall(r"\.param[^,]*?\.[bfsu](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry[1])
    return Binary(
        name=metadata.name,
        cubin=compiled.asm["cubin"],
        threads=32 * metadata.num_warps,
        shared_memory=metadata.shared,
        scratch_per_block=metadata.global_scratch_size,
        parameter_sizes=[int(bits) // 8 * int(count or 1) for bits, count in parameters],
        boxes=[Box(box["block_size"], box["swizzle"]) for box in getattr(metadata, "tensordesc_meta", None) or ()],
    )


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


def _cached_file(ptx: str) -> str:
    """Triton's cache key holds an override's path and not its content, so the path is a hash."""
    return get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest()).put(ptx, "rewritten.ptx")
