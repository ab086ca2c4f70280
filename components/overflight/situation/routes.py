"""The driest route to a place, on the road graph of a situation."""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.crs import compute_spherical_lengths, convert_to_cartesian
from overflight.data.feature_names import format_feature_name
from overflight.data.situation_reader import SituationReader
from overflight.situation.access import STATE_COSTS, Exit
from overflight.situation.route_graph import RouteGraph
from overflight.situation.route_places import MAX_ROAD_DISTANCE_M, Gazetteer, Place, TableReader
from overflight.situation.tables import Table

if TYPE_CHECKING:
    from overflight.situation.situation import Situation

_LAYER_NAMES = ("buildings", "roads", "water")
_SURVEY_EDGE = "the edge of the survey"
_SIMPLIFY_TOLERANCE_DEGREES = 2e-6
"""About 0.2 m."""


@dataclass(frozen=True)
class RouteSegment:
    """A part of a route that was not seen to be dry."""

    id: str | None
    """The ID of the road segment, or None for a path off the roads."""
    name: str
    state: str
    """`flooded`, `closed`, `unsure` or `not seen`."""
    length_m: float
    """The length that the route uses."""
    latitude: float
    longitude: float
    depth_m: float | None = None

    def describe(self) -> str:
        """Return one line with the segment's name, state, length, depth and position."""
        label = f"{self.name} ({self.id})" if self.name and self.id else self.name or f"road {self.id}"
        depth = "" if self.depth_m is None else f", about {self.depth_m:.1f} m deep"
        position = f"{self.latitude:.5f}, {self.longitude:.5f}"
        return f"{label}: {self.state} for {max(self.length_m, 1):.0f} m{depth}, at {position}"


@dataclass(frozen=True)
class Route:
    """The result of a route search."""

    status: Literal["dry", "unverified", "none"]
    start: str | None
    destination: str
    length_m: float | None = None
    line: shapely.LineString | None = None
    """From the start to the destination, in WGS84. It and `length_m` are None if `status` is `none`."""
    unverified: list[RouteSegment] = field(default_factory=list)
    """The parts of `line` that were not seen to be dry, in the order of travel."""
    blocking: list[RouteSegment] = field(default_factory=list)
    """If `status` is `none`: the flooded or closed parts of the least flooded way, in the order of travel."""
    notes: list[str] = field(default_factory=list)
    """Sentences that give any other reason why the route is not dry."""

    def describe(self) -> str:
        """Return the result as lines of text."""
        ends = f"from {self.start} to {self.destination}" if self.start else f"to {self.destination}"
        if self.status == "none":
            heading = f"No route {ends}.{' The way is blocked at:' if self.blocking else ''}"
        else:
            heading = f"{self.status.capitalize()} route {ends}: {self.length_m:,.0f} m."
            heading += " Not seen to be dry:" if self.unverified else ""
        return "\n".join([heading, *(f"- {part.describe()}" for part in self.blocking + self.unverified), *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of `overflight route --json`. Its `line` is a list of [longitude, latitude]."""
        coordinates = None if self.line is None else normalise_coordinates(shapely.get_coordinates(self.line)).tolist()
        return asdict(replace(self, line=None)) | {"line": coordinates}


def find_route(result_directory: Path | str, to: str, start: str | None = None) -> Route:
    """Return the driest route in the situation of `result_directory`. It never crosses a flooded segment.

    Args:
        result_directory: An output directory of `map`.
        to: The destination: an address, the name of a safe place, the ID of a building or road, or
            `latitude,longitude`.
        start: The start, in the same form. By default it is the best safe place or edge of the survey.

    Raises:
        InputError: The directory has no situation with flood states, or a place is unknown or ambiguous.
    """
    return Router.from_directory(Path(result_directory)).find_route(to, start)


@dataclass(frozen=True)
class Router:
    """Finds routes in one situation."""

    gazetteer: Gazetteer

    @classmethod
    def from_directory(cls, result_directory: Path) -> Self:
        """Read the situation in `result_directory`."""
        return cls(Gazetteer(RouteGraph.from_directory(result_directory), SituationReader(result_directory)))

    @classmethod
    def from_situation(cls, situation: "Situation") -> Self:
        """Wrap `situation`, which need not have been written. Its buildings are found by ID or position only."""
        from overflight.situation.writers.geopackage import get_output_fields  # The command does not need the writers.

        tables = {
            name: Table(situation.tables[name].shapes, get_output_fields(situation, name)) for name in _LAYER_NAMES
        }
        return cls(Gazetteer(situation.route_graph, TableReader(tables)))

    def find_route(self, to: str, start: str | None = None) -> Route:
        """Return the driest route to `to` from `start`, as the function `find_route` does."""
        destination = self.gazetteer.find_place(to)
        origin = None if start is None else self.gazetteer.find_place(start)
        no_route = Route("none", origin.name if origin else None, destination.name)
        for place in filter(None, (origin, destination)):
            if not len(place.paths):
                distance = "near" if place.attributes else f"within {MAX_ROAD_DISTANCE_M} m of"
                return replace(
                    no_route, notes=[f"No known road lies {distance} {place.name}.", *_describe_building(place)]
                )
        for dry_only in (True, False):
            if found := self._search_nodes(origin, destination, dry_only=dry_only):
                return self._build_route(origin, destination, *found)
        source = origin.name if origin else f"a safe place or {_SURVEY_EDGE}"
        return replace(no_route, notes=[f"No known road connects {destination.name} to {source}."])

    def _search_nodes(
        self, origin: Place | None, destination: Place, *, dry_only: bool
    ) -> tuple[Table | None, Array, Table] | None:
        """Return the path from `origin`, the nodes and the path to `destination` of the driest route, or None."""

        def compute_costs(paths: Table) -> Array:
            costs = STATE_COSTS[paths["state"]] * compute_spherical_lengths(paths.shapes).clip(1)
            return np.where(dry_only & (paths["state"] != State.DRY), np.inf, costs)

        graph = self.gazetteer.graph.road_graph
        if origin:
            tree = graph.search_routes(origin.paths["node"], compute_costs(origin.paths), dry_only=dry_only)
        else:
            tree = graph.search_exit_routes(dry_only=dry_only)
        costs = tree.costs[destination.paths["node"]] + compute_costs(destination.paths)
        if np.isinf(costs.min()):
            return None
        last_path = destination.paths.select_rows(np.array([costs.argmin()]))
        nodes = tree.trace_route(last_path["node"][0])
        if not origin:
            return None, nodes, last_path
        first_index = np.where(origin.paths["node"] == nodes[0], compute_costs(origin.paths), np.inf).argmin()
        return origin.paths.select_rows(np.array([first_index])), nodes, last_path

    def _build_route(
        self, origin: Place | None, destination: Place, first_path: Table | None, nodes: Array, last_path: Table
    ) -> Route:
        graph = self.gazetteer.graph
        segments = self._list_road_segments(nodes) + _list_path_segments(last_path, destination)
        points = [graph.nodes["coordinates"][nodes], shapely.get_coordinates(last_path.shapes)[::-1]]
        notes = _describe_building(destination)
        if origin and first_path:
            start_name = origin.name
            segments = _list_path_segments(first_path, origin) + segments
            points.insert(0, shapely.get_coordinates(first_path.shapes))
            notes += _describe_building(origin)
        else:
            start_name = next(iter(graph.safe_places["name"][graph.safe_places["node"] == nodes[0]]), _SURVEY_EDGE)
            if graph.nodes["exit"][nodes[0]] != Exit.SURE:
                start_name = "the end of a known road"
                notes.append("It is not known whether the road leads anywhere beyond the start of this route.")
        if blocking := [
            segment for segment in segments if segment.state not in (State.UNSURE.label, State.NOT_SEEN.label)
        ]:
            return Route("none", start_name, destination.name, blocking=blocking, notes=_describe_building(destination))
        coordinates = np.vstack(points)
        coordinates[:, 0] = np.unwrap(coordinates[:, 0], period=360)
        line = shapely.LineString(coordinates).simplify(_SIMPLIFY_TOLERANCE_DEGREES, preserve_topology=False)
        length_m = round(float(compute_spherical_lengths(np.array([line]))[0]), 1)
        status: Literal["dry", "unverified"] = "unverified" if segments or notes else "dry"
        return Route(status, start_name, destination.name, length_m, line, unverified=segments, notes=notes)

    def _list_road_segments(self, nodes: Array) -> list[RouteSegment]:
        """Return the segments along `nodes` that are not dry."""
        graph = self.gazetteer.graph
        coordinates = graph.nodes["coordinates"][nodes]
        steps_m = np.linalg.norm(np.diff(convert_to_cartesian(coordinates[:, ::-1]), axis=0), axis=1)
        node_lengths_m = (np.append(steps_m, 0) + np.append(0, steps_m)) / 2
        segment_indices: list[int] = graph.nodes["segment"][nodes].tolist()
        segments = []
        for segment_index, group in groupby(range(len(nodes)), segment_indices.__getitem__):
            positions = list(group)
            state = State(graph.nodes["state"][nodes[positions]].max())
            if state == State.DRY:
                continue
            point, length_m = coordinates[positions[len(positions) // 2]], node_lengths_m[positions].sum()
            if segment_index < 0:  # The node at the end of a path off the roads stands for that whole path.
                segments.append(_create_segment({}, "the ground beyond the road", state.label, 2 * length_m, point))
                continue
            attributes = self.gazetteer.find_road(segment_index)
            label = "closed" if graph.segments["closed"][segment_index] else state.label
            segment = _create_segment(attributes, format_feature_name(attributes), label, length_m, point)
            segments.append(replace(segment, id=attributes.get("id")))
        return segments


def normalise_coordinates(coordinates: Array) -> Array:
    """Return the WGS84 `coordinates`, (points, 2), rounded to about a centimetre, with longitudes from -180 to 180."""
    return np.asarray(np.column_stack([(coordinates[:, 0] + 180) % 360 - 180, coordinates[:, 1]]).round(7))


def _create_segment(attributes: dict[str, Any], name: str, state: str, length_m: float, point: Array) -> RouteSegment:
    """Return a segment without an ID at the WGS84 `point`, with the depth in `attributes` if it is flooded."""
    longitude, latitude = normalise_coordinates(point[None])[0].tolist()
    depth_m = attributes.get("depth_m") if state == State.FLOODED.label else None
    depth_m = None if depth_m is None or math.isnan(depth_m) else depth_m
    return RouteSegment(None, name, state, round(float(length_m), 1), latitude, longitude, depth_m)


def _list_path_segments(path: Table, place: Place) -> list[RouteSegment]:
    """Return the one-row `path` between `place` and a road as a segment, unless it is dry."""
    state = State(path["state"][0])
    name, point = f"the ground between the road and {place.name}", shapely.get_coordinates(path.shapes).mean(axis=0)
    length_m = compute_spherical_lengths(path.shapes)[0]
    return [] if state == State.DRY else [_create_segment(place.attributes, name, state.label, length_m, point)]


def _describe_building(place: Place) -> list[str]:
    """Return a sentence if `place` is a building that is not dry."""
    state = place.attributes.get("state", State.DRY.label)
    return [] if state == State.DRY.label else [f"The state of {place.name} itself is '{state}'."]
