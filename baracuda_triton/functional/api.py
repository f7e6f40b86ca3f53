"""The public functions."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import InvalidProblemError, NotSupportedError
from ..packing import Packed
from .arguments import Fields, Options, check_tensor, of_each_output, of_groups, stored
from .autograd import multiply
from .layers import multiply_layers
from .lists import multiply_lists
from .parts import alternate_columns, as_one, interleaved_parts, parts_in, side_by_side

AnyMatrix = Tensor | Packed
Scale = Tensor | float | None
Biases = Tensor | tuple[Tensor | None, ...] | None
Gating = bool | Literal["interleaved"]


def gemm(
    a: AnyMatrix,
    b: AnyMatrix | tuple[AnyMatrix, ...],
    c: Tensor | None = None,
    *,
    bias: Biases = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_a: Scale = None,
    scale_b: Scale | tuple[Scale, ...] = None,
    gated: Gating = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias)`, rounded once.

    Args:
        a, b: shaped and broadcast as for `torch.matmul`, with any strides; or `Packed` along K. b may be a tuple of
            matrices, and bias and `scale_b` tuples of as many: gate and up if `gated`, and else each has its result.
        c, bias: broadcast to the result. With `beta=0`, c is not read.
        activation: None, the value of an `ActivationKind` such as "gelu", or a registered name.
        scale_a: one value, or one for each row: (..., M, 1).
        scale_b: one value, or one for each column: (N,) or (..., 1, N). For 4-bit weights also (..., K / g, N).
        gated: the N columns are [gate | up], and the result is `activation(gate) * up`, N / 2 wide. With
            "interleaved", gate and up are the even and the odd columns.
        out_dtype: by default the operands' type, bfloat16 for fp8, and int32 for integers with no epilogue.
        precision: "ieee", "tf32", "split" or "f16x3", for float32. None follows torch's `fp32_precision`.
        batch_invariant: a row's bits do not depend on the other rows in the call.
        out: where to write the result. It may overlap the inputs.
    """
    options = (0, None, None, False, activation, gated, out_dtype, precision, batch_invariant)
    route = _multiply_parts if type(b) is tuple or type(gated) is str else multiply
    return route((a, b, c, bias, scale_a, scale_b, None), alpha, beta, options, out)


def linear(
    x: AnyMatrix,
    weight: AnyMatrix | tuple[AnyMatrix, ...],
    bias: Biases = None,
    *,
    c: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_a: Scale = None,
    scale_b: Scale | tuple[Scale, ...] = None,
    gated: Gating = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`gemm(x, weight.mT, c, bias=bias, ...)`: the weight is N x K, as for `F.linear`.

    Scales keep `gemm`'s shapes, and `scale_b` may also be (N, 1).
    """
    if type(weight) is tuple and isinstance(scale_b, tuple | list):
        scale_b = (*map(of_each_output, scale_b, weight), *scale_b[len(weight) :])
    elif scale_b is not None:
        scale_b = of_each_output(scale_b, weight)
    options = (0, None, None, True, activation, gated, out_dtype, precision, batch_invariant)
    route = _multiply_parts if type(weight) is tuple or type(gated) is str else multiply
    return route((x, weight, c, bias, scale_a, scale_b, None), alpha, beta, options, out)


def _multiply_parts(tensors: Fields, alpha: float, beta: float, fields: Fields, out: Tensor | None) -> Any:
    """b is a tuple of matrices, or holds gate and up interleaved."""
    (a, b, c, bias, scale_a, scale_b, offs), options = tensors, Options(*fields)
    if type(options.gated) is not str:
        parts = parts_in(b, bias, scale_b, options.gated)
    elif options.gated != "interleaved" or type(b) is tuple:
        raise InvalidProblemError(f"gated is {options.gated!r}; it must be a bool, or 'interleaved' with one matrix")
    else:
        parts, options = interleaved_parts((b, bias, scale_b), options.transposed), options._replace(gated=True)
        n = b.shape[-2 if options.transposed else -1]
        c = side_by_side(alternate_columns(c, n), n // 2)
    bare = c is None and scale_a is None and offs is None and out is None and type(alpha) is float and alpha == 1
    if bare and len(parts) > 1 and (found := multiply_layers(a, parts, options)) is not None:
        return found
    if not options.gated and (c is not None or out is not None):
        raise InvalidProblemError("b is a tuple of matrices that each have a result, so c and out must be None")
    parts = [as_one(parts, options.transposed)] if options.gated else parts
    results = [
        multiply((a, b, c, bias, scale_a, scale_b, offs), alpha, beta, options, out) for b, bias, scale_b in parts
    ]
    return results[0] if options.gated else tuple(results)


def gemv(
    a: AnyMatrix,
    x: AnyMatrix,
    c: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_a: Scale = None,
    scale_b: Scale = None,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Matrices (..., M, K) by vectors (..., K), giving (..., M), with `gemm`'s epilogue.

    c and bias broadcast to the result, and `gated` halves M. `scale_a` belongs to a, and is one value or (..., M, 1);
    `scale_b` belongs to x. Either operand may be the quantised weights; a 4-bit a may have scales (..., M, K / g).
    """
    matrix, vector = stored(a), stored(x)
    check_tensor("a", matrix)
    check_tensor("x", vector)
    if matrix.dim() < 2 or vector.dim() < 1 or a.shape[-1] != x.shape[-1]:
        raise InvalidProblemError(
            f"a has shape {tuple(a.shape)} and x has shape {tuple(x.shape)}; they must be (..., M, K) and (..., K)"
        )
    rest = (activation, gated, out_dtype, precision, batch_invariant)
    excess = matrix.itemsize - vector.itemsize  # quantised weights must come second
    if excess > 0 or (batch_invariant and not excess and not gated):
        return multiply((a, x, c, bias, scale_a, scale_b, None), alpha, beta, (0, None, None, False, *rest), out, "b")
    # As rows of x by a's transpose, vectors that share a matrix become one product, which reads it once.
    tensors = (x, a, c, bias, _swapped(scale_b), _swapped(scale_a), None)
    try:
        return multiply(tensors, alpha, beta, (0, None, None, True, *rest), out, "a")
    except (InvalidProblemError, NotSupportedError) as error:
        call = f"gemv of a {tuple(a.shape)} and x {tuple(x.shape)} is gemm(a=x[..., None, :], b=a.mT)"
        raise type(error)(f"{call}, in which {error}") from None


def _swapped(scale: Scale) -> Scale:
    return scale.mT if isinstance(scale, Tensor) and scale.dim() > 1 else scale


def grouped_gemm(
    a: AnyMatrix | Sequence[Tensor],
    b: AnyMatrix | Sequence[Tensor],
    offs: Tensor | None = None,
    *,
    c: Tensor | Sequence[Tensor] | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    scale_a: Scale | Sequence[Tensor] = None,
    scale_b: Scale | Sequence[Tensor] = None,
    gated: Gating = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    out: Any = None,
) -> Any:
    """G products of different sizes in one launch, with `gemm`'s epilogue and no synchronisation.

    `offs` holds the groups' cumulative ends, as int32 on the device. What lies past the last end is `beta * c`, or 0.

        a           b           offs cuts   result
        (M, K)      (G, K, N)   M           (M, N)
        (M, K)      (K, N)      K           (G, M, N)
        (G, M, K)   (K, N)      N           (M, N)
        (G, M, K)   (G, K, N)   (no offs)   (G, M, N)
        list        list        (no offs)   list

    bias and `scale_b` may be (G, N) or (G, 1, N), and `scale_a` (G, M, 1); a (G, 1, 1) scale is one value a group.
    With lists, c, bias, the scales and out may be lists too.
    """
    options = (0, None, None, False, activation, gated, out_dtype, precision, batch_invariant)
    if isinstance(a, (list, tuple)) or isinstance(b, (list, tuple)):
        if offs is not None:
            raise InvalidProblemError("offs is given with lists of matrices; it must be None")
        return multiply_lists((a, b, c, bias, scale_a, scale_b), alpha, beta, options, out)
    left, right = _tensor("a", a), _tensor("b", b)
    ranks = left.dim(), right.dim()
    if offs is None:
        fits = ranks == (3, 3) and left.shape[0] == right.shape[0]
    else:
        fits = ranks in ((2, 3), (2, 2), (3, 2))
        offs = _tensor("offs", offs)
    if not fits:
        raise InvalidProblemError(
            f"a has shape {tuple(left.shape)} and b has shape {tuple(right.shape)}; both must be 2D or 3D: "
            "with offs if either is 2D, and otherwise without offs and with equal numbers of groups"
        )
    groups = left.shape[0] if offs is None else offs.numel()
    sizes = groups, left.shape[-2], right.shape[-1], b.length if isinstance(b, Packed) else 0
    bias, scale_a, scale_b = (
        of_groups(name, x, *sizes) for name, x in (("bias", bias), ("scale_a", scale_a), ("scale_b", scale_b))
    )
    route = _multiply_parts if type(gated) is str else multiply
    return route((a, b, c, bias, scale_a, scale_b, offs), alpha, beta, options, out)


def _tensor(name: str, operand: Any) -> Tensor:
    tensor = stored(operand)
    check_tensor(name, tensor)
    return tensor
