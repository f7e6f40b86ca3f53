"""Charts of the CSV files. Drawing needs no GPU."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from .records import Row, read_rows
from .report import C_LIBRARY, geometric_mean, title

_PEERS = {"tuned": "the tuned choice", "kinds": "each row's peer", "models": "the stock model"}


def draw_chart(path: Path) -> Path | None:
    """Draw a CSV file as a PNG beside it, unless it holds no speed-up."""
    rows = [row for row in read_rows(path) if row.speedup or row.c_library_speedup]
    if not rows:
        return None
    first = rows[0]
    by_size = first.suite in ("layers", "random", "tuned")
    figure = Figure(figsize=(10, 5.5 if by_size else 1.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    (_scatter if by_size else _bars)(axes, rows, _PEERS.get(first.suite, "PyTorch"))
    figure.suptitle(f"{first.suite} on {first.gpu}: {first.arch} kernels, torch {first.torch}, Triton {first.triton}")
    figure.savefig(path.with_suffix(".png"), dpi=110)
    return path.with_suffix(".png")


def _bars(axes: Axes, rows: Sequence[Row], peer: str) -> None:
    ratios = {C_LIBRARY: [row.c_library_speedup for row in rows], peer: [row.speedup for row in rows]}
    series = {name: values for name, values in ratios.items() if any(values)}
    height = 0.8 / len(series)
    for position, (name, values) in enumerate(series.items()):
        places = [index - 0.4 + position * height for index in range(len(rows))]
        label = f"over {name}: {geometric_mean(values):.2f}x in geometric mean"
        axes.barh(places, [(value or 1) - 1 for value in values], height, left=1, align="edge", label=label)
    if targets := {index: row.target for index, row in enumerate(rows) if row.target}:
        axes.scatter(list(targets.values()), list(targets), marker="|", color="black", label="target")
    axes.set_yticks(range(len(rows)), [f"{row.family}: {title(row)}" for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.use_sticky_edges = False
    axes.set_xscale("log", base=2)
    axes.axvline(1, color="black", linewidth=0.8)
    _as_speedups(axes.xaxis, "speed-up")
    axes.figure.legend(loc="outside lower center", ncols=3)


def _scatter(axes: Axes, rows: Sequence[Row], peer: str) -> None:
    for index, family in enumerate(dict.fromkeys(row.family for row in rows)):
        points = [(row.flops, row.speedup) for row in rows if row.family == family]
        colour, marker = colormaps["tab10"](index % 10), "o^"[index // 10 % 2]
        axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5, label=family)
    axes.set_xscale("log")
    axes.set_yscale("log", base=2)
    axes.set_xlabel("operations, 2 M N K")
    axes.axhline(1, color="black", linewidth=0.8)
    _as_speedups(axes.yaxis, f"over {peer}: {geometric_mean(row.speedup for row in rows):.2f}x in geometric mean")
    axes.figure.legend(loc="outside right center")


def _as_speedups(axis: Axis, label: str) -> None:
    axis.set_major_formatter("{x:g}x")
    axis.set_label_text(label)
    axis.grid(alpha=0.3)
