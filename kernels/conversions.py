"""From stored values to the types that we compute in, and back with one rounding."""

import triton
import triton.language as tl


@triton.jit
def widen(stored: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr, native_fp8: tl.constexpr) -> tl.tensor:
    """Exact. fp8 arrives as bytes, because sm_80 has no e4m3 type."""
    if coding == "e4m3" or coding == "e5m2":
        if native_fp8:
            half = as_fp8(stored, coding).to(tl.float16)
        elif coding == "e5m2":
            half = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
        else:
            # Moved into f16's fields, the value is 2^8 too small, subnormals included.
            bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
            half = tl.where((stored & 0x7F) == 0x7F, 0x7FFF, bits).to(tl.float16, bitcast=True) * 256.0
        return half.to(dtype)
    else:
        return stored.to(dtype)


@triton.jit
def as_fp8(stored: tl.tensor, coding: tl.constexpr) -> tl.tensor:
    if coding == "e4m3":
        return stored.to(tl.float8e4nv, bitcast=True)
    else:
        return stored.to(tl.float8e5, bitcast=True)


@triton.jit
def unpack_nibbles(stored: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The two 4-bit values of each byte, along the last dimension."""
    if coding == "s4":
        whole = stored.to(tl.int8, bitcast=True).to(tl.int32)
        low = (whole << 28) >> 28
    else:
        whole = stored.to(tl.uint8, bitcast=True).to(tl.int32)
        low = whole & 15
    return tl.reshape(tl.join(low.to(dtype), (whole >> 4).to(dtype)), (stored.shape[0], 2 * stored.shape[1]))


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Add half a unit in tf32's last place: the tensor core then drops the low bits. NaN must not carry."""
    return tl.where(x == x, x.to(tl.int32, bitcast=True) + 0x1000, 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def clamp_to_int32(total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(total, -2147483648), 2147483647).to(tl.int32)


@triton.jit
def narrow(x: tl.tensor, coding: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest even. Integers and fp8 saturate; NaN gives 0 in an integer."""
    if coding == "e4m3":
        return _to_fp8(x, 3, 7, 448.0)
    elif coding == "e5m2":
        return _to_fp8(x, 2, 15, 57344.0)
    elif x.dtype == dtype or not dtype.is_int():
        return x.to(dtype)
    elif dtype == tl.int32:
        return _to_int32(x)
    else:
        x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), dtype.get_int_min_value()), dtype.get_int_max_value())
        # Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        return (x + 12582912.0).to(tl.int32, bitcast=True).to(dtype)


@triton.jit
def _to_int32(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    size = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)
    whole = tl.where(size < 2147483648.0, size, 0.0).to(tl.int32)
    whole = tl.where(x < 0, -whole, whole)
    return tl.where(x >= 2147483648.0, 2147483647, tl.where(x <= -2147483648.0, -2147483648, whole))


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
