"""Compiling kernels and starting them, on a GPU or in the interpreter. Triton's private API is used only here."""

from . import store  # noqa: F401  (it reads the sources as they are now)
from .runner import current_stream, stream_reader

__all__ = ["current_stream", "stream_reader"]
