"""Random operands for a problem, on which any of its plans can be run and checked."""

import copy
import functools
from typing import Any

import torch

from ..packing import Packed
from ..planner import Plan
from ..problem import ALIGNMENT, Grouping, Layout, Problem
from ..problem.operands import IN_POINTER_ARRAYS, INPUTS, OUTPUTS
from ..problem.pointer_arrays import Matrices, upload_arrays
from ..reference import Expectation, expect
from ..reference.bound import expect_derivative
from ..runtime.launch import in_slot_order, stream_reader
from ..types import ElementKind
from .data import Buffer, GroupSizes, Part, Values, group_ends, parts_of


class Workload:
    """Owns every tensor of `problem`, each amid `margin` bytes of poison: NaN, or a large integer.

    `sizes` replaces the uneven groups (see `parts_of`). `in_place` passes D as C.
    `buffers[name].view`, `alpha` and `beta` may be changed until the first `check`.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int = 0,
        *,
        sizes: GroupSizes | None = None,
        in_place: bool = False,
        margin: int = 1024,
    ) -> None:
        if in_place and (problem.c != problem.d or problem.gated):
            raise ValueError(f"C cannot be D: they are {problem.c} and {problem.d}, and gated is {problem.gated}")
        self.problem, self.in_place, self._margin = problem, in_place, margin
        self._device = problem.device.torch_device
        self.parts = parts_of(problem, sizes)
        self.buffers = {name: self._allocate(name) for name in problem.layouts.present()}
        values = Values(problem, seed)
        self.alpha, self.beta = values.alpha, values.beta
        self.nbytes = 0  # that a run reads or writes
        for name, buffer in self.buffers.items():
            windows = [self.window(name, part) for part in self.parts]
            self.nbytes += min(buffer.view.nbytes, sum(window.nbytes for window in windows))
            for window in windows if name in INPUTS else ():
                window.copy_(values.draw(name, window))
        self._find_addresses()
        self._workspaces = [torch.empty(0, dtype=torch.uint8, device=self._device)]

    def copy(self) -> "Workload":
        """The same values elsewhere, with the same workspace, as an allocator would hand it out again."""
        other = copy.copy(self)
        other.buffers = {name: buffer.copy() for name, buffer in self.buffers.items()}
        other._find_addresses()
        return other

    def _find_addresses(self) -> None:
        self.groups, addresses = self._groups()
        self.addresses = {name: buffer.address for name, buffer in self.buffers.items()} | addresses
        if self.in_place:
            self.addresses["c"] = self.addresses["d"]

    def run(self, plan: Plan) -> None:
        """Launch on the current stream, without synchronising."""
        if self._workspaces[-1].nbytes < plan.workspace_bytes:
            size = 1 << (plan.workspace_bytes - 1).bit_length()
            # The smaller ones stay, since a captured graph may point at them.
            self._workspaces.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        self._launch(plan, self._workspaces[-1].data_ptr())

    def check(self, plan: Plan) -> None:
        """Raise an `AssertionError` unless `plan` writes every result within its bound, and nothing else."""
        expectations = self.expectations
        self.run_guarded(plan)
        for name, expectation in expectations.items():
            expectation.check(self.buffers[name].view, f"{name} of {plan.config}")

    def run_guarded(self, plan: Plan) -> None:
        """Run from poisoned results and workspace, and raise an `AssertionError` if anything around them changes."""
        # A floating-point type makes the poison NaN.
        scratch = Layout(torch.float8_e5m2, 0, 1)
        written = {name: self.buffers[name] for name in OUTPUTS if name in self.buffers}
        written["the workspace"] = Buffer(scratch, (1, 1, 1, plan.workspace_bytes), self._device, self._margin)
        for buffer in written.values():
            buffer.poison()
        if self.in_place:
            written["d"].view.copy_(self.buffers["c"].view)
        self._launch(plan, written["the workspace"].address)
        for name, buffer in written.items():
            buffer.check_surroundings(f"{name} of {plan.config}")

    @functools.cached_property
    def expectations(self) -> dict[str, Expectation]:
        return {name: self._expect(name) for name in OUTPUTS if name in self.buffers}

    def window(self, name: str, part: Part, like: torch.Tensor | None = None) -> torch.Tensor:
        """The elements of an operand that `part` uses, as (outer, batch, rows, columns)."""
        return self.buffers[name].window(part.batches, *self._spans(name, part), like)

    def arguments(self, part: Part) -> dict[str, Any]:
        """`part` as the arguments of `gemm`."""
        problem = self.problem
        found: dict[str, Any] = {name: self.window(name, part) for name in INPUTS if name in self.buffers}
        for name, kind, dim in (("a", problem.a_kind, -1), ("b", problem.b_kind, -2)):
            whole = found[name].expand(problem.outer, len(part.batches), *map(len, self._spans(name, part)))
            found[name] = whole if kind.packing == 1 else Packed(whole, kind, dim, len(part.k))
        if found["a"].shape[-1] == 0 and problem.b_format.scale_block:
            del found["scale_b"]
        precision = {ElementKind.F32: "tf32", ElementKind.F32_STRICT: problem.split_f32 or "ieee"}
        return found | {
            "alpha": self.alpha,
            "beta": self.beta,
            "activation": problem.activation and problem.activation.value,
            "gated": problem.gated,
            "out_dtype": problem.d.dtype,
            "precision": precision.get(problem.a_kind),
        }

    def _launch(self, plan: Plan, workspace: int) -> None:
        stream = stream_reader(self.problem.device)()
        plan.run(stream, workspace, self.alpha, self.beta, in_slot_order(self.addresses))

    def _spans(self, name: str, part: Part) -> tuple[range, range]:
        """Rows and columns, counted in stored elements."""
        problem = self.problem

        def depth(per_element: int) -> range:
            return range(part.k.start // per_element, -(-part.k.stop // per_element))

        if name == "a":
            return part.m, depth(problem.a_kind.packing)
        if name == "b":
            return depth(problem.b_kind.packing), part.n
        if name == "scale_b" and problem.b_format.scale_block:
            return depth(problem.b_format.scale_block), part.n
        if name in ("c", "d") and problem.derivative == "gated":
            return part.m, range(2 * len(part.n))
        return part.m, range(len(part.n) // 2) if name == "d" and problem.gated else part.n

    def _allocate(self, name: str) -> Buffer:
        problem = self.problem
        operand: Layout = getattr(problem, name)
        sizes = [problem.m, problem.n, problem.k]
        if problem.grouping is Grouping.POINTER_ARRAY:
            sizes = [max(len(getattr(part, axis)) for part in self.parts) for axis in "mnk"]
        rows, columns = map(len, self._spans(name, Part(range(0), *map(range, sizes))))
        if problem.grouping is Grouping.POINTER_ARRAY and name in IN_POINTER_ARRAYS:
            operand = _slots(operand, rows, columns)
        return Buffer(operand, (problem.outer, problem.batch, rows, columns), self._device, self._margin)

    def _groups(self) -> tuple[torch.Tensor | None, dict[str, int]]:
        """What a kernel finds its groups through, and the addresses in it."""
        problem = self.problem
        if problem.grouping is Grouping.NONE:
            return None, {}
        if problem.grouping is not Grouping.POINTER_ARRAY:
            ends = torch.tensor(group_ends(problem, self.parts), dtype=torch.int32, device=self._device)
            return ends, {"offs": ends.data_ptr()}
        matrices = {}
        for name in self.buffers.keys() & IN_POINTER_ARRAYS:
            view, count = self.buffers[name].view, problem.batch
            _, slot, *strides = view.stride()
            starts = [self.buffers[name].address + index * slot * view.itemsize for index in range(count)]
            matrices[name] = Matrices(view.dtype, strides[1] != 1, starts, [max(strides)] * count, ())
        return upload_arrays([(len(x.m), len(x.n), len(x.k)) for x in self.parts], matrices, self._device)

    def _expect(self, name: str) -> Expectation:
        buffer = self.buffers[name]
        plain: dict[str, Any] = {} if name == "d" else {"activation": None, "gated": False}
        plain["out_dtype"] = buffer.view.dtype
        if name == "row_sums":
            a = self.arguments(self.parts[0])["a"]
            return expect(a, a.new_ones(self.problem.k, 1), out_dtype=buffer.view.dtype, precision="ieee")
        if self.problem.derivative:
            plain = {"gated": self.problem.derivative == "gated"}
            return expect_derivative(**self.arguments(self.parts[0]) | plain)
        if self.problem.grouping is Grouping.NONE:
            return expect(**self.arguments(self.parts[0]) | plain)
        # Outside every group, offsets give beta * C or zeros, and pointer arrays leave what was there.
        buffer.poison()
        blank = buffer.view if self.problem.grouping is Grouping.POINTER_ARRAY else torch.zeros_like(buffer.view)
        whole = Expectation(blank.clone(), blank.clone())
        if self.problem.c and self.problem.grouping in (Grouping.ROWS, Grouping.COLUMNS):
            c = self.buffers["c"].view
            if name != "d" or not self.problem.gated:
                a, b = (c.new_empty(shape, dtype=torch.float32) for shape in ((self.problem.m, 0), (0, self.problem.n)))
                whole = expect(a, b, c, beta=self.beta, out_dtype=buffer.view.dtype)
        for part in self.parts:
            if part.m and part.n:
                for end, piece in zip(whole, expect(**self.arguments(part) | plain), strict=True):
                    self.window(name, part, end).copy_(piece)
        return whole


def _slots(operand: Layout, rows: int, columns: int) -> Layout:
    """Room for each of a pointer array's matrices, in the operand's order and with its alignment."""
    row_major = operand.col_stride == 1
    lines, line = (rows, columns) if row_major else (columns, rows)
    unit = ALIGNMENT // operand.dtype.itemsize if operand.aligned else 1
    line = -(-max(line, 1) // unit) * unit
    row_stride, col_stride = (line, 1) if row_major else (1, line)
    return operand._replace(row_stride=row_stride, col_stride=col_stride, batch_stride=max(lines, 1) * line)
