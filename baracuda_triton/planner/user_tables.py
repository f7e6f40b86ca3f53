"""The configs that a user's own tuning chose: one JSON file for each GPU and kernel path, saved so that neither an
interrupt nor another tuner loses anything."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from ..backends import BACKENDS, Config
from ..errors import InvalidProblemError
from ..problem import Device, Grouping, Layout, Problem

FORMAT_VERSION = 2
FOLDER_VARIABLE = "BARACUDA_TRITON_TABLES"
MOST_BYTES = 64 << 20

_CONFIG_TYPES = get_type_hints(Config)
Entry = Mapping[str, Any]

_LOCK_WAIT_S = 60


class TableError(InvalidProblemError):
    """A tuning table cannot be read or written."""


@dataclasses.dataclass(frozen=True)
class Table:
    path: Path
    configs: dict[str, Config]  # by table_key
    document: dict[str, Any]  # everything in the file, so that saving keeps what a user added to it

    @functools.cached_property
    def sizes(self) -> set[int]:
        found = (re.search(r"(\d{1,10})x(\d{1,10})x(\d{1,10})", key) for key in self.configs)
        return {int(size) for sizes in found if sizes for size in sizes.groups()}


_in_use: dict[str, Table] = {}  # by the file's name


def tuned_config(problem: Problem) -> tuple[Config, Path] | None:
    """The user's entry for this problem, and where it came from. Whether it can run is for the caller to check."""
    table = _table_of(problem.device)
    config = table.configs.get(table_key(problem)) if table.configs else None
    return None if config is None else (config, table.path)


def tuned_sizes(device: Device) -> set[int]:
    """Every M, N and K that has an entry."""
    return _table_of(device).sizes


def warn_of_entry(path: Path, problem: Problem, fault: object) -> None:
    warnings.warn(f'the entry "{table_key(problem)}" in {path} is passed over: {fault}', stacklevel=2)


def table_key(problem: Problem) -> str:
    """What a table calls a problem. These words are part of the file format.

    Leading dimensions, alignment and C are left out: a workspace is sized before they are known.
    """
    count = problem.outer * problem.batch
    words = [
        f"{problem.a_kind} x {problem.b_kind} -> {str(problem.d.dtype).removeprefix('torch.')}",
        f"{problem.m}x{problem.n}x{problem.k}",
        layout_of(problem),
        problem.grouping is Grouping.NONE and count > 1 and f"batch {count}",
        problem.grouping is not Grouping.NONE and f"{count} groups by {problem.grouping}",
        problem.split_f32,
        (problem.scale_a or problem.scale_b) and "scales",
        problem.b_format.scale_block and f"scale group {problem.b_format.scale_block}",
        problem.bias and "bias",
        problem.activation,
        problem.gated and "gated",
        problem.preactivation and "preactivation",
        problem.derivative and f"{problem.derivative} derivative",
    ]
    return ", ".join(str(word) for word in words if word)


def layout_of(problem: Problem) -> str:
    """`r` or `c` for each of A, B and D. An operand that is both or neither, as a vector is, counts as in `rcr`."""

    def letter(operand: Layout, rows: int, columns: int, usual: str) -> str:
        if min(rows, columns) <= 1 or (operand.row_stride == 1) == (operand.col_stride == 1):
            return usual
        return "r" if operand.col_stride == 1 else "c"

    m, n, k = problem.m, problem.n, problem.k
    return letter(problem.a, m, k, "r") + letter(problem.b, k, n, "c") + letter(problem.d, m, problem.width, "r")


def table_path(device: Device, folder: str | os.PathLike[str] | None = None) -> Path:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "baracuda-triton")
    folder = folder or os.environ.get(FOLDER_VARIABLE) or usual
    return Path(os.path.expanduser(folder), _file_name(device)).absolute()


def read_json(path: Path) -> Any:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def read_table(path: Path) -> Table:
    """The table at `path`, or an empty one where there is no file yet."""
    try:
        document = read_json(path)
        return Table(path, _configs_in(document), document)
    except (FileNotFoundError, NotADirectoryError):
        return Table(path, {}, {})
    except (OSError, ValueError, RecursionError) as error:
        raise TableError(
            f"cannot use the tuning table {path}: {error}. It is left as it is: mend or move it, "
            f"or name another folder in {FOLDER_VARIABLE}"
        ) from None


def use_table(table: Table) -> None:
    """Select from this table in place of the one read before. Plans made from that one must then be forgotten."""
    _in_use[table.path.name] = table


def _table_of(device: Device) -> Table:
    if table := _in_use.get(_file_name(device)):
        return table
    path = table_path(device)
    # Set before the warning, which a filter may turn into an exception: the next product must not fail too.
    try:
        return _in_use.setdefault(path.name, read_table(path))
    except TableError as error:
        table = _in_use.setdefault(path.name, Table(path, {}, {}))
        warnings.warn(f"{error}. Products run untuned meanwhile.", stacklevel=2)
        return table


@functools.cache
def _file_name(device: Device) -> str:
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', device.name)}.{device.arch}.json"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f'"{name}" is given twice')
        found[name] = value
    return found


def _configs_in(document: Any) -> dict[str, Config]:
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f'it must be a JSON object with "format": {FORMAT_VERSION}')
    if version > FORMAT_VERSION:
        raise ValueError(f"a newer baracuda-triton wrote it, in format {version}; this one reads {FORMAT_VERSION}")
    if not isinstance(document.get("entries"), dict):
        raise ValueError('it has no object called "entries"')
    configs = {key: _config_in(key, entry) for key, entry in document["entries"].items()}
    # Format 1 has no clusters, and its TMA tiles cut split f32 into parts whatever `pack` says.
    for key in configs if version == 1 else ():
        if configs[key].kernel == "tma" and "split" in key.split(", "):
            configs[key], document["entries"][key]["config"]["pack"] = configs[key]._replace(pack=True), True
    return configs


def _config_in(key: str, entry: Any) -> Config:
    fields = entry.get("config") if isinstance(entry, dict) else None
    if not isinstance(fields, dict):
        raise ValueError(f'the entry "{key}" has no object called "config"')
    if unknown := sorted(fields.keys() - _CONFIG_TYPES.keys()):
        raise ValueError(f'the entry "{key}" has "{unknown[0]}", which is not one of {", ".join(_CONFIG_TYPES)}')
    fields = Config._field_defaults | fields
    for name, kind in _CONFIG_TYPES.items():
        value = fields.get(name)
        if kind is bool:
            right, wanted = type(value) is bool, "true or false"
        elif kind is int:
            right, wanted = type(value) is int and 0 < value < 2**16, "a whole number from 1 to 65535"
        else:
            right, wanted = value in list(BACKENDS), " or ".join(map(json.dumps, sorted(BACKENDS)))
        if not right:
            found = json.dumps(value) if name in fields else "missing"
            raise ValueError(f'in the entry "{key}", "{name}" is {found} and must be {wanted}')
    return Config(**fields)


def open_for_saving(path: Path) -> Table:
    """The table as it is now. Raises `TableError` if `save_entry` would, so that no measurement is wasted."""
    check_writable(path)
    return read_table(path)


def check_writable(path: Path) -> None:
    with _locked(path) as draft:
        draft.touch()


def save_text(path: Path, text: str) -> None:
    with _locked(path) as draft:
        _replace(path, draft, text)


def _replace(path: Path, draft: Path, text: str) -> None:
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path.resolve())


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
        heading["format"] = FORMAT_VERSION
        _replace(path, draft, _one_entry_a_line(heading, entries))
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
