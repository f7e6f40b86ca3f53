"""The tiles that calibration tries for each family. The shipped tables keep the few that earn their place."""

from ..selection import Config
from ..vocabulary.kinds import ArchSku

# (tile_m, tile_n, bytes of K, warps, stages, flags). In bytes, one list serves every size of element.
Tile = tuple[int, int, int, int, int, str]

_TMA_LARGE: list[Tile] = [
    (128, 256, 128, 8, 4, ""),
    (256, 128, 128, 8, 4, "swap"),
    (128, 224, 128, 8, 4, ""),
    (224, 128, 128, 8, 4, "swap"),
    (128, 208, 128, 8, 4, ""),
    (208, 128, 128, 8, 4, "swap"),
    (64, 192, 128, 8, 4, "pingpong"),
    (128, 128, 128, 8, 5, "pingpong"),
    (64, 256, 128, 8, 4, "pingpong"),
]
# These hold at most 64 sums a thread, which leaves room to promote them.
_TMA_MEDIUM: list[Tile] = [
    (128, 192, 128, 8, 4, ""),
    (192, 128, 128, 8, 4, "swap"),
    (128, 160, 128, 8, 4, ""),
    (160, 128, 128, 8, 4, "swap"),
    (128, 96, 128, 8, 6, ""),
    (96, 128, 128, 8, 6, "swap"),
    (128, 64, 256, 8, 4, ""),
    (128, 48, 256, 8, 4, ""),
    (128, 32, 256, 8, 5, ""),
    (64, 128, 256, 8, 4, "swap"),
    (48, 128, 256, 8, 4, "swap"),
    (64, 96, 128, 4, 4, ""),
    (128, 192, 128, 12, 4, "swap"),
    (128, 128, 128, 8, 6, ""),
    (64, 128, 128, 8, 8, "pingpong"),
    (128, 64, 128, 8, 8, ""),
    (64, 128, 128, 4, 4, ""),
    (64, 64, 128, 4, 6, ""),
]
_TMA_THIN: list[Tile] = [
    (64, 64, 256, 4, 6, ""),
    (64, 48, 256, 4, 6, ""),
    (64, 32, 256, 4, 4, ""),
    (64, 16, 256, 4, 5, ""),
    (32, 128, 256, 8, 5, "swap"),
    (32, 64, 256, 4, 4, "swap"),
    (16, 64, 256, 4, 5, "swap"),
    (16, 64, 128, 4, 8, "swap"),
]
_POINTER_LARGE: list[Tile] = [
    (128, 256, 128, 8, 3, ""),
    (256, 128, 64, 8, 4, ""),
    (128, 128, 64, 4, 4, ""),
    (128, 128, 128, 4, 3, ""),
    (128, 128, 64, 8, 4, ""),
    (128, 64, 128, 4, 3, ""),
    (64, 128, 128, 4, 4, ""),
    (64, 256, 64, 4, 4, ""),
]
_POINTER_MEDIUM: list[Tile] = [
    (64, 64, 128, 4, 4, ""),
    (64, 32, 256, 4, 4, ""),
    (32, 64, 256, 4, 4, "swap"),
    (32, 128, 128, 4, 4, "swap"),
]
_POINTER_SMALL: list[Tile] = [
    (32, 32, 256, 4, 4, ""),
    (32, 16, 512, 2, 4, ""),
    (16, 64, 256, 4, 4, "swap"),
    (16, 32, 512, 2, 4, "swap"),
    (16, 16, 512, 1, 5, "swap"),
    (32, 32, 64, 1, 2, ""),
    (16, 16, 32, 1, 2, ""),
]
_GEMV: list[Tile] = [
    (1, 8, 1024, 4, 3, "swap"),
    (1, 64, 128, 4, 3, "swap"),
    (8, 1, 1024, 4, 3, ""),
    (64, 1, 128, 4, 3, ""),
]
_F32: list[Tile] = [
    (128, 128, 64, 8, 3, ""),
    (128, 128, 64, 4, 3, ""),
    (128, 64, 64, 4, 3, ""),
    (64, 128, 64, 4, 3, ""),
    (64, 128, 128, 4, 3, ""),
    (64, 64, 64, 4, 3, ""),
    (64, 64, 64, 2, 3, ""),
    (32, 64, 128, 4, 3, ""),
    (64, 32, 128, 4, 3, "swap"),
    (32, 32, 128, 4, 3, ""),
    (8, 64, 128, 2, 3, "swap"),
    (16, 16, 64, 1, 2, ""),
]
_F64: list[Tile] = [
    (128, 128, 128, 8, 3, ""),
    (128, 64, 256, 4, 3, ""),
    (128, 64, 128, 4, 4, ""),
    (64, 128, 128, 4, 4, ""),
    (64, 64, 128, 4, 3, ""),
    (64, 32, 256, 4, 4, ""),
    (32, 32, 256, 4, 3, ""),
    (16, 32, 512, 2, 3, "swap"),
    (16, 16, 128, 1, 2, ""),
]
_WEIGHTS: list[Tile] = [  # bytes of the activations
    (128, 256, 128, 8, 3, "swap"),
    (128, 128, 128, 8, 4, "swap"),
    (64, 128, 256, 4, 3, "swap"),
    (32, 64, 256, 4, 4, "swap"),
    (16, 128, 256, 4, 4, "swap"),
    (16, 64, 256, 4, 5, "swap"),
    (16, 64, 512, 4, 4, "swap"),
    (16, 32, 512, 2, 4, "swap"),
    (8, 64, 512, 4, 4, "swap"),
    (8, 64, 1024, 4, 3, "swap"),
    (16, 64, 1024, 4, 3, "swap"),
    (8, 32, 1024, 2, 3, "swap"),
    (8, 128, 512, 4, 4, "swap"),
]


_FEW_TMA: list[list[Tile]] = [[], [(128, 256, 128, 8, 4, ""), (128, 192, 128, 8, 4, ""), (128, 128, 128, 8, 6, ""), (64, 64, 128, 4, 6, "")]]


def search_space(arch: ArchSku) -> dict[str, list[Config]]:
    hopper = arch is ArchSku.SM90A
    tma = _TMA_LARGE + _TMA_MEDIUM + _TMA_THIN if hopper else []
    thin = _POINTER_MEDIUM + _POINTER_SMALL
    # On Hopper a large pointer tile only stands in where TMA cannot read the operands.
    pointer = (_POINTER_LARGE[3:4] if hopper else _POINTER_LARGE) + thin
    promoted = _POINTER_LARGE[4:7] + thin
    return {
        "16-bit": _configs("tma", tma, 16) + _configs("pointer", pointer + _GEMV, 16),
        "int8": _configs("tma", tma, 8) + _configs("pointer", pointer, 8),
        "tf32": _configs("tma", tma, 32) + _configs("pointer", pointer[:-1] + _GEMV, 32),
        "fp8": _configs("tma", [tile for tile in tma if tile not in _TMA_LARGE], 8, 128)
        + _configs("pointer", promoted, 8, 128),
        "int4": _configs("tma", _FEW_TMA[hopper], 8)
        + _configs("pointer", pointer[-11::2] + _POINTER_LARGE[2:3], 4),
        "1-bit": _configs("pointer", _POINTER_LARGE[4:6] + thin[::2], 1),
        "f32": _configs("pointer", _F32 + _GEMV, 32),
        "split f32": _configs("tma", _FEW_TMA[hopper][1:], 16)
        + [config._replace(pack=True) for config in _configs("pointer", _POINTER_LARGE[4:5] + thin[:1], 16)]
        + _configs("pointer", _F32[5::4] + _F32[-1:] + _GEMV, 32),
        "f64": _configs("pointer", _F64 + _GEMV, 64),
        "8-bit weights": _configs("pointer", _WEIGHTS, 16),
        "4-bit weights": _configs("pointer", _WEIGHTS, 16),
    }


def _configs(kernel: str, tiles: list[Tile], bits: int, deepest: int = 4096) -> list[Config]:
    texts = (
        f"{kernel} {m}x{n}x{min(8 * depth // bits, deepest)}, {warps} warps, {stages} stages, {flags}"
        for m, n, depth, warps, stages, flags in tiles
    )
    return list(dict.fromkeys(map(Config.parse, texts)))
