"""Products whose B is several matrices that stay where they are: a gate's two, or those of layers with one input."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError
from ..packing import Packed
from ..planner.outline import outline_of, problem_from
from ..problem import Problem
from ..problem.description import in_parts
from ..problem.operands import ADDRESS_SLOTS, IN_PARTS, INPUTS, MOST_PARTS, part_slot
from .arguments import Fields, Options, View, check_tensor, checked_options, stored
from .eager import Call, Purpose, describe_call, find_call
from .layout import TensorMeta

OWN = tuple(name for name in IN_PARTS if name in INPUTS)  # a part is a tuple of these: b, bias and scale_b
_SLOTS = [[ADDRESS_SLOTS.index(part_slot(name, part)) for name in OWN] for part in range(MOST_PARTS)]
_RESULT_SLOTS = [ADDRESS_SLOTS.index(part_slot("d", part)) for part in range(1, MOST_PARTS)]
_BATCH_INVARIANT = Options._fields.index("batch_invariant")
_LEAST_WIDTH = 64  # that all parts are multiples of. A tile lies within so many columns, so fewer would be slow.


def inputs_of(a: Any, part: Fields, c: Tensor | None = None) -> Fields:
    b, bias, scale_b = part
    return a, b, c, bias, None, scale_b, None


def find_joint_call(
    a: Any, parts: Sequence[Fields], options: Fields, purpose: Purpose
) -> tuple[Call, list[int]] | None:
    """None unless one launch can take them all. The call has `Gradients` for each part, if any."""
    if len(parts) > MOST_PARTS or options[_BATCH_INVARIANT]:  # whose bits must not depend on the route
        return None
    tensors = [a, *[None] * (len(ADDRESS_SLOTS) - 1)]
    for slots, part in zip(_SLOTS, parts, strict=False):
        tensors[slots[0]], tensors[slots[1]], tensors[slots[2]] = part
    return find_call(tensors, 1.0, 1.0, options, purpose, describe=_describe_joint)


def run_joint(call: Call, addresses: list[int]) -> Any:
    """As `Call.run` for a gate; else a result for each part."""
    later = [call.allocate(*form) for form in call.later]
    for slot, result in zip(_RESULT_SLOTS, later, strict=False):
        addresses[slot] = result.data_ptr()
    first = call.run(addresses, 1.0, 1.0)
    return (first, *later) if later else first


def _describe_joint(
    numbers: Sequence[int], tensors: Fields, alpha: float, beta: float, fields: Fields, purpose: Purpose, view: View
) -> Fields:
    """Each part is described as a product of its own, and those are joined."""
    options, left = checked_options(fields), iter(numbers)
    own = [[] if x is None else list(itertools.islice(left, 2 * stored(x).dim())) for x in tensors]
    plain, described = options.without_activation, []
    for slots in (slots for slots in _SLOTS if tensors[slots[0]] is not None):
        inputs = inputs_of(tensors[0], tuple(tensors[slot] for slot in slots))
        numbers = [number for slot in (0, *slots) for number in own[slot]]
        found = describe_call(numbers, inputs, alpha, beta, plain, purpose, view)
        if not found or not found[0][0] or found[0][2] or stored(inputs[1]).dim() != 2:
            return ()
        described.append((found[0], Call(None, 0, None, *found[1])))  # type: ignore[arg-type]
    planned, calls = zip(*described, strict=True)
    problem = _joined([problem_from(x[0].form, x[0].numbers) for x in planned], options)
    if problem is None or len({call.gradients is None for call in calls}) > 1:
        return ()
    first, wide = calls[0], None
    gradients = first.gradients and tuple(call.gradients._replace(options=options) for call in calls)
    if options.gated and gradients:
        (*rows, width), _, dtype = first.result
        wide = TensorMeta.dense((*rows, 2 * width), dtype, problem.device.torch_device)[:3]
        problem = problem.replace(preactivation=problem.d._replace(row_stride=problem.n))
    later = () if options.gated else tuple(call.result for call in calls[1:])
    return (outline_of(problem), *planned[0][1:]), first._replace(wide=wide, gradients=gradients, later=later)[3:]


def _joined(problems: list[Problem], options: Options) -> Problem | None:
    """B cannot be packed, so it must be of a kind that every main loop reads well."""
    first, widths = problems[0], [int(x.n) for x in problems]
    alike = all(_without_width(x) == _without_width(first) for x in problems)
    vectors = [x for x in (first.bias, first.scale_b) if x]
    plain = all(x.aligned and x.col_stride == 1 for x in vectors) and not (first.bias and first.bias.row_stride)
    if not (alike and plain and first.a.dtype.itemsize == 2 and first.batch * first.outer == 1 and first.b.vector > 1):
        return None
    if first.d.col_stride != 1 or (first.weight_only and first.b.row_stride != 1):
        return None
    if options.gated:
        same = widths[0] == widths[1] and widths[0] % 16 == 0
        return (
            first.replace(n=2 * first.n, gated=True, activation=options.activation_kind, parts=(1, 1)) if same else None
        )
    n = math.gcd(*widths)
    if n % _LEAST_WIDTH or options.activation:
        return None
    return in_parts(first, n, tuple(width // n for width in widths))


def _without_width(problem: Problem) -> Problem:
    return problem._replace(n=0, layouts=problem.layouts._replace(d=None))


def parts_in(b: Sequence[Any], bias: Any, scale_b: Any, gated: bool) -> list[Fields]:
    """From a user's sequence of matrices, with one of biases and of scales, or None."""
    if not b or (gated and len(b) != 2):
        raise InvalidProblemError(
            f"b holds {len(b)} matrices; it must hold {'gate and up' if gated else 'at least one'}"
        )
    columns = [b]
    for name, x in (("bias", bias), ("scale_b", scale_b)):
        if x is not None and not (isinstance(x, list | tuple) and len(x) == len(b)):
            raise InvalidProblemError(f"b holds {len(b)} matrices, so {name} must be None or a sequence of as many")
        columns.append([None] * len(b) if x is None else x)
    for x in b:
        check_tensor("b", stored(x))
    return list(zip(*columns, strict=True))


def interleaved_parts(whole: Fields, transposed: bool) -> list[Fields]:
    """Views of the even columns and of the odd ones."""
    b, *vectors = whole
    check_tensor("b", stored(b))
    dim = -2 if transposed else -1
    if b.ndim < 2 or b.shape[dim] % 2 or (isinstance(b, Packed) and b.dim == dim):
        raise InvalidProblemError(f"b has shape {tuple(b.shape)}; interleaved gating needs a matrix with an even N")
    halves = [_like(b, x) for x in stored(b).unflatten(dim, (-1, 2)).unbind(dim)]
    return list(zip(halves, *(alternate_columns(x, b.shape[dim]) for x in vectors), strict=True))


def alternate_columns(x: Any, n: int) -> tuple[Any, Any]:
    """Of a term that may broadcast. Vectors are small, so they are made dense."""
    if not isinstance(x, Tensor) or x.shape[-1:] in ((), (1,)):
        return x, x
    if x.shape[-1] != n:
        raise InvalidProblemError(f"a term has shape {tuple(x.shape)}; it must have 1 or N = {n} columns")
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return even.contiguous(), odd.contiguous()


def as_one(parts: Sequence[Fields], transposed: bool) -> Fields:
    """A gate's two parts, copied together."""
    (gate, up), *vectors = zip(*parts, strict=True)
    dim = -2 if transposed else -1
    if gate.ndim < 2 or any(getattr(gate, x, None) != getattr(up, x, None) for x in ("shape", "dtype", "kind")):
        raise InvalidProblemError(f"gate and up must be matrices of one shape and type: {gate.shape} and {up.shape}")
    whole = _like(gate, torch.cat([stored(gate), stored(up)], dim))
    return whole, *(side_by_side(x, gate.shape[dim]) for x in vectors)


def side_by_side(pair: Fields, width: int) -> Any:
    first, second = pair
    if not (isinstance(first, Tensor) or isinstance(second, Tensor)) and first == second:
        return first
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        raise InvalidProblemError(
            "gate and up must both have a tensor as their bias or scale_b, or the same number, or neither"
        )
    try:
        return torch.cat([x.expand(*x.shape[:-1], width) for x in torch.broadcast_tensors(first, second)], -1)
    except RuntimeError:
        shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
        raise InvalidProblemError(
            f"terms of shapes {shapes} do not fit gate and up, which have {width} columns"
        ) from None


def _like(operand: Any, data: Tensor) -> Any:
    return Packed(data, operand.kind, operand.dim, operand.length) if isinstance(operand, Packed) else data
