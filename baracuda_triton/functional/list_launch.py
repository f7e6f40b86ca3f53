"""One launch for a list of separate matrices, whose addresses and sizes go to the device in pointer arrays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError
from ..planner import Plan, PlanCache, plan_for
from ..problem import ALIGNMENT, DECLARED, SIZE_LIMIT, Grouping, Layout, Operands, device_for, round_up
from ..problem.description import check_sizes
from ..problem.formats import SPLITS
from ..problem.operands import INPUTS, VECTORS
from ..problem.pointer_arrays import Matrices, upload_arrays
from ..runtime.launch import in_slot_order, stream_reader
from ..types import ElementKind, PlanPreference
from .arguments import Fields, Options
from .eager import allocator, find_call
from .layout import problem_of_call
from .meta import Signature

_FREE_PADDING = 1 << 22  # values
_plans: PlanCache[Plan] = PlanCache()


def run_list(
    groups: Sequence[Fields], signatures: Sequence[Signature], alpha: float, beta: float, options: Options
) -> list[Tensor]:
    if options.precision in SPLITS and signatures[0].a_format.element is ElementKind.F32_STRICT:
        # Pointer arrays cannot be cut into parts, so each group is a product of its own.
        calls = (find_call(group[: len(INPUTS)], alpha, beta, options, "run") for group in groups)
        return [call.run(addresses, alpha, beta) for call, addresses in filter(None, calls)]
    outliers = _with_long_vectors(groups, signatures)
    if not outliers:
        return _launch(groups, signatures, alpha, beta, options)
    results: dict[int, Tensor] = {}
    for part in (sorted(outliers), [index for index in range(len(groups)) if index not in outliers]):
        done = run_list([groups[i] for i in part], [signatures[i] for i in part], alpha, beta, options)
        results.update(zip(part, done, strict=True))
    return [results[index] for index in range(len(groups))]


def _with_long_vectors(groups: Sequence[Fields], signatures: Sequence[Signature]) -> set[int]:
    """Groups to launch apart: stacked biases and scales are padded to the longest, which could dwarf the job."""
    axes = "".join(DECLARED[name].axes for name in Operands(*groups[0]).present() if name in VECTORS)
    lengths = [one.m * ("m" in axes) + one.n * ("n" in axes) for one in signatures]
    limit = (2 * sum(lengths) + _FREE_PADDING) // len(lengths)
    return {index for index, length in enumerate(lengths) if length > limit}


def _launch(
    groups: Sequence[Fields], signatures: Sequence[Signature], alpha: float, beta: float, options: Options
) -> list[Tensor]:
    given: dict[str, Any] = Operands(*(x if x[0] is not None else None for x in zip(*groups, strict=True))).present()
    some, home = signatures[0], given["a"][0].device
    sizes = [(one.m if one.n else 0, one.n, one.k) for one in signatures]
    ms, ns, ks = zip(*sizes, strict=True)
    check_sizes(max(ms), max(ns), max(ks))
    device = device_for(home)
    allocate = allocator(device)
    results = [allocate(one.shape, (max(one.shape[1], 1), 1), one.dtype) for one in signatures]
    if not max(ms):
        return results

    held = {"a": list(given["a"]), "b": list(given["b"]), "d": results}  # until the launch, since some may be copies
    if "c" in given and beta != 0:
        held["c"] = [c.expand(one.wide_shape) for c, one in zip(given["c"], signatures, strict=True)]
    matrices = {name: _made_alike(name, each) for name, each in held.items()}
    vectors = {name: _stacked(name, given[name], signatures) for name in VECTORS if name in given}
    rest: dict[str, Any] = {name: each.layout(name, options.gated) for name, each in matrices.items()}
    rest |= {name: layout for name, (_, layout) in vectors.items()}
    rest |= {"batch": len(groups), "grouping": Grouping.POINTER_ARRAY}
    m, n, k = _typical(sum(ms)), _typical(sum(ns) // len(ns)), _typical(sum(ks) // len(ks))
    key = (home, some.a_format, m, n, k, options, alpha == 1, beta == 1, *rest.items())
    if (plan := _plans.get(key)) is None:
        problem = problem_of_call(some._replace(m=m, n=n, k=k), options, alpha, beta, home, rest)
        plan = _plans.keep(key, plan_for(problem, PlanPreference(batch_invariant=bool(options.batch_invariant))))

    _arrays, addresses = upload_arrays(sizes, matrices, home)
    addresses |= {name: stacked.data_ptr() for name, (stacked, _) in vectors.items()}
    workspace = allocate((plan.workspace_bytes,), (1,), torch.uint8)
    plan.run(stream_reader(device)(), workspace.data_ptr(), alpha, beta, in_slot_order(addresses))
    return results


def _typical(size: int) -> int:
    """The sizes only guide the choice of tile, and powers of two keep the number of plans small."""
    return min(1 << max(size - 1, 1).bit_length(), SIZE_LIMIT // 2)


def _made_alike(name: str, tensors: list[Tensor]) -> Matrices:
    """One kernel reads one layout, so tensors that are laid out unlike the rest are replaced by copies."""
    layouts = [(x.shape, x.stride()) for x in tensors]
    misfits = [
        [index for index, (shape, strides) in enumerate(layouts) if strides[dim] != 1 and shape[dim] > 1]
        for dim in (0, 1)
    ]
    by_columns = DECLARED[name].role == "multiplicand" and len(misfits[0]) < len(misfits[1])
    inner, outer = (0, 1) if by_columns else (1, 0)
    for index in misfits[inner]:
        x = tensors[index]
        tensors[index] = x = x.mT.contiguous().mT if by_columns else x.contiguous()
        layouts[index] = x.shape, x.stride()
    leading = [
        strides[outer] if shape[outer] > 1 and shape[inner] else shape[inner] or ALIGNMENT for shape, strides in layouts
    ]
    lengths = [shape[inner] for shape, _ in layouts]
    return Matrices(tensors[0].dtype, by_columns, [x.data_ptr() for x in tensors], leading, lengths)


def _stacked(name: str, vectors: Sequence[Tensor], signatures: Sequence[Signature]) -> tuple[Tensor, Layout]:
    """The groups' biases or scales as the rows of one tensor, in one launch."""
    by_row = "m" in DECLARED[name].axes
    lengths = [one.m if by_row else one.n for one in signatures]
    single = all(x.numel() == 1 for x in vectors)
    width = 1 if single else round_up(max(lengths), ALIGNMENT)
    padding = vectors[0].new_empty(width)
    pieces = []
    for x, length in zip(vectors, lengths, strict=True):
        if name == "bias" and x.dim() == 2 and x.shape[0] != 1:
            raise InvalidProblemError(f"bias has shape {tuple(x.shape)}; in a list it must be one row, or go in c")
        pieces += [x.reshape(1)] if single else [x.reshape(-1).expand(length), padding[length:]]
    strides = (0, 0) if single else (1, 0) if by_row else (0, 1)
    return torch.cat(pieces), Layout(padding.dtype, *strides, batch_stride=width)
