import contextlib
import csv
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import baracuda_triton as bt
from baracuda_triton.errors import InvalidProblemError
from baracuda_triton.planner.user_tables import table_key
from baracuda_triton.problem import HOST
from baracuda_triton.tuning.shape_lists import read_shapes, write_shapes
from baracuda_triton.tuning.shapes import CHOICES, OPTIONS, Shape

CLEAN = "m,n,k,dtype,bias,activation\n16,4096,1024,bf16,true,gelu\n1,32000,4096,f16,false,\n"
SHAPES = [Shape(16, 4096, 1024, bias=True, activation="gelu"), Shape(1, 32000, 4096, dtype="f16")]
SAVED = {
    "clean": CLEAN.encode(),
    "excel": CLEAN.upper().replace("\n", "\r\n").encode("utf-8-sig"),
    "excel in europe": (
        "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4.096").replace("16;4", "16,00;4")
    ).encode(),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title and empty cells": ("Modèle,,\n,,\n" + CLEAN.replace("\n", ",,\n,,,\n")).encode("cp1252"),
    "formatted numbers": CLEAN.replace("32000", '"32,000"').replace("1024", "1024.0").replace("4096", "4 096").encode(),
    "typed": b"# sizes are m, n, k\nK, N, M, Bias, DType, Activation\n1024, 4096, 16, yes, bfloat16, GELU\n"
    b"# the head\n4096, 32000, 1, , half",
    "pandas": b",m,n,k,dtype,bias,activation\n0,16,4096,1024,bf16,True,gelu\n1,1,32000,4096,f16,False,\n",
    "two lists joined": (CLEAN + CLEAN).encode(),
}
fuzz = settings(max_examples=60, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.csv"


@pytest.mark.parametrize("saved", SAVED)
def test_however_it_was_saved_it_reads_the_same(path, saved):
    path.write_bytes(SAVED[saved])
    assert read_shapes(path) == SHAPES


def test_other_columns_are_named_and_ignored(path):
    path.write_text('layer,m,n,k\n"up, then\ndown",8,16,32\n')
    with pytest.warns(match="ignoring .*: layer"):
        assert read_shapes(path) == [Shape(8, 16, 32)]


CHANGING = {
    "a column layout": "a_t=False b_t=1 transa=T transB=N trans_a=true TransposeB=yes opA=T a_column_major=True",
    "b_dtype .B, the weights": "q_dtype_w=torch.int8 in_dtype=f16 otype=h a_type=f16_r a_dtype=f16 model_dtype=f16",
    "as batch": "B=8 batch_size=8 batch_count=8 batchCount=8 BATCHCOUNT=8 num_batches=8 runtime_batch=8",
    "as groups.*as scale_group": "group_size=128 num_experts=8 expert_count=8",
    "in bias.*in activation": "act=gelu act_name=tanh has_bias=1 scaleAB=True beta=0.5",
    "use a recording": "lda=4096 stride_a=64",
    "say that with the fields": "E=8 L=8.0 fused=true mode=NT w=int4 sku=gemm_f16_rrr q=QuantType.per_Token",
}


@pytest.mark.parametrize("rows", ["1,2,3,{0}", "1,2,3,{0}\n4,5,6,{0}", "1,2,3\n1,2,3,{0}"])
@pytest.mark.parametrize(("column", "remedy"), [(c, remedy) for remedy in CHANGING for c in CHANGING[remedy].split()])
def test_a_column_that_changes_the_product_is_refused_until_marked_as_a_note(path, column, remedy, rows):
    title, cell = column.split("=")
    path.write_text(f"m,n,k,{title}\n{rows.format(cell)}")
    with pytest.raises(InvalidProblemError, match=rf"column 4 \({title}\): .*{remedy}"):
        read_shapes(path)
    path.write_text(f"m,n,k,note_{title}\n{rows.format(cell)}")
    with pytest.warns(match="ignoring"):
        assert read_shapes(path)[0] == Shape(1, 2, 3)


@pytest.mark.parametrize(
    "column",
    [
        *("name=gemm_f16", "Model=7", "layer_type=mlp", "Notes=fp8 next", "kernelName=tn_bf16", "#=7", "count=7"),
        *("num_calls=7", "Time (µs)=7", "TFLOP/s=7", "GB/s=7", "torch_bf16_us=7", "batch_time=7", "transformer=bert"),
        *("owner=Ada", "efficiency=0.93", "lda="),
    ],
)
def test_rows_that_differ_in_a_label_or_a_measurement_are_one_shape(path, column):
    title, cell = column.split("=")
    path.write_text(f"m,n,k,{title}\n1,2,3,{cell}\n1,2,3,{cell * 2}\n", encoding="utf-8")
    with pytest.warns(match="ignoring"):
        assert read_shapes(path) == [Shape(1, 2, 3)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "columns called m, n and k"),
        ("16,32,64\n", "columns called m, n and k"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,dtpye\n1,2,3,f16\n", r"line 1: .*\n.*dtpye.* to dtype"),
        ("m,n,k,,\n1,2,3,,f16\n", r"line 1: .*\n.*column 5 .*'f16', so give it a title"),
        (",m,n,k\n8,1,2,3\n", r"line 1: .*\n.*column 1 .*'8', so give it a title"),
        ("m,n,k,x,x\n1,2,3,8,\n", r"line 1: .*\n.*column 4 .*'8'"),
        ("m,n,k,a_t,b_t\n1,2,3,0,1\n", r"line 1: .*note_.*\n.*a_t.*layout.*\n.*b_t.*layout"),
        ("title\n1,2,3\nm,n,k\n4,5,6\n", "line 2: move this row below the header"),
        ("name,m,n,k\nup,1,2,3\ndown,1,3,2\nTotal,2,5,5\n", "line 4: 'Total' sums up other rows"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: .*2 columns called m"),
        ("title\nm,n,k\n1,2,3\n\n1,2\n", "line 5: k is missing"),
        ("m,n,k\n1,4,096,8\n", "line 2: it has 4 cells"),
        ("m;n;k\n1;32.000;8\n", "line 2: n is '32.000', which could be 32 or 32000"),
        ("m,n,k\n1,4.10E+03,8\n", "n is '4.10E\\+03', which is not a whole number"),
        ("m,n,k\n1,2,0.500\n", "k is '0.500'"),
        ("m,n,k\n0,2,3\n", "line 2: m is 0"),
        ("m,n,k\n#N/A,2,3\n", "line 2: m is '#N/A'"),
        ("m,n,k,bias\n1,2,3,maybe\n", "bias is 'maybe'"),
        ("m,n,k,dtype\n1,2,3,f8\n", "line 2: dtype is 'f8'"),
        ('m,n,k\n1,2,"3\n', "line 2: unexpected end"),
    ],
)
def test_a_fault_is_named_with_its_line(path, text, words):
    path.write_text(text)
    with pytest.raises(InvalidProblemError, match=f"shapes.csv.*{words}"):
        read_shapes(path)


def test_a_missing_or_huge_file_is_refused(path):
    with pytest.raises(InvalidProblemError, match="No such file"):
        read_shapes(path)
    path.write_bytes(bytes(17 << 20))
    with pytest.raises(InvalidProblemError, match="larger than 16 MiB"):
        read_shapes(path)


@fuzz
@pytest.mark.filterwarnings("ignore:.*ignoring columns")
@given(st.integers(0, len(CLEAN)), st.integers(0, 4), st.binary(max_size=4) | st.text('",;.-0\n ').map(str.encode))
def test_any_damage_gives_shapes_or_a_message_with_the_files_name(path, at, lost, inserted):
    path.write_bytes(CLEAN[:at].encode() + inserted + CLEAN[at + lost :].encode())
    try:
        assert read_shapes(path)
    except InvalidProblemError as error:
        assert str(path) in str(error)


def values_of(field):
    if field.name in CHOICES:
        return st.sampled_from(list(CHOICES[field.name]))
    return st.booleans() if field.type is bool else st.sampled_from([1, 32])


@st.composite
def shapes(draw):
    """Options are added one at a time, and kept where they fit those before."""
    sizes, options = draw(st.tuples(*[st.sampled_from([1, 2, 64, 4098])] * 3)), {}
    for field in OPTIONS:
        more = options | {field.name: draw(st.just(field.default) | values_of(field))}
        with contextlib.suppress(bt.BaracudaError):
            Shape(*sizes, **more)
            options = more
    return Shape(*sizes, **options)


@fuzz
@given(shapes())
def test_any_shape_survives_a_list_and_a_problem(path, shape):
    write_shapes(path, [shape, shape])
    assert read_shapes(path) == [shape]
    problem = shape.problem(HOST)
    assert table_key(Shape.of(problem).problem(HOST)) == table_key(problem)


def test_a_recorded_training_step_is_saved_as_a_list(path):
    x, weight, bias = (torch.ones(size, requires_grad=True) for size in [(8, 32), (16, 32), (16,)])
    bt.linear(x, weight, bias, activation="gelu")  # what was planned before must be recorded too
    with bt.record_shapes(path) as recorded:
        for _ in range(2):
            bt.linear(x, weight, bias, activation="gelu").backward(torch.ones(8, 16))
    saved = read_shapes(path)
    assert {(shape.m, shape.n, shape.k) for shape in saved} >= {(8, 16, 32), (8, 32, 16), (16, 32, 8)}
    assert [table_key(shape.problem(HOST)) for shape in saved] == [table_key(problem) for problem in recorded]


def record(path):
    with bt.record_shapes(path):
        bt.linear(*(torch.ones(rows, 32, dtype=torch.bfloat16) for rows in (8, 16)))


def test_an_empty_recording_keeps_the_list(path):
    path.write_text(CLEAN)
    with pytest.warns(match="no product was recorded") as caught, bt.record_shapes(path):
        pass
    assert path.read_text() == CLEAN
    assert caught[0].filename == __file__


@pytest.mark.parametrize("old", ["", "m,n,k,dtype\n", CLEAN, "name,m,n,k\nup,1,2,3\n"])
def test_a_recording_replaces_a_list_and_keeps_its_link_and_mode(path, old):
    path.write_text(old)
    path.chmod(0o640)
    link = path.with_name("link.csv")
    link.symlink_to(path.name)
    record(link)
    assert read_shapes(path) == [Shape(8, 16, 32)]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert set(path.parent.iterdir()) == {path, link}


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_a_write_that_stops_keeps_the_list(path, monkeypatch, fault):
    def stop(*_):
        raise fault

    path.write_text(CLEAN)
    monkeypatch.setattr(csv.DictWriter, "writerows", stop)
    with pytest.raises(fault):
        record(path)
    assert path.read_text() == CLEAN
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("text", ["import torch\n", "f(a, m, n, k, b)\n", "| m | n | k |\n|-|-|-|\n", "\0\1\2"])
def test_another_file_is_refused_before_the_block_and_after_it(path, text):
    with pytest.raises(InvalidProblemError, match="will not replace"), bt.record_shapes(path):
        bt.linear(torch.ones(8, 32), torch.ones(16, 32))
        path.write_text(text)
    with pytest.raises(InvalidProblemError, match="will not replace"), bt.record_shapes(path):
        pytest.fail("the block ran")
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["missing/shapes.csv", "pipe/shapes.csv", "pipe", "."])
def test_a_path_that_cannot_be_written_is_refused_before_the_block(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidProblemError, match=re.escape(str(tmp_path))), bt.record_shapes(tmp_path / name):
        pytest.fail("the block ran")


def test_the_path_is_where_it_was_when_the_block_began(path, monkeypatch):
    (path.parent / "run").mkdir()
    monkeypatch.chdir(path.parent)
    with bt.record_shapes(path.name):
        bt.linear(torch.ones(8, 32), torch.ones(16, 32))
        monkeypatch.chdir("run")
    assert len(read_shapes(path)) == 1
