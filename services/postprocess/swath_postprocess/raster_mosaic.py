"""The `raster-mosaic` postprocessor: tiles in; a map, its summary and any other outputs out."""

from collections.abc import Iterator
from contextlib import ExitStack

from swath.config import Config
from swath.plugins import Folded, Output, PostprocessJob
from swath_postprocess.raster.areas import PixelAreas
from swath_postprocess.raster.maps import ClassMap, ValueMap
from swath_postprocess.raster.tiles import Layout


class RasterMosaic:
    def __init__(self, config: Config) -> None:
        pass

    def fold(self, job: PostprocessJob, outputs: Iterator[Output]) -> Folded:
        layout = Layout.of(job)
        areas = PixelAreas.of(layout.grid)
        with ExitStack() as stack:
            kind = ClassMap if job.model.raster.classes else ValueMap
            mosaic = kind(job, layout, areas, stack)
            for tile in layout.tiles(job, outputs):
                mosaic.add(tile)
            result, files = mosaic.finish()
        return Folded(result, files)
