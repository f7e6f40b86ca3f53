"""The plan of many products of different sizes in one launch, and the checks of its groups."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import InvalidProblemError, Status, naming_group
from ..planner import Plan, PlanCache
from ..problem import ALIGNMENT, SIZE_LIMIT, Device, Grouping, Layout, Problem, device_for, round_up
from ..problem.description import check_gating
from ..problem.operands import IN_POINTER_ARRAYS
from ..problem.overlap import Window, first_clash
from ..problem.pointer_arrays import Matrices, upload_arrays
from ..runtime.launch import in_slot_order
from ..types import FamilyKind, MatrixMut, MatrixRef, Workspace
from .arguments import Stream, common_device, locate_all, real, stream_handle, whole
from .descriptor import GemmDescriptor, dense_layouts, problem_of, slots_of
from .placement import MatrixLike, Placement, Scratch, VectorLike, place_all
from .selected import SelectedPlan


class Group(NamedTuple):
    """One product among several. Its m, n and k are those of `a` (m x k) and `b` (k x n)."""

    a: MatrixLike
    b: MatrixLike
    d: torch.Tensor | MatrixMut
    c: MatrixLike | None = None


def grouped_problem(
    typical: GemmDescriptor, device: Device, layouts: Mapping[str, Layout] = {}, alpha: float = 1.0, beta: float = 0.0
) -> Problem:
    """The problem of `typical.batch` groups that are about as large as `typical` says, and by default aligned."""
    usual = {name: x._replace(batch_stride=0) for name, x in dense_layouts(typical, ALIGNMENT, with_c=True).items()}
    problem = problem_of(typical, device, {**usual, **layouts}, alpha=alpha, beta=beta, grouping=Grouping.POINTER_ARRAY)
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
        slots = {name: slot for name, slot in slots_of(self.largest).items() if name not in IN_POINTER_ARRAYS}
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
        check_gating(product.gated, n)
        placed = place_all({name: slots[name] for name in IN_POINTER_ARRAYS}, group._asdict(), 1)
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

    def matrices(self) -> dict[str, Matrices]:
        found = {}
        for name, slot in slots_of(self.largest).items():
            if name in IN_POINTER_ARRAYS:
                each = (_entry(placed[name]) if name in placed else (0, 0, 0) for placed in self.placed)
                found[name] = Matrices(slot.dtype, slot.column_major, *zip(*each, strict=True))
        return found


def _shape(name: str, matrix: Any) -> tuple[int, int]:
    shape = matrix[1:3] if isinstance(matrix, MatrixRef) else tuple(getattr(matrix, "shape", ()))
    if len(shape) != 2:
        raise InvalidProblemError(f"{name} has shape {shape} and must be a matrix: a 2-D tensor or a MatrixRef")
    return whole(f"the height of {name}", shape[0]), whole(f"the width of {name}", shape[1])


def _as_matrix(window: Window) -> Window:
    """A vector's batches become its rows."""
    batches, lines, length = window.shape
    return window if lines > 1 else window._replace(shape=(batches, length), strides=(window.strides[0], 1))


def _entry(place: Placement) -> tuple[int, int, int]:
    """Its address, leading dimension and length. A single line is never stepped over, so its stride can be aligned."""
    _, lines, length = place.window.shape
    return place.window.address, place.leading_dimension if lines > 1 else round_up(length, ALIGNMENT), length


_plans: PlanCache[Plan] = PlanCache()


class PreparedGroups:
    """The pointer arrays on the device. It keeps them and the groups' tensors alive: keep it until its runs end."""

    def __init__(self, plan: "GroupedGemmPlan", groups: CheckedGroups, device: Device) -> None:
        self.plan, self.groups, self.device = plan, groups, device
        self.has_c = any("c" in placed for placed in groups.placed)
        matrices = groups.matrices()
        self.layouts = {name: each.layout(name, groups.largest.gated) for name, each in matrices.items()}
        self.layouts |= {name: place.layout for name, place in groups.vectors.items()}
        self.arrays, addresses = upload_arrays(groups.sizes, matrices, device.torch_device)
        self.addresses = in_slot_order(addresses | {name: x.window.address for name, x in groups.vectors.items()})
        if self.arrays.is_cuda:  # a run may be on another stream
            torch.cuda.current_stream(self.arrays.device).synchronize()
        tensors = (place.pointer for place in groups.all.values() if isinstance(place.pointer, torch.Tensor))
        self._storages = {storage.data_ptr(): storage for storage in map(torch.Tensor.untyped_storage, tensors)}
        self.token = object()  # stands for it in caches, which must not keep its memory

    def check_memory(self) -> None:
        if [*map(torch.UntypedStorage.data_ptr, self._storages.values())] != [*self._storages]:
            raise InvalidProblemError("a tensor's storage has been freed or moved since prepare; prepare again")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupedGemmPlan(SelectedPlan):
    """Products that share types, layout and epilogue, each with its own m, n and k.

    The descriptor's sizes are those of a typical group, and its `batch` a typical count: they only guide the choice.
    """

    _family = FamilyKind.GROUPED

    @staticmethod
    def _usual_problem(product: GemmDescriptor, device: Device) -> Problem:
        return grouped_problem(product, device)

    def can_implement(self, groups: Sequence[Group], **vectors: VectorLike | None) -> Status:
        """Raise what `prepare` would for the same arguments, and upload nothing."""
        self._check(groups, {"bias": None, "scale_a": None, "scale_b": None} | vectors)
        return Status.SUCCESS

    def prepare(
        self,
        groups: Sequence[Group],
        *,
        bias: VectorLike | None = None,
        scale_a: VectorLike | None = None,
        scale_b: VectorLike | None = None,
    ) -> PreparedGroups:
        """Check the groups and upload their pointer arrays. It waits for that copy, so call it outside graph capture.

        Bias and scales are as long as the largest group needs: one vector for all groups, or one for each.
        """
        return PreparedGroups(self, *self._check(groups, {"bias": bias, "scale_a": scale_a, "scale_b": scale_b}))

    def run(
        self,
        prepared: PreparedGroups,
        *,
        alpha: float = 1.0,
        beta: float | None = None,
        workspace: Workspace | torch.Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Launch every group, without synchronising. `beta` is by default 1, for the groups that have a C."""
        if not isinstance(prepared, PreparedGroups) or (
            prepared.plan is not self and prepared.plan.descriptor != self.descriptor
        ):
            raise InvalidProblemError(f"run was given {prepared!r:.60} and takes what this plan's prepare returned")
        prepared.check_memory()
        alpha, beta = real("alpha", alpha), real("beta", prepared.has_c if beta is None else beta)
        facts = [self, prepared.token, alpha == 1.0, beta == 1.0, not beta]
        [scratch_at] = locate_all([workspace], facts)
        key = (*facts, scratch_at)
        plan = _plans.get(key) or _plans.keep(key, self._plan_run(prepared, alpha, beta, Scratch.of(workspace)))
        plan.run(stream_handle(stream, prepared.device), scratch_at, alpha, beta, prepared.addresses)

    def _check(self, groups: Sequence[Group], vectors: dict[str, VectorLike | None]) -> tuple[CheckedGroups, Device]:
        checked = CheckedGroups(self.descriptor, list(groups), vectors)
        device = device_for(checked.device or self.device)
        grouped_problem(checked.largest, device)  # refuses sizes and GPUs that cannot be served
        for place in checked.all.values():
            place.check_alignment(1)
        return checked, device

    def _plan_run(self, prepared: PreparedGroups, alpha: float, beta: float, scratch: Scratch) -> Plan:
        groups = prepared.groups
        if beta and not prepared.has_c:
            raise InvalidProblemError(f"no group has a c, so beta is {beta} and must be 0")
        common_device({"the groups": prepared.arrays} | scratch.pointers)
        windows = {label: place.window for label, place in groups.all.items()}
        scratch.refuse_overlap(windows | {"the pointer arrays": Window.of(prepared.arrays)})
        problem = grouped_problem(self.descriptor, prepared.device, prepared.layouts, alpha, beta)
        return self._plan_for(problem._replace(batch=len(groups.sizes), k=groups.largest.k), scratch)
