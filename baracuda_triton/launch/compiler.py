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
    Instruction,
    Integer,
    Kernel,
    Pointer,
    Scalar,
    leaves,
    map_leaves,
)
from .binary import Binary, Box
from .lock import TRITON_LOCK

# Triton emits integer products for s8 only. The instructions for u8, 4-bit and 1-bit operands take the same
# registers, holding the same bytes, so only their name has to change.
_MMA = r"mma\.sync\.aligned\.m16n8k32\.row\.col\.satfinite\.s32\.s8\.s8\.s32"
_REWRITES: dict[Instruction, tuple[str, str]] = {
    "u8": (r"(mma\S*)\.s8\.s8", r"\1.u8.u8"),
    "s4": (_MMA, "mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32"),
    "u4": (_MMA, "mma.sync.aligned.m16n8k64.row.col.s32.u4.u4.s32"),
    "b1": (_MMA, "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.xor.popc"),
}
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
            override = _rewritten_ptx(compiled.asm["ptx"], kernel.instruction)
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


def _rewritten_ptx(ptx: str, instruction: Instruction) -> str:
    """The path of the rewritten PTX. Triton's cache key holds that path and not its content, so the path is a hash."""
    rewritten, count = re.subn(*_REWRITES[instruction], ptx)
    if not count or re.search(r"\.s8\.s8|dp4a", rewritten):
        raise RuntimeError(f"Triton {triton.__version__} did not emit the s8 instruction that {instruction} is made from")
    return get_cache_manager(hashlib.sha256(rewritten.encode()).hexdigest()).put(rewritten, "rewritten.ptx")
