import argparse
import functools

import numpy as np
import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.cli.shapes import add_shape_arguments, shapes_from
from baracuda_triton.errors import BaracudaError
from baracuda_triton.planner.user_tables import table_key
from baracuda_triton.problem import HOST
from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.types import ActivationKind, ElementKind


def zeros(*size, dtype=torch.bfloat16):
    return torch.zeros(size, dtype=dtype)


def typed(line):
    parser = argparse.ArgumentParser()
    add_shape_arguments(parser, required=False)
    return shapes_from(parser.parse_args(line.split()))


def test_every_spelling_of_a_shape_is_equal():
    plain = Shape(8, 16, 32, dtype="f16", activation="gelu")
    assert plain == Shape(np.int64(8), 16, 32, dtype=torch.float16, activation=ActivationKind.GELU, b_dtype="none")
    assert plain == Shape(8, 16, 32, dtype=ElementKind.F16, activation="GELU", layout="RCR")
    assert repr(plain) == "Shape(8, 16, 32, dtype='f16', activation='gelu')"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"m": 0}, "m is 0 .* at least 1"),
        ({"n": 2.5}, "n is 2.5 .* whole number"),
        ({"k": True}, "k is True"),
        ({"m": 2**31}, "below 2\\^31"),
        ({"dtype": "bf17"}, "dtype is 'bf17' .* bf16"),
        ({"dtype": torch.complex64}, "complex64"),
        ({"b_dtype": "f16"}, "bf16 by f16 is not supported"),
        ({"out_dtype": "f64"}, "float64 result"),
        ({"dtype": "s8", "bias": True}, "must name its out_dtype"),
        ({"bias": "no"}, "bias is 'no' .* True or False"),
        ({"bias_dtype": "f32"}, "needs bias"),
        ({"precision": "split"}, "for dtype f32"),
        ({"batch": 2, "groups": 2}, "exclude each other"),
        ({"grouping": "depth"}, "needs a number of groups"),
        ({"n": 15, "gated": True}, "must be even"),
        ({"scale_group": 64}, "s4 or u4"),
    ],
)
def test_a_bad_shape_names_its_fault(fields, words):
    with pytest.raises(BaracudaError, match=words):
        Shape(**{"m": 8, "n": 16, "k": 32} | fields)


def test_f32_follows_torchs_switch_unless_told(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    assert Shape(8, 8, 8, dtype="f32").problem(HOST).a_kind is ElementKind.F32_STRICT
    matmul.fp32_precision = "tf32"
    assert Shape(8, 8, 8, dtype="f32").problem(HOST).a_kind is ElementKind.F32
    assert Shape(8, 8, 8, dtype="f32", precision="ieee").problem(HOST).a_kind is ElementKind.F32_STRICT


F32, S8 = torch.float32, torch.int8
ENDS = torch.tensor([8, 16], dtype=torch.int32)
CALLS = {
    Shape(6, 16, 32, bias=True, activation="gelu"): lambda: bt.linear(
        zeros(2, 3, 32), zeros(16, 32), zeros(16), activation="gelu"
    ),
    Shape(1, 16, 32): lambda: bt.linear(zeros(32), zeros(16, 32)),
    Shape(1, 8, 32): lambda: bt.gemv(zeros(8, 32), zeros(32)),
    Shape(8, 1, 32): lambda: bt.gemm(zeros(8, 32), zeros(32, 1)),
    Shape(8, 16, 32, layout="rrr"): lambda: bt.gemm(zeros(8, 40)[:, 1:33], zeros(32, 16), zeros(8, 16)),
    Shape(8, 16, 32, layout="crr", batch=3): lambda: bt.gemm(zeros(3, 32, 8).mT, zeros(3, 32, 16)),
    Shape(8, 32, 32, activation="silu", gated=True): lambda: bt.linear(
        zeros(8, 32), zeros(32, 32), activation="silu", gated=True
    ),
    Shape(8, 16, 32, dtype="f32", precision="split"): lambda: bt.linear(
        zeros(8, 32, dtype=F32), zeros(16, 32, dtype=F32), precision="split"
    ),
    Shape(8, 16, 32, dtype="s8"): lambda: bt.linear(zeros(8, 32, dtype=S8), zeros(16, 32, dtype=S8)),
    Shape(8, 16, 32, dtype="s8", scales=True, out_dtype="f32"): lambda: bt.linear(
        zeros(8, 32, dtype=S8), zeros(16, 32, dtype=S8), scale_b=zeros(16, dtype=F32), out_dtype=F32
    ),
    Shape(8, 16, 64, b_dtype="s4", scale_group=32): lambda: bt.gemm(
        zeros(8, 64), bt.pack(zeros(16, 64, dtype=S8), ElementKind.S4, -1).mT, scale_b=zeros(2, 16, dtype=F32)
    ),
    Shape(16, 8, 32, groups=2): lambda: bt.grouped_gemm(zeros(16, 32), zeros(2, 8, 32).mT, ENDS),
    Shape(8, 32, 16, groups=2, grouping="depth", layout="crr"): lambda: bt.grouped_gemm(
        zeros(16, 8).mT, zeros(16, 32), ENDS
    ),
}


@pytest.mark.parametrize("shape", CALLS, ids=repr)
def test_a_typed_shape_names_the_entry_that_the_call_looks_up(shape):
    with bt.record_shapes() as recorded:
        CALLS[shape]()
    [problem] = recorded
    assert table_key(shape.problem(HOST)) == table_key(problem) == table_key(Shape.of(problem).problem(HOST))


def test_sizes_and_options_on_the_command_line():
    options = {"dtype": "f16", "b_dtype": "s4", "scale_group": 32, "bias": True}
    assert typed("1x16x32 8,16,64 --dtype f16 --b-dtype s4 --scale-group 32 --bias") == [
        Shape(1, 16, 32, **options),
        Shape(8, 16, 64, **options),
    ]
    assert typed("1 16 32") == [Shape(1, 16, 32)]


@pytest.mark.parametrize(
    ("line", "words"), [("16x32", "write MxNxK"), ("1 2", "write MxNxK"), ("--dtype f16", "--dtype applies to sizes")]
)
def test_a_bad_command_line_names_its_fault(line, words):
    with pytest.raises(BaracudaError, match=words):
        typed(line)
