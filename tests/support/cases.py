"""Families of problems that differ in size and data but share their compiled kernels."""

import torch

from baracuda_triton.problem import Grouping
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.types import ElementKind

UNIT = 16  # elements: a whole number of vectors in every type
MATRICES = ("a", "b", "c", "d", "preactivation")


class Family:
    """`kinds` is "bf16" or "f16*s4", and `features` are `dense_problem`'s keywords. `edges` is one of:

    even: sizes and strides are whole vectors. ragged: only strides are. unaligned: neither, nor addresses.
    """

    def __init__(self, kinds, edges="even", **features):
        self.name, self.edges, self.features = kinds, edges, features
        names = kinds.split("*")
        self.a_kind, self.b_kind = ElementKind(names[0]), ElementKind(names[-1])
        self.grouping = features.get("grouping", Grouping.NONE)

    def __repr__(self):
        features = "".join(f", {name}={value!r}" for name, value in self.features.items())
        return f"Family({self.name!r}, {self.edges!r}{features})"

    def __str__(self):
        words = [name if value is True else str(value).removeprefix("torch.") for name, value in self.features.items()]
        return "-".join([self.name, self.edges, *words])

    def fitted(self, m, n, k):
        """The next sizes up that have this family's edges."""
        halves = 2 if self.features.get("gated") and not self.features.get("derivative") else 1

        def fit(size, unit):
            if self.edges == "even":
                return -(-max(size, 1) // unit) * unit
            size = max(size, 2 * unit // UNIT + 1) | 1
            return size + 8 if unit > UNIT and -size % unit < 8 else size  # packed bytes must not fill a vector either

        return fit(m, UNIT), halves * fit(n // halves, UNIT), fit(k, UNIT * self.b_kind.packing)

    def depth_for(self, config, k):
        """A K near `k` that leaves none of the config's slices empty, even once it is `fitted`."""
        if config.split == 1:
            return k
        step = max(self.features.get("scale_group") or config.tile_k, 2 * UNIT * self.a_kind.packing)
        return config.split * step * (1 + k // (config.split * step)) - 10 - k % (step - 10)

    def problem(self, device, m, n, k, *, batch=1, outer=1, gap=0, shared=""):
        """`gap` widens every stride. The batches share the operands named in `shared`, "a" or "b"."""
        # A table's alignment covers its sizes too, so only an even one has any.
        aligned = self.edges == "even" or (self.edges == "ragged" and self.grouping is not Grouping.POINTER_ARRAY)
        problem = dense_problem(device, self.a_kind, self.b_kind, m, n, k, batch=batch, **self.features)

        def widened(stride):
            return (-(-stride // UNIT) + gap) * UNIT

        def spread(name, operand):
            rows = -(-k // self.b_kind.packing) if name == "b" else m
            columns = problem.shape_of(name)[1]
            row_major = self.features.get("layout", "rcr")[{"a": 0, "b": 1}.get(name, 2)] == "r"
            line = widened(max(columns if row_major else rows, 1)) + (not aligned)
            one = widened(line * (rows if row_major else columns))
            stacked = operand.batch_stride and name not in list(shared)
            return operand._replace(
                row_stride=line if row_major else 1,
                col_stride=1 if row_major else line,
                batch_stride=one if stacked else 0,
                outer_stride=widened(one * batch) if outer > 1 else 0,
                aligned=aligned,
            )

        present = {name: getattr(problem, name) for name in MATRICES if getattr(problem, name)}
        problem = problem.replace(outer=outer, **{name: spread(name, operand) for name, operand in present.items()})
        if problem.bias and problem.bias.batch_stride:
            problem = problem.replace(bias=problem.bias._replace(batch_stride=widened(n)))
        return problem


def plant(view, values, generator):
    """Put each of `values` at a random place in `view`."""
    for value in values if view.numel() else ():
        index = tuple(generator.randrange(size) for size in view.shape)
        view[index].copy_(torch.tensor(value))


def group_sizes(family, problem, generator):
    """Random groups for `Workload`. One is empty, and offsets stop short of the end."""
    if problem.grouping is Grouping.NONE:
        return None
    empty = generator.randrange(problem.batch) if problem.batch > 1 else None
    if problem.grouping is Grouping.POINTER_ARRAY:
        triples = [[generator.randint(1, size) for size in problem[3:6]] for _ in range(problem.batch)]
        return [(0 if i == empty else m, *family.fitted(m, n, k)[1:]) for i, (m, n, k) in enumerate(triples)]
    total = {Grouping.ROWS: problem.m, Grouping.COLUMNS: problem.n, Grouping.DEPTH: problem.k}[problem.grouping]
    weights = [0 if i == empty else generator.random() for i in range(problem.batch)]
    return [int(0.9 * total * weight / sum(weights)) for weight in weights]
