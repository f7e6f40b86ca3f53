import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from baracuda_triton import Packed, pack, unpack
from baracuda_triton.errors import InvalidProblemError, NotSupportedError
from baracuda_triton.types import ElementKind as Kind

RANGES = {Kind.S4: (-8, 7), Kind.U4: (0, 15), Kind.BIN: (0, 1)}


@pytest.mark.parametrize("kind", RANGES, ids=str)
@given(shape=st.lists(st.integers(0, 19), min_size=1, max_size=3), data=st.data())
def test_unpack_undoes_pack(device, kind, shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtype = data.draw(st.sampled_from([torch.int8, torch.int64, torch.float32]))
    low, high = RANGES[kind]
    values = torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    packed = pack(values, kind, dim)
    assert packed.shape == values.shape
    assert packed.data.shape[dim] == -(-shape[dim] // kind.packing)
    assert torch.equal(unpack(packed).to(dtype), values)
    if len(shape) > 1:
        assert torch.equal(unpack(packed.mT).to(dtype), values.mT)


def test_the_lowest_index_is_in_the_lowest_bits():
    assert pack(torch.tensor([1, -2, 7]), Kind.S4, 0).data.tolist() == [0xE1, 0x07]
    assert pack(torch.tensor([15, 2]), Kind.U4, 0).data.tolist() == [0x2F]
    assert pack(torch.tensor([1, 0, 0, 0, 0, 0, 1, 1, 0, 1]).bool(), Kind.BIN, 0).data.tolist() == [0xC1, 0x02]


def test_the_packed_dimension_is_contiguous():
    assert pack(torch.zeros(8, 6), Kind.U4, 0).data.stride() == (1, 4)


def test_unused_bits_are_ignored():
    assert unpack(Packed(torch.tensor([0xFD], dtype=torch.uint8), Kind.BIN, -1, 3)).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("kind", "value", "dtype"),
    [
        (Kind.S4, 8, torch.int8),
        (Kind.S4, -9, torch.int32),
        (Kind.S4, 255, torch.uint8),
        (Kind.U4, -1, torch.int8),
        (Kind.U4, 259, torch.int64),
        (Kind.BIN, 2, torch.uint8),
        (Kind.U4, 1.5, torch.float32),
        (Kind.S4, torch.nan, torch.float16),
    ],
)
def test_a_value_out_of_range_is_named(device, kind, value, dtype):
    values = torch.zeros(3, 4, dtype=dtype, device=device)
    values[2, 1] = value
    with pytest.raises(InvalidProblemError, match=rf"value {value} at index \(2, 1\)"):
        pack(values, kind, -1)


def test_bad_arguments_are_refused():
    data = torch.zeros(2, 3, dtype=torch.uint8)
    with pytest.raises(NotSupportedError, match="S4, U4 and BIN"):
        pack(data, Kind.S8, 0)
    with pytest.raises(InvalidProblemError, match="dim is 2"):
        pack(data, Kind.U4, 2)
    with pytest.raises(InvalidProblemError, match="take 4 bytes"):
        Packed(data, Kind.U4, -1, 7)
    with pytest.raises(InvalidProblemError, match="uint8"):
        Packed(data.int(), Kind.U4, -1, 6)
    with pytest.raises(InvalidProblemError, match="Tensor"):
        unpack(data)


def test_packed_values_travel_through_torch():
    values = torch.arange(-6, 6).reshape(3, 4)
    packed = pack(values, Kind.S4, 0)
    file = io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    compiled = torch.compile(lambda p: p.t().t(), fullgraph=True, backend="aot_eager")
    for copy in (pytree.tree_map(torch.clone, packed), torch.load(file), compiled(packed), packed.to("cpu")):
        assert torch.equal(unpack(copy).long(), values)
