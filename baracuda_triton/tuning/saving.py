"""Changing a user table so that neither an interrupt nor another tuner loses anything."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..problem import Device
from ..selection.user_tables import FORMAT_VERSION, Table, TableError, read_table

Entry = Mapping[str, Any]

_LOCK_WAIT_S = 60


def open_for_saving(path: Path) -> Table:
    """The table as it is now. Raises `TableError` if `save_entry` would, so that no measurement is wasted."""
    with _locked(path) as draft:
        draft.touch()
        return read_table(path)


def save_entry(path: Path, device: Device, key: str, entry: Entry | None) -> Table:
    """Set one entry, or remove it if `entry` is None, keeping all else that the file holds by now."""
    with _locked(path) as draft:
        table = read_table(path)
        entries = dict(table.document.get("entries", {}))
        if entry is not None:
            entries[key] = entry
        elif entries.pop(key, None) is None:
            return table
        heading = {"format": FORMAT_VERSION, "gpu": device.name, "kernels": str(device.arch)} | table.document
        with draft.open("w", encoding="utf-8") as file:
            file.write(_one_entry_a_line(heading, entries))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path.resolve())
        return read_table(path)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Hold the table's lock, and yield a name beside it for its next version. A link to a table stays a link."""
    import filelock  # it takes a while to import, and products never need it

    try:
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock", timeout=_LOCK_WAIT_S):
            draft = Path(f"{target}.draft")
            try:
                yield draft
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise TableError(f"cannot write the tuning table {path}: {error}") from None


def _one_entry_a_line(heading: Mapping[str, Any], entries: Mapping[str, Entry]) -> str:
    def member(name: str, value: Any) -> str:
        return f"{json.dumps(name)}: {json.dumps(value)}"

    above = "".join(f"  {member(name, value)},\n" for name, value in heading.items() if name != "entries")
    below = ",\n".join(f"    {member(key, entries[key])}" for key in sorted(entries))
    return f'{{\n{above}  "entries": {{\n{below}\n  }}\n}}\n'
