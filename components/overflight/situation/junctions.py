"""Which road lines join. Bridges, tunnels and levels separate lines that only pass over each other."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.ops.lines import compute_end_headings
from overflight.situation.tables import Table

_TOLERANCE_M = 1.5
_MAX_GAP_M = 5
_HEADING_BASELINE_M = 5
_MIN_ALIGNMENT = 0.5
"""The cosine of the largest turn by which one line still continues another."""


class Junctions(NamedTuple):
    """The points at which pairs of road lines join, or pass over each other."""

    line_pairs: Array
    """The indices of the lines that join, (junctions, 2)."""
    points: Array
    """The point geometry of each junction."""
    is_dead_end: Array
    """Whether the start and the end of each line join no other line, (lines, 2)."""
    covered_lines: Array
    """For each point at which a line passes below another one, the index of the lower line."""
    covered_points: Array


def find_junctions(lines: Table, pixel_m: float) -> Junctions:
    """Find the junctions of `lines`, which are in pixels of `pixel_m` and have the columns of `create_road_lines`."""
    shapes, levels = lines.shapes, lines["level"]
    tree = shapely.STRtree(shapes)
    end_indices, touched_lines, end_points = _join_line_ends(lines, tree, pixel_m)
    is_dead_end = np.repeat(~shapely.is_closed(shapes), 2)
    is_dead_end[end_indices] = False
    pairs = tree.query(shapes, "intersects").T
    pairs = pairs[pairs[:, 0] < pairs[:, 1]]
    coordinates, pair_indices = shapely.get_coordinates(shapely.intersection(*shapes[pairs.T]), return_index=True)
    pairs, points = pairs[pair_indices], shapely.points(coordinates)
    is_joined = levels[pairs[:, 0]] == levels[pairs[:, 1]]
    # Bridges or tunnels that lack a level of their own may still pass over each other. They join at shared vertices.
    structure_indices = np.flatnonzero(is_joined & (lines["bridge"] | lines["tunnel"])[pairs].any(axis=1))
    vertices = shapely.extract_unique_points(shapes[pairs[structure_indices]])
    is_joined[structure_indices] = shapely.dwithin(vertices, points[structure_indices, None], 0.01).all(axis=1)
    is_covered = levels[pairs[:, 0]] != levels[pairs[:, 1]]
    abutments = end_points[levels[end_indices // 2] != levels[touched_lines]]
    is_covered[shapely.STRtree(points).query(abutments, "dwithin", _TOLERANCE_M / pixel_m)[1]] = False
    lower_lines = np.where(levels[pairs[:, 0]] < levels[pairs[:, 1]], *pairs.T)
    return Junctions(
        np.vstack([np.column_stack([end_indices // 2, touched_lines]), pairs[is_joined]]),
        np.append(end_points, points[is_joined]),
        is_dead_end.reshape(-1, 2),
        lower_lines[is_covered],
        points[is_covered],
    )


def _join_line_ends(lines: Table, tree: shapely.STRtree, pixel_m: float) -> tuple[Array, Array, Array]:
    """Return for each junction at a line's end: that end's index (2 × line + side), the other line and the point."""
    tolerance, levels = _TOLERANCE_M / pixel_m, lines["level"]
    coordinates, headings = compute_end_headings(lines.shapes, _HEADING_BASELINE_M / pixel_m)
    points = shapely.points(coordinates)
    ends, others = tree.query(points, "dwithin", tolerance)
    ends, others = ends[ends // 2 != others], others[ends // 2 != others]
    distances = np.linalg.norm(coordinates.reshape(-1, 2, 2)[others] - coordinates[ends, None], axis=2)
    other_ends = 2 * others + distances.argmin(axis=1)
    meets_end = distances.min(axis=1) <= tolerance
    is_same_level = levels[ends // 2] == levels[others]
    is_aligned = (headings[ends] * headings[other_ends]).sum(axis=1) <= -_MIN_ALIGNMENT
    # An end off the ground that another line continues on its level is a split in mid-air, not an abutment.
    is_continued = np.zeros(len(points), bool)
    is_continued[ends[is_same_level & (is_aligned | ~meets_end) & (levels[others] != 0)]] = True
    is_ramp = (levels[ends // 2] * levels[others] > 0) & ~(is_continued[ends] & is_continued[other_ends])
    is_joined = is_same_level | np.where(
        meets_end,
        is_ramp | ~(is_continued[ends] | is_continued[other_ends]),
        (levels[others] == 0) & ~is_continued[ends],
    )
    return ends[is_joined], others[is_joined], points[ends[is_joined]]


def find_gap_links(lines: Table, is_dead_end: Array, pixel_m: float) -> Array:
    """Return a link from each dead end on the ground to a line that lies at most `_MAX_GAP_M` ahead.

    Such a gap is usually an error of digitising. `is_dead_end` comes from `find_junctions` for `lines`.
    """
    is_candidate = (lines["level"] == 0) & ~lines["motorway"]
    coordinates, headings = compute_end_headings(lines.shapes, _HEADING_BASELINE_M / pixel_m)
    ends = np.flatnonzero(is_dead_end & (is_candidate & lines["on_site"])[:, None])
    end_indices, others = shapely.STRtree(lines.shapes).query(
        shapely.points(coordinates[ends]), "dwithin", _MAX_GAP_M / pixel_m
    )
    keep_mask = is_candidate[others] & (others != ends[end_indices] // 2)
    ends, others = ends[end_indices[keep_mask]], others[keep_mask]
    links = shapely.shortest_line(shapely.points(coordinates[ends]), lines.shapes[others])
    lengths = shapely.length(links)
    offsets = shapely.get_coordinates(links)[1::2] - coordinates[ends]
    order = np.argsort(lengths, kind="stable")
    order = order[((offsets * headings[ends]).sum(axis=1) > _MIN_ALIGNMENT * lengths)[order]]
    links = links[order[np.unique(ends[order], return_index=True)[1]]]
    # Two dead ends that face each other produce the same link twice.
    centres = shapely.get_coordinates(shapely.centroid(links))
    return np.delete(links, KDTree(centres).query_pairs(_TOLERANCE_M / pixel_m, output_type="ndarray")[:, 1])
