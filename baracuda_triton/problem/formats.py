"""How a multiplicand's values are stored; which pairs can be multiplied, in what precision, and to which results."""

from typing import NamedTuple

import torch

from ..errors import NotSupportedError
from ..types import ElementKind as Element
from ..types import MathPrecision as Math
from .operands import ceil_div


class Format(NamedTuple):
    """The values of A or of B: each is (element - zero point) * scale. Quantised layers pickle this by position."""

    element: Element
    scale_block: int = 0  # values of K under one scale; 0 for all of K, which leaves the scale to the epilogue
    scale_dtype: torch.dtype = torch.float32
    zero_point: torch.dtype | None = None  # its type, if there is one for each scale

    def scale_rows(self, k: int) -> int:
        return ceil_div(k, self.scale_block) if self.scale_block else 1

    def __str__(self) -> str:
        return f"{self.element} in groups of {self.scale_block}" if self.scale_block else str(self.element)


class Arithmetic(NamedTuple):
    math: Math
    accumulator: torch.dtype
    outputs: tuple[torch.dtype, ...]  # the default comes first


SPLITS = ("split", "f16x3")  # as three bf16 parts in six products, or two f16 parts in three
PRECISIONS = ("ieee", "tf32", *SPLITS)  # of float32 operands
SCALE_BLOCKS = (32, 64, 128)

_HALVES = {Element.F16: Math.F16, Element.BF16: Math.BF16}
_FP8 = (Element.FP8_E4M3, Element.FP8_E5M2)
_FP8_OUTPUTS = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2)
_INTEGER_OUTPUTS = (torch.int32, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8)
_WEIGHTS = (Element.S8, Element.S4, Element.U4, *_FP8)

ARITHMETIC: dict[tuple[Element, Element], Arithmetic] = {
    **{
        (a, b): Arithmetic(math, torch.float32, (a.dtype, torch.float32))
        for a, math in _HALVES.items()
        for b in (a, *_WEIGHTS)
    },
    (Element.F32, Element.F32): Arithmetic(Math.TF32, torch.float32, (torch.float32,)),
    (Element.F32_STRICT, Element.F32_STRICT): Arithmetic(Math.F32, torch.float32, (torch.float32,)),
    (Element.F64, Element.F64): Arithmetic(Math.F64, torch.float64, (torch.float64,)),
    **{(a, a): Arithmetic(Math.INT8, torch.int32, _INTEGER_OUTPUTS) for a in (Element.S8, Element.U8)},
    **{(a, a): Arithmetic(Math.INT4, torch.int32, _INTEGER_OUTPUTS) for a in (Element.S4, Element.U4)},
    (Element.BIN, Element.BIN): Arithmetic(Math.BINARY, torch.int32, (torch.int32,)),
    **{(a, b): Arithmetic(Math.FP8, torch.float32, _FP8_OUTPUTS) for a in _FP8 for b in _FP8},
}


def arithmetic_for(a: Element, b: Element) -> Arithmetic:
    if (a, b) not in ARITHMETIC:
        served = ", ".join(f"{left} x {right}" for left, right in ARITHMETIC)
        raise NotSupportedError(f"a product of {a} by {b} is not supported; these are: {served}")
    return ARITHMETIC[a, b]


def check_formats(a: Format, b: Format, result: torch.dtype, has_epilogue: bool = False) -> None:
    """Raise unless the kernels read these formats, and store this result."""
    outputs = arithmetic_for(a.element, b.element).outputs
    if a.element is Element.BIN and has_epilogue:
        raise NotSupportedError("an epilogue on a 1-bit product is not supported: its result is a bare int32 count")
    if a.zero_point or b.zero_point:
        raise NotSupportedError("zero points are not supported: scales are symmetric")
    if a.scale_block or (b.scale_block and not (a.element in _HALVES and b.element.packing == 2)):
        raise NotSupportedError("scales for groups along K are not supported here; only for f16 or bf16 by s4 or u4")
    if b.scale_block not in (0, *SCALE_BLOCKS):
        raise NotSupportedError(f"groups of {b.scale_block} along K are not supported; use {SCALE_BLOCKS}")
    if result not in outputs:
        served = ", ".join(map(str, outputs))
        raise NotSupportedError(f"a {result} result of {a.element} x {b.element} is not supported; these are: {served}")
