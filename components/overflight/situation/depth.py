"""The water depth at flooded buildings and roads, and as a raster, from a terrain model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.warp import reproject

from overflight.analysis.states import State
from overflight.core.arrays import IGNORE, Array
from overflight.core.scheme import Scheme
from overflight.data.crs import (
    WGS84,
    compute_footprint,
    find_intersecting_geometries,
    get_utm_crs,
    reproject_geometry,
)
from overflight.data.rasters import Raster
from overflight.data.terrain import TerrainModel
from overflight.ops.lines import LineSamples
from overflight.situation.tables import Table
from overflight.situation.water_surface import FloodMasks, estimate_water_surface

DEPTH_COLUMNS = "depth_m", "depth_low_m", "depth_high_m"
TOO_COARSE, NO_TERRAIN, NO_EDGE, NO_WATER, ABOVE_WATER = (
    "the terrain model is too coarse",
    "the terrain model has no data there",
    "no true edge of the flood was seen",
    "no flood water was mapped there",
    "the terrain model lies above the water surface",
)
"""The values of `depth_reason`."""
_MAX_TERRAIN_PIXEL_M, _MIN_TERRAIN_PIXELS_PER_BODY = 12, 16
_MIN_CELL_M, _MAX_CELL_COUNT = 1, 4_000_000
_WALL_DISTANCE_M = 2
"""The ground is read this far outside the walls, since terrain models interpolate or omit it under a building."""
_MIN_BUILDING_FRACTION, _MIN_ROAD_FRACTION = 0.3, 0.8
"""The fraction of a feature's samples that must have a depth."""
_RANGE_FACTOR = 1.645
"""The half-width of a 90% range, in standard errors."""
_NODATA = -9999


def add_depths(
    tables: dict[str, Table],
    class_raster_paths: Sequence[Path],
    scheme: Scheme,
    terrain_path: Path,
    depth_raster_paths: Sequence[Path] | None = None,
) -> list[str]:
    """Add `DEPTH_COLUMNS` and `depth_reason` to the buildings and roads in `tables`, and return messages for the user.

    Args:
        tables: The layers of the situation, after reviews. Only flooded features get a depth or a reason.
        class_raster_paths: The class raster of each site.
        scheme: The classes of those rasters.
        terrain_path: The terrain model.
        depth_raster_paths: Where to write the depth raster of each site, or None to write none.
    """
    terrain_model = TerrainModel(terrain_path)
    feature_tables = tables["buildings"], tables["roads"]
    for table in feature_tables:
        table.columns.update({name: np.full(len(table), np.nan) for name in DEPTH_COLUMNS})
        table.columns["depth_reason"] = np.where(table["state"] == State.FLOODED, NO_WATER, None)  # type: ignore[call-overload]
    has_terrain = False
    for site_index, path in enumerate(class_raster_paths):
        with rasterio.open(path) as class_raster:
            site_depth = _SiteDepth(class_raster, scheme, tables, terrain_model)
        has_terrain |= site_depth.has_terrain
        site_depth.measure_features(tables["buildings"], is_road=False)
        site_depth.measure_features(tables["roads"], is_road=True)
        if depth_raster_paths:
            site_depth.write_raster(depth_raster_paths[site_index])
    option = f"--dem {terrain_path.name}"
    if not has_terrain:
        centre = terrain_model.footprint.centroid
        return [
            f"{option} has no data on the imagery, so no depth is known. Its centre is at "
            f"{centre.y:.4f},{centre.x:.4f}. Pass a terrain model of the surveyed area."
        ]
    messages = []
    if not terrain_model.is_unit_declared:
        messages.append(
            f"{option} does not state the unit of its elevations, so they were read as {terrain_model.unit_name}. "
            "If that is wrong, set it with `gdal_edit -units ft` or `-units m`."
        )
    reasons = np.concatenate([table["depth_reason"] for table in feature_tables])
    for reason, count in zip(*np.unique(reasons[reasons.astype(bool)], return_counts=True), strict=True):
        details = f" ({terrain_model.pixel_m:.0f} m pixels)" if reason == TOO_COARSE else ""
        messages.append(f"{option}: the depth of {count} flooded buildings or roads is unknown: {reason}{details}.")
    return messages


class _SiteDepth:
    """The water depth of the site of `class_raster`, on a grid in UTM."""

    def __init__(
        self, class_raster: Raster, scheme: Scheme, tables: dict[str, Table], terrain_model: TerrainModel
    ) -> None:
        self._footprint = compute_footprint(class_raster)
        self._crs = get_utm_crs(*self._footprint.centroid.coords[0])
        west, south, east, north = reproject_geometry(self._footprint, WGS84, self._crs).bounds
        self._cell_m = cell_m = max(_MIN_CELL_M, np.sqrt((east - west) * (north - south) / _MAX_CELL_COUNT))
        self._transform = Affine(cell_m, 0, west, 0, -cell_m, north)
        self._shape = max(2, round((north - south) / cell_m)), max(2, round((east - west) / cell_m))
        terrain = terrain_model.read_grid(self._crs, self._transform, self._shape)
        masks = self._create_masks(class_raster, scheme, tables)
        self.has_terrain = bool((~np.isnan(terrain) & ~masks.outside).any())
        surface = estimate_water_surface(masks, terrain, cell_m, terrain_model.pixel_m)
        body_areas_m2 = np.bincount(surface.body_indices.ravel(), masks.flood.ravel()) * cell_m**2
        is_too_coarse = (terrain_model.pixel_m > _MAX_TERRAIN_PIXEL_M) | (
            body_areas_m2 < _MIN_TERRAIN_PIXELS_PER_BODY * terrain_model.pixel_m**2
        )[surface.body_indices]
        conditions = [surface.body_indices == 0, np.isnan(terrain), is_too_coarse, np.isnan(surface.error_m)]
        self._reasons = None, NO_WATER, NO_TERRAIN, TOO_COARSE, NO_EDGE
        self._reason_indices = np.select(conditions, np.arange(1, 5, dtype=np.uint8))
        self._depth_m = np.where(self._reason_indices == 0, surface.depth_m, np.nan)
        self._error_m = np.hypot(surface.error_m, terrain_model.step_m / np.sqrt(6))
        self._flood = masks.flood

    def _select_shapes(self, shapes: Array) -> tuple[Array, Array]:
        """Return the indices of the WGS84 `shapes` on this site, and those shapes in UTM."""
        indices, shapes = find_intersecting_geometries(shapely.STRtree(shapes), self._footprint)
        return indices, reproject_geometry(shapes, WGS84, self._crs)

    def _rasterize_shapes(self, shapes: Array) -> Array:
        shapes = self._select_shapes(shapes)[1]
        if not len(shapes):
            return np.zeros(self._shape, bool)
        return np.asarray(rasterize(shapes, self._shape, transform=self._transform, dtype="uint8") > 0)

    def _create_masks(self, class_raster: Raster, scheme: Scheme, tables: dict[str, Table]) -> FloodMasks:
        classes = np.full(self._shape, IGNORE, np.uint8)
        reproject(rasterio.band(class_raster, 1), classes, dst_transform=self._transform, dst_crs=self._crs)
        water, buildings = tables["water"], tables["buildings"]
        outside = classes == IGNORE
        roofs = self._rasterize_shapes(buildings.shapes) | np.isin(classes, scheme.get_kind_indices("building"))
        return FloodMasks(
            self._rasterize_shapes(water.shapes[~water["permanent"]]) & ~outside,
            self._rasterize_shapes(water.shapes[water["permanent"]]),
            roofs | np.isin(classes, scheme.canopy_indices),
            outside,
        )

    def measure_features(self, table: Table, *, is_road: bool) -> None:
        """Set the depth columns of the flooded rows of `table` on this site.

        A building gets the median depth around its walls, and a road segment its greatest depth.
        """
        row_indices = np.flatnonzero((table["state"] == State.FLOODED) & np.isnan(table["depth_m"]))
        positions, lines = self._select_shapes(table.shapes[row_indices])
        if not is_road:
            lines = shapely.get_exterior_ring(shapely.buffer(shapely.convex_hull(lines), _WALL_DISTANCE_M, 2))
        samples = LineSamples.from_lines(lines, self._cell_m)
        columns, rows = np.floor(~self._transform @ (*samples.points.T,)).astype(int)
        cells = rows.clip(0, self._shape[0] - 1), columns.clip(0, self._shape[1] - 1)
        depths_m, errors_m, reason_indices = self._depth_m[cells], self._error_m[cells], self._reason_indices[cells]
        for row_index, start, stop in zip(row_indices[positions], samples.offsets, samples.offsets[1:], strict=False):
            reason_counts = np.bincount(reason_indices[start:stop], minlength=len(self._reasons))
            # Samples beyond the water count only if there are no others.
            reason_counts[1] *= reason_counts[1] == stop - start
            if reason_counts[0] < (_MIN_ROAD_FRACTION if is_road else _MIN_BUILDING_FRACTION) * reason_counts.sum():
                table["depth_reason"][row_index] = self._reasons[1 + reason_counts[1:].argmax()]
                continue
            order = start + np.argsort(depths_m[start:stop])[: reason_counts[0]]
            sample_index = order[-1 if is_road else len(order) // 2]
            depths = depths_m[sample_index] + np.array([0, -1, 1]) * _RANGE_FACTOR * errors_m[sample_index]
            table["depth_reason"][row_index] = None if depths[2] > 0 else ABOVE_WATER
            for name, depth_m in zip(DEPTH_COLUMNS, depths.astype(float).clip(0).round(2), strict=True):
                table[name][row_index] = depth_m if depths[2] > 0 else np.nan

    def write_raster(self, path: Path) -> None:
        """Write the depth in metres to `path` as a float32 GeoTIFF, with `_NODATA` where it is dry or unknown."""
        depth_m = np.where(self._flood & (self._depth_m > -_RANGE_FACTOR * self._error_m), self._depth_m, np.nan)
        grid = {"height": self._shape[0], "width": self._shape[1], "crs": self._crs, "transform": self._transform}
        options = {"count": 1, "dtype": "float32", "nodata": _NODATA, "compress": "deflate", "tiled": True}
        with rasterio.open(path, "w", "GTiff", **grid, **options) as raster:
            raster.write(np.nan_to_num(depth_m.clip(0).round(2), nan=_NODATA).astype(np.float32), 1)
            raster.units, raster.descriptions = ["m"], ["water depth above the ground, not above a floor"]
