"""Joining neighbouring products of one input into one launch."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..functional.arguments import Options, split_arguments
from ..problem.operands import MOST_PARTS
from .epilogues import after_reshapes, formulas
from .graph import CAST, RESHAPES, Step, are_equal, aten, emit, is_contiguous, only_user, put, replace, value

_OURS = torch.ops.baracuda_triton
_MOVABLE = (*RESHAPES, CAST, aten.permute.default)


def runs_of_siblings(products: Sequence[Node]) -> Iterator[list[Node]]:
    """Another product between two would have to wait, and their results would be held meanwhile."""
    run: list[Node] = []
    for node in products:
        if run and not (len(run) < MOST_PARTS and _is_plain(node) and _can_follow(run[0], node)):
            yield from [run] * (len(run) > 1)
            run = []
        run += [node] * _is_plain(node)
    yield from [run] * (len(run) > 1)


def join(run: Sequence[Node]) -> tuple[str, ...]:
    """Returns what they gain."""
    first, gate = run[0], _find_gate(run)
    members = [split_arguments(node.args)[0] for node in (gate[0] if gate else run)]
    for node in (x for each in members for x in (each.b, each.bias) if x):
        for late in _made_after(node, first) or ():
            first.prepend(late)
    weights, biases = [x.b for x in members], [x.bias for x in members]
    results = emit(first, _OURS.gemm_parts.default, first.args[0], weights, biases, gate and gate[1], bool(gate))
    parts = [emit(first, operator.getitem, results, index) for index in range(len(value(results)))]
    if gate:
        put(parts[0], gate[2])
        return tuple(filter(None, [gate[1], "gating"]))
    for node, part in zip(run, parts, strict=True):
        replace(node, part)
    return ("shared input",)


def _is_plain(node: Node) -> bool:
    if node.target is not _OURS.gemm.default:
        return False
    (a, b, c, bias, *rest), alpha, _, options = split_arguments(node.args)
    bare = not (c or any(rest)) and alpha == 1 and options == Options() and (not bias or value(bias).dim() == 1)
    return bare and value(a).dim() == value(b).dim() == 2 and value(a).itemsize == 2


def _can_follow(first: Node, node: Node) -> bool:
    (a, _, _, first_bias), (other, b, _, bias) = (split_arguments(x.args)[0][:4] for x in (first, node))
    same = _source(a) is _source(other) and are_equal(value(a).shape, value(other).shape)
    alike = value(a).dtype == value(other).dtype and (bias is None) == (first_bias is None)
    movable = same and alike and all(_made_after(x, first) is not None for x in (b, bias) if x)
    return movable and not any(x.is_impure() for x in _between(first, node))


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _source(node: Any) -> Node:
    """Each layer reshapes its input for itself, and under autocast casts it."""
    while node.target in RESHAPES:
        node = node.args[0]
    return node.args[0] if node.target is CAST else node


def _made_after(node: Any, place: Node) -> list[Node] | None:
    """The views and casts that would have to move, for `node` to be there by then; None if more would."""
    if node < place:
        return []
    earlier = _made_after(node.args[0], place) if node.target in _MOVABLE and len(node.all_input_nodes) == 1 else None
    return None if earlier is None else [*earlier, node]


def _find_gate(run: Sequence[Node]) -> tuple[Sequence[Node], str | None, Step] | None:
    """Gate and up, the activation, and their elementwise product; unless a backward pass reads anything between."""
    for gate, up in (run, run[::-1]) if len(run) == 2 else ():
        other = after_reshapes(Step(up, None))
        mul = only_user(other.end)
        if not mul or mul.target is not aten.mul.Tensor or not are_equal(value(gate).shape, value(up).shape):
            continue
        for found in formulas(Step(gate, None)):
            end = found.step.end
            shaped = all(are_equal(value(x).shape, value(mul).shape) for x in (end, other.end))
            if only_user(end) is mul and shaped and not found.keeps and is_contiguous(mul):
                return (gate, up), found.name, Step(mul, other.reshape)
    return None
