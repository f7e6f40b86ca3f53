"""Cold caches, threads, graphs, long lives, failures and the sanitizer, each in a fresh process."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.soak

SHARDS = 4


def run(module, *arguments, under=(), cache=None):
    environment = os.environ | ({"TRITON_CACHE_DIR": str(cache)} if cache else {})
    command = [*under, sys.executable, "-m", f"tests.soak.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    print(done.stdout[-6000:], done.stderr[-6000:])
    assert done.returncode == 0, " ".join(command)


@pytest.mark.parametrize(
    "scenario",
    [
        "changing_shapes",
        "threads",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("first_calls_in_a_graph", "failed_compile")),
    ],
)
def test_from_a_cold_cache(tmp_path, scenario):
    run("scenarios", scenario, cache=tmp_path)


@pytest.mark.gpu
def test_the_call_after_running_out_of_memory():
    run("scenarios", "out_of_memory")


def test_processes_share_one_cold_cache(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run("scenarios", "products", cache=tmp_path), range(4)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_operands_at_the_ends_of_their_allocations(shard):
    run("sanitize", shard, SHARDS)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_under_compute_sanitizer(tool, shard):
    # racecheck reports a race in the code by which Triton hands the TMA kernel's warps their roles, across a barrier.
    names = [
        "pointer_gemm",
        "reduce",
        "pack",
        "maxima",
        "sum_rows",
        "multistage_gemm",
        *["tma_gemm"] * (tool == "memcheck"),
    ]
    ours = [f"--kernel-name=kne={name}" for name in names]
    # cuda-bindings asks the driver for functions newer than it. A failure of one of our own calls raises.
    options = ["--error-exitcode", "1", "--report-api-errors", "no"]
    run("sanitize", shard, SHARDS, under=["compute-sanitizer", "--tool", tool, *options, *ours])
