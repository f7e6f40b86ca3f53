"""What users stored with release 0.1.0 opens whole."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import baracuda_triton as bt

FOLDER = Path(__file__).parent / "release_0_1_0"
EXPECTED = torch.load(FOLDER / "outputs.pt")
NAMES = ["converted", "s8", "fp8", "s4", "fused", "subclass", "experts"]


def converted(**options):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    bt.nn.convert(model, **options)
    return model


BUILDERS = {
    "converted": converted,
    "s8": lambda: converted(quantize="s8"),
    "fp8": lambda: converted(quantize="fp8"),
    "s4": lambda: converted(quantize="s4", group_size=32),
    "fused": lambda: torch.nn.Sequential(
        bt.nn.Linear(64, 32, activation="gelu"),
        bt.nn.GatedMLP(32, 16, bias=True),
        bt.nn.QuantizedLinear(32, 16, kind="s4", group_size=0, activation="silu", gated=True),
    ),
    "experts": lambda: bt.nn.GroupedExperts(3, 64, 8, bias=True),
}


def assert_same_output(model, name, device):
    inputs = [EXPECTED["x"], EXPECTED["offs"]] if name == "experts" else [EXPECTED["x"]]
    with torch.no_grad():
        actual = model.to(device)(*(x.to(device) for x in inputs))
    torch.testing.assert_close(actual.cpu(), EXPECTED[name], rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("name", NAMES)
def test_pickled_models(name, device):
    model = torch.load(FOLDER / "models.pt", weights_only=False)[name]
    torch.testing.assert_close(model.state_dict(), torch.load(FOLDER / "state_dicts.pt")[name], rtol=0, atol=0)
    assert_same_output(model, name, device)
    again = io.BytesIO()
    torch.save(model, again)
    assert_same_output(torch.load(io.BytesIO(again.getvalue()), weights_only=False), name, device)


@pytest.mark.parametrize("name", BUILDERS)
def test_state_dicts(name, device):
    model = BUILDERS[name]().bfloat16()
    model.load_state_dict(torch.load(FOLDER / "state_dicts.pt")[name])
    assert_same_output(model, name, device)


def test_packed():
    packed = torch.load(FOLDER / "packed.pt", weights_only=True)
    assert torch.equal(bt.unpack(packed), EXPECTED["values"])
    torch.testing.assert_close(bt.gemm(EXPECTED["x"], packed), EXPECTED["packed"])


def test_exported_program():
    program = torch.export.load(FOLDER / "program.pt2").module()
    actual = program(EXPECTED["x"], EXPECTED["offs"], torch.load(FOLDER / "packed.pt"))
    torch.testing.assert_close(actual, EXPECTED["program"], rtol=2**-7, atol=2**-9)


def test_tuning_table():
    program = """
import baracuda_triton as bt
descriptor = bt.GemmDescriptor(4, 32, 64, bt.ElementKind.BF16, epilogue=bt.EpilogueKind.BIAS)
print(bt.GemmPlan.select(descriptor, device="cpu"))
"""
    environment = os.environ | {"BARACUDA_TRITON_TABLES": str(FOLDER)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "pointer 16x32x16, 2 warps, 2 stages, split 2" in printed and "CPU.sm80.json" in printed
