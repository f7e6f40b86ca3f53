"""A call's operands and its workspace, each checked against what the product expects of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InvalidProblemError, MisalignedOperandError, NotSupportedError, WorkspaceError, two_readings
from ..packing import Packed
from ..problem import ALIGNMENT, DECLARED, Layout
from ..problem.overlap import Window, overlap
from ..types import ElementKind, MatrixMut, MatrixRef, VectorRef, Workspace
from .arguments import address_of, whole, window_at
from .descriptor import Slot

MatrixLike = Tensor | Packed | MatrixRef
VectorLike = Tensor | VectorRef | MatrixRef


class Placement(NamedTuple):
    slot: Slot
    pointer: Any
    leading_dimension: int
    batch_stride: int
    window: Window  # (batches, lines, length), with stride 0 where there is only one

    @property
    def layout(self) -> Layout:
        return self.slot.layout(self.leading_dimension, self.window.strides[0], self.window.address % ALIGNMENT == 0)

    def check_alignment(self, alignment: int) -> None:
        name, itemsize = self.slot.name, self.slot.dtype.itemsize
        unit = itemsize if self.slot.vector else max(alignment, itemsize)
        check_aligned(name, self.window.address, unit)
        for label, stride in ((f"ld{name}", self.leading_dimension), (f"stride_{name}", self.batch_stride)):
            if stride * itemsize % unit:
                raise MisalignedOperandError(
                    f"{label} is {stride}, which is misaligned: it must be a multiple of {unit // itemsize} "
                    f"elements ({unit} bytes)"
                )


def check_aligned(name: str, address: int, unit: int) -> None:
    if address % unit:
        raise MisalignedOperandError(
            f"{name} is misaligned: its address {address:#x} must be a multiple of {unit} bytes"
        )


def place_all(slots: Mapping[str, Slot], given: Mapping[str, Any], batch: int) -> dict[str, Placement]:
    """Check that the operands given, where not None, are the ones expected, and each of them."""
    for name, operand in given.items():
        if operand is not None and name not in slots:
            raise InvalidProblemError(f"{name} was given and must be None: the plan's descriptor does not ask for it")
        if operand is None and name in slots and name != "c":
            raise InvalidProblemError(f"{name} is null and must be given: the plan's descriptor asks for it")
    return {name: _place(slots[name], operand, batch) for name, operand in given.items() if operand is not None}


def _place(slot: Slot, given: Any, batch: int) -> Placement:
    name = slot.name
    view = _view_of(slot, given, batch)
    if DECLARED[name].role == "scale" and slot.vector and (view.rows, view.columns) == (1, 1):
        slot = slot._replace(rows=1, columns=1, length=1)
    if (view.rows, view.columns) != (slot.rows, slot.columns):
        raise InvalidProblemError(f"{name} is {view.rows} x {view.columns} and must be {slot.rows} x {slot.columns}")
    lines, length = slot.lines, slot.length
    ld, batch_stride = whole(f"ld{name}", view.leading_dimension), whole(f"stride_{name}", view.batch_stride)
    if ld < length and not (ld == 0 and (name == "c" or slot.vector)):
        line = "column" if slot.column_major else "row"
        raise InvalidProblemError(
            f"ld{name}, the leading dimension of {name}, is {ld} and must be at least {length}, the length of a {line}"
        )
    if batch_stride < 0:
        raise InvalidProblemError(f"stride_{name} is {batch_stride} and must be 0 or more")
    strides = (batch_stride if batch > 1 else 0, ld if lines > 1 else 0, 1)
    window = window_at(name, view.address, slot.dtype, (batch, lines, length), strides)
    return Placement(slot, view.address, ld, batch_stride, window)


def _view_of(slot: Slot, given: Any, batch: int) -> MatrixRef:
    if isinstance(given, Tensor | Packed):
        return _view_of_tensor(slot, given, batch)
    accepted = MatrixMut if slot.name == "d" else VectorRef if slot.vector else MatrixRef
    if not isinstance(given, accepted):
        raise InvalidProblemError(
            f"{slot.name} is a {type(given).__name__} and must be a tensor or a {accepted.__name__}"
        )
    if isinstance(given, VectorRef):
        rows, columns = (given.length, 1) if slot.column_major else (1, given.length)
        return MatrixRef(given.address, rows, columns, 0, given.batch_stride)
    return given


def _view_of_tensor(slot: Slot, given: Tensor | Packed, batch: int) -> MatrixRef:
    name, tensor, shape = slot.name, _storage_of(slot, given), tuple(given.shape)
    if name == "scale_a" and shape == (slot.rows, 1) == (batch, 1) and batch > 1:
        raise two_readings(name, given, ("for each row", (1, *shape)), ("for each batch or group", (*shape, 1)))
    if slot.vector and shape[-2:] not in ((slot.rows, slot.columns), (1, 1)):
        tensor = tensor.reshape(1) if not shape else tensor
        tensor = tensor.unsqueeze(-1 if slot.column_major else -2)
        shape = tuple(tensor.shape)
    if len(shape) < 2 or shape[:-2] not in ((), (1,), (batch,)):
        raise InvalidProblemError(
            f"{name} has shape {tuple(given.shape)} and must be {slot.rows} x {slot.columns}, or {batch} of those"
        )
    stored = tensor.mT if slot.column_major else tensor
    (lines, length), (ld, step) = stored.shape[-2:], stored.stride()[-2:]
    if step != 1 and length > 1 and shape[-2:] == (slot.rows, slot.columns):
        order = "contiguous" if slot.vector else "column-major" if slot.column_major else "row-major"
        raise InvalidProblemError(f"{name} has strides {tensor.stride()} and must be {order} for this plan")
    batch_stride = tensor.stride(0) if shape[:-2] == (batch,) else 0
    return MatrixRef(tensor, shape[-2], shape[-1], ld if lines > 1 else length, batch_stride)


def _storage_of(slot: Slot, given: Tensor | Packed) -> Tensor:
    name = slot.name
    if isinstance(given, Packed):
        if (given.kind, given.dim) != (slot.packed, -1 if name == "a" else -2):
            wanted = f"{slot.packed} packed along K" if slot.packed else f"a {slot.dtype} tensor"
            raise InvalidProblemError(f"{name} is {given.kind} packed along dimension {given.dim} and must be {wanted}")
        return given.data
    if slot.packed:
        raise InvalidProblemError(f"{name} is a tensor and must be {slot.packed}, as `pack` returns it, or a MatrixRef")
    if name in ("a", "b") and given.dtype not in {kind.dtype for kind in ElementKind}:
        raise NotSupportedError(
            f"{name} is a {given.dtype} tensor, which is not supported; this plan takes {slot.dtype}"
        )
    return given


class Scratch(NamedTuple):
    address: int
    nbytes: int
    pointers: dict[str, Any]  # these two are empty for a null workspace, and merge with the operands'
    windows: dict[str, Window]

    @classmethod
    def of(cls, given: Workspace | Tensor | None) -> "Scratch":
        if isinstance(given, Tensor):
            if not given.is_contiguous():
                raise InvalidProblemError(f"workspace has strides {given.stride()} and must be contiguous")
            given = Workspace(given, given.nbytes)
        elif not isinstance(given, Workspace | None):
            raise InvalidProblemError(
                f"workspace is a {type(given).__name__} and must be a tensor, a Workspace or None"
            )
        pointer, nbytes = given or Workspace()
        address, nbytes = address_of("workspace", pointer), whole("the workspace's size", nbytes)
        if not address:
            return cls(0, nbytes, {}, {})
        window = window_at("workspace", pointer, None, (1, max(nbytes, 0)), (0, 1))
        return cls(address, nbytes, {"workspace": pointer}, {"workspace": window})

    def refuse_overlap(self, others: Mapping[str, Window]) -> None:
        for name, window in others.items() if self.address else ():
            if overlap(self.windows["workspace"], window):
                raise InvalidProblemError(f"workspace (at {self.address:#x}) overlaps {name}; they must share no byte")

    def require(self, wanted: int, remedy: str) -> None:
        """The last checks of any call: statuses 1 and 4."""
        check_aligned("workspace", self.address, ALIGNMENT)
        if not self.address and self.nbytes:
            raise WorkspaceError(f"workspace is null, so its size is {self.nbytes} bytes and must be 0")
        if self.nbytes < wanted:
            raise WorkspaceError(f"workspace is too small: it has {self.nbytes} bytes and must have {wanted}, {remedy}")
