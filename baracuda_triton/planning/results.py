"""What a kernel does with its sums: the problem's epilogue, or a plain store for a later kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from ..kernels.parameters import Epilogue, Matrix, Operation, Output
from ..launch.arguments import Descriptor, DeviceFunction, Place, Scalar
from ..problem import Grouping, Operand, Problem
from ..problem.sides import settled, vector_length
from ..selection import fit
from .operands import Located, descriptor_argument, matrix_argument

_RESULTS = ("d", "preactivation")


@dataclass(frozen=True)
class Results:
    problem: Problem
    operands: dict[str, Located]  # by their names in `Epilogue`
    final: bool  # else the sums are stored as they are, added to `c` if there is one

    @property
    def gated(self) -> bool:
        return self.final and self.problem.gated

    @property
    def width(self) -> int:
        return self.problem.width if self.gated else self.problem.n

    @property
    def units(self) -> tuple[int, int]:
        """What the rows and the columns must be a multiple of, for whole vectors to be stored."""
        operand = self.operands["d"].operand
        vector = vector_length(operand)
        return (1, vector) if operand.col_stride == 1 else (vector, 1)

    def epilogue(self, staged: bool = False) -> Epilogue:
        """`staged`: for the TMA kernel, which chooses the width of its stores itself."""
        matrices: dict[str, Matrix] = {
            name: matrix_argument(located, vector=self._store_vector(name) if staged and name in _RESULTS else 1)
            for name, located in self.operands.items()
        }
        problem, loading, storing = self.problem, [], []
        scaled = self.final and not problem.exact
        if "scale_a" in matrices:
            loading.append(_operation("multiply", factor=matrices["scale_a"]))
        if scaled:
            loading.append(_operation("multiply", Scalar("alpha"), matrices.get("scale_b", 0), matrices.get("bias", 0)))
        elif "bias" in matrices:
            loading.append(_operation("add", addend=matrices["bias"]))
        if self.final and problem.grouping in (Grouping.ROWS, Grouping.COLUMNS):
            loading.append(_operation("clear_tail"))
        if "c" in matrices:
            loading.append(_operation("add", Scalar("beta") if scaled else 0, addend=matrices["c"]))
        if "preactivation" in matrices:
            storing.append(_operation("keep"))
        if self.final and problem.activation:
            storing.append(_operation("activate", function=DeviceFunction("activations", problem.activation.value)))
        if self.gated:
            storing.append(_operation("gate"))
        outputs = tuple(Output(matrices[name], up) for name, up in self._outputs)
        return Epilogue(tuple(loading), tuple(storing), outputs)

    @property
    def _outputs(self) -> list[tuple[str, bool]]:
        kept = (False, True)[: 1 + self.gated] if "preactivation" in self.operands else ()
        return [*(("preactivation", up) for up in kept), ("d", False)]

    def descriptors(self, block: list[int], slices: int) -> tuple[Descriptor | None, ...]:
        """For each output, where TMA can store it."""
        problem = self.problem
        shape = (problem.outer * slices, problem.batch, problem.m, self.width)
        ragged = problem.grouping is Grouping.ROWS

        def describe(name: str, half: int) -> Descriptor | None:
            operand, place, in_table = self.operands[name]
            if self._store_vector(name) == 1 or (ragged and operand.batch_stride):
                return None
            size = operand.dtype.itemsize
            if size == 1 and operand.dtype.is_floating_point:
                operand = operand._replace(dtype=torch.uint8)  # the epilogue writes fp8 as bytes
            return descriptor_argument(
                Located(operand, place.shifted(half * self.width * size), in_table), shape, block, ragged
            )

        return tuple(describe(name, up) for name, up in self._outputs)

    def _store_vector(self, name: str) -> int:
        """Elements that a store along a row can move without passing the row's end."""
        problem, operand = self.problem, self.operands[name].operand
        vector = vector_length(operand)
        whole = operand.col_stride == 1 and self.width % vector == 0 and problem.grouping is not Grouping.COLUMNS
        return vector if whole else 1


def _operation(name: str, *arguments: Any, **named: Any) -> Operation:
    return Operation(DeviceFunction("epilogue", name), *arguments, **named)


def final_results(problem: Problem) -> Results:
    operands = {}
    for name in ("d", "preactivation", "c", "bias", "scale_a", "scale_b"):
        operand: Operand | None = getattr(problem, name)
        if operand is None or (name == "scale_b" and problem.scale_group):  # the main loop applies those
            continue
        if name in _RESULTS or (operand.row_stride and operand.col_stride):
            operand = settled(problem, operand, problem.m, problem.width if name == "d" else problem.n)
        operands[name] = Located(operand, Place(name), problem.grouping is Grouping.TABLE and name in ("c", "d"))
    return Results(problem, operands, final=True)


def partial_results(problem: Problem, place: Place, add: bool = False) -> Results:
    """Sums in the workspace."""
    located = Located(fit.partial_sums(problem), place)
    return Results(problem, {"d": located, "c": located} if add else {"d": located}, final=False)
