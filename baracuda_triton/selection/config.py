"""A way to run a problem: which main loop, and how the work is cut."""

from typing import Literal, NamedTuple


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

    def __str__(self) -> str:
        words = [f"{self.kernel} {self.tile_m}x{self.tile_n}x{self.tile_k}, {self.warps} warps, {self.stages} stages"]
        words += [flag for flag in ("swap", "pingpong", "pack") if getattr(self, flag)]
        return ", ".join(words + [f"split {self.split}"] * (self.split > 1))
