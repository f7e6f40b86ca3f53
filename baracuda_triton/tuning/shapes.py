"""A product as a user names it: sizes, types and epilogue, with no strides and no tensors."""

import dataclasses
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..errors import InvalidProblemError
from ..planner.user_tables import layout_of
from ..problem import HOST, PRECISIONS, Device, Grouping, Problem, device_for
from ..problem.activations import ACTIVATIONS_BY_NAME
from ..problem.dense import dense_problem
from ..problem.description import in_parts
from ..problem.operands import MOST_PARTS
from ..types import ActivationKind, ElementKind

TypeName = str | torch.dtype | ElementKind

_RESULT_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "s8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_TYPE_NAMES = {dtype: name for name, dtype in _RESULT_TYPES.items()}
_OPERAND_TYPES = ("f32", *map(str, ElementKind))
_SYNONYMS = {
    **{str(dtype).removeprefix("torch."): name for dtype, name in _TYPE_NAMES.items()},
    **{"fp16": "f16", "half": "f16", "fp32": "f32", "float": "f32", "fp64": "f64", "double": "f64", "s32": "i32"},
    **{"i8": "s8", "int4": "s4", "uint4": "u4", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"},
}

CHOICES: Mapping[str, Collection[str]] = {
    "dtype": _OPERAND_TYPES,
    "b_dtype": _OPERAND_TYPES,
    "out_dtype": tuple(_RESULT_TYPES),
    "bias_dtype": tuple(_RESULT_TYPES),
    "precision": PRECISIONS,
    "layout": tuple(a + b + d for d in "rc" for a in "rc" for b in "cr"),
    "grouping": tuple(str(grouping) for grouping in Grouping if grouping is not Grouping.NONE),
    "activation": ACTIVATIONS_BY_NAME.keys(),
}
SMALLEST: Mapping[str, int] = {"m": 1, "n": 1, "k": 0, "batch": 1, "groups": 0, "scale_group": 0, "parts": 1}


@dataclasses.dataclass(frozen=True)
class Shape:
    """An M x K by K x N product. Its fields are also the command's options and a shape list's columns."""

    m: int
    n: int
    k: int
    _: dataclasses.KW_ONLY
    dtype: TypeName = "bf16"
    b_dtype: TypeName | None = None
    out_dtype: TypeName | None = None
    precision: str | None = None
    layout: str = "rcr"
    batch: int = 1
    groups: int = 0
    grouping: str = "rows"
    scales: bool = False
    scale_group: int = 0
    c: bool = False
    bias: bool = False
    bias_dtype: TypeName | None = None
    activation: str | ActivationKind | None = None
    gated: bool = False
    preactivation: bool = False
    derivative: bool = False
    row_sums: bool = False
    parts: int = 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _normalised(field, getattr(self, field.name)))
        if self.groups and self.batch > 1:
            raise InvalidProblemError(f"batch = {self.batch} and groups = {self.groups} exclude each other")
        if self.grouping != "rows" and not self.groups:
            raise InvalidProblemError(f"grouping = {self.grouping} needs a number of groups")
        if self.bias_dtype and not self.bias:
            raise InvalidProblemError(f"bias_dtype = {self.bias_dtype} needs bias to be set")
        if self.precision and self.dtype != "f32":
            raise InvalidProblemError(f"precision = {self.precision} is for dtype f32, not for {self.dtype}")
        most = 1 if self.groups or self.derivative or self.c else 2 if self.gated else min(self.batch, MOST_PARTS)
        if self.parts > most:
            raise InvalidProblemError(
                f"parts = {self.parts} is more than {most}: there may be two if gated, or else up to {MOST_PARTS} "
                "and no more than the batch; with groups, c or a derivative there is one"
            )
        problem = self.problem(HOST)
        if _needs_result_type(problem) and not self.out_dtype:
            raise InvalidProblemError("an integer product with an epilogue must name its out_dtype")

    def problem(self, device: Device | torch.device | str | None = None) -> Problem:
        """The product on densely stored operands; by default on the current GPU, or the host where there is none."""
        a_kind, b_kind = self._kind(self.dtype), self._kind(self.b_dtype or self.dtype)
        side_by_side = self.parts > 1 and not self.gated
        problem = dense_problem(
            device if isinstance(device, Device) else device_for(device),
            a_kind,
            b_kind,
            self.m,
            self.n,
            self.k,
            layout=self.layout,
            batch=1 if side_by_side else self.groups or self.batch,
            out_dtype=_RESULT_TYPES.get(str(self.out_dtype)),
            bias=_RESULT_TYPES.get(str(self.bias_dtype), _usual_bias(a_kind)) if self.bias else None,
            activation=self.activation,
            gated=self.gated,
            c=self.c,
            scales=self.scales,
            scale_group=self.scale_group,
            split_f32=self.precision,
            grouping=Grouping(self.grouping) if self.groups else Grouping.NONE,
            preactivation=self.preactivation,
            derivative=self.derivative,
            row_sums=self.row_sums,
        )
        parts = (self.batch - self.parts + 1 if side_by_side else 1, *[1] * (self.parts - 1))
        return in_parts(problem, self.n, parts) if side_by_side else problem._replace(parts=parts * (self.parts > 1))

    @classmethod
    def of(cls, problem: Problem) -> "Shape":
        """The shape that shares a table entry with this problem."""
        count, grouped = problem.outer * problem.batch, problem.grouping is not Grouping.NONE
        usual_result = problem.d.dtype == problem.arithmetic.outputs[0] and not _needs_result_type(problem)
        bias = problem.bias.dtype if problem.bias else _usual_bias(problem.a_kind)
        return cls(
            problem.m,
            problem.n,
            problem.k,
            dtype="f32" if problem.split_f32 else problem.a_kind,
            b_dtype=None if problem.b_kind is problem.a_kind else problem.b_kind,
            out_dtype=None if usual_result else problem.d.dtype,
            precision=problem.split_f32 or None,
            layout=layout_of(problem),
            batch=1 if grouped else count,
            groups=count if grouped else 0,
            grouping=str(problem.grouping) if grouped else "rows",
            scales=bool(problem.scale_a or problem.scale_b),
            scale_group=problem.b_format.scale_block,
            c=problem.c is not None and not problem.derivative,
            bias=problem.bias is not None,
            bias_dtype=None if bias == _usual_bias(problem.a_kind) else _TYPE_NAMES.get(bias),
            activation=str(problem.activation),
            gated=problem.gated or problem.derivative == "gated",
            preactivation=problem.preactivation is not None,
            derivative=bool(problem.derivative),
            row_sums=problem.row_sums is not None,
            parts=len(problem.parts) or 1,
        )

    def __repr__(self) -> str:
        named = [field.name for field in OPTIONS if getattr(self, field.name) != field.default]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in named)
        return f"Shape({self.m}, {self.n}, {self.k}{options})"

    def _kind(self, name: TypeName) -> ElementKind:
        if name != "f32":
            return ElementKind(name)
        precision = self.precision or torch.backends.cuda.matmul.fp32_precision
        return ElementKind.F32 if precision == "tf32" else ElementKind.F32_STRICT


OPTIONS = tuple(field for field in dataclasses.fields(Shape) if field.kw_only)


def _usual_bias(a_kind: ElementKind) -> torch.dtype:
    return a_kind.dtype if a_kind.dtype.itemsize > 1 else torch.float32


def _needs_result_type(problem: Problem) -> bool:
    return problem.d.dtype == torch.int32 and not problem.bare


def _normalised(field: dataclasses.Field[Any], value: Any) -> Any:
    """One spelling for each meaning, so that equal shapes compare equal."""
    name = field.name
    if name in SMALLEST:
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < SMALLEST[name]:
            raise InvalidProblemError(f"{name} is {value!r} and must be a whole number, at least {SMALLEST[name]}")
        return operator.index(value)
    if name not in CHOICES:
        if not isinstance(value, bool):
            raise InvalidProblemError(f"{name} is {value!r} and must be True or False")
        return value
    word = str(value).strip().lower().removeprefix("torch.")
    word = _SYNONYMS.get(word, word)
    if word == "none" and field.default is None:
        return None
    if word not in CHOICES[name]:
        raise InvalidProblemError(f"{name} is {value!r} and must be one of {', '.join(CHOICES[name])}")
    return word
