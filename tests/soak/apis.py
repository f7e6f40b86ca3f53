"""A workload's product through each public API, in the shape of a plan so that `Workload.check` can run it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import baracuda_triton as bt
from baracuda_triton import catalogue
from baracuda_triton.catalogue.skus import symbol
from baracuda_triton.problem import Grouping
from baracuda_triton.problem.operands import ADDRESS_SLOTS
from baracuda_triton.types import FamilyKind

TENSORS = ("a", "b", "c", "bias", "scale_a", "scale_b", "out")


class Call(NamedTuple):
    config: str
    workspace_bytes: int
    run: Callable  # takes what `Plan.run` takes


def _without_dims(x, count):
    """The first matrix along each of `count` leading dimensions."""
    if isinstance(x, bt.Packed):
        return bt.Packed(_without_dims(x.data, count), x.kind, x.dim, x.length)
    return x[(0,) * count]


def _arguments(workload, part, dropped):
    found = workload.arguments(part) | {"out": workload.window("d", part)}
    if workload.in_place:
        found["c"] = found["out"]
    return {name: _without_dims(x, dropped) if name in TENSORS else x for name, x in found.items()}


def _by_torch(function, *positional, **keywords):
    return Call(f"bt.{function.__name__}", 0, lambda *_, **__: function(*positional, **keywords))


def gemm(workload, _):
    return _by_torch(bt.gemm, **_arguments(workload, workload.parts[0], 1))


def linear(workload, _):
    found = _arguments(workload, workload.parts[0], 2)
    return _by_torch(bt.linear, found.pop("a"), found.pop("b").mT, **found)


def gemv(workload, _):
    """A's single row is the vector, and B's transpose the matrix."""
    found = _arguments(workload, workload.parts[0], 1)
    scales = {"scale_b": found.pop("scale_a", None), "scale_a": found.pop("scale_b").mT if "scale_b" in found else None}
    found |= {name: found[name][:, 0] for name in ("a", "c", "bias", "out") if name in found}
    return _by_torch(bt.gemv, found.pop("b").mT, found.pop("a"), **found, **scales)


def offsets(workload, _):
    problem = workload.problem
    found = workload.arguments(workload.parts[0])
    for name, buffer in workload.buffers.items():
        found[name] = _without_dims(buffer.view, 1 if buffer.view.shape[1] > 1 or name.startswith("scale") else 2)
    for name, kind, dim in (("a", problem.a_kind, -1), ("b", problem.b_kind, -2)):
        if kind.packing > 1:
            found[name] = bt.Packed(found[name], kind, dim, problem.k)
    found["out"] = found.pop("d")
    if workload.in_place:
        found["c"] = found["out"]
    return _by_torch(bt.grouped_gemm, offs=workload.groups, **found)


def lists(workload, _):
    groups = [_arguments(workload, part, 2) for part in workload.parts]
    found = {name: [group[name] for group in groups] if name in TENSORS else x for name, x in groups[0].items()}
    return _by_torch(bt.grouped_gemm, **found)


def plans(workload, family):
    problem = workload.problem
    grouped = problem.grouping is Grouping.POINTER_ARRAY
    descriptor = bt.GemmDescriptor(
        problem.m,
        problem.n,
        problem.k,
        problem.a_kind,
        bt.LayoutSku(family.features["layout"]),
        bt.EpilogueKind.BIAS if problem.bias else bt.EpilogueKind.IDENTITY,
        batch=problem.batch,
        b_element=problem.b_kind,
        bias_element=problem.bias and next(kind for kind in bt.BiasElementKind if kind.dtype == problem.bias.dtype),
        out_dtype=problem.d.dtype,
        scale_a=bool(problem.scale_a),
        scale_b=bool(problem.scale_b),
        scale_group=problem.b_format.scale_block,
        activation=problem.activation,
        gated=problem.gated,
        split_f32=problem.split_f32 or False,
    )
    plan = (bt.GroupedGemmPlan if grouped else bt.GemmPlan).select(descriptor)
    vectors = {name: buffer.view[0].squeeze(0) for name, buffer in workload.buffers.items() if len(name) > 1}
    if "scale_a" in vectors and vectors["scale_a"].shape == (problem.batch, 1):  # which could be read in two ways
        vectors["scale_a"] = vectors["scale_a"][None]
    matrices = [_arguments(workload, part, 2 if grouped else 1) for part in workload.parts]
    groups = [bt.Group(each["a"], each["b"], each["out"], each.get("c")) for each in matrices]
    size = plan.workspace_size()

    def run(stream, workspace, alpha, beta, _):
        rest = {"alpha": alpha, "beta": beta, "workspace": bt.Workspace(workspace, size), "stream": stream}
        if grouped:
            plan.run(plan.prepare(groups, **vectors), **rest)
        else:
            plan.run(*groups[0][:3], c=groups[0].c, **vectors, **rest)

    return Call(str(plan), size, run)


def c_functions(workload, sku):
    """The catalogue, given raw addresses as a C caller would give them."""
    problem = workload.problem
    sizes = (problem.m, problem.n, problem.k)
    counts = (problem.batch,) * (sku.family is FamilyKind.BATCHED)

    def function(operation):
        return getattr(catalogue, symbol(sku, operation))

    def dense(addresses, alpha, beta):
        operands = []
        for name in "abcd":
            operand = getattr(problem, name) or problem.d
            strides = (max(operand.row_stride, operand.col_stride), operand.batch_stride)
            operands += [addresses.get(name), *strides[: 1 + len(counts)]]
        return *sizes, *operands, *[addresses.get("bias")] * sku.epilogue.has_bias, alpha, beta, *counts

    def grouped(addresses, alpha, beta):
        tables = [addresses.get(prefix + name) for prefix in ("", "ld") for name in "abcd"]
        hint = [len(span) for part in workload.parts for span in (part.m, part.n, part.k)]
        return problem.batch, blocks, addresses["offs"], *tables, hint, alpha, beta

    if sku.family is FamilyKind.GROUPED:
        host = [[size] * problem.batch for size in sizes]
        blocks = function("sufficient")(*host, problem.batch)
        size = function("scratch_bytes")(*host, problem.batch, blocks)
    else:
        size = function("workspace_size")(*sizes, *counts)

    def run(stream, workspace, alpha, beta, slots):
        addresses = dict(zip(ADDRESS_SLOTS, slots, strict=False))
        arguments = (grouped if sku.family is FamilyKind.GROUPED else dense)(addresses, alpha, beta)
        assert function("run")(*arguments, workspace, size, stream) == 0, catalogue.last_error()

    return Call(symbol(sku, "run"), size, run)


def dirty_the_allocator(nbytes, device):
    """The torch functions allocate their own workspace, and will be given this block next."""
    torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=device)
