"""MGRS references, and the grid lines of the printed map."""

from typing import Any

import numpy as np
import shapely
from mgrs import MGRS
from rasterio.crs import CRS

from overflight.data.crs import WGS84, reproject_geometry

_CONVERTER = MGRS()
_SQUARE_SIZE_M = 100_000
_MAX_LINE_COUNT = 16
"""The maximum number of lines across the mapped extent, on each axis."""
_MIN_SPACING_M = 100


def format_mgrs(latitude: float, longitude: float) -> str:
    """Return the 10 m MGRS reference of a position in degrees, such as `15R TN 7190 9432`."""
    reference = str(_CONVERTER.toMGRS(latitude, (longitude + 180) % 360 - 180, MGRSPrecision=4))
    return f"{reference[:-10]} {reference[-10:-8]} {reference[-8:-4]} {reference[-4:]}"


def build_grid(bounds: tuple[float, float, float, float]) -> dict[str, Any]:
    """Return the MGRS grid of a square map around `bounds`, which are west, south, east and north in degrees.

    Returns:
        `spacing_m`, the names of the 100 km `squares` at the corners, and the `lines`, each with its `axis`, its
        `label` and its two `ends` as latitude and longitude. A polar map, or one wider than a zone, has no lines.
    """
    west, south, east, north = bounds
    squares = sorted(
        {format_mgrs(latitude, longitude)[:-10] for latitude in (south, north) for longitude in (west, east)}
    )
    zone = format_mgrs((south + north) / 2, (west + east) / 2)[:2]
    if not zone.isdigit() or max(east - west, north - south) > 6:
        return {"spacing_m": 0, "squares": squares, "lines": []}
    crs = CRS.from_epsg((32600 if south + north >= 0 else 32700) + int(zone))
    corners = np.reshape(reproject_geometry(shapely.box(*bounds), WGS84, crs).bounds, (2, 2))
    extent_m = float(np.ptp(corners, axis=0).max())
    spacing_m = max(_MIN_SPACING_M, 10 ** int(np.ceil(np.log10(extent_m / _MAX_LINE_COUNT))))
    limits = corners.mean(axis=0) + extent_m * np.array([[-0.7], [0.7]])
    lines = []
    for axis_index, axis in enumerate(("easting", "northing")):
        first_index, last_index = (limits[:, axis_index] // spacing_m).astype(int).tolist()
        for index in range(first_index + 1, last_index + 1):
            ends = limits.copy()
            ends[:, axis_index] = index * spacing_m
            label = f"{index * spacing_m % _SQUARE_SIZE_M:05d}"[: 3 if spacing_m == _MIN_SPACING_M else 2]
            positions = shapely.get_coordinates(reproject_geometry(shapely.LineString(ends), crs, WGS84))[:, ::-1]
            lines.append({"axis": axis, "label": label, "ends": positions.round(7).tolist()})
    return {"spacing_m": spacing_m, "squares": squares, "lines": lines}
