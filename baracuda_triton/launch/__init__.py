"""Compiling kernels and starting them, on a GPU or in the interpreter. Triton's private API is used only here."""

from .runner import current_stream, stream_reader

__all__ = ["current_stream", "stream_reader"]
