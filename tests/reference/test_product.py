"""The reference against Python's own arithmetic, and against values worked out on paper."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baracuda_triton import pack, reference
from baracuda_triton.errors import InvalidProblemError, NotSupportedError
from baracuda_triton.reference.product import store
from baracuda_triton.types import ElementKind as Kind

FORMULAS = {
    None: lambda x: x,
    "relu": lambda x: max(x, 0.0),
    "gelu": lambda x: x * math.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + math.exp(-x)),
}


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 5), st.sampled_from(list(FORMULAS)), st.booleans())
def test_every_term_of_the_formula(device, m, half, k, activation, gated):
    n, f = 2 * half, FORMULAS[activation]
    shapes = {"a": (2, m, k), "b": (k, n), "c": (m, n), "bias": (n,), "scale_a": (m, 1), "scale_b": (n,)}
    tensors = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    a, b, c, bias, scale_a, scale_b = (x.tolist() for x in tensors.values())

    def before(h, i, j):
        total = math.fsum([0.25] + [a[h][i][p] * b[p][j] for p in range(k)])
        return 0.5 * scale_a[i][0] * scale_b[j] * total - 2 * c[i][j] + bias[j]

    def row(h, i):
        if gated:
            return [f(before(h, i, j)) * before(h, i, half + j) for j in range(half)]
        return [f(before(h, i, j)) for j in range(n)]

    on_device = {name: x.to(device) for name, x in tensors.items()}
    actual = reference.gemm(**on_device, alpha=0.5, beta=-2, activation=activation, gated=gated, initial=0.25)
    expected = torch.tensor([[row(h, i) for i in range(m)] for h in range(2)], dtype=torch.float64)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("left", "right"), [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 2))]
)
def test_shapes_are_those_of_matmul(left, right):
    a, b = random(*left), random(*right, seed=1)
    c = random(*(a @ b).shape, seed=2)
    torch.testing.assert_close(reference.gemm(a, b, c), a @ b + c)
    reference.assert_within_bound(a @ b + c, a, b, c)


@given(st.integers(0, 70), st.integers(0, 99))
def test_xor_popcount(device, k, seed):
    a, b = random(3, k, seed=seed) > 0, random(k, 2, seed=seed + 1) > 0
    actual = reference.gemm(pack(a.to(device), Kind.BIN, 1), pack(b.to(device), Kind.BIN, 0), initial=7)
    assert actual.dtype == torch.int32
    assert actual.tolist() == (7 + (a[:, :, None] ^ b).sum(1)).tolist()


def test_integer_sums_saturate_once_or_wrap(device):
    a = torch.full((1, 40000), 255, dtype=torch.uint8, device=device)
    assert reference.gemm(a, a.T).item() == 2**31 - 1
    assert reference.gemm(a, a.T, inner_product="multiply_add").item() == 255 * 255 * 40000 - 2**32
    assert reference.gemm(a, a.T, initial=-(2**30)).item() == 255 * 255 * 40000 - 2**30


def test_scales_for_groups_along_k():
    weights = pack(torch.ones(70, 1), Kind.S4, 0)
    scales = torch.tensor([[1.0], [10.0], [100.0]])
    assert reference.gemm(torch.ones(1, 70).half(), weights, scale_b=scales).item() == 32 + 320 + 600


def test_tf32_rounds_its_inputs():
    a, one = torch.tensor([[1 + 3 * 2**-12]]), torch.ones(1, 1)
    assert reference.gemm(a, one, precision="tf32").item() == 1 + 2**-10
    assert reference.gemm(a, one).item() == a.item()


def test_c_is_not_read_when_beta_is_zero():
    one, out = torch.ones(1, 1), torch.zeros(1, 1)
    assert reference.gemm(one, one, one * torch.nan, beta=0, out=out) is out
    assert out.item() == 1


@pytest.mark.parametrize(
    ("dtype", "values", "stored"),
    [
        (torch.bfloat16, [1 + 2**-8 + 2**-40, 1 + 2**-8, 1 + 3 * 2**-8], [1 + 2**-7, 1, 1 + 2**-6]),
        (torch.float16, [65519.999, 65520, 2**-25, 2**-25 + 2**-60], [65504, math.inf, 0, 2**-24]),
        (torch.float8_e4m3fn, [1e9, -math.inf, 17, 3 * 2**-10], [448, -448, 16, 2**-8]),
        (torch.float8_e5m2, [1e9, -math.inf, 9], [57344, -57344, 8]),
        (torch.int8, [0.5, 1.5, 2.5, -1.5, 300, math.nan, -math.inf], [0, 2, 2, -2, 127, 0, -128]),
        (torch.int32, [3e9, math.inf], [2**31 - 1] * 2),
    ],
)
def test_the_store_rounds_once(device, dtype, values, stored):
    assert store(torch.tensor(values, dtype=torch.float64, device=device), dtype).double().tolist() == stored


def test_bad_arguments_are_refused():
    a = torch.ones(2, 3)
    with pytest.raises(InvalidProblemError, match=r"\(2, 3\).*\(2, 3\)"):
        reference.gemm(a, a)
    with pytest.raises(NotSupportedError, match="complex64"):
        reference.gemm(a.cfloat(), a.cfloat().T)
    with pytest.raises(NotSupportedError, match="xor_popcount"):
        reference.gemm(a, a.T, inner_product="xor_popcount")
    with pytest.raises(InvalidProblemError, match="even n"):
        reference.gemm(a.T, a, gated=True)
