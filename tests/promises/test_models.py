"""A converted model does what the stock one did, under the tools that people use on it."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import baracuda_triton as bt
from baracuda_triton import InvalidProblemError
from tests.functional.support import torch_grouped_gemm

BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture
def twins(device):
    torch.manual_seed(0)
    stock = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)).to(device)
    ours = copy.deepcopy(stock)
    bt.nn.convert(ours)
    return ours, stock


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["jagged", "nested", "sparse"])
def test_inputs_that_are_not_dense(random, twins, form):
    def step(model):
        members = [random(rows, 16, dtype=F32) for rows in (3, 5)] if model is twins[0] else given[0]
        given.append(members)
        if form == "sparse":
            result = model(members[0].to_sparse())
        else:
            x = torch.nested.nested_tensor(members, layout=torch.jagged if form == "jagged" else torch.strided)
            result = torch.cat((x + model(x)).unbind())  # the sum needs the result to share x's structure
        return result, torch.autograd.grad(result.square().sum(), list(model.parameters()))

    given = []
    torch.testing.assert_close(*map(step, twins))


def test_a_quantised_layer_takes_a_jagged_input(random):
    layer = bt.nn.QuantizedLinear.from_linear(torch.nn.Linear(32, 16, device=random.device), "s4", group_size=32)
    x = torch.nested.nested_tensor([random(3, 32), random(5, 32)], layout=torch.jagged)
    assert torch.equal(layer(x).values(), layer(x.values()))


def test_function_transforms_and_forward_mode(random, twins):
    x = random(4, 16, dtype=F32)

    def derivatives(model):
        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, row).square().sum()

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent
        parameters = dict(model.named_parameters())
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        return tangent, per_sample, torch.func.jvp(lambda p: loss(p, x), (parameters,), (parameters,))

    torch.testing.assert_close(*map(derivatives, twins), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_jacobians_of_a_fused_grouped_product(host, transform):
    tensors = [host(*shape, dtype=torch.float64) for shape in [(3, 2), (2, 2, 2), (3, 2), (2, 1, 2)]]

    def jacobians(product):
        def call(a, b, c, bias):
            return product(a, b, offs, c=c, bias=bias, beta=2.0, activation="silu")

        return transform(call, (0, 1, 2, 3))(*tensors) if product is bt.grouped_gemm else exact(call, tuple(tensors))

    offs, exact = host.offsets(1, 2), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobians(bt.grouped_gemm), jacobians(torch_grouped_gemm))


def test_autocast_casts_a_weight_once_in_a_region(random, twins):
    layer, x, copies = twins[0][0], random(4, 16, grad=True), []

    def note(saved):
        if saved.shape == layer.weight.shape:
            copies.append(saved)
        return saved

    with torch.autocast(x.device.type, BF16), torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        results = [layer(x) for _ in range(20)]
    assert len(copies) == 20 and len({saved.data_ptr() for saved in copies}) == 1
    layer.weight.data.zero_()  # as some optimisers do: unseen by the version counter, and with the graph alive
    with torch.autocast(x.device.type, BF16):
        assert torch.equal(layer(x), layer.bias.to(BF16).expand(4, 32))
    watched = weakref.ref(copies[0])
    copies.clear()
    results.clear()
    assert watched() is None


def test_the_cast_of_a_weight_serves_gradients_and_checkpoints(random, twins):
    def gradients(model):
        with torch.autocast(x.device.type, BF16):
            result = model(checkpoint(model, x, use_reentrant=False))
        return torch.autograd.grad(result.float().square().sum(), list(model.parameters()))

    x = random(4, 16, dtype=F32)
    with torch.autocast(x.device.type, BF16):
        with torch.no_grad():
            twins[0](x)
        ours = gradients(twins[0])
    torch.testing.assert_close(ours, gradients(twins[1]), rtol=0.05, atol=0.02)


def test_an_exported_program_follows_autocast(random, twins):
    x, file = random(4, 16, dtype=F32), io.BytesIO()
    torch.export.save(torch.export.export(twins[0], (x,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    with torch.autocast(x.device.type, BF16):
        first, activation, second = twins[0]  # an exported program has its modules one by one
        assert program(x).dtype == twins[1](x).dtype == BF16 and torch.equal(program(x), second(activation(first(x))))
    assert program(x).dtype == F32


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("api", ["linear", "list"])
def test_a_named_precision_keeps_f32_out_of_autocast(random, api, compiled):
    def product(x, weight):
        if api == "list":
            return bt.grouped_gemm([x], [weight.mT], precision="ieee")[0]
        return bt.linear(x, weight, precision="ieee")

    product = torch.compile(product, fullgraph=True, backend="aot_eager") if compiled else product
    x, weight = random(4, 16, dtype=F32), random(8, 16, dtype=F32)
    expected = product(x, weight), product(x.bfloat16().float(), weight)
    with torch.autocast(x.device.type, BF16):
        torch.testing.assert_close((product(x, weight), product(x.bfloat16(), weight)), expected, rtol=0, atol=0)


def test_flops_are_counted_as_torch_counts_them(random, twins):
    def count(call):
        with FlopCounterMode(display=False) as counter:
            call()
        return counter.get_total_flops()

    x = random(2, 4, 16, dtype=F32, grad=True)
    ours, stock = (count(lambda model=model: model(x).sum().backward()) for model in twins)
    assert ours == stock > 0
    assert count(lambda: bt.gemm(x, x.mT, activation="gelu")) == 2 * 2 * 4 * 4 * 16
    assert count(lambda: bt.grouped_gemm(x[0], x.mT, random.offsets(1, 4))) == 2 * 4 * 4 * 16
    assert count(lambda: bt.grouped_gemm([x[0], x[1, :1]], list(x.mT))) == 2 * 5 * 4 * 16


class Subclass(bt.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", [bt.nn.Linear, Subclass])
@pytest.mark.parametrize("options", [{"activation": "relu"}, {"gated": True}], ids=str)
def test_a_fused_layer_does_not_pass_for_a_plain_one(kind, options):
    peft = pytest.importorskip("peft")
    layer, x = kind(2, 2, **options), torch.ones(1, 2)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, kind) and torch.equal(each(x), layer(x))
        with pytest.raises(ValueError, match="not supported"):
            peft.get_peft_model(torch.nn.Sequential(each), peft.LoraConfig(r=1, target_modules=["0"]))
    assert isinstance(kind(2, 2), torch.nn.Linear)


def test_copies_of_layers_keep_what_they_were_given():
    def layers():
        return [torch.nn.Linear(*sizes).requires_grad_(False) for sizes in [(4, 8), (4, 8), (8, 4)]]

    gate, up, down = layers()
    down.bias.requires_grad_()
    mlp = bt.nn.GatedMLP.from_linears(gate, up, down)
    assert [name for name, parameter in mlp.named_parameters() if parameter.requires_grad] == ["down.bias"]
    with pytest.raises(InvalidProblemError, match="both must be frozen or neither"):
        bt.nn.GatedMLP.from_linears(gate, up.requires_grad_(), down)
    with pytest.raises(InvalidProblemError, match="no activation"):
        bt.nn.GatedMLP.from_linears(bt.nn.Linear(4, 8, activation="relu"), up, down)
    with pytest.raises(InvalidProblemError, match="its own forward"):
        bt.nn.QuantizedLinear.from_linear(Subclass(4, 8))


def test_a_fused_layer_loads_safely_and_makes_its_like():
    layer, file, x = bt.nn.Linear(2, 2, activation="relu"), io.BytesIO(), torch.tensor([[1.0, -3.0]])
    torch.save(layer, file)
    with torch.serialization.safe_globals([bt.nn.Linear]):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()))(x), layer(x))
    assert type(layer)(2, 2, activation="gelu").activation == "gelu"


def test_autocast_casts_the_weight_of_groups_once(random):
    layer, x, saved = bt.nn.GroupedLinear(2, 16, 8, device=random.device), random(4, 16, grad=True), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast(x.device.type, BF16), hooks:
        for _ in range(3):
            layer(x, random.offsets(1, 4))
    assert len({t.data_ptr() for t in saved if t.dim() == 3}) == 1


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_an_exported_quantised_model_follows_autocast(random, twins, dtype):
    model, x, file = twins[1], random(4, 16, dtype=F32), io.BytesIO()
    bt.nn.convert(model, quantize="s8")
    torch.export.save(torch.export.export(model, (x,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(program(x), model(x))
    with torch.autocast(x.device.type, dtype):
        torch.testing.assert_close(program(x), model(x), rtol=0.02, atol=0.01)


def test_a_vectorised_jacobian_of_batches(host):
    x, w = host(2, 2, 3, dtype=F32), host(2, 3, 2, dtype=F32)
    jacobians = (torch.autograd.functional.jacobian(f, (x, w), vectorize=True) for f in (bt.gemm, torch.matmul))
    torch.testing.assert_close(*jacobians)
