"""Road centre lines: skeletonisation of each window, and simplification of the merged graph. Lines are in pixels."""

import cv2
import numpy as np
import shapely

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import Scheme
from overflight.inference.bands import PredictionSource
from overflight.ops.components import (
    NOISE_AREA_PX,
    find_connected_components,
    label_components_with_stats,
    remove_small_components,
)
from overflight.ops.lines import find_endpoint_nodes, sample_unit_circle
from overflight.ops.masks import create_class_mask
from overflight.ops.skeleton import Skeleton, compute_distance_transform, prune_spurs
from overflight.ops.windows import PixelWindow

_MAX_HOLE_SIZE_PX = 96
"""A smaller hole in a road is a car or a shadow, and is filled so that the skeleton does not branch."""
_MIN_HALF_WIDTH_M = 1.2
"""Narrower paving is a footpath."""


def extract_road_lines(mask: Mask, core: PixelWindow, origin: tuple[int, int], scheme: Scheme, pixel_m: float) -> Array:
    """Return the road centre lines in `core`. The z coordinate of a vertex is the road's half-width in pixels.

    A line ends on the pixel at which the next window's line starts, so that the two can be merged.

    Args:
        mask: Class indices of the core and a margin, which must be wider than any road.
        core: The window of `mask` without the margin.
        origin: The row and column of `mask` in the whole grid.
        scheme: The class scheme of `mask`.
        pixel_m: The pixel size in metres.
    """
    region = remove_small_components(create_class_mask(mask, scheme.get_kind_indices("road")), NOISE_AREA_PX)
    if not region.any():
        return np.zeros(0, object)
    skeleton = Skeleton(_smooth_region(region | _find_small_holes(region, mask, scheme), _MIN_HALF_WIDTH_M / pixel_m))
    adjacency = prune_spurs(skeleton)[0]
    edges = np.array(
        [
            (node, neighbour)
            for node, neighbours in enumerate(adjacency)
            for neighbour in neighbours
            if node < neighbour
        ],
        int,
    )
    edges = edges.reshape(-1, 2)
    low, high = (np.array([getattr(span, bound) for span in core]) for bound in ("start", "stop"))
    starts = skeleton.points[edges[:, 0]]
    vertices = np.column_stack([(skeleton.points + np.array(origin) + 0.5)[:, ::-1], skeleton.half_widths])
    return merge_lines(shapely.linestrings(vertices[edges[((starts >= low) & (starts < high)).all(axis=1)]]))


def merge_lines(lines: Array) -> Array:
    """Merge `lines` at every node where exactly two meet."""
    return np.asarray(shapely.get_parts(shapely.line_merge(shapely.multilinestrings(lines))) if len(lines) else lines)


def _smooth_region(region: Array, radius_px: float) -> Array:
    """Apply a morphological closing and then an opening to `region`, with a disc of `radius_px`."""
    if radius_px < 2:
        return region
    closed = compute_distance_transform(compute_distance_transform(~region) <= radius_px) > radius_px
    return np.asarray(compute_distance_transform(compute_distance_transform(closed) <= radius_px) <= radius_px)


def _find_small_holes(region: Array, mask: Mask, scheme: Scheme) -> Array:
    """Return the holes in the road `region` that contain no building in `mask` and are about as small as its width."""
    labels, statistics = label_components_with_stats(~region)
    sizes = statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]]
    corners = statistics[:, [cv2.CC_STAT_LEFT, cv2.CC_STAT_TOP]]
    inside = ((corners > 0) & (corners + sizes < region.shape[::-1])).all(axis=1)
    distances = cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_3)
    local_half_widths = cv2.dilate(distances, np.ones((2 * _MAX_HOLE_SIZE_PX // 3 + 1,) * 2, np.uint8))
    centres = (corners + sizes // 2).clip(0, np.array(region.shape[::-1]) - 1)
    small = (
        inside
        & (sizes.max(axis=1) <= _MAX_HOLE_SIZE_PX)
        & (sizes.min(axis=1) / 3 <= local_half_widths[centres[:, 1], centres[:, 0]])
    )
    small[labels[create_class_mask(mask, scheme.get_kind_indices("building"))]] = False
    return np.take(small, labels)


_MIN_DEAD_END_M = 15
"""Measured from the edge of the parent road. A shorter branch is a driveway or a parking bay."""
_MIN_LOOP_M = 90
_MIN_NETWORK_M = 20
_MIN_STREET_HALF_WIDTH_M, _MAX_SHORE_DISTANCE_M = 2.2, 3
"""A short line that is this wide and ends this close to water is the dry remainder of a flooded street."""
_PRUNING_ITERATIONS = 4
_SIMPLIFY_TOLERANCE = 0.35
"""The maximum distance of a simplified line from the skeleton, as a fraction of the road's half-width."""


def build_road_graph(lines: Array, prediction: PredictionSource) -> Array:
    """Return 2D lines from junction to junction, without spurs, small loops and short isolated components.

    Args:
        lines: The output of `extract_road_lines` for all windows.
        prediction: The raster from which `lines` were extracted.
    """
    lines = merge_lines(lines)
    for _ in range(_PRUNING_ITERATIONS):
        if not len(lines):
            return lines
        lines = merge_lines(lines[~_find_spurs(lines, prediction)])
        lines = merge_lines(lines[~_find_small_loops(lines, _MIN_LOOP_M / prediction.pixel_m)])
    vertices, ends = find_endpoint_nodes(lines)
    vertex_components = find_connected_components(len(vertices), ends)
    components = vertex_components[ends[:, 0]]
    is_at_shore = np.isin(components, vertex_components[_find_shore_vertices(vertices, prediction)])
    min_lengths_m = np.where(is_at_shore, _MIN_NETWORK_M / 2, _MIN_NETWORK_M)
    lines = lines[np.bincount(components, shapely.length(lines))[components] >= min_lengths_m / prediction.pixel_m]
    points, line_indices = shapely.get_coordinates(lines, include_z=True, return_index=True)
    half_widths = np.bincount(line_indices, points[:, 2]) / np.bincount(line_indices)
    return _contract_junctions(shapely.simplify(lines, (_SIMPLIFY_TOLERANCE * half_widths).clip(1.5)))


def _find_spurs(lines: Array, prediction: PredictionSource) -> Array:
    """Return a bool mask of the short dead ends in `lines`. Those at water or at nodata have a lower limit."""
    vertices, ends = find_endpoint_nodes(lines)
    degrees = np.bincount(ends.ravel())[ends]
    rows = np.arange(len(lines))
    endpoints, junctions = ends[rows, degrees.argmin(axis=1)], ends[rows, degrees.argmax(axis=1)]
    branch_lengths_m = (shapely.length(lines) - vertices[junctions, 2]) * prediction.pixel_m
    spurs = (degrees.min(axis=1) == 1) & (degrees.max(axis=1) > 2) & (branch_lengths_m < _MIN_DEAD_END_M)
    radii = vertices[endpoints[spurs], None, 2:] + 1 / prediction.pixel_m
    surrounding_classes = prediction.sample_points(
        vertices[endpoints[spurs], None, :2] + radii * sample_unit_circle(8)
    ).mask
    is_cut = (surrounding_classes == IGNORE).any(axis=1) | _find_shore_vertices(vertices[endpoints[spurs]], prediction)
    spurs[spurs] = ~is_cut | (branch_lengths_m[spurs] < _MIN_DEAD_END_M / 3)
    # Of the branches at the end of a street, the longest stays, so that the street keeps its length.
    order = np.lexsort((-branch_lengths_m, junctions))
    candidates = order[spurs[order]]
    _, first, counts = np.unique(junctions[candidates], return_index=True, return_counts=True)
    spurs[candidates[first[counts >= degrees.max(axis=1)[candidates[first]] - 1]]] = False
    return np.asarray(spurs)


def _find_shore_vertices(vertices: Array, prediction: PredictionSource) -> Array:
    """Return a bool mask of the `vertices`, (vertices, 3), that lie on a dry street next to water."""
    radii = vertices[:, None, 2:] + _MAX_SHORE_DISTANCE_M / prediction.pixel_m
    points = vertices[:, None, :2] + radii * np.vstack([[0, 0], sample_unit_circle(12)])
    bands = prediction.sample_points(points)
    is_wet = (bands.water_probability >= 50) & (bands.mask != IGNORE)
    is_wide = vertices[:, 2] * prediction.pixel_m >= _MIN_STREET_HALF_WIDTH_M
    return np.asarray(is_wide & ~is_wet[:, 0] & is_wet.any(axis=1))


def _find_small_loops(lines: Array, min_length: float) -> Array:
    """Return a bool mask of the `lines` that close a loop under `min_length`, alone or with a shorter parallel."""
    ends = np.sort(find_endpoint_nodes(lines)[1], axis=1)
    lengths = shapely.length(lines)
    order = np.argsort(lengths, kind="stable")
    _, first, pair = np.unique(ends[order], axis=0, return_index=True, return_inverse=True)
    shortest = np.empty(len(lines), int)
    shortest[order] = order[first[pair.ravel()]]
    parallel = (shortest != np.arange(len(lines))) & (lengths + lengths[shortest] < min_length)
    return np.asarray(parallel | ((ends[:, 0] == ends[:, 1]) & (lengths < min_length)))


def _contract_junctions(lines: Array) -> Array:
    """Contract the `lines` shorter than the road's half-width, into which thinning splits an intersection."""
    vertices, ends = find_endpoint_nodes(lines)
    between_junctions = (np.bincount(ends.ravel())[ends] > 2).all(axis=1)
    short = between_junctions & (shapely.length(lines) < vertices[ends, 2].min(axis=1))
    junctions = find_connected_components(len(vertices), ends[short])
    centres = np.column_stack([np.bincount(junctions, axis) / np.bincount(junctions) for axis in vertices[:, :2].T])
    points, line_indices = shapely.get_coordinates(lines, return_index=True)
    for end_index, search_side in enumerate(("left", "right")):
        points[np.searchsorted(line_indices, np.arange(len(lines)), search_side) - end_index] = centres[  # type: ignore[call-overload]
            junctions[ends[:, end_index]]
        ]
    return np.asarray(shapely.linestrings(points, indices=line_indices)[~short]) if len(lines) else lines
