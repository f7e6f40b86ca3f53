import pytest
import torch

import baracuda_triton as bt
from baracuda_triton.planner import plan_for, ranked_configs
from baracuda_triton.tuning import timing
from baracuda_triton.tuning.timing import Timing, input_sets, time_interleaved
from baracuda_triton.verification import Workload


def test_inputs_are_rotated_over_200_mb():
    assert [input_sets(nbytes) for nbytes in (0, 1000, 30_000_000, 10**10)] == [32, 32, 7, 2]


def test_replays_take_turns_and_become_times_for_one_call(monkeypatch):
    """A graph is here the list of its calls' durations, and takes a microsecond longer for each at every replay."""
    replayed = []

    def time_replays(graphs):
        replayed[:] = graphs
        return [sum(graph) + len(graph) * (index // 2) for index, graph in enumerate(graphs)]

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(timing, "_capture", lambda calls, pool: calls)
    monkeypatch.setattr(timing, "_time_replays", time_replays)
    timings = timing._replay_in_turn({"short": [40, 60], "long": [3000]}, [], rounds=5, replay_us=2000)
    assert timings == {"short": Timing(53, 2), "long": Timing(3003, 2)}
    assert list(map(len, replayed)) == [40, 1] * 6


def test_each_call_follows_a_kernel_whose_time_is_subtracted(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(timing, "_capture", lambda calls, pool: graphs.append(calls) or calls)
    monkeypatch.setattr(timing, "_time_replays", lambda graphs: list(map(sum, graphs)))
    assert timing._replay_in_turn({"product": [40, 60]}, [3], rounds=5, replay_us=0) == {"product": Timing(50, 0)}
    assert graphs[0] == [3, 40, 3, 60]


@pytest.mark.gpu
def test_a_training_step_that_allocates_is_captured_and_replayed():
    x, total = torch.ones(1 << 22, device="cuda", requires_grad=True), torch.zeros((), device="cuda")
    calls = []

    def step():
        calls.append(total.add_(torch.autograd.grad((x * x).sum(), x)[0][0]))

    timings = time_interleaved({"step": [step], "again": [step]}, rounds=3, replay_us=0)
    assert list(timings) == ["step", "again"]
    assert len(calls) == 2 * 2  # to warm up, and to capture
    assert total.item() == 2 * 2 * (1 + 1 + 1 + 3)  # a gradient of 2 when warming up, probing, uploading and timing


@pytest.mark.gpu
def test_tuning_on_the_gpu_leaves_a_plan_that_is_right():
    shape = bt.Shape(128, 256, 512)
    [outcome] = bt.tune(shape, candidates=3, progress=False).outcomes
    problem = shape.problem()
    assert not outcome.failed
    assert plan_for(problem).config == (outcome.winner or ranked_configs(problem)[0])
    assert bt.warm_up(shape) == 1
    Workload(problem).check(plan_for(problem))
