"""Which kinds of operand can be multiplied, in what precision, and to which result types."""

from typing import NamedTuple

import torch

from ..vocabulary.errors import NotSupportedError
from ..vocabulary.kinds import ElementKind as Element
from ..vocabulary.kinds import MathPrecision as Math


class Arithmetic(NamedTuple):
    math: Math
    accumulator: torch.dtype
    outputs: tuple[torch.dtype, ...]  # the default comes first


PRECISIONS = ("ieee", "tf32", "split")  # of float32 operands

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
