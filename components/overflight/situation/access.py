"""Access classification on a graph whose nodes are road samples."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from overflight.analysis.states import LabelledEnum, State
from overflight.core.arrays import Array
from overflight.ops.components import find_connected_components

_COSTS_PER_METRE = {State.DRY: 1, State.NOT_SEEN: 10, State.UNSURE: 30, State.FLOODED: 1e8}
"""A route takes any detour that avoids flood water, and a moderate one that avoids ground not seen to be dry."""
STATE_COSTS = np.array([_COSTS_PER_METRE[state] for state in State])
_POSSIBLE_EXIT_COST = 1000
_MIN_EDGE_M = 0.01


class Access(LabelledEnum):
    """Access levels, ordered from best to worst."""

    OPEN = 0
    UNKNOWN = 1
    CUT_OFF = 2


class Exit(IntEnum):
    """Whether a road leads out of the surveyed area or to a safe place."""

    NONE = 0
    POSSIBLE = 1
    SURE = 2


@dataclass(frozen=True)
class RouteTree:
    """The cheapest route from a set of start nodes to every node of a `RoadGraph`."""

    costs: Array
    """The cost of each node's route, which is infinite if it has none."""
    predecessors: Array
    """The previous node on each node's route. It is the node count for a start node and for one without a route."""

    def trace_route(self, node: int) -> Array:
        """Return the nodes of the route to `node`, from its start."""
        nodes = []
        while node < len(self.costs):
            nodes.append(node)
            node = self.predecessors[node]
        return np.array(nodes[::-1], int)

    def find_crossings(self, end_nodes: Array, labels: Array) -> Array:
        """Return the distinct pairs of an index into `end_nodes` and a label on that node's route, (pairs, 2).

        `labels` holds a label for each node, such as the index of its road segment, or -1 for none.
        """
        root = len(self.costs)
        predecessors, labels = (
            np.append(self.predecessors, root),
            np.append(np.where(np.isinf(self.costs), -1, labels), -1),
        )
        # Pointer jumping takes each node to the start of the nearest labelled run on its route.
        run_starts = np.where((labels >= 0) & (labels != labels[predecessors]), np.arange(root + 1), predecessors)
        while ((jumped := run_starts[run_starts]) != run_starts).any():
            run_starts = jumped
        indices, nodes = np.arange(len(end_nodes)), run_starts[end_nodes]
        keys = [np.zeros(0, int)]
        while (is_active := nodes != root).any():
            indices, nodes = indices[is_active], nodes[is_active]
            keys.append(labels[nodes] * len(end_nodes) + indices)
            nodes = run_starts[predecessors[nodes]]
        return np.column_stack(np.divmod(np.unique(np.concatenate(keys)), max(len(end_nodes), 1))[::-1])


@dataclass(frozen=True)
class RoadGraph:
    """An undirected road graph with a flood state for each node, and its exit nodes."""

    edges: Array
    """Node indices, (edges, 2). No pair occurs twice."""
    lengths_m: Array
    """The length of each edge."""
    states: Array
    exits: Array
    """Bool mask of the nodes at the survey boundary or at a shelter."""
    possible_exits: Array
    """Bool mask of the nodes beyond which the road may continue unobserved. They never give `OPEN`, but prevent
    `CUT_OFF`.
    """

    def _find_reachable_nodes(self, passable: Array, targets: Array) -> Array:
        components = find_connected_components(len(self.states), self.edges[passable[self.edges].all(axis=1)])
        return np.asarray(passable & np.isin(components, components[targets & passable]))

    @cached_property
    def has_route(self) -> Array:
        """Bool mask of the nodes connected to an exit or a possible exit, regardless of flooding."""
        return self._find_reachable_nodes(np.ones(len(self.states), bool), self.exits | self.possible_exits)

    @cached_property
    def access(self) -> Array:
        """Each node's `Access`: `OPEN` if a route is entirely dry, `CUT_OFF` if routes exist and all are flooded."""
        dry = self._find_reachable_nodes(self.states == State.DRY, self.exits)
        unflooded = self._find_reachable_nodes(self.states != State.FLOODED, self.exits | self.possible_exits)
        return np.select([dry, self.has_route & ~unflooded], [Access.OPEN, Access.CUT_OFF], Access.UNKNOWN)

    def compute_building_access(
        self, building_count: int, building_indices: Array, node_indices: Array, path_states: Array
    ) -> Array:
        """Return each building's best `Access` over its paths to a road, or `UNKNOWN` if it has no path.

        Args:
            building_count: The number of buildings.
            building_indices: The building at which each path starts.
            node_indices: The node at which each path ends.
            path_states: The worst `State` along each path.
        """
        path_access = np.maximum(
            self.access[node_indices],
            np.select(
                [path_states == State.DRY, path_states == State.FLOODED], [Access.OPEN, Access.CUT_OFF], Access.UNKNOWN
            ),
        )
        best_access = np.full(building_count, Access.UNKNOWN)
        best_access[building_indices] = Access.CUT_OFF
        np.minimum.at(best_access, building_indices, path_access)
        return best_access

    def search_routes(self, start_nodes: Array, start_costs: Array, *, dry_only: bool = False) -> RouteTree:
        """Return the driest routes from `start_nodes`, whose routes begin with `start_costs`.

        With `dry_only`, they are the shortest of the routes that are entirely dry.
        """
        root = len(self.states)
        node_costs = np.where(dry_only & (self.states != State.DRY), np.inf, STATE_COSTS[self.states])
        root_costs = np.full(root, np.inf)
        np.minimum.at(root_costs, start_nodes, start_costs + node_costs[start_nodes] / 2)
        edge_costs = node_costs[self.edges].mean(axis=1) * self.lengths_m.clip(_MIN_EDGE_M)
        costs = np.concatenate([edge_costs, edge_costs, root_costs])
        pairs = np.vstack([self.edges, self.edges[:, ::-1], np.column_stack([np.full(root, root), np.arange(root)])])
        is_finite = np.isfinite(costs)
        graph = csr_array((costs[is_finite], tuple(pairs[is_finite].T.astype(np.int32))), shape=(root + 1,) * 2)
        distances, predecessors = dijkstra(graph, indices=root, return_predecessors=True)
        return RouteTree(distances[:-1], np.where(predecessors < 0, root, predecessors)[:-1])

    def search_exit_routes(self, *, dry_only: bool = False) -> RouteTree:
        """Return the driest routes from the exits. Possible exits count too, unless `dry_only` is set."""
        nodes = np.flatnonzero(self.exits | (self.possible_exits & (not dry_only)))
        return self.search_routes(nodes, _POSSIBLE_EXIT_COST * ~self.exits[nodes], dry_only=dry_only)
