"""Groups of separate matrices: their checks, and the tables that a kernel reads them from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..problem import ALIGNMENT, Device, Grouping, Operand, Problem
from ..problem.checks import SIZE_LIMIT, check_supported
from ..problem.overlap import Window, first_clash
from ..problem.tables import is_aligned
from ..vocabulary.errors import InvalidProblemError, naming_group
from ..vocabulary.views import MatrixMut, MatrixRef
from .descriptor import GemmDescriptor, dense_operands, problem_of, slots_of
from .placement import MatrixLike, Placement, place_all
from .pointers import common_device, whole

MATRICES = ("a", "b", "c", "d")


class Group(NamedTuple):
    """One product among several. Its m, n and k are those of `a` (m x k) and `b` (k x n)."""

    a: MatrixLike
    b: MatrixLike
    d: torch.Tensor | MatrixMut
    c: MatrixLike | None = None


def table_problem(
    typical: GemmDescriptor,
    device: Device,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    unaligned: Sequence[str] = (),
    vectors: Mapping[str, Operand] | None = None,
) -> Problem:
    """The problem of `typical.batch` groups that are about as large as `typical` says."""
    one = dataclasses.replace(typical, batch=1)
    operands = dense_operands(one, ALIGNMENT) | dict(vectors or {})
    if beta:
        operands["c"] = slots_of(one)["c"].dense(1, ALIGNMENT)
    operands |= {name: operands[name]._replace(aligned=False) for name in unaligned if name in operands}
    problem = problem_of(typical, device, operands, alpha, beta, Grouping.TABLE)
    check_supported(problem)
    return problem._replace(m=min(typical.m * typical.batch, SIZE_LIMIT - 1))


class CheckedGroups:
    """Groups that passed every check of status 2, with the bias and scales that they share."""

    def __init__(self, product: GemmDescriptor, groups: Sequence[Group], vectors: Mapping[str, Any]) -> None:
        if not groups:
            raise InvalidProblemError("there are 0 groups and there must be at least 1")
        self.sizes: list[tuple[int, int, int]] = []
        self.placed: list[dict[str, Placement]] = []  # empty for a group with no rows
        for index, group in enumerate(groups):
            with naming_group(index):
                self._add(product, Group(*group))
        m, n, k = (max(1, *sizes) for sizes in zip(*self.sizes, strict=True))
        self.largest = dataclasses.replace(product, m=m, n=n, k=k, batch=len(groups))
        slots = {name: slot for name, slot in slots_of(self.largest).items() if name not in MATRICES}
        self.vectors = place_all(slots, vectors, len(groups))
        self.all = dict(self.vectors)
        for index, placed in enumerate(self.placed):
            self.all |= {f"{name} of group {index}": place for name, place in placed.items()}
        self.device = common_device({label: place.pointer for label, place in self.all.items()})
        self._refuse_overlap()

    def _add(self, product: GemmDescriptor, group: Group) -> None:
        (m, k), (_, n) = _shape("a", group.a), _shape("b", group.b)
        self.sizes.append((m, n, k))
        if m == 0:
            self.placed.append({})
            return
        slots = slots_of(dataclasses.replace(product, m=m, n=n, k=k, batch=1).resolved())
        if product.gated and n % 2:
            raise InvalidProblemError(f"n is {n} and must be even, as [gate | up]")
        placed = place_all({name: slots[name] for name in MATRICES}, group._asdict(), 1)
        self.placed.append(placed)

    def _refuse_overlap(self) -> None:
        written = {label: place.window for label, place in self.all.items() if place.slot.name == "d"}
        read = {
            label: _as_matrix(place.window)
            for label, place in self.all.items()
            if label not in written and not (label.startswith("c ") and place.window == written["d" + label[1:]])
        }
        if clash := first_clash(list(written.values()), list(read.values())):
            labels = [*written, *read]
            raise InvalidProblemError(
                f"{labels[clash[0]]} overlaps {labels[clash[1]]}; they must share no byte, unless a c is exactly its d"
            )

    def unaligned(self) -> list[str]:
        """The operands that some group cannot give in whole 16-byte pieces."""
        return [name for name in MATRICES if not self._is_aligned(name)]

    def _is_aligned(self, name: str) -> bool:
        places = [placed[name] for placed in self.placed if name in placed]
        slot = slots_of(self.largest)[name]
        columns = [x.window.address for x in places], list(map(_leading_dimension, places))
        lengths = [x.window.shape[2] for x in places]
        return is_aligned(name, slot.dtype, slot.column_major, self.largest.gated, *columns, lengths)

    def upload(self, device: torch.device) -> dict[str, torch.Tensor]:
        """The tables, under the names that a launch takes them by."""
        tables = {"groups": torch.tensor(self.sizes, dtype=torch.int32)}
        for name in MATRICES:
            places = [placed.get(name) for placed in self.placed]
            tables[name] = torch.tensor([place.window.address if place else 0 for place in places])
            tables["ld" + name] = torch.tensor([_leading_dimension(place) if place else 0 for place in places])
        return {name: table.to(device) for name, table in tables.items()}


def _shape(name: str, matrix: Any) -> tuple[int, int]:
    shape = matrix[1:3] if isinstance(matrix, MatrixRef) else tuple(getattr(matrix, "shape", ()))
    if len(shape) != 2:
        raise InvalidProblemError(f"{name} has shape {shape} and must be a matrix: a 2-D tensor or a MatrixRef")
    return whole(f"the height of {name}", shape[0]), whole(f"the width of {name}", shape[1])


def _as_matrix(window: Window) -> Window:
    """A vector's batches become its rows."""
    batches, lines, length = window.shape
    return window if lines > 1 else window._replace(shape=(batches, length), strides=(window.strides[0], 1))


def _leading_dimension(place: Placement) -> int:
    operand = place.operand
    return operand.col_stride if place.slot.column_major else operand.row_stride
