"""The operands of a product, each declared once. Launch slots, cache keys, checks and gradients follow from this."""

from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_type_hints

import torch

ALIGNMENT = 16  # bytes in the widest load, and the unit of TMA
CACHE_LINE = 128

T = TypeVar("T")


class Declaration(NamedTuple):
    # Its rows and columns: m, n or k; w for D's width, which gating halves; s for the scale blocks of K; or 1.
    axes: str
    role: Literal["multiplicand", "addend", "scale", "offsets", "output"]
    gradient: bool = False

    @property
    def is_matrix(self) -> bool:
        return self.role not in ("scale", "offsets") and "1" not in self.axes


class Operands(NamedTuple, Generic[T]):
    """Something for each operand: its tensor, its layout or its address. Differentiable inputs lead."""

    a: Annotated[T, Declaration("mk", "multiplicand", gradient=True)]
    b: Annotated[T, Declaration("kn", "multiplicand", gradient=True)]
    c: Annotated[T | None, Declaration("mn", "addend", gradient=True)] = None
    bias: Annotated[T | None, Declaration("1n", "addend", gradient=True)] = None
    scale_a: Annotated[T | None, Declaration("m1", "scale")] = None
    scale_b: Annotated[T | None, Declaration("sn", "scale")] = None
    offs: Annotated[T | None, Declaration("11", "offsets")] = None  # see `Grouping`
    d: Annotated[T | None, Declaration("mw", "output")] = None
    preactivation: Annotated[T | None, Declaration("mn", "output")] = None  # what the activation was given
    row_sums: Annotated[T | None, Declaration("m1", "output")] = None  # of A, as a bias's gradient is

    def present(self) -> dict[str, T]:
        return {name: x for name, x in zip(self._fields, self, strict=True) if x is not None}


_HINTS = get_type_hints(Operands, include_extras=True)
DECLARED: dict[str, Declaration] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}


def named(*roles: str) -> tuple[str, ...]:
    return tuple(name for name, declared in DECLARED.items() if declared.role in roles)


OUTPUTS = named("output")
INPUTS = tuple(name for name in DECLARED if name not in OUTPUTS)
TERMS = named("addend", "scale")  # what the epilogue loads
VECTORS = tuple(name for name in TERMS if not DECLARED[name].is_matrix)
DIFFERENTIABLE = tuple(name for name, declared in DECLARED.items() if declared.gradient)
IN_POINTER_ARRAYS = (*(name for name in INPUTS if DECLARED[name].is_matrix), "d")
IN_PARTS = ("b", "bias", "scale_b", "d")  # see `Problem.parts`
MOST_PARTS = 3


def part_slot(name: str, part: int) -> str:
    return f"{name}.{part}" if part else name


# The addresses that a launch takes, in order. Only pointer arrays and products in parts take more than the operands'.
ADDRESS_SLOTS = (
    *DECLARED,
    *("ld" + name for name in IN_POINTER_ARRAYS),
    *(part_slot(name, part) for part in range(1, MOST_PARTS) for name in IN_PARTS),
)


class Layout(NamedTuple):
    """Where an operand's elements lie. Strides count stored elements, and a stride of 0 repeats.

    Element (i, j) of batch (o, b) is at `o * outer_stride + b * batch_stride + i * row_stride + j * col_stride`.
    Vectors are matrices too: a bias by column has `row_stride == 0`, and per-row scales have `col_stride == 0`.
    4-bit and 1-bit operands are packed along K, and their stride along K counts bytes.
    """

    dtype: torch.dtype
    row_stride: int
    col_stride: int
    batch_stride: int = 0
    outer_stride: int = 0
    aligned: bool = True  # whether its address is a multiple of ALIGNMENT

    @property
    def strides(self) -> tuple[int, int, int, int]:
        return self.row_stride, self.col_stride, self.batch_stride, self.outer_stride

    @property
    def transposed(self) -> "Layout":
        return Layout(self.dtype, self.col_stride, self.row_stride, self.batch_stride, self.outer_stride, self.aligned)

    @property
    def vector(self) -> int:
        """How many elements one 16-byte access can move, from the start of any row or column; else 1."""
        vector = ALIGNMENT // self.dtype.itemsize
        leading = self.row_stride if self.col_stride == 1 else self.col_stride
        contiguous = self.col_stride == 1 or self.row_stride == 1
        even = leading % vector == self.batch_stride % vector == self.outer_stride % vector == 0
        return vector if self.aligned and contiguous and even else 1


def ceil_div(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step


def round_up(size: Any, step: Any) -> Any:
    return (size + (step - 1)) // step * step
