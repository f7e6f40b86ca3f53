"""From stored values to the types that we compute in, and back with one rounding."""

import triton
import triton.language as tl

from .parameters import E4M3, E5M2, S4


@triton.jit
def widen(stored: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr, native_fp8: tl.constexpr) -> tl.tensor:
    """Exact. fp8 arrives as bytes, because sm_80 has no e4m3 type."""
    if stored.dtype == tl.int8 and dtype.primitive_bitwidth == 16:
        # Written into the last bits of 2^23, a byte adds itself. The conversion instruction is eight times slower.
        biased = stored.to(tl.uint8, bitcast=True).to(tl.int32) ^ 0x4B000080
        return (biased.to(tl.float32, bitcast=True) - 8388736.0).to(dtype)
    elif coding != E4M3 and coding != E5M2:
        return stored.to(dtype)
    elif native_fp8:
        return as_fp8(stored, coding).to(tl.float16).to(dtype)
    elif coding == E5M2:
        return (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(dtype)
    else:
        # Moved into f32's fields, the value is 2^120 too small, subnormals included. NaN's code reads as 480.
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
        return tl.where(tl.abs(value) == 480, float("nan"), value).to(dtype)


@triton.jit
def as_fp8(stored: tl.tensor, coding: tl.constexpr) -> tl.tensor:
    if coding == E4M3:
        return stored.to(tl.float8e4nv, bitcast=True)
    else:
        return stored.to(tl.float8e5, bitcast=True)


@triton.jit
def unpack_nibbles(stored: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The two 4-bit values of each byte as f16 or bf16, along the last dimension."""
    # With its sign bit flipped, a signed value reads 8 too high.
    offset: tl.constexpr = 8 if coding == S4 else 0
    # Written into the last bits of 128 in bf16, or 1024 in f16, a nibble adds itself: no conversion is needed.
    base_bits: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    base: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
    pair = tl.inline_asm_elementwise(
        _spread((base_bits + offset) * 0x10001), "=r,=r,=r,=r,r", [stored], tl.int32, True, 4
    )
    both = tl.reshape(tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)), (stored.shape[0], 2 * stored.shape[1]))
    return both.to(dtype, bitcast=True) - (base + offset)


@triton.jit
def nibbles_to_bytes(stored: tl.tensor, coding: tl.constexpr) -> tl.tensor:
    """Each byte's two values as two s8, in an int16."""
    pair = (stored.to(tl.int32) << 4 | stored) & 0xF0F
    if coding == S4:
        pair += (pair & 0x808) * 30  # 8 * 30 fills the high nibble
    return pair.to(tl.int16)


@triton.constexpr_function
def _spread(flip: int) -> str:
    """For each of four bytes, (byte * 0x1001 & 0xF000F) ^ flip: two instructions, where the compiler takes four."""
    each = (
        f"prmt.b32 ${i}, $4, high, {0x400 + 0x101 * i}; lop3.b32 ${i}, ${i}, 0xF000F, {flip}, 0x6A;" for i in range(4)
    )
    return f"{{ .reg .b32 high; shr.u32 high, $4, 4; {' '.join(each)} }}"


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """To nearest, ties away from zero; the tensor core by itself would truncate. NaN must not carry into the sign."""
    return (tl.where(x == x, x.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def clamp_to_int32(total: tl.tensor) -> tl.tensor:
    if total.dtype == tl.int64:
        total = tl.minimum(tl.maximum(total, -2147483648), 2147483647).to(tl.int32)
    return total


@triton.jit
def narrow(x: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even. Integers and fp8 saturate; NaN gives 0 in an integer."""
    if coding == E4M3:
        return _to_fp8(x, 3, 7, 448.0)
    elif coding == E5M2:
        return _to_fp8(x, 2, 15, 57344.0)
    elif x.dtype.is_int():
        return clamp_to_int32(x)
    elif not dtype.is_int():
        return x.to(dtype)
    elif dtype == tl.int32:
        return tl.inline_asm_elementwise("cvt.rni.sat.s32.f32 $0, $1;", "=r,r", [x], tl.int32, True, 1)
    else:
        return tl.inline_asm_elementwise(_round_pair(dtype), "=h,r,r", [x], dtype.scalar, True, 2)


@triton.constexpr_function
def _round_pair(dtype: tl.dtype) -> str:
    """Two floats to two bytes. Hopper does all this in one instruction."""
    pack = f"cvt.pack.sat.{'s8' if dtype.is_int_signed() else 'u8'}.s32.b32 x, y, x, 0;"
    return f"{{ .reg .b32 x, y; cvt.rni.s32.f32 x, $1; cvt.rni.s32.f32 y, $2; {pack} cvt.u16.u32 $0, x; }}"


@triton.jit
def _to_fp8(x: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    dropped: tl.constexpr = 23 - mantissa
    size = tl.minimum(tl.abs(x), largest)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped) - (127 - bias << mantissa)
    # The addend's last place is the smallest subnormal.
    subnormal = (size + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(x == x, tl.where(size < 2.0 ** (1 - bias), subnormal, normal), 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)
