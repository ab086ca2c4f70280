"""Reading of review decisions from a vector file, a filled-in `buildings.csv` or GeoJSON features."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from overflight.core.errors import InputError, format_truncated_list, prefix_input_errors
from overflight.core.times import parse_time
from overflight.data.crs import reproject_to_wgs84
from overflight.data.feature_names import format_attribute
from overflight.data.tables import decode_text, normalise_field_name, read_csv
from overflight.data.vectors import read_layers
from overflight.situation.review import DIMENSIONS_BY_REVIEW, POLYGON, Decision, parse_review

OutlineLookup = Callable[[Collection[str]], Mapping[str, shapely.Geometry]]
"""Returns the WGS84 outline of each of the building IDs that exist in the situation."""
_GEOMETRY_NAMES = ("point", "line", "polygon")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class _Row(NamedTuple):
    location: str
    """The position of the row in its file, for error messages."""
    values: Mapping[str, Any]
    """The attributes, by normalised field name."""
    shape: shapely.Geometry | None

    @property
    def building_id(self) -> str:
        return format_attribute(self.values.get("id")).upper()


def read_review_file(path: Path, find_outlines: OutlineLookup, default_time: datetime) -> list[Decision]:
    """Read a decision from each row of `path` whose `review` is filled in.

    Args:
        path: The file that `situation.html` saved, a filled-in `buildings.csv`, or any vector file.
        find_outlines: Resolves the `id` of the rows that have no outline.
        default_time: The `reviewed_at` of the rows that have none.

    Raises:
        InputError: A row cannot be applied. No decision of the file is returned then.
    """
    with prefix_input_errors(f"--review {path}"):
        if path.suffix.lower() in _TABLE_SUFFIXES:
            rows = _read_table_rows(path, find_outlines)
        else:
            rows = _read_geojson_rows(path) or _read_layer_rows(path)
        decisions = _convert_rows(rows, find_outlines, default_time)
        if rows and not decisions:
            raise InputError("no row has a value for review. Fill it in with 'flooded', 'dry' or 'not a building'.")
        return decisions


def parse_features(
    features: Sequence[Mapping[str, Any]], find_outlines: OutlineLookup, default_time: datetime
) -> list[Decision]:
    """Convert the GeoJSON `features` to decisions. The other parameters are those of `read_review_file`."""
    rows = _convert_features(features)
    if len(list(_filter_reviewed_rows(rows))) < len(rows):
        raise InputError("a feature has no property review. Set it to a value such as 'flooded' or 'dry'.")
    return _convert_rows(rows, find_outlines, default_time)


def _convert_features(features: Sequence[Mapping[str, Any]]) -> list[_Row]:
    rows = []
    for index, feature in enumerate(features, 1):
        try:
            shape = shapely.from_geojson(json.dumps(feature["geometry"])) if feature.get("geometry") else None
            values = {normalise_field_name(name): value for name, value in (feature["properties"] or {}).items()}
        except (AttributeError, KeyError, shapely.GEOSException) as error:
            raise InputError(f"feature {index} is not a GeoJSON feature with properties and a geometry.") from error
        rows.append(_Row(f"feature {index}", values, shape))
    return rows


def _read_geojson_rows(path: Path) -> list[_Row]:
    """Return the rows of `path` if it is standard GeoJSON, or else none. GDAL would drop the UTC offset of a time."""
    with suppress(KeyError, TypeError, json.JSONDecodeError):
        if path.suffix.lower() in (".geojson", ".json") and path.is_file():
            content = json.loads(decode_text(path.read_bytes()))
            if "crs" not in content or "CRS84" in str(content["crs"]):
                return _convert_features(content["features"])
    return []


def _read_table_rows(path: Path, find_outlines: OutlineLookup) -> list[_Row]:
    """Read the CSV file `path`. Its positions are needed only if a reviewed row has no `id` of the situation."""
    table = read_csv(path, header_names={"review"})
    names = [normalise_field_name(name) for name in table.columns]
    if "review" not in names:
        raise InputError("the table has no column named review. Fill in that column of buildings.csv.")
    rows = [
        _Row(f"line {line_number}", dict(zip(names, values, strict=True)), None)
        for line_number, *values in zip(table.line_numbers, *table.columns.values(), strict=True)
    ]
    if not rows:
        raise InputError("the table has no rows. Fill in the column review of buildings.csv.")
    reviewed_rows = list(_filter_reviewed_rows(rows))
    outlines = find_outlines({row.building_id for row in reviewed_rows})
    if not (unknown_rows := [row for row in reviewed_rows if row.building_id not in outlines]):
        return rows
    has_ids = any(row.building_id for row in unknown_rows)
    locations = format_truncated_list([f"{row.location} (id '{row.building_id}')" for row in unknown_rows], 5)
    with prefix_input_errors(f"{locations}: the situation has no such building") if has_ids else nullcontext():
        layer_rows = _filter_reviewed_rows(_read_layer_rows(path, allow_missing_geometry=True))
        positioned_rows = [row for row in layer_rows if row.building_id not in outlines]
        if missing_count := len(unknown_rows) - len(positioned_rows):
            raise InputError(
                f"{missing_count} of the reviewed rows have no valid position. "
                "Fill in latitude and longitude, or use an id from buildings.csv."
            )
    return [row for row in reviewed_rows if row.building_id in outlines] + positioned_rows


def _read_layer_rows(path: Path, *, allow_missing_geometry: bool = False) -> list[_Row]:
    rows: list[_Row] = []
    layers = read_layers(path)
    for layer in layers:
        names = [normalise_field_name(name) for name in layer.fields]
        if "review" not in names:
            continue
        if layer.omitted and not allow_missing_geometry:
            raise InputError(
                f"the layer '{layer.name}' has no valid geometry in {format_truncated_list(layer.omitted, 5)}. "
                "Draw or delete them."
            )
        shapes = reproject_to_wgs84(layer.geometries, layer.crs)
        rows += [
            _Row(f"feature {index} of the layer '{layer.name}'", dict(zip(names, values, strict=True)), shape)
            for index, (shape, *values) in enumerate(zip(shapes, *layer.fields.values(), strict=True), 1)
        ]
    if not rows and any(len(layer.geometries) for layer in layers):
        raise InputError("no layer has an attribute named review. Pass the file that situation.html saved.")
    return rows


def _filter_reviewed_rows(rows: Sequence[_Row]) -> Iterator[_Row]:
    for row in rows:
        with prefix_input_errors(row.location):
            review = parse_review(row.values.get("review"))
        if review:
            yield row


def _convert_rows(rows: Sequence[_Row], find_outlines: OutlineLookup, default_time: datetime) -> list[Decision]:
    rows = list(_filter_reviewed_rows(rows))
    outlines = find_outlines({row.building_id for row in rows if shapely.get_dimensions(row.shape) <= 0})
    decisions = []
    first_rows: dict[tuple[str, str, datetime], tuple[str, str]] = {}
    for row in rows:
        with prefix_input_errors(row.location):
            shape = outlines.get(row.building_id, row.shape) if shapely.get_dimensions(row.shape) <= 0 else row.shape
            for decision in _create_decisions(row, shape, default_time):
                location, review = first_rows.setdefault(
                    (row.building_id, decision.outline, decision.reviewed_at), (row.location, decision.review)
                )
                if review != decision.review:
                    raise InputError(
                        f"the review is '{decision.review}', but {location} has '{review}' for the same feature. "
                        "Delete one of them."
                    )
                decisions.append(decision)
    return decisions


def _create_decisions(row: _Row, shape: shapely.Geometry | None, default_time: datetime) -> Iterator[Decision]:
    """Yield the decision of `row`, which has the geometry `shape`. Each part of a line or point set is a decision."""
    if shape is None:
        raise InputError(f"the situation has no building with the id '{row.building_id}', and there is no geometry.")
    if not (np.abs(shapely.get_coordinates(shape)) <= (360, 90)).all():
        raise InputError("the coordinates are not longitude and latitude in degrees.")
    shape = shapely.make_valid(shapely.force_2d(shape), method="structure", keep_collapsed=False)
    if shape.is_empty:
        raise InputError("the geometry is empty, or has no area or length. Draw it again.")
    review = parse_review(row.values.get("review"))
    reviewed_at, seen_at = _parse_time(row, "reviewed_at") or default_time, _parse_time(row, "seen_at")
    parts = shapely.get_parts(shape)
    for part in [shape] if shape.geom_type == "MultiPolygon" and len(parts) > 1 else parts:
        if (dimension := min(shapely.get_dimensions(part), POLYGON)) not in DIMENSIONS_BY_REVIEW[review]:
            expected = " or a ".join(_GEOMETRY_NAMES[index] for index in DIMENSIONS_BY_REVIEW[review])
            raise InputError(f"the review '{review}' requires a {expected}, not a {_GEOMETRY_NAMES[dimension]}.")
        yield Decision(
            review=review,
            outline=shapely.to_wkt(part, 8),
            reviewed_at=reviewed_at if reviewed_at.tzinfo else reviewed_at.replace(tzinfo=UTC),
            seen_at=seen_at,
        )


def _parse_time(row: _Row, name: str) -> datetime | None:
    text = format_attribute(row.values.get(normalise_field_name(name)))
    with prefix_input_errors(name):
        return None if text in ("", "NaT") else parse_time(text)
