"""The products that `check` runs: each SKU through its public function, and one of each further kind."""

from typing import Any, NamedTuple

from .. import catalogue
from ..catalogue.dense import usual_problem
from ..catalogue.skus import product_of, symbol
from ..planning import Plan, plan_for
from ..plans.groups import table_problem
from ..problem import ARITHMETIC, HOST, Device
from ..tuning.shapes import Shape
from ..vocabulary.sku import FamilyKind, KernelSku

# No size fills its last tile. A GPU gets sizes at which it chooses the kernels of real work.
_HOST_SIZES, _GPU_SIZES = (37, 80, 144), (1000, 1040, 528)
_COUNT = 3  # of batches or groups


class Case(NamedTuple):
    name: str
    plan: Plan  # to compile beforehand, and to make operands for
    runner: Any  # the plan, or what stands in for it


def cases_on(device: Device) -> list[Case]:
    m, n, k = _HOST_SIZES if device is HOST else _GPU_SIZES
    cases = [_sku_case(sku, m, n, k, device) for sku in catalogue.SKUS]
    for name, shape in _further_shapes(m, n, k).items():
        plan = plan_for(shape.problem(device))
        cases.append(Case(name, plan, plan))
    return cases


def _further_shapes(m: int, n: int, k: int) -> dict[str, Shape]:
    listed = {(sku.element, sku.element) for sku in catalogue.SKUS}
    shapes = {}
    for (a, b), arithmetic in ARITHMETIC.items():
        if (a, b) not in listed:
            shapes[f"{a}_x_{b}"] = Shape(m, n, k, dtype=a, b_dtype=b, scales=arithmetic.accumulator.is_floating_point)
    return shapes | {
        "bf16_x_s4_group_scales": Shape(m, n, k, b_dtype="s4", scale_group=32),
        "s8_x_s8_scales_to_bf16": Shape(m, n, k, dtype="s8", out_dtype="bf16", scales=True, bias=True),
        "f32_split": Shape(m, n, k, dtype="f32", precision="split"),
        "gemv_rcr": Shape(1, n, k, batch=_COUNT),
        "gemv_rrr": Shape(1, n, k, batch=_COUNT, layout="rrr"),
        "gated_silu": Shape(m, n, k, activation="silu", gated=True),
        "bias_gelu_tanh": Shape(m, n, k, activation="gelu_tanh", bias=True),
        "experts": Shape(m, n, k, groups=_COUNT),
    }


def _sku_case(sku: KernelSku, m: int, n: int, k: int, device: Device) -> Case:
    if sku.family is FamilyKind.GROUPED:
        problem = table_problem(product_of(sku, m, n, k, _COUNT), device)
    else:
        problem = usual_problem(sku, m, n, k, _COUNT if sku.family is FamilyKind.BATCHED else 1, device)
    plan = plan_for(problem._replace(c=problem.d))
    return Case(str(sku), plan, _CatalogueCall(sku, plan))


class _CatalogueCall:
    """A SKU's own functions behind the interface of a plan, so that a `Workload` can check them."""

    def __init__(self, sku: KernelSku, plan: Plan) -> None:
        self._sku, self._problem, self.config = sku, plan.problem, plan.config
        m, n, k, count = plan.problem.m, plan.problem.n, plan.problem.k, plan.problem.batch
        if sku.family is FamilyKind.GROUPED:
            self._hint = [m // count, n, k] * count
            self.workspace_bytes = self._call("scratch_bytes", [m // count] * count, [n] * count, [k] * count, count, 1)
        else:
            self.workspace_bytes = self._call("workspace_size", m, n, k, *[count] * (sku.family is FamilyKind.BATCHED))

    def run(self, stream: int, workspace: int, alpha: float, beta: float, **at: int) -> None:
        problem, family = self._problem, self._sku.family
        if family is FamilyKind.GROUPED:
            tables = [at[name] for name in ("groups", "a", "b", "c", "d", "lda", "ldb", "ldc", "ldd")]
            arguments = [problem.batch, 1, *tables, self._hint, alpha, beta]
        else:
            batched = family is FamilyKind.BATCHED
            arguments = [problem.m, problem.n, problem.k]
            for name in "abcd":
                operand = getattr(problem, name)
                arguments += [at[name], max(operand.row_stride, operand.col_stride), *[operand.batch_stride] * batched]
            arguments += [at["bias"], alpha, beta] if problem.bias else [alpha, beta, *[problem.batch] * batched]
        if status := self._call("run", *arguments, workspace, self.workspace_bytes, stream):
            raise AssertionError(f"status {status}: {catalogue.last_error()}")

    def _call(self, operation: str, *arguments: Any) -> int:
        return getattr(catalogue, symbol(self._sku, operation))(*arguments)
