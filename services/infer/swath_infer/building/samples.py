"""Real tiles for the accuracy gate, read exactly as a request's would be."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from swath import plugins
from swath.access import Access
from swath.config import Config
from swath.errors import SwathError
from swath.plugins import PreprocessJob, Prompt
from swath.tensors import Array, Mask, unpack_mask
from swath.v1.model_pb2 import ModelInfo
from swath.v1.raster_pb2 import RasterInput, Source, TileContext
from swath.v1.request_pb2 import IOProcessorRequest
from swath_infer.manifest import Blueprint
from swath_infer.model_inputs import Tile
from swath_infer.sources import Report

# As many pixels as 16 tiles of 512 px: each costs a forward pass of every variant.
_MAX_PIXELS = 16 * 512**2
_SCENE_SUFFIXES = (".tif", ".tiff", ".jp2")


@dataclass(frozen=True)
class Sample:
    scene: str
    inputs: dict[str, Array]
    valid: Mask


def read_samples(
    folder: Path, blueprint: Blueprint, config: Config, report: Report
) -> list[Sample]:
    """A seeded choice of tiles from the scenes in `folder`, each a file or a folder of bands."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    scenes = [path for path in paths if path.is_dir() or path.suffix.lower() in _SCENE_SUFFIXES]
    if not scenes:
        return []
    reader = plugins.load(plugins.PREPROCESSORS, "raster-tiles")(config)
    limit = max(4, min(64, _MAX_PIXELS // blueprint.imagery.tile_size_px**2))
    rng = random.Random(0)
    rng.shuffle(scenes)
    kept: list[tuple[int, Sample]] = []
    skipped = []
    for path in scenes:
        try:
            chosen = _choose(_prompts(reader, path, blueprint, config), limit, rng)
        except SwathError as error:
            skipped.append(f"{path.name}: {error.message}")
            continue
        kept += enumerate(_sample(path.name, prompt, blueprint) for prompt in chosen)
        # Every scene's first tile comes before any scene's second.
        kept = sorted(kept, key=lambda entry: entry[0])[:limit]
        if len(kept) == limit and kept[-1][0] == 0:
            break
    if skipped:
        report(f"Skipped {len(skipped)} of the sample files, such as {skipped[0]}")
    return [sample for _, sample in kept]


def _prompts(reader: Any, path: Path, blueprint: Blueprint, config: Config) -> Iterator[Prompt]:
    raster = RasterInput(sources=[Source(path=str(path.absolute()))], overlap_px=0)
    with tempfile.TemporaryDirectory(dir=config.scratch_dir) as scratch:
        job = PreprocessJob(
            model=ModelInfo(
                name="the model", raster=blueprint.raster_model(), tasks=["classes", "scores"]
            ),
            request=IOProcessorRequest(raster=raster),
            access=Access(trusted=True),
            limits=config.limits,
            scratch=Path(scratch),
        )
        yield from (
            item for item in reader.prepare(job) if isinstance(item, Prompt) and item.tensors
        )


def _choose(prompts: Iterator[Prompt], count: int, rng: random.Random) -> list[Prompt]:
    """A uniform choice that holds no more than `count` prompts at a time."""
    chosen: list[Prompt] = []
    for seen, prompt in enumerate(prompts):
        place = rng.randint(0, seen)
        chosen.insert(place, prompt)
        del chosen[count:]
    return chosen


def _sample(scene: str, prompt: Prompt, blueprint: Blueprint) -> Sample:
    assert isinstance(prompt.context, TileContext)
    height, width = prompt.context.height_px, prompt.context.width_px
    nodata = unpack_mask(prompt.context.nodata_bits, height, width)
    valid = np.zeros((blueprint.imagery.tile_size_px,) * 2, np.bool_)
    valid[:height, :width] = True if nodata is None else ~nodata
    return Sample(scene, Tile.of(prompt.tensors, blueprint.imagery).graph_inputs(), valid)
