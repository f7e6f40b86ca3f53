import contextlib
import json

import pytest

import baracuda_triton as bt
from baracuda_triton.backends.lowering import runnable_loop
from baracuda_triton.cli import main
from baracuda_triton.planner import plan_for
from baracuda_triton.planner.candidates import family_of
from baracuda_triton.planner.cost import features_of, predict, profile_of
from baracuda_triton.planner.cost_tables import calibration_path, shipped_tiles, table_text
from baracuda_triton.planner.heuristics import read_tables_again
from baracuda_triton.planner.user_tables import FOLDER_VARIABLE
from baracuda_triton.problem.device import KNOWN_GPUS
from baracuda_triton.tuning import calibrate, fitting
from baracuda_triton.tuning.calibrate import prior_coefficients, search_space
from baracuda_triton.tuning.samples import sample_problems

DEVICE = KNOWN_GPUS["sm80"]
F64_TILES = search_space(DEVICE.arch)["f64"]
SURPRISE = next(tile for tile in F64_TILES if tile[:3] == ("multistage", 64, 64))
F64, BF16 = bt.Shape(2048, 2048, 2048, dtype="f64").problem(DEVICE), bt.Shape(2048, 2048, 2048).problem(DEVICE)
ONE_TILE = table_text("by hand", {"f64": {SURPRISE: prior_coefficients("f64", SURPRISE)}})


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    read_tables_again()
    yield calibration_path(DEVICE)
    read_tables_again()


def true_time(problem, tile, config):
    """A card on which one f64 tile is twice as fast as its prior says, and every other half as fast."""
    work = features_of(problem, profile_of(runnable_loop(problem, config)), config.split)
    return float(predict(work, prior_coefficients(family_of(problem), tile))) * (0.5 if tile == SURPRISE else 2)


@pytest.fixture
def made_up_card(monkeypatch):
    def measure_samples(problem, tiles):
        return [fitting.Sample(problem, tile, x, true_time(problem, tile, x)) for x, tile in tiles.items()]

    problems = [problem for problem in sample_problems(DEVICE) if family_of(problem) == "f64"]
    monkeypatch.setattr(calibrate, "sample_problems", lambda device: problems)
    monkeypatch.setattr(calibrate, "measure_samples", measure_samples)
    monkeypatch.setattr(calibrate, "_megabyte_us", lambda: 0.7)
    monkeypatch.setattr("torch.cuda.device", contextlib.nullcontext)
    for name in ("require_gpu", "compile_in_parallel"):
        monkeypatch.setattr(calibrate, name, lambda *arguments, **options: None)
    return problems


def test_a_calibration_finds_the_fast_tile_and_is_used_from_then_on(made_up_card, path):
    before = plan_for(BF16).config
    assert plan_for(F64).config[:6] != SURPRISE[:6]
    calibrate.calibrate(DEVICE, path)
    assert json.loads(path.read_text())["families"].keys() == {"f64"}
    assert plan_for(F64).config[:6] == SURPRISE[:6] and str(path) in str(plan_for(F64))
    assert plan_for(BF16).config == before
    for problem, tiles in calibrate.planned(made_up_card)[0].items():
        chosen = plan_for(problem).config
        tile = next(tile for tile in F64_TILES if tile[:5] == chosen[:5])
        assert true_time(problem, tile, chosen) < 1.1 * min(true_time(problem, tiles[x], x) for x in tiles)


def test_a_config_that_the_model_prefers_untimed_gets_a_second_look():
    tiles = {tile: prior_coefficients("f64", tile) for tile in F64_TILES}
    first, second = calibrate.planned([F64])[0][F64].items()
    samples = [fitting.Sample(F64, tile, config, 1.0) for config, tile in (first, second)]
    assert calibrate.unmeasured_favourites(samples, {"f64": tiles}) == {}
    assert calibrate.unmeasured_favourites(samples[1:], {"f64": tiles}) == {samples[1]: dict([first])}


def test_a_calibration_with_no_time_to_measure_keeps_the_last_one(made_up_card, path):
    path.write_text(ONE_TILE)
    with pytest.raises(bt.NotSupportedError, match="allow more time"):
        calibrate.calibrate(DEVICE, path, budget_s=1e-9)
    assert path.read_text() == ONE_TILE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_is_read(path, encoding):
    path.write_bytes(ONE_TILE.replace("\n", "\r\n").encode(encoding))
    assert plan_for(F64).config[:6] == SURPRISE[:6]


def test_what_a_calibration_s_tiles_cannot_run_takes_shipped_ones(path):
    tile = next(tile for tile in search_space(DEVICE.arch)["16-bit"] if tile.kernel == "multistage")
    path.write_text(table_text("by hand", {"16-bit": {tile: prior_coefficients("16-bit", tile)}}))
    odd = bt.Shape(2048, 2048, 2047).problem(DEVICE)
    assert plan_for(odd).config[:4] == tile[:4]
    assert plan_for(odd, bt.PlanPreference(max_workspace_bytes=0)).config.kernel == "pointer"


def test_batch_invariant_plans_keep_their_bits_after_a_calibration(path):
    before = plan_for(F64, bt.PlanPreference(batch_invariant=True)).config
    tile = next(tile for tile in F64_TILES if tile[:3] != before[:3])
    path.write_text(table_text("by hand", {"f64": {tile: prior_coefficients("f64", tile)}}))
    read_tables_again()
    assert plan_for(F64, bt.PlanPreference(batch_invariant=True)).config == before != plan_for(F64).config


DAMAGED = {
    "empty": ("", "Expecting value"),
    "cut short": (ONE_TILE[:-9], "Expecting"),
    "newer": (ONE_TILE.replace('"format": 1', '"format": 2'), '"format": 1'),
    "other coefficients": (ONE_TILE.replace("crowding", "queueing"), '"coefficients" must be'),
    "no such kernel": (ONE_TILE.replace("multistage", "warp"), "is not a tile"),
    "negative": (ONE_TILE.replace(", 1.0]", ", -1]"), "numbers from 0"),
    "huge": (ONE_TILE.replace(", 1.0]", f", {10**400}]"), "numbers from 0"),
    "not a number": (ONE_TILE.replace(", 1.0]", ", NaN]"), "numbers from 0"),
}


@pytest.mark.parametrize(("text", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_calibration_is_named_and_passed_over(path, text, cause):
    path.write_text(text)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert "the shipped sm80 table" in plan_for(F64).reason
    assert str(path) in str(caught[0].message) and path.read_text() == text


def test_the_shipped_tiles_are_among_those_that_calibration_tries():
    for arch in {device.arch for device in KNOWN_GPUS.values()}:
        for family, tiles in search_space(arch).items():
            assert set(calibrate.fallbacks(family, arch)) <= shipped_tiles(arch, family).keys() <= set(tiles)


def test_calibrating_into_another_kind_of_file_is_refused(tmp_path, capsys):
    (tmp_path / "model.csv").write_text("m,n,k\n1,2,3\n")
    assert main(["tune", "--calibrate", str(tmp_path / "model.csv")]) != 0
    assert "is not a calibration" in capsys.readouterr().err
    assert (tmp_path / "model.csv").read_text() == "m,n,k\n1,2,3\n"
