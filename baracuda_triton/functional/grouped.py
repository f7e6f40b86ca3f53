"""`grouped_gemm`: the forms of `F.grouped_mm`, and lists of matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..packing import Packed
from ..vocabulary.errors import InvalidProblemError
from .api import Matrix, Scale
from .arguments import check_tensor
from .conversion import stored
from .lists import multiply_lists
from .routing import multiply
from .vectors import of_groups


def grouped_gemm(
    a: Matrix | Sequence[Tensor],
    b: Matrix | Sequence[Tensor],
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
        offs = _tensor("offs", offs).contiguous()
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
