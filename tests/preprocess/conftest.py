import numpy as np
import pytest
import rasterio

import swath
from tests.noise import read_map


@pytest.fixture(scope="package")
def pipeline():
    with swath.Pipeline(model="water-index") as started:
        yield started


@pytest.fixture
def mapped(pipeline, tmp_path):
    """Maps a scene, and gives the map's pixels."""

    def run(inputs, **options):
        pipeline.run(inputs, tmp_path / "out/map.tif", **options)
        return read_map(tmp_path / "out/map.tif")

    (tmp_path / "out").mkdir()
    return run


@pytest.fixture(scope="package")
def chip(imagery):
    """All 13 bands of a real chip with water, land and no missing pixel."""
    with rasterio.open(imagery / "sen1floods11/Spain_7370579_S2Hand.tif") as file:
        return file.read().astype(np.uint16)
