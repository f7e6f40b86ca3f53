"""`python -m bench`: measure suites into CSV files, and report on those files."""

import argparse
import dataclasses
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
import triton

from baracuda_triton.problem import device_for

from .cases import Case, Settings
from .records import Row, append_row, read_rows, start_file
from .report import summary
from .runner import PATIENCE_S, run_cases
from .suites import latency, layers, models, random_problems, scoreboard, tables, tuned

_SUITES: dict[str, Callable[[argparse.Namespace, str], list[Case]]] = {
    "scoreboard": lambda options, gpu: scoreboard.cases(gpu),
    "layers": lambda options, gpu: layers.cases(options.shapes),
    "models": lambda options, gpu: models.cases(),
    "torch": lambda options, gpu: tables.torch_cases(),
    "kinds": lambda options, gpu: tables.kinds_cases(),
    "growth": lambda options, gpu: tables.growth_cases(),
    "latency": lambda options, gpu: latency.cases(),
    "shapes": lambda options, gpu: latency.changing_cases(),
    "random": lambda options, gpu: random_problems.cases(options.seed, options.count),
}
_MEMORY_A_WORKER = 4 << 30
_DEFAULT = Settings()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description="Check and time the library against PyTorch.")
    add = parser.add_argument
    add("suites", nargs="+", choices=[*_SUITES, "all", "report"], help="report: tables and charts of earlier results")
    add("--family", action="append", help="measure this family alone; may be repeated")
    add("--out", type=Path, default=Path(__file__).with_name("results"), help="the folder of the CSV files and charts")
    add("--commit", help="the commit to record, in place of asking git")
    add("--no-peers", action="store_true", help="time nothing of PyTorch's")
    add("--no-charts", action="store_true", help="write only the CSV files")
    add("--shapes", metavar="FILE", action="append", default=[], help="a shape list for `layers` to time instead")
    add("--seed", type=int, default=0, help="of the random problems")
    add("--count", type=int, default=200, help="random problems")
    add("--tuned", type=int, default=0, metavar="N", help="also set the untuned choice against the tuned on N of them")
    add("--workers", type=int, help="processes that compile (default: one a core); 0 does all in this one")
    add("--patience", type=float, default=PATIENCE_S, metavar="SECONDS", help="for one row, before it counts as failed")
    return parser


def main(arguments: Sequence[str] | None = None, settings: Settings = _DEFAULT) -> int:
    """The exit status: 1 if any row of ours failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.suites == ["report"]:
        paths = sorted(options.out.glob("*.csv"))
        return _report(paths, options) if paths else parser.error(f"{options.out} holds no CSV file")
    if min(options.count, options.tuned, options.workers or 0) < 0:
        parser.error("--count, --tuned and --workers cannot be negative")
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("measuring needs an NVIDIA GPU; only `report` works without one")
    device = device_for(settings.device)
    names = [name for name in _SUITES if name in options.suites or "all" in options.suites]
    cases = [case for name in names for case in _SUITES[name](options, device.name)]
    cases += tuned.cases(options.seed, options.tuned)
    families = dict.fromkeys(case.label.family for case in cases)
    if unknown := [family for family in options.family or () if family not in families]:
        parser.error(f"there is no family {unknown[0]!r} in these suites; there are: {', '.join(families)}")
    cases = [case for case in cases if case.label.family in (options.family or families)]
    machine = {
        "gpu": device.name,
        "arch": str(device.arch),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda or "",
        "commit": options.commit or _commit(),
    }
    workers = _usual_workers(settings) if options.workers is None else options.workers
    rows = run_cases(cases, settings._replace(peers=not options.no_peers), workers, options.patience)
    return _report(_write((dataclasses.replace(row, **machine) for row in rows), options), options)


def _write(rows: Iterable[Row], options: argparse.Namespace) -> list[Path]:
    """A run of some families, of a list, or of the other kernels, does not replace the results of a whole one."""
    paths: dict[str, Path] = {}
    for row in rows:
        if row.suite not in paths:
            words = [row.suite, os.environ.get("BARACUDA_TRITON_ARCH"), *(options.family or ())]
            words += [Path(path).stem for path in options.shapes if row.suite == "layers"]
            paths[row.suite] = options.out / f"{'-'.join(filter(None, words))}.csv"
            start_file(paths[row.suite])
        append_row(paths[row.suite], row)
    return list(paths.values())


def _report(paths: Sequence[Path], options: argparse.Namespace) -> int:
    files = [rows for path in paths if (rows := read_rows(path))]
    print("\n\n\n".join(map(summary, files)), flush=True)
    if not options.no_charts:
        from .charts import draw_chart  # nothing else needs matplotlib

        for path in paths:
            draw_chart(path)
    return int(any(row.error for rows in files for row in rows))


def _usual_workers(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0))
    if settings.device != "cuda":
        return cores
    return max(1, min(cores, torch.cuda.get_device_properties().total_memory // _MEMORY_A_WORKER))


def _commit() -> str:
    """Empty outside a git checkout."""
    command = "git describe --always --dirty"
    return subprocess.run(command, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
