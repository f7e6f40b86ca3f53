"""Kinds of fault that users met, each ruled out through the public API alone."""
