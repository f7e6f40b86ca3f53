"""4-bit and 1-bit operands: several values to a byte, the lowest index in the lowest bits."""

import dataclasses
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

from .errors import InvalidProblemError, NotSupportedError
from .types import ElementKind

_RANGES = {ElementKind.S4: (-8, 7), ElementKind.U4: (0, 15), ElementKind.BIN: (0, 1)}


@dataclass(frozen=True, eq=False)
class Packed:
    """`length` values of `kind` along dimension `dim` (negative) of the bytes in `data`.

    Bits of the last byte that lie past `length` may hold anything.
    """

    data: torch.Tensor
    kind: ElementKind
    dim: int
    length: int

    def __post_init__(self) -> None:
        _check_kind(self.kind)
        data = self.data
        if not isinstance(data, torch.Tensor):  # pytree functions put other things in a leaf's place
            return
        if data.dtype != torch.uint8:
            raise InvalidProblemError(f"packed data is {data.dtype}; it must be torch.uint8")
        if not -data.dim() <= self.dim < 0:
            raise InvalidProblemError(f"the packed dim is {self.dim}; it must be from {-data.dim()} to -1")
        needed = -(-self.length // self.kind.packing)
        if self.length < 0 or data.shape[self.dim] != needed:
            raise InvalidProblemError(
                f"{self.length} {self.kind} values take {needed} bytes; dim {self.dim} has {data.shape[self.dim]}"
            )

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        sizes = list(self.data.shape)
        sizes[self.dim] = self.length
        return torch.Size(sizes)

    @property
    def ndim(self) -> int:
        return self.data.dim()

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "Packed":
        """A view with the last two dimensions exchanged."""
        return Packed(self.data.mT, self.kind, {-1: -2, -2: -1}.get(self.dim, self.dim), self.length)

    def t(self) -> "Packed":
        return self if self.ndim < 2 else self.mT

    def to(self, device: torch.device | str | int) -> "Packed":
        return dataclasses.replace(self, data=self.data.to(device=device))


pytree.register_pytree_node(
    Packed,
    lambda packed: ([packed.data], [packed.kind.value, packed.dim, packed.length]),
    lambda leaves, context: Packed(next(iter(leaves)), ElementKind(context[0]), context[1], context[2]),
    serialized_type_name="baracuda_triton.Packed",
    flatten_with_keys_fn=lambda packed: (
        [(pytree.GetAttrKey("data"), packed.data)],
        [packed.kind.value, packed.dim, packed.length],
    ),
)
torch.serialization.add_safe_globals([Packed, ElementKind])


def pack(values: torch.Tensor, kind: ElementKind, dim: int = -1) -> Packed:
    """Pack whole numbers along `dim`, which is K for a product. The bytes of that dimension end up adjacent."""
    _check_kind(kind)
    if not isinstance(values, torch.Tensor):
        raise InvalidProblemError(f"values is a {type(values).__name__}; it must be a tensor")
    if values.is_complex():
        raise NotSupportedError(f"packing {values.dtype} values is not supported: they must be whole numbers")
    if not -values.dim() <= dim < values.dim():
        raise InvalidProblemError(f"dim is {dim}, but the values have shape {tuple(values.shape)}")
    dim = dim % values.dim() - values.dim()
    rows = _narrowed(values.detach(), kind).movedim(dim, -1)
    length = rows.shape[-1]
    rows = torch.nn.functional.pad(rows, (0, -length % kind.packing)).view(torch.uint8)
    bits = 8 // kind.packing
    fields = (rows & (2**bits - 1)).unflatten(-1, (rows.shape[-1] // kind.packing, kind.packing))
    data = (fields << _shifts(kind, values.device)).sum(-1, dtype=torch.uint8).contiguous()
    return Packed(data.movedim(-1, dim), kind, dim, length)


def unpack(packed: Packed) -> torch.Tensor:
    """The values: int8 for `S4`, uint8 for `U4` and `BIN`."""
    if not isinstance(packed, Packed):
        raise InvalidProblemError(f"unpack takes the result of pack, not a {type(packed).__name__}")
    bits = 8 // packed.kind.packing
    fields = packed.data.movedim(packed.dim, -1).unsqueeze(-1) >> _shifts(packed.kind, packed.device)
    values = (fields & (2**bits - 1)).flatten(-2)[..., : packed.length]
    if packed.kind is ElementKind.S4:
        values = (values.to(torch.int8) ^ 8) - 8
    return values.movedim(-1, packed.dim)


def _check_kind(kind: ElementKind) -> None:
    if not isinstance(kind, ElementKind) or kind not in _RANGES:
        raise NotSupportedError(f"packing {kind!r} is not supported; these are: ElementKind.S4, U4 and BIN")


def _narrowed(values: torch.Tensor, kind: ElementKind) -> torch.Tensor:
    """`values` as int8, unless one of them is not a value of `kind`."""
    low, high = _RANGES[kind]
    narrow = values.to(torch.int8).clamp(low if values.dtype.is_signed else 0, high)
    changed = narrow != values if values.dtype == torch.bool else narrow.to(values.dtype) != values
    if changed.any():
        index = tuple(int(i) for i in torch.unravel_index(changed.flatten().byte().argmax(), values.shape))
        raise InvalidProblemError(
            f"the value {values[index].item()} at index {index} is out of range: "
            f"{kind} holds the whole numbers from {low} to {high}"
        )
    return narrow


def _shifts(kind: ElementKind, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 8, 8 // kind.packing, dtype=torch.uint8, device=device)
