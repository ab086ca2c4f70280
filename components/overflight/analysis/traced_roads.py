"""Completion of traced road lines where trees, shadows or water hide the road. Shapes are in pixels."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.ndimage import binary_opening
from scipy.spatial import KDTree
from shapely.ops import substring

from overflight.analysis.classifier import FloodStateClassifier
from overflight.analysis.evidence import create_flood_mask
from overflight.analysis.road_network import merge_lines
from overflight.analysis.states import State, StateEstimates
from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.inference.bands import PredictionBands, PredictionSource
from overflight.ops.lines import (
    LineSamples,
    compute_end_headings,
    create_straight_lines,
    find_endpoint_nodes,
    sample_evenly,
)

_HEADING_BASELINE_M = 10
_MAX_GAP_M, _MAX_WATER_GAP_M = 35, 150
_SEARCH_HALF_ANGLE = np.radians(25)
_DUPLICATE_LINK_DISTANCE_M = 4
_PAVED_END_M = 4
_MAX_ROOF_FRACTION = 0.15
_MAX_OPEN_GROUND_M = 12
_MAX_SHORE_DISTANCE_M, _MAX_OPEN_SHORE_M = 20, 6
"""A road ends in water that starts within the first distance of its end, with at most the second of open ground."""
_MIN_WATER_M, _EXTENSION_M = 4, 10
"""The shortest crossing of water that extends a road, and the longest extension into that water."""
_FLANK_STEP_M, _MAX_HALF_WIDTH_M, _FLANK_WIDTH_M, _MIN_FLANKED_M = 2, 12, 4, 6


class TracedRoads(NamedTuple):
    """Road centre lines that were traced from imagery."""

    lines: Array
    unverified_area: shapely.Geometry
    """Covers the parts of `lines` that must never be classified as dry: inferred parts, and those in open water."""


def complete_traced_roads(
    lines: Array, prediction: PredictionSource, scheme: Scheme, permanent_water: shapely.Geometry | None = None
) -> TracedRoads:
    """Link the dead ends of `lines` across gaps, and extend those that end in water into it.

    A road with water on both sides is unverified, unless that water is `permanent_water`, which makes it a bridge.
    """
    inferred: list[shapely.Geometry] = []
    flanked_area = shapely.buffer(
        _find_flanked_points(lines, prediction, scheme, permanent_water),
        _FLANK_STEP_M / prediction.pixel_m,
        quad_segs=2,
    )
    for find_lines in (_find_gap_links, _find_water_links, _find_water_extensions):
        added = find_lines(lines, prediction, scheme) if len(lines) else lines
        if len(added):
            lines = node_lines(np.append(lines, added))
            inferred += [_trim_paved_ends(line, prediction.pixel_m) for line in added]
    area = shapely.union_all(np.append(shapely.buffer(inferred, 0.5, cap_style="flat"), flanked_area))
    shapely.prepare(area)
    return TracedRoads(lines, area)


def _trim_paved_ends(line: shapely.Geometry, pixel_m: float) -> shapely.Geometry:
    """Return a long inferred `line` without its ends, since a centre line stops short of where the paving does."""
    margin = _PAVED_END_M / pixel_m
    return substring(line, margin, line.length - margin) if line.length >= 3 * margin else line


def node_lines(lines: Array) -> Array:
    """Return `lines` split at every junction and merged everywhere else."""
    # Snapping to a 1/8-pixel grid makes the end of a line a node of the line that it touches.
    return merge_lines(shapely.get_parts(shapely.union_all(lines, grid_size=1 / 8)))


def classify_traced_roads(
    classifier: FloodStateClassifier, samples: LineSamples, unverified_area: shapely.Geometry
) -> StateEstimates:
    """Classify the `samples` of traced lines. Those in `TracedRoads.unverified_area` are unsure at best."""
    estimates = classifier.classify_roads(samples, np.zeros(len(samples.lines), bool))
    is_unverified = (estimates.states == State.DRY) & shapely.contains_xy(unverified_area, *samples.points.T)
    return estimates._replace(states=np.where(is_unverified, State.UNSURE, estimates.states))


def _find_dead_ends(lines: Array, pixel_m: float) -> tuple[Array, Array]:
    """Return the points and outward headings of the ends of `lines` that no other line shares, both (ends, 2)."""
    nodes = find_endpoint_nodes(lines)[1].ravel()
    is_dead_end = np.bincount(nodes)[nodes] == 1
    points, headings = compute_end_headings(lines, _HEADING_BASELINE_M / pixel_m)
    return points[is_dead_end], headings[is_dead_end]


def _find_water(bands: PredictionBands, scheme: Scheme) -> Array:
    """Return a bool mask of the points of `bands` that show water of any kind."""
    return np.asarray(np.isin(bands.mask, scheme.surface_water_indices) | create_flood_mask(bands, scheme))


def _find_open_ground(bands: PredictionBands, scheme: Scheme) -> Array:
    """Return a bool mask of the points of `bands` that neither are a road nor can hide one."""
    return ~(
        np.isin(bands.mask, [*scheme.canopy_indices, *scheme.get_kind_indices("road")]) | _find_water(bands, scheme)
    )


def _check_links(links: Array, prediction: PredictionSource, scheme: Scheme) -> Array:
    """Return a bool mask of the `links` that cross no building and at most `_MAX_OPEN_GROUND_M` of open ground."""
    bands = prediction.sample_points(sample_evenly(links, 40))
    open_ground_m = _find_open_ground(bands, scheme).mean(axis=1) * shapely.length(links) * prediction.pixel_m
    roof_fractions = np.isin(bands.mask, scheme.get_kind_indices("building")).mean(axis=1)
    return np.asarray((roof_fractions <= _MAX_ROOF_FRACTION) & (open_ground_m <= _MAX_OPEN_GROUND_M))


def _find_gap_links(lines: Array, prediction: PredictionSource, scheme: Scheme) -> Array:
    """Return a link from each dead end of `lines` to the nearest line ahead within `_MAX_GAP_M`."""
    tree = shapely.STRtree(lines)
    candidate_links = []
    for point, heading in zip(*_find_dead_ends(lines, prediction.pixel_m), strict=True):
        angles = np.arctan2(heading[1], heading[0]) + _SEARCH_HALF_ANGLE * np.linspace(-1, 1, 5)
        arc = point + _MAX_GAP_M / prediction.pixel_m * np.column_stack([np.cos(angles), np.sin(angles)])
        cone = shapely.Polygon(np.vstack([point + heading, arc]))
        ahead = shapely.union_all(shapely.intersection(lines[tree.query(cone, "intersects")], cone))
        if not ahead.is_empty:
            candidate_links.append(shapely.shortest_line(shapely.Point(point), ahead))
    links = np.array(candidate_links, object)
    # Two dead ends that face each other produce the same link twice.
    link_indices, duplicate_indices = shapely.STRtree(shapely.get_point(links, -1)).query(
        shapely.get_point(links, 0), "dwithin", _DUPLICATE_LINK_DISTANCE_M / prediction.pixel_m
    )
    links = np.delete(links, link_indices[duplicate_indices < link_indices])
    return np.asarray(links[_check_links(links, prediction, scheme)])


def _measure_water_ahead(
    points: Array, headings: Array, prediction: PredictionSource, scheme: Scheme
) -> tuple[Array, Array]:
    """Return the distance from each dead end to the water in which it ends, and the length of that water, in metres.

    The length is at most `_EXTENSION_M`, and is 0 for a road that does not end in water.
    """
    distances_m = np.arange(_MAX_SHORE_DISTANCE_M + _EXTENSION_M + 1)
    rays = points[:, None] + headings[:, None] * distances_m[:, None] / prediction.pixel_m
    bands = prediction.sample_points(rays)
    is_wet = binary_opening(_find_water(bands, scheme), np.ones((1, _MIN_WATER_M), bool))
    shore_m = is_wet.argmax(axis=1)
    is_before_shore = distances_m < shore_m[:, None]
    water_m = np.logical_and.accumulate(is_wet | is_before_shore, axis=1).sum(axis=1) - shore_m
    open_ground_m = (_find_open_ground(bands, scheme) & is_before_shore).sum(axis=1)
    ends_in_water = (shore_m <= _MAX_SHORE_DISTANCE_M) & (open_ground_m <= _MAX_OPEN_SHORE_M)
    return shore_m, water_m.clip(max=_EXTENSION_M) * ends_in_water


def _find_water_links(lines: Array, prediction: PredictionSource, scheme: Scheme) -> Array:
    """Return links between the dead ends of `lines` that face each other across up to `_MAX_WATER_GAP_M` of water."""
    points, headings = _find_dead_ends(lines, prediction.pixel_m)
    ends_in_water = _measure_water_ahead(points, headings, prediction, scheme)[1] > 0
    points, headings = points[ends_in_water], headings[ends_in_water]
    pairs = KDTree(points).query_pairs(_MAX_WATER_GAP_M / prediction.pixel_m, output_type="ndarray")
    chords = points[pairs[:, 1]] - points[pairs[:, 0]]
    lengths = np.linalg.norm(chords, axis=1)
    alignment = np.minimum((chords * headings[pairs[:, 0]]).sum(axis=1), -(chords * headings[pairs[:, 1]]).sum(axis=1))
    pairs = pairs[np.argsort(lengths)][(alignment >= np.cos(_SEARCH_HALF_ANGLE) * lengths)[np.argsort(lengths)]]
    links = create_straight_lines(points[pairs[:, 0]], points[pairs[:, 1]])
    keep_mask = _check_links(links, prediction, scheme)
    is_linked = np.zeros(len(points), bool)
    for index in np.flatnonzero(keep_mask):
        keep_mask[index] = not is_linked[pairs[index]].any()
        is_linked[pairs[index]] |= keep_mask[index]
    return np.asarray(links[keep_mask])


def _find_water_extensions(lines: Array, prediction: PredictionSource, scheme: Scheme) -> Array:
    """Return a line from each dead end of `lines` that stops at the shore, to a point in the water."""
    points, headings = _find_dead_ends(lines, prediction.pixel_m)
    shore_m, water_m = _measure_water_ahead(points, headings, prediction, scheme)
    # A line whose last metres are already in the water needs no extension.
    behind = prediction.sample_points((points - headings * _MIN_WATER_M / prediction.pixel_m)[:, None])
    keep_mask = (water_m > 0) & ~((shore_m == 0) & _find_water(behind, scheme)[:, 0])
    ends = points + headings * (shore_m + water_m - 1)[:, None] / prediction.pixel_m
    return create_straight_lines(points[keep_mask], ends[keep_mask])


def _find_flanked_points(
    lines: Array, prediction: PredictionSource, scheme: Scheme, permanent_water: shapely.Geometry | None
) -> Array:
    """Return points along the parts of `lines` that have water outside `permanent_water` on both sides."""
    samples = LineSamples.from_lines(lines, _FLANK_STEP_M / prediction.pixel_m)
    starts, ends = (samples.points[indices] for indices in samples.adjacent_pairs.T)
    normals = (ends - starts)[:, ::-1] * (1, -1) / np.linalg.norm(ends - starts, axis=1, keepdims=True).clip(1e-9)
    centres = (starts + ends) / 2
    distances_m = np.arange(_MAX_HALF_WIDTH_M + _FLANK_WIDTH_M)
    offsets = normals[:, None] * np.append(distances_m, -distances_m)[:, None] / prediction.pixel_m
    points = centres[:, None] + offsets
    bands = prediction.sample_points(points)
    is_wet = _find_water(bands, scheme)
    is_paved = np.isin(bands.mask, scheme.get_kind_indices("road")) & ~is_wet
    if permanent_water is not None:
        is_wet[is_wet] = ~shapely.contains_xy(permanent_water, *points[is_wet].T)
    is_wet, is_paved = (mask.reshape(len(centres), 2, len(distances_m)) for mask in (is_wet, is_paved))
    # Vehicles interrupt the paving, so the road's edge is the start of the water or else the last paved point.
    is_before_water = ~np.logical_or.accumulate(is_wet, axis=2)
    edges_m = (distances_m * (is_paved & is_before_water)).max(axis=2, initial=0, keepdims=True)
    is_flank = (distances_m > edges_m) & (distances_m <= edges_m + _FLANK_WIDTH_M)
    is_flanked = ((is_wet & is_flank).sum(axis=2) >= _FLANK_WIDTH_M / 2).all(axis=1)
    is_flanked = binary_opening(is_flanked, np.ones(_MIN_FLANKED_M // _FLANK_STEP_M, bool))
    return np.asarray(shapely.points(centres[is_flanked]))
