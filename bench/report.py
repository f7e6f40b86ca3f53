"""The tables that are printed for a file's rows."""

import statistics
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from .records import Row

_WORST = 10
_BY_FAMILY = ("scoreboard", "layers", "random", "tuned")
_WITH_MEMORY = ("torch", "models")
C_LIBRARY = "C library (recorded)"


def summary(rows: Sequence[Row]) -> str:
    """Every row of a short suite; of a long one, the worst rows and each family's geometric mean."""
    first = rows[0]
    parts = [f"{first.suite}: {first.gpu}, {first.arch} kernels, torch {first.torch}, Triton {first.triton}"]
    timed = [row for row in rows if row.ours_us]
    if first.suite in _BY_FAMILY:
        worst = sorted(timed, key=lambda row: row.speedup or row.c_library_speedup or float("inf"))[:_WORST]
        parts += [f"The {len(worst)} worst:\n{_row_table(worst)}", _family_table(timed)]
    else:
        mean = geometric_mean(row.speedup for row in timed)
        parts += [_row_table(timed), f"Geometric mean: {mean:.2f}x" if mean else ""]
    if any(row.c_library_speedup for row in rows):
        parts.append("The C library's times were recorded earlier on the same kind of card; the peer's are this run's.")
    limits = {row: "" if row.limit is None else f" (at most {row.limit:.3g})" for row in rows if row.value is not None}
    lines = [f"{title(row)}: {row.value:.3g}{limit}" for row, limit in limits.items()]
    lines += [f"no time for a route of {title(row)}: {row.note[:200]}" for row in rows if row.note]
    lines += [f"FAILED {title(row)}: {row.error}" for row in rows if row.error]
    return "\n\n".join(part for part in [*parts, "\n".join(lines)] if part)


def title(row: Row) -> str:
    if row.suite == "models":
        return f"{row.name} {row.count} x {row.m}"
    count = f"{row.count} x " if row.count != 1 else ""
    clock = " eager" if row.clock == "eager" else ""
    return f"{row.name}{clock} {count}{row.m},{row.n},{row.k}"


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None


def _row_table(rows: Sequence[Row]) -> str:
    return _table(
        {
            "family": row.family,
            "problem": title(row),
            "ours us": row.ours_us,
            "peer us": row.peer_us,
            "peer": row.peer_route,
            "speed-up": row.speedup,
            "target": row.target,
            C_LIBRARY: row.c_library_speedup,
            "MiB": row.ours_peak_mib if row.suite in _WITH_MEMORY else None,
            "peer MiB": row.peer_peak_mib if row.suite in _WITH_MEMORY else None,
        }
        for row in rows
    )


def _family_table(rows: Sequence[Row]) -> str:
    families = {row.family: [other for other in rows if other.family == row.family] for row in rows}
    return _table(
        {
            "geometric mean": family,
            "rows": len(members),
            "over peer": geometric_mean(row.speedup for row in members),
            "least": min((row.speedup for row in members if row.speedup), default=None),
            f"over {C_LIBRARY}": geometric_mean(row.c_library_speedup for row in members),
            "least over it": min((row.c_library_speedup for row in members if row.c_library_speedup), default=None),
        }
        for family, members in (families | {"all": list(rows)}).items()
    )


def _table(lines: Iterable[dict[str, object]]) -> str:
    """Without the columns that are empty."""
    lines = list(lines)
    filled = {name for line in lines for name, cell in line.items() if cell}
    return tabulate([{name: line[name] for name in line if name in filled} for line in lines], "keys", floatfmt=".2f")
