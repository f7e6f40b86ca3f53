"""The gradient formulas. They are made of differentiable operators, so higher orders follow from them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import NotSupportedError
from ..packing import Packed, unpack
from ..planner.plan import is_recording
from ..problem import DECLARED, Grouping, Operands
from ..problem.operands import DIFFERENTIABLE, INPUTS
from ..types import ElementKind
from .activations import ACTIVATIONS, through_activation
from .arguments import Fields, Options, Tensors, join_rows
from .meta import Sizes, grouping_of, is_one, scale_block_of
from .modes import is_eager

Multiply = Callable[..., Tensor]  # `autograd.multiply`
Pair = tuple[Tensor, Tensor]

_LARGE = 1 << 24  # elements. Below it, a third product costs the host more than it saves the GPU.
_NO_TERMS = (None,) * (len(INPUTS) - 3)  # between b and offs
# The dimension that the offsets cut, in A, in B's transpose and in the result.
_CUTS = {
    Grouping.NONE: (None, None, None),
    Grouping.ROWS: (-2, None, -2),
    Grouping.COLUMNS: (None, -2, -1),
    Grouping.DEPTH: (-1, -1, None),
}


def check_differentiable(operands: Tensors, result: torch.dtype) -> None:
    """For a call in which something requires a gradient."""
    if operands.d is not None:
        refuse_gradient("through out=")
    for name, tensor in operands.present().items():
        if tensor.requires_grad and not (DECLARED[name].gradient and tensor.dtype.itemsize > 1):
            refuse_gradient(f"for {name} ({tensor.dtype})")
    if not result.is_floating_point or result.itemsize == 1:
        refuse_gradient(f"through a {result} result")


def refuse_gradient(which: str) -> NoReturn:
    raise NotSupportedError(
        f"a gradient {which} is not supported; detach the tensors that require grad, or use torch.no_grad()"
    )


class Form(NamedTuple):
    """What a gradient should look like. Autograd copies one that is not laid out as its parameter is."""

    shape: Sizes
    dtype: torch.dtype
    column_major: bool

    @classmethod
    def of(cls, tensor: Tensor | None) -> "Form":
        if tensor is None:
            return cls((), torch.float32, False)
        strides = tensor.stride()
        return cls(tuple(tensor.shape), tensor.dtype, bool(len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1))


class Gradients(NamedTuple):
    """The gradients of one product. It holds no tensor, so equal calls share it."""

    options: Options
    options_for_a: Options
    options_for_b: Options
    grouping: Grouping
    widens: bool  # f16 to f32
    converts: bool  # the saved operands are scaled, unpacked or cast first
    forms: Any  # of the `DIFFERENTIABLE` operands
    sums_bias: bool  # the bias's gradient is the sums of the rows of A, in the product that gives b's

    @classmethod
    def of(cls, operands: Tensors, alpha: float, options: Options) -> "Gradients":
        """`operands.b` is as stored: N x K under `options.transposed`."""
        a, *others = map(Form.of, operands[: len(DIFFERENTIABLE)])
        forms = Operands(a._replace(column_major=False) if options.batch_invariant else a, *others)  # rows stay rows
        scaled = operands.scale_a is not None or operands.scale_b is not None
        # f16 lacks the range for a scaled gradient, or an f32 one. tf32 has that range, and f16's precision.
        rescaled = scaled or (options.nonlinear and alpha != 1)  # an activation's gradient is formed before alpha
        widens = a.dtype is torch.float16 and bool(rescaled or options.out_dtype is torch.float32)
        converts = scaled or widens or operands.b.dtype != a.dtype or options.out_dtype not in (None, a.dtype)
        for_b = Options(precision="tf32" if widens else options.precision)
        for_a = for_b._replace(transposed=not options.transposed, batch_invariant=options.batch_invariant)
        by_rows = options.transposed and len(forms.b.shape) == 2 and not (forms.b.column_major or converts)
        sums_bias = by_rows and operands.offs is None and others[-1][:2] == (forms.b.shape[:1], forms.b.dtype)
        return cls(options, for_a, for_b, grouping_of(operands), widens, converts, forms, sums_bias)

    def before_autocast(self, uncast: Fields) -> "Gradients":
        """With f32 results for the inputs that were f32."""
        a, b, _, bias = (x is not None and x.dtype is torch.float32 for x in uncast[: len(DIFFERENTIABLE)])
        forms = self.forms._replace(bias=self.forms.bias._replace(dtype=torch.float32)) if bias else self.forms
        for_a, for_b = _with_f32_result(self.options_for_a, a), _with_f32_result(self.options_for_b, b)
        return Gradients(
            self.options, for_a, for_b, self.grouping, self.widens, self.converts, forms, self.sums_bias and b == bias
        )

    @staticmethod
    def to_save(tensors: Fields, wanted: Sequence[bool]) -> Fields:
        """Each multiplicand is needed for the other's gradient alone."""
        a, b = tensors[0] if wanted[1] else None, tensors[1] if wanted[0] else None
        return a, b, *tensors[len(DIFFERENTIABLE) : len(INPUTS)]

    def of_inputs(
        self,
        multiply: Multiply,
        grad: Tensor,
        of_result: Any,
        saved: Sequence[Any],
        call: Fields,
        direct: Multiply | None = None,
        source: "tuple[Gradients, Tensor] | None" = None,
        so_far: Tensor | None = None,
    ) -> Fields:
        """The gradients of the `DIFFERENTIABLE` inputs, from that of the preactivation and that of the result.

        `call` is alpha, beta, and whether each gradient is wanted. If a is the result of `source`, which is a product
        and what it kept, then that one's preactivation stands for a. a's gradient is added to `so_far`.
        """
        (alpha, beta, wanted), offs, forms = call, saved[-1], self.forms
        if 0 in grad.stride():  # as `sum` leaves it; no fast kernel reads that
            grad = grad.contiguous()
        for_a, for_b = self.factors(grad, saved)
        to_a = to_b = to_bias = None
        if direct and for_b and wanted[3] and self.sums_bias and grad.numel() and for_b[1].numel():
            both = direct((*for_b, *_NO_TERMS, None), alpha, self.options_for_b, "sum", "summed")
            to_b, to_bias = both or (None, None)
        if wanted[3] and to_bias is None:
            to_bias = self.of_bias(multiply, grad, offs)  # first, for its scratch memory
        if for_b and to_b is None:
            to_b = self._summed(multiply, *for_b, forms.b, offs, alpha)
        if for_a:
            to_a = self._of_a(multiply, for_a, offs, alpha, direct, source, so_far)
        to_c = self.of_c(grad, beta, offs, of_result) if wanted[2] else None
        return to_a, to_b, to_c, to_bias

    def _of_a(
        self, multiply: Multiply, factors: Pair, offs: Any, alpha: float, direct: Any, source: Any, so_far: Any
    ) -> Tensor:
        (grad, b), form, options = factors, self.forms.a, self.options_for_a
        if form.column_major or (offs is None and len(self.forms.b.shape) > 2 and grad.shape[:-2] != form.shape[:-2]):
            to_a = self._summed(multiply, grad.mT, b if self.options.transposed else b.mT, form, offs, alpha)
            to_a = to_a if so_far is None else to_a + so_far
        else:
            if direct and source and offs is None and source[0].derives and grad.dtype is source[1].dtype:
                derived = _with_activation(options, source[0].options)
                if (found := direct((grad, b, source[1], *_NO_TERMS[1:], None), alpha, derived, "derive")) is not None:
                    return found
            tensors = (grad, b, so_far, *_NO_TERMS[1:], offs)
            to_a = direct and direct(tensors, alpha, options, "run")
            to_a = multiply(tensors, alpha, 1.0, options) if to_a is None else to_a
        return source[0].through_activation(to_a.to(source[1].dtype), source[1]) if source else to_a

    @property
    def derives(self) -> bool:
        """Whether a kernel can take the activation's derivative at what is kept. ReLU's is the same at its result."""
        options = self.options
        kept = options.needs_preactivation or options.activation == "relu"
        return kept and self.grouping is Grouping.NONE and not self.widens

    def of_preactivation(self, of_result: Any, own: Any, x: Tensor | None, in_place: bool = False) -> Any:
        """From the result's gradient and the preactivation's own, of which either may be None."""
        grad = of_result if x is None or of_result is None else self.through_activation(of_result, x, in_place)
        return own if grad is None else grad if own is None else grad + own

    def through_activation(self, grad: Tensor, x: Tensor, in_place: bool = False) -> Tensor:
        """The gradient of the preactivation. `x` is that, or the result where that will do. See `activations`."""
        if self.widens:
            grad, x, in_place = grad.float(), x.float(), False
        activation, gated = self.options.activation, self.options.gated
        if not gated and (from_result := ACTIVATIONS[activation].from_result):
            return from_result(grad, x)
        return through_activation(grad, x, activation, gated, in_place)

    def factors(self, grad: Tensor, saved: Sequence[Any]) -> tuple[Pair | None, Pair | None]:
        """For a's gradient, the result's and b as it is stored; for b's, (x, y) such that it is `x.mT @ y`.

        None where it is not wanted.
        """
        a, b, scale_a, scale_b, offs = saved
        transposed, for_a, for_b = self.options.transposed, grad, grad
        if self.converts:
            dtype = torch.float32 if self.widens else self.forms.a.dtype
            cut_a, cut_weight, cut_result = _CUTS[self.grouping]
            if b is not None:
                weight = _scaled(*self._unpacked(b if transposed else b.mT, scale_b), offs, cut_weight, dtype)
                b, for_a = weight if transposed else weight.mT, _scaled(grad, scale_a, offs, cut_result, dtype)
            if a is not None:
                a, for_b = _scaled(a, scale_a, offs, cut_a, dtype), _scaled(grad, scale_b, offs, cut_result, dtype)
        return None if b is None else (for_a, b), None if a is None else (for_b, a) if transposed else (a, for_b)

    def of_c(self, grad: Tensor, beta: float, offs: Tensor | None = None, of_result: Tensor | None = None) -> Tensor:
        """Past the last offset, c reaches the result with no activation between, and a gated one not at all."""
        if self.options.nonlinear and (inside := inside_groups(grad, offs, self.grouping)) is not None:
            grad = torch.where(inside, grad, 0 if self.options.gated or of_result is None else of_result)
        if beta in (0, 1):
            return _sum_to(grad if beta else torch.zeros_like(grad), self.forms.c)
        return _sum_to(grad.to(torch.promote_types(grad.dtype, torch.float32)), self.forms.c) * beta

    def of_bias(self, multiply: Multiply, grad: Tensor, offs: Tensor | None = None) -> Tensor:
        """A product with ones sums each group's rows. It is also faster than torch's sum of a large matrix, which
        takes twice the matrix in scratch memory."""
        form = self.forms.bias
        if self.grouping is Grouping.ROWS:
            options = Options(out_dtype=torch.promote_types(grad.dtype, torch.float32), precision="ieee")
            grad = multiply((grad.new_ones(1, grad.shape[0]), grad, *_NO_TERMS, offs), 1.0, 1.0, options)
        elif offs is not None and self.grouping is Grouping.COLUMNS:
            own = _group_of(grad.shape[1], offs) == torch.arange(offs.shape[0], device=offs.device).view(-1, 1, 1)
            grad = torch.where(own, grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)), 0)
        # A recording must see the product whatever the size, so that `warm_up` knows of it.
        elif type(grad) is Tensor and grad.numel() > _LARGE * (not is_recording()):
            if form.shape != grad.shape[-1:] or not (is_eager(grad) and grad.is_contiguous()):
                return _sum_to(grad, form)
            rows, wide = join_rows(grad), torch.promote_types(grad.dtype, form.dtype)
            options = Options(out_dtype=wide if wide is torch.float32 else None, precision="ieee")
            total = multiply((grad.new_ones(len(rows)), rows, *_NO_TERMS, None), 1.0, 1.0, options)
            return total if grad.numel() > _LARGE else _sum_to(grad, form)
        return _sum_to(grad, form)

    def _unpacked(self, weight: Tensor, scale: Tensor | None) -> tuple[Tensor, Any]:
        """An N x K weight as numbers, and scales that broadcast against it."""
        if scale is not None:
            block = scale_block_of(scale, self.options.packed_k, weight.shape[-2])
            scale = torch.atleast_2d(scale).mT
            if block:
                scale = scale.repeat_interleave(block, -1)[..., : self.options.packed_k]
        if self.options.b_packing:
            weight = unpack(Packed(weight, ElementKind(self.options.b_packing), -1, self.options.packed_k))
        return weight if weight.dtype.itemsize > 1 else weight.to(self.forms.a.dtype), scale

    def _summed(self, multiply: Multiply, x: Tensor, y: Tensor, form: Form, offs: Any, alpha: float) -> Tensor:
        """`x.mT @ y`. Batches that `form` lacks join the inner dimension, and so are summed by the same launch."""
        if form.column_major:
            x, y = y, x
        view = "summed" if offs is None and len(form.shape) == 2 else ""
        if offs is None and not view:
            x, y = _join_broadcast_batches(x, y, form.shape[:-2])
        tensors = (x if view else x.mT, y, *_NO_TERMS, offs)
        product = multiply(tensors, alpha, 1.0, self.options_for_b, None, view)
        product = product.mT if form.column_major else product
        return product if view or product.dim() == len(form.shape) else product.view(form.shape)


@functools.cache
def _with_f32_result(options: Options, wanted: bool) -> Options:
    return options._replace(out_dtype=torch.float32) if wanted else options


@functools.cache
def _with_activation(options: Options, other: Options) -> Options:
    return options._replace(activation=other.activation, gated=other.gated)


def inside_groups(result: Tensor, offs: Tensor | None, grouping: Grouping) -> Tensor | None:
    """Which of a result's elements lie before the last offset; None where all do."""
    cut = _CUTS[grouping][2]
    if offs is None or cut is None:
        return None
    inside = _group_of(result.shape[cut], offs) < offs.shape[0]
    return inside[:, None] if cut == -2 else inside


def _join_broadcast_batches(x: Tensor, y: Tensor, kept: Sizes) -> tuple[Tensor, Tensor]:
    rank = max(x.dim(), y.dim()) - 2
    kept = (1,) * (rank - len(kept)) + kept
    summed = [dim for dim in range(rank) if kept[dim] == 1]
    order = [dim for dim in range(rank) if dim not in summed] + summed + [rank, rank + 1]

    def join(tensor: Tensor) -> Tensor:
        tensor = tensor.expand(*[1] * (rank + 2 - tensor.dim()), *tensor.shape)
        return join_rows(tensor.permute(order), rank - len(summed))

    return join(x), join(y)


def _sum_to(grad: Tensor, form: Form) -> Tensor:
    extra = grad.dim() - len(form.shape)
    dims = [*range(extra), *[dim for dim, size in enumerate(form.shape, extra) if is_one(size)]]
    total = grad.sum(dims, dtype=form.dtype if form.dtype.itemsize > grad.itemsize else None) if dims else grad
    return total if len(dims) == extra else total.reshape(form.shape)


def _group_of(size: int, offs: Tensor) -> Tensor:
    """The group of each index; the number of groups for those past the last offset."""
    return torch.bucketize(torch.arange(size, dtype=offs.dtype, device=offs.device), offs.contiguous(), right=True)


def _scaled(x: Tensor, scale: Tensor | None, offs: Tensor | None, cut: int | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return x.to(dtype)
    if offs is not None and cut is not None and scale.dim() == 3:  # each row or column takes its own group's scale
        index = _group_of(x.shape[cut], offs).clamp(max=scale.shape[0] - 1)
        scale = scale.take_along_dim(index.view((1, -1, 1) if cut == -2 else (1, 1, -1)), 0)[0]
    return (x.to(torch.promote_types(x.dtype, dtype)) * scale).to(dtype)
