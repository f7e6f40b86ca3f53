"""Results that are easy to get silently wrong."""

import contextlib

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton import ElementKind as Kind
from baracuda_triton import GemmDescriptor, GemmPlan, InvalidProblemError
from tests.functional.support import torch_gemm

I32, F16, F32 = torch.int32, torch.float16, torch.float32
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def run_plan(descriptor, a, b, d, **others):
    plan = GemmPlan.select(descriptor)
    plan.run(a, b, d, workspace=a.new_empty(plan.workspace_size(), dtype=torch.uint8), **others)
    return d


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("api", ["gemm", "offs", "list", "plan", "grouped plan", "reference"])
def test_an_integer_sum_never_passes_through_f32(random, api, activation):
    a, b = random.integers(20, 48), random.integers(16, 48).mT
    c, bias = (random.integers(*shape, low=LOWEST, high=HIGHEST, dtype=I32) for shape in [(20, 16), (16,)])
    total = a.cpu().long() @ b.cpu().long() + c.cpu() + bias.cpu()
    options = {"bias": bias, "activation": activation, "out_dtype": I32}
    epilogue = bt.EpilogueKind.BIAS_RELU if activation else bt.EpilogueKind.BIAS
    descriptor = GemmDescriptor(
        20, 16, 48, Kind.S8, epilogue=epilogue, bias_element=bt.BiasElementKind.I32, out_dtype=I32
    )
    bt.gemm(a, b, c, beta=0.5, **options)  # which must not be mistaken for the next call
    if api == "grouped plan":
        plan, result = bt.GroupedGemmPlan.select(descriptor), torch.empty_like(c)
        plan.run(plan.prepare([bt.Group(a, b, result, c)], bias=bias), workspace=a.new_empty(plan.workspace_size()))
    else:
        result = {
            "gemm": lambda: bt.gemm(a, b, c, **options),
            "offs": lambda: bt.grouped_gemm(a, b[None], random.offsets(20), c=c, **options),
            "list": lambda: bt.grouped_gemm([a], [b], c=[c], **options)[0],
            "plan": lambda: run_plan(descriptor, a, b, torch.empty_like(c), c=c, bias=bias),
            "reference": lambda: bt.reference.gemm(a, b, c, **options),
        }[api]()
    assert torch.equal(result.cpu().long(), total.clamp(0 if activation else LOWEST, HIGHEST))


def test_an_integer_sum_is_clamped_once(device):
    one = torch.ones(1, 1, dtype=torch.int8, device=device)
    assert bt.gemm(one, one, one.int() + 2**24, out_dtype=I32).item() == 2**24 + 2
    a, c = torch.full((1, 40000), 255, dtype=torch.uint8, device=device), one.int() * -(2**30)
    for limit in (None, 0):  # split along K, and not
        plan = GemmPlan.select(GemmDescriptor(1, 1, 40000, Kind.U8, out_dtype=I32), bt.PlanPreference(limit))
        plan.run(a, a.mT, d := torch.empty_like(c), c=c, workspace=a.new_empty(plan.workspace_size()))
        assert d.item() == 255 * 255 * 40000 - 2**30
    halves = torch.tensor([4099, HIGHEST, 4099, -2], dtype=I32, device=device)
    assert bt.gemm(0 * one, one.repeat(1, 4), bias=halves, gated=True, out_dtype=I32).tolist() == [[4099**2, LOWEST]]


@pytest.mark.parametrize("api", ["linear", "offs", "list"])
@pytest.mark.parametrize(
    ("value", "grad", "options"),
    [
        (100, 1e-3, {"scale_b": 1e-5}),
        (100, 1e-3, {"scale_a": 1e-5}),
        (1e-3, 1e3, {"scale_a": 1e3}),
        (1e-3, 10, {"scale_b": 1e5}),
        (100, 1e-8, {"out_dtype": F32}),
        (1e-2, 1e5, {"out_dtype": F32}),
        (100, 1e4, {"alpha": 1e-3, "gated": True, "activation": "silu"}),
        (100, 1e4, {"scale_b": 1e-3, "alpha": 1e-3, "gated": True, "activation": "silu"}),
    ],
    ids=str,
)
def test_f16_gradients_that_fit_are_right(random, api, value, grad, options):
    x, w = (torch.full((rows, 1), value, dtype=F16, device=random.device, requires_grad=True) for rows in (1, 2))
    options = {name: torch.tensor(x).to(random.device) if "scale" in name else x for name, x in options.items()}
    result = {
        "linear": lambda: bt.linear(x, w, **options),
        "offs": lambda: bt.grouped_gemm(x, w.mT[None], random.offsets(1), **options),
        "list": lambda: bt.grouped_gemm([x], [w.mT], **options)[0],
    }[api]()
    wide, grad = [t.detach().double().requires_grad_() for t in (x, w)], torch.full_like(result, grad)
    options.pop("out_dtype", None)
    expected = torch.autograd.grad(torch_gemm(wide[0], wide[1].mT, **options), wide, grad.double())
    for actual, exact in zip(torch.autograd.grad(result, [x, w], grad), expected, strict=True):
        assert exact.half().isfinite().all() and exact.half().all()
        torch.testing.assert_close(actual, exact.half(), rtol=4e-3, atol=2**-24)


def test_the_gradient_of_c_keeps_its_range(host):
    a, b = host(64, 8, dtype=F16), host(8, 1, dtype=F16)
    for c, beta, grad in [(host(1, dtype=F16), 1e-3, 2048), (host(64, 1, dtype=F32), 1e-6, 2**-10)]:
        bt.gemm(a, b, c.requires_grad_(), beta=beta).backward(torch.full((64, 1), grad, dtype=F16))
        assert c.grad.double().sum().item() == pytest.approx(64 * beta * grad, rel=2e-3)


def test_a_scale_for_each_output_is_never_read_along_k(device):
    x, scale = torch.ones(1, 128, dtype=F16, device=device), torch.arange(1.0, 5, device=device)[:, None]
    codes = torch.ones(4, 128, dtype=torch.int8, device=device)
    for weight in (codes, bt.pack(codes, Kind.S4)):
        assert bt.linear(x, weight, scale_b=scale).tolist() == [[128, 256, 384, 512]]
    with pytest.raises(InvalidProblemError, match=r"each column.*\(4,\).*each run of K.*\(4, 4\)"):
        bt.gemm(x, weight.mT, scale_b=scale)
    with pytest.raises(InvalidProblemError, match=r"\(4, 1\)"):
        bt.reference.gemm(x, weight.mT, scale_b=scale)


@pytest.mark.parametrize("api", ["offs", "batches", "lists"])
@pytest.mark.parametrize(("name", "line"), [("scale_a", "row"), ("scale_b", "column")])
def test_a_scale_for_each_group_is_refused_where_it_could_be_for_each_line(host, api, name, line):
    def product(size, scale):
        a, b = torch.ones(4, size, 8), torch.ones(4, 8, size)
        if api == "offs":
            return bt.grouped_gemm(a[0], b, host.offsets(1, 2, 3, size), **{name: scale})[:4, 0]
        results = bt.grouped_gemm(*((a, b) if api == "batches" else (list(a), list(b))), **{name: scale})
        return torch.stack([result[0, 0] for result in results])

    scale = torch.arange(1.0, 5)
    assert product(5, scale).tolist() == product(4, scale.view(4, 1, 1)).tolist() == [8, 16, 24, 32]
    with pytest.raises(InvalidProblemError, match=rf"each group.*\(4, 1, 1\).*each {line}"):
        product(4, scale)


def test_other_shapes_with_two_readings_are_refused(host):
    codes = bt.pack(torch.ones(2, 128, 6), Kind.S4, 1)
    with pytest.raises(InvalidProblemError, match=r"each group.*each run of K"):
        bt.grouped_gemm(host(4, 128), codes, host.offsets(2, 4), scale_b=host.scales(2, 6))
    plan = GemmPlan.select(GemmDescriptor(4, 8, 8, Kind.BF16, batch=4, scale_a=True), device="cpu")
    with pytest.raises(InvalidProblemError, match=r"each row.*each batch"):
        plan.can_implement(host(4, 4, 8), host(8, 8).mT, host(4, 4, 8), scale_a=host.scales(4, 1))


@pytest.mark.parametrize("ends", [(5, 20), ()], ids=["two groups", "none"])
@pytest.mark.parametrize("form", ["rows", "columns"])
def test_what_lies_past_the_last_offset_is_beta_times_c(random, form, ends):
    one, stack, offs = random(48, 48), random(len(ends), 48, 48), random.offsets(*ends)
    factors, start = (one, stack) if form == "rows" else (stack, one), max(ends, default=0)
    tail = (slice(start, None),) if form == "rows" else (slice(None), slice(start, None))
    c, options = random(48, 48, grad=True), {"bias": random(48), "activation": "gelu"}
    total = c.detach().clone()
    bt.grouped_gemm(*factors, offs, c=total, out=total, **options)
    assert torch.equal(total[tail], c[tail])
    result = bt.grouped_gemm(*factors, offs, c=c, beta=2, **options)
    result.backward(total)
    assert torch.equal(result[tail], 2 * c[tail]) and torch.equal(c.grad[tail], 2 * total[tail])


@pytest.mark.parametrize("choice", [-1, 3])
def test_the_weight_of_no_expert_is_ignored(device, choice):
    experts, x = bt.nn.GroupedExperts(3, 16, 16, device=device), torch.randn(1, 16, device=device, requires_grad=True)
    weights = torch.tensor([[torch.nan, 0.5]], device=device, requires_grad=True)
    result = experts.mix(x, torch.tensor([[choice, 1]], device=device), weights)
    result.sum().backward()
    torch.testing.assert_close(result, experts.mix(x, torch.tensor([[1]], device=device), weights[:, 1:]))
    assert all(leaf.grad.isfinite().all() for leaf in (x, weights, *experts.parameters()))


@pytest.mark.parametrize("api", ["lists", "offs"])
def test_split_precision_reaches_grouped_products(random, api):
    size = 1024 if random.device.type == "cuda" else 32
    a, b, c = (random(*shape, size, size, dtype=F32) for shape in [(2,), (2,), ()])
    with bt.record_shapes() as recorded:
        if api == "lists":
            result = bt.grouped_gemm(list(a), list(b), c=c, precision="split")[1]
        else:
            result = bt.grouped_gemm(a[1], b, random.offsets(0, size - 3), c=c, precision="split")
            assert torch.equal(result[-3:], c[-3:])
    assert {bt.Shape.of(problem).precision for problem in recorded} == {"split"}
    bt.reference.assert_within_bound(result[:-3], a[1, :-3], b[1], c[:-3], precision="split")


@pytest.mark.parametrize("name", ["a", "b", "c", "d", "bias", "scale_a"])
def test_a_plan_honours_a_negative_view(random, name):
    given = {"a": random(8, 32)[:, :16], "b": random(8, 16).mT, "c": random(8, 8), "d": random(8, 8)}
    given |= {"bias": random(8), "scale_a": random.scales(8, 1)}
    given[name] = torch._neg_view(given[name])
    run_plan(GemmDescriptor(8, 8, 16, Kind.BF16, epilogue=bt.EpilogueKind.BIAS, scale_a=True), **given)
    bt.reference.assert_within_bound(given.pop("d").resolve_neg(), **given)


def test_a_negative_view_is_no_pointer(random):
    a, d = torch._neg_view(random(8, 8)), random(8, 8)
    run = bt.catalogue.baracuda_cutlass_gemm_bf16_rrr_sm80_run
    assert run(8, 8, 8, a, 8, a, 8, None, 8, d, 8, 1.0, 0.0, None, 0, None) == bt.Status.INVALID_PROBLEM
    plan = bt.GroupedGemmPlan.select(GemmDescriptor(8, 8, 8, Kind.BF16))
    with pytest.raises(InvalidProblemError, match="negative view"):
        plan.prepare([bt.Group(a, a.mT, d)])


@pytest.mark.parametrize("left", [0, 100], ids=["freed", "shrunk"])
@pytest.mark.parametrize("api", ["gemm", "bias", "out", "list", "backward", "operator", "plan", "groups", "catalogue"])
def test_a_view_of_freed_memory_is_refused(random, api, left):
    view, x = random(3, 8, 8)[2], random(8, 8)
    descriptor = GemmDescriptor(8, 8, 8, Kind.BF16, bt.LayoutSku.RRR)
    result = bt.linear(x.clone().requires_grad_(), view)

    def catalogue():
        run = bt.catalogue.baracuda_cutlass_gemm_bf16_rrr_sm80_run
        if run(8, 8, 8, view, 8, x, 8, None, 8, x.clone(), 8, 1.0, 0.0, None, 0, None) == bt.Status.INVALID_PROBLEM:
            raise InvalidProblemError(bt.catalogue.last_error())

    def operator():
        with torch.device(x.device):
            bt.gemm(x, view)

    row = view[7]
    call = {
        "gemm": lambda: bt.gemm(x, view),
        "bias": lambda: bt.gemm(x, x, bias=row),
        "out": lambda: bt.gemm(x, x, out=view),
        "list": lambda: bt.grouped_gemm([x, view], [x, x], scale_a=2.0),
        "backward": lambda: result.backward(x, retain_graph=True),
        "operator": operator,
        "plan": lambda: run_plan(descriptor, x, view, x.clone()),
        "groups": lambda: bt.GroupedGemmPlan.select(descriptor).prepare([bt.Group(x, view, x.clone())]),
        "catalogue": catalogue,
    }[api]
    call()
    view.untyped_storage().resize_(left)
    with pytest.raises(InvalidProblemError, match="no memory"):
        call()


@pytest.mark.parametrize("what", ["list out", "offs", "offs of the operator", "prepared"])
def test_other_freed_memory_is_refused(random, what):
    x, view, offs = random(8, 8), random(3, 8, 8)[2], random.offsets(0, 0, 4, 0, 8)[2::2]
    plan = bt.GroupedGemmPlan.select(GemmDescriptor(8, 8, 8, Kind.BF16), device=x.device)
    prepared = plan.prepare([bt.Group(view, x.mT, x.clone())])
    for freed in (view, offs):
        freed.untyped_storage().resize_(0)
    with pytest.raises(InvalidProblemError, match="freed"):
        if what == "list out":
            bt.grouped_gemm([x], [x], out=[view])
        elif what == "prepared":
            plan.run(prepared)
        else:
            with torch.device(x.device) if "operator" in what else contextlib.nullcontext():
                bt.grouped_gemm(x, x.expand(2, 8, 8), offs)
