"""Plans: a product is described and selected once, then run on tensors or views. The catalogue shares their checks."""

from .descriptor import GemmDescriptor
from .gemm import GemmPlan
from .grouped import Group, GroupedGemmPlan, PreparedGroups

__all__ = ["GemmDescriptor", "GemmPlan", "Group", "GroupedGemmPlan", "PreparedGroups"]
