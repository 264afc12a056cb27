import json
from pathlib import Path

import numpy as np
import pytest

from tests.noise import read_map, write_noise
from tests.served import run_swath


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, model="water-index", output="maps/"):
    done = run_swath("run", *arguments, "-o", output, "--model", model, "--json")
    done.statuses = done.stdout and [scene["status"] for scene in json.loads(done.stdout)]
    return done


def test_a_batch_goes_on_past_a_bad_scene_and_picks_up_where_it_stopped():
    maps = {name: write_noise(f"{name}.tif", seed=seed) for seed, name in enumerate("ac")}
    Path("b.tif").write_text("not a raster")
    done = run("a.tif", "b.tif", "c.tif")
    assert (done.returncode, done.statuses) == (2, ["mapped", "failed", "mapped"])
    assert "1 of 3 scenes failed:\n  b.tif: " in done.stderr

    maps |= {name: write_noise(f"{name}.tif", seed=seed) for seed, name in enumerate("bc", 5)}
    done = run("a.tif", "b.tif", "c.tif")
    assert (done.returncode, done.statuses) == (0, ["skipped", "mapped", "mapped"])
    for name, expected in maps.items():
        np.testing.assert_array_equal(read_map(f"maps/{name}.tif"), expected)


def test_another_option_or_model_or_a_missing_file_maps_again():
    write_noise("a.tif")
    flags = ("a.tif", "--vector", "maps/", "--overlap", "0")
    assert [run("a.tif").statuses, run(*flags).statuses] == [["mapped"], ["mapped"]]
    assert run(*flags).statuses == ["skipped"]
    Path("maps/a.geojson").unlink()
    assert run(*flags).statuses == ["mapped"]
    assert run(*flags, model="flood-tiny").statuses == ["mapped"]


def test_names_that_collide_are_refused_before_any_work():
    Path("other").mkdir()
    write_noise("a.tif")
    write_noise("other/A.tiff")
    done = run("a.tif", "other/A.tiff")
    assert done.returncode == 2
    assert "would both be mapped to" in done.stderr
    assert not Path("maps").exists()


@pytest.mark.parametrize("output", ["maps/", "file://{}/maps/"])
def test_a_file_that_is_not_a_map_of_ours_is_not_replaced(output, tmp_path):
    Path("maps").mkdir()
    write_noise("a.tif")
    write_noise("maps/a.tif", count=2)
    labels = Path("maps/a.tif").read_bytes()
    assert run("a.tif", output=output.format(tmp_path)).statuses == ["failed"]
    assert Path("maps/a.tif").read_bytes() == labels


def test_a_map_on_the_server_keeps_its_scene_s_name(tmp_path):
    (maps := tmp_path / "my maps").mkdir()
    expected = write_noise("a%20b.tif")
    assert run("a%20b.tif", output=f"{maps.as_uri()}/").statuses == ["mapped"]
    np.testing.assert_array_equal(read_map(maps / "a%20b.tif"), expected)
