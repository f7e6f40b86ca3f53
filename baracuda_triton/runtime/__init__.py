"""Compiling kernels and starting them, on a GPU or in the interpreter. Triton's private API is used only here."""
