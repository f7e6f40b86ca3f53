"""The parts of a grouped problem: each an ordinary product on windows of the operands."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..problem import GROUPED_SIZE, Grouping, Problem

GroupSizes = Sequence[int] | Sequence[tuple[int, int, int]]


class Part(NamedTuple):
    batches: range
    m: range
    n: range
    k: range


def uneven_sizes(total: int, count: int) -> list[int]:
    """`count` sizes of at least 1, the largest 13 times the smallest, that add up to about `total`."""
    weights = [1 + 5 * i % 13 for i in range(count)]
    whole = sum(weights)
    return [max(1, total * weight // whole) for weight in weights]


def parts_of(problem: Problem, sizes: GroupSizes | None) -> list[Part]:
    """`sizes` holds each group's share of the dimension that is split or, for a table, its m, n and k."""
    whole = Part(range(problem.batch), range(problem.m), range(problem.n), range(problem.k))
    if problem.grouping is Grouping.NONE:
        return [whole]
    axis = GROUPED_SIZE[problem.grouping]
    total = getattr(problem, axis)
    sizes = uneven_sizes(total, problem.batch) if sizes is None else sizes
    if len(sizes) != problem.batch:
        raise ValueError(f"{len(sizes)} sizes were given for {problem.batch} groups")
    triples = [size if isinstance(size, tuple) else (size, problem.n, problem.k) for size in sizes]
    if problem.grouping is Grouping.TABLE:
        return [Part(range(i, i + 1), *map(range, triple)) for i, triple in enumerate(triples)]
    ends = [min(end, total) for end in itertools.accumulate((triple[0] for triple in triples), initial=0)]
    spans = itertools.starmap(range, itertools.pairwise(ends))
    return [whole._replace(batches=range(i, i + 1), **{axis: span}) for i, span in enumerate(spans)]


def group_table(problem: Problem, parts: Sequence[Part]) -> list[int]:
    """What the kernel reads through its `groups` argument."""
    if problem.grouping is Grouping.TABLE:
        return [len(span) for part in parts for span in (part.m, part.n, part.k)]
    return [getattr(part, GROUPED_SIZE[problem.grouping]).stop for part in parts]
