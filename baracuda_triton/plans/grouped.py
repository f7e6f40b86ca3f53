"""The plan of many products of different sizes in one launch."""

import dataclasses
from collections.abc import Sequence

import torch

from ..planning import Plan, PlanCache
from ..problem import Device, Problem, device_for
from ..problem.overlap import Window
from ..vocabulary.errors import InvalidProblemError, Status
from ..vocabulary.sku import FamilyKind
from ..vocabulary.views import Workspace
from .descriptor import GemmDescriptor
from .groups import CheckedGroups, Group, table_problem
from .placement import VectorLike
from .pointers import Stream, common_device, locate, real, stream_handle
from .selected import SelectedPlan
from .workspace import Scratch

_plans: PlanCache[Plan] = PlanCache()


class PreparedGroups:
    """The tables on the device. It keeps them, and the groups' tensors, alive; keep it until its runs have ended."""

    def __init__(self, plan: "GroupedGemmPlan", groups: CheckedGroups, device: Device) -> None:
        self.plan, self.groups, self.device = plan, groups, device
        self.has_c = any("c" in placed for placed in groups.placed)
        self.tables = groups.upload(device.torch_device)
        self.addresses = {name: table.data_ptr() for name, table in self.tables.items()}
        self.addresses |= {name: place.window.address for name, place in groups.vectors.items()}
        self.token = object()  # stands for it in caches, which must not keep its memory


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupedGemmPlan(SelectedPlan):
    """Products that share types, layout and epilogue, each with its own m, n and k.

    The descriptor's sizes are those of a typical group, and its `batch` a typical count: they only guide the choice.
    """

    _family = FamilyKind.GROUPED

    @staticmethod
    def _usual_problem(product: GemmDescriptor, device: Device) -> Problem:
        return table_problem(product, device)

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
        """Check the groups and upload their tables. It waits for that copy, so call it outside graph capture.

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
        alpha, beta = real("alpha", alpha), real("beta", prepared.has_c if beta is None else beta)
        scratch_at, scratch_facts = locate(workspace)
        key = (self, prepared.token, alpha == 1.0, beta == 1.0, not beta, scratch_at, scratch_facts)
        plan = _plans.get(key) or _plans.keep(key, self._plan_run(prepared, alpha, beta, Scratch.of(workspace)))
        plan.run(stream_handle(stream, prepared.device), scratch_at, alpha, beta, **prepared.addresses)

    def _check(self, groups: Sequence[Group], vectors: dict[str, VectorLike | None]) -> tuple[CheckedGroups, Device]:
        checked = CheckedGroups(self.descriptor, list(groups), vectors)
        device = device_for(checked.device or self.device)
        table_problem(checked.largest, device)  # refuses sizes and GPUs that cannot be served
        for place in checked.all.values():
            place.check_alignment(1)
        return checked, device

    def _plan_run(self, prepared: PreparedGroups, alpha: float, beta: float, scratch: Scratch) -> Plan:
        groups = prepared.groups
        if beta and not prepared.has_c:
            raise InvalidProblemError(f"no group has a c, so beta is {beta} and must be 0")
        common_device({"the groups": prepared.tables["groups"]} | scratch.pointers)
        windows = {label: place.window for label, place in groups.all.items()}
        scratch.refuse_overlap(windows | {f"table {name}": Window.of(table) for name, table in prepared.tables.items()})
        vectors = {name: place.operand for name, place in groups.vectors.items()}
        problem = table_problem(
            self.descriptor,
            prepared.device,
            beta=beta,
            alpha=alpha,
            unaligned=groups.unaligned(),
            vectors=vectors,
        )
        return self._plan_for(problem._replace(batch=len(groups.sizes), k=groups.largest.k), scratch)
