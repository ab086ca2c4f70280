"""A site's road network as the imagery shows it, before any review. Shapes are in pixels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import shapely

from overflight.analysis.classifier import ROAD_SAMPLE_STEP_M, FloodStateClassifier
from overflight.analysis.states import State, StateEstimates, compute_confidence
from overflight.analysis.traced_roads import classify_traced_roads
from overflight.core.arrays import IGNORE, Array
from overflight.ops.lines import LineSamples, compute_end_headings, create_straight_lines, sample_evenly
from overflight.situation.access import Exit
from overflight.situation.junctions import Junctions, find_junctions
from overflight.situation.table_store import create_shapeless_table
from overflight.situation.tables import Table

_OFF_SITE_STEP_M = 10
_MAX_BOUNDARY_DISTANCE_M = 8
"""A dead end within this distance of the survey boundary is an exit, if dry paving continues to the boundary."""
_LOOKAHEAD_M = 8
_MIN_PAVED_FRACTION = 0.8
_DECK_HALF_WIDTH_M = 4
_MAX_PATH_M, _MAX_EXTRA_PATH_M = 60, 10
"""A building connects to the nearest road within `_MAX_PATH_M`, and to any at most `_MAX_EXTRA_PATH_M` farther."""


@dataclass(frozen=True)
class RoadNetwork:
    """The roads of one site, as nodes about a metre apart."""

    lines: Table
    """The centre lines, with the columns of `create_road_lines`."""
    nodes: Table
    """The samples of `lines`, with `point`, `line`, `state`, `confidence`, `outside` (the survey) and `exit`."""
    junctions: Table
    """The node indices `first` and `second` of each junction."""
    extensions: Table
    """The straight paths along which dead ends may continue, with the columns `node`, `state` and `exit`."""

    @classmethod
    def from_lines(
        cls,
        lines: Table,
        classifier: FloodStateClassifier,
        surveyed_area: shapely.Geometry,
        unverified_area: shapely.Geometry | None,
    ) -> Self:
        """Join and classify `lines`, of which those on the site must come first.

        Args:
            lines: The centre lines, from `create_road_lines`.
            classifier: The classifier of the site's imagery.
            surveyed_area: The observed area, with its holes filled.
            unverified_area: The area in which traced lines are never dry, or None for the lines of a layer.
        """
        pixel_m = classifier.prediction.pixel_m
        on_site = classifier.sample_lines(lines.shapes[lines["on_site"]])
        off_site = LineSamples.from_lines(lines.shapes[~lines["on_site"]], _OFF_SITE_STEP_M / pixel_m)
        samples = LineSamples.from_points(
            lines.shapes,
            np.vstack([on_site.points, off_site.points]),
            np.append(on_site.line_indices, off_site.line_indices + len(on_site.lines)),
        )
        junctions = find_junctions(lines, pixel_m)
        estimates = (
            _classify_layer_roads(lines.select_rows(lines["on_site"]), on_site, classifier)
            if unverified_area is None
            else classify_traced_roads(classifier, on_site, unverified_area)
        )
        states = np.append(estimates.states, np.full(len(off_site.points), State.NOT_SEEN))
        probabilities = np.append(estimates.water_probability, np.zeros(len(off_site.points)))
        covered_nodes = _find_covered_nodes(samples, junctions)
        states[covered_nodes] = states[covered_nodes].clip(State.NOT_SEEN)
        outside = ~shapely.contains_xy(surveyed_area, *samples.points.T)
        exits = np.zeros(len(states), int)
        exits[samples.endpoint_indices] = np.column_stack([lines["start_exit"], lines["end_exit"]])
        nodes = create_shapeless_table(
            point=samples.points,
            line=samples.line_indices,
            state=states,
            confidence=compute_confidence(StateEstimates(states, probabilities)),
            outside=outside,
            exit=exits * outside,
        )
        is_dead_end = junctions.is_dead_end & ~outside[samples.endpoint_indices]
        extensions = _extend_dead_ends(
            lines, is_dead_end, classifier, surveyed_area, is_traced=unverified_area is not None
        )
        extensions.columns["node"] = samples.endpoint_indices[is_dead_end]
        return cls(
            lines, nodes, _connect_samples(samples, junctions, pixel_m), extensions.select_rows(extensions["exit"] > 0)
        )

    @cached_property
    def samples(self) -> LineSamples:
        return LineSamples.from_points(self.lines.shapes, self.nodes["point"], self.nodes["line"])

    @cached_property
    def _frontage_tree(self) -> shapely.STRtree:
        """The lines that can be entered from the side. A missing geometry keeps the index of each line."""
        lines = self.lines
        has_frontage = ~(lines["bridge"] | lines["tunnel"] | lines["motorway"])
        return shapely.STRtree(np.where(has_frontage, lines.shapes, None))  # type: ignore[call-overload]

    def find_paths(self, shapes: Array, classifier: FloodStateClassifier, max_length_m: float = _MAX_PATH_M) -> Table:
        """Return the straight paths from `shapes`, such as buildings, to the nearest roads within `max_length_m`.

        The columns are `origin`, an index into `shapes`; `node`, at which the path ends; and `state`, the worst on it.
        """
        pixel_m = classifier.prediction.pixel_m
        origins, line_indices = self._frontage_tree.query(shapes, "dwithin", max_length_m / pixel_m)
        lengths = shapely.distance(shapes[origins], self.lines.shapes[line_indices])
        min_lengths = np.full(len(shapes), np.inf)
        np.minimum.at(min_lengths, origins, lengths)
        keep_mask = lengths <= min_lengths[origins] + _MAX_EXTRA_PATH_M / pixel_m
        origins, line_indices = origins[keep_mask], line_indices[keep_mask]
        paths = shapely.shortest_line(shapes[origins], self.lines.shapes[line_indices])
        nodes = self.samples.find_nearest_samples(line_indices, shapely.get_point(paths, -1))
        return Table.from_columns(paths, origin=origins, node=nodes, state=classifier.classify_paths(paths))


def _classify_layer_roads(lines: Table, samples: LineSamples, classifier: FloodStateClassifier) -> StateEstimates:
    """Classify the `samples` of the user's `lines`. A tunnel is not seen, and a link is dry only on visible paving."""
    estimates = classifier.classify_roads(samples, lines["bridge"])
    is_unpaved_link = lines["is_link"].copy()
    is_unpaved_link[lines["is_link"]] = ~_check_paving(lines.shapes[lines["is_link"]], classifier)
    conditions = [
        lines["tunnel"][samples.line_indices],
        is_unpaved_link[samples.line_indices] & (estimates.states == State.DRY),
    ]
    return estimates._replace(states=np.select(conditions, [State.NOT_SEEN, State.UNSURE], estimates.states))


def _connect_samples(samples: LineSamples, junctions: Junctions, pixel_m: float) -> Table:
    """Return the pair of `samples` that each of `junctions` joins, and those at which a line ends on itself."""
    pairs = np.column_stack(
        [samples.find_nearest_samples(indices, junctions.points) for indices in junctions.line_pairs.T]
    )
    # A ring, or a turning loop that is drawn as one line, passes through its own end.
    line_indices = np.flatnonzero(shapely.is_closed(samples.lines) | ~shapely.is_simple(samples.lines))
    loop_pairs = []
    for first, last in samples.endpoint_indices[line_indices]:
        for end, others in ((first, np.arange(first + 5, last + 1)), (last, np.arange(first, last - 4))):
            distances_m = np.linalg.norm(samples.points[others] - samples.points[end], axis=1) * pixel_m
            if len(others) and distances_m.min() <= ROAD_SAMPLE_STEP_M:
                loop_pairs.append((end, others[distances_m.argmin()]))
    pairs = np.unique(np.sort(np.vstack([pairs, np.array(loop_pairs, int).reshape(-1, 2)]), axis=1), axis=0)
    return create_shapeless_table(first=pairs[:, 0], second=pairs[:, 1])


def _find_covered_nodes(samples: LineSamples, junctions: Junctions) -> Array:
    """Return the indices of the `samples` below another road, whose deck the imagery shows in their place."""
    centres = samples.find_nearest_samples(junctions.covered_lines, junctions.covered_points)
    radius = _DECK_HALF_WIDTH_M // ROAD_SAMPLE_STEP_M
    first, last = samples.endpoint_indices[junctions.covered_lines].T
    return np.asarray((centres + np.arange(-radius, radius + 1)[:, None]).clip(first, last).ravel())


def _check_paving(paths: Array, classifier: FloodStateClassifier) -> Array:
    """Return a bool mask of the short `paths` that run on a road surface wherever there is imagery."""
    class_indices = classifier.prediction.sample_points(sample_evenly(paths, 10)).mask
    is_paved = np.isin(class_indices, [IGNORE, *classifier.scheme.get_kind_indices("road")])
    return np.asarray(is_paved.mean(axis=1) >= _MIN_PAVED_FRACTION)


def _extend_dead_ends(
    lines: Table,
    is_dead_end: Array,
    classifier: FloodStateClassifier,
    surveyed_area: shapely.Geometry,
    *,
    is_traced: bool,
) -> Table:
    """Return a path beyond each end of `lines` in the mask `is_dead_end`, (lines, 2), with its `state` and `exit`.

    Near the survey boundary the path leads to it. Elsewhere it leads straight ahead, where a traced road may continue
    unseen.
    """
    pixel_m = classifier.prediction.pixel_m
    points, headings = (
        values[is_dead_end.ravel()] for values in compute_end_headings(lines.shapes, _LOOKAHEAD_M / pixel_m)
    )
    boundary = shapely.simplify(surveyed_area.boundary, 0.5)
    to_boundary = shapely.get_coordinates(shapely.shortest_line(shapely.points(points), boundary))[1::2] - points
    distances_m = np.linalg.norm(to_boundary, axis=1, keepdims=True) * pixel_m
    is_near = distances_m <= _MAX_BOUNDARY_DISTANCE_M
    # The last metre has too few valid pixels around it to be classified.
    to_boundary *= 1 - ROAD_SAMPLE_STEP_M / distances_m.clip(ROAD_SAMPLE_STEP_M)
    paths = create_straight_lines(points, points + np.where(is_near, to_boundary, _LOOKAHEAD_M / pixel_m * headings))
    states = classifier.classify_paths(paths)
    may_continue = lines["may_continue"][np.nonzero(is_dead_end)[0]]
    boundary_exits = may_continue.astype(int) + _check_paving(paths, classifier)
    exits = np.where(
        is_near[:, 0], boundary_exits, np.where(is_traced & (states != State.DRY), Exit.POSSIBLE, Exit.NONE)
    )
    return Table.from_columns(paths, state=states, exit=exits)
