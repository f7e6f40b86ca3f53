"""Lists of matrices of any sizes: an operator of their own, with the gradients of `gemm` group by group."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import BaracudaError, InvalidProblemError, NotSupportedError, naming_group
from ..packing import Packed
from ..problem import DECLARED, Operands
from ..problem.operands import INPUTS
from ..problem.overlap import check_memory
from .arguments import (
    Fields,
    Options,
    Tensors,
    check_tensor,
    checked_options,
    of_groups,
    real_number,
    unwrap,
    with_precision,
)
from .autograd import multiply
from .eager import find_call
from .gradients import Gradients, check_differentiable, refuse_gradient
from .list_launch import run_list
from .meta import Signature, check_device, check_out, signature_of
from .modes import autocast, is_autocasting, is_differentiating, is_watched, without_autocast
from .ops import OPTIONS, below_autograd, is_recorded, plain, register

_NAMES = INPUTS[:-1]  # all but offs
_LISTED = len(_NAMES)


def multiply_lists(given: Fields, alpha: float, beta: float, fields: Fields, out: Any) -> list[Tensor]:
    """`given` is a, b, c, bias and the scales."""
    a, b = given[:2]
    if not (isinstance(a, (list, tuple)) and isinstance(b, (list, tuple))):
        raise InvalidProblemError(f"a is a {type(a).__name__} and b a {type(b).__name__}; both must be lists")
    if any(isinstance(x, Packed) for x in (*a, *b)):
        raise NotSupportedError("packed operands in lists are not supported; stack them, and use offs")
    alpha, beta, options = real_number("alpha", alpha), real_number("beta", beta), checked_options(fields)
    m, n = _common_size(a, 0), _common_size(b, -1)
    columns = [_one_each(name, of_groups(name, x, len(a), m, n), len(a)) for name, x in zip(_NAMES, given, strict=True)]
    outs = _one_each("out", out, len(a)) if out is not None else []
    if not a:
        return []
    if out is None and not (is_watched() or is_autocasting()) and (direct := _directly(columns, alpha, beta, options)):
        return direct
    groups = []
    for index, tensors in enumerate(zip(*columns, strict=True)):
        with naming_group(index):
            operands, factor, _ = unwrap((*tensors, None), alpha, options, "")
        groups.append(operands[: len(INPUTS)] if outs else autocast(operands[: len(INPUTS)], options.precision))
    if outs and torch.is_grad_enabled() and any(x is not None and x.requires_grad for g in (*groups, outs) for x in g):
        refuse_gradient("through out=")
    if is_differentiating():
        results = [multiply(group, factor, beta, options) for group in groups]
    else:
        with without_autocast(a[0] if outs else None):
            results = _call(groups, factor, beta, options)
    for target, result in zip(outs, results, strict=False):
        check_out(target, result.shape, result.dtype, result.device)
        if not is_watched():
            check_memory(target)
    return [target.copy_(result) for target, result in zip(outs, results, strict=False)] or results


def _common_size(matrices: Sequence[Any], dim: int) -> int | None:
    sizes = [x.shape[dim] for x in matrices if isinstance(x, Tensor) and x.dim()]
    return sizes[0] if sizes and all(size == sizes[0] for size in sizes) else None


def _directly(columns: Sequence[Sequence[Any]], alpha: float, beta: float, options: Options) -> list[Tensor] | None:
    """Plain tensors without gradients. Each group is checked through the cache of single products."""
    groups, signatures = [(*tensors, None) for tensors in zip(*columns, strict=True)], []
    try:
        for tensors in groups:
            found = find_call(tensors, alpha, beta, options, "check")
            if found is None or found[0].gradients or found[0].signature.batch or not found[0].as_given:
                return None
            signatures.append(found[0].signature)
    except BaracudaError:  # the general route raises it again, and names the group
        return None
    if any(len({(x.dtype, x.device) for x in column}) > 1 for column in columns if column[0] is not None):
        return None
    return run_list(groups, signatures, alpha, beta, options)


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, Tensor) and value.dim() > (0 if name == "out" else 2):  # it has a group dimension
        value = value.unbind() if value.shape[0] != 1 else value[0]
    if not isinstance(value, (list, tuple)):
        return [value] * count
    if len(value) != count:
        raise InvalidProblemError(f"a has {count} groups but {name} has {len(value)}")
    for index, x in enumerate(value):
        if not isinstance(x, Tensor) or name == "out":  # the operands' layouts are checked with their groups
            check_tensor(f"{name}[{index}]", x)
    return value


def _call(groups: Sequence[Fields], alpha: float, beta: float, options: Fields) -> list[Tensor]:
    return list(torch.ops.baracuda_triton.gemm_list.default(*_as_lists(groups), *options, alpha, beta))


def _as_lists(groups: Iterable[Fields]) -> list[list[Tensor]]:
    return [[x for x in column if x is not None] for column in zip(*groups, strict=True)][:_LISTED]


def _checked(arguments: Fields) -> tuple[list[Tensors], list[Signature], Options]:
    """The operator's arguments as groups. An empty list stands for an absent operand."""
    count = len(arguments[0])
    options = checked_options(arguments[_LISTED:-2])
    if any(options[:4]):
        raise NotSupportedError("packed or transposed operands in lists are not supported")
    columns = [_one_each(name, x or None, count) for name, x in zip(_NAMES, arguments, strict=False)]
    groups, signatures = [Operands(*tensors) for tensors in zip(*columns, strict=True)], []
    for index, operands in enumerate(groups):
        with naming_group(index):
            _check_like(operands, groups[0])
            signatures.append(signature_of(operands, arguments[-2], arguments[-1], with_precision(options)))
    return groups, signatures, options


def _check_like(operands: Tensors, first: Any) -> None:
    if operands.a.dim() != 2 or operands.b.dim() != 2:
        shapes = f"a has shape {tuple(operands.a.shape)} and b has shape {tuple(operands.b.shape)}"
        raise InvalidProblemError(f"{shapes}; both must be 2D")
    check_device("this group's a", operands.a, first.a.device)
    for name, x, like in zip(_NAMES, operands, first, strict=False):
        if x is not None and x.dtype != like.dtype:
            raise InvalidProblemError(f"{name} is {x.dtype} but group 0's is {like.dtype}; they must be of one type")


def _fake(*arguments: Any) -> list[Tensor]:
    groups, signatures, _ = _checked(arguments)
    return [group.a.new_empty(one.shape, dtype=one.dtype) for group, one in zip(groups, signatures, strict=True)]


def _real(*arguments: Any) -> list[Tensor]:
    groups, signatures, options = _checked((*(list(map(plain, x)) for x in arguments[:_LISTED]), *arguments[_LISTED:]))
    for x in (x for column in arguments[:_LISTED] for x in column):
        check_memory(x)
    return run_list(groups, signatures, arguments[-2], arguments[-1], options)


def _autograd(*arguments: Any) -> list[Tensor]:
    if not is_recorded(tuple(x for column in arguments[:_LISTED] for x in column)):
        return below_autograd(torch.ops.baracuda_triton.gemm_list.default, arguments)
    groups, signatures, options = _checked(arguments)
    for operands, signature in zip(groups, signatures, strict=True):
        check_differentiable(operands, signature.dtype)
    return list(ListProduct.apply(options, *arguments[-2:], *(x for operands in groups for x in operands)))


def _in_groups(flat: Sequence[Any]) -> list[Any]:
    size = len(Operands._fields)
    return [flat[start : start + size] for start in range(0, len(flat), size)]


class ListProduct(torch.autograd.Function):
    """Pointer arrays have no place for a second result, so the backward pass computes the preactivations again."""

    @staticmethod
    def forward(ctx: Any, options: Options, alpha: float, beta: float, *tensors: Tensor | None) -> Fields:
        groups = [Operands(*operands) for operands in _in_groups(tensors)]
        needs = [any(column) for column in zip(*_in_groups(ctx.needs_input_grad[3:]), strict=True)]
        kept = (needs[1], needs[0], *(not declared.gradient for declared in list(DECLARED.values())[2:]))
        ctx.save_for_backward(
            *(x if keep or options.nonlinear else None for group in groups for x, keep in zip(group, kept, strict=True))
        )
        ctx.recipe = options, alpha, beta, needs, [Gradients.of(operands, alpha, options) for operands in groups]
        return tuple(below_autograd(_call, (groups, alpha, beta, options)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Fields:
        options, alpha, beta, needs, rules = ctx.recipe
        groups = [Operands(*tensors) for tensors in _in_groups(ctx.saved_tensors)]
        if options.nonlinear:
            plain = options.without_activation
            inputs = _call(groups, alpha, beta, plain if options.needs_preactivation else options)
            grads = tuple(map(Gradients.through_activation, rules, grads, inputs))
        each = list(zip(rules, grads, groups, strict=True))
        for_a, for_b = zip(*(rule.factors(grad, rule.to_save(x, needs)) for rule, grad, x in each), strict=True)
        absent, summed = [None] * len(groups), rules[0].options_for_b
        by_rows = summed._replace(batch_invariant=options.batch_invariant)
        columns = (
            _call([Operands(x, b.mT) for x, b in for_a], alpha, 1.0, by_rows) if needs[0] else absent,
            _call([Operands(x.mT, y) for x, y in for_b], alpha, 1.0, summed) if needs[1] else absent,
            [rule.of_c(grad, beta) for rule, grad, _ in each] if needs[2] else absent,
            [rule.of_bias(multiply, grad) for rule, grad, _ in each] if needs[3] else absent,
        )
        by_group = zip(*columns, *[absent] * (len(DECLARED) - len(columns)), strict=True)
        return None, None, None, *itertools.chain(*by_group)


def _autocast(*arguments: Any) -> Fields:
    groups = zip(*(x or [None] * len(arguments[0]) for x in arguments[:_LISTED]), strict=True)
    cast = (autocast(group, Options(*arguments[_LISTED:-2]).precision) for group in groups)
    return *_as_lists(cast), *arguments[_LISTED:]


def _flops(a: Any, b: Any, *_: Any, **__: Any) -> int:
    return sum(2 * x.shape[0] * x.shape[1] * y.shape[1] for x, y in zip(a, b, strict=True))


_LISTS = ", ".join(f"Tensor[] {name}" for name in _NAMES)
register("gemm_list", f"({_LISTS}, {OPTIONS}) -> Tensor[]", _real, _fake, _autograd, cast=_autocast, flops=_flops)
