import dataclasses

import pytest
import torch

from bench import command
from bench.records import Row, append_row, read_rows, start_file
from bench.report import summary
from bench.runner import run_cases
from bench.suites import random_problems, scoreboard, tables

from .stand_ins import ON_CPU, Scripted, shrunk


def test_suites_write_their_files_and_the_report_redraws_them(tmp_path, monkeypatch, capsys):
    board, drawn = scoreboard.cases("NVIDIA H200"), random_problems.cases
    monkeypatch.delenv("BARACUDA_TRITON_ARCH", raising=False)
    monkeypatch.setattr(scoreboard, "cases", lambda gpu: [shrunk(board[0]), shrunk(board[6])])
    monkeypatch.setattr(random_problems, "cases", lambda seed, count: [*map(shrunk, drawn(seed, count))])
    options = ["--out", str(tmp_path), "--workers", "0", "--commit", "abc123", "--no-charts"]
    assert command.main(["scoreboard", "random", "--count", "2", *options], ON_CPU) == 0
    assert command.main(["scoreboard", "--family", "medium", "--no-peers", *options], ON_CPU) == 0
    [row] = read_rows(tmp_path / "scoreboard-medium.csv")
    assert (row.family, row.commit, row.gpu, row.torch) == ("medium", "abc123", "CPU", torch.__version__)
    assert [row.speedup for row in read_rows(tmp_path / "scoreboard.csv")] == [2.5, 2.5]
    assert "recorded earlier on the same kind of card" in capsys.readouterr().out
    assert command.main(["report", "--out", str(tmp_path)]) == 0
    assert {path.stem for path in tmp_path.glob("*.png")} == {"random", "scoreboard", "scoreboard-medium"}


def test_a_failing_row_is_recorded_and_spares_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tables, "torch_cases", lambda: [Scripted("raises"), Scripted("works")])
    assert command.main(["torch", "--out", str(tmp_path), "--workers", "0"], ON_CPU) == 1
    [path] = tmp_path.iterdir()
    assert [row.error for row in read_rows(path)] == ["AssertionError: a wrong element", ""]
    assert "FAILED raises" in capsys.readouterr().out


def test_a_worker_measures_what_it_warmed_and_is_replaced_when_it_dies_or_hangs():
    rows = list(run_cases([*map(Scripted, ["first", "dies", "hangs", "last"])], ON_CPU, workers=1, patience_s=5))
    assert [row.value for row in rows] == [1, None, None, 0]
    assert "BrokenProcessPool" in rows[1].error and rows[2].error == "no answer in 5 s"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scoreboard", "--family", "huge"], "no family 'huge' in these suites; there are: large, medium"),
        (["random", "--count", "-1"], "cannot be negative"),
        (["report"], "holds no CSV file"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([*arguments, "--out", str(tmp_path)], ON_CPU)
    assert message in capsys.readouterr().err


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main(["all"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


def test_a_row_comes_back_from_its_file(tmp_path):
    row = Row("torch", "odd", 'a "name", with a comma', 1, 2, 3, 4, ours_us=1.25, value=0.0)
    start_file(tmp_path / "rows.csv")
    append_row(tmp_path / "rows.csv", row)
    assert read_rows(tmp_path / "rows.csv") == [row]


def test_the_summary_lists_the_ten_worst_and_geometric_means():
    row = Row("random", "large", "", 1, 2, 3, 4, ours_us=1.0)
    text = summary([dataclasses.replace(row, name=f"<{power}>", speedup=2.0**power) for power in range(8, -5, -1)])
    assert text.index("<-4>") < text.index("<5>") and "<6>" not in text
    assert text.splitlines()[-1].split() == ["all", "13", "4.00", "0.06"]
