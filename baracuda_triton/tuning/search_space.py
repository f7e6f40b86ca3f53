"""The tiles that calibration tries for each family. The shipped tables keep the few that earn their place."""

import functools

from ..selection import Config
from ..selection.cost import Rates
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
    (128, 192, 128, 8, 4, "pingpong"),
    (256, 192, 128, 8, 3, ""),
    (160, 256, 128, 8, 3, "swap"),
    (128, 128, 128, 8, 6, "pingpong"),
    (64, 256, 128, 8, 4, "pingpong"),
]
# These hold at most 64 sums a thread, which leaves room to promote them.
_TMA_MEDIUM: list[Tile] = [
    (128, 192, 128, 8, 4, ""),
    (192, 128, 128, 8, 4, "swap"),
    (176, 128, 128, 8, 4, "swap"),
    (128, 160, 128, 8, 4, ""),
    (160, 128, 128, 8, 4, "swap"),
    (128, 96, 128, 8, 6, ""),
    (96, 128, 128, 8, 6, "swap"),
    (128, 48, 256, 8, 4, ""),
    (128, 32, 256, 8, 5, ""),
    (64, 128, 256, 8, 4, "swap"),
    (48, 128, 256, 8, 4, "swap"),
    (64, 96, 128, 4, 4, ""),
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
    (16, 64, 256, 4, 10, "swap"),
    (16, 128, 128, 8, 8, "swap"),
]
_TMA_FEW: list[Tile] = [
    (128, 256, 128, 8, 4, ""),
    (128, 192, 128, 8, 4, ""),
    (128, 128, 128, 8, 6, ""),
    (64, 64, 128, 4, 6, ""),
]
_TMA_F32: list[Tile] = [
    (256, 64, 64, 8, 6, ""),
    (128, 64, 64, 4, 4, ""),
    (64, 128, 64, 4, 4, ""),
    (128, 64, 64, 8, 6, ""),
    (64, 64, 64, 4, 6, ""),
    (64, 32, 128, 4, 4, ""),
    (32, 64, 128, 4, 4, ""),
    (32, 32, 128, 4, 6, ""),
    (16, 64, 128, 4, 6, ""),
    (16, 128, 128, 4, 4, ""),
]
_TMA_WEIGHTS: list[Tile] = [  # bytes of the activations
    (256, 128, 128, 8, 5, "swap"),
    (192, 128, 128, 8, 5, "swap"),
    (128, 128, 128, 8, 8, "swap"),
    (128, 128, 256, 8, 4, "swap"),
    (96, 128, 256, 8, 4, "swap"),
    (64, 128, 256, 8, 6, "swap"),
    (64, 64, 256, 4, 4, "swap"),
    (48, 64, 256, 4, 4, "swap"),
    (32, 64, 256, 4, 6, "swap"),
    (16, 64, 256, 4, 8, "swap"),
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
    (16, 128, 128, 4, 3, "swap"),
    (64, 64, 64, 4, 2, ""),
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
    (128, 64, 128, 4, 3, "swap"),
    (64, 64, 64, 4, 3, "swap"),
    (64, 32, 128, 4, 3, "swap"),
    (32, 64, 128, 4, 3, "swap"),
    (16, 64, 128, 2, 3, "swap"),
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
    (8, 32, 512, 2, 4, "swap"),
    (16, 16, 512, 1, 4, "swap"),
    (8, 128, 512, 4, 4, "swap"),
]


# Multiply-adds that an SM does in a microsecond, and the bits that each value takes on its way there.
_PEAKS = {
    "16-bit": (3.4e6, 16),
    "int8": (6.8e6, 8),
    "tf32": (1.7e6, 32),
    "fp8": (6e6, 8),
    "int4": (6.8e6, 8),
    "1-bit": (2e7, 1),
    "f32": (1.8e5, 32),
    "split f32": (5e5, 96),
    "f64": (2.1e5, 64),
    "8-bit weights": (3e6, 16),
    "4-bit weights": (3e6, 16),
}


@functools.cache
def search_space(arch: ArchSku) -> dict[str, list[Config]]:
    hopper = arch is ArchSku.SM90A
    tma = _TMA_LARGE + _TMA_MEDIUM + _TMA_THIN if hopper else []
    few_tma = _TMA_FEW if hopper else []
    thin = _POINTER_MEDIUM + _POINTER_SMALL
    # On Hopper a large pointer tile only stands in where TMA cannot read the operands.
    pointer = (_POINTER_LARGE[3:4] if hopper else _POINTER_LARGE) + thin
    promoted = _POINTER_LARGE[4:7] + thin
    weights = _configs("tma", _TMA_WEIGHTS if hopper else [], 16) + _configs("pointer", _WEIGHTS, 16)
    return {
        "16-bit": _configs("tma", tma, 16) + _configs("pointer", pointer + _GEMV[::2], 16),
        "int8": _configs("tma", tma, 8) + _configs("pointer", pointer, 8),
        "tf32": _configs("tma", tma, 32) + _configs("pointer", pointer[:-1] + _GEMV, 32),
        "fp8": _configs("tma", [tile for tile in tma if tile not in _TMA_LARGE], 8, 128)
        + _configs("pointer", promoted, 8, 128),
        "int4": _configs("tma", few_tma, 8) + _configs("pointer", _POINTER_LARGE[2:3] + thin[:8], 4),
        "1-bit": _configs("pointer", _POINTER_LARGE[5:7] + thin[:8:2], 1),
        "f32": _configs("tma", _TMA_F32 if hopper else [], 32) + _configs("pointer", _F32 + _GEMV, 32),
        "split f32": _configs("tma", few_tma[1:], 16)
        + [config._replace(pack=True) for config in _configs("pointer", _POINTER_LARGE[4:5] + thin[:1], 16)]
        + _configs("pointer", [_F32[5], *_F32[-3:], *_GEMV], 32),
        "f64": _configs("pointer", _F64 + _GEMV, 64),
        "8-bit weights": weights,
        "4-bit weights": weights,
    }


def fallbacks(family: str, arch: ArchSku) -> list[Config]:
    """Tiles that a table keeps whatever they measure: between them they run any problem, on the smallest card too."""
    pointer = [tile for tile in search_space(arch)[family] if tile.kernel == "pointer" and not tile.pack]
    shapes = [(128, 128), (32, 32)]
    if family in ("int8", "fp8") and arch is ArchSku.SM90A:
        shapes += [(16, 64), (32, 128)]  # TMA would need a copy of a row-major B, which few rows cannot repay
    return [
        min(pointer, key=lambda tile: (abs(tile.tile_m - m) + abs(tile.tile_n - n), tile.tile_k)) for m, n in shapes
    ]


def prior_rates(family: str, tile: Config) -> Rates:
    """A guess from Hopper's data sheet: it prunes hopeless configs, and steadies rates that few samples touch."""
    products, bits = _PEAKS[family]
    if family == "split f32" and tile.kernel == "pointer" and not tile.pack:
        products, bits = _PEAKS["f32"]
    area = tile.tile_m * tile.tile_n
    multiply = area * tile.tile_k / products * (1.5 if tile.kernel == "pointer" and products > 1e6 else 1)
    fetch = (tile.tile_m + tile.tile_n) * tile.tile_k * bits / 8 / 90e3
    step, store = max(multiply, fetch), 0.05 + area / 40e3
    rates = Rates(
        start=1.6 if tile.kernel == "tma" else 1.4,
        late=0.4,
        step=0.8 * step,
        crowding=0.25 * step,
        lone_step=max(0.8 * step, 0.15),
        cold=0.3,
        tile=store / 2,
        lone_tile=0.2 + store / 2,
        epilogue=area / 20e3,
        hiding=0.1,
        megabyte=0.35,
        reread=0.03,
        outside=(fetch / step) ** 4 if tile.kernel == "tma" else 0.05,
        misfit=1.5,
    )
    return Rates(*(float(f"{rate:.3g}") for rate in rates))


def _configs(kernel: str, tiles: list[Tile], bits: int, deepest: int = 4096) -> list[Config]:
    texts = (
        f"{kernel} {m}x{n}x{min(8 * depth // bits, deepest)}, {warps} warps, {stages} stages, {flags}"
        for m, n, depth, warps, stages, flags in tiles
    )
    return list(dict.fromkeys(map(Config.parse, texts)))
