"""Inputs, and the API's meaning written in torch's own operators."""

import itertools

import torch
from torch.nn import functional

import baracuda_triton as bt
from baracuda_triton.planner import recording

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# Errors relative to the largest element. A gradient passes through several roundings to its type.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


class Random:
    def __init__(self, device):
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, dtype=torch.bfloat16, grad=False):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return values.to(dtype).to(self.device).requires_grad_(grad)

    def integers(self, *shape, low=-128, high=127, dtype=torch.int8):
        return torch.randint(low, high + 1, shape, generator=self.generator).to(self.device, dtype)

    def scales(self, *shape):
        return (torch.rand(shape, generator=self.generator) + 0.5).to(self.device)

    def offsets(self, *ends):
        return torch.tensor(ends, dtype=torch.int32, device=self.device)


def checked_gemm(a, b, c=None, **keywords):
    result = bt.gemm(a, b, c, **keywords)
    bt.reference.assert_within_bound(result, a, b, c, **keywords)
    return result


def problems_of(function, *arguments, **keywords):
    with recording() as problems:
        function(*arguments, **keywords)
    return problems


def torch_gemm(a, b, c=None, *, bias=None, activation=None, alpha=1, beta=1, scale_a=1, scale_b=1, gated=False):
    x = alpha * scale_a * scale_b * (a @ b) + (0 if c is None else beta * c) + (0 if bias is None else bias)
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def groups_of(a, b, offs, **keywords):
    """For each group: where its result lies, and `gemm`'s arguments. Vectors of rank 3 have a group dimension."""
    everything = slice(None)
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        cut = slice(start, end)
        rows, columns = cut if b.dim() == 3 else everything, cut if a.dim() == 3 else everything
        depth = cut if a.dim() == b.dim() else everything

        def own(x, first, second, group=group):
            if not isinstance(x, torch.Tensor):
                return x
            x = x[group] if x.dim() == 3 else torch.atleast_2d(x)
            return x[first if x.shape[0] > 1 else everything, second if x.shape[1] > 1 else everything]

        arguments = {name: own(x, rows, columns) for name, x in keywords.items()}
        where = group if a.dim() == b.dim() else (rows, columns)
        yield where, {"a": own(a, rows, depth), "b": own(b, depth, columns), **arguments}


def torch_grouped_gemm(a, b, offs, **keywords):
    width = b.shape[-1] // (2 if keywords.get("gated") else 1)
    result = a.new_zeros(*[len(offs)] * (a.dim() == b.dim()), a.shape[-2], width)
    if "c" in keywords and not keywords.get("gated"):
        result = result + keywords.get("beta", 1) * keywords["c"]
    for where, arguments in groups_of(a, b, offs, **keywords):
        result[where] = torch_gemm(**arguments)
    return result


def assert_near(actual, exact, dtype=None):
    largest = float(exact.detach().abs().max()) if exact.numel() else 0
    tolerance = TOLERANCE[dtype or actual.dtype] * max(largest, 1e-30)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=0, atol=tolerance)


def assert_same_gradients(ours, exact, **arguments):
    """Compare results, and the gradients of all tensors that require one, with `exact` in float64."""
    wide = {
        name: x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in arguments.items()
    }
    names = [name for name, x in arguments.items() if getattr(x, "requires_grad", False)]
    result, expected = ours(**arguments), exact(**wide)
    grad = Random(result.device)(*result.shape, dtype=result.dtype)
    actual = torch.autograd.grad(result, [arguments[name] for name in names], grad)
    wanted = torch.autograd.grad(expected, [wide[name] for name in names], grad.double())
    coarsest = max((arguments[name].dtype for name in names), key=TOLERANCE.get)
    for first, second in zip((result, *actual), (expected, *wanted), strict=True):
        assert_near(first, second, coarsest)
    assert [x.dtype for x in actual] == [arguments[name].dtype for name in names]
