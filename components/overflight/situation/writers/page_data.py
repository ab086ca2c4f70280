"""The data that `situation.html` and the app display."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.ops.lines import get_representative_points
from overflight.situation.colours import CUT_OFF_COLOUR, SAFE_PLACE_COLOUR, STATE_COLOURS, WATER_COLOURS
from overflight.situation.site import BUILDINGS, SURVEY, WATER
from overflight.situation.situation import Situation
from overflight.situation.tables import Table
from overflight.situation.writers.grid import build_grid, format_mgrs
from overflight.situation.writers.listing import Feature, VisibleFeatures, wrap_longitude

_MAX_VERTICES = 120_000
_UNITS_PER_DEGREE = 1e6
"""Coordinates are integer microdegrees, each about 0.1 m."""
_PAGE_COLUMNS = {
    *("id", "state", "access", "review", "change", "seen_at", "image", "latitude", "longitude"),
    *("length_m", "homes_cut_off", "homes_unknown", "address_count", "other_addresses", "people"),
    *("depth_m", "depth_low_m", "depth_high_m", "depth_reason"),
}
_PAGE_TOTALS = {
    *("buildings", "access", "road_m", "flood_water_m2", "unsure_water_m2", "people", "change", "surveyed_m2"),
    *("flown", "flights", "inputs", "left_out", "layers", "messages", "pins"),
}


@dataclass(frozen=True)
class PageOptions:
    """The settings of the files that are sent on: the page and the KMZ."""

    show_fields: Sequence[str] = ()
    """The user's attributes that these files may contain, in addition to each feature's name or address."""
    incident: str | None = None
    author: str | None = None
    storage_key: str = ""
    """Identifies this output directory's unsaved decisions in the browser's storage."""
    result_names: Mapping[str, str] = field(default_factory=dict)
    """The base name of each input's result files, by its `image` in the summary."""


def format_site_name(situation: Situation) -> str:
    """Return the coordinates of the largest site, after the most common town of the user's buildings, if any."""
    survey = situation.tables[SURVEY]
    longitude, latitude = survey.shapes[survey["area_m2"].argmax()].centroid.coords[0] if len(survey) else (0, 0)
    longitude = wrap_longitude(longitude)
    position = f"{abs(latitude):.4f}° {'NS'[latitude < 0]}, {abs(longitude):.4f}° {'EW'[longitude < 0]}"
    if layer := situation.reference_layers.buildings:
        table = situation.tables[BUILDINGS]
        row_indices = table["source"][(table["source"] >= 0) & np.isfinite(table["area_m2"])]
        towns = Counter(
            town for key in ("addr:city", "city", "town") for town in layer.get_tag_values(key)[row_indices] if town
        )
        if towns:
            return f"{towns.most_common(1)[0][0].title()}, {position}"
    return position


def format_title(situation: Situation, options: PageOptions) -> str:
    """Return `options.incident`, or else a title with the site name of `situation`."""
    subject = "Flood situation" if situation.has_flood_states else "Land cover"
    return options.incident or f"{subject} at {format_site_name(situation)}"


def get_water_categories(situation: Situation) -> Array:
    """Return the `WATER_COLOURS` key of each water body in `situation`."""
    water = situation.tables[WATER]
    return np.select([water["permanent"], water["unsure"]], ["permanent", "unsure"], "flood")


def build_page_data(situation: Situation, features: VisibleFeatures, options: PageOptions) -> dict[str, Any]:
    """Return the JSON data of the page, without images. Its `features` start with the buildings and roads in order.

    Each has a unique `key`, a `kind`, its `rings`, its `name`, the non-empty columns in `_PAGE_COLUMNS`, and as
    `attributes` the user's fields that `options.show_fields` names. No other attribute of the user's is included.
    """
    rows = [
        _serialise_feature(feature, kind, options.show_fields) | {"rings": rings}
        for kind, group in (("building", features.buildings), ("road", features.roads))
        for feature, rings in zip(group, _encode_rings([feature.shape for feature in group]), strict=True)
    ]
    water_rows = _serialise_water(situation)
    rows += [row for row in water_rows if "key" in row]
    totals = {name: value for name, value in situation.compute_totals().items() if name in _PAGE_TOTALS}
    images = {row.get("image") for row in (*rows, *totals.get("pins", ()))}
    bounds = _compute_bounds(situation, features)
    return {
        "storageKey": options.storage_key,
        "hasFloodStates": situation.has_flood_states,
        "title": format_title(situation, options),
        "incident": options.incident,
        "author": options.author,
        "siteName": format_site_name(situation),
        "totals": totals,
        "features": rows,
        "water": [row for row in water_rows if "key" not in row],
        "survey": _serialise_survey(situation.tables[SURVEY]),
        "safePlaces": [
            {"name": feature.fields.get("name") or "Safe place"} | _serialise_position(feature.fields)
            for feature in features.safe_places
        ],
        "bounds": bounds,
        "grid": build_grid(bounds),
        "resultNames": {image: quote(name) for image, name in options.result_names.items() if image in images},
        "colours": STATE_COLOURS | {"cut off": CUT_OFF_COLOUR, "safe place": SAFE_PLACE_COLOUR},
        "waterColours": WATER_COLOURS,
    }


def _compute_bounds(situation: Situation, features: VisibleFeatures) -> tuple[float, float, float, float]:
    """Return west, south, east and north of the survey and of the safe places within half its extent of it."""
    outlines = [*situation.tables[SURVEY].shapes] or [*situation.survey.footprints.values()]
    corners = shapely.bounds(outlines).reshape(-1, 2)
    safe_points = np.reshape(
        [(feature.fields["longitude"], feature.fields["latitude"]) for feature in features.safe_places], (-1, 2)
    )
    reference_longitude = corners[0, 0]
    for points in (corners, safe_points):
        points[:, 0] = reference_longitude + wrap_longitude(points[:, 0] - reference_longitude)
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    is_near = (np.abs(safe_points - centre) < np.ptp(corners, axis=0).max()).all(axis=1)
    west, south, east, north = shapely.multipoints(np.vstack([corners, safe_points[is_near]])).bounds
    return west, south, east, north


def _serialise_position(fields: Mapping[str, Any]) -> dict[str, Any]:
    latitude, longitude = fields["latitude"], fields["longitude"]
    return {"latitude": latitude, "longitude": longitude, "mgrs": format_mgrs(latitude, longitude)}


def _serialise_feature(feature: Feature, kind: str, show_fields: Sequence[str]) -> dict[str, Any]:
    row = {name: value for name, value in feature.result_fields.items() if name in _PAGE_COLUMNS}
    row |= {
        "kind": kind,
        "key": row["id"],
        "name": feature.name,
        "isRouteOpen": feature.route_is_open or None,
        "attributes": feature.select_user_fields(show_fields),
    }
    return {name: value for name, value in row.items() if value not in (None, "", {})} | _serialise_position(row)


def _serialise_survey(survey: Table) -> list[dict[str, Any]]:
    """Return the outline, the capture time, the area and an interior point of each part of `survey`."""
    points = shapely.get_coordinates(get_representative_points(survey.shapes)).tolist()
    columns = zip(
        _encode_rings(survey.shapes, simplify=True), survey["seen_at"], survey["area_m2"], points, strict=True
    )
    return [
        {"rings": rings, "seen_at": seen_at, "area_m2": float(area_m2), "longitude": longitude, "latitude": latitude}
        for rings, seen_at, area_m2, (longitude, latitude) in columns
    ]


def _serialise_water(situation: Situation) -> list[dict[str, Any]]:
    """Return a row for each water body of `situation`, the largest first. An unsure one is listed, and has a `key`."""
    water = situation.tables[WATER]
    points = shapely.get_coordinates(get_representative_points(water.shapes)).tolist()
    columns = zip(
        get_water_categories(situation).tolist(),
        _encode_rings(water.shapes, simplify=True),
        water["area_m2"].tolist(),
        situation.survey.find_best_images(water.shapes),
        points,
        strict=True,
    )
    rows = [
        {"kind": "water", "category": category, "rings": rings, "area_m2": area_m2}
        | (
            {"key": f"water {longitude:.6f} {latitude:.6f}", "index": index, "state": "unsure", "image": image}
            | _serialise_position({"latitude": latitude, "longitude": wrap_longitude(longitude)})
            if category == "unsure" and situation.has_flood_states
            else {}
        )
        for index, (category, rings, area_m2, image, (longitude, latitude)) in enumerate(columns)
    ]
    return sorted(rows, key=lambda row: -row["area_m2"])


def _encode_rings(geometries: Any, *, simplify: bool = False) -> list[list[list[int]]]:
    """Delta-encode each ring or line of `geometries`. With `simplify`, limit the total to `_MAX_VERTICES`."""
    shapes = np.array(geometries, object)
    tolerance = 2 / _UNITS_PER_DEGREE
    while simplify and shapely.get_num_coordinates(shapes).sum() > _MAX_VERTICES:
        shapes = shapely.simplify(shapes, tolerance := 2 * tolerance, preserve_topology=False)
    lines, shape_indices = shapely.get_parts(
        np.where(shapely.area(shapes) > 0, shapely.boundary(shapes), shapes), return_index=True
    )
    points, line_indices = shapely.get_coordinates(lines, return_index=True)
    quantised = np.rint(points * _UNITS_PER_DEGREE).astype(int)
    is_first = np.diff(line_indices, prepend=-1) != 0
    deltas = np.where(is_first[:, None], quantised, np.diff(quantised, axis=0, prepend=0))
    rings: list[list[list[int]]] = [[] for _ in shapes]
    for line_index, part in zip(line_indices[is_first], np.split(deltas, np.flatnonzero(is_first)[1:]), strict=False):
        rings[shape_indices[line_index]].append(part.ravel().tolist())
    return rings
