"""Calls of the catalogue, as dictionaries of arguments that a test can alter."""

import inspect

import torch

from baracuda_triton import ElementKind, LayoutSku, catalogue, reference
from baracuda_triton.types import FamilyKind

SKUS = {str(sku).removesuffix("_sm80"): sku for sku in catalogue.SKUS}
SENTINEL = 7


def function(name, operation):
    return getattr(catalogue, f"baracuda_cutlass_{name}_sm80_{operation}")


def ask(name, operation, arguments):
    """Call by position, with those of `arguments` that the function takes."""
    target = function(name, operation)
    return target(*(arguments[parameter] for parameter in inspect.signature(target).parameters))


def random(shape, dtype, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).to(device)
    return torch.randint(-100 if dtype.is_signed else 0, 100, shape, generator=generator).to(dtype).to(device)


def framed(values, gap, fill):
    """`values`, as a view into rows that are `gap` longer and one more, filled with `fill`."""
    *batch, rows, columns = values.shape
    frame = values.new_full((*batch, rows + 1, columns + gap), fill)
    return frame[..., :rows, :columns].copy_(values)


def dense_call(name, device, m=21, n=48, k=80, batch=3, gap=16, with_c=True, alpha=0.5, beta=-0.75):
    """Sound arguments for a plain or batched SKU: inputs amid NaN, and D amid sentinels."""
    sku = SKUS[name]
    dtype, batches = sku.element.dtype, (batch,) * (sku.family is FamilyKind.BATCHED)
    poison = torch.nan if dtype.is_floating_point else 127
    shapes = {"a": (m, k), "b": (n, k) if sku.layout is LayoutSku.RCR else (k, n), "c": (m, n), "d": (m, n)}
    call = {"m": m, "n": n, "k": k, "batch_count": batch, "alpha": alpha, "beta": beta}
    for seed, (operand, shape) in enumerate(shapes.items()):
        padding = gap + -shape[1] % (16 if gap % 16 == 0 else 1)
        tensor = framed(
            random((*batches, *shape), dtype, device, seed), padding, SENTINEL if operand == "d" else poison
        )
        call |= {operand: tensor, f"ld{operand}": tensor.stride(-2), f"stride_{operand}": tensor.stride(0)}
    call["d"].fill_(SENTINEL)
    bias = random((n,), sku.bias_element.dtype if sku.bias_element else dtype, device, 5)
    call |= {"bias": bias if sku.epilogue.has_bias else None, "workspace": None, "workspace_bytes": 0, "stream": None}
    return call if with_c else call | {"c": None, "beta": 0.0}


def expectation(name, call):
    sku = SKUS[name]
    return reference.expect(
        call["a"],
        call["b"].mT if sku.layout is LayoutSku.RCR else call["b"],
        call["c"] if call["beta"] else None,
        bias=call["bias"],
        activation=sku.epilogue.activation and sku.epilogue.activation.value,
        alpha=call["alpha"],
        beta=call["beta"],
        out_dtype=sku.element.dtype,
        precision={ElementKind.F32: "tf32", ElementKind.F32_STRICT: "ieee"}.get(sku.element),
    )


def run_and_check(name, call, **instead):
    """Run with `instead` replacing some arguments, and compare with the reference for `call`."""
    expected = expectation(name, call)
    assert ask(name, "can_implement", call | instead) == 0, catalogue.last_error()
    assert ask(name, "run", call | instead) == 0, catalogue.last_error()
    expected.check(call["d"])


def assert_frame_intact(d):
    frame = d._base.clone()
    frame[..., : d.shape[-2], : d.shape[-1]] = SENTINEL
    assert (frame == SENTINEL).all()


def grouped_call(groups, device, alpha=0.5, beta=-0.75):
    """The arguments of every grouped function, for dictionaries of `a`, `b` (n x k), `c` and `d`."""
    sizes = [(*group["d"].shape, group["a"].shape[1]) for group in groups]
    call = dict(zip(("h_m", "h_n", "h_k"), map(list, zip(*sizes, strict=True)), strict=True))
    for operand in "abcd":
        call[f"d_ptr_{operand}"] = torch.tensor([group[operand].data_ptr() for group in groups], device=device)
        call[f"d_ld{operand}"] = torch.tensor([group[operand].stride(0) for group in groups], device=device)
    table = torch.tensor(sizes, dtype=torch.int32)
    call |= {"d_problem_sizes": table.to(device, copy=True), "h_problem_sizes": table, "alpha": alpha, "beta": beta}
    return call | {
        "group_count": len(groups),
        "threadblock_count": 4,
        "scratch": None,
        "scratch_bytes": 0,
        "stream": None,
    }
