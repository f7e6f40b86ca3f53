"""The tiles that selection chooses among, with what each costs: the shipped tables, or a user's own calibration."""

import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backends import BACKENDS, Config
from ..problem import Device
from ..types import ArchSku
from .cost import Coefficients
from .user_tables import read_json, table_path

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "autotune_configs"

Tiles = dict[Config, Coefficients]

_LAST_RESORT_US = 1e9


@functools.cache
def shipped_tiles(arch: ArchSku, family: str) -> Tiles:
    tiles = json.loads((SHIPPED / f"{arch}.json").read_bytes())["families"][family]
    return {Config.parse(text): Coefficients(*values) for text, values in tiles.items()}


def calibration_path(device: Device, folder: Any = None) -> Path:
    return table_path(device, folder).with_suffix(".calibration.json")


@functools.cache
def calibration_of(device: Device) -> dict[str, Tiles]:
    """The user's own, by family. It holds no shapes."""
    path = calibration_path(device)
    try:
        return _families_in(read_json(path))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(f"the calibration {path} is passed over: {error}. Calibrate again, or remove it.", stacklevel=2)
        return {}


def tiles_for(device: Device, arch: ArchSku, family: str, calibrated: bool) -> tuple[Tiles, str]:
    """With where they come from. Shipped tiles stand in for whatever a calibration's cannot run."""
    shipped = shipped_tiles(arch, family)
    if not (own := calibrated and arch is device.arch and calibration_of(device).get(family)):
        return shipped, f"the shipped {arch} table"
    spare = {tile: x._replace(start=_LAST_RESORT_US) for tile, x in shipped.items() if tile.kernel == "pointer"}
    return spare | own, f"the calibration in {calibration_path(device)}"


def table_text(measured: str, families: Mapping[str, Tiles]) -> str:
    """JSON, with one line for each tile."""

    def family_text(name: str, tiles: Tiles) -> str:
        lines = ",\n".join(f'      "{tile}": {json.dumps(values)}' for tile, values in tiles.items())
        return f'    "{name}": {{\n{lines}\n    }}'

    heading = {"format": FORMAT_VERSION, "measured": measured, "coefficients": Coefficients._fields}
    above = "".join(f'  "{name}": {json.dumps(value)},\n' for name, value in heading.items())
    return f'{{\n{above}  "families": {{\n' + ",\n".join(map(family_text, families, families.values())) + "\n  }\n}\n"


def _families_in(document: Any) -> dict[str, Tiles]:
    if not isinstance(document, dict) or document.get("format") != FORMAT_VERSION:
        raise ValueError(f'it must be a JSON object with "format": {FORMAT_VERSION}')
    families = document.get("families")
    if document.get("coefficients") != list(Coefficients._fields):
        raise ValueError(f'its "coefficients" must be {", ".join(Coefficients._fields)}')
    if not isinstance(families, dict) or not all(isinstance(tiles, dict) for tiles in families.values()):
        raise ValueError('its "families" must be an object of objects')
    return {name: dict(map(_tile_in, tiles, tiles.values())) for name, tiles in families.items()}


def _tile_in(text: str, values: Any) -> tuple[Config, Coefficients]:
    try:
        tile = Config.parse(text)
    except ValueError:
        tile = None
    if tile is None or str(tile) != text or tile.kernel not in BACKENDS or 0 in (*tile[1:6], tile.cluster_size):
        raise ValueError(f'"{text}" is not a tile')
    numbers = isinstance(values, list) and all(type(x) in (int, float) and 0 <= x < _LAST_RESORT_US for x in values)
    if not numbers or len(values) != len(Coefficients._fields):
        raise ValueError(f'"{text}" must have {len(Coefficients._fields)} numbers from 0 to {_LAST_RESORT_US:g}')
    return tile, Coefficients(*values)
