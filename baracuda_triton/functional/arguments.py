"""The form in which a call travels (a tuple of tensors, alpha, beta and its options), and bringing to it what a user
may pass: packed operands, scales that are numbers, vectors, and abbreviated shapes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidProblemError, two_readings
from ..packing import Packed
from ..problem import DECLARED, PRECISIONS, SCALE_BLOCKS, Activation, Operands, activation_named
from ..problem.description import check_activation
from ..problem.operands import INPUTS, VECTORS
from .activations import ACTIVATIONS

# Warm calls pass plain tuples, of the `INPUTS` and of the fields of `Options`: naming them takes too long.
Fields = tuple[Any, ...]
Tensors = Operands[Any]  # or their `TensorMeta`s
# How a call's operands become matrices. "a" or "b" is a batch of vectors along K. With "summed", both are rows that
# are summed over, batches and all: the product is `a.mT @ b`.
View = Literal["", "a", "b", "summed"]


class Options(NamedTuple):
    packed_k: int = 0  # K, which the shape of packed bytes does not tell
    a_packing: str | None = None  # the name of a packed `ElementKind`
    b_packing: str | None = None
    transposed: bool = False  # b is stored N x K, as a layer's weight is
    activation: str | None = None
    gated: bool = False
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    batch_invariant: bool = False

    @property
    def activation_kind(self) -> Activation | None:
        return activation_named(self.activation)

    @property
    def nonlinear(self) -> bool:
        return self.gated or self.activation is not None

    @property
    def without_activation(self) -> "Options":
        """Those of the product that gives the preactivation."""
        return self._replace(activation=None, gated=False)

    @property
    def needs_preactivation(self) -> bool:
        """Whether the gradient needs what the activation was given, and not just its result."""
        return self.gated or not (self.activation is None or ACTIVATIONS[self.activation].from_result)


# What `torch.backends.cuda.matmul.fp32_precision` calls, in an eighth of the time.
precision_switch = torch._C._get_fp32_precision_getter


def checked_activation(activation: Any) -> str | None:
    found = activation_named(activation)
    return None if found is None else found.value


def checked_precision(precision: str | None) -> str | None:
    if precision not in (None, *PRECISIONS):
        raise InvalidProblemError(f"precision is {precision!r}; it must be None or one of {PRECISIONS}")
    return precision


def checked_options(fields: Fields) -> Options:
    options = Options(*fields)
    options = options._replace(activation=checked_activation(options.activation))
    checked_precision(options.precision)
    check_activation(options.activation, options.gated)
    if isinstance(options.gated, str):
        raise InvalidProblemError(f"gated is {options.gated!r}; here it must be True or False")
    if options.out_dtype is not None and not isinstance(options.out_dtype, torch.dtype):
        raise InvalidProblemError(f"out_dtype is {options.out_dtype!r}; it must be None or a torch.dtype")
    return options


def with_precision(options: Options) -> Options:
    """The options, with torch's switch read where they leave the precision open."""
    follows = "tf32" if precision_switch("cuda", "matmul") == "tf32" else "ieee"
    return options._replace(precision=options.precision or follows)


def real_number(name: str, value: Any) -> float:
    """Reading a tensor as a number would synchronise, and would lose its gradient."""
    if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        hint = "; a tensor of factors goes in scale_a or scale_b" if isinstance(value, torch.Tensor) else ""
        raise InvalidProblemError(f"{name} is a {type(value).__name__}; it must be a real number{hint}")
    return float(value)


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidProblemError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.layout is not torch.strided or value.is_nested:
        layout = "nested" if value.is_nested else value.layout
        raise InvalidProblemError(f"{name} is a {layout} tensor; it must be a dense (torch.strided) one")


def unwrap(tensors: Fields, alpha: float, options: Options, view: View) -> tuple[Tensors, float, Options]:
    operands = Operands(*tensors)
    a, b = operands[:2]
    a_k = _depth("a", a, -1)
    b_k = _depth("b", b, -1 if options.transposed or view == "b" else -2)
    if a_k != b_k and not options.packed_k and view != "summed":  # operands that are unwrapped already count bytes
        raise different_depths(a.shape, b.shape, a_k, b_k)
    if isinstance(a, Packed) or isinstance(b, Packed):
        a_packing, b_packing = (x.kind.value if isinstance(x, Packed) else None for x in (a, b))
        options = Options(a_k, a_packing, b_packing, *options[3:])
        operands = operands._replace(a=stored(a), b=stored(b))
    for name, x in operands.present().items():
        if DECLARED[name].role == "scale" and isinstance(x, (int, float)):
            alpha, operands = alpha * x, operands._replace(**{name: None})
        else:
            check_tensor("out" if name == "d" else name, x)
    return operands, alpha, options


def untransposed(operands: Tensors, options: Options) -> Tensors:
    """With b as K x N."""
    return Operands(operands.a, operands.b.mT, *operands[2:]) if options.transposed else operands


def split_arguments(arguments: Fields) -> tuple[Tensors, float, float, Options]:
    """Those of an operator: the inputs, the options, alpha and beta."""
    *options, alpha, beta = arguments[len(INPUTS) :]
    return Operands(*arguments[: len(INPUTS)]), alpha, beta, Options(*options)


def call_operator(operands: Tensors, alpha: float, beta: float, options: Options) -> Tensor:
    return torch.ops.baracuda_triton.gemm.default(*operands[: len(INPUTS)], *options, alpha, beta)


def different_depths(a_shape: Sequence[int], b_shape: Sequence[int], a_k: int, b_k: int) -> InvalidProblemError:
    return InvalidProblemError(
        f"a has shape {tuple(a_shape)} and b has shape {tuple(b_shape)}; their K, {a_k} and {b_k}, must match"
    )


def stored(operand: Any) -> Any:
    return operand.data if isinstance(operand, Packed) else operand


def _depth(name: str, operand: Any, dim: int) -> int:
    """K, which lies along `dim` unless the operand is a vector."""
    check_tensor(name, stored(operand))
    if operand.ndim == 0:
        raise InvalidProblemError(f"{name} is 0D; it must have at least one dimension")
    dim = max(dim, -operand.ndim)
    if not isinstance(operand, Packed):
        return operand.shape[dim]
    if operand.dim != dim:
        raise InvalidProblemError(f"{name} is packed along dim {operand.dim}; it must be packed along K, dim {dim}")
    return operand.length


def as_matrices(operands: Tensors, options: Options, view: View) -> tuple[Tensors, tuple[int, ...]]:
    """The operands, and the dimensions of size 1 that this adds to the result."""
    a, b, c, bias, *rest = operands
    if view == "summed":
        return Operands(join_rows(a).mT, join_rows(b), *operands[2:]), ()
    added: tuple[int, ...] = ()
    if b.dim() == 1 or view == "b":
        b, added = b.unsqueeze(-2 if options.transposed else -1), (-1,)
    if a.dim() == 1 or view == "a":
        a, added = a.unsqueeze(-2), (*added, -2)
    for dim in added:
        c, bias = (x.unsqueeze(dim) if x is not None and x.dim() >= -dim else x for x in (c, bias))
    return Operands(a, b, c, bias, *rest) if added else operands, added


def join_rows(x: Any, first: int = 0) -> Any:
    """`x.flatten(first, -2)`, which batched gradients have no rule for."""
    shape = x.shape
    return x if len(shape) == first + 2 else x.reshape(*shape[:first], math.prod(shape[first:-1]), shape[-1])


def of_each_output(scale: Any, weight: Any) -> Any:
    """`linear` also takes a scale for each output as (..., N, 1)."""
    stands = isinstance(scale, Tensor) and scale.dim() > 1 and scale.shape[-1] == 1 and getattr(weight, "ndim", 0) > 1
    return scale.mT if stands and scale.shape[-2] == weight.shape[-2] else scale


def of_groups(name: str, x: Any, groups: int, m: int | None, n: int | None, packed_k: int = 0) -> Any:
    """A bias or scale of a grouped product. `m` and `n` are None where the groups differ in them."""
    if name not in VECTORS or not isinstance(x, Tensor) or x.dim() not in (1, 2) or x.numel() == 1:
        return x
    if name == "bias":
        return x.unsqueeze(1) if x.dim() == 2 else x
    if x.dim() == 2:
        if name == "scale_a":
            return x
        along_k = x.shape[0] > 1 and x.shape[1] == n and any(-(-packed_k // g) == x.shape[0] for g in SCALE_BLOCKS)
        if along_k and x.shape[0] == groups:
            raise two_readings(name, x, ("for each group", (groups, 1, n)), ("for each run of K", (1, *x.shape)))
        return x if along_k else x.unsqueeze(1)
    line, count, shape = ("row", m, (m, 1)) if name == "scale_a" else ("column", n, (1, n))
    if x.shape[0] != groups:
        return x
    if count == groups:
        raise two_readings(name, x, ("for each group", (groups, 1, 1)), (f"for each {line}", shape))
    return x.view(-1, 1, 1)
