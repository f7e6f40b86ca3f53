"""Installing, and running beside other versions and settings."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRODUCT = """
import torch, baracuda_triton as bt
for device in {"cpu", "cuda" if torch.cuda.is_available() else "cpu"}:
    x = torch.randn(64, 64, dtype=torch.bfloat16, device=device)
    bt.reference.assert_within_bound(bt.gemm(x, x, activation="gelu"), x, x, activation="gelu")
"""


def run(program, **environment):
    return subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)


def test_no_requirement_would_replace_a_newer_release():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not [line for line in requirements if set(line) & set("<~!") or "==" in line]


def test_a_wheel_built_without_links_has_the_kernels_and_tables(tmp_path):
    """A zip archive turns a link into a small text file."""
    pytest.importorskip("build")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "baracuda_triton", source / "baracuda_triton", symlinks=True)
    for link in filter(Path.is_symlink, list(source.rglob("*"))):
        link.unlink()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    done = run(f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r})\n{PRODUCT}print(bt.__file__)")
    assert str(tmp_path / "site") in done.stdout, done.stderr


def test_triton_s_own_interpreter_setting_changes_nothing(tmp_path):
    done = run(PRODUCT, TRITON_INTERPRET="1", TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("package", "change"),
    [
        ("torch", "del torch._C._is_any_autocast_enabled"),
        ("torch", "torch._C._dynamo.guards._empty_strided_cpu = lambda shape, strides, dtype: torch.empty(shape)"),
        ("triton", "from triton.runtime import interpreter; del interpreter.InterpreterBuilder.cast_impl"),
    ],
)
def test_a_release_whose_private_api_differs_is_named(package, change):
    done = run(f"import {package}; {package}.__version__ = '9.0.0'; {change}\n{PRODUCT}")
    assert "NotSupportedError" in done.stderr and f"{package} 9.0.0 is untested" in done.stderr
