"""Shape lists: CSV files with a column for each field of `Shape`, as typed by hand or saved by a spreadsheet."""

import csv
import dataclasses
import difflib
import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..vocabulary.errors import BaracudaError, InvalidProblemError
from .shapes import CHOICES, OPTIONS, SMALLEST, Shape

_MOST_BYTES = 16 << 20
_SIZES = ("m", "n", "k")
_COLUMNS = tuple(field.name for field in dataclasses.fields(Shape))
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)


def read_shapes(path: str | os.PathLike[str]) -> list[Shape]:
    """The distinct shapes in a file, in order. An empty cell, or a missing column, means the field's default."""
    lines = _lines_of(path)
    start, delimiter = _find_header(path, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    shapes = []
    try:
        header = _header(path, next(rows))
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# ") and list(map(_column, cells)) != header:
                shapes.append(_shape(header, cells, delimiter))
    except (BaracudaError, csv.Error) as error:
        raise InvalidProblemError(f"{path}, line {start + rows.line_num}: {error}") from None
    if not shapes:
        raise InvalidProblemError(f"{path} has no shapes below its header")
    return list(dict.fromkeys(shapes))


def write_shapes(path: str | os.PathLike[str], shapes: Iterable[Shape]) -> None:
    """Write the distinct shapes, with only the columns that they need."""
    shapes = list(dict.fromkeys(shapes))
    needed = [field.name for field in OPTIONS if any(getattr(shape, field.name) != field.default for shape in shapes)]
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys([*_SIZES, "dtype", *needed])), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(map(dataclasses.asdict, shapes))


def _lines_of(path: str | os.PathLike[str]) -> list[str]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InvalidProblemError(f"cannot read the shape list {path}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise InvalidProblemError(f"{path} is larger than {_MOST_BYTES >> 20} MiB, the limit for a shape list")
    # Every value is ASCII, so what does not decode is either in a remark or is refused with its cell.
    return data.decode(json.detect_encoding(data), errors="replace").splitlines(keepends=True)


def _find_header(path: str | os.PathLike[str], lines: list[str]) -> tuple[int, str]:
    """The first line that names m, n and k, and what separates them. Titles and remarks may stand above it."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            if not line.startswith("# ") and set(_SIZES) <= set(map(_column, line.split(delimiter))):
                return index, delimiter
    raise InvalidProblemError(f"{path} is not a shape list: it must be a CSV file with columns called m, n and k")


def _column(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.replace('"', "").strip().lower())


def _header(path: str | os.PathLike[str], titles: list[str]) -> list[str]:
    header = list(map(_column, titles))
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise InvalidProblemError(f"there are {header.count(name)} columns called {name}")
    others = [name for name in header if name and name not in _COLUMNS]
    for name in others:
        for meant in difflib.get_close_matches(name, _COLUMNS, n=1, cutoff=0.8):
            raise InvalidProblemError(f"there is no field called {name}: rename that column, to {meant} if it is that")
    if others:
        warnings.warn(f"{path}: ignoring columns that are not fields of a shape: {', '.join(others)}", stacklevel=3)
    return header


def _shape(header: list[str], cells: list[str], delimiter: str) -> Shape:
    if any(cells[len(header) :]):
        raise InvalidProblemError(f"it has {len(cells)} cells, and the header has {len(header)}")
    given = {name: text for name, text in zip(header, cells, strict=False) if name in _COLUMNS and text}
    for name in _SIZES:
        if name not in given:
            raise InvalidProblemError(f"{name} is missing")
    return Shape(**{name: _value(name, text, delimiter) for name, text in given.items()})


def _value(name: str, text: str, delimiter: str) -> Any:
    if name in CHOICES:
        return text
    if name in SMALLEST:
        return _whole_number(name, text, delimiter)
    if text.lower() not in _TRUTH:
        raise InvalidProblemError(f"{name} is {text!r} and must be true or false, yes or no, or 1 or 0")
    return _TRUTH[text.lower()]


def _whole_number(name: str, text: str, delimiter: str) -> int:
    """4096, 4096.00 and 4,096 can each mean only one whole number; 4.000 can mean two."""
    decimal_marks = "." if delimiter == "," else ".,"
    readings = set()
    if match := re.fullmatch(rf"\+?(\d{{1,20}})(?:[{decimal_marks}]0+)?", text):
        readings.add(int(match[1]))
    if match := re.fullmatch(r"([1-9]\d{0,2}([,.'\s\u2019])\d{3}(?:\2\d{3}){0,4})(?:(?!\2)[.,]0+)?", text):
        readings.add(int(match[1].replace(match[2], "")))
    if len(readings) != 1:
        fault = f"could be {min(readings)} or {max(readings)}" if readings else "is not a whole number"
        raise InvalidProblemError(f"{name} is {text!r}, which {fault}: write it in plain digits, as in 4096")
    return readings.pop()
