"""The configurations that a user's own tuning chose: one JSON file for each GPU and kernel path."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from ..problem import Device, Grouping, Operand, Problem
from ..vocabulary.errors import InvalidProblemError
from .config import Config

FORMAT_VERSION = 1
FOLDER_VARIABLE = "BARACUDA_TRITON_TABLES"
MOST_BYTES = 64 << 20

_CONFIG_TYPES = get_type_hints(Config)


class TableError(InvalidProblemError):
    """A tuning table cannot be read or written."""


class Table(NamedTuple):
    path: Path
    configs: dict[str, Config]  # by table_key
    document: dict[str, Any]  # everything in the file, so that saving keeps what a user added to it


_in_use: dict[str, Table] = {}  # by the file's name


def tuned_config(problem: Problem) -> tuple[Config, Path] | None:
    """The user's entry for this problem, and where it came from. Whether it can run is for the caller to check."""
    table = _in_use.get(_file_name(problem.device)) or _first_reading(problem.device)
    config = table.configs.get(table_key(problem)) if table.configs else None
    return None if config is None else (config, table.path)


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
        problem.split_f32 and "split",
        (problem.scale_a or problem.scale_b) and "scales",
        problem.scale_group and f"scale group {problem.scale_group}",
        problem.bias and "bias",
        problem.activation,
        problem.gated and "gated",
        problem.preactivation and "preactivation",
    ]
    return ", ".join(str(word) for word in words if word)


def layout_of(problem: Problem) -> str:
    """`r` or `c` for each of A, B and D. An operand that is both or neither, as a vector is, counts as in `rcr`."""

    def letter(operand: Operand, rows: int, columns: int, usual: str) -> str:
        if min(rows, columns) <= 1 or (operand.row_stride == 1) == (operand.col_stride == 1):
            return usual
        return "r" if operand.col_stride == 1 else "c"

    m, n, k = problem.m, problem.n, problem.k
    return letter(problem.a, m, k, "r") + letter(problem.b, k, n, "c") + letter(problem.d, m, problem.width, "r")


def table_path(device: Device, folder: str | os.PathLike[str] | None = None) -> Path:
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "baracuda-triton")
    folder = folder or os.environ.get(FOLDER_VARIABLE) or usual
    return Path(os.path.expanduser(folder), _file_name(device)).absolute()


def read_table(path: Path) -> Table:
    """The table at `path`, or an empty one where there is no file yet."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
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


def _first_reading(device: Device) -> Table:
    path = table_path(device)
    # Set before the warning, which a filter may turn into an exception: the next product must not fail too.
    try:
        return _in_use.setdefault(path.name, read_table(path))
    except TableError as error:
        table = _in_use.setdefault(path.name, Table(path, {}, {}))
        warnings.warn(f"{error}. Products run untuned meanwhile.", stacklevel=2)
        return table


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
    return {key: _config_in(key, entry) for key, entry in document["entries"].items()}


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
            right, wanted = value in get_args(kind), " or ".join(map(json.dumps, get_args(kind)))
        if not right:
            found = json.dumps(value) if name in fields else "missing"
            raise ValueError(f'in the entry "{key}", "{name}" is {found} and must be {wanted}')
    return Config(**fields)
