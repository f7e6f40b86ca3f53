"""Fast, exactly specified matrix products for PyTorch, written in Triton."""

from . import versions  # noqa: F401  (first, since it checks what the other imports assume)

# isort: split
from . import catalogue, nn, reference
from .functional import gemm, gemv, grouped_gemm, linear
from .packing import Packed, pack, unpack
from .plans import GemmDescriptor, GemmPlan, Group, GroupedGemmPlan, PreparedGroups
from .tuning.report import TuningReport
from .tuning.shapes import Shape
from .tuning.sources import record_shapes
from .tuning.tuner import tune
from .tuning.warming import warm_up
from .vocabulary.errors import (
    BaracudaError,
    InternalError,
    InvalidProblemError,
    MisalignedOperandError,
    NotSupportedError,
    Status,
    WorkspaceError,
)
from .vocabulary.kinds import (
    ActivationKind,
    ArchSku,
    BackendKind,
    BiasElementKind,
    ElementKind,
    EpilogueKind,
    LayoutSku,
    MathPrecision,
)
from .vocabulary.preference import PlanPreference, PrecisionGuarantee
from .vocabulary.sku import FamilyKind, KernelSku
from .vocabulary.views import MatrixMut, MatrixRef, VectorRef, Workspace

__all__ = [
    "ActivationKind",
    "ArchSku",
    "BackendKind",
    "BaracudaError",
    "BiasElementKind",
    "ElementKind",
    "EpilogueKind",
    "FamilyKind",
    "GemmDescriptor",
    "GemmPlan",
    "Group",
    "GroupedGemmPlan",
    "InternalError",
    "InvalidProblemError",
    "KernelSku",
    "LayoutSku",
    "MathPrecision",
    "MatrixMut",
    "MatrixRef",
    "MisalignedOperandError",
    "NotSupportedError",
    "Packed",
    "PlanPreference",
    "PrecisionGuarantee",
    "PreparedGroups",
    "Shape",
    "Status",
    "TuningReport",
    "VectorRef",
    "Workspace",
    "WorkspaceError",
    "catalogue",
    "gemm",
    "gemv",
    "grouped_gemm",
    "linear",
    "nn",
    "pack",
    "record_shapes",
    "reference",
    "tune",
    "unpack",
    "warm_up",
]
