"""`GemmPlan`: every kind of product, the forms that operands may take, and what is refused."""

import dataclasses
import gc
import weakref

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ActivationKind, ElementKind, EpilogueKind, GemmDescriptor, GemmPlan, LayoutSku
from baracuda_triton.backends import Config
from baracuda_triton.planner import forced
from baracuda_triton.problem import ARITHMETIC

from .operands import operands_for, values, workspace_for

E = ElementKind
M, N, K = 19, 48, 96


def describe(element=E.F16, **fields):
    return GemmDescriptor(**{"m": M, "n": N, "k": K, "element": element} | fields)


def run_and_check(plan, given, **instead):
    product = plan.descriptor
    expected = bt.reference.expect(
        **{name: operand for name, operand in given.items() if name != "d"},
        activation=product.activation and product.activation.value,
        gated=product.gated,
        out_dtype=product.out_dtype,
        precision={E.F32: "tf32", E.F32_STRICT: "split" if product.split_f32 else "ieee"}.get(product.element),
    )
    assert plan.can_implement(**given | instead) is bt.Status.SUCCESS
    plan.run(**{"workspace": workspace_for(plan, given["d"].device)} | given | instead)
    expected.check(given["d"])


PRODUCTS = {
    **{str(kind): describe(kind, batch=2) for kind in ElementKind},
    "rrr, bias, silu": describe(E.BF16, layout=LayoutSku.RRR, epilogue=EpilogueKind.BIAS_SILU),
    "gated": describe(E.BF16, activation=ActivationKind.SILU, gated=True),
    "tanh gelu to f32": describe(
        epilogue=EpilogueKind.BIAS, activation=ActivationKind.GELU_TANH, out_dtype=torch.float
    ),
    "bare s8": describe(E.S8, out_dtype=torch.int32),
    "scaled s8": describe(E.S8, epilogue=EpilogueKind.BIAS, scale_a=True, scale_b=True, out_dtype=torch.half, batch=2),
    "mixed fp8": describe(E.FP8_E4M3, b_element=E.FP8_E5M2, epilogue=EpilogueKind.BIAS, out_dtype=torch.float8_e4m3fn),
    "s8 weights": describe(b_element=E.S8, scale_b=True),
    "s4 weights in groups": describe(E.BF16, b_element=E.S4, scale_group=32, layout=LayoutSku.RRR),
    "split": describe(E.F32_STRICT, split_f32=True),
    "odd sizes": describe(m=7, n=13, k=21),
    "one row": describe(m=1, batch=3),
    "one column": describe(n=1, layout=LayoutSku.RRR),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_kind_of_product(name, device):
    plan = GemmPlan.select(PRODUCTS[name], bt.PlanPreference())
    given = operands_for(plan.descriptor, device)
    saturates = plan.descriptor.out_dtype in (torch.int8, torch.uint8)
    run_and_check(plan, given | ({"alpha": 2.0**-12} if saturates else {}))


@pytest.mark.parametrize("kinds", ARITHMETIC, ids=lambda kinds: f"{kinds[0]}-{kinds[1]}")
def test_each_served_pair_has_a_plan_that_describes_itself(kinds, device):
    plan = GemmPlan.select(describe(kinds[0], b_element=kinds[1]))
    assert plan.precision_guarantee == (*ARITHMETIC[kinds][:2], True, True)
    assert (plan.sku.element, plan.sku.b_element or plan.sku.element) == kinds
    assert plan.sku.backend is (bt.BackendKind.TRITON if device.type == "cuda" else bt.BackendKind.INTERPRETER)
    assert all(word in str(plan) for word in (str(plan.sku), "kernel:", "warps", "why:"))


def test_a_catalogue_product_has_the_catalogues_sku():
    descriptor = describe(E.S8, epilogue=EpilogueKind.BIAS_RELU)
    plan = GemmPlan.select(descriptor, bt.PlanPreference(allow_sm90a=False))
    assert str(plan.sku) == "gemm_bias_relu_f32bias_s8_rcr_sm80"
    assert plan.sku._replace(backend=bt.BackendKind.TRITON) in bt.catalogue.SKUS
    assert plan.descriptor.out_dtype == torch.int8


def test_a_plan_is_immutable_and_keeps_no_tensor(device):
    plan = GemmPlan.select(describe())
    for name in ("descriptor", "sku", "anything"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(plan, name, None)
    given = operands_for(plan.descriptor, device)
    run_and_check(plan, given)
    a = weakref.ref(given.pop("a"))
    gc.collect()
    assert a() is None


def test_views(device):
    plan = GemmPlan.select(describe(epilogue=EpilogueKind.BIAS, batch=2))
    given = operands_for(plan.descriptor, device) | {"c": values(E.F16, (M, N), device), "alpha": 2, "beta": -0.5}
    at = {name: given[name].data_ptr() for name in ("a", "b", "c", "d", "bias")}
    scratch = workspace_for(plan, device)
    views = {
        "a": bt.MatrixRef(at["a"], M, K, K, M * K),
        "b": bt.MatrixRef(at["b"], K, N, K, K * N),
        "c": bt.MatrixRef(at["c"], M, N, N),
        "d": bt.MatrixMut(at["d"], M, N, N, M * N),
        "bias": bt.VectorRef(at["bias"], N),
        "workspace": bt.Workspace(scratch.data_ptr(), len(scratch)),
    }
    run_and_check(plan, given, **views)


def test_c_may_be_d_or_a_repeated_row(device):
    plan = GemmPlan.select(describe())
    given = operands_for(plan.descriptor, device)
    run_and_check(plan, given | {"c": values(E.F16, (N,), device).expand(M, N)})
    run_and_check(plan, given | {"c": given["d"]})


def test_an_unaligned_view(device):
    plan = GemmPlan.select(describe())
    run_and_check(plan, operands_for(plan.descriptor, device) | {"a": values(E.F16, (M, K + 1), device)[:, 1:]})


def test_one_scale_and_then_one_for_each_row(device):
    plan = GemmPlan.select(GemmDescriptor(16, 32, 32, E.FP8_E4M3, scale_a=True, scale_b=True))
    given = operands_for(plan.descriptor, device)
    run_and_check(plan, given | {"scale_a": given["scale_a"][0, 0], "scale_b": given["scale_b"][:1]})
    run_and_check(plan, given)
    run_and_check(plan, given, scale_a=given["scale_a"][:, 0], scale_b=given["scale_b"][None])


def test_each_batch_may_have_its_own_bias(device):
    plan = GemmPlan.select(describe(epilogue=EpilogueKind.BIAS, batch=2))
    bias = values(E.F16, (2, 1, N), device)
    run_and_check(plan, operands_for(plan.descriptor, device) | {"bias": bias}, bias=bias[:, 0])


def test_alpha_ends_the_exactness_of_a_bare_sum(device):
    plan = GemmPlan.select(describe(E.S8, out_dtype=torch.int32))
    given = operands_for(plan.descriptor, device)
    run_and_check(plan, given)
    run_and_check(plan, given | {"alpha": 0.5})


@pytest.mark.parametrize("k", [32, 40, 96])
def test_the_tail_of_a_1_bit_row(k, device):
    plan = GemmPlan.select(GemmDescriptor(1, 8, k, E.BIN))
    run_and_check(plan, operands_for(plan.descriptor, device))


def test_batches_2_to_the_30_apart(device):
    plan = GemmPlan.select(GemmDescriptor(64, 64, 64, E.S8, batch=3, out_dtype=torch.int32))
    given = operands_for(plan.descriptor, device)
    a = torch.empty(2**31 + 4096, dtype=torch.int8, device=device).as_strided((3, 64, 64), (2**30, 64, 1))
    run_and_check(plan, given, a=a.copy_(given["a"]))


def test_a_long_fp8_sum_loses_nothing(device):
    plan = GemmPlan.select(GemmDescriptor(16, 16, 4096, E.FP8_E4M3, out_dtype=torch.float))
    a = torch.full((16, 4096), 1 / 16).index_fill(1, torch.tensor(0), 256).to(torch.float8_e4m3fn).to(device)
    d = torch.zeros(16, 16, device=device)
    plan.run(a, a.T, d, workspace=workspace_for(plan, device))
    assert (d - 65552).abs().max() < 1


def test_cpu_tensors_run_wherever_the_plan_was_selected():
    plan = GemmPlan.select(describe())
    run_and_check(plan, operands_for(plan.descriptor, "cpu"))


def test_a_plan_that_wants_a_workspace_insists_on_it(device):
    descriptor = describe(k=1024)
    with forced(lambda problem, preference: Config("pointer", 16, 16, 64, 4, 2, split=4)):
        plan = GemmPlan.select(descriptor)
    given = operands_for(plan.descriptor, device)
    for workspace in (None, workspace_for(plan, device)[:-1]):
        with pytest.raises(bt.WorkspaceError, match=f"must have {plan.workspace_size()}"):
            plan.run(**given, workspace=workspace)
    run_and_check(plan, given)
    assert GemmPlan.select(descriptor, bt.PlanPreference(max_workspace_bytes=0)).workspace_size() == 0


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"m": 0}, 2, "m is 0"),
        ({"batch": -1}, 2, "batch is -1"),
        ({"k": 2**31}, 3, "2\\^31"),
        ({"n": 7, "gated": True}, 2, "even"),
        ({"epilogue": EpilogueKind.BIAS_RELU, "activation": ActivationKind.SILU}, 2, "contradicts"),
        *(({"element": dtype}, 3, "ElementKind.F16") for dtype in (torch.complex64, torch.bool, torch.int64, "f16")),
        ({"b_element": E.BF16}, 3, "f16 x s8"),
        ({"out_dtype": torch.int8}, 3, "torch.float32"),
        ({"split_f32": "split"}, 3, "F32_STRICT"),
        ({"b_element": E.S4, "scale_group": 48}, 3, "32, 64, 128"),
        ({"element": E.BIN, "epilogue": EpilogueKind.BIAS}, 3, "1-bit"),
    ],
)
def test_select_refuses(fields, status, words):
    with pytest.raises(bt.BaracudaError, match=words) as refusal:
        GemmPlan.select(describe(**fields))
    assert refusal.value.status == status


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda given: {"a": given["a"][1:]}, 2, "a is 18 x 96 and must be 19 x 96"),
        (lambda given: {"a": given["a"].expand(2, M, K)}, 2, "a has shape"),
        (lambda given: {"b": given["b"].contiguous()}, 2, "must be column-major"),
        (lambda given: {"b": given["b"].float()}, 2, "must be torch.float16"),
        (lambda given: {"b": given["b"].bool()}, 3, "torch.bool"),
        (lambda given: {"b": bt.pack(torch.zeros(K, N), E.S4, 0)}, 2, "b is s4"),
        (lambda given: {"a": given["a"].data_ptr()}, 2, "tensor or a MatrixRef"),
        (lambda given: {"d": bt.MatrixRef(given["d"], M, N, N)}, 2, "MatrixMut"),
        (lambda given: {"a": bt.MatrixRef(given["a"].data_ptr() + 1, M, K, K)}, 1, "a is misaligned"),
        (lambda given: {"bias": None}, 2, "bias is null"),
        (lambda given: {"bias": given["bias"][:1]}, 2, "must be 1 x 48"),
        (lambda given: {"bias": given["bias"].repeat(2)[::2]}, 2, "contiguous"),
        (lambda given: {"bias": given["d"][0]}, 2, "overlaps bias"),
        (lambda given: {"scale_a": torch.ones(1)}, 2, "scale_a was given"),
        (lambda given: {"beta": 1.0}, 2, "c is null"),
        (lambda given: {"d": given["d"][:1].expand(M, N)}, 2, "ldd"),
        (lambda given: {"workspace": bt.Workspace(None, 8)}, 4, "null"),
    ],
)
def test_run_refuses(change, status, words, device):
    plan = GemmPlan.select(describe(epilogue=EpilogueKind.BIAS), bt.PlanPreference(max_workspace_bytes=0))
    given = operands_for(plan.descriptor, device)
    plan.can_implement(**given)
    for question in (plan.can_implement, plan.run):
        with pytest.raises(bt.BaracudaError, match=words) as refusal:
            question(**given | change(given))
        assert refusal.value.status == status
    assert (given["d"] == 7).all()


def test_a_row_does_not_depend_on_its_batch(device):
    size = 2048 if device.type == "cuda" else 160
    given, rows = operands_for(GemmDescriptor(257, size, size, E.BF16).resolved(), device), []
    for m in (1, 2, 17, 257):
        plan = GemmPlan.select(GemmDescriptor(m, size, size, E.BF16), bt.PlanPreference(batch_invariant=True))
        plan.run(given["a"][:m], given["b"], given["d"][:m].zero_(), workspace=workspace_for(plan, device))
        rows.append(given["d"][0].clone())
    assert rows[0].any()
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.gpu
def test_the_first_run_can_be_captured(device):
    plan = GemmPlan.select(describe(m=300, epilogue=EpilogueKind.BIAS_RELU))
    given, workspace, graph = operands_for(plan.descriptor, device), workspace_for(plan, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.run(**given, workspace=workspace)
    assert (given["d"] == 7).all()
    graph.replay()
    bt.reference.assert_within_bound(given["d"], given["a"], given["b"], bias=given["bias"], activation="relu")
