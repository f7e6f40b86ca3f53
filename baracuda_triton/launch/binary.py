"""A compiled kernel, with what is needed to launch it."""

from typing import NamedTuple


class Box(NamedTuple):
    """What one TMA instruction moves."""

    shape: list[int]
    swizzle: int


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_memory: int
    parameter_sizes: list[int]  # in bytes, from the PTX
    boxes: list[Box]  # one for each descriptor
