"""Operators that the backend puts into graphs. Those have been differentiated, so these have no gradients."""

from typing import Any

import torch
from torch import Tensor

from .activations import through_activation
from .api import gemm
from .arguments import Options
from .autograd import run_directly
from .ops import define, plain

_NO_TERMS = (None,) * 4


def _parts(a: Tensor, b: list[Tensor], bias: list[Any], activation: str | None, gated: bool) -> list[Tensor]:
    with torch.no_grad():
        results = gemm(a, tuple(b), bias=tuple(bias), activation=activation, gated=gated)
    return [results] if gated else list(results)


def _fake_parts(a: Tensor, b: list[Tensor], bias: list[Any], activation: str | None, gated: bool) -> list[Tensor]:
    return [a.new_empty(a.shape[0], x.shape[1]) for x in (b[:1] if gated else b)]


def _derivative(a: Tensor, b: Tensor, x: Tensor, activation: str) -> Tensor:
    """The gradient of x, where `a @ b` is that of its activation."""
    found = run_directly((*map(plain, (a, b, x)), *_NO_TERMS), 1.0, Options(activation=activation), "derive")
    return through_activation(gemm(a, b), x, activation, False).contiguous() if found is None else found


def _row_sums(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    options = Options(out_dtype=out_dtype)
    found = a.numel() and b.numel() and run_directly((plain(a), plain(b), None, *_NO_TERMS), 1.0, options, "sum")
    return found or (gemm(a, b, out_dtype=out_dtype), a.sum(1, dtype=out_dtype))


def _fake_row_sums(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype), a.new_empty(a.shape[0], dtype=out_dtype)


def _fake_derivative(a: Tensor, b: Tensor, x: Tensor, activation: str) -> Tensor:
    return x.new_empty(x.shape)


define("gemm_parts(Tensor a, Tensor[] b, Tensor?[] bias, str? activation, bool gated) -> Tensor[]", _parts, _fake_parts)
define("gemm_derivative(Tensor a, Tensor b, Tensor x, str activation) -> Tensor", _derivative, _fake_derivative)
define("gemm_and_row_sums(Tensor a, Tensor b, ScalarType? out_dtype) -> (Tensor, Tensor)", _row_sums, _fake_row_sums)
