import copy
import importlib.util
import sys
import textwrap
import uuid

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils import _pytree as pytree

import baracuda_triton as bt
from baracuda_triton.inductor.products import ProductPass

WIDTH = 16
SOURCE = f"""
import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

SLOPE = 1.0


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3))))


def scaled_silu(x):
    return x * torch.sigmoid(SLOPE * x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear({WIDTH}, {WIDTH}, bias) for bias in (True, True, False))
        self.wide = nn.Linear({WIDTH}, 2 * {WIDTH})
        self.stack = nn.ModuleList([nn.Linear({WIDTH}, {WIDTH}), nn.Linear({WIDTH}, {WIDTH})])
        self.mlp = nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.SiLU(), nn.Linear({WIDTH}, {WIDTH}), nn.Dropout(0.0))
        self.act, self.drop, self.norm = nn.GELU(), nn.Dropout(0.5), nn.LayerNorm({WIDTH})
        self.partial, self.anonymous = functools.partial(F.gelu, approximate="tanh"), lambda x: x.sigmoid() * x
        self.flag, self.last = True, torch.zeros(1)

    def note(self, x):
        self.flag, self.last = not self.flag, x * 2
        return x + 1

    def forward(self, x, r):
"""


def model_of(body, folder):
    """A module whose `forward(x, r)` is `body`, from a file of its own."""
    path = folder / f"model_{uuid.uuid4().hex}.py"
    path.write_text(SOURCE + textwrap.indent(body.replace("; ", "\n"), " " * 8) + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model().eval()


def converted_twin(stock, **options):
    ours = copy.deepcopy(stock)
    return ours, bt.nn.convert(ours, **options)


def inputs_on(device):
    return [torch.randn(2, 3, WIDTH, device=device) for _ in range(2)]


def outcome(model, *inputs):
    """Its results, what became of its inputs, and every gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    given = [x.clone() for x in leaves]
    torch.manual_seed(1)
    results = pytree.tree_leaves(model(*given))
    loss = sum((y.float() * torch.arange(y.shape[-1], device=y.device).cos()).sum() for y in results)
    return results, given, torch.autograd.grad(loss, [*leaves, *model.parameters()], materialize_grads=True)


def assert_same(ours, stock, *inputs, **tolerances):
    actual, expected = outcome(ours, *inputs), outcome(stock, *inputs)
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-4} | tolerances)
    assert [y.is_contiguous() for y in actual[0]] == [y.is_contiguous() for y in expected[0]]


def epilogues(model, *inputs):
    """What the kernels did beyond products and biases."""
    with bt.record_shapes() as problems, torch.no_grad():
        model(*(x.clone() for x in inputs))
    steps = [(x.activation and x.activation.value, x.gated and "gating", x.layouts.c and "residual") for x in problems]
    return {step for each in steps for step in each if step}


def without_codegen(report):
    """The backend's graphs and pass, run operator by operator: compiling C++ takes ten times as long."""

    def compiler(module, inputs):
        view_to_reshape(module)
        ProductPass(None, [report])(module.graph)
        module.graph.lint()
        module.recompile()
        return make_boxed_func(module)

    partition = min_cut_rematerialization_partition
    return aot_autograd(fw_compiler=compiler, partition_fn=partition, decompositions=select_decomp_table())
