"""Reading of a terrain model in any coordinate system, with its elevations converted to metres."""

import re
from pathlib import Path

import numpy as np
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.warp import Resampling, reproject, transform_bounds
from rasterio.windows import Window

from overflight.core.arrays import Array
from overflight.core.errors import InputError, prefix_input_errors
from overflight.data.crs import WGS84, LocalProjection, compute_footprint, has_geodetic_crs, reproject_from_wgs84
from overflight.data.rasters import Raster, open_raster

_UNIT_PATTERNS = {
    r"m|met(er|re)s?": ("metres", 1.0),
    r"(us|international|intl?)?(survey)?(ft|foot|feet)(us|intl?|international)?": ("feet", 0.3048),
    r"cm|centimet(er|re)s?": ("centimetres", 0.01),
    r"mm|millimet(er|re)s?": ("millimetres", 0.001),
}
_VERTICAL_UNIT_PATTERN = re.compile(r'VERT(?:_CS|CRS)\[.*?UNIT\["([^"]+)"')
_MIN_ELEVATION_M, _MAX_ELEVATION_M = -450, 8900
"""Values outside this range, such as -9999, mark missing data even if the file does not declare them."""


class TerrainModel:
    """The raster of ground elevations at `path`, which `--dem` names. An invalid file raises `InputError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with prefix_input_errors(f"--dem {path}"), open_raster(path) as raster:
            if not has_geodetic_crs(raster):
                raise InputError("the raster has no coordinate system. Assign one in a GIS, or add its .prj file.")
            if raster.count >= 3 and raster.dtypes[0] == "uint8":
                raise InputError("the raster is a colour image. Pass a terrain model with elevations in band 1.")
            self.pixel_m = max(LocalProjection(raster).pixel_size_m)
            self.footprint: shapely.Geometry = compute_footprint(raster)
            """The outline in WGS84."""
            self.unit_name, unit_m, self.is_unit_declared = _find_vertical_unit(raster)
            self._scale, self._offset = raster.scales[0] * unit_m, raster.offsets[0] * unit_m
            self.step_m: float = abs(self._scale) if np.dtype(raster.dtypes[0]).kind in "iu" else 0
            """The quantisation of the elevations."""

    def read_grid(self, crs: CRS, transform: Affine, shape: tuple[int, int]) -> Array:
        """Return the elevations in metres on a north-up grid, (height, width) float32, with NaN for missing data."""
        elevations = np.full(shape, np.nan, np.float32)
        (west, north), (east, south) = transform @ (0, 0), transform @ shape[::-1]
        bounds = transform_bounds(crs, WGS84, west, south, east, north)
        outline = shapely.box(*bounds[:2], bounds[2] + 360 * (bounds[2] < bounds[0]), bounds[3])
        with prefix_input_errors(f"--dem {self.path}"), open_raster(self.path) as raster:
            if (window := self._find_window(raster, np.array([outline]))) is None:
                return elevations
            # A model that is much finer than the grid is read at a reduced size.
            reduction = max(1, min(window.width / shape[1], window.height / shape[0]) / 2)
            out_shape = max(1, round(window.height / reduction)), max(1, round(window.width / reduction))
            scaling = Affine.scale(window.width / out_shape[1], window.height / out_shape[0])
            reproject(
                self._read_metres(raster, window, out_shape),
                elevations,
                src_transform=raster.transform @ Affine.translation(window.col_off, window.row_off) @ scaling,
                src_crs=raster.crs,
                src_nodata=np.nan,
                dst_transform=transform,
                dst_crs=crs,
                dst_nodata=np.nan,
                resampling=Resampling.bilinear,
                apply_vertical_shift=False,
            )
        return elevations

    def sample_elevations(self, positions: Array) -> Array:
        """Return the elevation in metres at each of `positions`, (points, 2) latitude and longitude, or NaN."""
        elevations = np.full(len(positions), np.nan)
        with prefix_input_errors(f"--dem {self.path}"), open_raster(self.path) as raster:
            for index, point in enumerate(shapely.points(np.reshape(positions, (-1, 2))[:, ::-1])):
                if window := self._find_window(raster, np.array([point]), margin_px=0):
                    elevations[index] = self._read_metres(raster, window, (1, 1))[0, 0]
        return elevations

    def _find_window(self, raster: Raster, shapes: Array, margin_px: int = 2) -> Window | None:
        """Return the window of `raster` around the WGS84 `shapes`, or None if they lie outside it."""
        try:
            points = shapely.get_coordinates(reproject_from_wgs84(shapes, raster))
        except InputError:  # The projection of a distant model may be undefined here.
            return None
        pixels = np.floor(np.column_stack(~raster.transform @ (*points.T,)))
        size = raster.shape[::-1]
        start, stop = (pixels.min(axis=0) - margin_px).clip(0, size), (pixels.max(axis=0) + 1 + margin_px).clip(0, size)
        return Window(*start.astype(int), *(stop - start).astype(int)) if (stop > start).all() else None

    def _read_metres(self, raster: Raster, window: Window, out_shape: tuple[int, int]) -> Array:
        values = raster.read(1, window=window, out_shape=out_shape, masked=True).astype(float).filled(np.nan)
        values = values * self._scale + self._offset
        return np.where((values > _MIN_ELEVATION_M) & (values < _MAX_ELEVATION_M), values, np.nan).astype(np.float32)


def _find_vertical_unit(raster: Raster) -> tuple[str, float, bool]:
    """Return the name and the size in metres of the elevation unit of `raster`, and whether the file declares it.

    The unit of band 1 has precedence over that of a vertical CRS. Without either, the horizontal unit is assumed.
    """
    vertical_match = _VERTICAL_UNIT_PATTERN.search(raster.crs.to_wkt())
    declared_unit = raster.units[0] or (vertical_match and vertical_match[1])
    unit = declared_unit or (raster.crs.linear_units if raster.crs.is_projected else "m")
    for pattern, (name, size_m) in _UNIT_PATTERNS.items():
        if re.fullmatch(pattern, re.sub(r"[\W_]", "", unit.lower())):
            return name, size_m, bool(declared_unit)
    raise InputError(f"the elevation unit '{unit}' is unknown. Set it to m or ft, as with `gdal_edit -units m`.")
