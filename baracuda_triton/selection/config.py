"""A way to run a problem: which main loop, and how the work is cut."""

import re
from typing import Any, Literal, NamedTuple

_FLAGS = ("swap", "pingpong", "pack")


class Config(NamedTuple):
    kernel: Literal["pointer", "tma"]
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    swap: bool = False  # multiply as D^T = B^T A^T, so that N is the tensor core's tall side
    pingpong: bool = False  # two warp groups take turns on whole tiles, hiding each other's epilogue
    split: int = 1  # slices of K, summed in order by a second kernel
    pack: bool = False  # first copy any operand that the main loop cannot read at full speed

    @property
    def sides(self) -> tuple[int, int]:
        """The tile as the instruction sees it: (tall, wide)."""
        return (self.tile_n, self.tile_m) if self.swap else (self.tile_m, self.tile_n)

    def __str__(self) -> str:
        words = [f"{self.kernel} {self.tile_m}x{self.tile_n}x{self.tile_k}, {self.warps} warps, {self.stages} stages"]
        words += [flag for flag in _FLAGS if getattr(self, flag)]
        return ", ".join(words + [f"split {self.split}"] * (self.split > 1))

    @classmethod
    def parse(cls, text: str) -> "Config":
        """The inverse of `str`."""
        kernel: Any = text.partition(" ")[0]
        tile_m, tile_n, tile_k, warps, stages, *split = map(int, re.findall(r"\d+", text))
        flags = (flag in text for flag in _FLAGS)
        return cls(
            kernel,
            tile_m,
            tile_n,
            tile_k,
            warps,
            stages,
            **dict(zip(_FLAGS, flags, strict=True)),
            split=max(split, default=1),
        )
