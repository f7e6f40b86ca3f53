"""With `batch_invariant=True`, a row's bits depend on nothing but that row and the weights."""

import random as python_random

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ElementKind as Kind

F16, BF16, F32, F64, S8, E4M3 = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int8,
    torch.float8_e4m3fn,
)
TYPES = {  # x, the weight, the result, and options
    "f16": (F16, F16, F16, {}),
    "bf16 to f32": (BF16, BF16, F32, {}),
    "ieee": (F32, F32, F32, {"precision": "ieee"}),
    "tf32": (F32, F32, F32, {"precision": "tf32"}),
    "split": (F32, F32, F32, {"precision": "split"}),
    "f16x3": (F32, F32, F32, {"precision": "f16x3"}),
    "f64": (F64, F64, F64, {}),
    "s8": (S8, S8, F32, {}),
    "fp8": (E4M3, E4M3, F32, {}),
    "s8 weights": (BF16, S8, F32, {}),
    "fp8 weights": (F16, E4M3, F32, {}),
    "s4 weights": (BF16, Kind.S4, F32, {}),
}
ON_GPU = torch.cuda.is_available()
ROWS = 300 if ON_GPU else 20
SIZES = [(3, 1001), (1024, 1024), (136, 200), (2, 2048)] if ON_GPU else [(3, 101), (32, 64), (24, 40), (2, 64)]


def draw(random, dtype, *shape):
    if dtype is Kind.S4:
        return bt.pack(random.integers(*shape, low=-8, high=7), dtype)
    return random.integers(*shape) if dtype is S8 else random(*shape, dtype=dtype)


def moved(x, offset=0, multiple=1):
    """The same values `offset` elements into their storage, in rows padded to a `multiple`."""
    length = -(-x.shape[1] // multiple) * multiple
    return x.new_empty(offset + len(x) * length).as_strided(x.shape, (length, 1), offset).copy_(x)


def assert_same_bits(actual, expected, note=""):
    assert torch.equal(actual, expected), f"{int((actual != expected).sum())} of {actual.numel()} differ {note}"


def epilogue(random, generator, name, n, k):
    result = TYPES[name][2]
    by_row = {"c": random(ROWS, n, dtype=result), "scale_a": random.scales(ROWS, 1)}
    shared = {"bias": random(n, dtype=result), "scale_b": random.scales(n), "alpha": 0.3, "gated": n % 2 == 0}
    by_row, shared = ({key: x for key, x in terms.items() if generator.random() < 0.6} for terms in (by_row, shared))
    if name == "s4 weights":
        shared["scale_b"] = random.scales(-(-k // 64), n)
    return by_row, shared | {"beta": 0.9, "activation": generator.choice([None, "relu", "gelu", "gelu_tanh", "silu"])}


@pytest.mark.parametrize(("n", "k"), SIZES)
@pytest.mark.parametrize("name", TYPES)
def test_every_type_epilogue_and_alignment(random, name, n, k):
    a, b, result, options = TYPES[name]
    x, weight = draw(random, a, ROWS, k), draw(random, b, n, k)
    by_row, shared = epilogue(random, python_random.Random(f"{name} {n}"), name, n, k)

    def product(rows, place=moved):
        terms = {key: place(term[rows]) for key, term in by_row.items()}
        return bt.linear(place(x[rows]), weight, **terms, **shared, **options, out_dtype=result, batch_invariant=True)

    whole = product(slice(None))
    for rows in (slice(0, 1), slice(ROWS - 1, ROWS), slice(5, ROWS - 2)):
        assert_same_bits(product(rows), whole[rows], f"in rows {rows}")
    assert_same_bits(product(slice(3, 9), lambda x: moved(x, offset=1)), whole[3:9], "at an offset")
    assert_same_bits(product(slice(3, 9), lambda x: moved(x, multiple=16)), whole[3:9], "in padded rows")


@pytest.mark.gpu
def test_a_large_f32_layer_with_c(random):
    x, weight, c = (random(rows, 4096, dtype=F32) for rows in (64, 4096, 64))
    whole = bt.linear(x, weight, c=c, beta=0.9, batch_invariant=True)
    assert_same_bits(bt.linear(x[9:10], weight, c=c[9:10], beta=0.9, batch_invariant=True), whole[9:10])


@pytest.mark.parametrize("name", ["f16", "ieee", "tf32", "split", "fp8", "s8 weights"])
def test_a_group_of_a_list_ignores_the_others(random, name):
    a, b, result, options = TYPES[name]
    sizes = [(5, 16, 256), (ROWS, 2048 if ON_GPU else 128, 512), (1, 3, 77)]
    xs, ys = [draw(random, a, m, k) for m, _, k in sizes], [draw(random, b, n, k).mT for _, n, k in sizes]
    cs = [random(m, n, dtype=result) for m, n, _ in sizes]
    options = options | {"beta": 0.9, "alpha": 0.3, "out_dtype": result, "batch_invariant": True}
    alone, *joined = (bt.grouped_gemm(xs[:count], ys[:count], c=cs[:count], **options)[0] for count in (1, 2, 3))
    for each in joined:
        assert_same_bits(each, alone)


@pytest.mark.parametrize("name", ["f16", "tf32", "split"])
def test_an_expert_ignores_the_others(random, name):
    dtype, _, _, options = TYPES[name]
    x, experts = random(ROWS, 256, dtype=dtype), random(9, 64, 256, dtype=dtype).mT
    options = options | {"activation": "gelu", "batch_invariant": True}
    whole = bt.grouped_gemm(x, experts, random.offsets(*range(2, 18, 2), ROWS), **options)
    assert_same_bits(bt.grouped_gemm(x[2:3], experts[1:2], random.offsets(1), **options), whole[2:3])


@pytest.mark.parametrize("name", ["f16", "ieee"])
def test_gemv_ignores_other_vectors_and_rows(random, name):
    a, x = (random(rows, 1001, dtype=TYPES[name][0]) for rows in (ROWS, 3))
    whole = bt.gemv(a, x, batch_invariant=True)
    assert_same_bits(bt.gemv(a[7:9], x[1], batch_invariant=True), whole[1, 7:9])


@pytest.mark.parametrize("kind", [Kind.BF16, Kind.F32])
def test_a_plan_ignores_how_its_operands_lie(random, kind):
    size = 512 if ON_GPU else 64
    x, weight = random(ROWS, size, dtype=kind.dtype), random(size, size, dtype=kind.dtype)

    def run(x):
        descriptor = bt.GemmDescriptor(len(x), size, size, kind, out_dtype=F32)
        plan = bt.GemmPlan.select(descriptor, bt.PlanPreference(batch_invariant=True))
        d = x.new_empty(len(x), size, dtype=F32)
        plan.run(x, weight.mT, d, workspace=x.new_empty(plan.workspace_size(), dtype=torch.uint8))
        return d

    assert_same_bits(run(moved(x[4:5], offset=1)), run(x)[4:5])


def test_the_gradient_of_a_row_is_invariant_too(random):
    x, weight, grad = random(ROWS, 64, dtype=F32), random(1024, 64, dtype=F32), random(ROWS, 1024, dtype=F32)

    def gradient(rows):
        own = x[rows].requires_grad_()
        return torch.autograd.grad(bt.linear(own, weight, batch_invariant=True), own, grad[rows])[0]

    assert_same_bits(gradient(slice(2, 3)), gradient(slice(None))[2:3])
