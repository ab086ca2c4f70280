"""Gap bridging: joining skeleton endpoints to the endpoints or roads that they point at."""

import math
from collections import defaultdict
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree
from skimage.graph import route_through_array

from overflight.core.arrays import Array
from overflight.ops.components import label_connected_components
from overflight.ops.windows import split_by_size
from overflight.postprocessing.endpoints import Endpoints, find_endpoints
from overflight.postprocessing.settings import KindRepair


class Rays:
    """Line segments, rasterised into flat arrays and clipped to the image. A noisy mask has hundreds of thousands."""

    def __init__(self, region: Array, starts: Array, stops: Array) -> None:
        """Trace rays from `starts` to `stops`, (rays, 2) as (row, column), through `region`, (height, width) bool."""
        self.count = len(starts)
        lengths = np.hypot(*(stops - starts).T).astype(int) + 2
        ray_indices = np.repeat(np.arange(self.count), lengths)
        steps = np.arange(len(ray_indices)) - np.repeat(lengths.cumsum() - lengths, lengths)
        rows, columns = (
            np.rint(steps * ((stop - start) / (lengths - 1))[ray_indices] + start[ray_indices]).astype(int)
            for start, stop in zip(starts.T, stops.T, strict=True)
        )
        inside = (rows >= 0) & (rows < region.shape[0]) & (columns >= 0) & (columns < region.shape[1])
        self.ray_indices = ray_indices[inside]
        """The ray index of each pixel."""
        self.pixels = rows[inside], columns[inside]
        self.on_region = region[self.pixels]

    def sum_values(self, values: Array) -> Array:
        """Sum the per-pixel `values` along each ray, (rays,)."""
        return np.bincount(self.ray_indices, values, self.count)

    def find_first(self, marked: Array) -> Array:
        """Return the flat index of each ray's first pixel at which `marked` is True, or -1."""
        indices = np.flatnonzero(marked)
        rays, first_indices = np.unique(self.ray_indices[indices], return_index=True)
        result = np.full(self.count, -1)
        result[rays] = indices[first_indices]
        return result

    def find_first_entry(self) -> Array:
        """Return the flat index at which each ray first enters the region from outside, or -1."""
        entering = np.zeros_like(self.on_region)
        entering[1:] = self.on_region[1:] & ~self.on_region[:-1] & (self.ray_indices[1:] == self.ray_indices[:-1])
        return self.find_first(entering)


_MIN_FACING_COSINE = np.cos(np.radians(40))
_RAY_ANGLES = np.radians([0, 6, -6, 12, -12, 20, -20, 30, -30, 40, -40, 50, -50, 60, -60])
_MAX_STRAIGHT_ANGLE = np.radians(21)
_JUNCTION_WIDTH_FACTOR = 0.3
"""A bridge to the side of a road is supported by one endpoint only, so it is drawn narrow to add few pixels."""
_ENDPOINT_BATCH_SIZE = 500
_GAP_TOLERANCE_PX = 3
"""Added to the maximum gap, since the width estimate of a thin road is imprecise."""


@dataclass(frozen=True)
class BridgeContext:
    """The input layers of bridging, all (height, width)."""

    region: Array
    """The current road or water mask, bool."""
    forbidden: Array
    """Pixels that a bridge never crosses."""
    restricted: Array
    """Pixels that a bridge crosses only between facing endpoints, or if `probabilities` support it."""
    wet: Array
    probabilities: Array | None = None
    """The model's probability of the classes of `region`, uint8 from 0 to 255."""


@dataclass(frozen=True)
class Bridges:
    """The pixels that bridging adds, (height, width) bool."""

    pixels: Array
    over_wet: Array
    """The pixels of bridges whose gap contains a wet class."""


def bridge_gaps(context: BridgeContext, settings: KindRepair, *, create_junctions: bool) -> Bridges:
    """Join facing endpoints of `context.region`, best pair first.

    With `create_junctions`, also join each remaining endpoint to the region ahead of it.
    """
    bridges = Bridges(np.zeros_like(context.region), np.zeros_like(context.region))
    endpoints = find_endpoints(context.region)
    joined = np.zeros(len(endpoints), bool)
    for first, second in _find_facing_pairs(endpoints, context.region, settings.bridge).tolist():
        half_width = min(endpoints.half_width[first], endpoints.half_width[second])
        if not (joined[first] or joined[second]) and _try_draw_bridge(
            bridges, context, endpoints.point[first], endpoints.point[second], half_width, settings.min_chance
        ):
            joined[first] = joined[second] = True
    if create_junctions:
        components = label_connected_components(context.region | bridges.pixels)[1]
        unjoined = endpoints[~joined & ~_is_leaving_image(endpoints, components.shape)]
        for span in split_by_size(len(unjoined), _ENDPOINT_BATCH_SIZE):
            batch = unjoined[span]
            for index, targets in _find_junction_targets(batch, context, components, settings.bridge).items():
                half_width = max(_JUNCTION_WIDTH_FACTOR * batch.half_width[index], min(batch.half_width[index], 2))
                for target in targets[:2]:
                    if _try_draw_bridge(bridges, context, batch.point[index], target, half_width, settings.min_chance):
                        break
    return bridges


def _compute_max_gaps(endpoints: Endpoints, max_gap_widths: float) -> Array:
    return np.asarray(2 * endpoints.half_width * max_gap_widths + _GAP_TOLERANCE_PX)


def _find_facing_pairs(endpoints: Endpoints, region: Array, max_gap_widths: float) -> Array:
    """Return the indices of `endpoints` that face each other across a short gap, (pairs, 2), best pair first."""
    if not len(endpoints):
        return np.zeros((0, 2), int)
    max_gaps = _compute_max_gaps(endpoints, max_gap_widths)
    neighbours = KDTree(endpoints.point).query_ball_point(endpoints.point, max_gaps + 4 * endpoints.half_width)
    pairs = np.column_stack([np.repeat(np.arange(len(endpoints)), [*map(len, neighbours)]), np.concatenate(neighbours)])
    offsets = endpoints.point[pairs[:, 1]] - endpoints.point[pairs[:, 0]]
    distances = np.hypot(*offsets.T)
    facing = np.minimum(
        np.vecdot(offsets, endpoints.direction[pairs[:, 0]]), -np.vecdot(offsets, endpoints.direction[pairs[:, 1]])
    )
    facing /= np.maximum(distances, 1e-6)
    keep_mask = facing >= _MIN_FACING_COSINE
    pairs, unique = np.unique(np.sort(pairs[keep_mask], axis=1), axis=0, return_index=True)
    costs = (distances[keep_mask] / facing[keep_mask] ** 4)[unique]
    first, second = endpoints[pairs[:, 0]], endpoints[pairs[:, 1]]
    rays = Rays(region, first.point, second.point)
    gaps = rays.sum_values(~rays.on_region)
    keep_mask = (gaps > 0) & (gaps <= max_gaps[pairs].max(axis=1))
    keep_mask &= ~_is_parallel_road(first, second.point, region) & ~_is_parallel_road(second, first.point, region)
    return np.asarray(pairs[keep_mask][np.argsort(costs[keep_mask], kind="stable")])


def _is_leaving_image(endpoints: Endpoints, shape: tuple[int, ...]) -> Array:
    ahead = endpoints.point + endpoints.direction * (2 * endpoints.half_width + 2)[:, None]
    return np.asarray(((ahead < 0) | (ahead >= shape)).any(axis=1))


def _is_parallel_road(endpoints: Endpoints, targets: Array, region: Array) -> Array:
    """Return for each of `endpoints` whether its entry in `targets` lies on a parallel road of `region`."""
    across = endpoints.direction[:, ::-1] * [-1, 1]
    offsets = np.vecdot(targets - endpoints.point, across)
    sideways = across * (offsets + np.sign(offsets) * (0.5 * np.abs(offsets) + 1))[:, None]
    starts = endpoints.point, endpoints.point - (endpoints.half_width + 2)[:, None] * endpoints.direction
    return np.asarray(
        np.all([Rays(region, start, start + sideways).find_first_entry() >= 0 for start in starts], axis=0)
    )


def _find_junction_targets(
    endpoints: Endpoints, context: BridgeContext, components: Array, max_gap_widths: float
) -> dict[int, list[Array]]:
    """Return, by endpoint index, the points where its rays re-enter the region, straightest or most probable first.

    Without probabilities, a loop is closed only from a non-stub endpoint and within `_MAX_STRAIGHT_ANGLE`. Wider angles
    may only reach another component.
    """
    indices, angles = np.repeat(np.arange(len(endpoints)), len(_RAY_ANGLES)), np.tile(_RAY_ANGLES, len(endpoints))
    fan = endpoints[indices]
    max_gaps = _compute_max_gaps(fan, max_gap_widths)
    directions = fan.direction * np.cos(angles)[:, None] + fan.direction[:, ::-1] * [-1, 1] * np.sin(angles)[:, None]
    rays = Rays(context.region, fan.point, fan.point + directions * (max_gaps + 3 * fan.half_width)[:, None])
    first_outside, entry = rays.find_first(~rays.on_region), rays.find_first_entry()
    targets = np.column_stack([axis[entry] for axis in rays.pixels])
    keep_mask = (entry >= 0) & (entry - first_outside <= max_gaps)
    if context.probabilities is None:
        is_other_component = components[tuple(fan.point.astype(int).T)] != components[tuple(targets.T)]
        restricted_counts = np.append(0, context.restricted[rays.pixels].cumsum())
        keep_mask &= (is_other_component | ((np.abs(angles) <= _MAX_STRAIGHT_ANGLE) & ~fan.stub)) & (
            restricted_counts[entry] == restricted_counts[first_outside]
        )
    selected_indices = np.flatnonzero(keep_mask)
    selected_indices = selected_indices[
        ~_is_parallel_road(fan[selected_indices], targets[selected_indices], context.region)
    ]
    if context.probabilities is not None:
        paths = Rays(context.region, fan.point[selected_indices], targets[selected_indices])
        selected_indices = selected_indices[
            np.lexsort(
                (paths.sum_values(_compute_path_cost(context.probabilities[paths.pixels])), indices[selected_indices])
            )
        ]
    targets_by_endpoint = defaultdict(list)
    for index, target in zip(indices[selected_indices].tolist(), targets[selected_indices].astype(float), strict=True):
        targets_by_endpoint[index].append(target)
    return targets_by_endpoint


def _compute_path_cost(probabilities: Array) -> Array:
    return 0.1 - np.log((probabilities + 1.0) / 256)


def _try_draw_bridge(
    bridges: Bridges, context: BridgeContext, start: Array, stop: Array, half_width: float, min_probability: float
) -> bool:
    """Draw a straight or least-cost bridge from `start` to `stop` into `bridges`, and return True.

    Return False if the points are locally connected, the path is forbidden, or its mean probability in the gap is below
    `min_probability`.
    """
    margin = int(half_width + math.dist(start, stop) / 4) + 2
    corner = np.maximum(np.minimum(start, stop).astype(int) - margin, 0)
    bottom, right = np.maximum(start, stop).astype(int) + margin + 1
    window = np.s_[corner[0] : bottom, corner[1] : right]
    region = context.region[window]
    start, stop = start - corner, stop - corner
    components = label_connected_components(region)[1]
    if components[int(start[0]), int(start[1])] == components[int(stop[0]), int(stop[1])]:
        return False
    count = int(math.dist(start, stop)) + 2
    path = straight = np.rint(np.arange(count)[:, None] * ((stop - start) / (count - 1)) + start).astype(int)
    if context.probabilities is not None:
        probabilities = context.probabilities[window]
        path = np.array(route_through_array(_compute_path_cost(probabilities), straight[0], straight[-1])[0])
        in_gap = probabilities[tuple(path.T)][~region[tuple(path.T)]]
        if not len(in_gap) or in_gap.mean() < 255 * min_probability:
            return False
    if context.forbidden[window][tuple(path.T)].any():
        return False

    def rasterise_path(points: Array) -> Array:
        canvas = np.zeros(region.shape, np.uint8)
        canvas[tuple(points.T)] = 1
        diameter_px = 2 * max(round(half_width - 1), 0) + 1
        disc = (
            cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter_px, diameter_px))
            if diameter_px > 1
            else np.ones((2, 1), np.uint8)
        )
        return cv2.dilate(canvas, disc).view(bool) & ~region  # type: ignore[no-any-return]

    drawn = rasterise_path(path)
    bridges.pixels[window] |= drawn
    # Test the straight line too: a path that detours around water does not make the gap dry.
    wet = context.wet[window]
    if wet.any() and (wet & (drawn | rasterise_path(straight))).any():
        bridges.over_wet[window] |= drawn
    return True
