"""What a main loop must provide. A backend is one module with these names, and a row in `lowering.BACKENDS`."""

from typing import NamedTuple, Protocol

from ..problem import Problem
from ..runtime.launch import Launch
from ..types import ArchSku
from .config import Config
from .epilogue import Results
from .staging import MainLoop, Multiplicand, Staged


class Traits(NamedTuple):
    """What the cost model needs to know of a config from its backend."""

    step_bytes: int  # that a step of K fetches
    resident: int  # tiles that an SM works on at once
    single_stores: float  # 0 if D is stored in aligned vectors; else the weight of how it is stored
    misfit: float = 0  # the share of a tile that is read the slow way, for reasons of its own
    searches_each_round: bool = False  # for a tile's group; else once
    sums_rows: bool = False  # of A, where the problem asks for that; else a pass does


class Prior(NamedTuple):
    """Guesses that calibration starts from."""

    start_us: float
    mma_slowdown: float  # against the tensor cores' peak
    fetches_outside: bool  # whether the part of a tile that lies outside the operands costs extra


class Backend(Protocol):
    ARCH: ArchSku  # the oldest instruction set that it needs
    PACKS_AS_NEEDED: bool  # else only where `Config.pack` says so
    PRIOR: Prior

    def tiles(self, arch: ArchSku) -> dict[str, list[Config]]:
        """What calibration tries, for each family of products."""

    def stage(self, problem: Problem, config: Config, x: Multiplicand) -> Staged | None:
        """How it reads a multiplicand; None if it cannot."""

    def obstacle(self, loop: MainLoop) -> str | None:
        """Why it cannot run this config on such operands, whatever their sizes."""

    def size_obstacle(self, loop: MainLoop) -> str | None:
        """Why it cannot at these sizes."""

    def shared_memory(self, loop: MainLoop) -> int:
        """An upper bound: the compiler does not check what it allocates against the card."""

    def scratch_bytes(self, problem: Problem) -> int:
        """Of the workspace, for its own use."""

    def traits(self, loop: MainLoop) -> Traits: ...

    def launch(self, loop: MainLoop, results: Results, promote: bool) -> Launch: ...
