"""The gradient formulas. They are made of differentiable operators, so higher orders follow from them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ..packing import Packed, unpack
from ..problem import Grouping
from ..reference.activations import ACTIVATIONS, Activation
from ..reference.product import halves
from ..vocabulary.errors import NotSupportedError
from ..vocabulary.kinds import ElementKind
from .arguments import Fields, Operands, Options
from .signature import Shape, grouping_of, scale_group_of

Multiply = Callable[[Fields, float, float, Fields], torch.Tensor]  # `routing.multiply`
Pair = tuple[torch.Tensor, torch.Tensor]

_LARGE = 1 << 21  # elements
_IDENTITY = Activation(
    lambda x: x, lambda grad, x, grad_input=None: grad if grad_input is None else grad_input.copy_(grad)
)
# The dimension that the offsets cut, in A, in B's transpose and in the result.
_CUTS = {
    Grouping.NONE: (None, None, None),
    Grouping.ROWS: (-2, None, -2),
    Grouping.COLUMNS: (None, -2, -1),
    Grouping.DEPTH: (-1, -1, None),
}


def check_differentiable(operands: Operands, result: torch.dtype) -> None:
    """For a call in which something requires a gradient."""
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and tensor.requires_grad and (name.startswith("scale") or tensor.dtype.itemsize == 1):
            refuse_gradient(f"for {name} ({tensor.dtype})")
    if not result.is_floating_point or result.itemsize == 1:
        refuse_gradient(f"through a {result} result")


def refuse_gradient(which: str) -> NoReturn:
    raise NotSupportedError(
        f"a gradient {which} is not supported; detach the tensors that require grad, or use torch.no_grad()"
    )


class Form(NamedTuple):
    """What a gradient should look like. Autograd copies one that is not laid out as its parameter is."""

    shape: Shape
    dtype: torch.dtype
    column_major: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        strides = tensor.stride()
        column_major = len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1
        return cls(tuple(tensor.shape), tensor.dtype, bool(column_major))


_ABSENT = Form((), torch.float32, False)


class Gradients:
    """The gradients of one product. It holds no tensor, so equal calls share it."""

    def __init__(self, operands: Operands, options: Options, multiply: Multiply) -> None:
        """`operands.b` is as stored: N x K under `options.transposed`."""
        self.options = options
        self.needs_preactivation = options.needs_preactivation
        self.owns_preactivation = options.needs_preactivation  # so that it may be overwritten
        self._multiply = multiply
        scaled = operands.scale_a is not None or operands.scale_b is not None
        # f16 lacks the range for a scaled gradient, or an f32 one. tf32 has that range, and f16's precision.
        self._widens = operands.a.dtype is torch.float16 and (scaled or options.out_dtype is torch.float32)
        self.options_for_b = Options(precision="tf32" if self._widens else options.precision)
        self.options_for_a = self.options_for_b._replace(batch_invariant=options.batch_invariant)
        self._grouping = grouping_of(operands)
        self._a, self._b, self._c, self._bias = (_ABSENT if x is None else Form.of(x) for x in operands[:4])
        self._activation = _activation(options)
        self._plain = not scaled and not self._widens and operands.a.dtype == operands.b.dtype
        is_layer = options.transposed and operands.offs is None and len(self._b.shape) == 2 and not self._b.column_major
        self.of_layer = (
            is_layer and not options.batch_invariant and self._plain and options.out_dtype in (None, self._a.dtype)
        )

    def to_save(self, tensors: Fields, wanted: Sequence[bool]) -> Fields:
        a, b, _, _, scale_a, scale_b, offs = tensors
        return a if wanted[1] else None, b if wanted[0] else None, scale_a, scale_b, offs

    def through_activation(self, grad: torch.Tensor, x: torch.Tensor, in_place: bool) -> torch.Tensor:
        """The gradient of the preactivation `x`. `in_place` writes it over `x`."""
        if self._widens:
            grad, x, in_place = grad.float(), x.float(), False
        if torch.is_grad_enabled():  # a higher order: not every fused derivative of torch's has one itself
            return torch.autograd.grad(activate(x, self.options), x, grad, create_graph=True)[0]
        forward, backward = self._activation
        if not self.options.gated:
            return backward(grad, x, grad_input=x) if in_place else backward(grad, x)
        gate, up = halves(x)
        if not in_place:
            return torch.cat([backward(grad * up, gate), grad * forward(gate)], dim=-1)
        to_activation = grad * up
        torch.mul(grad, forward(gate), out=up)
        backward(to_activation, gate, grad_input=gate)
        return x

    def through_product(
        self, grad: torch.Tensor, saved: Fields, alpha: float
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The gradients of a and b, from the preactivation's."""
        offs = saved[-1]
        if 0 in grad.stride():  # as `sum` leaves it; no fast kernel reads that
            grad = grad.contiguous()
        for_a, for_b = self.factors(grad, saved)
        to_a = self._gradient_of_a(*for_a, offs, alpha) if for_a else None
        return to_a, self._summed_product(*for_b, self._b, offs, alpha, self.options_for_b) if for_b else None

    def factors(self, grad: torch.Tensor, saved: Fields) -> tuple[Pair | None, Pair | None]:
        """(x, y) with a's gradient `x @ y`, and (x, y) with b's gradient `x.mT @ y`; None where it is not wanted."""
        a, b, scale_a, scale_b, offs = saved
        dtype, transposed = torch.float32 if self._widens else self._a.dtype, self.options.transposed
        weight = b if b is None or transposed else b.mT
        for_a = for_b = grad
        if not self._plain or grad.dtype != dtype:
            cut_a, cut_weight, cut_result = _CUTS[self._grouping]
            if b is not None:
                weight = _scaled(*self._unpacked(weight, scale_b), offs, cut_weight, dtype)
                for_a = _scaled(grad, scale_a, offs, cut_result, dtype)
            if a is not None:
                a = _scaled(a, scale_a, offs, cut_a, dtype)
                for_b = _scaled(grad, scale_b, offs, cut_result, dtype)
        return None if b is None else (for_a, weight), None if a is None else (for_b, a) if transposed else (a, for_b)

    def gradient_of_c(
        self, grad: torch.Tensor, beta: float, offs: torch.Tensor | None = None, of_result: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Past the last offset, c reaches the result with no activation between, and a gated one not at all."""
        if self.options.nonlinear and (inside := inside_groups(grad, offs, self._grouping)) is not None:
            grad = torch.where(inside, grad, 0 if self.options.gated or of_result is None else of_result)
        if beta in (0, 1):
            return _sum_to(grad if beta else torch.zeros_like(grad), self._c)
        return _sum_to(grad.to(torch.promote_types(grad.dtype, torch.float32)), self._c) * beta

    def gradient_of_bias(
        self, grad: torch.Tensor, offs: torch.Tensor | None = None, eager: bool = False
    ) -> torch.Tensor:
        # A product with ones sums each group's rows. It is also faster than torch's sum of a large matrix, which
        # takes twice the matrix in scratch memory.
        if (
            eager
            and offs is None
            and self._bias.shape == grad.shape[-1:]
            and grad.numel() > _LARGE
            and grad.is_contiguous()
        ):
            ones = grad.new_ones(grad.numel() // grad.shape[-1])
            wide = torch.promote_types(grad.dtype, self._bias.dtype)
            options = Options(out_dtype=wide if wide is torch.float32 else None, precision="ieee")
            return self._multiply((ones, grad.view(len(ones), -1), None, None, None, None, None), 1.0, 1.0, options)
        if self._grouping is Grouping.ROWS:
            tensors = (grad.new_ones(1, grad.shape[0]), grad, None, None, None, None, offs)
            wide = torch.promote_types(grad.dtype, torch.float32)
            grad = self._multiply(tensors, 1.0, 1.0, Options(out_dtype=wide, precision="ieee"))
        elif offs is not None and self._grouping is Grouping.COLUMNS:
            own = _group_of(grad.shape[1], offs) == torch.arange(offs.shape[0], device=offs.device).view(-1, 1, 1)
            grad = torch.where(own, grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)), 0)
        return _sum_to(grad, self._bias)

    def _unpacked(self, weight: torch.Tensor, scale: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
        """An N x K weight as numbers, and scales that broadcast against it."""
        if scale is not None:
            group = scale_group_of(scale, self.options.packed_k)
            scale = torch.atleast_2d(scale).mT
            if group:
                scale = scale.repeat_interleave(group, -1)[..., : self.options.packed_k]
        if self.options.b_packing:
            weight = unpack(Packed(weight, ElementKind(self.options.b_packing), -1, self.options.packed_k))
        return weight if weight.dtype.itemsize > 1 else weight.to(self._a.dtype), scale

    def _gradient_of_a(self, x: torch.Tensor, y: torch.Tensor, offs: torch.Tensor | None, alpha: float) -> torch.Tensor:
        form = self._a._replace(column_major=False) if self.options.batch_invariant else self._a
        if form.column_major or (offs is None and x.shape[:-2] != form.shape[:-2]):
            return self._summed_product(x.mT, y, form, offs, alpha, self.options_for_a)
        return self._multiply((x, y, None, None, None, None, offs), alpha, 1.0, self.options_for_a)

    def _summed_product(
        self, x: torch.Tensor, y: torch.Tensor, form: Form, offs: torch.Tensor | None, alpha: float, options: Options
    ) -> torch.Tensor:
        """`x.mT @ y`. Batches that `form` lacks join the inner dimension, and so are summed by the same launch."""
        if form.column_major:
            x, y = y, x
        if offs is None and len(form.shape) == 2:
            x, y = (x, y) if x.dim() == 2 else (_joined(x, 0), _joined(y, 0))
        elif offs is None:
            x, y = _join_broadcast_batches(x, y, form.shape[:-2])
        product = self._multiply((x.mT, y, None, None, None, None, offs), alpha, 1.0, options)
        product = product.mT if form.column_major else product
        return product if product.dim() == len(form.shape) else product.view(form.shape)


def _activation(options: Options) -> Activation:
    return ACTIVATIONS[kind] if (kind := options.activation_kind) else _IDENTITY


def activate(x: torch.Tensor, options: Options) -> torch.Tensor:
    """The result for a preactivation, in torch's operators."""
    if not options.gated:
        return _activation(options).forward(x)
    gate, up = halves(x)
    return _activation(options).forward(gate) * up


def inside_groups(result: torch.Tensor, offs: torch.Tensor | None, grouping: Grouping) -> torch.Tensor | None:
    """Which of a result's elements lie before the last offset; None where all do."""
    cut = _CUTS[grouping][2]
    if offs is None or cut is None:
        return None
    inside = _group_of(result.shape[cut], offs) < offs.shape[0]
    return inside[:, None] if cut == -2 else inside


def _joined(x: torch.Tensor, first: int) -> torch.Tensor:
    """`x.flatten(first, -2)`, which batched gradients have no rule for."""
    shape = x.shape
    return x.reshape(*shape[:first], math.prod(shape[first:-1]), shape[-1])


def _join_broadcast_batches(x: torch.Tensor, y: torch.Tensor, kept: Shape) -> tuple[torch.Tensor, torch.Tensor]:
    rank = max(x.dim(), y.dim()) - 2
    kept = (1,) * (rank - len(kept)) + kept
    summed = [dim for dim in range(rank) if kept[dim] == 1]
    order = [dim for dim in range(rank) if dim not in summed] + summed + [rank, rank + 1]

    def join(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor[(None,) * (rank + 2 - tensor.dim())]
        return _joined(tensor.permute(order), rank - len(summed))

    return join(x), join(y)


def _sum_to(grad: torch.Tensor, form: Form) -> torch.Tensor:
    if form.dtype.itemsize <= grad.itemsize:
        return grad.sum_to_size(form.shape)
    extra = grad.dim() - len(form.shape)
    dims = [dim for dim in range(grad.dim()) if dim < extra or form.shape[dim - extra] == 1]
    return (grad.sum(dims, dtype=form.dtype) if dims else grad).reshape(form.shape)


def _group_of(size: int, offs: torch.Tensor) -> torch.Tensor:
    """The group of each index; the number of groups for those past the last offset."""
    return torch.bucketize(torch.arange(size, dtype=offs.dtype, device=offs.device), offs, right=True)


def _scaled(
    x: torch.Tensor, scale: torch.Tensor | None, offs: torch.Tensor | None, cut: int | None, dtype: torch.dtype
) -> torch.Tensor:
    if scale is None:
        return x.to(dtype)
    if offs is not None and cut is not None and scale.dim() == 3:  # each row or column takes its own group's scale
        index = _group_of(x.shape[cut], offs).clamp(max=scale.shape[0] - 1)
        scale = scale.take_along_dim(index.view((1, -1, 1) if cut == -2 else (1, 1, -1)), 0)[0]
    return (x.to(torch.promote_types(x.dtype, dtype)) * scale).to(dtype)
