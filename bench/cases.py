"""What the runner asks of a case, whatever it measures."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.tuning.timing import Timing, time_interleaved

from .records import Row


class Settings(NamedTuple):
    device: str = "cuda"
    peers: bool = True
    time_graphs: Callable[..., dict[Any, Timing]] = time_interleaved


class Case(Protocol):
    """Both methods run in the same worker process, so what `warm` compiles is still loaded for `measure`."""

    @property
    def label(self) -> Row:
        """The columns that name it."""

    def warm(self, settings: Settings) -> None:
        """Whatever takes long and is not timed. Other cases use the GPU meanwhile."""

    def measure(self, settings: Settings) -> list[Row]:
        """Runs alone, and raises if our result is wrong."""


def label_of(suite: str, family: str, name: str, shape: Shape, target: float | None = None) -> Row:
    flops = 2 * shape.batch * shape.m * shape.n * shape.k
    return Row(suite, family, name, shape.groups or shape.batch, shape.m, shape.n, shape.k, flops, target=target)


def describe(shape: Shape) -> str:
    """Its options, as words: "f16 rrr bias gelu"."""
    types = " x ".join(str(name) for name in (shape.dtype, shape.b_dtype) if name)
    flags = [name for name in ("scales", "bias", "gated") if getattr(shape, name)]
    words = [
        types,
        shape.precision,
        shape.layout,
        *flags,
        shape.activation,
        shape.out_dtype and f"to {shape.out_dtype}",
    ]
    return " ".join(str(word) for word in words if word)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
