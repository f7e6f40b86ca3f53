"""One launch for separate matrices, whose addresses and sizes go to the device in a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..launch import current_stream
from ..planning import plan_for
from ..problem import ALIGNMENT, Grouping, Operand, Problem, device_for
from ..problem.checks import SIZE_LIMIT, check_supported
from ..problem.tables import is_aligned
from ..vocabulary.errors import InvalidProblemError
from ..vocabulary.kinds import ElementKind
from ..vocabulary.preference import PlanPreference
from .arguments import Fields, Operands, Options
from .calls import find_call
from .launching import allocator
from .signature import Signature

_ANY_LEADING = 1024  # in a problem, in place of the leading dimensions that the table holds
_FREE_PADDING = 1 << 22  # values


class Column(NamedTuple):
    """One operand of every group."""

    matrices: Sequence[Tensor]  # held until the launch, since some may be copies
    operand: Operand
    addresses: list[int]
    leading: list[int]


def run_table(
    groups: Sequence[Fields], signatures: Sequence[Signature], alpha: float, beta: float, options: Options
) -> list[Tensor]:
    if options.precision == "split" and signatures[0].a_kind is ElementKind.F32_STRICT:
        # A table cannot be cut into bf16 parts, so each group is a product of its own.
        calls = (find_call(tuple(group), alpha, beta, options, False) for group in groups)
        return [call.run(addresses, alpha, beta) for call, addresses in filter(None, calls)]
    outliers = _with_long_vectors(groups, signatures)
    if not outliers:
        return _launch(groups, signatures, alpha, beta, options)
    results: dict[int, Tensor] = {}
    for part in (sorted(outliers), [index for index in range(len(groups)) if index not in outliers]):
        done = run_table([groups[i] for i in part], [signatures[i] for i in part], alpha, beta, options)
        results.update(zip(part, done, strict=True))
    return [results[index] for index in range(len(groups))]


def _with_long_vectors(groups: Sequence[Fields], signatures: Sequence[Signature]) -> set[int]:
    """Groups to launch apart: stacked biases and scales are padded to the longest, which could dwarf the job."""
    _, _, _, bias, scale_a, scale_b, _ = groups[0]
    by_row, by_column = scale_a is not None, bias is not None or scale_b is not None
    lengths = [one.m * by_row + one.n * by_column for one in signatures]
    limit = (2 * sum(lengths) + _FREE_PADDING) // len(lengths)
    return {index for index, length in enumerate(lengths) if length > limit}


def _launch(
    groups: Sequence[Fields], signatures: Sequence[Signature], alpha: float, beta: float, options: Options
) -> list[Tensor]:
    given = dict(zip(Operands._fields, zip(*groups, strict=True), strict=True))
    some, home = signatures[0], given["a"][0].device
    sizes = [(one.m if one.n else 0, one.n, one.k) for one in signatures]
    ms, ns, ks = zip(*sizes, strict=True)
    a, b, d = (Operand(dtype, _ANY_LEADING, 1) for dtype in (some.a_kind.dtype, some.b_kind.dtype, some.dtype))
    problem = Problem(device_for(home), some.a_kind, some.b_kind, max(ms), max(ns), max(ks), a, b, d)
    check_supported(problem.with_scalars(alpha, beta))
    allocate = allocator(problem.device)
    results = [allocate(one.shape, (max(one.shape[1], 1), 1), one.dtype) for one in signatures]
    if not problem.m:
        return results

    matrices = {"a": given["a"], "b": given["b"], "d": results}
    if given["c"][0] is not None and beta != 0:
        matrices["c"] = [c.expand(one.wide_shape) for c, one in zip(given["c"], signatures, strict=True)]
    columns = {name: _column(name, each, options.gated) for name, each in matrices.items()}
    lengths = {"bias": ns, "scale_a": [one.m for one in signatures], "scale_b": ns}
    vectors = {name: _stacked(name, given[name], lengths[name]) for name in lengths if given[name][0] is not None}
    operands: dict[str, Any] = {name: parts[1] for name, parts in (*columns.items(), *vectors.items())}
    problem = problem._replace(
        m=_typical(sum(ms)),
        n=_typical(sum(ns) // len(ns)),
        k=_typical(sum(ks) // len(ks)),
        activation=options.activation_kind,
        gated=bool(options.gated),
        batch=len(groups),
        grouping=Grouping.TABLE,
        **operands,
    ).with_scalars(alpha, beta)
    plan = plan_for(problem, PlanPreference(batch_invariant=bool(options.batch_invariant)))

    arrays = {name: column.addresses for name, column in columns.items()}
    arrays |= {"ld" + name: column.leading for name, column in columns.items()}
    triples = np.array(sizes + [(0, 0, 0)] * (len(sizes) % 2), np.int32).ravel().view(np.int64)
    table = _upload(np.append(np.array(list(arrays.values()), np.int64), triples), home)
    addresses = {name: table.data_ptr() + 8 * len(groups) * row for row, name in enumerate([*arrays, "groups"])}
    addresses |= {name: stacked.data_ptr() for name, (stacked, _) in vectors.items()}
    workspace = allocate((plan.workspace_bytes,), (1,), torch.uint8)
    plan.run(current_stream(problem.device), workspace.data_ptr(), alpha, beta, **addresses)
    return results


def _typical(size: int) -> int:
    """A table's sizes only guide the choice of tile, and powers of two keep the number of plans small."""
    return min(1 << max(size - 1, 1).bit_length(), SIZE_LIMIT // 2)


def _column(name: str, matrices: Sequence[Tensor], gated: bool) -> Column:
    """One kernel reads one layout, so matrices that are laid out unlike the rest are copied."""
    layouts = [(x.shape, x.stride()) for x in matrices]
    misfits = [
        [index for index, (shape, strides) in enumerate(layouts) if strides[dim] != 1 and shape[dim] > 1]
        for dim in (0, 1)
    ]
    by_columns = name in ("a", "b") and len(misfits[0]) < len(misfits[1])
    inner, outer = (0, 1) if by_columns else (1, 0)
    matrices = list(matrices)
    for index in misfits[inner]:
        x = matrices[index]
        matrices[index] = x = x.mT.contiguous().mT if by_columns else x.contiguous()
        layouts[index] = x.shape, x.stride()
    addresses = [x.data_ptr() for x in matrices]

    leading = [
        strides[outer] if shape[outer] > 1 and shape[inner] else shape[inner] or ALIGNMENT for shape, strides in layouts
    ]
    dtype, lengths = matrices[0].dtype, [shape[inner] for shape, _ in layouts]
    aligned = is_aligned(name, dtype, by_columns, gated, addresses, leading, lengths)
    row_stride, col_stride = (1, _ANY_LEADING) if by_columns else (_ANY_LEADING, 1)
    return Column(matrices, Operand(dtype, row_stride, col_stride, aligned=aligned), addresses, leading)


def _stacked(name: str, vectors: Sequence[Tensor], lengths: Sequence[int]) -> tuple[Tensor, Operand]:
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
