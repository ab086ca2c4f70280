"""The user's roads on and around one site, and which of them lead out of it. Shapes are in pixels."""

from typing import Any

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.data.crs import find_intersecting_geometries
from overflight.ops.components import find_connected_components
from overflight.situation.access import Exit
from overflight.situation.alignment import MAX_SHIFT_M, ShiftField
from overflight.situation.junctions import find_gap_links, find_junctions
from overflight.situation.site_frame import SURROUNDINGS_M, SiteFrame
from overflight.situation.tables import NO_SOURCE, Table
from overflight.situation.user_layers import UserLayer

_CLIP_TOLERANCE_M = 2
_SURE_DISTANCE_M = 50
"""In a layer that holds only the roads that touch the imagery, one that leaves it by this distance leads somewhere."""


def create_road_lines(shapes: Array, **columns: Any) -> Table:
    """Return a table of the lines `shapes`. `columns` override the defaults, which describe a traced road.

    The columns are `source`, the row in the user's layer; `bridge`, `tunnel`, `motorway` and `level`; `on_site`, which
    is False beyond the site's footprint; and `start_exit` and `end_exit`, the `Exit` of an end beyond the imagery.
    `may_continue` is False if the layer would show a continuation of the line beyond the imagery. `is_link` marks
    a line that closes a gap in the layer.
    """
    defaults = {"source": NO_SOURCE, "bridge": False, "tunnel": False, "motorway": False, "level": 0, "on_site": True}
    exits = {"start_exit": Exit.SURE, "end_exit": Exit.SURE, "may_continue": True}
    return Table.from_columns(shapes, **(defaults | exits | {"is_link": False} | columns))


def build_layer_lines(frame: SiteFrame, layer: UserLayer, scheme: Scheme, surveyed_area: shapely.Geometry) -> Table:
    """Return the lines of `layer` on the site, aligned with its imagery, followed by the connected lines around it."""
    prediction = frame.prediction
    lines = _select_lines(frame, layer)
    junctions = find_junctions(lines, prediction.pixel_m)
    links = find_gap_links(lines, junctions.is_dead_end, prediction.pixel_m)
    components = find_connected_components(len(lines), junctions.line_pairs)
    keep_mask = np.isin(components, components[lines["on_site"]])
    lines = lines.select_rows(keep_mask)
    exits, is_clipped = _rate_line_ends(lines.shapes, junctions.is_dead_end[keep_mask], surveyed_area, frame)
    lines.columns.update(start_exit=exits[:, 0], end_exit=exits[:, 1], may_continue=np.full(len(lines), is_clipped))
    shift_field = ShiftField.fit(
        lines.shapes[lines["on_site"] & ~lines["tunnel"]], prediction, scheme.get_kind_indices("road")
    )
    lines = Table.from_tables([lines, create_road_lines(links, is_link=True, start_exit=Exit.NONE, end_exit=Exit.NONE)])
    lines = lines.select_rows(np.argsort(~lines["on_site"], kind="stable"))
    return Table(shift_field.shift_lines(lines.shapes), lines.columns)


def _select_lines(frame: SiteFrame, layer: UserLayer) -> Table:
    """Return the lines of `layer` within `SURROUNDINGS_M` of the site, split at its buffered footprint."""
    footprint, surroundings = frame.buffered_footprint, frame.surroundings
    row_indices, shapes = find_intersecting_geometries(layer.tree, surroundings)
    inside, outside = split_lines(split_lines(shapes, surroundings)[0], footprint)
    parts, indices = shapely.get_parts(np.append(inside, outside), return_index=True)
    parts, indices = parts[shapely.length(parts) > 0], indices[shapely.length(parts) > 0]
    rows = np.tile(row_indices, 2)[indices]
    bridges, tunnels = layer.bridges[rows], layer.tunnels[rows]
    levels = layer.levels[rows]
    return create_road_lines(
        frame.to_pixels(parts),
        source=rows,
        bridge=bridges,
        tunnel=tunnels,
        motorway=layer.motorways[rows],
        level=np.where(levels == 0, bridges.astype(int) - tunnels, levels),
        on_site=indices < len(shapes),
    )


def split_lines(lines: Array, outline: shapely.Geometry) -> tuple[Array, Array]:
    """Return the part of each of `lines` inside the polygon `outline`, and the part outside it. Either may be empty."""
    shapely.prepare(outline)
    is_inside = shapely.contains(outline, lines)
    is_split = ~is_inside & shapely.intersects(outline, lines)
    empty = shapely.LineString()
    inside, outside = np.where(is_inside, lines, empty), np.where(is_inside, empty, lines)
    inside[is_split] = shapely.intersection(lines[is_split], outline)
    outside[is_split] = shapely.difference(lines[is_split], outline)
    return inside, outside


def _rate_line_ends(
    lines: Array, is_dead_end: Array, surveyed_area: shapely.Geometry, frame: SiteFrame
) -> tuple[Array, bool]:
    """Return the `Exit` of both ends of `lines`, (lines, 2), and whether the layer was clipped to the imagery.

    A line ends either because the road does, or because the layer was clipped there. The road ends if the layer goes on
    around that end, or if it ends just beyond the imagery while the layer's other roads go much farther.
    """
    pixel_m = frame.prediction.pixel_m
    survey = shapely.simplify(surveyed_area, 0.5 / pixel_m)
    ends = shapely.get_point(lines[:, None], [0, -1])
    distances_m = np.nan_to_num(shapely.distance(ends, survey)) * pixel_m
    max_distance_m = distances_m.max(initial=0)
    if max_distance_m <= _CLIP_TOLERANCE_M:
        return np.where(is_dead_end, Exit.SURE, Exit.NONE), True
    # Lines that lie wholly beyond the imagery show how far the layer is complete.
    coverage_m = shapely.distance(lines, survey.convex_hull).max() * pixel_m
    hull = shapely.convex_hull(shapely.geometrycollections([survey, *lines]))
    is_on_hull = shapely.distance(ends, hull.boundary) * pixel_m <= _CLIP_TOLERANCE_M + 0.02 * distances_m
    leads_nowhere = (distances_m < min(MAX_SHIFT_M, max_distance_m / 2)) | ((distances_m < coverage_m) & ~is_on_hull)
    leads_nowhere |= ~is_dead_end & ~(is_on_hull & (distances_m >= _SURE_DISTANCE_M))
    is_far = distances_m >= coverage_m / 3 + min(max_distance_m / 4, _SURE_DISTANCE_M)
    is_clip_point = distances_m >= 0.9 * SURROUNDINGS_M
    extent = shapely.box(0, 0, *frame.prediction.shape[::-1])
    if extent.buffer(_CLIP_TOLERANCE_M / pixel_m, join_style="mitre").contains(hull):
        is_clip_point |= is_dead_end & shapely.dwithin(ends, extent.boundary, _CLIP_TOLERANCE_M / pixel_m)
    return np.select([is_clip_point, leads_nowhere, is_far], [Exit.SURE, Exit.NONE, Exit.SURE], Exit.POSSIBLE), False
