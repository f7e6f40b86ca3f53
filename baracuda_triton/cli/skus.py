"""`baracuda-triton list` and `check`: the SKUs, and each of them and every further kind against the reference."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from .. import catalogue
from ..catalogue.dense import usual_problem
from ..catalogue.skus import product_of, symbol
from ..errors import BaracudaError, InvalidProblemError
from ..planner import Plan, compile_plans, plan_for
from ..plans.grouped import grouped_problem
from ..problem import ARITHMETIC, HOST, Device, device_for
from ..problem.formats import SPLITS
from ..problem.operands import ADDRESS_SLOTS
from ..tuning.shapes import Shape
from ..types import FamilyKind, KernelSku
from ..verification import Workload

# No size fills its last tile. A GPU gets sizes at which it chooses the kernels of real work.
_HOST_SIZES, _GPU_SIZES = (37, 80, 144), (1000, 1040, 528)
_COUNT = 3  # of batches or groups


class Case(NamedTuple):
    name: str
    plan: Plan  # to compile beforehand, and to make operands for
    runner: Any  # the plan, or what stands in for it


def add_check_parser(subparsers: Any) -> None:
    summary = "check every SKU and kind of product against the reference, on this machine's best device"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("words", nargs="*", metavar="WORD", help="check only those whose names contain one of these")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    device = device_for()
    cases = [case for case in cases_on(device) if any(word in case.name for word in args.words or [""])]
    if not cases:
        raise InvalidProblemError(f"no product's name contains {' or '.join(args.words)}; `list` shows the SKUs")
    print(f"Checking {len(cases)} products on {device.name} ({device.backend}, {device.arch} kernels)", flush=True)
    try:
        compile_plans([case.plan for case in cases], progress=True)
    except BaracudaError as error:  # the case that needs the kernel fails below, and the others still run
        print(error, file=sys.stderr)
    wrong = 0
    for number, case in enumerate(cases, 1):
        print(f"[{number:2}/{len(cases)}]", end=" ", flush=True)
        try:
            Workload(case.plan.problem).check(case.runner)
            print(f"ok     {case.name}")
        except (AssertionError, RuntimeError) as error:
            wrong += 1
            print(f"WRONG  {case.name}: {error}")
    print(f"{wrong} of {len(cases)} products are wrong" if wrong else f"All {len(cases)} products are right")
    return int(wrong > 0)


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
        **{f"f32_{name}": Shape(m, n, k, dtype="f32", precision=name) for name in SPLITS},
        "gemv_rcr": Shape(1, n, k, batch=_COUNT),
        "gemv_rrr": Shape(1, n, k, batch=_COUNT, layout="rrr"),
        "gated_silu": Shape(m, n, k, activation="silu", gated=True),
        "bias_gelu_tanh": Shape(m, n, k, activation="gelu_tanh", bias=True),
        "experts": Shape(m, n, k, groups=_COUNT),
    }


def _sku_case(sku: KernelSku, m: int, n: int, k: int, device: Device) -> Case:
    if sku.family is FamilyKind.GROUPED:
        problem = grouped_problem(product_of(sku, m, n, k, _COUNT), device)
    else:
        problem = usual_problem(sku, m, n, k, _COUNT if sku.family is FamilyKind.BATCHED else 1, device)
    plan = plan_for(problem.replace(c=problem.d))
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

    def run(self, stream: int, workspace: int, alpha: float, beta: float, addresses: Sequence[int]) -> None:
        at = dict(zip(ADDRESS_SLOTS, addresses, strict=False))
        problem, family = self._problem, self._sku.family
        if family is FamilyKind.GROUPED:
            arrays = [at[name] for name in ("offs", "a", "b", "c", "d", "lda", "ldb", "ldc", "ldd")]
            arguments = [problem.batch, 1, *arrays, self._hint, alpha, beta]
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


def add_list_parser(subparsers: Any) -> None:
    summary = "list the catalogue's SKUs; their functions are baracuda_cutlass_<SKU>_run and so on"
    subparsers.add_parser("list", help=summary, description=summary).set_defaults(run=_list)


def _list(args: argparse.Namespace) -> int:
    rows = [(str(x), x.family.name.lower(), x.element, x.layout, x.epilogue, x.bias_element) for x in catalogue.SKUS]
    print(tabulate(rows, headers=("SKU", "family", "operands", "layout", "epilogue", "integer bias")))
    return 0
