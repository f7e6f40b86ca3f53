"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidProblemError, NotSupportedError
from ..packing import Packed
from .arguments import check_tensor, of_each_output, of_groups, stored
from .autograd import multiply
from .lists import multiply_lists

AnyMatrix = Tensor | Packed
Scale = Tensor | float | None


def gemm(
    a: AnyMatrix,
    b: AnyMatrix,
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
    """`activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias)`, rounded once.

    Args:
        a, b: shaped and broadcast as for `torch.matmul`, with any strides; or `Packed` along K.
        c, bias: broadcast to the result. With `beta=0`, c is not read.
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        scale_a: one value, or one for each row: (..., M, 1).
        scale_b: one value, or one for each column: (N,) or (..., 1, N). For 4-bit weights also (..., K / g, N).
        gated: the N columns are [gate | up], and the result is `activation(gate) * up`, N / 2 wide.
        out_dtype: by default the operands' type, bfloat16 for fp8, and int32 for integers with no epilogue.
        precision: "ieee", "tf32", "split" or "f16x3", for float32. None follows torch's `fp32_precision`.
        batch_invariant: a row's bits do not depend on the other rows in the call.
        out: where to write the result. It may overlap the inputs.
    """
    options = (0, None, None, False, activation, gated, out_dtype, precision, batch_invariant)
    return multiply((a, b, c, bias, scale_a, scale_b, None), alpha, beta, options, out)


def linear(
    x: AnyMatrix,
    weight: AnyMatrix,
    bias: Tensor | None = None,
    *,
    c: Tensor | None = None,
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
    """`gemm(x, weight.mT, c, bias=bias, ...)`: the weight is N x K, as for `F.linear`.

    Scales keep `gemm`'s shapes, and `scale_b` may also be (N, 1).
    """
    if scale_b is not None:
        scale_b = of_each_output(scale_b, weight)
    options = (0, None, None, True, activation, gated, out_dtype, precision, batch_invariant)
    return multiply((x, weight, c, bias, scale_a, scale_b, None), alpha, beta, options, out)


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
    gated: bool = False,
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
    return multiply((a, b, c, bias, scale_a, scale_b, offs), alpha, beta, options, out)


def _tensor(name: str, operand: Any) -> Tensor:
    tensor = stored(operand)
    check_tensor(name, tensor)
    return tensor
