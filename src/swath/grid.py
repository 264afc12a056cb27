"""A raster's size and georeference, and how tiles lie on it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import rasterio.warp
from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.transform import GCPTransformer

from swath.config import Limits
from swath.errors import InvalidInputError, LimitError
from swath.tensors import Array
from swath.v1 import raster_pb2
from swath.v1.infer_pb2 import Pooling
from swath.v1.model_pb2 import RasterModel

WGS84 = "EPSG:4326"
_WGS84_RADIUS_M = 6378137.0
_WGS84_ECCENTRICITY_SQUARED = 6.69437999014e-3


@dataclass(frozen=True)
class Grid:
    height: int
    width: int
    crs: CRS | None = None
    transform: Affine | None = None
    control_points: tuple[GroundControlPoint, ...] = ()

    @classmethod
    def of(cls, dataset: Any) -> Self:
        """The grid of an open rasterio dataset."""
        if not dataset.transform.is_identity:
            return cls(dataset.height, dataset.width, dataset.crs or None, dataset.transform)
        points, crs = dataset.gcps
        return cls(dataset.height, dataset.width, crs or dataset.crs or None, None, tuple(points))

    @classmethod
    def from_message(cls, message: raster_pb2.Grid) -> Self:
        return cls(
            message.height_px,
            message.width_px,
            CRS.from_wkt(message.crs_wkt) if message.crs_wkt else None,
            Affine(*message.transform) if message.transform else None,
            tuple(
                GroundControlPoint(p.row, p.column, p.x, p.y, p.z) for p in message.control_points
            ),
        )

    @classmethod
    def checked(cls, message: raster_pb2.Grid, limits: Limits) -> Self:
        """`from_message` for a message that a client may have written."""
        height, width = message.height_px, message.width_px
        if not height or not width:
            raise InvalidInputError(f"the grid is {height} × {width} px; the least is 1 × 1")
        if max(height, width) > limits.side_px or height * width > limits.job_px:
            raise LimitError(
                f"the grid is {height:,} × {width:,} px; limits.side_px allows "
                f"{limits.side_px:,} a side and limits.job_px {limits.job_px:,} in all"
            )
        points = [(p.row, p.column, p.x, p.y, p.z) for p in message.control_points]
        finite = np.isfinite(message.transform).all() and np.isfinite(points).all()
        if len(message.transform) not in (0, 6) or not finite:
            raise InvalidInputError(
                "the grid's transform must be 6 finite numbers, and its control points finite"
            )
        try:
            with rasterio.Env():  # Without one, GDAL also prints its complaint.
                return cls.from_message(message)
        except CRSError:
            raise InvalidInputError("the grid's crs_wkt is not a CRS in well-known text") from None

    def to_message(self) -> raster_pb2.Grid:
        return raster_pb2.Grid(
            height_px=self.height,
            width_px=self.width,
            crs_wkt=self.crs.to_wkt(version="WKT2_2019") if self.crs else "",
            transform=tuple(self.transform)[:6] if self.transform is not None else (),
            control_points=[
                raster_pb2.ControlPoint(row=p.row, column=p.col, x=p.x, y=p.y, z=p.z or 0)
                for p in self.control_points
            ],
        )

    def coarsened(self, factor: int) -> "Grid":
        """The grid from the same corner whose pixels each cover `factor` by `factor` of these."""
        return self.part(0, 0, factor, -(-self.height // factor), -(-self.width // factor))

    def part(self, top: int, left: int, step: float, height: int, width: int) -> "Grid":
        """The grid that starts at one of these pixels, and whose own are `step` times the size."""
        placement = Affine(step, 0, left, 0, step, top)
        transform = None if self.transform is None else self.transform @ placement
        points = tuple(
            GroundControlPoint((p.row - top) / step, (p.col - left) / step, p.x, p.y, p.z)
            for p in self.control_points
        )
        return Grid(height, width, self.crs, transform, points)

    @property
    def profile(self) -> dict[str, Any]:
        """The arguments that make `rasterio.open` write this grid."""
        profile = {"height": self.height, "width": self.width, "crs": self.crs}
        if self.control_points:
            return profile | {"gcps": list(self.control_points), "crs": self.crs or CRS()}
        return profile | {"transform": self.transform}

    @property
    def is_on_earth(self) -> bool:
        """Whether its pixels have a longitude and latitude."""
        placed = self.transform is not None or len(self.control_points) >= 3
        return placed and self.crs is not None and (self.crs.is_projected or self.crs.is_geographic)

    def lon_lat(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """WGS 84 degrees of positions counted in pixels from the top left corner."""
        if self.transform is not None:
            a, b, c, d, e, f = tuple(self.transform)[:6]
            xs, ys = a * columns + b * rows + c, d * columns + e * rows + f
        else:
            with rasterio.Env(), GCPTransformer(list(self.control_points)) as transformer:
                xs, ys = transformer.xy(rows.ravel(), columns.ravel(), offset="ul")
        lon, lat = rasterio.warp.transform(self.crs, WGS84, np.ravel(xs), np.ravel(ys))
        return np.reshape(lon, rows.shape), np.reshape(lat, rows.shape)

    def pixel_area_m2(self, rows: Array, columns: Array) -> Array:
        """The ground area of a pixel centred on each position.

        It is measured between points in space, which know nothing of poles or the antimeridian.
        """
        lon, lat = np.radians(
            self.lon_lat(
                np.stack([rows - 0.5, rows + 0.5, rows, rows]),
                np.stack([columns, columns, columns - 0.5, columns + 0.5]),
            )
        )
        radius = _WGS84_RADIUS_M / np.sqrt(1 - _WGS84_ECCENTRICITY_SQUARED * np.sin(lat) ** 2)
        top, bottom, left, right = np.stack(
            [
                radius * np.cos(lat) * np.cos(lon),
                radius * np.cos(lat) * np.sin(lon),
                radius * (1 - _WGS84_ECCENTRICITY_SQUARED) * np.sin(lat),
            ],
            axis=-1,
        )
        area: Array = np.linalg.norm(np.cross(bottom - top, right - left), axis=-1)
        return area


def tile_starts(length: int, tile_size: int, overlap: int) -> range:
    """Where tiles start along one axis. The last one may reach past the end."""
    return range(0, max(length - overlap, 1), tile_size - overlap)


def map_pooling(plan: raster_pb2.RasterPlan, tile_count: int, model: RasterModel) -> Pooling:
    """What a map needs from each tile: class ids, which are far smaller, wherever they will do."""
    if plan.outputs.probabilities or not model.classes:
        return Pooling(task="scores")
    if plan.overlap_px and tile_count > 1:
        return Pooling(task="scores", edge_px=plan.overlap_px)
    return Pooling(task="classes")
