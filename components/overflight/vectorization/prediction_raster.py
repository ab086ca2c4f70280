"""The prediction for a mosaic or a flight, as a georeferenced raster at the working resolution."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from overflight.core.arrays import IGNORE, Array
from overflight.core.scheme import Scheme
from overflight.data.cog import (
    create_scratch_raster,
    is_window_unwritten,
    read_window,
    write_class_metadata,
    write_window,
)
from overflight.data.crs import create_metric_projection
from overflight.data.rasters import Raster
from overflight.inference.bands import DEFAULT_PIXEL_M, STORED_BAND_COUNT, PredictionBands
from overflight.ops.windows import PixelWindow, create_window_grid, split_by_size

_TILE_SIZE_PX = 512


def create_prediction_raster(path: Path, shape: tuple[int, ...], crs: CRS | None, transform: Affine) -> Raster:
    """Create a raster at `path` for the bands that `PredictionBands.to_array` returns."""
    return create_scratch_raster(path, shape, STORED_BAND_COUNT, nodata=IGNORE, crs=crs, transform=transform)


class PredictionRaster:
    """A read-only prediction raster. Its shapes are in pixel coordinates: (column, row) from the top left corner."""

    def __init__(self, raster: Raster, is_uncertain: bool = False) -> None:
        """Wrap the open `raster`. With `is_uncertain`, every pixel is uncertain, whatever is stored."""
        self.raster = raster
        self.shape: tuple[int, int] = raster.shape
        self.projection = create_metric_projection(raster)
        self.pixel_m = float(np.mean(self.projection.pixel_size_m)) if self.projection else DEFAULT_PIXEL_M
        self._min_uncertainty = 100 if is_uncertain else 0

    def read_window(self, window: PixelWindow) -> PredictionBands:
        """Read `window`, which must lie within the raster."""
        return PredictionBands.from_array(read_window(self.raster, window), self._min_uncertainty)

    def is_empty(self, window: PixelWindow) -> bool:
        """Return True if `window` was never written, without reading its pixels."""
        return is_window_unwritten(self.raster, window)

    def write_classes(self, path: Path, scheme: Scheme) -> None:
        """Write the mask to `path` as a GeoTIFF with the class names and colours of `scheme`."""
        grid = {"crs": self.raster.crs, "transform": self.raster.transform, "nodata": IGNORE}
        with create_scratch_raster(path, self.shape, 1, **grid, compress="deflate", zlevel=3) as class_raster:
            write_class_metadata(class_raster, scheme)
            for window in create_window_grid(self.shape, 4 * _TILE_SIZE_PX, split_by_size):
                if not self.is_empty(window):
                    write_window(class_raster, window, self.read_window(window).mask[None])

    def sample_points(self, points: Array) -> PredictionBands:
        """Return the values at `points`, (rows, points, 2), each as (rows, points). A row's points must be close."""
        values = np.full((self.raster.count, *points.shape[:2]), IGNORE, np.uint8)
        tile_keys = np.floor(points[:, 0] / _TILE_SIZE_PX).astype(int) @ np.array([1, 2**24])
        order = np.argsort(tile_keys, kind="stable")
        for tile_rows in np.split(order, np.flatnonzero(np.diff(tile_keys[order])) + 1):
            pixels = np.floor(points[tile_rows]).astype(int)
            row_indices, point_indices = np.nonzero(((pixels >= 0) & (pixels < self.shape[::-1])).all(axis=2))
            if len(row_indices):
                pixels = pixels[row_indices, point_indices]
                (left, top), (right, bottom) = pixels.min(axis=0), pixels.max(axis=0) + 1
                bands = read_window(self.raster, (slice(top, bottom), slice(left, right)))
                values[:, tile_rows[row_indices], point_indices] = bands[:, pixels[:, 1] - top, pixels[:, 0] - left]
        return PredictionBands.from_array(values, self._min_uncertainty)

    def to_map_coordinates(self, shapes: Any) -> Array:
        """Transform `shapes` from pixel coordinates to the raster's CRS."""
        return _transform_shapes(shapes, self.raster.transform)

    def to_pixel_coordinates(self, shapes: Any) -> Array:
        """Transform `shapes` from the raster's CRS to pixel coordinates."""
        return _transform_shapes(shapes, ~self.raster.transform)

    def measure_in_metres(self, measure: Callable[[Any], Array], shapes: Array) -> Array:
        """Apply `measure` (length or area) in metres to `shapes` in the raster's CRS. Return NaN without a scale."""
        return (
            measure(self.projection.project_to_metres(shapes)).round(2)
            if self.projection
            else np.full(len(shapes), np.nan)
        )


def _transform_shapes(shapes: Any, transform: Affine) -> Array:
    return np.asarray(shapely.transform(np.array(shapes, object), lambda xy: np.column_stack(transform @ (*xy.T,))))
