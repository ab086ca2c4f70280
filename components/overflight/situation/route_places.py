"""The places that a route can start or end at, and the features of a situation that describe it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

from overflight.analysis.states import State
from overflight.core.errors import InputError, format_truncated_list
from overflight.data.crs import convert_to_cartesian
from overflight.data.feature_names import format_feature_name
from overflight.data.name_index import NameIndex, list_name_keys, split_words
from overflight.data.situation_reader import GEOMETRY, SituationReader
from overflight.ops.lines import create_straight_lines
from overflight.situation.route_graph import RouteGraph
from overflight.situation.tables import Table

Row = dict[str, Any]
MAX_ROAD_DISTANCE_M = 100
_ROAD_HALF_WIDTH_M = 4
"""A position within this distance of a centre line is on the road."""
_SAME_POINT_DEGREES = 1e-7
_COORDINATES_PATTERN = re.compile(r"\(?\s*([-+]?\d+(?:\.\d+)?)°?\s*[,;\s]\s*([-+]?\d+(?:\.\d+)?)°?\s*\)?")
_MAX_SHIFT_DEGREES = 0.0003
"""Beyond a site, the graph has the roads as aligned with the imagery, and the situation has them as given."""
_MAX_LISTED_PLACES = 5


@dataclass(frozen=True)
class Place:
    """One end of a route."""

    name: str
    paths: Table
    """Straight lines from the place to a `node` of the graph, each with its `state`. It is empty far from all roads."""
    attributes: Row
    """The output attributes of the building at the place, if any."""


class TableReader:
    """The reading methods of `SituationReader` for `tables` in memory, which have the output attributes."""

    def __init__(self, tables: dict[str, Table]) -> None:
        self._tables = tables

    def get_columns(self, layer: str) -> Collection[str]:
        """Return the column names of `layer`."""
        return [GEOMETRY, *self._tables[layer].columns]

    def read_rows(
        self,
        layer: str,
        columns: Sequence[str],
        filters: Mapping[str, Collection[Any]] | None = None,
        *,
        bounds: Sequence[float] | None = None,
    ) -> list[Row]:
        """Return `columns` of the rows of `layer` that have the values in `filters` and intersect `bounds`."""
        table = self._tables[layer]
        keep_mask = shapely.intersects(table.shapes, shapely.box(*bounds)) if bounds else np.ones(len(table), bool)
        for name, values in (filters or {}).items():
            keep_mask &= np.isin(table[name], list(values))
        values_by_name = table.columns | {GEOMETRY: table.shapes}
        rows = zip(*(values_by_name[name][keep_mask].tolist() for name in columns), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]


@dataclass(frozen=True)
class Gazetteer:
    """Finds places by address, ID or coordinates. Addresses need a `reader` of a stored situation."""

    graph: RouteGraph
    reader: SituationReader | TableReader

    def _read_rows(self, layer: str, **filters: Collection[Any]) -> list[Row]:
        return self.reader.read_rows(layer, list(self.reader.get_columns(layer)), filters)

    def _read_nearby_rows(self, layer: str, shape: shapely.Geometry, margin_degrees: float = 0) -> list[Row]:
        """Return the rows of `layer` near the WGS84 `shape`, with geometries on its side of the antimeridian."""
        columns = list(self.reader.get_columns(layer))
        bounds = np.add(shape.bounds, np.array([-1, -1, 1, 1]) * max(margin_degrees, _SAME_POINT_DEGREES))
        return [
            row | {GEOMETRY: translate(row[GEOMETRY], -offset)}
            for offset in ((0, -360, 360) if abs(bounds[0]) > 179 else (0,))
            for row in self.reader.read_rows(layer, columns, bounds=(bounds + np.array([offset, 0] * 2)).tolist())
        ]

    def find_place(self, text: str) -> Place:
        """Return the place that `text` names: an address, a name, an ID, or `latitude,longitude`.

        Raises:
            InputError: No place matches `text`, or several do.
        """
        text = text.strip().replace("\N{MINUS SIGN}", "-")
        if match := _COORDINATES_PATTERN.fullmatch(text):
            latitude, longitude = map(float, match.groups())
            if abs(latitude) > 90 or abs(longitude) > 180:
                raise InputError(f"'{text}' is not a position. Give the latitude first, and both values in degrees.")
            point = shapely.Point(longitude, latitude)
            for row in self._read_nearby_rows("buildings", point):
                if row[GEOMETRY].intersects(point):
                    return self._locate_building(row)
            return Place(f"{latitude}, {longitude}", self._connect_point(point), {})
        for row in self._read_rows("buildings", id=[text.upper()]):
            return self._locate_building(row)
        for row in self._read_rows("roads", id=[text.upper()]):
            point = row[GEOMETRY].interpolate(0.5, normalized=True)
            return Place(format_feature_name(row) or row["id"], self._connect_point(point), {})
        for name, node in zip(self.graph.safe_places["name"], self.graph.safe_places["node"], strict=True):
            if " ".join(split_words(text)) in list_name_keys(name)[0]:
                coordinates = self.graph.nodes["coordinates"][[node]]
                paths = Table.from_columns(create_straight_lines(coordinates, coordinates), node=node, state=State.DRY)
                return Place(name, paths, {})
        return self._locate_building(self._find_address(text))

    def _find_address(self, text: str) -> Row:
        """Return the only building that has the name or address `text`."""
        if not isinstance(self.reader, SituationReader):
            raise InputError(f"no ID matches '{text}'. Give the ID of a building, or latitude,longitude.")
        index = NameIndex(self.reader, "buildings")
        row_ids, street_row_ids = index.find_rows(split_words(text))
        rows = self._read_rows("buildings", rowid=row_ids or street_row_ids)
        if len(row_ids) == 1:
            return rows[0]
        if rows:
            labels = [f"{format_feature_name(row)} ({row['id']})" for row in rows]
            listing = format_truncated_list(labels, _MAX_LISTED_PLACES, "; ")
            raise InputError(f"'{text}' does not name one building. Give the address or the ID of one of: {listing}.")
        names = index.find_similar_names(split_words(text))
        remedy = f"Similar: {'; '.join(names)}." if names else "Addresses come from --buildings; see buildings.csv."
        raise InputError(f"no address, name or ID matches '{text}'. {remedy} You can also give latitude,longitude.")

    def _locate_building(self, row: Row) -> Place:
        paths, point = self.graph.paths, row[GEOMETRY].point_on_surface()
        is_match = np.hypot((paths["x"] - point.x + 180) % 360 - 180, paths["y"] - point.y) <= _SAME_POINT_DEGREES
        # A building beyond all sites has no stored path.
        is_off_site = not is_match.any() and row["state"] == State.NOT_SEEN.label
        paths = self._connect_point(point) if is_off_site else paths.select_rows(is_match)
        return Place(format_feature_name(row) or row["id"], paths, row)

    def _connect_point(self, point: shapely.Point) -> Table:
        """Return the path from `point` to the nearest road, if any. Off the road it is never dry."""
        position = convert_to_cartesian(np.array([[point.y, point.x]]))
        distances_m = np.linalg.norm(self.graph.positions - position, axis=1)
        nodes = np.flatnonzero((distances_m <= MAX_ROAD_DISTANCE_M) & (self.graph.nodes["segment"] >= 0))
        nodes = nodes[np.argsort(distances_m[nodes])[:1]]
        ends = self.graph.nodes["coordinates"][nodes]
        paths = create_straight_lines(point.coords[0] + np.rint((ends - point.coords[0]) / 360) * 360, ends)
        states = np.where(distances_m[nodes] > _ROAD_HALF_WIDTH_M, State.NOT_SEEN, State.DRY)
        for path in paths:
            for row in self._read_nearby_rows("water", path):
                if row[GEOMETRY].intersects(path):
                    states = states.clip(State.UNSURE if row["permanent"] or row["unsure"] else State.FLOODED)
        return Table.from_columns(paths, node=nodes, state=states)

    def find_road(self, segment_index: int) -> Row:
        """Return the output attributes of the road that is the graph's segment `segment_index`."""
        point = self.graph.segments.shapes[segment_index]
        rows = self._read_nearby_rows("roads", point, _MAX_SHIFT_DEGREES)
        return min(rows, key=lambda row: point.distance(row[GEOMETRY]), default={})
