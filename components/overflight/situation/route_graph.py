"""The road graph of all sites in WGS84, which a result directory stores for `overflight route`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.data.crs import convert_to_cartesian
from overflight.situation.access import Exit, RoadGraph
from overflight.situation.table_store import create_shapeless_table, load_tables, save_tables
from overflight.situation.tables import Table

SAFE_PLACES = "safe_places"
ROUTE_GRAPH_FILENAME = "routes.npz"
_FORMAT_KEY = "route graph 1"
_MAX_JOIN_DISTANCE_M = 20
"""Two sites align the same road separately, so its positions differ by up to this distance."""


@dataclass(frozen=True)
class RouteGraph:
    """The nodes of all roads, and the paths that connect buildings and safe places to them."""

    nodes: Table
    """`coordinates`, `state`, `exit`, `segment` (-1 off the roads), `source` (the road layer's row) and `on_site`."""
    edges: Table
    """The node indices `first` and `second`."""
    segments: Table
    """The midpoint of each road segment, by which it is found in the situation's roads, and `closed`."""
    paths: Table
    """Lines from a building to a road `node`, with `state`, and `x` and `y` of the building's `point_on_surface`."""
    safe_places: Table
    """The usable safe places, with `name` and `node`."""

    @classmethod
    def from_sites(cls, graphs: Sequence[Self]) -> Self:
        """Concatenate the `graphs` of single sites. A road that leads from one site onto another joins the two."""
        if len(graphs) == 1:
            return graphs[0]
        node_offsets = np.cumsum([0, *(len(graph.nodes) for graph in graphs)])
        segment_offsets = np.cumsum([0, *(len(graph.segments) for graph in graphs)])
        tables = {name: Table.from_tables([getattr(graph, name) for graph in graphs]) for name in cls.__annotations__}
        nodes = tables["nodes"]
        site_indices = np.repeat(np.arange(len(graphs)), np.diff(node_offsets))
        nodes["segment"][nodes["segment"] >= 0] += segment_offsets[site_indices[nodes["segment"] >= 0]]
        replacements = _find_replacement_nodes(nodes, site_indices)
        for name, column in (("edges", "first"), ("edges", "second"), ("paths", "node"), ("safe_places", "node")):
            tables[name][column][:] += np.repeat(node_offsets[:-1], [len(getattr(graph, name)) for graph in graphs])
        pairs = np.column_stack([tables["edges"]["first"], tables["edges"]["second"]])
        pairs = np.sort(replacements[pairs[(replacements[pairs] == pairs).any(axis=1)]], axis=1)
        first, second = np.divmod(np.unique(pairs[:, 0] * len(nodes) + pairs[:, 1]), max(len(nodes), 1))
        tables["edges"] = create_shapeless_table(first=first, second=second)
        return cls(**tables)

    @classmethod
    def from_directory(cls, result_directory: Path) -> Self:
        """Read the graph that `save_file` wrote into `result_directory`."""
        tables = load_tables(result_directory / ROUTE_GRAPH_FILENAME, _FORMAT_KEY)
        if tables is None:
            raise InputError(
                f"{result_directory} has no readable {ROUTE_GRAPH_FILENAME}. Run `overflight map` with "
                f"--out {result_directory} on imagery that has a position, with a flood model."
            )
        return cls(**tables)

    def save_file(self, directory: Path) -> None:
        """Write the graph to `ROUTE_GRAPH_FILENAME` in `directory`."""
        tables = {name: getattr(self, name) for name in type(self).__annotations__}
        save_tables(directory / ROUTE_GRAPH_FILENAME, tables, _FORMAT_KEY)

    def list_safe_places(self) -> Table:
        """Return each usable safe place once, with its `name`. A place near several sites is connected to each."""
        first_indices = np.unique(shapely.to_wkb(self.safe_places.shapes, hex=True), return_index=True)[1]
        return Table(self.safe_places.shapes, {"name": self.safe_places["name"]}).select_rows(np.sort(first_indices))

    @cached_property
    def positions(self) -> Array:
        """The nodes in Cartesian metres, (nodes, 3)."""
        return convert_to_cartesian(self.nodes["coordinates"][:, ::-1])

    @cached_property
    def road_graph(self) -> RoadGraph:
        edges, exits = np.column_stack([self.edges["first"], self.edges["second"]]), self.nodes["exit"]
        lengths_m = np.linalg.norm(self.positions[edges[:, 0]] - self.positions[edges[:, 1]], axis=1)
        return RoadGraph(edges, lengths_m, self.nodes["state"], exits == Exit.SURE, exits == Exit.POSSIBLE)


def _find_replacement_nodes(nodes: Table, site_indices: Array) -> Array:
    """Return each node's own index, or for a node beyond its site, the node of another site that shows that road."""
    replacements = np.arange(len(nodes))
    keys = np.column_stack(
        [convert_to_cartesian(nodes["coordinates"][:, ::-1]), 2 * _MAX_JOIN_DISTANCE_M * nodes["source"]]
    )
    is_road = nodes["segment"] >= 0
    for site_index in np.unique(site_indices):
        targets = np.flatnonzero(is_road & nodes["on_site"] & (site_indices == site_index))
        candidates = np.flatnonzero(is_road & ~nodes["on_site"] & (site_indices != site_index))
        distances, nearest = KDTree(keys[targets]).query(keys[candidates], distance_upper_bound=_MAX_JOIN_DISTANCE_M)
        replacements[candidates[np.isfinite(distances)]] = targets[nearest[np.isfinite(distances)]]
    return replacements
