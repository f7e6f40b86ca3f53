"""The names and signatures."""

import inspect
import pickle
import pydoc
from pathlib import Path

import pytest

from baracuda_triton import catalogue

from .calls import function

SYMBOLS = (Path(__file__).parent / "data" / "symbols.txt").read_text().split()
MATRICES = "m n k a lda b ldb c ldc d ldd"
BATCHES = "m n k a lda stride_a b ldb stride_b c ldc stride_c d ldd stride_d"
TABLES = "d_problem_sizes d_ptr_a d_ptr_b d_ptr_c d_ptr_d d_lda d_ldb d_ldc d_ldd h_problem_sizes"


def test_the_symbols_are_the_c_librarys():
    assert [name for name in dir(catalogue) if name.startswith("baracuda_")] == sorted(SYMBOLS)
    assert (len(SYMBOLS), len(set(catalogue.SKUS))) == (218, 72)


def test_each_is_an_ordinary_documented_function():
    manual = pydoc.plain(pydoc.render_doc(catalogue))
    for name in SYMBOLS:
        target = getattr(catalogue, name)
        assert f"{name}(" in manual
        assert target.__doc__
        assert pickle.loads(pickle.dumps(target)) is target


@pytest.mark.parametrize(
    ("name", "operation", "parameters"),
    [
        ("gemm_s8_rcr", "run", f"{MATRICES} alpha beta workspace workspace_bytes stream"),
        ("gemm_s8_rcr", "can_implement", MATRICES),
        ("gemm_s8_rcr", "workspace_size", "m n k"),
        ("gemm_bias_gelu_f64_rrr", "run", f"{MATRICES} bias alpha beta workspace workspace_bytes stream"),
        ("gemm_bias_gelu_f64_rrr", "can_implement", f"{MATRICES} bias"),
        ("gemm_batched_f16_rcr", "run", f"{BATCHES} alpha beta batch_count workspace workspace_bytes stream"),
        ("gemm_batched_f16_rcr", "can_implement", f"{BATCHES} batch_count"),
        ("gemm_batched_f16_rcr", "workspace_size", "m n k batch_count"),
        ("grouped_gemm_f16_rcr", "sufficient", "h_m h_n h_k group_count"),
        ("grouped_gemm_f16_rcr", "scratch_bytes", "h_m h_n h_k group_count threadblock_count"),
        ("grouped_gemm_f16_rcr", "can_implement", "h_m h_n h_k group_count"),
        (
            "grouped_gemm_f16_rcr",
            "run",
            f"group_count threadblock_count {TABLES} alpha beta scratch scratch_bytes stream",
        ),
    ],
)
def test_argument_order(name, operation, parameters):
    assert list(inspect.signature(function(name, operation)).parameters) == parameters.split()
