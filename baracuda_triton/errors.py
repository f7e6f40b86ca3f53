"""Status codes, and the exception that stands for each."""

import contextlib
from collections.abc import Iterator
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    SUCCESS = 0
    MISALIGNED_OPERAND = 1
    INVALID_PROBLEM = 2
    NOT_SUPPORTED = 3
    WORKSPACE_TOO_SMALL = 4
    INTERNAL = 5


class BaracudaError(RuntimeError):
    """The base of every error that the library raises. A `RuntimeError`, as torch's own products raise."""

    status = Status.INTERNAL


class MisalignedOperandError(BaracudaError, ValueError):
    status = Status.MISALIGNED_OPERAND


class InvalidProblemError(BaracudaError, ValueError):
    status = Status.INVALID_PROBLEM


class NotSupportedError(BaracudaError):
    status = Status.NOT_SUPPORTED


class WorkspaceError(BaracudaError, ValueError):
    status = Status.WORKSPACE_TOO_SMALL


class InternalError(BaracudaError):
    """Compiling, loading or launching a kernel failed."""


@contextlib.contextmanager
def naming_group(index: int) -> Iterator[None]:
    try:
        yield
    except BaracudaError as error:
        raise type(error)(f"group {index}: {error}") from None


def two_readings(name: str, x: Any, *readings: tuple[str, tuple[Any, ...]]) -> InvalidProblemError:
    choices = ", or ".join(f"values {meaning}, to be given as {shape}" for meaning, shape in readings)
    return InvalidProblemError(f"{name} has shape {tuple(x.shape)}, which is ambiguous here: it could hold {choices}")
