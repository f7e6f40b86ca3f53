"""The cache of binaries on disk."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from triton.backends.nvidia.compiler import get_ptxas

from baracuda_triton import InternalError
from baracuda_triton.backends import Config
from baracuda_triton.planner import plan_with
from baracuda_triton.problem.dense import dense_problem
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.runtime import binaries, compiler
from baracuda_triton.types import ElementKind


def kernel(stages=2):
    problem = dense_problem(KNOWN_GPUS["sm80"], ElementKind.F16, ElementKind.F16, 64, 64, 64).replace(k=60)
    return plan_with(problem, Config("pointer", 16, 16, 16, warps=1, stages=stages)).launches[0].kernel


def test_workers_fill_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = [kernel(stages) for stages in (1, 2, 3)]
    binaries.compile_in_parallel(kernels)
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert len({binaries.binary_for(each).cubin for each in kernels}) == 3


def test_a_damaged_binary_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    whole = binaries.binary_for(kernel())
    next(tmp_path.glob("*/binary.json")).write_text('{"name"')
    assert binaries.binary_for(kernel()) == whole


@pytest.mark.parametrize("use", [binaries.binary_for, lambda one: binaries.compile_in_parallel([one])])
def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, use):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(InternalError, match="TRITON_CACHE_DIR"):
        use(kernel())


@pytest.mark.parametrize("variable", ["DISABLE_PTXAS_OPT", "TRITON_PTXAS_PATH"])
def test_a_binary_made_under_other_settings_is_not_served_later(tmp_path, monkeypatch, variable):
    usual = binaries.binary_for(kernel())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assembler = tmp_path / "ptxas"
    assembler.write_text(f'#!/bin/sh\nexec {get_ptxas(80).path} -O0 "$@"\n')
    assembler.chmod(0o755)
    with monkeypatch.context() as other:
        other.setenv(variable, str(assembler) if variable.endswith("PATH") else "1")
        assert binaries.binary_for(kernel()).cubin != usual.cubin
    assert binaries.binary_for(kernel()).cubin == usual.cubin


def test_always_compile_is_obeyed(monkeypatch):
    binaries.binary_for(kernel())
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setattr(compiler, "compile_kernel", spy := mock.Mock(wraps=compiler.compile_kernel))
    binaries.binary_for(kernel())
    assert spy.called


def test_an_edit_to_a_property_of_the_spec_reaches_the_binary(tmp_path):
    """Also under TRITON_INTERPRET, which must not keep a kernel from compiling."""
    shutil.copytree(Path(binaries.__file__).parents[1], tmp_path / "baracuda_triton")
    program = f"""
import hashlib, pickle, {binaries.__name__} as binaries
print(hashlib.sha256(binaries.binary_for(pickle.loads({pickle.dumps(kernel())!r})).cubin).hexdigest())
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_DISABLE_LINE_INFO": "1"}
    before = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    source = tmp_path / "baracuda_triton/backends/pointer.py"
    source.write_text(source.read_text().replace("if self.promote else 32", "if self.promote else 64"))
    environment["TRITON_INTERPRET"] = "1"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment) != before
