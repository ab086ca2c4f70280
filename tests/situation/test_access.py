"""Properties of access classification on random road graphs, checked against routes enumerated by NetworkX."""

from dataclasses import replace

import networkx
import numpy as np
import pytest

from overflight.analysis.states import State
from overflight.situation.access import Access, RoadGraph

SEEDS = range(60)


def generate_graph(seed, node_count=12):
    rng = np.random.default_rng(seed)
    edges = rng.integers(node_count, size=(rng.integers(node_count + 3), 2))
    states = rng.choice(list(State), node_count, p=[0.6, 0.1, 0.1, 0.2])
    edges = np.unique(np.sort(edges[edges[:, 0] != edges[:, 1]], axis=1), axis=0)
    exits, possible_exits = rng.random(node_count) < 0.15, rng.random(node_count) < 0.1
    return RoadGraph(edges, np.ones(len(edges)), states, exits, possible_exits), rng


def list_routes(graph, start, targets):
    network = networkx.Graph(graph.edges.tolist())
    network.add_nodes_from(range(len(graph.states)))
    return list(networkx.all_simple_paths(network, start, np.flatnonzero(targets).tolist()))


@pytest.mark.parametrize("seed", SEEDS)
def test_road_graph_access_matches_enumerated_routes(seed):
    graph, _ = generate_graph(seed)
    for node, access in enumerate(graph.access):
        dry = any((graph.states[route] == State.DRY).all() for route in list_routes(graph, node, graph.exits))
        routes = list_routes(graph, node, graph.exits | graph.possible_exits)
        blocked = bool(routes) and all((graph.states[route] == State.FLOODED).any() for route in routes)
        assert access == (Access.OPEN if dry else Access.CUT_OFF if blocked else Access.UNKNOWN)


@pytest.mark.parametrize("seed", SEEDS)
def test_road_graph_access_worse_states_never_improve_access(seed):
    graph, rng = generate_graph(seed)
    worse = np.maximum(graph.states, rng.choice(list(State), len(graph.states), p=[0.7, 0.1, 0.1, 0.1]))
    assert (replace(graph, states=worse).access >= graph.access).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_compute_building_access_uses_best_path(seed):
    graph, rng = generate_graph(seed)
    buildings, nodes, path_states = rng.integers(6, size=9), rng.integers(12, size=9), rng.choice(list(State), 9)
    for building, access in enumerate(graph.compute_building_access(7, buildings, nodes, path_states)):
        building_paths = [
            (graph.access[nodes[path]], path_states[path]) for path in np.flatnonzero(buildings == building)
        ]
        assert (access == Access.OPEN) == ((Access.OPEN, State.DRY) in building_paths)
        assert (access == Access.CUT_OFF) == (
            bool(building_paths) and all(a == Access.CUT_OFF or s == State.FLOODED for a, s in building_paths)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_find_crossings_matches_least_flooded_routes(seed):
    graph, _ = generate_graph(seed)
    homes = np.flatnonzero(graph.access == Access.CUT_OFF)
    flooded = graph.states == State.FLOODED
    targets = graph.exits | graph.possible_exits
    min_crossings = [min(flooded[route].sum() for route in list_routes(graph, home, targets)) for home in homes]
    crossings = graph.search_exit_routes().find_crossings(homes, np.where(flooded, np.arange(len(flooded)), -1))
    assert np.bincount(crossings[:, 0], minlength=len(homes)).tolist() == min_crossings


@pytest.mark.parametrize("seed", SEEDS)
def test_search_exit_routes_matches_access(seed):
    graph, rng = generate_graph(seed)
    graph = replace(graph, lengths_m=rng.choice([0, 1, 5, 100], len(graph.edges)))
    assert (np.isfinite(graph.search_exit_routes(dry_only=True).costs) == (graph.access == Access.OPEN)).all()
    tree = graph.search_exit_routes()
    for node in np.flatnonzero(graph.has_route):
        crosses_flood = (graph.states[tree.trace_route(node)] == State.FLOODED).any()
        assert crosses_flood == (graph.access[node] == Access.CUT_OFF)
