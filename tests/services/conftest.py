import pytest

from tests.noise import write_noise


@pytest.fixture(scope="package")
def long_scene(tmp_path_factory):
    """Forty tiles, and their right map."""
    path = tmp_path_factory.mktemp("scene") / "long.tif"
    return path, write_noise(path, 24, 480 * 40)


@pytest.fixture(scope="package")
def chip(tmp_path_factory):
    path = tmp_path_factory.mktemp("scene") / "chip.tif"
    return path, write_noise(path)
