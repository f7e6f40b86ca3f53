import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import baracuda_triton as bt
from baracuda_triton.backends import Config
from baracuda_triton.cli import main
from baracuda_triton.planner import forget_plans, plan_for, plan_with, ranked_configs
from baracuda_triton.planner.user_tables import (
    FOLDER_VARIABLE,
    TableError,
    read_table,
    save_entry,
    table_key,
    table_path,
    tuned_config,
    use_table,
)
from baracuda_triton.problem import HOST, Device, device_for
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.runtime import compiler
from baracuda_triton.tuning.shapes import Shape
from baracuda_triton.types import PlanPreference
from baracuda_triton.verification import Workload

FORMAT_1 = Path(__file__).parent / "data" / "format_1.json"
PROBLEM = Shape(24, 16, 64).problem(HOST)
KEY = table_key(PROBLEM)
CONFIG = Config("pointer", 16, 32, 16, 2, 2, split=2)
ENTRY = {"config": CONFIG._asdict()}
SYMBOL = "baracuda_cutlass_gemm_bf16_rcr_sm80"
GOOD = json.dumps({"format": 1, "entries": {KEY: ENTRY}})
fuzz = settings(max_examples=40, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def path(folder):
    folder.mkdir()
    return table_path(HOST)


@pytest.fixture
def h100():
    return Device("NVIDIA H100 80GB HBM3", 90, 132, 232448)


def test_a_table_of_format_1_still_opens(path, h100):
    """Never edit the fixture: it stands for the tables that users have."""
    shutil.copy(FORMAT_1, path.with_name(f"NVIDIA-H100-80GB-HBM3.{h100.arch}.json"))
    experts = {"groups": 8, "bias": True, "activation": "silu", "gated": True, "preactivation": True}
    expected = {
        Shape(16, 4096, 4096): Config("tma", 16, 64, 128, 4, 6, swap=True, split=2),
        Shape(8, 512, 1024, b_dtype="s4", scale_group=128): Config("pointer", 16, 32, 128, 4, 3),
        Shape(512, 256, 128, dtype="f16", layout="rrr", **experts): Config("tma", 64, 128, 64, 4, 4, pingpong=True),
        Shape(64, 64, 64, dtype="f32", precision="split", layout="crr", batch=12): Config(
            "pointer", 64, 64, 32, 4, 2, pack=True
        ),
    }
    assert {shape: tuned_config(shape.problem(h100))[0] for shape in expected} == expected
    assert tuned_config(Shape(16, 4096, 4096).problem(h100._replace(name="NVIDIA H200"))) is None


def test_saving_into_format_1_keeps_what_its_entries_meant(path):
    """There a TMA tile always cut split f32 into parts."""
    key, tile = (
        table_key(Shape(64, 64, 64, dtype="f32", precision="split").problem(HOST)),
        Config("tma", 128, 128, 64, 8, 3),
    )
    path.write_text(json.dumps({"format": 1, "entries": {key: {"config": dict(list(tile._asdict().items())[:-3])}}}))
    clustered = tile._replace(cluster_m=2)
    assert read_table(path).configs == {key: tile._replace(pack=True)}
    save_entry(path, HOST, KEY, {"config": clustered._asdict()})
    assert json.loads(path.read_text())["format"] == 2
    assert read_table(path).configs == {key: tile._replace(pack=True), KEY: clustered}


def test_a_plan_follows_the_table_and_names_it(path):
    path.write_text(GOOD)
    plan = plan_for(PROBLEM)
    assert plan.config == CONFIG
    assert str(path) in plan.reason
    assert plan_for(PROBLEM, PlanPreference(batch_invariant=True)).config != CONFIG
    assert plan_for(PROBLEM, PlanPreference(max_workspace_bytes=0)).workspace_bytes == 0


def test_explain_names_the_table(folder, capsys):
    card = KNOWN_GPUS["sm80"]
    save_entry(table_path(card), card, KEY, ENTRY)
    assert main(["explain", "24x16x64", "--gpu", "sm80"]) == 0
    assert f"why: tuned on this GPU, in {table_path(card)}" in capsys.readouterr().out


def test_the_catalogue_sizes_its_workspace_for_the_entry_that_it_runs(device):
    card = device_for(device)
    save_entry(table_path(card), card, KEY, ENTRY)
    a, b, d = (torch.ones(size, dtype=torch.bfloat16, device=device) for size in [(24, 80), (16, 72), (24, 32)])
    size = getattr(bt.catalogue, f"{SYMBOL}_workspace_size")(24, 16, 64)
    assert size == plan_with(PROBLEM.replace(device=card), CONFIG).workspace_bytes > 0
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    with bt.record_shapes() as recorded:
        run = getattr(bt.catalogue, f"{SYMBOL}_run")
        assert run(24, 16, 64, a, 80, b, 72, d, 32, d, 32, 1.0, 1.0, workspace, size, None) == 0
    assert {plan_for(problem).config for problem in recorded} == {CONFIG}
    assert (d[:, :16] == 65).all()


def test_the_key_ignores_leading_dimensions_alignment_and_c():
    wide = PROBLEM.a._replace(row_stride=99, aligned=False)
    assert table_key(PROBLEM.replace(a=wide, c=PROBLEM.d)) == KEY
    for sizes in [(1, 8, 8), (8, 1, 8), (8, 8, 1)]:
        dense = Shape(*sizes, layout="rrr").problem(HOST)
        padded = {name: getattr(dense, name)._replace(row_stride=16, col_stride=1) for name in "abd"}
        assert table_key(dense.replace(**padded)) == table_key(dense)


def test_a_table_is_read_once(path):
    assert tuned_config(PROBLEM) is None
    path.write_text(GOOD)
    assert tuned_config(PROBLEM) is None


def test_the_default_folder_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.delenv(FOLDER_VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert table_path(HOST) == tmp_path / "baracuda-triton" / "CPU.sm80.json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_edited_on_windows_is_read_and_its_remarks_are_kept(path, encoding):
    document = {"note": "für Server", "format": 1, "entries": {KEY: ENTRY | {"note": "mine"}}}
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    table = save_entry(path, HOST, "another", ENTRY)
    assert table.configs == {KEY: CONFIG, "another": CONFIG}
    assert (table.document["note"], table.document["entries"][KEY]["note"]) == ("für Server", "mine")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1 column 1"),
        (GOOD[:-9], "line 1 column"),
        ("[]", 'with "format": 2'),
        ("[" * 100_000, "recursion"),
        (GOOD.replace('"format": 1', '"format": 3'), "a newer baracuda-triton wrote it, in format 3"),
        (GOOD.replace('"entries"', '"format"'), '"format" is given twice'),
        (GOOD.replace('"warps": 2', '"warps": "2"'), '"warps" is "2" and must be a whole number'),
        (GOOD.replace('"warps": 2,', ""), '"warps" is missing'),
        (GOOD.replace('"warps"', '"wraps"'), '"wraps", which is not one of'),
        (GOOD.replace('"pointer"', '"cublas"'), 'must be "multistage" or "pointer" or "tma"'),
    ],
    ids=range(10),
)
def test_a_damaged_table_is_named_and_kept_and_products_run(path, text, words):
    path.write_text(text)
    with pytest.raises(TableError, match=f"{path}: .*{words}"):
        save_entry(path, HOST, KEY, ENTRY)
    with pytest.warns(match=f"{path}: .*{words}") as caught:
        results = [bt.gemm(torch.ones(size, 4), torch.ones(4, 1)).tolist() for size in (1, 2)]
    assert (results, len(caught), path.read_text()) == ([[[4]], [[4], [4]]], 1, text)


@fuzz
@given(st.integers(0, len(GOOD)), st.integers(0, 6), st.binary(max_size=3) | st.text('"{}[],:-.1e').map(str.encode))
def test_any_damage_gives_a_table_or_a_message(path, at, lost, inserted):
    path.write_bytes(GOOD[:at].encode() + inserted + GOOD[at + lost :].encode())
    try:
        assert all(config.tile_m > 0 for config in read_table(path).configs.values())
    except TableError as error:
        assert str(path) in str(error)


SIZES = st.sampled_from([1, 3, 8, 16, 24, 32, 64, 4096, 65535])
EDITS = {"kernel": st.just("tma"), "swap": st.just(True), "pingpong": st.just(True), "pack": st.just(True)}
EDITS |= dict.fromkeys(["tile_m", "tile_n", "tile_k", "warps", "stages", "split"], SIZES)


@fuzz
@given(st.lists(st.one_of([st.tuples(st.just(name), value) for name, value in EDITS.items()]), min_size=1, max_size=2))
def test_no_entry_gives_a_wrong_result(path, edits):
    use_table(save_entry(path, HOST, KEY, {"config": CONFIG._asdict() | dict(edits)}))
    forget_plans()
    Workload(PROBLEM).check(plan_for(PROBLEM))


def test_an_entry_too_large_for_the_card_is_passed_over(path):
    card = Device("small card", 86, 84, 101376)
    problem = Shape(1024, 1024, 1024).problem(card)
    entry = {"config": Config("pointer", 128, 256, 64, 8, 4)._asdict()}
    use_table(save_entry(table_path(card), card, table_key(problem), entry))
    assert tuned_config(problem)
    assert plan_for(problem).config == ranked_configs(problem)[0]


def test_an_interrupted_save_leaves_the_table_whole(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    path.write_text(GOOD)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        save_entry(path, HOST, "another", ENTRY)
    assert path.read_text() == GOOD
    assert set(save_entry(path, HOST, "a third", ENTRY).configs) == {KEY, "a third"}


def test_a_link_to_a_table_stays_a_link(path, tmp_path):
    (tmp_path / "kept.json").write_text(GOOD)
    path.symlink_to(tmp_path / "kept.json")
    save_entry(path, HOST, "another", ENTRY)
    assert path.is_symlink()
    assert set(read_table(tmp_path / "kept.json").configs) == {KEY, "another"}


SAVER = f"""
import sys
from baracuda_triton.problem import HOST
from baracuda_triton.planner.user_tables import save_entry, table_path
print(flush=True)
sys.stdin.readline()
for index in range(60):
    save_entry(table_path(HOST), HOST, f"{{sys.argv[1]}} {{index}}", {ENTRY})
"""


def test_two_processes_saving_at_once_lose_nothing(path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    savers = [subprocess.Popen([sys.executable, "-c", SAVER, name], **options) for name in "ab"]
    for saver in savers:
        saver.stdout.readline()
    for saver in savers:
        saver.stdin.close()
    while any(saver.poll() is None for saver in savers):
        read_table(path)  # a reader takes no lock, and must never see half a table
    assert [saver.returncode for saver in savers] == [0, 0]
    assert set(read_table(path).configs) == {f"{name} {index}" for name in "ab" for index in range(60)}


def test_an_entry_that_could_never_compile_is_passed_over(path):
    entry = {"config": Config("pointer", 256, 256, 64, warps=16, stages=2)._asdict()}
    path.write_text(json.dumps({"format": 1, "entries": {KEY: entry}}))
    with pytest.warns(UserWarning, match=rf"{path.name} is passed over.*registers"):
        assert plan_for(PROBLEM).config.tile_m < 256


@pytest.mark.gpu
def test_an_entry_that_fails_to_compile_is_passed_over(device, folder, tmp_path, monkeypatch):
    def compile_kernel(kernel, key, real=compiler.compile_kernel):
        if kernel.stages == 7:
            raise RuntimeError("ptxas gave up")
        return real(kernel, key)

    card, entry = device_for(device), {"config": CONFIG._replace(stages=7)._asdict()}
    save_entry(table_path(card), card, KEY, entry)
    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    a, b = (torch.ones(rows, 64, dtype=torch.bfloat16, device=device) for rows in (24, 16))
    with pytest.warns(UserWarning, match=rf"{table_path(card).name} is passed over.*ptxas gave up"):
        assert (bt.linear(a, b) == 64).all()
