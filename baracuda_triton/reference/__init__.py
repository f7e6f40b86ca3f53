"""Slow, plain products in float64, and the error that a kernel's result may have. Independent of the kernels."""

from .bound import Expectation, assert_within_bound, expect
from .product import gemm

__all__ = ["Expectation", "assert_within_bound", "expect", "gemm"]
