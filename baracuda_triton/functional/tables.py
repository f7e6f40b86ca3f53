"""One launch for separate matrices, whose addresses and sizes go to the device in a table."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..launch import current_stream
from ..planning import plan_for
from ..problem import ALIGNMENT, Grouping, Operand, Problem, device_for
from ..problem.checks import SIZE_LIMIT, check_supported
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.preference import PlanPreference
from .arguments import ACTIVATION_NAMED, Operands, Options
from .signature import Signature

_MATRICES = ("a", "b", "d", "c")
_ANY_LEADING = 1024  # in a problem, in place of the leading dimensions that the table holds


def run_table(
    groups: Sequence[Operands], signatures: Sequence[Signature], alpha: float, beta: float, options: Options
) -> list[Tensor]:
    first, some = groups[0], signatures[0]
    dense = {"a": first.a.dtype, "b": first.b.dtype, "d": some.dtype}
    sizes = np.array([(one.m, one.n, one.k) for one in signatures])
    problem = Problem(
        device_for(first.a.device),
        some.a_kind,
        some.b_kind,
        *sizes.max(axis=0).tolist(),
        **{name: Operand(dtype, _ANY_LEADING, 1) for name, dtype in dense.items()},
        activation=ACTIVATION_NAMED.get(options.activation),
        gated=options.gated,
        grouping=Grouping.TABLE,
        bare=some.bare,
    )
    check_supported(problem)
    results = [first.a.new_empty(one.shape, dtype=one.dtype) for one in signatures]
    live = [index for index, result in enumerate(results) if result.numel()]
    if not live:
        return results
    groups, sizes = [groups[index] for index in live], sizes[live]

    matrices = {"a": [x.a for x in groups], "b": [x.b for x in groups], "d": [results[index] for index in live]}
    if first.c is not None and beta != 0:
        matrices["c"] = [x.c.expand(m, n) for x, (m, n, _) in zip(groups, sizes.tolist(), strict=True)]
    operands, table = {}, np.zeros((2, len(_MATRICES), len(groups)), np.int64)
    for row, name in enumerate(matrices):
        matrices[name], operands[name], table[0, row], table[1, row] = _in_one_layout(
            name, matrices[name], options.gated
        )
    vectors = {}
    for name, lengths in (("bias", sizes[:, 1]), ("scale_a", sizes[:, 0]), ("scale_b", sizes[:, 1])):
        if getattr(first, name) is not None:
            vectors[name], operands[name] = _stacked(name, [getattr(x, name) for x in groups], lengths.tolist())

    # Sizes only guide the choice of tile, and rounding them keeps the number of plans small.
    m, n, k = map(_rounded_up, (sizes[:, 0].sum(), *sizes[:, 1:].mean(axis=0)))
    problem = problem._replace(m=m, n=n, k=k, batch=len(groups), **operands)
    plan = plan_for(problem, PlanPreference(batch_invariant=options.batch_invariant))
    triples = np.append(sizes, [0] * (sizes.size % 2)).astype(np.int32).view(np.int64)
    uploaded = _upload(np.append(table, triples), first.a.device)
    workspace = first.a.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    a, b, d, c, lda, ldb, ldd, ldc, triples_at = (uploaded.data_ptr() + 8 * len(groups) * row for row in range(9))
    bias, scale_a, scale_b = (vectors[name].data_ptr() if name in vectors else 0 for name in Operands._fields[3:6])
    addresses = (a, b, d, c, bias, scale_a, scale_b, 0, triples_at, lda, ldb, ldc, ldd)
    plan.run(current_stream(problem.device), workspace.data_ptr(), alpha, beta, *addresses)
    return results


def _rounded_up(size: float) -> int:
    return min(1 << max(int(size) - 1, 1).bit_length(), SIZE_LIMIT // 2)


def _in_one_layout(
    name: str, matrices: list[Tensor], gated: bool
) -> tuple[list[Tensor], Operand, list[int], list[int]]:
    """The matrices with their rows, or all with their columns, contiguous; their addresses; their leading dimensions.

    One kernel reads one layout, so those that differ from the rest are copied.
    """

    def copied(lines: list[Tensor]) -> int:
        return sum(x.numel() for x in lines if not _has_rows(x))

    turned = [x.mT for x in matrices] if name in ("a", "b") and copied(matrices) else matrices
    by_columns = copied(turned) < copied(matrices)
    lines = [x if _has_rows(x) else x.contiguous() for x in (turned if by_columns else matrices)]
    addresses = [x.data_ptr() for x in lines]
    if any(x.numel() and not address for x, address in zip(lines, addresses, strict=True)):
        raise InvalidProblemError(f"{name} has elements but no memory; its storage may have been freed")
    leading = [x.stride(0) if x.shape[0] > 1 and x.numel() else x.shape[1] for x in lines]
    halved = gated and name in ("b", "c") and not by_columns  # the up half must start on a boundary too
    lengths = [x.shape[1] // (2 if halved else 1) for x in lines]
    dtype = lines[0].dtype
    aligned = math.gcd(*addresses, math.gcd(*leading, *lengths) * dtype.itemsize) % ALIGNMENT == 0
    # Aligned operands may be read through TMA, which cannot repeat a row.
    aligned &= name == "c" or all(step or not x.numel() for x, step in zip(lines, leading, strict=True))
    strides = (1, _ANY_LEADING) if by_columns else (_ANY_LEADING, 1)
    return lines, Operand(dtype, *strides, aligned=aligned), addresses, leading


def _has_rows(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 or matrix.shape[1] <= 1


def _stacked(name: str, vectors: list[Tensor], lengths: list[int]) -> tuple[Tensor, Operand]:
    """The groups' biases or scales as the rows of one tensor, in one launch."""
    single = all(x.numel() == 1 for x in vectors)
    width = 1 if single else -(-max(lengths) // ALIGNMENT) * ALIGNMENT
    padding = vectors[0].new_empty(width)
    pieces = []
    for x, length in zip(vectors, lengths, strict=True):
        if name == "bias" and x.dim() == 2 and x.shape[0] != 1:
            raise InvalidProblemError(f"bias has shape {tuple(x.shape)}; in a list it must be one row, or go in c")
        pieces += [x.reshape(1)] if single else [x.reshape(-1).expand(length), padding[length:]]
    step = 0 if single else 1
    strides = (step, 0) if name == "scale_a" else (0, step)
    return torch.cat(pieces), Operand(padding.dtype, *strides, batch_stride=width)


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Without synchronising."""
    if device.type == "cpu":
        return torch.from_numpy(values)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return _by_value(values, device)
    return torch.from_numpy(values).pin_memory().to(device, non_blocking=True)


def _by_value(values: np.ndarray, device: torch.device) -> Tensor:
    """A captured copy would read host memory at every replay. These kernels hold the numbers as their arguments."""
    table = torch.zeros((len(values), 1), dtype=torch.int64, device=device)
    torch._foreach_add_(table.unbind(), values.tolist())
    return table
