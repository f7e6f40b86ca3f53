"""The workspace of a call, checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..problem import ALIGNMENT
from ..problem.overlap import Window, overlap
from ..vocabulary.errors import InvalidProblemError, WorkspaceError
from ..vocabulary.views import Workspace
from .placement import check_aligned
from .pointers import address_of, whole, window_at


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
