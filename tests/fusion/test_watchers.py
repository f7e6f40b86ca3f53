"""Whatever watches, wraps or changes a part of a fused module, before or after, has the effect that it had."""

import copy
import functools
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import baracuda_triton as bt
from baracuda_triton.nn.fusion.modules import PickledModule

from .support import WIDTH, assert_same, converted_twin, epilogues, inputs_on, model_of


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down, self.drop = nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.down(self.act(self.up(x))))


def keeping_signature(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords) * 2

    return wrapper


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = Mlp()

    @keeping_signature
    def forward(self, x, r):
        return r + self.mlp(x)


class Spy(nn.Module):
    def forward(self, x):
        self.seen = x
        return x.relu()


class Loud(nn.GELU):
    def __call__(self, x):
        return super().__call__(x) + 1


def wrap(module):
    inner = module.forward
    module.forward = lambda x: inner(x) - 1


CHANGES = {
    **{
        f"{kind} on {name}": lambda block, name=name, change=change: change(block.get_submodule(name))
        for name in ("mlp", "mlp.up", "mlp.act", "mlp.down", "mlp.drop")
        for kind, change in {
            "hook": lambda module: module.register_forward_hook(lambda _, x, y: y - 1),
            "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, x: x[0] - 1),
            "backward hook": lambda module: module.register_full_backward_hook(lambda _, x, y: (x[0] * 3,)),
            "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda _, y: (y[0] * 3,)),
            "wrapper": wrap,
        }.items()
    },
    "training": lambda block: block.train(),
    "another activation": lambda block: setattr(block.mlp, "act", nn.Tanh()),
    "another option": lambda block: setattr(block.mlp.act, "approximate", "tanh"),
    "another call": lambda block: setattr(block.mlp, "act", Loud()),
    "another layer": lambda block: setattr(block.mlp, "up", nn.Sequential(block.mlp.up, nn.Tanh())),
    "no bias": lambda block: setattr(block.mlp.up, "bias", None),
    "pruning": lambda block: prune.l1_unstructured(block.mlp.up, "weight", 0.5),
    "parametrised": lambda block: parametrizations.weight_norm(block.mlp.down),
}


@pytest.fixture
def stock(device):
    return Block().to(device).eval()


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_changes(name, first, stock, device):
    ours, convert = copy.deepcopy(stock), bt.nn.convert
    for step in (CHANGES[name], convert) if first else (convert, CHANGES[name]):
        step(ours)
    CHANGES[name](stock)
    assert_same(ours, stock, *inputs_on(device), atol=2e-5)


def test_only_the_watched_fusion_is_given_up_and_only_while_it_is_watched(stock, device):
    (ours, report), inputs = converted_twin(stock), inputs_on(device)
    assert report.fused == {"mlp.up": "gelu", "mlp.down": "residual"}
    with ours.mlp.down.register_forward_hook(lambda *_: None):
        assert epilogues(ours, *inputs) == {"gelu"}
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        assert epilogues(ours, *inputs) == set()
    assert set(called) == set(ours.modules())
    assert epilogues(ours, *inputs) == {"gelu", "residual"}
    assert epilogues(ours.train(), *inputs) == {"gelu"}


def test_an_activation_with_a_side_effect_is_called_and_never_tried(stock, device):
    stock.mlp.act = Spy()
    ours, _ = converted_twin(stock)
    assert not hasattr(ours.mlp.act, "seen")
    assert_same(ours, stock, *inputs_on(device))
    torch.testing.assert_close(ours.mlp.act.seen, stock.mlp.act.seen)


@pytest.mark.parametrize(
    ("owner", "name"), [(Block, "forward"), (Mlp, "forward"), (nn.GELU, "forward"), (nn.functional, "gelu")]
)
def test_later_patches(owner, name, stock, device):
    ours, original = converted_twin(stock)[0], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *arguments, **keywords: original(*arguments, **keywords) - 1):
        assert_same(ours, stock, *inputs_on(device))


def test_a_patch_through_a_modules_own_class_can_call_what_it_replaces(stock, device):
    ours, inputs = converted_twin(stock)[0], inputs_on(device)
    old = type(ours.mlp).forward
    with mock.patch.object(type(ours.mlp), "forward", lambda self, x: old(self, x) * 0):
        torch.testing.assert_close(ours(*inputs), inputs[1] * 2)
    assert epilogues(ours, *inputs) == {"gelu", "residual"} and isinstance(stock, type(ours))


def test_a_function_mode_sees_the_activation_and_a_default_device_costs_no_fusion(stock, device):
    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return arguments[0].tanh() if function is nn.functional.gelu else function(*arguments, **keywords or {})

    ours, inputs = converted_twin(stock)[0], inputs_on(device)
    with Swap():
        assert_same(ours, stock, *inputs)
    with device:
        assert epilogues(ours, *inputs) == {"gelu", "residual"}


class Registered(Mlp):
    def __init_subclass__(cls, *, name):
        cls.name = name


class Cooperative(Mlp):
    def forward(self, x):
        return super(self.__class__, self).forward(x) + self.up(x).relu()[..., :WIDTH]


def scripted():
    mlp = Mlp()
    mlp.act = torch.jit.script(nn.GELU())
    return mlp


@pytest.mark.parametrize("make", [Registered, Cooperative, scripted])
def test_awkward_classes(make, device):
    stock, (x, _) = make().to(device).eval(), inputs_on(device)
    ours, report = converted_twin(stock)
    assert_same(ours, stock, x)
    assert epilogues(ours, x) == set() and bool(report.unsearched) == (make is not scripted)


def test_a_global_that_changes(tmp_path, device):
    stock, inputs = model_of("return scaled_silu(self.a(x))", tmp_path).to(device), inputs_on(device)
    ours, _ = converted_twin(stock)
    assert epilogues(ours, *inputs) == {"silu"}
    stock.forward.__globals__["SLOPE"] = 2.0
    assert_same(ours, stock, *inputs)


@pytest.mark.parametrize("edit", ["F.gelu", "F.relu(", None], ids=["edited", "broken", "deleted"])
def test_source_that_is_not_the_running_code_is_not_used(edit, tmp_path, device):
    stock = model_of(f"return F.relu(self.a(x)), self.b(r) * {len(edit or '')}", tmp_path).to(device)
    (path,) = tmp_path.glob("*.py")
    path.write_text(path.read_text().replace("return F.relu", f"return {edit}")) if edit else path.unlink()
    ours, report = converted_twin(stock)
    assert report.unsearched == {"": "the source of its forward is not available"}
    assert_same(ours, stock, *inputs_on(device))


def test_a_sequence_can_be_cut_and_extended(device):
    stock = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).to(device)
    (ours, _), (x, _) = converted_twin(stock), inputs_on(device)
    assert epilogues(ours, x) == {"relu"}
    assert_same(ours[:1], stock[:1], x)
    assert_same(ours.append(nn.Tanh()), stock.append(nn.Tanh()), x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_use_their_own_weights(duplicate, stock, device):
    (ours, _), inputs = converted_twin(stock), inputs_on(device)
    twin = duplicate(ours)
    nn.init.zeros_(ours.mlp.up.weight)
    assert_same(twin, stock, *inputs)
    assert epilogues(twin, *inputs) == {"gelu", "residual"} and type(twin) is type(ours)
    with pytest.raises(bt.NotSupportedError, match="format 2"):
        PickledModule().__setstate__((2, Block, {}))


def test_a_pickle_loads_with_weights_only_and_from_inside_a_cycle(stock, device, tmp_path):
    (ours, _), inputs = converted_twin(stock), inputs_on(device)
    torch.save(ours, tmp_path / "model.pt")
    with torch.serialization.safe_globals([Block, Mlp, bt.nn.Linear, nn.GELU, nn.Dropout]):
        assert_same(torch.load(tmp_path / "model.pt"), stock, *inputs)
    ours.mlp.up.owners = [ours]
    assert_same(copy.deepcopy(ours.mlp), stock.mlp, inputs[0])


def test_a_variable_that_a_fusion_hides_is_freed_as_before(tmp_path, device):
    body = "h = x * 2; old = __import__('weakref').ref(h); h = self.a(h); y = h.relu(); return y, old()"
    ours, report = converted_twin(model_of(body, tmp_path).to(device))
    with torch.no_grad():
        assert "a" in report.fused and ours(*inputs_on(device))[1] is None


def test_a_model_is_freed_at_once(stock, device):
    ours, _ = converted_twin(stock)
    ours(*inputs_on(device))
    weight = weakref.ref(ours.mlp.up.weight)
    del ours
    assert weight() is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant, stock, device):
    (ours, _), (x, r) = converted_twin(stock), inputs_on(device)
    for model in (ours, stock):
        with model.mlp.act.register_forward_hook(lambda *_: None):  # gone when it is computed again
            result = checkpoint(model, x.requires_grad_(), r, use_reentrant=reentrant)
        result.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)), rtol=1e-4, atol=1e-4)


def test_nothing_is_fused_inside_a_methods_own_hooks_on_saved_tensors(tmp_path, device):
    body = "with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):;     return self.a(x).relu()"
    ours, report = converted_twin(model_of(body, tmp_path).to(device))
    assert "a" in report.fused and not epilogues(ours, *inputs_on(device))


def test_tracers_see_each_module(stock, device):
    (ours, _), inputs = converted_twin(stock), tuple(inputs_on(device))
    assert "mlp.act" in [node.target for node in torch.fx.symbolic_trace(ours).graph.nodes]
    assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True), stock, *inputs)
    torch.testing.assert_close(torch.export.export(ours, inputs).module()(*inputs), stock(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_type_of_a_sum(dtype, stock, device):
    (ours, _), (x, r) = converted_twin(stock), inputs_on(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(ours, stock, x, r.to(dtype), rtol=0.05, atol=0.1)
        assert ("residual" in epilogues(ours, x, r.to(dtype))) == (dtype is torch.bfloat16)


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_accelerate_offloads_fused_layers(first, stock, device):
    accelerate = pytest.importorskip("accelerate")
    ours, inputs = copy.deepcopy(stock), inputs_on(device)
    offload = functools.partial(accelerate.cpu_offload, execution_device=device)
    for step in (offload, bt.nn.convert) if first else (bt.nn.convert, offload):
        step(ours)
    for expected in ({"gelu"}, {"gelu", "residual"}):
        assert ours.mlp.up.weight.is_meta == (expected == {"gelu"})
        assert epilogues(ours, *inputs) == expected
        torch.testing.assert_close(ours.to(device)(*inputs) if len(expected) > 1 else ours(*inputs), stock(*inputs))
        accelerate.hooks.remove_hook_from_module(ours, recurse=True)


def test_quantised_layers_are_fused(stock, device):
    (ours, _), inputs = converted_twin(stock, quantize="s8"), inputs_on(device)
    assert epilogues(ours, *inputs) == {"gelu", "residual"}
    torch.testing.assert_close(ours(*inputs), stock(*inputs), rtol=0.05, atol=0.05)


def test_options_reach_every_layer(stock, device):
    (ours, _), (x, r) = converted_twin(stock, precision="tf32", batch_invariant=True), inputs_on(device)
    with bt.record_shapes() as problems:
        whole = ours(x, r)
    assert [problem.a_format.element for problem in problems] == [bt.ElementKind.F32] * 2
    assert all(wanted.batch_invariant for each in problems.preferences.values() for wanted in each)
    # One row of a slice is contiguous, and several are not.
    assert torch.equal(ours(x[:, 0], r[:, 0])[:1], ours(x[:1, 0], r[:1, 0]))
    assert torch.equal(ours(x[:1], r[:1]), whole[:1])
