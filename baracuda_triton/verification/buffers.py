"""Memory laid out as an `Operand` says, with poison in every byte around and between its elements."""

import torch

from ..problem import Operand


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


class Buffer:
    """`view` is (outer, batch, rows, columns), with size 1 along each dimension that the operand repeats."""

    def __init__(self, operand: Operand, shape: tuple[int, ...], device: torch.device, margin: int) -> None:
        dtype = operand.dtype
        strides = (operand.outer_stride, operand.batch_stride, operand.row_stride, operand.col_stride)
        sizes = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
        offset = margin // dtype.itemsize + (not operand.aligned)
        # NaN in every floating-point type, and a large value in every integer type.
        self._poison = 0xFF if dtype.is_floating_point else 0x7F
        self._bytes = allocate((offset + extent) * dtype.itemsize + margin, device)
        self._strides = strides
        self.view = self._bytes.view(dtype)[offset:].as_strided(sizes, strides)
        self.address = self._bytes.data_ptr() + offset * dtype.itemsize
        self.poison()

    def poison(self) -> None:
        self._bytes.fill_(self._poison)

    def window(self, batches: range, rows: range, columns: range, like: torch.Tensor | None = None) -> torch.Tensor:
        """Part of `view`, or of a tensor with its shape. Repeated dimensions keep their size of 1."""
        spans = zip((batches, rows, columns), self._strides[1:], strict=True)
        index = [slice(span.start, span.stop) if stride else slice(None) for span, stride in spans]
        return (self.view if like is None else like)[:, *index]

    def check_surroundings(self, name: str) -> None:
        """Raise an `AssertionError` if anything outside the elements was written."""
        view, width = self.view, self.view.itemsize
        changed = self._bytes != self._poison
        start = self.address - self._bytes.data_ptr()
        changed.as_strided((*view.shape, width), (*(stride * width for stride in view.stride()), 1), start).zero_()
        if changed.any():
            first = int(changed.byte().argmax()) - start
            raise AssertionError(f"memory outside {name} was written, first at {first} bytes from its address")
