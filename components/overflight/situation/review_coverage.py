"""Reviews beyond the imagery, and messages on the decisions that were reopened or could not be applied."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import shapely
from rasterio.crs import CRS

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.core.errors import format_truncated_list
from overflight.data.crs import WGS84, find_intersecting_geometries, reproject_geometry
from overflight.ops.lines import LineSamples, get_representative_points
from overflight.situation.access import Access
from overflight.situation.review import (
    CLOSED,
    DRY_AREA,
    LINE,
    MISSED_BUILDING,
    POLYGON,
    REOPENED,
    SAFE_PLACE,
    UNDONE,
    WATER_AREA,
    Reviews,
)
from overflight.situation.review_matching import MAX_POINT_DISTANCE_M
from overflight.situation.review_overlay import ReviewOverlay, override_confidence
from overflight.situation.site_review import append_rows
from overflight.situation.tables import NO_SOURCE, Table

_MARGIN_DEGREES = 0.0005
"""More than `MAX_POINT_DISTANCE_M` of longitude, up to a latitude of 77 degrees."""


class _LocalFrame:
    """An equidistant projection in metres around the first of the WGS84 `shapes`."""

    def __init__(self, shapes: Array) -> None:
        longitude, latitude = shapely.get_coordinates(shapes[0])[0]
        crs = CRS.from_dict(proj="aeqd", lat_0=latitude, lon_0=longitude, datum="WGS84", units="m")
        self.to_metres = partial(reproject_geometry, source_crs=WGS84, target_crs=crs)
        self.to_degrees = partial(reproject_geometry, source_crs=crs, target_crs=WGS84)


def review_unobserved_features(
    buildings: Table, roads: Table, reviews: Reviews, site_footprints: Sequence[shapely.Geometry]
) -> tuple[Table, Table]:
    """Apply `reviews` to the rows of `buildings` and `roads` outside all `site_footprints`. All shapes are WGS84.

    A confirmed building outside all sites is appended, with the `source` `NO_SOURCE`.
    """
    reviews = reviews.drop_undone_drawings()
    outlines, surveyed = reviews.outlines, shapely.union_all(site_footprints)
    is_outside = ~shapely.covers(surveyed, outlines)
    if not is_outside.any():
        return buildings, roads
    outlines = outlines[is_outside]
    frame = _LocalFrame(outlines)
    decisions = [decision for decision, selected in zip(reviews.decisions, is_outside, strict=True) if selected]
    overlay = ReviewOverlay(decisions, frame.to_metres(outlines), 1)
    vicinity = shapely.union_all(shapely.buffer(outlines, _MARGIN_DEGREES, quad_segs=2))

    row_indices = find_intersecting_geometries(shapely.STRtree(buildings.shapes), vicinity)[0]
    added = frame.to_degrees(overlay.add_missed_buildings(frame.to_metres(buildings.shapes[row_indices])))
    added = added[len(row_indices) :]
    row_indices = np.append(row_indices, len(buildings) + np.arange(len(added)))
    defaults = {"state": State.NOT_SEEN, "access": Access.UNKNOWN, "route": Access.UNKNOWN, "confidence": 0.0}
    buildings = append_rows(buildings, added, source=NO_SOURCE, **defaults)
    states, labels = overlay.review_buildings(
        frame.to_metres(buildings.shapes[row_indices]), buildings["state"][row_indices]
    )
    is_unobserved = ~shapely.intersects(surveyed, buildings.shapes[row_indices])
    row_indices, labels = row_indices[is_unobserved], labels[is_unobserved]
    buildings["state"][row_indices], buildings["review"][row_indices] = states[is_unobserved], labels
    buildings["confidence"][row_indices] = override_confidence(0.0, labels)

    is_selected = shapely.intersects(vicinity, roads.shapes)
    is_selected[is_selected] = ~shapely.intersects(surveyed, get_representative_points(roads.shapes[is_selected]))
    if is_selected.any():
        roads = Table.from_tables(
            [roads.select_rows(~is_selected), _review_unobserved_roads(roads.select_rows(is_selected), overlay, frame)]
        )
    return buildings, roads


def _review_unobserved_roads(roads: Table, overlay: ReviewOverlay, frame: _LocalFrame) -> Table:
    samples = LineSamples.from_lines(frame.to_metres(roads.shapes), 1)
    states, labels = overlay.review_road_samples(samples, roads["state"][samples.line_indices])
    shapes, segment_indices = samples.split_by_value(np.unique(labels.astype(str), return_inverse=True)[1])
    first_samples = np.searchsorted(segment_indices, np.arange(len(shapes)))
    columns = {
        "state": states[first_samples],
        "review": labels[first_samples],
        "confidence": override_confidence(0.0, labels[first_samples]),
        "length_m": shapely.length(shapes).round(2),
    }
    return Table(frame.to_degrees(shapes), roads.select_rows(samples.line_indices[first_samples]).columns | columns)


def describe_reviews(
    buildings: Table, roads: Table, reviews: Reviews, site_footprints: Sequence[shapely.Geometry]
) -> list[str]:
    """Return a message on the reopened features, and one on the `reviews` that apply to nothing.

    `buildings` includes the rejected ones. All shapes are WGS84.
    """
    messages = []
    counts = [int((table["review"] == REOPENED).sum()) for table in (buildings, roads)]
    if any(counts):
        messages.append(
            f"Newer imagery disagrees with the review of {counts[0]} buildings and {counts[1]} road segments. "
            f"Their review is now '{REOPENED}'. Review them again in situation.html or buildings.csv."
        )
    if not (reviews := reviews.drop_undone_drawings()).decisions:
        return messages
    outlines = reviews.outlines
    labels = np.array([decision.review for decision in reviews.decisions], object)
    frame = _LocalFrame(outlines)
    shapes = frame.to_metres(outlines)

    def find_nearby(targets: Array) -> Array:
        distances = np.where(shapely.get_dimensions(shapes) == POLYGON, 0, MAX_POINT_DISTANCE_M)
        indices = shapely.STRtree(frame.to_metres(targets)).query(shapes, "dwithin", distances)[0]
        return np.isin(np.arange(len(shapes)), indices)

    near_building, near_road = (find_nearby(table.shapes[table["review"].astype(bool)]) for table in (buildings, roads))
    is_applied = np.select(
        [
            np.isin(labels, [UNDONE, SAFE_PLACE, MISSED_BUILDING]),
            np.isin(labels, [WATER_AREA, DRY_AREA]),
            (labels == CLOSED) | (shapely.get_dimensions(shapes) == LINE),
        ],
        [True, near_building | near_road | find_nearby(np.array(site_footprints, object)), near_road],
        near_building,
    ) | find_nearby(outlines[labels == UNDONE])
    positions = shapely.get_coordinates(get_representative_points(outlines[~is_applied]))
    if descriptions := [
        f"'{label}' at {latitude:.5f},{longitude:.5f}"
        for label, (longitude, latitude) in zip(labels[~is_applied], positions, strict=True)
    ]:
        messages.append(
            f"--review: {len(descriptions)} decisions were not applied, since no matching building, road or imagery "
            f"lies there: {format_truncated_list(descriptions, 5, '; ')}. Check their positions, or pass --buildings "
            "or --roads. They remain stored."
        )
    return messages
