"""Coordinate reference systems (CRS): reprojection, and ground distances in metres in any CRS."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.warp import transform
from shapely.affinity import affine_transform, translate

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.rasters import Raster, is_georeferenced

WGS84 = CRS.from_epsg(4326)
_LONGITUDE_PERIOD = 360
_MAX_UNWRAPPED_DEGREES = 10
_EARTH_RADIUS_M = 6_371_000


def reproject_geometry(geometry: Any, source_crs: CRS, target_crs: CRS) -> Any:
    """Reproject `geometry`, one geometry or an array of them, from `source_crs` to `target_crs`."""
    return (
        geometry
        if source_crs == target_crs
        else shapely.transform(geometry, _create_transformer(source_crs, target_crs))
    )


def _create_transformer(source_crs: CRS, target_crs: CRS) -> Callable[[Array], Array]:
    def transform_points(points: Array) -> Array:
        try:
            transformed = np.column_stack(transform(source_crs, target_crs, *points.T)) if len(points) else points
        except Exception as error:  # rasterio keeps PROJ's errors in a private module.
            raise InputError(
                f"the coordinates are invalid in the declared CRS ({error}). Assign the correct CRS in a GIS."
            ) from error
        if not np.isfinite(transformed).all():
            raise InputError("the coordinates are not finite after reprojection. Assign the correct CRS in a GIS.")
        return transformed

    return transform_points


def convert_to_cartesian(positions: Array) -> Array:
    """Convert `positions`, (points, 2) latitude and longitude, to (points, 3) metres on a spherical earth.

    Short Euclidean distances between the results equal ground distances.
    """
    latitude, longitude = np.radians(positions).T
    axis_distance = _EARTH_RADIUS_M * np.cos(latitude)
    return np.column_stack(
        [axis_distance * np.cos(longitude), axis_distance * np.sin(longitude), _EARTH_RADIUS_M * np.sin(latitude)]
    )


def compute_spherical_lengths(lines: Array) -> Array:
    """Return the length in metres of each of the WGS84 `lines`, to within 0.5%."""
    points, geometry_indices = shapely.get_coordinates(lines, return_index=True)
    segment_lengths = np.linalg.norm(np.diff(convert_to_cartesian(points[:, ::-1]), axis=0), axis=1)
    return np.bincount(geometry_indices[1:], segment_lengths * (np.diff(geometry_indices) == 0), len(lines)).astype(
        float
    )


def get_utm_crs(longitude: float, latitude: float) -> CRS:
    """Return the WGS84 UTM zone that contains `longitude` and `latitude`, in degrees."""
    return CRS.from_epsg((32601 if latitude >= 0 else 32701) + int((longitude + 180) // 6) % 60)


def has_geodetic_crs(raster: Raster) -> bool:
    """Return True if the coordinates of `raster` can be transformed to longitude and latitude."""
    return is_georeferenced(raster) and bool(raster.crs and (raster.crs.is_geographic or raster.crs.is_projected))


class LocalProjection:
    """An equal-area projection centred on a raster. Lengths are accurate to 0.01% within 150 km of the centre."""

    def __init__(self, raster: Raster) -> None:
        self.crs = raster.crs
        self.transform = raster.transform
        column, row = raster.width / 2, raster.height / 2
        centre = _create_transformer(self.crs, WGS84)(np.array([self.transform @ (column, row)]))[0]
        self.longitude, self.latitude = centre.tolist()
        if abs(self.latitude) > 90:
            raise InputError(
                f"the CRS is in degrees, but the centre's latitude is {self.latitude:.6g}, outside -90 to 90. "
                "Assign the correct CRS in a GIS."
            )
        self.longitude = (self.longitude + 180) % _LONGITUDE_PERIOD - 180
        self.metric_crs = CRS.from_dict(
            proj="laea", lat_0=self.latitude, lon_0=self.longitude, datum="WGS84", units="m"
        )
        pixel_width_m, pixel_height_m = np.linalg.norm(self._compute_pixel_axes(column, row), axis=1).tolist()
        self.pixel_size_m: tuple[float, float] = pixel_height_m, pixel_width_m
        """The height and width of the central pixel."""

    def _compute_pixel_axes(self, column: float, row: float) -> Array:
        corners = [
            self.transform @ (column + column_offset, row + row_offset)
            for column_offset, row_offset in ((0, 0), (1, 0), (0, 1))
        ]
        transformed = _create_transformer(self.crs, self.metric_crs)(np.array(corners))
        return transformed[1:] - transformed[0]  # type: ignore[no-any-return]

    def get_pixel_area_m2(self, column: float, row: float) -> float:
        """Return the area in square metres of the pixel at `column` and `row`."""
        return abs(float(np.linalg.det(self._compute_pixel_axes(column, row))))

    def project_to_metres(self, geometry: Any) -> Any:
        """Reproject `geometry` from the raster's CRS to `metric_crs`, in which lengths and areas are in metres."""
        return reproject_geometry(geometry, self.crs, self.metric_crs)


class SiteGrid:
    """The scale of a raster in an engineering CRS, such as a site grid in metres or feet, with no geodetic datum."""

    def __init__(self, raster: Raster, unit_m: float) -> None:
        self._unit_m = unit_m
        a, b, _, d, e, _ = raster.transform[:6]
        self.pixel_size_m = unit_m * float(np.hypot(b, e)), unit_m * float(np.hypot(a, d))
        """The height and width of a pixel."""
        self._pixel_area_m2 = abs(a * e - b * d) * unit_m**2

    def get_pixel_area_m2(self, column: float, row: float) -> float:
        """Return the area of a pixel in square metres, which is independent of `column` and `row`."""
        return float(self._pixel_area_m2)

    def project_to_metres(self, geometry: Any) -> Any:
        """Scale `geometry` from the raster's unit to metres."""
        return shapely.transform(geometry, lambda points: points * self._unit_m)


def create_metric_projection(raster: Raster) -> LocalProjection | SiteGrid | None:
    """Return the projection that measures `raster` in metres, or None if it has no CRS with a known unit."""
    if has_geodetic_crs(raster):
        return LocalProjection(raster)
    if is_georeferenced(raster) and raster.crs:
        with suppress(CRSError):
            name, unit_m = raster.crs.units_factor
            if name.lower() != "unknown":
                return SiteGrid(raster, unit_m)
    return None


def reproject_to_wgs84(geometries: Array, crs: CRS) -> Array:
    """Reproject `geometries` from `crs` to WGS84.

    A geometry that crosses the antimeridian is not split, and has longitudes beyond 180 degrees.
    """
    transformed = reproject_geometry(geometries, crs, WGS84)
    if not len(geometries):
        return np.asarray(transformed)
    points, geometry_indices = shapely.get_coordinates(transformed, return_index=True)
    first_longitudes = points[np.searchsorted(geometry_indices, geometry_indices), 0]
    points[:, 0] += _LONGITUDE_PERIOD * np.rint((first_longitudes - points[:, 0]) / _LONGITUDE_PERIOD)
    unwrapped = np.asarray(shapely.set_coordinates(transformed.copy(), points))
    if not crs.is_geographic:
        return unwrapped
    # In degrees, a shape may really span the globe, as an ocean does.
    widths = np.diff(shapely.bounds(unwrapped)[:, ::2])[:, 0]
    return np.where((widths > 0) & (widths < _MAX_UNWRAPPED_DEGREES), unwrapped, transformed)


def reproject_from_wgs84(geometries: Array, raster: Raster) -> Array:
    """Reproject WGS84 `geometries` near `raster` to its CRS, also if `raster` crosses the antimeridian."""
    transformed = reproject_geometry(geometries, WGS84, raster.crs)
    if raster.crs.is_geographic:
        period = _LONGITUDE_PERIOD
    elif raster.crs.to_dict().get("proj") in ("merc", "webmerc", "eqc"):
        west, east = _create_transformer(WGS84, raster.crs)(np.array([[-45.0, 0], [45.0, 0]]))[:, 0]
        period = 4 * abs(east - west)
    else:
        return np.asarray(transformed)
    centre = (raster.transform @ (raster.width / 2, raster.height / 2))[0]
    return np.asarray(
        shapely.transform(transformed, lambda xy: xy + np.rint((centre - xy[:, :1]) / period) * (period, 0))
    )


def find_intersecting_geometries(tree: shapely.STRtree, outline: shapely.Geometry) -> tuple[Array, Array]:
    """Find the geometries in `tree` that intersect `outline`, both in WGS84, on either side of the antimeridian.

    Returns:
        Their indices in ascending order, and the geometries with longitudes in the range of `outline`.
    """
    matches = sorted(
        (index, longitude_offset)
        for longitude_offset in (0, -_LONGITUDE_PERIOD, _LONGITUDE_PERIOD)
        for index in tree.query(translate(outline, longitude_offset), "intersects").tolist()
    )
    shifted_geometries = [
        translate(tree.geometries[index], -longitude_offset) if longitude_offset else tree.geometries[index]
        for index, longitude_offset in matches
    ]
    return np.array([index for index, _ in matches], int), np.array(shifted_geometries, object)


def compute_footprint(raster: Raster) -> shapely.Geometry:
    """Return the outline of `raster` in WGS84, with longitudes as in `reproject_to_wgs84`."""
    pixel_outline = shapely.box(0, 0, raster.width, raster.height).segmentize(max(raster.shape) / 4)
    return reproject_to_wgs84(np.array([affine_transform(pixel_outline, raster.transform.to_shapely())]), raster.crs)[0]
