"""A measurement, and the CSV files that hold them."""

import csv
import dataclasses
from pathlib import Path
from typing import Any, get_args


@dataclasses.dataclass(frozen=True)
class Row:
    """Times are microseconds for one call, and a speed-up above 1 means that ours is faster."""

    suite: str
    family: str
    name: str
    count: int | None = None  # batches or groups
    m: int | None = None
    n: int | None = None
    k: int | None = None
    flops: int | None = None
    clock: str = ""  # "graph": replays of a CUDA graph, each call after another kernel; "eager": calls from Python
    ours_us: float | None = None
    spread_us: float | None = None
    peer_us: float | None = None
    peer_route: str = ""
    speedup: float | None = None
    target: float | None = None  # the least speed-up that is aimed for
    c_library_recorded_us: float | None = None  # recorded earlier on the same kind of card, not in this run
    c_library_speedup: float | None = None  # with our calls back to back, as its were
    ours_peak_mib: float | None = None  # allocated by one call, its results included
    peer_peak_mib: float | None = None
    value: float | None = None  # a figure with no peer, in the unit that the name gives
    limit: float | None = None  # the most that `value` should be
    routes: str = ""  # every route's time
    note: str = ""  # why a route of the peer has no time
    error: str = ""  # why ours has none
    gpu: str = ""
    arch: str = ""
    torch: str = ""
    triton: str = ""
    cuda: str = ""
    commit: str = ""


_COLUMNS: dict[str, Any] = {field.name: (*get_args(field.type), field.type)[0] for field in dataclasses.fields(Row)}


def start_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(",".join(_COLUMNS) + "\n", encoding="utf-8")


def append_row(path: Path, row: Row) -> None:
    """Each row is on disk at once, so that a run that is cut short keeps what it measured."""
    cells = [round(cell, 3) if isinstance(cell, float) else cell for cell in dataclasses.astuple(row)]
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerow(cells)


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    return [Row(**{name: _COLUMNS[name](cell) for name, cell in line.items() if cell}) for line in lines]
