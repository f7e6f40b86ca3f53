"""Bad input is refused in words, before anything is written."""

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ElementKind, InvalidProblemError, NotSupportedError

from .support import checked_gemm


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def nibbles(*shape, dim):
    return bt.pack(ones(*shape), ElementKind.S4, dim)


INT8 = {"a": ones(4, 8, dtype=torch.int8), "b": ones(8, 6, dtype=torch.int8)}
HALF = ones(4, 8, dtype=torch.float16)
BITS = {"a": bt.pack(ones(4, 8), ElementKind.BIN, 1), "b": bt.pack(ones(8, 6), ElementKind.BIN, 0)}
REFUSED = [
    ({"b": ones(7, 6)}, InvalidProblemError, r"\(4, 8\).*\(7, 6\)"),
    ({"a": ones(2, 4, 8), "b": ones(3, 8, 6)}, InvalidProblemError, r"\(2, 4, 8\).*\(3, 8, 6\).*broadcast"),
    ({"a": ones()}, InvalidProblemError, "0D"),
    ({"a": ones(7)}, InvalidProblemError, r"\(7,\).*\(8, 6\)"),
    ({"a": None}, InvalidProblemError, "a is a NoneType"),
    ({"b": ones(8, 6).numpy()}, InvalidProblemError, "b is a ndarray"),
    ({"b": ones(8, 6).half()}, NotSupportedError, "float32.*float16.*these are"),
    ({"b": ones(8, 6).to("meta")}, InvalidProblemError, "cpu.*meta"),
    ({"b": ones(8, 6).to_sparse()}, InvalidProblemError, "b is a torch.sparse_coo"),
    ({"a": ones(4, 8).long(), "b": ones(8, 6).long()}, NotSupportedError, "int64"),
    ({"a": ones(4, 8).cfloat(), "b": ones(8, 6).cfloat()}, NotSupportedError, "complex64"),
    ({"c": ones(2, 4, 6)}, InvalidProblemError, r"c has shape \(2, 4, 6\).*\(4, 6\)"),
    ({"c": ones(3, 6), "beta": 0}, InvalidProblemError, "c has shape"),
    ({"bias": ones(4)}, InvalidProblemError, r"bias has shape \(4,\)"),
    ({"bias": ones(6).double()}, InvalidProblemError, "bias is torch.float64 but a is torch.float32"),
    ({"scale_a": ones(4)}, InvalidProblemError, r"scale_a has shape \(4,\).*\(4, 1\)"),
    ({"scale_b": ones(2, 6)}, InvalidProblemError, r"scale_b has shape \(2, 6\)"),
    ({"activation": "mish"}, InvalidProblemError, "'mish'.*gelu_tanh"),
    ({"activation": ["relu"]}, InvalidProblemError, "activation is"),
    ({"precision": "high"}, InvalidProblemError, "'high'.*split"),
    ({"alpha": ones()}, InvalidProblemError, "alpha is a Tensor"),
    ({"beta": 1j}, InvalidProblemError, "beta is a complex"),
    ({"out_dtype": torch.float16}, NotSupportedError, "float16 result"),
    ({"b": ones(8, 5), "gated": True}, InvalidProblemError, "n is 5 and must be even"),
    (INT8 | {"alpha": 2}, InvalidProblemError, "must name its out_dtype"),
    (INT8 | {"activation": "relu"}, InvalidProblemError, "must name its out_dtype"),
    (BITS | {"alpha": 2}, NotSupportedError, "1-bit"),
    ({"a": HALF, "b": nibbles(8, 6, dim=1)}, InvalidProblemError, "packed along K"),
    ({"a": HALF, "b": nibbles(7, 6, dim=0)}, InvalidProblemError, "8 and 7"),
    ({"a": HALF, "b": nibbles(8, 6, dim=0), "scale_b": ones(2, 6)}, NotSupportedError, r"\(32, 64, 128\)"),
    ({"out": ones(6, 4)}, InvalidProblemError, r"\(6, 4\).*\(4, 6\)"),
    ({"out": ones(4, 6).half()}, InvalidProblemError, "out is torch.float16 but the result is torch.float32"),
    ({"out": ones(6).expand(4, 6)}, InvalidProblemError, "out overlaps itself"),
    ({"out": ones(4, 6).to("meta")}, InvalidProblemError, "out is on meta"),
    ({"a": ones(4, 8).requires_grad_()}, NotSupportedError, "gradient through out="),
    ({"out": ones(4, 6).requires_grad_()}, NotSupportedError, "gradient through out="),
]


@pytest.mark.parametrize(("changes", "error", "words"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refusals(changes, error, words):
    out = ones(4, 6)
    with pytest.raises(error, match=words):
        bt.gemm(**{"a": ones(4, 8), "b": ones(8, 6), "out": out} | changes)
    assert torch.equal(out, ones(4, 6))


def test_linear_names_the_weight_as_it_was_given():
    with pytest.raises(InvalidProblemError, match=r"\(4, 8\).*\(6, 7\)"):
        bt.linear(ones(4, 8), ones(6, 7))


def test_gemv_refuses_a_vector_of_another_length():
    with pytest.raises(InvalidProblemError, match=r"\(4, 8\).*\(4,\)"):
        bt.gemv(ones(4, 8), ones(4))


def test_a_size_past_the_limit_is_refused_before_its_result_is_allocated():
    with pytest.raises(NotSupportedError, match=r"2\^31"):
        bt.gemm(ones(1, 1).expand(2**31, 1), ones(1, 1).expand(1, 2**20))


def test_freed_storage_is_refused():
    a = ones(4, 8)
    checked_gemm(a, ones(8, 6))
    a.untyped_storage().resize_(0)
    with pytest.raises(InvalidProblemError, match="no memory"):
        bt.gemm(a, ones(8, 6))


@pytest.mark.gpu
def test_operands_on_different_devices(device):
    with pytest.raises(InvalidProblemError, match=r"cuda.*bias is on cpu"):
        bt.gemm(ones(4, 8).to(device), ones(8, 6).to(device), bias=ones(6))
