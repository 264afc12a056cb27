"""The ways of saving a scene, and of asking for its map, that the benchmarks compare."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from benchmarks import scenes
from benchmarks.parts import NO_CACHE
from benchmarks.scenes import ALL_BANDS, DEFLATE, SIX_BANDS, TILED
from benchmarks.usage import Cost, cost_of
from tests.served import SWATH, WITH_DOUBLES
from tests.servers import FileServer

TILE_PX = 512
CLASSES = 32
MODELS: dict[str, Any] = {
    "water-index": {},
    "many-classes": {
        "source": "water-index",
        "engine": "painting",
        "options": {"classes": CLASSES},
    },
}
"""The second needs `tests.served.WITH_DOUBLES`."""
_WIDE_ROWS, _WIDE_PX = 990, 100_000


@dataclass(frozen=True)
class Case:
    path: Path
    url: str = ""
    """Where the file is to be fetched from, if it is."""
    model: str = "water-index"
    outputs: Mapping[str, str] = field(default_factory=dict)
    """File names, by the option that asks for each."""

    def run(self, scratch: Path, *options: str, status: int = 0) -> Cost:
        """`swath run`, in one process."""
        config = scratch / "swath.yaml"
        config.write_text(yaml.safe_dump({"models": MODELS, **NO_CACHE}))
        command = [*SWATH, "run", self.url or str(self.path), "--output=map.tif", *options]
        command += [f"--{option}={name}" for option, name in self.outputs.items()]
        command += [f"--model={self.model}", f"--config={config}"]
        return cost_of(command, status, cwd=scratch, env=os.environ | WITH_DOUBLES)


def cases(server: FileServer, side_px: int) -> dict[str, Case]:
    """Each on a square scene, but for two that are very wide. Those are left out beside a chip."""
    folder = server.folder

    def saved(name: str, bands: tuple[str, ...] = SIX_BANDS, **options: Any) -> Case:
        path = folder / f"{name}-{side_px}.tif"
        return Case(scenes.build(path, side_px, side_px, bands, **TILED | options))

    tiled = scenes.mosaic(folder, side_px)
    found = {
        "tiled": Case(tiled),
        "striped": Case(scenes.mosaic(folder, side_px, striped=True)),
        "LZW": saved("lzw", compress="lzw", predictor=2),
        "13 bands": saved("13-bands", ALL_BANDS, **DEFLATE),
        "band files": Case(scenes.band_files(folder, side_px)),
        "JPEG 2000 band files": Case(scenes.band_files(folder, side_px, jpeg2000=True)),
        "over HTTP": Case(tiled, f"{server.url}/{tiled.name}"),
        "90% nodata": saved("mostly-nodata", filled=0.1, **DEFLATE),
    }
    for layout in ("tiled", "striped") if side_px > TILE_PX else ():
        wide = scenes.mosaic(folder, _WIDE_ROWS, _WIDE_PX, striped=layout == "striped")
        found[f"{_WIDE_PX:,} px wide, {layout}"] = Case(wide)
    return found | {
        f"{CLASSES} classes": Case(tiled, model="many-classes"),
        "with a preview": Case(tiled, outputs={"preview": "preview.png"}),
        "with probabilities": Case(tiled, outputs={"probabilities": "probabilities.tif"}),
        "with polygons": Case(tiled, outputs={"vector": "polygons.geojson"}),
    }
