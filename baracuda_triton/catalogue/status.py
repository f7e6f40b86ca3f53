"""Exceptions become statuses here, and their words are kept for the thread that caused them."""

import threading

from ..vocabulary.errors import BaracudaError, Status

_latest = threading.local()


def last_error() -> str:
    """The calling thread's latest refusal or failure, in words; empty if it has had none. Success does not clear it."""
    return getattr(_latest, "message", "")


def status_of(error: Exception) -> Status:
    expected = isinstance(error, BaracudaError)
    _latest.message = str(error) if expected else f"{type(error).__name__}: {error}"
    return error.status if isinstance(error, BaracudaError) else Status.INTERNAL
