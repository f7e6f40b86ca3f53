"""Shape lists: CSV files with a column for each field of `Shape`, as typed by hand or saved by a spreadsheet."""

import csv
import dataclasses
import difflib
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import BaracudaError, InvalidProblemError
from .shapes import CHOICES, OPTIONS, SMALLEST, Shape

_MOST_BYTES = 16 << 20
_SIZES = ("m", "n", "k")
_COLUMNS = tuple(field.name for field in dataclasses.fields(Shape))
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)

# Patterns for the words of a title that is no field. `_remedy` tries them in this order: batch_time is a remark,
# batch_count changes the product, and call_count is a label.
_REMARKS = r"^note|(notes?|comments?|\w*time|latency|[mnuµμ]s|[mu]?sec(ond)?s?|[gt]?flops?( s)?|speedup)$"
_REMEDIES = {
    r"ld[a-e]|strides?\w?|align\w*|alpha|spars\w+": "a list cannot say this, so use a recording or delete the column",
    r"trans(pose[ds]?)?\w?|[ab] t|(t|op) ?[ab]|\w*major|layouts?": (
        "write a column layout with r or c for row- or column-major A (m x k), B (k x n) and D, as in rcr; "
        "BLAS's and DeepBench's transposes NN, NT, TN and TT are ccc, crc, rcc and rrc"
    ),
    r"\w*dtypes?|(\w|in|out|input|output|data|compute|weights?) ?type|prec(ision)?|w?bits|quant(i[sz]\w+)?": (
        "write types such as f16, s8 or e4m3 in dtype (A), b_dtype (B, the weights) and out_dtype"
    ),
    r"^b$|bs|bsz|\w*batch\w*|(gemm|matrix|problem) count": "write the number of equal products in one call as batch",
    r"\w*(group|expert)(s|size|count)?": "write a number of experts as groups, a quantisation group as scale_group",
    r"\w*bias|act|activations?|epilogue|gated|\w*scal(es?|ed|ing)\w?|beta|residual": (
        "write true or false in bias, gated, scales or c (a beta other than 0), and a name such as gelu in activation"
    ),
}
_LABELS = (
    r"^unnamed 0$|(\w*name|id|model|network|layer|module|label|tag|note|comment|remark|description|source|set|suite"
    r"|family|case|index|idx|no|row|rank|step|seed|date|year|version|commit|cuda|gpu|device|arch|cu|count|n?call"
    r"|freq(uency)?|occurrence|invocation|repeat|rep|iter(ation)?|run|\w*time|latency|[mnuµμ]s|duration|cycle|mean|avg"
    r"|median|[gt]?flop|top|throughput|bandwidth|bw|memory|param|byte|[kmgt]i?bp?|percent|pct|share|priority|err(or)?"
    r"|status|ok|passed|kernel|tile|warp|stage|split ?k)s?"
)
# Cells that give away a column whose title says nothing: whole numbers, flags, transposes, types and epilogues.
_SETTINGS = (
    r"^(\d+( 0+)?|true|false|yes|y|on|off|[ntrc]{1,3})$|(bf|fp?|tf|[isu]|u?int|b?float)(4|8|16|32|64)|half|float|double"
    r"|e\dm\d\w*|w\d+a\d+|[rc]{3}|(re|ge|si|swig|geg)lu|bias|batched|bmm|grouped|transposed?|(row|col\w*) ?major"
    r"|\d+ ?bits?|per (tensor|token|channel)"
)


def read_shapes(path: str | os.PathLike[str]) -> list[Shape]:
    """The distinct shapes in a file, in order. An empty cell, or a missing column, means the field's default."""
    shapes, ignored = _read(path)
    if not shapes:
        raise InvalidProblemError(f"{path} has no shapes below its header")
    if ignored:
        warnings.warn(f"{path}: ignoring columns that are not fields of a shape: {', '.join(ignored)}", stacklevel=2)
    return list(dict.fromkeys(shapes))


def write_shapes(path: str | os.PathLike[str], shapes: Iterable[Shape]) -> None:
    """Write the distinct shapes, with only the columns that they need. The old list stays until the new is whole."""
    shapes = list(dict.fromkeys(shapes))
    needed = [field.name for field in OPTIONS if any(getattr(shape, field.name) != field.default for shape in shapes)]
    target = writable_list(path)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys([*_SIZES, "dtype", *needed])), extrasaction="ignore")
            writer.writeheader()
            writer.writerows(map(dataclasses.asdict, shapes))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def writable_list(path: str | os.PathLike[str]) -> Path:
    """The file behind any links, provided that it can be written and holds nothing other than a shape list."""
    target = Path(os.path.realpath(path))
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
        if os.path.lexists(target) and not (target.is_file() and os.access(target, os.W_OK)):
            raise InvalidProblemError("it is read-only, or not a regular file")
        if target.exists() and target.stat().st_size:
            shapes, ignored = _read(target)
            if ignored and not shapes:
                raise InvalidProblemError("it is not a shape list")
    except OSError as error:
        raise InvalidProblemError(f"cannot write the shape list {path} in {target.parent}: {error.strerror}") from None
    except InvalidProblemError as error:
        raise InvalidProblemError(f"will not replace {path}, so name another file: {error}") from None
    return target


def _read(path: str | os.PathLike[str]) -> tuple[list[Shape], list[str]]:
    """Each row's shape, and the names of the columns that were ignored."""
    lines = _lines_of(path)
    start, delimiter = _find_header(path, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    shapes, table = [], []
    try:
        titles = next(rows)
        header = _header(titles)
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith("# ") and list(map(_column, cells)) != header:
                shapes.append(_shape(header, cells, delimiter))
                table.append(cells)
    except (BaracudaError, csv.Error) as error:
        raise InvalidProblemError(f"{path}, line {start + rows.line_num}: {error}") from None
    faults = [
        f"\n  column {index + 1} ({title.strip() or 'no title'}): {remedy}"
        for index, title in enumerate(titles)
        if header[index] not in _COLUMNS
        and (remedy := _remedy(title, [cells[index] for cells in table if any(cells[index : index + 1])]))
    ]
    if faults:
        raise InvalidProblemError(
            f"{path}, line {start + 1}: these columns may change the product, and are not fields of a shape. "
            f"Replace each, or begin its title with note_ to have it ignored.{''.join(faults)}"
        )
    return shapes, [name for name in header if name and name not in _COLUMNS]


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
                _check_titles(path, lines[:index], delimiter)
                return index, delimiter
    raise InvalidProblemError(f"{path} is not a shape list: it must be a CSV file with columns called m, n and k")


def _check_titles(path: str | os.PathLike[str], lines: list[str], delimiter: str) -> None:
    """Sorting a sheet can leave shapes above the header, where they would pass for titles."""
    for number, line in enumerate(lines, 1):
        sizes = [cell for cell in line.split(delimiter) if re.fullmatch(r"\d[\d.,_]*", _column(cell))]
        if len(sizes) >= len(_SIZES) and not line.startswith("# "):
            raise InvalidProblemError(f"{path}, line {number}: move this row below the header, or begin it with '# '")


def _column(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.replace('"', "").strip().lower())


def _header(titles: list[str]) -> list[str]:
    header = list(map(_column, titles))
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise InvalidProblemError(f"there are {header.count(name)} columns called {name}")
    return header


def _remedy(title: str, cells: list[str]) -> str | None:
    """What to write in place of a column that is no field, or None if the products are the same without it."""
    if not cells or title.strip() == "#" or _mentions(title, _REMARKS):
        return None
    if not _column(title):
        row_numbers = cells == list(map(str, range(len(cells))))  # as pandas saves them
        return None if row_numbers else f"it holds {cells[0]!r}, so give it a title"
    for pattern, remedy in _REMEDIES.items():
        if _mentions(title, pattern):
            return remedy
    for meant in difflib.get_close_matches(_column(title), _COLUMNS, n=1, cutoff=0.8):
        return f"rename it to {meant} if it is that"
    if _mentions(title, _LABELS) or any(re.fullmatch(r"\d*(\.|,(?!\d{3}$))\d*[1-9]\d*", cell) for cell in cells):
        return None  # fractions are measurements
    for cell in cells:
        if _mentions(cell, _SETTINGS):
            return f"it holds {cell!r}; say that with the fields {', '.join(field.name for field in OPTIONS)}"
    return None


def _mentions(text: str, pattern: str) -> bool:
    """Whether whole words match, be they written as batch_count, batchCount or Batch count."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return bool(re.search(rf"\b({pattern})\b", " ".join(words)))


def _shape(header: list[str], cells: list[str], delimiter: str) -> Shape:
    if any(cells[len(header) :]):
        raise InvalidProblemError(f"it has {len(cells)} cells, and the header has {len(header)}")
    if re.fullmatch(r"(grand_|sub)?totals?:?|average", _column(cells[0])):
        raise InvalidProblemError(f"{cells[0]!r} sums up other rows: delete this row, or begin it with '# '")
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
