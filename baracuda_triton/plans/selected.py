"""What plain and grouped plans have in common: a choice that is made once, and can be inspected."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import torch

from ..errors import InvalidProblemError
from ..planner import Plan, PlanCache, plan_for
from ..problem import Device, Problem, device_for
from ..types import ArchSku, FamilyKind, KernelSku, PlanPreference, PrecisionGuarantee
from .arguments import whole
from .descriptor import GemmDescriptor
from .placement import Scratch

_selected: PlanCache[Any] = PlanCache()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SelectedPlan(abc.ABC):
    descriptor: GemmDescriptor  # with its defaults filled in
    preference: PlanPreference
    _chosen: Plan  # for dense operands without C

    _family: ClassVar[FamilyKind]

    @classmethod
    def select(
        cls,
        descriptor: GemmDescriptor,
        preference: PlanPreference = PlanPreference(),  # noqa: B008
        *,
        device: torch.device | str | None = None,
    ) -> Self:
        """Choose the kernel for `device`: by default the current GPU, or the host. Nothing is compiled or timed."""
        if not isinstance(descriptor, GemmDescriptor) or not isinstance(preference, PlanPreference):
            raise InvalidProblemError(
                f"select was given a {type(descriptor).__name__} and a {type(preference).__name__}; "
                "it takes a GemmDescriptor and a PlanPreference"
            )
        limit = preference.max_workspace_bytes
        if limit is not None and whole("max_workspace_bytes", limit) < 0:
            raise InvalidProblemError(f"max_workspace_bytes is {limit} and must be 0 or more, or None for no limit")
        if preference.batch_invariant:  # else how a run's operands lie would decide whether their copies fit
            preference = preference._replace(max_workspace_bytes=0)
        product, target = descriptor.resolved(), device_for(device)
        key = (cls, product, preference, target)
        return _selected.get(key) or _selected.keep(
            key, cls(product, preference, plan_for(cls._usual_problem(product, target), preference))
        )

    @staticmethod
    @abc.abstractmethod
    def _usual_problem(product: GemmDescriptor, device: Device) -> Problem:
        """The call that the plan is chosen for, and its workspace sized for."""

    def workspace_size(self) -> int:
        """The bytes of workspace that every run needs."""
        return self._chosen.workspace_bytes

    @property
    def device(self) -> torch.device:
        """The device that it was selected for, and that addresses belong to when no operand is a tensor."""
        return self._chosen.problem.device.torch_device

    @property
    def sku(self) -> KernelSku:
        product, device = self.descriptor, self._chosen.problem.device
        batched = self._family is FamilyKind.PLAIN and product.batch > 1
        return KernelSku(
            product.element,
            product.layout,
            product.epilogue,
            product.bias_element,
            FamilyKind.BATCHED if batched else self._family,
            None if product.b_element is product.element else product.b_element,
            device.arch if self.preference.allow_sm90a else ArchSku.SM80,
            device.backend,
        )

    @property
    def precision_guarantee(self) -> PrecisionGuarantee:
        arithmetic = self._chosen.problem.arithmetic
        # No kernel uses floating-point atomics, and split sums are added in a fixed order.
        return PrecisionGuarantee(
            arithmetic.math, arithmetic.accumulator, bit_stable_on_same_hardware=True, deterministic=True
        )

    def __repr__(self) -> str:
        product = self.descriptor
        batches = f"{product.batch} times " * (product.batch > 1)
        sizes = f"{batches}m {product.m}, n {product.n}, k {product.k}"
        return f"{type(self).__name__} {self.sku}: {sizes}, to {product.out_dtype}\n{self._chosen}"

    def _plan_for(self, problem: Problem, scratch: Scratch) -> Plan:
        """The plan for operands as they really lie, within the workspace that was announced."""
        size = self.workspace_size()
        scratch.require(
            size, "as workspace_size() says; PlanPreference(max_workspace_bytes=0) selects a plan with none"
        )
        if problem == self._chosen.problem:
            return self._chosen
        return plan_for(problem, self.preference._replace(max_workspace_bytes=size))

    def _without_workspace(self) -> Self:
        return self.select(self.descriptor, self.preference._replace(max_workspace_bytes=0), device=self.device)
