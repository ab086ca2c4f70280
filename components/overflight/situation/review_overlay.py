"""Application of review decisions to the buildings, roads and water of one planar coordinate system."""

from collections.abc import Callable, Sequence

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.core.times import to_timestamp
from overflight.data.vectors import make_polygons_valid
from overflight.ops.lines import LineSamples
from overflight.situation.review import (
    CLOSED,
    DRY,
    DRY_AREA,
    FLOODED,
    LINE,
    MISSED_BUILDING,
    NO_BUILDING,
    POINT,
    POLYGON,
    REOPENED,
    UNDONE,
    WATER_AREA,
    Decision,
)
from overflight.situation.review_matching import MAX_POINT_DISTANCE_M, match_buildings, match_road_samples

_ADDED_BUILDING_SIZE_M = 9
_MAX_ADDED_BUILDING_M2 = 20_000
_WALL_DISTANCE_M = 1
"""Drawn water within this distance of a building floods it."""
_TIME_TOLERANCE_S = 300
_AREA_GRID_SIZE = 8
_NO_DECISION = -1


class ReviewOverlay:
    """The decisions that lie on one site. All shapes are in the site's planar coordinates."""

    def __init__(
        self,
        decisions: Sequence[Decision],
        shapes: Array,
        unit_m: float,
        longitude: float = 0,
        get_timestamps: Callable[[Array], Array] = lambda shapes: np.full(len(shapes), np.nan),
    ) -> None:
        """Wrap `decisions`, which are in ascending precedence.

        Args:
            decisions: The decisions.
            shapes: The geometry of each decision.
            unit_m: The length of one coordinate unit, in metres.
            longitude: The longitude of the site, by which a local time is converted.
            get_timestamps: Returns the time of the imagery at each of an array of shapes, or NaN if that is unknown.
        """
        self._shapes = make_polygons_valid(shapes)
        self._dimensions = shapely.get_dimensions(shapes)
        self._unit_m = unit_m
        self._get_timestamps = get_timestamps
        timestamps = [to_timestamp(d.seen_at, longitude) if d.seen_at else np.nan for d in decisions]
        # These arrays have a last element for the index `_NO_DECISION`.
        self._labels = np.array([*(decision.review for decision in decisions), ""], object)
        self._timestamps = np.array([*timestamps, np.nan])
        self._has_new_inputs = np.array([*(decision.has_new_inputs for decision in decisions), False])
        self._has_undated_input = np.array([*(decision.has_undated_input for decision in decisions), False])

    def _select_indices(self, labels: Sequence[str], dimensions: Sequence[int] = (POINT, LINE, POLYGON)) -> Array:
        return np.flatnonzero(np.isin(self._labels[:-1], labels) & np.isin(self._dimensions, dimensions))

    @property
    def areas(self) -> Array:
        """The polygons of drawn water and dry ground."""
        return np.asarray(self._shapes[self._select_indices([WATER_AREA, DRY_AREA])])

    def _match_buildings(self, indices: Array, outlines: Array) -> tuple[Array, Array]:
        """Return the pairs of a decision among `indices` and a building among `outlines`, as two index arrays."""
        # A missed building is often adjacent to a known one, so its point must lie inside to match.
        distances = np.where(self._labels[indices] == MISSED_BUILDING, 0, MAX_POINT_DISTANCE_M / self._unit_m)
        positions, building_indices = match_buildings(self._shapes[indices], outlines, distances)
        indices, outlines = indices[positions], outlines[building_indices]
        # Rejecting a shed must not reject a house that a later model merges with it.
        keep_mask = (
            (self._labels[indices] != NO_BUILDING)
            | (self._dimensions[indices] == POINT)
            | (shapely.area(shapely.intersection(self._shapes[indices], outlines)) > shapely.area(outlines) / 2)
        )
        return indices[keep_mask], building_indices[keep_mask]

    def _find_latest_decisions(self, labels: Sequence[str], outlines: Array) -> Array:
        """Return, for each of `outlines`, the index of the latest decision with one of `labels`."""
        decision_indices, building_indices = self._match_buildings(
            self._select_indices(labels, (POINT, POLYGON)), outlines
        )
        latest_indices = np.full(len(outlines), _NO_DECISION)
        np.maximum.at(latest_indices, building_indices, decision_indices)
        return latest_indices

    def add_missed_buildings(self, outlines: Array) -> Array:
        """Return the building `outlines`, followed by the confirmed buildings that they omit."""
        indices = self._select_indices([FLOODED, DRY, MISSED_BUILDING], (POINT, POLYGON))
        indices = np.setdiff1d(indices, self._match_buildings(indices, outlines)[0])
        indices = indices[shapely.area(self._shapes[indices]) * self._unit_m**2 <= _MAX_ADDED_BUILDING_M2]
        indices = indices[np.lexsort((-indices, -self._dimensions[indices]))]
        shapes = self._shapes[indices]
        squares = shapely.buffer(
            shapely.centroid(shapes), _ADDED_BUILDING_SIZE_M / self._unit_m / 2, cap_style="square"
        )
        candidates = np.where(self._dimensions[indices] == POINT, squares, shapes)
        # Of several decisions on one missed building, the latest polygon gives the outline.
        keep_mask = np.ones(len(candidates), bool)
        for position, other in sorted(zip(*match_buildings(shapes, candidates, 0, all_overlaps=True), strict=True)):
            keep_mask[position] &= not (other < position and keep_mask[other])
        all_outlines = np.append(outlines, candidates[keep_mask])
        is_withdrawn = (self._labels[self._find_latest_decisions([FLOODED, DRY, UNDONE], all_outlines)] == UNDONE) & (
            self._find_latest_decisions([MISSED_BUILDING], all_outlines) == _NO_DECISION
        )
        is_withdrawn[: len(outlines)] = False
        return np.asarray(all_outlines[~is_withdrawn])

    def review_buildings(self, outlines: Array, states: Array) -> tuple[Array, Array]:
        """Return the `states` of the building `outlines` after review, and the output value `review` of each."""
        direct_indices = self._find_latest_decisions([FLOODED, DRY, NO_BUILDING, UNDONE], outlines)
        is_restored = self._find_latest_decisions([MISSED_BUILDING], outlines) > direct_indices
        direct_labels = self._labels[direct_indices]
        direct_indices[(direct_labels == UNDONE) | (is_restored & (direct_labels == NO_BUILDING))] = _NO_DECISION
        latest_indices = direct_indices.copy()
        tree = shapely.STRtree(outlines)
        for index in self._select_indices([WATER_AREA, DRY_AREA]):
            building_indices = (
                tree.query(self._shapes[index], "dwithin", _WALL_DISTANCE_M / self._unit_m)
                if self._labels[index] == WATER_AREA
                else tree.query(self._shapes[index].buffer(_WALL_DISTANCE_M / self._unit_m), "contains")
            )
            latest_indices[building_indices] = latest_indices[building_indices].clip(index)
        is_rejected = self._labels[direct_indices] == NO_BUILDING
        return self._override_states(np.where(is_rejected, direct_indices, latest_indices), states, outlines)

    def review_road_samples(self, samples: LineSamples, states: Array) -> tuple[Array, Array]:
        """Return the `states` of the road `samples` after review, and their `review`, as `review_buildings` does."""
        latest_indices = np.full(len(states), _NO_DECISION)
        closure_indices = latest_indices.copy()
        indices = np.union1d(self._select_indices([FLOODED, DRY, UNDONE], [LINE]), self._select_indices([CLOSED]))
        matches = match_road_samples(self._shapes[indices], self._labels[indices] == CLOSED, samples, self._unit_m)
        for index, sample_indices in zip(indices, matches, strict=True):
            if self._labels[index] == CLOSED:
                closure_indices[sample_indices] = index
                continue
            latest_indices[sample_indices] = _NO_DECISION if self._labels[index] == UNDONE else index
            if self._labels[index] == UNDONE:
                closure_indices[sample_indices] = _NO_DECISION
        latest_indices = np.maximum(latest_indices, self.find_latest_areas(samples.points))
        # A dry road may still be closed, so only `undone` removes a closure.
        latest_indices = np.where(closure_indices >= 0, closure_indices, latest_indices)
        return self._override_states(latest_indices, states, shapely.points(samples.points))

    def review_ground_points(self, points: Array, states: Array) -> Array:
        """Return the `states` of the off-road `points`, (points, 2), overridden by drawn water and dry ground."""
        return self._override_states(self.find_latest_areas(points), states, shapely.points(points))[0]

    def correct_water(self, water_bodies: Array) -> tuple[Array, Array]:
        """Add the drawn water to the polygons `water_bodies`, and subtract the drawn dry ground.

        Newer imagery has precedence over a drawing.

        Returns:
            The corrected polygons, and the index of each in `water_bodies`, or -1 if it contains drawn water.
        """
        body_indices = np.arange(len(water_bodies))
        fractions = (np.indices((_AREA_GRID_SIZE,) * 2).reshape(2, -1).T + 0.5) / _AREA_GRID_SIZE
        for index in self._select_indices([WATER_AREA, DRY_AREA]):
            area, is_water = self._shapes[index], self._labels[index] == WATER_AREA
            lower, upper = np.reshape(area.bounds, (2, 2))
            points = np.vstack([area.point_on_surface().coords, lower + fractions * (upper - lower)])
            points = points[shapely.intersects_xy(area, *points.T)]
            is_outdated = self._is_outdated(np.full(len(points), index), shapely.points(points))
            if is_outdated.all() if is_water else is_outdated.any():
                continue
            is_touched = shapely.intersects(area, water_bodies)
            touched = water_bodies[is_touched]
            parts, positions = shapely.get_parts(
                [shapely.union_all([area, *touched])] if is_water else shapely.difference(touched, area),
                return_index=True,
            )
            part_indices = np.full(len(parts), -1) if is_water else body_indices[is_touched][positions]
            keep_mask = shapely.area(parts) > 0
            water_bodies = np.append(water_bodies[~is_touched], parts[keep_mask])
            body_indices = np.append(body_indices[~is_touched], part_indices[keep_mask])
        return water_bodies, body_indices

    def find_latest_areas(self, points: Array) -> Array:
        """Return the index of the latest drawn water or dry ground at each of `points`, (points, 2)."""
        latest_indices = np.full(len(points), _NO_DECISION)
        for index in self._select_indices([WATER_AREA, DRY_AREA]):
            latest_indices[shapely.intersects_xy(self._shapes[index], *points.T)] = index
        return latest_indices

    def _is_outdated(self, decision_indices: Array, shapes: Array) -> Array:
        """Return whether the imagery at each of `shapes` is newer than its decision in `decision_indices`."""
        age_s = np.full(len(shapes), np.nan)
        if (is_dated := ~np.isnan(self._timestamps[decision_indices])).any():
            age_s[is_dated] = self._get_timestamps(shapes[is_dated]) - self._timestamps[decision_indices[is_dated]]
        is_order_unknown = np.isnan(age_s) | self._has_undated_input[decision_indices]
        return np.asarray((age_s > _TIME_TOLERANCE_S) | (is_order_unknown & self._has_new_inputs[decision_indices]))

    def _override_states(self, decision_indices: Array, states: Array, shapes: Array) -> tuple[Array, Array]:
        labels = self._labels[decision_indices]
        is_wet, is_dry = (labels == FLOODED) | (labels == WATER_AREA), (labels == DRY) | (labels == DRY_AREA)
        is_reopened = self._is_outdated(decision_indices, shapes) & (
            (is_wet & (states == State.DRY)) | (is_dry & np.isin(states, [State.FLOODED, State.UNSURE]))
        )
        # The model may repeat the error that the analyst corrected, so a reopened feature is never dry.
        states = np.select(
            [is_reopened, is_wet | (labels == CLOSED), is_dry],
            [np.maximum(states, State.UNSURE), State.FLOODED, State.DRY],
            states,
        )
        reviews = np.where(labels == "", None, labels)  # type: ignore[call-overload]
        reviews[is_wet], reviews[is_dry], reviews[is_reopened] = FLOODED, DRY, REOPENED
        return states, reviews


def override_confidence(confidence: Array | float, reviews: Array) -> Array:
    """Return `confidence`, with 1 where the output value in `reviews` determines the state."""
    return np.where((reviews == FLOODED) | (reviews == DRY) | (reviews == CLOSED), 1.0, confidence)
