"""Replaying traced arithmetic, and the caches that hold what it gives."""

from hypothesis import given
from hypothesis import strategies as st

from baracuda_triton.planner import PlanCache
from baracuda_triton.runtime.tracing import Traced, if_at_most, minimum


def awkward(numbers):
    x, y, z = numbers
    chosen = sorted(numbers)[1] if x % 3 else 7 - -y // 4
    return (
        chosen * 0 + 1 * z,
        (minimum(x, y) - 2, if_at_most(3, z, z, x), "constant"),
        y and 100 // y,
        "ab"[z % 2],
        x in (0, 1),
    )


@given(st.lists(st.tuples(*[st.integers(-9, 9)] * 3), min_size=30, max_size=60))
def test_a_replay_returns_what_the_function_would(calls):
    traced = Traced()
    assert [traced(numbers, awkward) for numbers in calls] == [awkward(numbers) for numbers in calls]


def test_the_function_runs_again_only_when_a_comparison_changes():
    traced, runs = Traced(), []

    def clipped(numbers):
        runs.append(str(numbers[0]))
        return minimum(numbers[0], 20), numbers[0] > 50

    assert [traced([x], clipped) for x in range(100)] == [(min(x, 20), x > 50) for x in range(100)]
    assert runs == ["0", "51"]


def test_a_full_cache_still_serves_part_of_a_longer_cycle():
    cache, hits = PlanCache(100), 0
    for key in [*range(130)] * 5:
        hits += key in cache or not cache.keep(key, True)
        assert len(cache) <= 100
    assert hits > 100
