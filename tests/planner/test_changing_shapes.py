"""A layer whose rows change: what it launches does not depend on its history, and it seldom waits for the compiler."""

import random

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.planner import forget_plans
from baracuda_triton.planner.plan import plan_for
from baracuda_triton.runtime.launch import Descriptor, Integer

pytestmark = pytest.mark.parametrize("mock_gpu", ["sm90", "sm80"], indirect=True)


def empty(*shape, dtype=torch.bfloat16, grad=False):
    """The mock GPU computes nothing, so values do not matter."""
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def trained(rows, n, k, dtype=torch.bfloat16, **options):
    leaves = [empty(*shape, dtype=dtype, grad=True) for shape in [(rows, k), (n, k), (n,)]]
    result = bt.linear(*leaves, **options)
    torch.autograd.grad(result, leaves, torch.empty_like(result))


S4 = bt.Packed(empty(1024, 256, dtype=torch.uint8), bt.ElementKind.S4, -1, 512)
LAYERS = {
    "training": lambda rows: trained(rows, 1024, 256),
    "odd training": lambda rows: trained(rows, 1001, 203),
    "a head": lambda rows: trained(rows, 1, 256),
    "invariant": lambda rows: trained(rows, 128, 256, batch_invariant=True),
    "split f32": lambda rows: bt.linear(
        empty(rows, 1024, dtype=torch.float32), empty(1024, 1024).float(), precision="split"
    ),
    "residual": lambda rows: bt.linear(empty(rows, 3072), empty(768, 3072), c=empty(rows, 768), activation="gelu"),
    "4-bit": lambda rows: bt.linear(empty(rows, 512), S4, scale_b=empty(4, 1024, dtype=torch.float32)),
    "experts": lambda rows: bt.grouped_gemm(empty(rows, 256), empty(8, 256, 512), empty(8, dtype=torch.int32)),
    "channels first": lambda rows: bt.linear(empty(1, 256, rows).mT, empty(256, 256)),
    "first tokens": lambda rows: bt.linear(empty(1 + rows % 7, 1 + rows // 7, 256)[:, 0], empty(256, 256)),
}


def row_counts(count, most):
    generator = random.Random(0)
    drawn = (generator.choice([1, 8, 128]) * generator.randint(1, 2 ** generator.randint(1, 13)) for _ in range(count))
    return [rows % most or most for rows in drawn]


@pytest.mark.parametrize("name", LAYERS)
def test_a_replayed_launch_is_the_one_that_lowering_gives(mock_gpu, name):
    with bt.record_shapes() as recorded:
        seen = []
        for rows in dict.fromkeys(row_counts(40, 5000)):
            known, mock_gpu.launches = len(recorded), []
            LAYERS[name](rows)
            seen.append((recorded[known:], mock_gpu.launches))
    forget_plans()
    for problems, launches in reversed(seen):
        lowered = [
            x
            for problem in problems
            for wanted in recorded.preferences[problem]
            for x in plan_for(problem, wanted).launches
        ]
        for expected in lowered:
            assert any(matches(launch, expected) for launch in launches), (problems, expected)
    assert sum(len(problems) for problems, _ in seen) > 20


def matches(launch, expected):
    if (launch.kernel, launch.blocks) != (expected.kernel, expected.blocks):
        return False
    values = iter(launch.values)
    for argument in expected.kernel.runtime_arguments:
        value = next(values)
        if isinstance(argument, Descriptor):
            strides = [stride * argument.dtype.itemsize for stride in argument.strides[-2::-1]]
            numbers = [*argument.shape[::-1], *strides, *argument.shape, *argument.strides]
            if [next(values) for _ in numbers] != numbers:
                return False
        elif isinstance(argument, Integer) and value != argument.value:
            return False
    return True


@pytest.mark.parametrize("recorded_rows", [1, 100])
@pytest.mark.parametrize("name", LAYERS)
def test_nothing_compiles_after_warming_up(mock_gpu, name, recorded_rows):
    mock_gpu.listening = False
    with bt.record_shapes() as recorded:
        LAYERS[name](recorded_rows + (name == "channels first"))  # a single row shows no layout
    bt.warm_up(recorded, max_rows=3000)
    mock_gpu.compiles.clear()
    for rows in [*range(1, 40), *row_counts(150, 3000), 2999, 3000]:
        LAYERS[name](rows)
        assert not mock_gpu.compiles, rows


def test_a_model_with_changing_shapes_seldom_waits_for_the_compiler(mock_gpu):
    mock_gpu.listening, generator, stalls = False, random.Random(1), 0
    layers = [(empty(n, k), empty(n)) for n, k in [(768, 768), (3072, 768), (768, 3072)]]
    for _ in range(120):
        batch, length, before = generator.randint(1, 32), generator.randint(16, 512), len(mock_gpu.compiles)
        for weight, bias in layers:
            bt.linear(empty(batch, length, weight.shape[1]), weight, bias)
        bt.linear(empty(batch, length, 768)[:, 0], *layers[0])
        stalls += len(mock_gpu.compiles) > before
    assert 0 < stalls <= 4


def test_two_row_counts_compile_only_what_they_run(mock_gpu):
    for rows in (700, 1, 700):
        LAYERS["residual"](rows)
    assert set().union(*mock_gpu.compiles) == {launch.kernel for launch in mock_gpu.launches}
