"""The cache of binaries on disk."""

import pytest

from baracuda_triton import InternalError
from baracuda_triton.launch import compiler, store
from baracuda_triton.planning import plan_with
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.selection import Config
from baracuda_triton.verification import dense_problem
from baracuda_triton.vocabulary.kinds import ElementKind


def kernel(stages=2):
    problem = dense_problem(KNOWN_GPUS["sm80"], ElementKind.F16, ElementKind.F16, 64, 64, 64)
    return plan_with(problem, Config("pointer", 16, 16, 16, warps=1, stages=stages)).launches[0].kernel


def test_workers_fill_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = [kernel(stages) for stages in (1, 2, 3)]
    store.compile_in_parallel(kernels)
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert len({store.binary_for(each).cubin for each in kernels}) == 3


def test_a_damaged_binary_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    whole = store.binary_for(kernel())
    next(tmp_path.glob("*/binary.json")).write_text('{"name"')
    assert store.binary_for(kernel()) == whole


@pytest.mark.parametrize("use", [store.binary_for, lambda one: store.compile_in_parallel([one])])
def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, use):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(InternalError, match="TRITON_CACHE_DIR"):
        use(kernel())
