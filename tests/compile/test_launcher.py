"""What reaches the CUDA driver."""

import contextlib
import itertools
import struct
import sys
from linecache import getline

import pytest
from cuda.bindings import driver

from baracuda_triton import InternalError
from baracuda_triton.planner import plan_with
from baracuda_triton.runtime import cuda
from baracuda_triton.runtime.launch import in_slot_order
from tests.support.mock_gpu import CONTEXT

from .cases import TMA_CASES, build, needs_hopper_kernels

pytestmark = needs_hopper_kernels

A, B, D, WORKSPACE, STREAM = (0x7F00_0000_0000 + (index << 32) for index in range(5))


def run(gpu, plan, a=A, alpha=1.0):
    plan.run(STREAM, WORKSPACE, alpha, 0.0, in_slot_order({"a": a, "b": B, "d": D}))
    return gpu.launches[-2:]


def split_plan(gpu, **changes):
    config, kind, options = TMA_CASES["split"]
    return plan_with(*build(gpu.card, config, kind, options | changes))


def test_arguments_arrive_in_order_on_the_right_gpu_and_stream(mock_gpu):
    product, reduce = run(mock_gpu, split_plan(mock_gpu), alpha=0.1)
    assert [value for value in product.values if A <= value < STREAM] == [A, B, WORKSPACE, WORKSPACE, A, B]
    assert product.values[:8] == [A, 264, 5, 2, 1, 528, 5 * 528, 528]
    assert product.values[8:16] == [1, 2, 5, 264, 264, 5 * 264, 264, 1]
    assert product.blocks == 2 * 2 * 5
    assert reduce.values[0] == WORKSPACE and {D, *struct.unpack("q", struct.pack("d", 0.1))} < set(reduce.values)
    assert {(launch.stream, launch.context) for launch in mock_gpu.launches} == {(STREAM, CONTEXT)}
    assert mock_gpu.contexts == [None]


def test_plans_that_share_a_program_keep_their_own_descriptors(mock_gpu):
    plans = [split_plan(mock_gpu, m=m) for m in (5, 7)]
    for plan, a in zip(plans * 3, (A, A, A + 256, A, A, A + 512), strict=True):
        assert run(mock_gpu, plan, a)[0].values[:3] == [a, 264, plan.problem.m]
    assert len(mock_gpu.encoded) == 2 * 3


def test_in_a_graph_a_kernel_starts_early_only_after_one_of_ours(mock_gpu):
    plan, mock_gpu.graph = split_plan(mock_gpu), []
    run(mock_gpu, plan)
    run(mock_gpu, plan)
    mock_gpu.graph.append(-1)
    run(mock_gpu, plan)
    mock_gpu.graph.append(-1)
    mock_gpu.graph = None
    run(mock_gpu, plan)
    assert [launch.pdl for launch in mock_gpu.launches][1:] == [1, 1, 1, 0, 1, 1, 1]


def test_a_failed_launch_raises_and_the_next_one_works(mock_gpu):
    plan, working = split_plan(mock_gpu), mock_gpu.status
    mock_gpu.status = driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(InternalError, match="CUDA error 700"):
        run(mock_gpu, plan)
    mock_gpu.status = working
    run(mock_gpu, plan)
    assert len(mock_gpu.launches) == 3


def test_ctrl_c_at_any_line_leaves_later_launches_right(mock_gpu):
    def seen(plan, a):
        return [(launch.blocks, launch.values) for launch in run(mock_gpu, plan, a)]

    def interrupt(frame, event, argument):
        # A signal cannot skip the exit of a `with`.
        counts = frame.f_code.co_filename == cuda.__file__ and "with " not in getline(cuda.__file__, frame.f_lineno)
        if event == "line" and counts and next(lines) == moment:
            raise KeyboardInterrupt
        return interrupt

    mock_gpu.contexts, tracer = [CONTEXT], sys.gettrace()
    few, many = (split_plan(mock_gpu, m=m) for m in (5, 7))
    expected = seen(many, A)
    for moment in range(70):  # noqa: B007
        lines = itertools.count()
        seen(few, A)
        sys.settrace(interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            run(mock_gpu, many, A + 256)
        sys.settrace(tracer)
        assert seen(many, A) == expected
