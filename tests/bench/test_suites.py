"""Each kind of row, shrunk and run on the CPU whatever the machine has: on a GPU, run the benchmarks themselves."""

import dataclasses
import itertools

import pytest
import torch

from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.tuning.timing import Timing
from bench import comparison
from bench.cases import describe
from bench.clocks import time_eagerly
from bench.contest import Route
from bench.products import product_contest
from bench.suites import latency, layers, random_problems, scoreboard, tables, tuned

from .stand_ins import ON_CPU, OURS_US, OVERLAPPED_US, PEER_US, shrunk


@pytest.fixture(autouse=True)
def _two_sets_and_one_eager_round(monkeypatch):
    monkeypatch.setattr(comparison, "input_sets", lambda nbytes: 2)
    monkeypatch.setattr(comparison, "time_eagerly", lambda calls, device, rounds: ON_CPU.time_graphs(calls, rounds, 0))


def one_of_each(cases, key):
    return [pytest.param(case, id=name) for name, case in {key(case): case for case in cases}.items()]


COMPARISONS = [
    *one_of_each(scoreboard.cases("NVIDIA H200"), lambda case: case.label.name),
    *one_of_each(layers.cases(), lambda case: case.label.family),
    *one_of_each(tables.torch_cases(), lambda case: f"{case.label.family} {case.label.name}"),
    *one_of_each(tables.kinds_cases(), lambda case: f"{case.label.family} {case.shape.layout} {case.shape.batch > 1}"),
    *one_of_each(random_problems.cases(0, 28), lambda case: f"random {case.label.family} {case.label.name}"),
    *one_of_each(latency.cases()[:4], lambda case: case.label.name),
]
# Routes that PyTorch lacks: anywhere, or on a CPU.
NO_PEER = ("_int_mm: PyTorch has no u8", "_grouped_mm: it reads the offsets")
if torch.__version__ < "2.12":  # its CPU kernel takes single scales only
    NO_PEER += ("_scaled_mm: RuntimeError: (scale_a.numel() == 1",)
MISSING = (*NO_PEER, "int4 kernel: NotImplementedError")


@pytest.mark.parametrize("case", COMPARISONS)
def test_ours_passes_its_check_and_every_peer_agrees(case):
    rows = shrunk(case).measure(ON_CPU)
    assert [row.clock for row in rows] == list(case.clocks)
    for row in rows:
        assert row.ours_us == OURS_US
        assert not row.note or row.note.startswith(MISSING), row.note
        if not row.note.startswith(NO_PEER):
            assert row.peer_route.startswith(case.against) and row.speedup == row.peer_us / OURS_US
            assert case.against or row.peer_us == PEER_US


def spoiled(change):
    case = shrunk(next(case for case in tables.torch_cases() if case.label.family == "swiglu"))
    return dataclasses.replace(case, contest=lambda shape, device: change(product_contest(shape, device)))


def off_by_one_in_the_last_element(contest):
    def run(x):
        result = contest.ours["bt"].run(x)
        result[-1, -1] += 1
        return result

    return contest._replace(ours={"bt": Route(run)})


def test_one_wrong_element_stops_a_row_before_it_is_timed(monkeypatch):
    monkeypatch.setattr("bench.operands._CHECKED_AT_ONCE", 48)
    with pytest.raises(AssertionError, match=r"1 of \d+ elements outside the bound"):
        spoiled(off_by_one_in_the_last_element).measure(ON_CPU._replace(time_graphs=None))


def test_a_wrong_gradient_is_caught():
    case = shrunk(next(case for case in tables.torch_cases() if case.label.family == "gelu_training"))
    contest = case.contest(case.shape, torch.device("cpu"))
    *others, bias_gradient = contest.ours["bt"].bind(contest.inputs)()
    with pytest.raises(AssertionError, match="result 3 has a relative error"):
        contest.check((*others, bias_gradient * 1.05))


def test_a_peer_that_fails_or_computes_something_else_leaves_its_reason():
    peers = {"broken": Route(lambda x: x.a @ x.a), "other": Route(lambda x: x.a[:, :16])}
    [row] = spoiled(lambda contest: contest._replace(peers=lambda: peers)).measure(ON_CPU)
    assert (row.ours_us, row.peer_us, row.speedup) == (OURS_US, None, None)
    assert "broken: RuntimeError" in row.note and "other: AssertionError: its results differ" in row.note


def test_peers_can_be_left_out():
    case, settings = spoiled(lambda contest: contest._replace(peers=None)), ON_CPU._replace(peers=False)
    case.warm(settings)
    assert case.measure(settings)[0].routes == "ours bt 2.00"


def test_the_c_library_s_times_are_those_of_the_same_card():
    cards = ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA H100 PCIe")
    cases = [scoreboard.cases(card) for card in cards]
    assert [len(each) for each in cases] == [51] * 3
    assert [each[0].label.c_library_recorded_us for each in cases] == [480.7, 461.3, None]
    assert shrunk(cases[0][0]).measure(ON_CPU)[0].c_library_speedup == 480.7 / OVERLAPPED_US


def test_a_shape_list_takes_the_place_of_the_models(tmp_path):
    (tmp_path / "mine.csv").write_text("m,n,k,layout\n24,16,40,crr\n")
    [case] = layers.cases([tmp_path / "mine.csv"])
    assert case.contest(case.shape, torch.device("cpu")).inputs.a.stride() == (1, 24)
    assert case.measure(ON_CPU)[0].speedup == PEER_US / OURS_US


def test_a_sku_s_name_gives_its_shape():
    shape = scoreboard.shape_of("gemm_bias_relu_i32bias_s8_rcr", 1, 2, 3, 4)
    assert (describe(shape), shape.bias_dtype) == ("s8 rcr bias relu to s8", "i32")


def test_random_problems_follow_their_seed_and_cover_every_family():
    first, again, other = (list(itertools.islice(random_problems.random_shapes(seed), 200)) for seed in (1, 1, 2))
    assert first == again and not set(first) & set(other)
    assert {family for family, _ in first} == set(random_problems.FAMILIES)
    assert min(shape.m for _, shape in first) == 1 and max(shape.m for _, shape in first) > 8192


def test_the_untuned_choice_is_set_against_the_fastest_candidate(monkeypatch):
    def last_is_fastest(contenders, rounds, replay_us):
        return {
            config: Timing(8.0 if index < len(contenders) - 1 else 6.0, 0) for index, config in enumerate(contenders)
        }

    monkeypatch.setattr("baracuda_triton.tuning.measure.time_interleaved", last_is_fastest)
    monkeypatch.setattr(tuned, "CANDIDATES", 2)
    case = shrunk(tuned.cases(0, 1)[0])
    case.warm(ON_CPU)
    assert case.measure(ON_CPU)[0].speedup == 0.75


def test_first_use_is_measured_in_new_processes():
    first_call, kernels = (shrunk(case) for case in latency.cases()[4:])
    assert [(row.value > 0, row.limit) for row in first_call.measure(ON_CPU)] == [(True, 3), (True, 0.2)]
    assert kernels.measure(ON_CPU)[0].value == 0  # the interpreter compiles nothing


def test_the_eager_clock_divides_by_the_calls(monkeypatch):
    now = [0.0]

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr("bench.clocks.time.perf_counter", lambda: now[0])
    timings = time_eagerly({"quick": [taking(1e-5), taking(3e-5)], "slow": [taking(0.1)]}, torch.device("cpu"), 3)
    assert [timing.median_us for timing in timings.values()] == pytest.approx([20, 1e5])


def test_changing_shapes_are_measured_in_new_processes():
    case = latency.changing_cases()[1]
    rows = dataclasses.replace(case, shape=Shape(220, 16, 8)).measure(ON_CPU)
    assert all(row.value > 0 for row in rows if row.name.startswith(("host", "the same")))
    assert (rows[-1].value, rows[-1].limit) == (0, 0)
