"""A kernel launch, described before any address is known; and a compiled kernel."""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ..problem import DECLARED, Device, activation_named
from ..problem.operands import ADDRESS_SLOTS

# What a run is given, in order. A launch names these; offsets into the workspace are added by the runner.
SLOTS = ("workspace", "alpha", "beta", *ADDRESS_SLOTS)
OVERLAPS = "overlaps"  # a scalar that the runner sets itself: 0 where a kernel is known not to start early
# The interpreter patches `triton.language` while it runs, so it shares one lock with the compiler.
TRITON_LOCK = threading.RLock()

# fp8 travels as bytes, and so does u8 where the instruction is rewritten.
TRITON_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "u8",
    torch.float8_e5m2: "u8",
}

Runner = Callable[[int, int, float, float, Sequence[int]], None]  # the stream, then `SLOTS` with the addresses as one
Instruction = Literal["s8", "u8", "s4", "u4", "b1"]


@dataclass(frozen=True, slots=True)
class Place:
    """A byte offset from one of the run's addresses, or from its workspace."""

    slot: str
    offset: int = 0

    def shifted(self, offset: int) -> "Place":
        return Place(self.slot, self.offset + offset)


# Run-time arguments. Two that compare equal compile to the same code, so their values are left out of comparisons.


@dataclass(frozen=True, slots=True)
class Address:
    place: Place = field(compare=False, repr=False)
    dtype: torch.dtype
    aligned: bool


@dataclass(frozen=True, slots=True)
class Integer:
    value: int = field(compare=False, repr=False)
    multiple_of: int = 1
    bits: int = 32


@dataclass(frozen=True, slots=True)
class Scalar:
    """alpha, beta or `OVERLAPS`, as f64."""

    slot: str


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A TMA descriptor. With `round_tf32`, TMA rounds f32 to the nearest tf32 as it loads."""

    place: Place = field(compare=False, repr=False)
    shape: tuple[int, ...] = field(compare=False, repr=False)
    strides: tuple[int, ...] = field(compare=False, repr=False)
    dtype: torch.dtype
    block: tuple[int, ...]
    lines: int = field(default=0, compare=False, repr=False)  # of the box, if not the block's
    round_tf32: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class DeviceFunction:
    """A function in `kernels`, by name: describing a launch does not import Triton.

    With a digest of its source, it is a field of the registered activation that `module` names.
    """

    module: str
    name: str
    digest: str = ""

    def resolve(self) -> Any:
        if self.digest:
            return getattr(activation_named(self.module), self.name)
        return getattr(importlib.import_module(f"baracuda_triton.kernels.{self.module}"), self.name)


RUNTIME_ARGUMENTS = (Address, Integer, Scalar, Descriptor)


@dataclass(frozen=True)
class Kernel:
    """A function with its arguments: tuples, at any depth, of run-time arguments and constants.

    Kernels that compare equal share one binary.
    """

    function: DeviceFunction
    arguments: tuple[Any, ...]
    warps: int
    stages: int
    gpu: int  # the capability that the binary is for
    target: int  # the capability whose instructions it uses
    instruction: Instruction | None = None  # what the bytes of an 8-bit product really hold
    width: int | None = None  # the columns that `wgmma` is narrowed to
    max_registers: int | None = None
    scratch_bytes: int = 0  # at the workspace's start, for each block's own descriptors
    # For a kernel with roles: see `kernels.tma.primitives`.
    warp_groups: int = 1  # of `warps` each
    buffer_bytes: int = 0  # all the shared memory that Triton may allocate, since the roles would share its scratch
    reserved_shared: int = 0  # bytes after that
    cluster: int = 1  # blocks
    ordered_fmas: bool = False  # see `fma_order`
    streaming_stores: bool = False  # what TMA stores is the first to leave L2

    @functools.cached_property
    def runtime_arguments(self) -> list[Any]:
        return [leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, RUNTIME_ARGUMENTS)]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    pdl: bool = False  # it may start before the previous kernel ends


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for index, branch in enumerate(tree):
        if isinstance(branch, tuple):
            yield from leaves(branch, (*path, index))
        else:
            yield (*path, index), branch


def map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return convert(tree)
    branches = [map_leaves(convert, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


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


def in_slot_order(addresses: Mapping[str, int]) -> list[int]:
    return [addresses.get(name, 0) for name in (ADDRESS_SLOTS if "lda" in addresses else DECLARED)]


def stream_reader(device: Device) -> Callable[[], int]:
    """What returns the handle of torch's current stream. `torch.cuda.current_stream` takes ten times as long."""
    return int if device.ordinal is None else functools.partial(torch._C._cuda_getCurrentRawStream, device.ordinal)
