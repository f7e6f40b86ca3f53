"""Instructions that Triton does not emit, made by editing its PTX.

u8, 4-bit and 1-bit products, and `wgmma` of any width, take the same bytes in the same registers as one that it does
emit. TMA's loads take further operands from registers that `kernels.tma.primitives` sets.
"""

import functools
import re
from collections.abc import Callable

from .fma_order import in_snake_order
from .launch import Instruction, Kernel

Replacement = str | Callable[[re.Match[str]], str]

_EVICT_FIRST = "0x12F0000000000000"
_PRODUCTS = r"mma\.sync|wgmma\.mma_async|dp4a"
_WGMMA = r"(wgmma\S*m64n)\d+(\S*)\s*\{([^}]*)\},\s*(\{[^}]*\}|%\w+),\s*(%\w+)([^;]*);"
_LOAD = r"(@%\w+ cp\.async\.bulk\.tensor\.\dd\.shared)::\w+(\S*) \[(%\w+)\], (\[[^]]*\]), \[%\w+\];"
_PREFETCH = "{{ .reg .b64 map; mov.b64 map, {}; cvta.param.u64 map, map; @p prefetch.tensormap [map]; }}"
# The assembler would work out shared memory's address anew at each use, which is slow, were it not for the `redux`.
_OPENING = """
    .reg .b32 group, landed, skew, shared_start; .reg .b16 receivers; .reg .pred alone;
    mov.u32 shared_start, global_smem; redux.sync.max.u32 shared_start, shared_start, -1;
"""
_FP8 = ".f32.e4m3.e4m3"
_S8 = "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32"
_BITS = "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32"
_S8_STATEMENT = re.escape(_S8) + r"\s*" + r",\s*".join([r"\{([^}]*)\}"] * 4) + ";"
_NATIVE = {
    "s4": "mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32",
    "u4": "mma.sync.aligned.m16n8k64.row.col.s32.u4.u4.s32",
    "b1": _BITS + ".xor.popc",
}

# From sm_90 on those are emulated, by a slow call. Two products of reworked registers (from {x} into {y}) do the same,
# though for bits only on sm_90: later GPUs emulate `and.popc` too.
_LOW = "and.b32 {y}, {x}, 0x0F0F0F0F;"
_HIGH = "shr.u32 {y}, {x}, 4; and.b32 {y}, {y}, 0x0F0F0F0F;"
_SIGNED = " and.b32 sign, {y}, 0x08080808; mad.lo.u32 {y}, sign, 30, {y};"  # 8 * 30 fills the high nibble
_SAME, _INVERTED = "mov.b32 {y}, {x};", "not.b32 {y}, {x};"
_IN_TWO = {
    "s4": (_S8, [(_LOW + _SIGNED, _LOW + _SIGNED), (_HIGH + _SIGNED, _HIGH + _SIGNED)]),
    "u4": (_S8, [(_LOW, _LOW), (_HIGH, _HIGH)]),
    "b1": (_BITS + ".and.popc", [(_SAME, _INVERTED), (_INVERTED, _SAME)]),
}


def rewrite(ptx: str, kernel: Kernel) -> str:
    if kernel.instruction:
        ptx = _replace_all(ptx, *_integer_rule(ptx, kernel.instruction, kernel.gpu))
    if kernel.width:
        ptx = _replace_all(ptx, _WGMMA, functools.partial(_narrowed, kernel.width))
    if kernel.warp_groups > 1:
        ptx = _with_roles(ptx, kernel)
    if kernel.ordered_fmas:
        ptx = in_snake_order(ptx)
    if kernel.streaming_stores:
        ptx = re.sub(r"(cp\.async\.bulk\.tensor\S*\.bulk_group)([^;]*);", rf"\1.L2::cache_hint\2, {_EVICT_FIRST};", ptx)
    return ptx


def _replace_all(ptx: str, pattern: str, replacement: Replacement, every: str = _PRODUCTS) -> str:
    rewritten, replaced = re.subn(pattern, replacement, ptx)
    if not 0 < replaced == len(re.findall(every, ptx)):
        raise RuntimeError("Triton did not emit the instruction that this product is made from")
    return rewritten


def _with_roles(ptx: str, kernel: Kernel) -> str:
    """Each group of four warps gets thread indices and a barrier of its own, and loads get their further operands."""
    launch = f".reqntid {32 * kernel.warps * kernel.warp_groups}\n"
    launch += f".explicitcluster\n.reqnctapercluster {kernel.cluster}\n" * (kernel.cluster > 1)
    ptx = _replace_all(ptx, r"(?s)\.reqntid 128\n(.*?\{\n)", rf"{launch}\1{_OPENING}", r"\.entry ")
    ptx = re.sub(r"(mov\.b32\s+%r\d+), global_smem;", r"\1, shared_start;", ptx)
    ptx = _replace_all(ptx, r"mov\.u32\s+(%r\d+), %tid\.x;", r"\g<0> and.b32 \1, \1, 127;", r"u32\s+\S+, %tid|%warpid")
    ptx = _replace_all(ptx, r"bar\.sync\s+0;", "@!alone bar.sync group, 128;", r"\bbar(rier)?(\.cta)?\.sync\S*\s+\d")
    prefetches = (_PREFETCH.format(name) for name in re.findall(r"\.param \.align 64 \.b8 (\w+)\[128\]", ptx))
    ptx = ptx.replace("//! prefetch descriptors", "".join(prefetches)).replace("//!", "")
    return _replace_all(ptx, _LOAD, _routed, r"bulk\.tensor\.\dd\.shared")


def _routed(load: re.Match[str]) -> str:
    name, options, target, source = load.groups()
    multicast = load.string.rfind("// multicast", 0, load.start()) > load.string.rfind("// unicast", 0, load.start())
    cast, receivers = (".multicast::cluster", ", receivers") if multicast else ("", "")
    statement = f"@p {name.split()[1]}::cluster{options}{cast} [target], {source}, [landed]{receivers};"
    return f"{{ .reg .pred p; .reg .b32 target; add.s32 target, {target}, skew; elect.sync _|p, -1; {statement} }}"


def _integer_rule(ptx: str, instruction: Instruction, gpu: int) -> tuple[str, Replacement]:
    if _FP8 in ptx:  # its last two operands negate A and B, which integers cannot
        return re.escape(_FP8) + r"([^;]*), 1, 1;", rf".s32.{instruction}.{instruction}\1;"
    if instruction == "u8":
        return r"(mma\S*)\.s8\.s8", r"\1.u8.u8"
    if gpu < 90 or (instruction == "b1" and gpu > 90):
        return re.escape(_S8), _NATIVE[instruction]
    return _S8_STATEMENT, functools.partial(_in_two, *_IN_TWO[instruction])


def _narrowed(width: int, statement: re.Match[str]) -> str:
    """A thread holds half as many accumulators as the instruction has columns, in their order."""
    name, types, accumulators, lhs, rhs, rest = statement.groups()
    kept = ",".join(accumulators.split(",")[: width // 2])
    skewed = f".reg .b32 low, high, units; .reg .b64 tile; mov.b64 {{low, high}}, {rhs}; shr.u32 units, skew, 4; "
    skewed += "add.s32 low, low, units; mov.b64 tile, {low, high};"
    return f"{{ {skewed} {name}{width}{types} {{{kept}}}, {lhs}, tile{rest}; }}"


def _in_two(product: str, recipes: list[tuple[str, str]], statement: re.Match[str]) -> str:
    d, a, b, c = statement.groups()
    lines = [".reg .b32 left<4>, right<2>, sign;"]
    for recipe, addend in zip(recipes, (c, d), strict=True):
        for name, registers, rework in zip(("left", "right"), (a, b), recipe, strict=True):
            lines += [rework.format(x=x.strip(), y=f"{name}{index}") for index, x in enumerate(registers.split(","))]
        lines.append(f"{product} {{{d}}}, {{left0, left1, left2, left3}}, {{right0, right1}}, {{{addend}}};")
    return "{ " + " ".join(lines) + " }"
