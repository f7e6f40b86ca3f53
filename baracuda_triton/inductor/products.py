"""The pass that moves a graph's products onto our operators."""

import itertools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..errors import BaracudaError
from ..functional import activations
from ..functional.arguments import Options, Tensors, split_arguments
from ..functional.meta import FLOATS
from ..problem import Operands, device_for
from ..problem.operands import INPUTS
from .compiling import FusionReport, Outcome
from .epilogues import Step, find_activation, find_sum, find_widening
from .graph import are_equal, aten, emit, replace, value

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
        return None if self._recorders or None in others else (get_hash_for_files(_SOURCES), *others)

    def __call__(self, graph: Graph) -> None:
        for other in self._others:
            other(graph)
        outcomes = [_move(node) for node in list(graph.nodes) if _is_product(node)]
        for outcome, record in itertools.product(outcomes, self._recorders):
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


def _move(node: Any) -> Outcome:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "").partition("].")[2]
    result = value(node) if isinstance(value(node), torch.Tensor) else value(node)[0]
    outcome = Outcome(path.replace("_modules['", "").replace("']", ""), node.target._opname, str(tuple(result.shape)))
    if node.target.namespace == "baracuda_triton":
        can_grow = node.target is _OURS.gemm.default and Product.of(node).can_grow
        return outcome._replace(fused=_fuse(node) if can_grow else ())
    if obstacle := _why_not_move(node):
        return outcome._replace(left=obstacle)
    try:
        ours = emit(node, _OURS.gemm.default, *Product.of(node).arguments())
    except (BaracudaError, GuardOnDataDependentSymNode) as error:
        return outcome._replace(left=str(error).splitlines()[0])
    replace(node, ours)
    return outcome._replace(fused=_fuse(ours))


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


def _fuse(node: Node) -> tuple[str, ...]:
    """Replace our operator, and what follows it, by one with an epilogue. Returns the epilogue's new steps."""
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
            both = emit(step.end, _OURS.gemm_and_preactivation.default, *arguments)
            result, preactivation = (emit(step.end, operator.getitem, both, index) for index in (0, 1))
            _put(result, activation.step, activation.gated)  # first, while the reshape that it may copy is there
            _put(preactivation, step)
        else:
            _put(emit(step.end, _OURS.gemm.default, *arguments), activation.step, activation.gated)
        fused += filter(None, [activation.name, "gating" * activation.gated])
    elif not step.reshape and (views := find_widening(step)):
        result = emit(views[-1], _OURS.gemm.default, *product.with_options(out_dtype=torch.float32).arguments())
        for view in views[:-1]:
            result = emit(views[-1], view.target, result, *view.args[1:])  # type: ignore[arg-type]
        replace(views[-1], result)
        fused.append("f32 result")
    elif fused:
        _put(emit(step.end, _OURS.gemm.default, *product.arguments()), step)
    return tuple(fused)


def _as_result(addend: Node, node: Node, product: Product) -> Node:
    """In the shape of the product's result."""
    if are_equal(value(addend).shape, value(node).shape):
        return addend
    columns = _size(node, product.operands.b, 0 if product.options.transposed else 1)
    return emit(node, aten.reshape.default, addend, [-1, columns])


def _put(result: Node, step: Step, halved: bool = False) -> None:
    """In place of the step's end, and in its shape."""
    if step.reshape:
        shape = list(cast(list[Any], step.reshape.args[1]))
        if halved:
            shape[-1] = _size(step.end, result, value(result).dim() - 1)
        result = emit(step.end, aten.reshape.default, result, shape)
    replace(step.end, result)


def _size(before: Node, node: Node, dim: int) -> int | Node:
    size = value(node).shape[dim]
    return size if isinstance(size, int) else emit(before, aten.sym_size.int, node, dim)
