"""`out=`."""

import pytest
import torch

import baracuda_triton as bt

from .support import problems_of


@pytest.mark.parametrize("name", ["a", "b", "c", "c.mT", "bias"])
def test_out_may_overlap_an_input(random, name):
    tensors = {"a": random(160, 160), "b": random(160, 160), "c": random(160, 160), "bias": random(160)}
    out = tensors["c"].mT if name == "c.mT" else tensors.get(name)
    if name == "bias":
        out = random(160, 160)
        tensors["bias"] = out[0]
    expected = bt.reference.expect(**tensors)
    assert bt.gemm(**tensors, out=out) is out
    expected.check(out)


def test_overlap_is_found_on_a_warm_call_too(host):
    a, b, buffer = host(160, 16), host(16, 16), host(176, 16)
    bt.gemm(a, b, out=host(160, 16))
    expected = bt.reference.expect(buffer[:160], b)
    expected.check(bt.gemm(buffer[:160], b, out=buffer[16:]))


def test_column_slices_and_c_itself_are_written_in_place(host):
    buffer, b = host(8, 32), host(16, 16)
    left, right = buffer[:, :16], buffer[:, 16:]
    expected = bt.reference.expect(left, b, right)
    (problem,) = problems_of(bt.gemm, left, b, right, out=right)
    assert problem.d.row_stride == 32
    expected.check(right)


def test_out_tells_autograd_that_it_changed(host):
    out, weight = host(4, 4), host(4, 4, grad=True)
    loss = (out * weight).sum()
    bt.gemm(host(4, 4), host(4, 4), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_follows_the_rules_of_inference_tensors(host):
    a = host(4, 4)
    with torch.inference_mode():
        out = host(4, 4)
        assert torch.equal(bt.gemm(a, a, out=out), bt.gemm(a, a))
    with pytest.raises(RuntimeError, match="inference tensor"):
        bt.gemm(a, a, out=out)


def test_vectors_are_written_in_place_unless_they_are_read(host):
    a, x, out = host(3, 16, 16), host(3, 16), host(16, 3).mT
    wanted = bt.gemv(a, x)
    [problem] = problems_of(bt.gemv, a, x, out=out)
    assert problem.d.col_stride == 3 and torch.equal(out, wanted)
    assert bt.gemv(a, x, out=x) is x and torch.equal(x, wanted)
