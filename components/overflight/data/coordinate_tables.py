"""Geometries from the coordinate columns or the WKT column of a table."""

import re
from collections.abc import Iterator

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.errors import InputError, format_truncated_list
from overflight.data.tables import normalise_field_name

_PREFIX, _SUFFIX = "(gps|geo|wgs84|site|addr(ess)?)?", "(dd|deg|degrees|wgs84)?"
_LATITUDE = f"{_PREFIX}(lat|latitude?|latitudine|breitengrad){_SUFFIX}"
_LONGITUDE = f"{_PREFIX}(lon|lng|long|longitude?|longitudine|längengrad){_SUFFIX}"
_X, _Y = "(point)?x(coord(inate)?)?|easting", "(point)?y(coord(inate)?)?|northing"
_WKT = "wkt|(wkt|the)?geom(etry)?(wkt)?|shape"
COORDINATE_HEADINGS = (_LATITUDE, _LONGITUDE, _X, _Y, _WKT)
"""Regular expressions for the normalised headings of the columns that hold a position."""
_NUMBER = r"(\d+(?:\.\d*)?)"
_ANGLE_PATTERN = re.compile(
    rf"([-NSEW]?) ?{_NUMBER} ?[°º]? ?"
    rf"(?:(?<![\d.]){_NUMBER} ?['\u2032\u2019] ?(?:{_NUMBER} ?(?:\"|''|\u2033|\u201d))?)? ?([NSEW]?)"
)
_MAX_ANGLE_LENGTH = 40
_MAX_DEGREES = 360, 90


class NotALayerError(InputError):
    """The file holds no geometry, or is in no known vector format."""


def extract_geometries(columns: dict[str, Array], crs: str | None) -> tuple[Array, str, dict[str, Array]]:
    """Build a geometry for each row of `columns`, from WKT, or else latitude and longitude, or else X and Y.

    Args:
        columns: The table's columns by heading.
        crs: The coordinate system of the WKT, X and Y columns. If None, they must be in WGS84.

    Returns:
        The geometries, which are None where a row has no valid position; their CRS; and the attribute columns.

    Raises:
        InputError: The table has no coordinate columns, or no row has a valid position.
    """
    rejected_examples = []
    for headings, geometries, is_wgs84 in _iter_candidates(columns):
        if is_wgs84 or not crs:
            bounds = np.abs(shapely.bounds(geometries)).reshape(-1, 2, 2)
            # Geocoders and spreadsheets write 0,0 for a missing position.
            geometries[(bounds > _MAX_DEGREES).any(axis=(1, 2)) | (bounds == 0).all(axis=(1, 2))] = None
        if not len(geometries) or not shapely.is_missing(geometries).all():
            fields = {name: column for name, column in columns.items() if [name] != headings}
            if len(headings) == 2:
                fields |= dict(zip(headings, (shapely.get_x(geometries), shapely.get_y(geometries)), strict=True))
            return geometries, "EPSG:4326" if is_wgs84 or not crs else crs, fields
        rejected_examples += [f"{heading} is '{str(columns[heading][0] or '')[:40]}'" for heading in headings]
    if rejected_examples:
        raise InputError(
            f"no row has a valid position in degrees: in the first row, {' and '.join(rejected_examples)}. "
            "Give latitude and longitude, or put a .prj file with the same name beside the table."
        )
    headings_text = format_truncated_list([name[:40] for name in columns], 12) or "none"
    raise NotALayerError(
        f"the table has no coordinate columns (its headings: {headings_text}). "
        "Name them latitude and longitude, or add a WKT column."
    )


def _iter_candidates(columns: dict[str, Array]) -> Iterator[tuple[list[str], Array, bool]]:
    """Yield, in order of preference, the headings of a position, its geometries, and whether it implies WGS84."""
    heading_by_pattern = {
        pattern: next((name for name in columns if re.fullmatch(pattern, normalise_field_name(name))), None)
        for pattern in COORDINATE_HEADINGS
    }
    if wkt_heading := heading_by_pattern[_WKT]:
        texts = [re.sub(r"^SRID=\d+;", "", text) if isinstance(text, str) else None for text in columns[wkt_heading]]
        yield [wkt_heading], shapely.from_wkt(np.array(texts, object), on_invalid="fix"), False
    for x_pattern, y_pattern in ((_LONGITUDE, _LATITUDE), (_X, _Y)):
        x_heading, y_heading = heading_by_pattern[x_pattern], heading_by_pattern[y_pattern]
        if x_heading and y_heading:
            x, y = (np.array([*map(parse_coordinate, columns[name])], float) for name in (x_heading, y_heading))
            points = shapely.points(x, y)
            points[~np.isfinite(x + y)] = None
            yield [x_heading, y_heading], points, x_pattern == _LONGITUDE


def parse_coordinate(value: object) -> float:
    """Parse a decimal number, or an angle with a hemisphere, minutes or seconds. Return NaN for any other `value`."""
    text = " ".join(str(value).upper().split()).lstrip("'").replace(",", ".").replace("\u2212", "-")
    try:
        return float(text)
    except ValueError:
        match = _ANGLE_PATTERN.fullmatch(text) if len(text) <= _MAX_ANGLE_LENGTH else None
    if not match:
        return np.nan
    prefix, degrees, minutes, seconds, suffix = match.groups("0")
    sign = -1 if {prefix, suffix} & {"-", "S", "W"} else 1
    return sign * (float(degrees) + float(minutes) / 60 + float(seconds) / 3600)
