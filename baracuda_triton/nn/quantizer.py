"""Symmetric, round-to-nearest quantisation of weights, in the forms that weight-only products take."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidProblemError, NotSupportedError
from ..packing import Packed, pack, unpack
from ..problem import SCALE_BLOCKS, Format
from ..types import ElementKind

# The code that a weight's largest magnitude becomes. Integers give up their lowest value, to be symmetric.
_LARGEST_CODE = {ElementKind.S8: 127, ElementKind.S4: 7, ElementKind.FP8_E4M3: 448, ElementKind.FP8_E5M2: 57344}
_KINDS = {str(kind): kind for kind in _LARGEST_CODE} | {"fp8": ElementKind.FP8_E4M3}


class QuantizedWeight(NamedTuple):
    """For `bt.linear(x, values, scale_b=scale)`. `values` is N x K; `scale` is f32, (N,) or (K / group_size, N)."""

    values: Tensor | Packed
    scale: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The N x K weight that this stands for."""
        codes = unpack(self.values) if isinstance(self.values, Packed) else self.values
        scale = torch.atleast_2d(self.scale).T
        return (codes.float().unflatten(1, (scale.shape[1], -1)) * scale.unsqueeze(2)).flatten(1).to(dtype)


def format_named(kind: ElementKind | str, group_size: int | None) -> Format:
    """A `group_size` of 0 is one scale for each row of the weight."""
    if str(kind) not in _KINDS:
        raise NotSupportedError(f"quantising to {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    kind = _KINDS[str(kind)]
    sizes = (0, *SCALE_BLOCKS) if kind is ElementKind.S4 else (0,)
    if group_size is not None and group_size not in sizes:
        raise NotSupportedError(f"group_size = {group_size} is not supported for {kind}; these are: {sizes}")
    return Format(kind, sizes[-1] if group_size is None else group_size)


def scale_shape(form: Format, n: int, k: int) -> tuple[int, ...]:
    if k < 1:
        raise InvalidProblemError(f"the weight has {k} columns, and needs at least one")
    if form.scale_block and k % form.scale_block:
        raise InvalidProblemError(f"the weight's {k} columns do not divide into groups of {form.scale_block}")
    return (form.scale_rows(k), n) if form.scale_block else (n,)


@torch.no_grad()
def quantize(weight: Tensor, kind: ElementKind | str, *, group_size: int | None = None) -> QuantizedWeight:
    """Quantise an N x K weight to "s8", "fp8" (which is "e4m3"), "e5m2" or "s4". Waits for the GPU.

    8-bit kinds have one scale for each of the N rows. "s4" has one for every `group_size` values of a row:
    32, 64 or 128 (the default), or 0 for the whole row.
    """
    form = format_named(kind, group_size)
    if weight.dim() != 2 or not weight.is_floating_point():
        raise InvalidProblemError(f"the weight is {weight.dtype} {tuple(weight.shape)} and must be a matrix of floats")
    n, k = weight.shape
    shape = scale_shape(form, n, k)
    groups = weight.float().contiguous().unflatten(1, (-1, form.scale_block or k))
    peak = groups.abs().amax(2, keepdim=True)
    if not peak.isfinite().all():
        raise InvalidProblemError("the weight holds NaN or a value beyond float32, which no scale can represent")
    largest = _LARGEST_CODE[form.element]
    scale = (peak / largest).clamp_(min=torch.finfo(torch.float32).tiny)  # a row of zeros must not divide by zero
    codes = (groups / scale).clamp_(-largest, largest).flatten(1)
    codes = codes.to(form.element.dtype) if form.element.dtype.is_floating_point else codes.round_().to(torch.int8)
    values = pack(codes, form.element, -1) if form.element is ElementKind.S4 else codes
    return QuantizedWeight(values, scale.squeeze(2).T.contiguous().view(shape))
