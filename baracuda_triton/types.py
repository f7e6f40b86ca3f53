"""The public vocabulary: kinds of element, SKUs, preferences, and views of memory."""

from enum import Enum
from typing import NamedTuple

import torch

# A tensor stands for its first element; None and 0 are null.
Pointer = torch.Tensor | int | None


class Kind(Enum):
    """An enumeration that prints as its value and hashes quickly, since its members sit in cache keys."""

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return str(self.value)


class ElementKind(Kind):
    """What an operand holds. `F32` and `F32_STRICT` are both float32 in memory: tf32 math and IEEE math."""

    F16 = "f16"
    BF16 = "bf16"
    F32 = "tf32"
    F32_STRICT = "f32_simt"
    F64 = "f64"
    S8 = "s8"
    U8 = "u8"
    S4 = "s4"
    U4 = "u4"
    BIN = "bin"
    FP8_E4M3 = "e4m3"
    FP8_E5M2 = "e5m2"

    @property
    def dtype(self) -> torch.dtype:
        """The type of the tensor that stores it."""
        return _STORAGE[self][0]

    @property
    def packing(self) -> int:
        """Values in one stored element."""
        return _STORAGE[self][1]


_STORAGE = {
    ElementKind.F16: (torch.float16, 1),
    ElementKind.BF16: (torch.bfloat16, 1),
    ElementKind.F32: (torch.float32, 1),
    ElementKind.F32_STRICT: (torch.float32, 1),
    ElementKind.F64: (torch.float64, 1),
    ElementKind.S8: (torch.int8, 1),
    ElementKind.U8: (torch.uint8, 1),
    ElementKind.S4: (torch.uint8, 2),
    ElementKind.U4: (torch.uint8, 2),
    ElementKind.BIN: (torch.uint8, 8),
    ElementKind.FP8_E4M3: (torch.float8_e4m3fn, 1),
    ElementKind.FP8_E5M2: (torch.float8_e5m2, 1),
}


class BiasElementKind(Kind):
    """The bias of an integer product."""

    F32 = "f32"
    I32 = "i32"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self is BiasElementKind.F32 else torch.int32


class MathPrecision(Kind):
    """The precision in which two values are multiplied."""

    F16 = "f16"
    BF16 = "bf16"
    TF32 = "tf32"
    F32 = "f32"
    F32_SPLIT = "split"
    F16X3 = "f16x3"
    F64 = "f64"
    INT8 = "int8"
    INT4 = "int4"
    BINARY = "binary"
    FP8 = "fp8"


class LayoutSku(Kind):
    """Row- or column-major, for A, B and D in that order."""

    RCR = "rcr"
    RRR = "rrr"


class ArchSku(Kind):
    """The instructions that a kernel is written in: `mma.sync` and `cp.async`, or Hopper's."""

    SM80 = "sm80"
    SM90A = "sm90"


class ActivationKind(Kind):
    RELU = "relu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    SILU = "silu"
    RELU2 = "relu2"  # ReLU's square
    QUICK_GELU = "quick_gelu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    CLAMPED_SWIGLU = "clamped_swiglu"  # gpt-oss's gate, which also changes the up half


class EpilogueKind(Kind):
    IDENTITY = "identity"
    BIAS = "bias"
    BIAS_RELU = "bias_relu"
    BIAS_GELU = "bias_gelu"
    BIAS_SILU = "bias_silu"

    @property
    def has_bias(self) -> bool:
        return self is not EpilogueKind.IDENTITY

    @property
    def activation(self) -> ActivationKind | None:
        name = self.value.partition("_")[2]
        return ActivationKind(name) if name else None


class BackendKind(Kind):
    """What executes the kernels: a GPU, or Triton's interpreter for CPU tensors."""

    TRITON = "triton"
    INTERPRETER = "interpreter"


class FamilyKind(Kind):
    """How many products one call computes. The values begin the SKUs' names."""

    PLAIN = "gemm"
    BATCHED = "gemm_batched"
    GROUPED = "grouped_gemm"


class KernelSku(NamedTuple):
    """A row of the catalogue, where `arch` is the oldest GPU that it needs; or what a plan runs, and on what."""

    element: ElementKind
    layout: LayoutSku
    epilogue: EpilogueKind = EpilogueKind.IDENTITY
    bias_element: BiasElementKind | None = None
    family: FamilyKind = FamilyKind.PLAIN
    b_element: ElementKind | None = None  # None when B is of A's kind
    arch: ArchSku = ArchSku.SM80
    backend: BackendKind = BackendKind.TRITON

    def __str__(self) -> str:
        epilogue = self.epilogue.has_bias and self.epilogue
        bias = self.bias_element and f"{self.bias_element}bias"
        words = (self.family, epilogue, bias, self.element, self.b_element, self.layout, self.arch)
        return "_".join(str(word) for word in words if word)


class PlanPreference(NamedTuple):
    max_workspace_bytes: int | None = None
    allow_sm90a: bool = True
    batch_invariant: bool = False


class PrecisionGuarantee(NamedTuple):
    math_precision: MathPrecision
    accumulator: torch.dtype
    bit_stable_on_same_hardware: bool
    deterministic: bool


class MatrixRef(NamedTuple):
    """A matrix that is read. `rows` and `columns` count values; the two strides count stored elements.

    The leading dimension separates rows, or columns where the plan's layout makes the matrix column-major.
    """

    address: Pointer
    rows: int
    columns: int
    leading_dimension: int
    batch_stride: int = 0


class MatrixMut(MatrixRef):
    """A matrix that may be written."""

    __slots__ = ()


class VectorRef(NamedTuple):
    """Contiguous values that are read: a bias, or scales."""

    address: Pointer
    length: int
    batch_stride: int = 0


class Workspace(NamedTuple):
    """Scratch memory that a run borrows. Its contents do not matter, before or after."""

    address: Pointer = None
    nbytes: int = 0
