"""Geometric matching of review shapes to buildings and road samples, in planar coordinates."""

from collections.abc import Iterator

import numpy as np
import shapely

from overflight.core.arrays import Array
from overflight.ops.lines import LineSamples
from overflight.situation.review import LINE, POINT, POLYGON

MAX_POINT_DISTANCE_M = 12
"""A point or a line matches a feature within this distance, since alignment shifts the user's layers by up to 8 m."""
_SAME_OUTLINE_IOU = 0.8
_MIN_OVERLAP_FRACTION = 0.3
"""The minimum intersection of two matching outlines, as a fraction of the smaller one's area."""
_MIN_PARALLEL_COSINE = 0.7
_END_TOLERANCE_M, _SAME_ROAD_TOLERANCE_M, _CROSSING_RADIUS_M, _HALF_ROAD_WIDTH_M = 0.25, 1.5, 2, 4
_MAX_BARRIER_LENGTH_M = 40


def match_buildings(
    shapes: Array, outlines: Array, max_point_distances: Array | float, *, all_overlaps: bool = False
) -> tuple[Array, Array]:
    """Return the indices into `shapes` and into the building `outlines` of each matching pair.

    A point matches the nearest building within its `max_point_distances`. A polygon matches the building with the same
    outline, or else all buildings that it mostly covers, or else the one that it overlaps best. With `all_overlaps`,
    every sufficient overlap is a match.
    """
    is_point = shapely.get_dimensions(shapes) == POINT
    shape_indices, outline_indices = shapely.STRtree(outlines).query(
        shapes, "dwithin", np.where(is_point, max_point_distances, 0)
    )
    pair_shapes, pair_outlines = shapes[shape_indices], outlines[outline_indices]

    def compute_shape_maximum(scores: Array) -> Array:
        maxima = np.full(len(shapes), -np.inf)
        np.maximum.at(maxima, shape_indices, scores)
        return np.asarray(maxima[shape_indices])

    intersection = shapely.area(shapely.intersection(pair_shapes, pair_outlines))
    shape_areas, outline_areas = shapely.area(pair_shapes), shapely.area(pair_outlines)
    overlaps = intersection >= _MIN_OVERLAP_FRACTION * np.minimum(shape_areas, outline_areas)
    if all_overlaps:
        return shape_indices[overlaps], outline_indices[overlaps]
    # The distance to the centroid decides between overlapping outlines that both contain a point.
    distances = shapely.distance(pair_shapes, pair_outlines) + 1e-3 * shapely.distance(
        pair_shapes, shapely.centroid(pair_outlines)
    )
    iou = intersection / (shape_areas + outline_areas - intersection).clip(1e-12)
    scores = np.where(is_point[shape_indices], -distances, iou * overlaps)
    best_scores = compute_shape_maximum(scores)
    is_covered = intersection > outline_areas / 2
    selected = np.where(
        (compute_shape_maximum(is_covered) > 0) & (best_scores < _SAME_OUTLINE_IOU),
        is_covered,
        overlaps & (scores == best_scores),
    )
    return shape_indices[selected], outline_indices[selected]


def match_road_samples(shapes: Array, is_closure: Array, samples: LineSamples, unit_m: float) -> Iterator[Array]:
    """Yield the indices of the road `samples` that each of `shapes` refers to. A coordinate unit is `unit_m` metres.

    A line matches the nearest road along it, or else the roads that it crosses. A short line in the mask `is_closure`
    is a barrier across a road unless it lies on one. A point matches the nearest road, and a polygon the roads in it.
    """
    if not len(shapes):
        return
    points = shapely.points(samples.points)
    tree = shapely.STRtree(points)
    for shape, closure in zip(shapes, is_closure, strict=True):
        dimension = shapely.get_dimensions(shape)
        nearby = tree.query(shape, "dwithin", MAX_POINT_DISTANCE_M / unit_m)
        if not len(nearby):
            yield nearby
            continue
        distances_m = shapely.distance(shape, points[nearby]) * unit_m
        if dimension == POLYGON:
            yield nearby[distances_m == 0]
        elif dimension == LINE:
            is_along = _find_parallel_samples(shape, samples, nearby, distances_m, unit_m)
            is_crossed = distances_m <= _CROSSING_RADIUS_M
            is_barrier = (
                closure
                and shape.length * unit_m <= _MAX_BARRIER_LENGTH_M
                and is_crossed.any()
                and not (distances_m[is_along] <= _HALF_ROAD_WIDTH_M).any()
            )
            yield nearby[is_along if is_along.any() and not is_barrier else is_crossed]
        else:
            nearest = nearby[distances_m.argmin()]
            yield nearby[
                (samples.line_indices[nearby] == samples.line_indices[nearest])
                & (shapely.distance(points[nearest], points[nearby]) * unit_m <= _CROSSING_RADIUS_M)
            ]


def _find_parallel_samples(
    line: shapely.Geometry, samples: LineSamples, indices: Array, distances_m: Array, unit_m: float
) -> Array:
    """Return a mask of the `samples` among `indices` that lie on the nearest road parallel to `line`.

    `distances_m` is the distance of each of those samples from `line`.
    """
    points = samples.points[indices]
    locations = shapely.line_locate_point(line, shapely.points(points))
    behind, projected, ahead = (
        shapely.get_coordinates(shapely.line_interpolate_point(line, (locations + offset_m / unit_m).clip(0)))
        for offset_m in (-1, 0, 1)
    )
    first, last = samples.endpoint_indices[samples.line_indices[indices]].T
    road_tangents = samples.points[np.minimum(indices + 1, last)] - samples.points[np.maximum(indices - 1, first)]
    line_tangents, road_tangents = (
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        for vectors in (ahead - behind, road_tangents)
    )
    is_beyond_end = ((locations <= 0) | (locations >= line.length - 1e-9)) & (
        np.abs(((points - projected) * line_tangents).sum(axis=1)) * unit_m > _END_TOLERANCE_M
    )
    is_parallel = (np.abs((line_tangents * road_tangents).sum(axis=1)) >= _MIN_PARALLEL_COSINE) & ~is_beyond_end
    # A road that is parallel and farther away at about the same location along `line` is another carriageway.
    bins = (locations * unit_m / _HALF_ROAD_WIDTH_M).astype(int) + 1
    minima = np.full(bins.max() + 2, np.inf)
    np.minimum.at(minima, bins[is_parallel], distances_m[is_parallel])
    nearest_m = np.minimum.reduce([minima[bins - 1], minima[bins], minima[bins + 1]])
    return np.asarray(is_parallel & (distances_m <= nearest_m + _SAME_ROAD_TOLERANCE_M))
