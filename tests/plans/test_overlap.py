"""The overlap tests against sets of bytes."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from baracuda_triton.problem.overlap import Window, first_clash, overlap, overlaps_itself

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
itemsizes = st.sampled_from([1, 2, 4])
windows = st.builds(
    Window, st.integers(1, 60), itemsizes, st.tuples(*[st.integers(0, 4)] * 3), st.tuples(*[st.integers(0, 20)] * 3)
)
matrices = st.builds(
    Window,
    st.integers(1, 300),
    itemsizes,
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.tuples(st.integers(0, 20), st.just(1)),
)


def bytes_of(window):
    indices = itertools.product(*map(range, window.shape))
    offsets = [sum(i * stride for i, stride in zip(index, window.strides, strict=True)) for index in indices]
    return [window.address + offset * window.itemsize + byte for offset in offsets for byte in range(window.itemsize)]


@quick
@given(windows, windows)
def test_two_windows(first, second):
    assert overlap(first, second) == bool(set(bytes_of(first)) & set(bytes_of(second)))


@quick
@given(windows)
def test_a_window_with_itself(window):
    assert overlaps_itself(window) == (len(set(bytes_of(window))) < len(bytes_of(window)))


@quick
@given(st.lists(matrices, max_size=3), st.lists(matrices, max_size=3))
def test_many_matrices(written, read):
    held = [set(bytes_of(window)) for window in written + read]
    clashes = {(i, j) for i in range(len(written)) for j in range(len(held)) if i != j and held[i] & held[j]}
    assert first_clash(written, read) in (clashes or {None})


def test_huge_column_slices_are_apart():
    shape, strides = (1000, 2**30, 64), (2**37, 128, 1)
    assert not overlap(Window(4096, 2, shape, strides), Window(4096 + 128, 2, shape, strides))
    assert overlap(Window(4096, 2, shape, strides), Window(4096 + 126, 2, shape, strides))
    assert not overlaps_itself(Window(4096, 2, shape, strides))
