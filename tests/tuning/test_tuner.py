"""The whole flow in the interpreter, with a timer that says what each test tells it to."""

import itertools
import types

import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.cli import main
from baracuda_triton.errors import InternalError, InvalidProblemError, NotSupportedError
from baracuda_triton.planner import plan_for, ranked_configs
from baracuda_triton.planner.user_tables import TableError, read_table, table_key, table_path
from baracuda_triton.problem import HOST
from baracuda_triton.tuning import measure, recording, tuner
from baracuda_triton.tuning.timing import Timing
from baracuda_triton.verification import Workload

SHAPE, OTHER = bt.Shape(40, 48, 64), bt.Shape(48, 40, 64)
PROBLEM = SHAPE.problem(HOST)
DEFAULT, SECOND, THIRD = ranked_configs(PROBLEM)[:3]


@pytest.fixture
def timer(monkeypatch):
    """Each timing gives its last contender the next of `script`, or raises it. The rest take 10 us."""

    def time_interleaved(contenders, *_):
        timer.timed.append(list(contenders))
        last = timer.script.pop(0) if timer.script else Timing(10, 0)
        if isinstance(last, BaseException):
            raise last
        for calls in contenders.values():
            calls[-1]()
        return dict.fromkeys(contenders, Timing(10.0, 0)) | {list(contenders)[-1]: last}

    timer = types.SimpleNamespace(script=[], timed=[])
    monkeypatch.setattr(measure, "time_interleaved", time_interleaved)
    monkeypatch.setattr(tuner, "require_gpu", lambda device: None)
    return timer


def tune(shapes=SHAPE, **options):
    return bt.tune(shapes, **{"device": "cpu", "candidates": 3, "progress": False} | options)


def saved():
    return read_table(table_path(HOST)).configs


def test_a_clear_winner_is_confirmed_saved_and_used_at_once(timer):
    assert plan_for(PROBLEM).config == DEFAULT
    timer.script = [Timing(4, 0.1), Timing(5.0, 0.1)]
    report = tune()
    assert timer.timed == [[DEFAULT, SECOND, THIRD], [DEFAULT, THIRD]]
    assert saved() == {table_key(PROBLEM): THIRD}
    assert plan_for(PROBLEM).config == THIRD
    assert str(report).splitlines()[2].split() == f"{table_key(PROBLEM)} 10.00 5.00 2.00 {THIRD}".split()
    assert str(report).endswith(f"Improved 1 of 1, saved in {table_path(HOST)}")


@pytest.mark.parametrize(
    "script",
    [[Timing(9.9, 0)] * 2, [Timing(8, 3)] * 2, [Timing(5, 0), Timing(10, 0)]],
    ids=["tiny gain", "noisy", "lucky once"],
)
def test_a_lead_within_the_noise_is_not_kept(timer, script):
    timer.script = list(script)
    [outcome] = tune().outcomes
    assert (outcome.winner, outcome.after_us, table_path(HOST).exists()) == (None, 10, False)


def test_an_earlier_winner_competes_and_is_dropped_if_it_loses(timer):
    timer.script = [Timing(5, 0)] * 2
    tune()
    tune(candidates=2)
    assert timer.timed[-1] == [DEFAULT, SECOND, THIRD]
    assert (saved(), plan_for(PROBLEM).config) == ({}, DEFAULT)


def spoil(monkeypatch, spoiled):
    """Make some configurations compute something else: a product that leaves out half of K."""
    plan_with = measure.plan_with

    def wrong_plan(problem, config):
        return plan_with(problem.replace(k=problem.k // 2) if config in spoiled else problem, config)

    monkeypatch.setattr(measure, "plan_with", wrong_plan)


def test_a_wrong_candidate_is_never_timed(timer, monkeypatch):
    spoil(monkeypatch, [THIRD])
    with pytest.warns(match="fails its check"):
        tune()
    assert timer.timed == [[DEFAULT, SECOND]]


@pytest.mark.parametrize(("spoiled", "winner"), [([DEFAULT], SECOND), ([DEFAULT, SECOND, THIRD], None)])
def test_a_wrong_default_is_a_failure_and_is_replaced_if_it_can_be(timer, monkeypatch, spoiled, winner):
    spoil(monkeypatch, spoiled)
    with pytest.warns(match="fails its check"):
        [outcome] = tune().outcomes
    assert (outcome.failed, outcome.winner, saved().get(table_key(PROBLEM))) == (True, winner, winner)


def test_a_candidate_that_does_not_compile_spares_the_others(timer, monkeypatch):
    def fail(*_):
        raise InternalError("ptxas gave up")

    check = Workload.check
    monkeypatch.setattr(measure, "compile_plans", fail)
    monkeypatch.setattr(Workload, "check", lambda self, plan: (fail if plan.config == SECOND else check)(self, plan))
    with pytest.warns(match="ptxas gave up"):
        tune()
    assert timer.timed == [[DEFAULT, THIRD]]


def test_running_out_of_memory_spares_the_next_shape(timer):
    timer.script = [torch.OutOfMemoryError()]
    assert [outcome.failed for outcome in tune([OTHER, SHAPE]).outcomes] == [True, False]


def test_no_shape_is_begun_after_the_budget(timer, monkeypatch):
    monkeypatch.setattr(tuner, "time", types.SimpleNamespace(monotonic=itertools.count(step=60).__next__))
    report = tune([(40, 48, 64), (48, 40, 64), (48, 48, 64)], budget_s=90)
    assert [outcome.before_us for outcome in report.outcomes] == [10, 10, None]
    assert "out of time" in str(report)


def test_a_recording_is_tuned_once_for_each_entry_without_touching_its_tensors(timer):
    a, b, c = (torch.ones(size, dtype=torch.bfloat16) for size in [(40, 64), (48, 64), (40, 48)])
    with bt.record_shapes() as recorded:
        bt.gemm(a, b.T)
        bt.gemm(a, b.T, c, out=c)
    timer.script = [Timing(5, 0)] * 2
    assert (len(recorded), len(tune(recorded).outcomes)) == (2, 1)
    assert [plan_for(problem).config for problem in recorded] == [THIRD, THIRD]
    assert (c == 65).all()


def test_a_table_that_cannot_be_saved_is_refused_before_measuring(timer, folder):
    folder.mkdir()
    table_path(HOST).write_text("{")
    with pytest.raises(TableError, match=f"cannot use .*{folder}"):
        tune()
    with pytest.raises(TableError, match=f"cannot write .*{folder}"):
        tune(tables=table_path(HOST) / "under a file")
    assert (timer.timed, table_path(HOST).read_text()) == ([], "{")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": []}, "no shapes"),
        ({"shapes": [16, 16, 16]}, "16 is not a shape"),
        ({"budget_s": float("nan")}, "budget is nan"),
        ({"candidates": 1}, "at least 2"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(InvalidProblemError, match=words):
        tune(**options)


def test_without_a_gpu_it_says_so_and_writes_nothing(folder, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(NotSupportedError, match="NVIDIA GPU, and this machine has none"):
        bt.tune(SHAPE)
    for arguments in (["8x8x8"], ["--calibrate", str(folder / "new.json")]):
        assert main(["tune", *arguments]) != 0
        assert "this machine has none" in capsys.readouterr().err
    assert not folder.exists()


def test_the_command_tunes_arguments_and_lists_into_a_named_folder(timer, tmp_path, capsys):
    (tmp_path / "list.csv").write_text("M;N;K\n48;40;64\n")
    timer.script = [Timing(5, 0)] * 2
    line = f"tune 40x48x64 --shapes {tmp_path}/list.csv --tables {tmp_path}/named --candidates 3 --device cpu"
    assert main(line.split()) == 0
    printed = capsys.readouterr()
    assert f"Improved 1 of 2, saved in {tmp_path}/named/CPU.sm80.json" in printed.out
    assert "2/2" in printed.err
    assert not table_path(HOST).exists()


def test_an_interrupt_keeps_the_winners_so_far(timer, capsys):
    timer.script = [Timing(5, 0), Timing(5, 0), KeyboardInterrupt()]
    assert main(["tune", "40x48x64", "48x40x64", "--candidates", "3", "--device", "cpu"]) == 130
    assert saved() == {table_key(PROBLEM): THIRD}


def test_warm_up_compiles_the_plans_that_calls_will_use(monkeypatch):
    compiled = []
    monkeypatch.setattr(recording, "compile_plans", lambda plans, progress: compiled.append(plans))
    assert bt.warm_up([SHAPE, (40, 48, 64), OTHER], device="cpu") == 2
    assert compiled == [[plan_for(PROBLEM), plan_for(OTHER.problem(HOST))]]
