"""Random operands for a descriptor, in the shapes that a user would pass."""

import torch

from baracuda_triton import ElementKind, LayoutSku, pack

RANGES = {"s8": (-128, 128), "u8": (0, 256), "s4": (-8, 8), "u4": (0, 16), "bin": (0, 2)}


def values(kind, shape, device):
    generator = torch.Generator().manual_seed(sum(shape) + shape[-1])
    if str(kind) in RANGES:
        return torch.randint(*RANGES[str(kind)], shape, generator=generator).to(device)
    return torch.randn(shape, generator=generator).to(kind.dtype).to(device)


def stored(kind, shape, dim, device):
    plain = values(kind, shape, device)
    return pack(plain, kind, dim) if kind.packing > 1 else plain.to(kind.dtype)


def operands_for(product, device):
    """For a resolved descriptor. D is full of 7."""
    m, n, k, batch = product.m, product.n, product.k, (product.batch,) * (product.batch > 1)
    b = stored(product.b_element, (*batch, n, k), -1, device).mT
    if product.layout is LayoutSku.RRR:
        b = b.contiguous() if torch.is_tensor(b) else type(b)(b.data.contiguous(), b.kind, b.dim, b.length)
    d = torch.full((*batch, m, n // 2 if product.gated else n), 7.0, device=device).to(product.out_dtype)
    given = {"a": stored(product.element, (*batch, m, k), -1, device), "b": b, "d": d}
    if product.epilogue.has_bias:
        usual = d.dtype if d.itemsize > 1 else torch.bfloat16
        given["bias"] = values(ElementKind.F32, (n,), device).to(getattr(product.bias_element, "dtype", usual))
    if product.scale_a:
        given["scale_a"] = values(ElementKind.F32, (*batch, m, 1), device) / 16
    if product.scale_b:
        rows = (k // product.scale_group,) if product.scale_group else ()
        given["scale_b"] = values(ElementKind.F32, (*rows, n), device) / 16
    return given


def workspace_for(plan, device):
    return torch.full((plan.workspace_size(),), 0xFF, dtype=torch.uint8, device=device)
