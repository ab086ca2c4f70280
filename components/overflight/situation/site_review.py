"""The effect of the analyst's reviews on the tables of one site. Shapes are in pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.ops.lines import LineSamples, get_representative_points
from overflight.situation.capture_times import CaptureTimes
from overflight.situation.review import CLOSED, DRY, SAFE_PLACE, Reviews
from overflight.situation.review_overlay import ReviewOverlay, override_confidence
from overflight.situation.site_frame import SiteFrame
from overflight.situation.site_states import SiteStates
from overflight.situation.tables import NO_SOURCE, Table


@dataclass(frozen=True)
class SiteReview:
    """Applies `reviews` to what the imagery of one site shows. No method modifies its arguments."""

    frame: SiteFrame
    states: SiteStates
    reviews: Reviews
    capture_times: CaptureTimes

    @cached_property
    def _overlay(self) -> ReviewOverlay:
        frame, reviews = self.frame, self.reviews.drop_undone_drawings()
        decision_indices, shapes = frame.select_features(shapely.STRtree(reviews.outlines))
        return ReviewOverlay(
            [reviews.decisions[index] for index in decision_indices],
            shapes,
            frame.prediction.pixel_m,
            frame.buffered_footprint.bounds[0],
            lambda shapes: self.capture_times.get_timestamps(frame.to_degrees(shapes)),
        )

    def review_buildings(self, buildings: Table) -> Table:
        """Return `buildings` in the same order with the column `review`, followed by the buildings that reviews add."""
        added = self._overlay.add_missed_buildings(buildings.shapes)[len(buildings) :]
        buildings = append_rows(buildings, added, source=NO_SOURCE, **self.states.classify_buildings(added))
        states, labels = self._overlay.review_buildings(buildings.shapes, buildings["state"])
        columns = {
            "state": states,
            "confidence": override_confidence(buildings["confidence"], labels),
            "review": labels,
            "surrounded": buildings["surrounded"] & (labels != DRY),
        }
        return Table(buildings.shapes, buildings.columns | columns)

    def review_roads(self, samples: LineSamples, columns: dict[str, Array]) -> dict[str, Array]:
        """Return `columns`, which hold `state` and `confidence` for each of the road `samples`, after the reviews.

        The result adds `review`, a label or None, and `closed`, which is set where a road is blocked.
        """
        states, labels = self._overlay.review_road_samples(samples, columns["state"])
        confidence = override_confidence(columns["confidence"], labels)
        return columns | {"state": states, "confidence": confidence, "review": labels, "closed": labels == CLOSED}

    def review_paths(self, paths: Array, states: Array) -> Array:
        """Return the worst `State` along each of the straight off-road `paths`, given their unreviewed `states`."""
        path_indices = np.unique(shapely.STRtree(self._overlay.areas).query(paths, "intersects")[0])
        if not len(path_indices):
            return states
        samples = self.states.classifier.sample_lines(paths[path_indices])
        parts, part_indices = samples.split_by_value(self._overlay.find_latest_areas(samples.points))
        first_samples = np.searchsorted(part_indices, np.arange(len(parts)))
        midpoints = shapely.get_coordinates(get_representative_points(parts))
        part_states = self._overlay.review_ground_points(midpoints, self.states.classifier.classify_paths(parts))
        states = states.copy()
        states[path_indices] = State.DRY
        np.maximum.at(states, path_indices[samples.line_indices[first_samples]], part_states)
        return states

    def review_water(self, water: Table) -> Table:
        """Return `water`, which has the columns `permanent` and `unsure`, after the reviews."""
        if not len(self._overlay.areas):
            return water
        lakes, flood = water.select_rows(water["permanent"]), water.select_rows(~water["permanent"])
        shapes, row_indices = self._overlay.correct_water(flood.shapes)
        is_drawn = row_indices < 0
        flood = Table(shapes[~is_drawn], flood.select_rows(row_indices[~is_drawn]).columns)
        survey = self.frame.to_pixels(np.array([self.frame.buffered_footprint]))[0]
        drawn = shapely.get_parts(shapely.intersection(shapes[is_drawn], survey - shapely.union_all(lakes.shapes)))
        return append_rows(Table.from_tables([flood, lakes]), drawn[shapely.area(drawn) > 0])

    def list_safe_places(self) -> Array:
        """Return the shapes of the safe places that reviews add, in WGS84."""
        decisions = self.reviews.drop_undone_drawings().decisions
        return Reviews(decisions=[decision for decision in decisions if decision.review == SAFE_PLACE]).outlines


def append_rows(table: Table, shapes: Array, **columns: Array | float) -> Table:
    """Return `table` followed by `shapes` with `columns`. The other columns are null, or zero if they have no null."""
    defaults = {
        name: np.array(None if column.dtype.kind in "OMf" else 0, column.dtype)
        for name, column in table.columns.items()
    }
    return Table.from_tables([table, Table.from_columns(shapes, **(defaults | columns))])
