"""The pass that moves a graph's products onto our operators."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import BaracudaError
from ..functional import activations
from ..functional.arguments import Options, Tensors, split_arguments
from ..functional.meta import FLOATS
from ..problem import Operands, device_for
from ..problem.activations import ACTIVATIONS_BY_NAME
from ..problem.operands import INPUTS
from .backward import find_derivative, find_row_sums
from .compiling import FusionReport, Outcome
from .epilogues import find_activation, find_sum, find_widening
from .graph import CAST, Step, are_equal, aten, emit, put, replace, size_of, value
from .siblings import join, runs_of_siblings

_OURS = torch.ops.baracuda_triton
_PLAIN = (aten.mm.default, aten.bmm.default)
_ADDING = (aten.addmm.default, aten.baddbmm.default)
_ATEN_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm")
_SOURCES = tuple(map(str, [*sorted(Path(__file__).parent.glob("*.py")), activations.__file__]))


class ProductPass(CustomGraphPass):
    """`others` is the pass, or the passes, that the user has set in its place. They run first."""

    def __init__(self, others: Any, reports: Sequence[FusionReport]) -> None:
        self._others = list(others) if isinstance(others, list | tuple) else [others] * (others is not None)
        self._recorders = [report.products.append for report in reports]  # a copy of Inductor's config shares these

    def uuid(self) -> Any:
        """None keeps a graph out of the caches."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._others]
        known = [(name, getattr(x, "digest", "")) for name, x in ACTIVATIONS_BY_NAME.items()]
        return None if self._recorders or None in others else (get_hash_for_files(_SOURCES), *known, *others)

    def __call__(self, graph: Graph) -> None:
        for other in self._others:
            other(graph)
        outcomes = dict(_move(node) for node in list(graph.nodes) if _is_product(node))
        for run in list(runs_of_siblings([node for node in graph.nodes if _is_product(node)])):
            gained = join(run)
            outcomes |= {node: outcomes[node]._replace(fused=outcomes[node].fused + gained) for node in run}
        for outcome, record in itertools.product(outcomes.values(), self._recorders):
            record(outcome)


class Product(NamedTuple):
    operands: Tensors  # nodes
    alpha: float = 1.0
    beta: float = 1.0
    options: Options = Options()

    @classmethod
    def of(cls, node: Any) -> "Product":
        if node.target is _OURS.gemm.default:
            return cls(*split_arguments(node.args))
        if node.target in _PLAIN:
            return cls(Operands(*node.args))
        c, a, b = node.args
        alpha, beta = (float(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        return cls(Operands(a, b, bias=c) if value(c).dim() == 1 and beta == 1 else Operands(a, b, c), alpha, beta)

    def arguments(self) -> tuple[Any, ...]:
        return *self.operands[: len(INPUTS)], *self.options, self.alpha, self.beta

    def with_options(self, **options: Any) -> "Product":
        return self._replace(options=self.options._replace(**options))

    @property
    def can_grow(self) -> bool:
        """What is fused can depend on the shapes, and a batch-invariant product's rounding must not."""
        options = self.options
        bare = not (options.nonlinear or options.out_dtype or options.batch_invariant or self.operands.offs)
        return bare and value(self.operands.a).dtype in FLOATS


def _is_product(node: Any) -> bool:
    name = getattr(node.target, "_opname", None)
    if node._erased or name is None:
        return False
    return node.target.namespace == "baracuda_triton" or (node.target.namespace == "aten" and name in _ATEN_PRODUCTS)


def _move(node: Any) -> tuple[Node, Outcome]:
    """Returns the product that now stands for it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "").partition("].")[2]
    result = value(node) if isinstance(value(node), torch.Tensor) else value(node)[0]
    outcome = Outcome(path.replace("_modules['", "").replace("']", ""), node.target._opname, str(tuple(result.shape)))
    if node.target.namespace == "baracuda_triton":
        can_grow = node.target is _OURS.gemm.default and Product.of(node).can_grow
        return _grown(node, outcome) if can_grow else (node, outcome)
    if obstacle := _why_not_move(node):
        return node, outcome._replace(left=obstacle)
    try:
        ours = emit(node, _OURS.gemm.default, *Product.of(node).arguments())
    except (BaracudaError, GuardOnDataDependentSymNode) as error:
        return node, outcome._replace(left=str(error).splitlines()[0])
    replace(node, ours)
    return _grown(ours, outcome)


def _grown(node: Node, outcome: Outcome) -> tuple[Node, Outcome]:
    if _is_bare(node) and not Product.of(node).options.out_dtype and (found := find_derivative(node)):
        a, b = node.args[:2]
        x = emit(found.step.end, aten.reshape.default, found.x, [-1, size_of(found.step.end, b, 1)])  # type: ignore[arg-type]
        put(node := emit(found.step.end, _OURS.gemm_derivative.default, a, b, x, found.name), found.step)
        return node, outcome._replace(fused=(f"{found.name}'s derivative",))
    sums = find_row_sums(node.args[0], node) if _is_bare(node) else None  # type: ignore[arg-type]
    node, fused = _fuse(node)
    if sums and sums > node and _is_bare(node) and value(sums).itemsize <= value(node).itemsize:
        both = emit(node, _OURS.gemm_and_row_sums.default, *node.args[:2], Product.of(node).options.out_dtype)
        result, total = (emit(node, operator.getitem, both, index) for index in (0, 1))
        total = emit(sums, aten.reshape.default, total, [1, -1][-value(sums).dim() :])
        replace(sums, total if value(total).dtype == value(sums).dtype else emit(sums, CAST, total, value(sums).dtype))
        replace(node, result)
        node, fused = both, (*fused, "bias gradient")
    return node, outcome._replace(fused=fused)


def _is_bare(node: Node) -> bool:
    """Whether it is a product of two matrices, and at most its result's type is named."""
    if node.target is not _OURS.gemm.default:
        return False
    (a, b, *rest), alpha, _, options = Product.of(node)
    plain = not any(rest) and alpha == 1 and options._replace(out_dtype=None) == Options()
    return plain and value(a).dim() == value(b).dim() == 2


def _why_not_move(node: Node) -> str:
    if node.target not in _PLAIN + _ADDING:
        return "this operator is not replaced"
    if value(node).dtype not in FLOATS:
        return f"it multiplies {value(node).dtype}"
    if any(isinstance(x, Node) for x in node.kwargs.values()):
        return "its alpha or beta is not a constant"
    if node.kwargs.get("alpha") == 0:
        return "with alpha = 0, torch does not read the operands"
    try:
        device_for(value(node).device)
    except BaracudaError as error:
        return str(error)
    return ""


def _fuse(node: Node) -> tuple[Node, tuple[str, ...]]:
    """Replace our operator, and what follows it, by one with an epilogue. Returns that, and its new steps."""
    product, step, fused = Product.of(node), Step(node, None), []
    while found := find_sum(node, step):
        operands = product.operands
        if operands.bias if found.is_bias else operands.c:
            break
        if found.is_bias:
            product = product._replace(operands=operands._replace(bias=found.addend))
        else:
            product = product._replace(operands=operands._replace(c=_as_result(found.addend, node, product)), beta=1.0)
        step = found.step
        fused.append("bias" if found.is_bias else "residual")

    if activation := find_activation(node, step):
        arguments = product.with_options(activation=activation.name, gated=activation.gated).arguments()
        if activation.keeps:
            node = emit(step.end, _OURS.gemm_and_preactivation.default, *arguments)
            result, preactivation = (emit(step.end, operator.getitem, node, index) for index in (0, 1))
            put(result, activation.step, activation.gated)  # first, while the reshape that it may copy is there
            put(preactivation, step)
        else:
            put(node := emit(step.end, _OURS.gemm.default, *arguments), activation.step, activation.gated)
        fused += filter(None, [activation.name, "gating" * activation.gated])
    elif not step.reshape and (views := find_widening(step)):
        result = node = emit(
            node if step.end is node else views[-1],
            _OURS.gemm.default,
            *product.with_options(out_dtype=torch.float32).arguments(),
        )
        for view in views[:-1]:
            result = emit(views[-1], view.target, result, *view.args[1:])  # type: ignore[arg-type]
        replace(views[-1], result)
        fused.append("f32 result")
    elif fused:
        put(node := emit(step.end, _OURS.gemm.default, *product.arguments()), step)
    return node, tuple(fused)


def _as_result(addend: Node, node: Node, product: Product) -> Node:
    """In the shape of the product's result."""
    if are_equal(value(addend).shape, value(node).shape):
        return addend
    columns = size_of(node, product.operands.b, 0 if product.options.transposed else 1)
    return emit(node, aten.reshape.default, addend, [-1, columns])
