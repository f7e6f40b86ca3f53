"""Loading and storing each type: every code, ties, saturation and NaN."""

import pytest
import torch

from baracuda_triton.reference.product import store
from tests.support.cases import Family
from tests.support.paths import multiply, prepared

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        *[(path, kind) for path in ("pointer", "tma_1") for kind in ("e4m3", "e5m2")],
        *[("swap", kinds) for kinds in ("f16*e4m3", "bf16*e5m2", "bf16*s8")],
    ],
)
def test_all_256_codes(path, kinds):
    family = Family(kinds, out_dtype=torch.float32)
    codes = torch.arange(256, dtype=torch.uint8).view(family.b_kind.dtype).float()
    values, ones = torch.zeros(16, 256), torch.ones(16, 16)
    values[3] = codes
    assert_same(multiply(family, path, ones, values), codes.expand(16, 256))
    if family.a_kind is family.b_kind:
        assert_same(multiply(family, path, values.T, ones).T, codes.expand(16, 256))


def stored(kind, dtype, values):
    """The sum is 0, so the store is given C exactly."""
    c = torch.cat([values, values.new_zeros(-len(values) % 512)]).reshape(-1, 32)
    family = Family(kind, out_dtype=dtype, c=True)
    return multiply(family, "pointer", torch.zeros(len(c), 16), torch.zeros(16, 32), c=c).flatten()[: len(values)]


@pytest.mark.parametrize("dtype", [E4M3, E5M2, torch.float16, torch.bfloat16], ids=str)
def test_floats_round_to_nearest_even_and_only_fp8_saturates(dtype):
    bits = torch.arange(127, dtype=torch.int8) if dtype.itemsize == 1 else torch.arange(0, 2**15 - 1, 31).short()
    below, above = bits.view(dtype).float(), (bits + 1).view(dtype).float()
    ties = below / 2 + above / 2
    beyond = torch.tensor([464, 465, 61440, 65519, 65520, 3.4e38, torch.inf, torch.nan])
    values = torch.cat([below, ties, ties.nextafter(below), ties.nextafter(above), beyond])
    values = torch.cat([values, -values])
    assert_same(stored("e4m3", dtype, values), store(values.double(), dtype))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.int8, [0, 2, 2, -2, 127, -128, 127, 127, -128, 0]),
        (torch.uint8, [0, 2, 2, 0, 255, 0, 255, 255, 0, 0]),
        (torch.int32, [0, 2, 2, -2, 300, -300, 2**23 + 1, 2**31 - 1, -(2**31), 0]),
    ],
    ids=str,
)
def test_integers_round_to_nearest_even_and_saturate(dtype, expected):
    values = torch.tensor([0.5, 1.5, 2.5, -1.5, 300, -300, 2**23 + 1, 2.0**31, -torch.inf, torch.nan])
    assert stored("s8", dtype, values).tolist() == expected


@pytest.mark.parametrize("path", ["pointer", "pack", "gemv_column", "tma_1"])
def test_tf32_rounds_to_nearest_and_keeps_infinities_and_nan(path):
    full_nan = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32).item()
    given = torch.tensor([1 + 3 * 2**-12, 1 + 2**-12, -1 - 3 * 2**-12, torch.inf, -torch.inf, full_nan, *range(10)])
    rounded = torch.tensor([1 + 2**-10, 1, -1 - 2**-10, torch.inf, -torch.inf, torch.nan, *range(10)])
    values, ones = torch.zeros(16, 16), torch.ones(16, 16)
    values[:, 0] = given
    family = Family("tf32", layout="rrr")
    assert_same(multiply(family, path, values, ones)[:, 0], rounded)
    assert_same(multiply(family, path, ones, values.T)[0], rounded)


@pytest.mark.parametrize("k", [1, 7, 32, 40, 96, 129, 255])
def test_spare_bits_of_the_last_byte_do_not_count(k):
    workload, plan = prepared(Family("bin", "ragged"), "pointer", 1, 3, k)
    workload.buffers["a"].view.fill_(0xFF)
    workload.buffers["b"].view.fill_(0)
    workload.run_guarded(plan)
    assert workload.buffers["d"].view.flatten().tolist() == [k] * 3
