"""`list`, `check` and `explain`."""

import subprocess
import sys
from pathlib import Path

import pytest

from baracuda_triton import ElementKind, InternalError, catalogue
from baracuda_triton.cli import main
from baracuda_triton.cli.skus import cases_on
from baracuda_triton.planner import Plan, forget_plans
from baracuda_triton.problem import ARITHMETIC, device_for

RUN = "baracuda_cutlass_gemm_f16_rcr_sm80_run"


def test_list_as_a_program():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "baracuda_triton", "list"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()[2:]] == [str(sku) for sku in catalogue.SKUS]


def test_check_covers_every_sku_and_every_served_pair(device):
    cases = cases_on(device_for(device))
    assert {case.name for case in cases} >= {str(sku) for sku in catalogue.SKUS}
    assert {(case.plan.problem.a_kind, case.plan.problem.b_kind) for case in cases} == set(ARITHMETIC)


def test_check_passes(device, capsys):
    # A GPU would compile a hundred kernels for the whole of it.
    words = ["gemm_f16_rcr", "batched_f16", "bias_relu_i32bias_u8", "f32_split"] if device.type == "cuda" else []
    assert main(["check", *words]) == 0
    output = capsys.readouterr()
    assert "ok     f32_split" in output.out
    assert "products are right" in output.out
    assert "[ 2/" in output.out


def test_check_fails_on_a_wrong_result(monkeypatch, capsys):
    right = getattr(catalogue, RUN)
    monkeypatch.setattr(catalogue, RUN, lambda *given: right(*given[:11], given[11] * 1.01, *given[12:]))  # alpha
    assert main(["check", "gemm_f16_rcr"]) == 1
    output = capsys.readouterr().out
    assert "WRONG  gemm_f16_rcr_sm80" in output
    assert "outside the bound" in output
    assert "1 of 2 products are wrong" in output


def test_check_fails_on_a_kernel_that_cannot_run(monkeypatch, capsys):
    def fail(*arguments, **keywords):
        raise InternalError("ptxas failed")

    with monkeypatch.context() as patch:
        forget_plans()
        patch.setattr(Plan, "load", fail)
        assert main(["check", "batched_f16", "f32_split"]) == 1
    forget_plans()
    assert capsys.readouterr().out.count("ptxas failed") == 2


@pytest.mark.parametrize("gpu", ["sm80", "sm86", "sm89", "sm90"])
def test_explain_for_a_card_that_is_absent(gpu, capsys):
    assert main(["explain", "4096x4096x4096", "--gpu", gpu]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (f"sm_{gpu[2:]} GPU", "kernel:", "workspace:", "why:"))
    assert gpu == "sm90" or "tma" not in output


@pytest.mark.parametrize("kind", ElementKind)
def test_explain_each_kind(kind, capsys):
    assert main(["explain", "16", "1024", "8192", "--dtype", str(kind)]) == 0
    assert f"{kind} x {kind}" in capsys.readouterr().out


def test_explain_follows_a_workspace_limit(capsys):
    arguments = ["explain", "64x64x65536", "--gpu", "sm90"]
    assert main(arguments) == 0
    assert "workspace: 0 bytes" not in capsys.readouterr().out
    assert main([*arguments, "--max-workspace-bytes", "0"]) == 0
    assert "workspace: 0 bytes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain 0x8x8", "m is 0"),
        ("explain 8x8", "MxNxK"),
        ("explain 8x8x8 --dtype complex64", "bf16"),
        ("explain 8x8x8 --dtype s8 --b-dtype f16", "not supported"),
        ("explain 8x8x8 --max-workspace-bytes -1", "0 or more"),
        ("check nonesuch", "nonesuch"),
    ],
)
def test_a_bad_request_is_named(arguments, words, capsys):
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert words in output.err
    assert not output.out


def test_no_command_prints_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage" in capsys.readouterr().err
