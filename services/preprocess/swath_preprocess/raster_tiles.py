"""The `raster-tiles` preprocessor: a scene in, a prompt for each of its tiles out."""

from collections.abc import Iterator

import numpy as np
import rasterio
from rasterio.windows import Window

from swath.config import Config
from swath.errors import InvalidInputError
from swath.grid import Grid, tile_starts
from swath.plugins import Plan, PreprocessJob, Prompt
from swath.tensors import encode, pack_mask
from swath.v1.infer_pb2 import Pooling
from swath.v1.raster_pb2 import RasterPlan, TileContext

_BANDS_BY_COUNT = {13: [2, 3, 4, 9, 12, 13], 12: [2, 3, 4, 9, 11, 12], 6: [1, 2, 3, 4, 5, 6]}


class RasterTiles:
    def __init__(self, config: Config) -> None:
        pass

    def prepare(self, job: PreprocessJob) -> Iterator[Plan | Prompt]:
        request, model = job.request.raster, job.model.raster
        source, size = request.sources[0], model.tile_size_px
        if source.HasField("content"):
            path = job.scratch / "scene"
            path.write_bytes(source.content)
        else:
            path = job.access.path(source.path) if source.path else job.uploads[source.upload]
        overlap = request.overlap_px if request.HasField("overlap_px") else 32
        with rasterio.open(path, driver="GTiff") as dataset:
            if dataset.count not in _BANDS_BY_COUNT:
                raise InvalidInputError(f"the scene has {dataset.count} bands; give --bands")
            grid = Grid.of(dataset)
            rows, columns = (tile_starts(n, size, overlap) for n in dataset.shape)
            count = len(rows) * len(columns)
            step = -(-max(dataset.shape) // 1500) if request.outputs.preview else 0
            blend = (overlap and count > 1) or request.outputs.probabilities or not model.classes
            plan = RasterPlan(
                grid=grid.to_message(),
                overlap_px=overlap,
                outputs=request.outputs,
                preview_step_px=step,
            )
            yield Plan(count, plan)
            for row in rows:
                for column in columns:
                    window = Window(column, row, size, size)
                    values = dataset.read(_BANDS_BY_COUNT[dataset.count], window=window)
                    invalid = ((values == dataset.nodata) | ~np.isfinite(values)).any(axis=0)
                    values[:, invalid] = 0
                    height, width = invalid.shape
                    scale = np.full(6, 1.0 if values.dtype.kind == "f" else 1e-4)
                    context = TileContext(
                        row=row,
                        column=column,
                        height_px=height,
                        width_px=width,
                        nodata_bits=pack_mask(invalid),
                    )
                    if step:
                        shown = values[2::-1, -row % step :: step, -column % step :: step]
                        encode((shown * scale[0]).astype(np.float32), context.true_color)
                    pad = ((0, size - height), (0, size - width))
                    tensors = {
                        "pixel_values": np.pad(values, ((0, 0), *pad), "reflect"),
                        "scale": scale,
                        "offset": np.zeros(6),
                    }
                    if invalid.any():
                        tensors["nodata_bits"] = np.packbits(np.pad(invalid, pad, "reflect"))
                    pooling = Pooling(task="scores" if blend else "classes")
                    yield Prompt({} if invalid.all() else tensors, pooling, context)
