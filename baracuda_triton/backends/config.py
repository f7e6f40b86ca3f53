"""A way to run a problem: which backend, and how the work is cut."""

import re
from typing import Any, NamedTuple

from ..problem import SIZE_LIMIT, Grouping, Problem, ceil_div, round_up
from ..types import ElementKind, MathPrecision

_LARGEST_PRODUCT = {ElementKind.S8: 128**2, ElementKind.U8: 255**2, ElementKind.S4: 8**2, ElementKind.U4: 15**2}
_FLAGS = ("swap", "pingpong", "pack")


class Config(NamedTuple):
    kernel: str  # the name of a backend
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    swap: bool = False  # multiply as D^T = B^T A^T, so that N is the MMA's M
    pingpong: bool = False  # two warp groups take turns on whole tiles, hiding each other's epilogue
    split: int = 1  # slices of K, summed in order by a second kernel
    pack: bool = False  # first copy any operand that the main loop cannot read at full speed; cut split f32 into parts
    # The blocks of a cluster. Along M they share B, and along N they share A. Along K they add up their slices.
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def mma_shape(self) -> tuple[int, int]:
        """The tile's M and N as the instruction sees them."""
        return (self.tile_n, self.tile_m) if self.swap else (self.tile_m, self.tile_n)

    def __str__(self) -> str:
        words = [f"{self.kernel} {self.tile_m}x{self.tile_n}x{self.tile_k}, {self.warps} warps, {self.stages} stages"]
        words += [flag for flag in _FLAGS if getattr(self, flag)]
        words += [f"cluster {self.cluster_m}x{self.cluster_n}x{self.cluster_k}"] * (self.cluster_size > 1)
        return ", ".join(words + [f"split {self.split}"] * (self.split > 1))

    @classmethod
    def parse(cls, text: str) -> "Config":
        """The inverse of `str`."""
        fields: dict[str, Any] = {flag: flag in text for flag in _FLAGS}
        if split := re.search(r"split (\d+)", text):
            fields["split"] = int(split[1])
        if cluster := re.search(r"cluster ?(\d+)x(\d+)x(\d+)", text):
            fields |= zip(("cluster_m", "cluster_n", "cluster_k"), map(int, cluster.groups()), strict=True)
        tile_m, tile_n, tile_k, warps, stages = map(int, re.findall(r"\d+", text)[:5])
        return cls(text.partition(" ")[0], tile_m, tile_n, tile_k, warps, stages, **fields)


def parse_tiles(kernel: str, tiles: str, bits: int, deepest: int = 4096) -> list[Config]:
    """Configs from words such as `128x256x128/8/4/swap`: M, N, bytes of K, warps and stages. In bytes, one list serves
    every size of element."""
    configs = (Config.parse(f"{kernel} {word}") for word in tiles.split())
    return list(dict.fromkeys(tile._replace(tile_k=min(8 * tile.tile_k // bits, deepest)) for tile in configs))


def are_powers_of_two(*sizes: int) -> bool:
    return all(size > 0 and size & (size - 1) == 0 for size in sizes)


def promotes(problem: Problem) -> bool:
    """Whether each step of K is summed apart, and then added to the accumulator outside the tensor core."""
    return problem.arithmetic.math is MathPrecision.FP8 or bool(problem.split_f32 or problem.b_format.scale_block)


def exact_depth(problem: Problem) -> int:
    """The longest K whose sum is sure to fit the accumulator."""
    return (SIZE_LIMIT - 1) // _LARGEST_PRODUCT.get(problem.a_kind, 1)


def may_overflow(problem: Problem) -> bool:
    """Whether K may be longer than that. With pointer arrays it is known only on the device."""
    unknown = problem.grouping is Grouping.POINTER_ARRAY
    return problem.a_kind in _LARGEST_PRODUCT and (unknown or problem.k > exact_depth(problem))


def step_depth(problem: Problem, config: Config) -> int:
    """Values of K in one step of the loop. A step has one scale."""
    return problem.b_format.scale_block or config.tile_k


def slice_depth(problem: Problem, config: Config) -> int:
    unit = max(step_depth(problem, config), 32 * problem.a_kind.packing)
    return round_up(ceil_div(problem.k, config.split * config.cluster_k), unit)


def slice_count(problem: Problem, config: Config) -> int:
    """Fewer than `split` where slices of whole steps reach K's end sooner."""
    return 1 if config.split == 1 else ceil_div(problem.k, slice_depth(problem, config))


def tile_count(problem: Problem, config: Config) -> int:
    """A block's tiles, of all blocks. Where the device divides the groups, each may add one partial row of them."""
    down = ceil_div(problem.m, config.cluster_m * config.tile_m)
    across = ceil_div(problem.n, config.cluster_n * config.tile_n) * config.cluster_size
    if problem.grouping in (Grouping.ROWS, Grouping.POINTER_ARRAY):
        return (down + problem.batch) * across
    if problem.grouping is Grouping.COLUMNS:
        return down * (across + problem.batch)
    return problem.outer * problem.batch * slice_count(problem, config) * down * across
