"""A product through the catalogue, called as a user of the C library would call it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baracuda_triton import catalogue
from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.verification import uneven_sizes

from .contest import Contest, Route
from .operands import Operands
from .products import product_contest


def catalogue_contest(sku: str, shape: Shape, device: torch.device) -> Contest:
    return product_contest(shape, device)._replace(ours={"catalogue": catalogue_route(sku, shape, device)})


def catalogue_route(sku: str, shape: Shape, device: torch.device) -> Route:
    """With the workspace that the SKU asks for, no C, and torch's current stream."""

    def symbol(name: str) -> Callable[..., int]:
        return getattr(catalogue, f"baracuda_cutlass_{sku}_sm80_{name}")

    arguments: Callable[[Operands, Tensor], tuple[Any, ...]]
    if shape.groups:
        sizes = [(m, shape.n, shape.k) for m in uneven_sizes(shape.m, shape.groups)]
        columns = [list(column) for column in zip(*sizes, strict=True)]
        blocks = symbol("sufficient")(*columns, shape.groups)
        nbytes = symbol("scratch_bytes")(*columns, shape.groups, blocks)
        arguments = functools.partial(_grouped_arguments, sizes, blocks)
    else:
        batch = (shape.batch,) if "batched" in sku else ()
        nbytes = symbol("workspace_size")(shape.m, shape.n, shape.k, *batch)
        arguments = functools.partial(_batched_arguments if batch else _plain_arguments, shape)
    workspace = torch.empty(nbytes, dtype=torch.uint8, device=device) if nbytes else None

    def prepare(x: Operands) -> tuple[Any, ...]:
        d = x.a.new_empty(*x.a.shape[:-1], shape.n)
        return symbol("run"), (*arguments(x, d), workspace, nbytes, None), d, x

    return Route(_run, prepare)


def _run(run: Callable[..., int], arguments: tuple[Any, ...], d: Tensor, _: Operands) -> Tensor:
    """The operands come along to stay alive: a grouped call holds only their addresses."""
    if status := run(*arguments):
        raise RuntimeError(f"status {int(status)}: {catalogue.last_error()}")
    return d


def _plain_arguments(shape: Shape, x: Operands, d: Tensor) -> tuple[Any, ...]:
    m, n, k = shape.m, shape.n, shape.k
    bias = () if x.bias is None else (x.bias,)
    return m, n, k, x.a, k, x.b, k if shape.layout == "rcr" else n, None, 0, d, n, *bias, x.alpha, 0.0


def _batched_arguments(shape: Shape, x: Operands, d: Tensor) -> tuple[Any, ...]:
    m, n, k = shape.m, shape.n, shape.k
    return m, n, k, x.a, k, m * k, x.b, k, n * k, None, 0, 0, d, n, m * n, x.alpha, 0.0, shape.batch


def _grouped_arguments(sizes: list[tuple[int, int, int]], blocks: int, x: Operands, d: Tensor) -> tuple[Any, ...]:
    count, (_, n, k) = len(sizes), sizes[0]
    starts = list(itertools.accumulate((m for m, _, _ in sizes[:-1]), initial=0))

    def addresses(tensor: Tensor, indices: list[int]) -> list[int]:
        return [tensor.data_ptr() + index * tensor.stride(0) * tensor.itemsize for index in indices]

    # C is D, and beta = 0 keeps it from being read.
    pointers = [addresses(x.a, starts), addresses(x.b, list(range(count))), addresses(d, starts), addresses(d, starts)]
    tables = [torch.tensor(table, device=d.device) for table in (*pointers, *([ld] * count for ld in (k, k, n, n)))]
    host_sizes = torch.tensor(sizes, dtype=torch.int32)
    return count, blocks, host_sizes.to(d.device), *tables, host_sizes, x.alpha, 0.0
