"""What a kernel does with its accumulators: the problem's epilogue as a list of operations, or a plain store."""

from typing import Any, NamedTuple

from ..kernels.parameters import Epilogue, Operation, Output
from ..problem import ALIGNMENT, DECLARED, Grouping, Layout, Problem
from ..problem.activations import Activation, RegisteredActivation
from ..problem.operands import IN_POINTER_ARRAYS
from ..runtime.launch import DeviceFunction, Place, Scalar
from ..types import ActivationKind
from .arguments import Located, matrix_argument, operand_argument
from .staging import partial_sums


class Results(NamedTuple):
    problem: Problem
    operands: dict[str, Located]  # by name
    final: bool  # else partial sums are stored as they are, added to `c` if there is one
    roots: tuple[Located, ...] = ()  # f16x3: see `staging.line_scales`
    row_sums: Located | None = None  # where the main loop leaves those of A: see `staging.partial_row_sums`

    @property
    def d(self) -> Layout:
        return self.operands["d"].layout

    @property
    def gated(self) -> bool:
        return self.final and self.problem.gated

    @property
    def width(self) -> int:
        return self.problem.width if self.gated else self.problem.n

    @property
    def outputs(self) -> list[tuple[str, bool]]:
        """What is stored, in order: each a name, and whether it is that matrix's up half."""
        kept = (False, True)[: 1 + self.gated] if "preactivation" in self.operands else ()
        halves = (False, True)[: 1 + (self.final and self.problem.derivative == "gated")]
        return [*(("preactivation", up) for up in kept), *(("d", up) for up in halves)]

    def store_vector(self, name: str) -> int:
        return store_vector(self.problem, self.operands[name].layout, self.width)

    def epilogue(self, staged: bool = False, stages_c: bool = False) -> Epilogue:
        """`staged`: for a kernel that stores from shared memory, and so chooses the width of its stores itself.
        `stages_c`: it loads C by TMA."""
        problem, loading, storing = self.problem, [], []
        vectors = {name: self.store_vector(name) for name, _ in self.outputs if staged}
        matrix = {name: operand_argument(problem, x, vector=vectors.get(name, 1)) for name, x in self.operands.items()}
        scaled = self.final and not problem.exact
        if self.roots:
            loading.append(_operation("unscale", 0, *map(matrix_argument, self.roots)))
        if "scale_a" in matrix:
            loading.append(_operation("multiply", factor=matrix["scale_a"]))
        if scaled:
            loading.append(_operation("multiply", Scalar("alpha"), matrix.get("scale_b", 0), matrix.get("bias", 0)))
        elif "bias" in matrix:
            loading.append(_operation("add", addend=matrix["bias"]))
        if self.final and problem.grouping in (Grouping.ROWS, Grouping.COLUMNS):
            loading.append(_operation("clear_tail"))
        if self.final and problem.derivative:
            addend = matrix_argument(_up_half(self.operands["c"], problem.n)) if problem.derivative == "gated" else 0
            loading.append(_operation("derive", 0, matrix["c"], addend, *_functions(problem.activation)))
        elif "c" in matrix:
            loading.append(_operation("add", Scalar("beta") if scaled else 0, addend=matrix["c"]))
        if "preactivation" in matrix:
            storing.append(_operation("keep"))
        function, _, of_up, _ = _functions(problem.activation)
        if self.final and problem.activation and not problem.derivative:
            storing.append(_operation("activate", function=function))
        if self.gated:
            storing.append(_operation("gate", of_up=of_up))
        outputs, of_c = (
            tuple(Output(matrix[name], up) for name, up in self.outputs),
            (loading.pop(),) if stages_c else (),
        )
        return Epilogue(tuple(loading), tuple(storing), outputs, of_c)


def _operation(name: str, *arguments: Any, **named: Any) -> Operation:
    return Operation(DeviceFunction("epilogue", name), *arguments, **named)


def _up_half(whole: Located, width: int) -> Located:
    offset = width * whole.layout.col_stride * whole.layout.dtype.itemsize
    aligned = whole.layout.aligned and offset % ALIGNMENT == 0
    return Located(whole.layout._replace(aligned=aligned), whole.place.shifted(offset))


def _functions(activation: Activation | None) -> list[Any]:
    """The activation and its derivative, and then those of a gate's up half."""
    if isinstance(activation, RegisteredActivation):
        fields = ("function", "derivative")
        return [*(DeviceFunction(activation.value, x, activation.digest) for x in fields), 0, 0]
    names = str(activation or "identity"), "clamped_up" * (activation is ActivationKind.CLAMPED_SWIGLU)
    return [DeviceFunction("activations", name + end) if name else 0 for name in names for end in ("", "_derivative")]


def final_results(problem: Problem) -> Results:
    apart, layouts = problem.grouping is Grouping.POINTER_ARRAY, problem.layouts.present()
    if problem.b_format.scale_block:  # the main loop applies those
        del layouts["scale_b"]
    names = [name for name in layouts if DECLARED[name].role != "multiplicand" and name != "row_sums"]
    return Results(problem, {x: Located(layouts[x], Place(x), apart and x in IN_POINTER_ARRAYS) for x in names}, True)


def partial_results(problem: Problem, place: Place, add: bool = False) -> Results:
    located = Located(partial_sums(problem), place)
    return Results(problem, {"d": located, "c": located} if add else {"d": located}, final=False)


def store_vector(problem: Problem, layout: Layout, width: int) -> int:
    """Elements that a store along a row can move without passing the row's end."""
    whole = layout.col_stride == 1 and width % layout.vector == 0 and problem.grouping is not Grouping.COLUMNS
    return layout.vector if whole else 1
