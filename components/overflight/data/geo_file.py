"""OpenDroneMap's `geo.txt`, which lists the positions of photos and overrides their tags.

The first line is the CRS. Each other line is `name x y [z [yaw pitch roll ...]]`, with angles in Pix4D's convention.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from overflight.core.errors import InputError, prefix_input_errors
from overflight.data.xmp_tags import convert_pix4d_angles

_FILENAME = "geo.txt"
_UTM_HEADER_PATTERN = re.compile(r"WGS84 UTM (\d\d?) ?([NS])", re.IGNORECASE)


def read_geo_entry(photo_path: Path) -> dict[str, Any]:
    """Return the `CameraTags` fields for `photo_path` from a `geo.txt` in its directory or in that one's parent.

    Raises:
        InputError: The file lists the photo, and its CRS or that line is invalid.
    """
    for directory in photo_path.absolute().parents[:2]:
        if (path := directory / _FILENAME).is_file():
            header, entries = _read_entries(path, path.stat().st_mtime_ns)
            if values := entries.get(photo_path.name.casefold()):
                with prefix_input_errors(path):
                    return _parse_entry(header, values)
    return {}


@lru_cache(8)
def _read_entries(path: Path, mtime_ns: int) -> tuple[str, dict[str, list[str]]]:
    """Return the header of `path`, and each line's values by lower-case photo name. `mtime_ns` keys the cache."""
    header, *lines = path.read_text("utf-8-sig", "replace").strip().splitlines() or [""]
    return header.strip(), {words[0].casefold(): words[1:] for words in map(str.split, lines) if words}


def _parse_entry(header: str, values: list[str]) -> dict[str, Any]:
    import shapely  # GDAL and GEOS are slow to load, and most flights have no geo.txt.
    from rasterio.crs import CRS

    from overflight.data.crs import WGS84, reproject_geometry

    utm_match = _UTM_HEADER_PATTERN.fullmatch(header)
    try:
        if utm_match:
            crs = CRS.from_epsg((32600 if utm_match[2].upper() == "N" else 32700) + int(utm_match[1]))
        else:
            crs = CRS.from_proj4(header) if header.startswith("+") else CRS.from_epsg(header.upper().split("EPSG:")[1])
    except (ValueError, IndexError):
        raise InputError(
            f"the first line, {header[:80]!r}, is not a CRS. Write an EPSG code such as EPSG:4326, or a PROJ string."
        ) from None
    try:
        x, y = map(float, values[:2])
        angles = [float(value) for value in values[3:6]]
    except ValueError:
        raise InputError(f"the values {' '.join(values)[:80]!r} are invalid. Write: name x y z.") from None
    ((longitude, latitude),) = reproject_geometry(shapely.Point(x, y), crs, WGS84).coords
    if not (abs(latitude) <= 90 and abs(longitude) <= 180):
        raise InputError(f"x={x:g}, y={y:g} is not a position in {header}. Write the longitude before the latitude.")
    # Three zeros are a placeholder before the accuracy columns.
    has_angles = len(angles) == 3 and any(angles) and all(abs(angle) <= 360 for angle in angles)
    return {"position": (latitude, longitude)} | (convert_pix4d_angles(*angles) if has_angles else {})
