"""Fast, exactly specified matrix products for PyTorch, written in Triton."""

from . import versions  # noqa: F401  (first, since it checks what the other imports assume)

# isort: split
from . import catalogue, nn, reference, saved  # noqa: F401
from .errors import (
    BaracudaError,
    InternalError,
    InvalidProblemError,
    MisalignedOperandError,
    NotSupportedError,
    Status,
    WorkspaceError,
)
from .functional import gemm, gemv, grouped_gemm, linear
from .functional.activations import register_activation
from .inductor import FusionReport, backend, record_fusions
from .packing import Packed, pack, unpack
from .plans import GemmDescriptor, GemmPlan, Group, GroupedGemmPlan, PreparedGroups
from .tuning.recording import record_shapes, warm_up
from .tuning.shapes import Shape
from .tuning.tuner import TuningReport, tune
from .types import (
    ActivationKind,
    ArchSku,
    BackendKind,
    BiasElementKind,
    ElementKind,
    EpilogueKind,
    FamilyKind,
    KernelSku,
    LayoutSku,
    MathPrecision,
    MatrixMut,
    MatrixRef,
    PlanPreference,
    PrecisionGuarantee,
    VectorRef,
    Workspace,
)

__all__ = [
    "ActivationKind",
    "ArchSku",
    "BackendKind",
    "BaracudaError",
    "BiasElementKind",
    "ElementKind",
    "EpilogueKind",
    "FamilyKind",
    "FusionReport",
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
    "backend",
    "catalogue",
    "gemm",
    "gemv",
    "grouped_gemm",
    "linear",
    "nn",
    "pack",
    "record_fusions",
    "record_shapes",
    "reference",
    "register_activation",
    "tune",
    "unpack",
    "warm_up",
]
