"""Who is cut off on one site, and by which roads and water. Shapes are in pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.ops.components import find_connected_components
from overflight.situation.access import STATE_COSTS, Access, Exit, RoadGraph, RouteTree
from overflight.situation.streets import RoadNetwork
from overflight.situation.tables import Table

_FRINGE_NODE_COUNT = 2
"""The last nodes before the survey boundary have too few valid pixels around them to be observed."""
_WATER_DISTANCE_M = 6
"""A road or path that is not dry is attributed to the water within this distance."""


@dataclass(frozen=True)
class SiteAccess:
    """The road graph of one site with its buildings. All states include the reviews."""

    network: RoadNetwork
    road_columns: dict[str, Array]
    """`state`, `confidence` and `review` for each node of `network`."""
    terminals: Table
    """Paths from a road `node` to a safe place or beyond a dead end, with their `state` and `exit`."""
    buildings: Table
    paths: Table
    """The paths from `buildings` to the roads, with the columns of `RoadNetwork.find_paths`."""
    pixel_m: float

    @cached_property
    def points(self) -> Array:
        """The coordinates of the nodes of `graph`, (nodes, 2): the road samples, and then the end of each terminal."""
        return np.vstack([self.network.samples.points, shapely.get_coordinates(self.terminals.shapes)[1::2]])

    @cached_property
    def graph(self) -> RoadGraph:
        nodes, junctions, terminals = self.network.nodes, self.network.junctions, self.terminals
        junction_edges = np.column_stack([junctions["first"], junctions["second"]])
        is_adjacent = (np.diff(junction_edges)[:, 0] <= 1) & (np.diff(nodes["line"][junction_edges])[:, 0] == 0)
        terminal_edges = np.column_stack([terminals["node"], len(nodes) + np.arange(len(terminals))])
        edges = np.vstack([self.network.samples.adjacent_pairs, junction_edges[~is_adjacent], terminal_edges])
        states = np.append(self.road_columns["state"], terminals["state"])
        outside = np.append(nodes["outside"], nodes["outside"][terminals["node"]])
        exits = _spread_exits(edges, states, outside, np.append(nodes["exit"], terminals["exit"]))
        lengths_m = np.linalg.norm(self.points[edges[:, 0]] - self.points[edges[:, 1]], axis=1) * self.pixel_m
        return RoadGraph(edges, lengths_m, states, exits == Exit.SURE, exits == Exit.POSSIBLE)

    @cached_property
    def route_access(self) -> Array:
        """The `Access` of each building by its best route, whatever the building's own state."""
        paths = self.paths
        access = self.graph.compute_building_access(len(self.buildings), paths["origin"], paths["node"], paths["state"])
        return np.where(self.buildings["surrounded"], Access.CUT_OFF, access)

    @cached_property
    def segments(self) -> tuple[Array, Array]:
        """The parts of the lines that have one state and review, and the segment index of each road node."""
        review_codes = np.zeros(len(self.network.nodes), int)
        is_reviewed = self.road_columns["review"].astype(bool)
        review_codes[is_reviewed] = 1 + np.unique(self.road_columns["review"][is_reviewed], return_inverse=True)[1]
        return self.network.samples.split_by_value(self.road_columns["state"] + len(State) * review_codes)

    @cached_property
    def _route_tree(self) -> RouteTree:
        return self.graph.search_exit_routes()

    def _select_home_paths(self, is_home: Array, access: Access) -> Table:
        """Return the first path of the driest route of each building in the mask `is_home` that has `access`."""
        paths = self.paths.select_rows((is_home & (self.route_access == access))[self.paths["origin"]])
        lengths_m = (shapely.length(paths.shapes) * self.pixel_m).clip(1)
        order = np.argsort(
            self._route_tree.costs[paths["node"]] + STATE_COSTS[paths["state"]] * lengths_m, kind="stable"
        )
        return paths.select_rows(order[np.unique(paths["origin"][order], return_index=True)[1]])

    def build_road_table(self, is_home: Array) -> Table:
        """Return the road segments on the site, with the number of buildings in the mask `is_home` that each affects.

        `homes_cut_off` counts the cut-off homes whose least flooded route crosses a flooded segment. `homes_unknown`
        counts the homes of unknown access whose driest route crosses a segment that is unsure or not seen.
        """
        shapes, node_segments = self.segments
        first_nodes = np.searchsorted(node_segments, np.arange(len(shapes)))
        line_indices = self.network.nodes["line"][first_nodes]
        labels = np.append(node_segments, np.full(len(self.terminals), -1))
        columns = {name: self.road_columns[name][first_nodes] for name in ("state", "confidence", "review")}
        confidence_sums = np.bincount(node_segments, self.road_columns["confidence"], len(shapes))
        columns["confidence"] = (confidence_sums / np.bincount(node_segments, minlength=len(shapes))).round(3)
        for name, access, is_obstacle in self._list_obstacles(self.graph.states):
            crossings = self._route_tree.find_crossings(
                self._select_home_paths(is_home, access)["node"], np.where(is_obstacle, labels, -1)
            )
            columns[name] = np.bincount(crossings[:, 1], minlength=len(shapes))
        segments = Table(shapes, columns | {"source": self.network.lines["source"][line_indices]})
        return segments.select_rows(self.network.lines["on_site"][line_indices])

    def count_homes_by_water(self, water_bodies: Array, is_home: Array) -> dict[str, Array]:
        """Return the columns `homes_cut_off` and `homes_unknown` of `build_road_table` for `water_bodies`."""
        distance = _WATER_DISTANCE_M / self.pixel_m
        wet_nodes = np.flatnonzero(self.graph.states >= State.UNSURE)
        body_indices, positions = shapely.STRtree(shapely.points(self.points[wet_nodes])).query(
            water_bodies, "dwithin", distance
        )
        labels = np.full(len(self.points), -1)
        labels[wet_nodes[positions]] = body_indices
        columns = {}
        for name, access, is_obstacle in self._list_obstacles(self.graph.states):
            paths = self._select_home_paths(is_home, access)
            crossings = self._route_tree.find_crossings(paths["node"], np.where(is_obstacle, labels, -1))
            wet_paths = np.flatnonzero(paths["state"] >= State.UNSURE)
            body_indices, positions = shapely.STRtree(paths.shapes[wet_paths]).query(water_bodies, "dwithin", distance)
            crossings = np.unique(np.vstack([crossings, np.column_stack([wet_paths[positions], body_indices])]), axis=0)
            columns[name] = np.bincount(crossings[:, 1], minlength=len(water_bodies))
        return columns

    @staticmethod
    def _list_obstacles(states: Array) -> list[tuple[str, Access, Array]]:
        """Return each count's column, the access that it counts, and a mask of the `states` that cause that access."""
        return [
            ("homes_cut_off", Access.CUT_OFF, states == State.FLOODED),
            ("homes_unknown", Access.UNKNOWN, (states == State.UNSURE) | (states == State.NOT_SEEN)),
        ]


def _spread_exits(edges: Array, states: Array, outside: Array, exits: Array) -> Array:
    """Return the `Exit` of each node, after spreading `exits` along the roads `outside` the survey to its boundary."""
    is_passable = outside & (states != State.FLOODED)
    components = find_connected_components(len(states), edges[is_passable[edges].all(axis=1)])
    component_exits = np.zeros(len(states), int)
    np.maximum.at(component_exits, components, exits)
    exits = component_exits[components]
    directed_edges = np.vstack([edges, edges[:, ::-1]])
    for _ in range(_FRINGE_NODE_COUNT):
        starts, ends = directed_edges[is_passable[directed_edges[:, 0]]].T
        np.maximum.at(exits, ends, exits[starts])
        is_passable[ends] |= states[ends] <= State.NOT_SEEN
    return np.asarray(exits)
