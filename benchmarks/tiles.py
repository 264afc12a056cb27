"""One tile for the engine benchmarks, and TerraTorch's own answer to it."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from benchmarks.seeded_models import BANDS
from swath.tensors import Array

SCALE = 0.0001
SENTINEL_2_NUMBERS = [2, 3, 4, 9, 12, 13]


def chips_folder() -> Path | None:
    """Sen1Floods11's chips, if TEST_IMAGERY is set."""
    imagery = os.environ.get("TEST_IMAGERY")
    return Path(imagery, "sen1floods11") if imagery else None


def tile_prompt() -> dict[str, Array]:
    """A real chip where there is one, and else synthetic noise. It prints which."""
    if chips := chips_folder():
        with rasterio.open(chips / "India_900498_S2Hand.tif") as chip:
            pixels = chip.read(SENTINEL_2_NUMBERS)
    else:
        pixels = np.random.default_rng(0).integers(100, 4000, (6, 512, 512), np.int16)
    print(f"pixels: {'a Sen1Floods11 chip' if chips else 'synthetic noise'}")
    return {"pixel_values": pixels, "scale": np.full(6, SCALE)}


def terratorch_scores(model: Any, name: str, pixels: Array) -> Array:
    """Eager float32 TerraTorch on integer pixels, normalised by its own datamodule's figures."""
    import torch
    from terratorch.datamodules import fire_scars, sen1floods11

    data = sen1floods11 if name == "flood" else fire_scars
    means, stds = (np.array([by[band] for band in BANDS]) for by in (data.MEANS, data.STDS))
    normalised = (pixels * SCALE - means[:, None, None]) / stds[:, None, None]
    with torch.no_grad():
        scores: Array = model(torch.from_numpy(normalised).float()[None]).output[0].numpy()
    return scores
