"""Extraction of one site's buildings, roads and water from its prediction raster and the reference layers."""

from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from overflight import __version__
from overflight.analysis.states import State
from overflight.analysis.traced_roads import complete_traced_roads, node_lines
from overflight.bundle.manifest import BundleManifest
from overflight.core.arrays import Array
from overflight.core.categories import BUILDING, pluralise_noun
from overflight.core.files import hash_values
from overflight.data.vectors import make_polygons_valid
from overflight.ops.lines import get_representative_points
from overflight.situation.access import Access, Exit
from overflight.situation.change import add_baseline_buildings, add_baseline_roads
from overflight.situation.footprints import find_first_duplicates
from overflight.situation.reference_layers import ReferenceLayers
from overflight.situation.review import CLOSED, NO_BUILDING
from overflight.situation.road_lines import build_layer_lines, create_road_lines, split_lines
from overflight.situation.route_graph import RouteGraph
from overflight.situation.safe_places import connect_safe_places
from overflight.situation.site_access import SiteAccess
from overflight.situation.site_buildings import locate_buildings
from overflight.situation.site_frame import SiteFrame
from overflight.situation.site_review import SiteReview, append_rows
from overflight.situation.site_states import ROADS, SURVEY, WATER, SiteStates
from overflight.situation.streets import RoadNetwork
from overflight.situation.table_store import create_shapeless_table, load_tables, save_tables
from overflight.situation.tables import NO_SOURCE, Table
from overflight.vectorization.prediction_raster import PredictionRaster

__all__ = ["BUILDINGS", "REJECTED", "ROADS", "SURVEY", "WATER", "Site"]

BUILDINGS, REJECTED = "buildings", "not_buildings"
_PATHS = "paths"
_NETWORK_TABLES = tuple(RoadNetwork.__annotations__)


class Site:
    """Computes one site's layers in the pixel coordinates of its prediction raster, and returns them in WGS84.

    The work has two phases. The first reads the whole raster and does not depend on reviews or safe places, so its
    result is cached. The second applies those, and computes access.
    """

    def __init__(
        self,
        prediction: PredictionRaster,
        manifest: BundleManifest,
        reference_layers: ReferenceLayers,
        cache_path: Path | None = None,
    ) -> None:
        """Wrap the open `prediction`. The file `cache_path` must not be reused for another raster."""
        self.frame = SiteFrame(prediction)
        self.manifest = manifest
        self.reference_layers = reference_layers
        self.cache_path = cache_path
        self.states = SiteStates(prediction, manifest, reference_layers.permanent_water)
        self.review = SiteReview(self.frame, self.states, reference_layers.review, reference_layers.capture_times)
        self.buffered_footprint = self.frame.buffered_footprint

    @cached_property
    def _observed(self) -> dict[str, Table]:
        if self.cache_path is None:
            return self._observe_imagery()
        layers = self.reference_layers
        layer_hashes = [
            layer and layer.hash for layer in (layers.permanent_water, layers.buildings, layers.roads, layers.before)
        ]
        key = hash_values(__version__, self.manifest.calibration.model_dump_json(), layer_hashes)
        tables = load_tables(self.cache_path, key)
        if tables is None:
            save_tables(self.cache_path, tables := self._observe_imagery(), key)
        return tables

    def _observe_imagery(self) -> dict[str, Table]:
        """Return the traced tables, the classified buildings, the tables of the `RoadNetwork`, and `_PATHS`."""
        frame, layers, scheme = self.frame, self.reference_layers, self.manifest.scheme
        classifier = self.states.classifier
        tables = self.states.trace_shapes()
        survey = shapely.union_all(
            shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(tables[SURVEY].shapes)))
        )
        shapely.prepare(survey)
        network = self._build_network(tables.pop(ROADS).shapes, survey)
        network.nodes.columns["coordinates"] = frame.convert_points(network.nodes["point"])
        predicted_outlines = tables.pop(BUILDING, Table.from_columns([])).shapes
        buildings = locate_buildings(frame, scheme, layers.buildings, predicted_outlines)
        if layers.before:
            baseline_outlines = make_polygons_valid(
                frame.select_features(shapely.STRtree(layers.before.buildings.shapes))[1]
            )
            outlines = add_baseline_buildings(buildings.shapes, baseline_outlines, frame.prediction.pixel_m)
            buildings = append_rows(buildings, outlines[len(buildings) :], source=NO_SOURCE)
        buildings.columns.update(self.states.classify_buildings(buildings.shapes))
        tables |= {BUILDINGS: buildings, _PATHS: network.find_paths(buildings.shapes, classifier)}
        return tables | {name: getattr(network, name) for name in _NETWORK_TABLES}

    def _build_network(self, traced_lines: Array, survey: shapely.Geometry) -> RoadNetwork:
        """Return the network of the user's roads, or else of `traced_lines` and the roads of the baseline."""
        frame, layers, classifier = self.frame, self.reference_layers, self.states.classifier
        if layers.roads:
            lines = build_layer_lines(frame, layers.roads, classifier.scheme, survey)
            return RoadNetwork.from_lines(lines, classifier, survey, None)
        if layers.before:
            baseline_lines = frame.select_features(shapely.STRtree(layers.before.reference_roads))[1]
            baseline_lines = shapely.get_parts(split_lines(baseline_lines, survey)[0])
            shapes = add_baseline_roads(
                traced_lines, baseline_lines[shapely.length(baseline_lines) > 0], frame.prediction.pixel_m
            )
            traced_lines = node_lines(shapes) if len(shapes) > len(traced_lines) else traced_lines
        traced = complete_traced_roads(traced_lines, frame.prediction, classifier.scheme, classifier.permanent_water)
        return RoadNetwork.from_lines(create_road_lines(traced.lines), classifier, survey, traced.unverified_area)

    @cached_property
    def _network(self) -> RoadNetwork:
        return RoadNetwork(*(self._observed[name] for name in _NETWORK_TABLES))

    @cached_property
    def _buildings(self) -> Table:
        return self.review.review_buildings(self._observed[BUILDINGS])

    @cached_property
    def _safe_places(self) -> tuple[Table, list[str]]:
        buildings = self._buildings.select_rows(self._buildings["review"] != NO_BUILDING)
        return connect_safe_places(self.reference_layers.safe_places, self.review, self._network, buildings)

    @property
    def messages(self) -> list[str]:
        """The warnings for the user about this site."""
        return self._safe_places[1]

    @cached_property
    def _access(self) -> SiteAccess:
        network, buildings, review = self._network, self._buildings, self.review
        observed_count = len(self._observed[BUILDINGS])
        added_paths = network.find_paths(buildings.shapes[observed_count:], self.states.classifier)
        added_paths["origin"][:] += observed_count
        paths = Table.from_tables([self._observed[_PATHS], added_paths])
        path_states = review.review_paths(paths.shapes, paths["state"])
        paths.columns["state"] = np.where(buildings["surrounded"][paths["origin"]], State.FLOODED, path_states)
        extensions = network.extensions
        extension_states = review.review_paths(extensions.shapes, extensions["state"])
        terminals = Table.from_tables(
            [Table(extensions.shapes, extensions.columns | {"state": extension_states}), self._safe_places[0]]
        )
        road_columns = review.review_roads(
            network.samples, {name: network.nodes[name] for name in ("state", "confidence")}
        )
        return SiteAccess(network, road_columns, terminals, buildings, paths, self.frame.prediction.pixel_m)

    def build_tables(self) -> dict[str, Table]:
        """Return the table of each layer, by layer name."""
        frame, buildings, access = self.frame, self._buildings, self._access
        is_building = buildings["review"] != NO_BUILDING
        is_home = is_building & (find_first_duplicates(buildings.shapes) == np.arange(len(buildings)))
        # Open access also requires the building itself to be dry.
        is_not_dry = buildings["state"] != State.DRY
        building_columns = {
            "state": buildings["state"],
            "access": np.where((access.route_access == Access.OPEN) & is_not_dry, Access.UNKNOWN, access.route_access),
            "route": access.route_access,
        } | {name: column for name, column in buildings.columns.items() if name != "surrounded"}
        roads = access.build_road_table(is_home)
        flooded_buildings = buildings.shapes[is_building & (buildings["state"] == State.FLOODED)]
        flooded_roads = roads.shapes[(roads["state"] == State.FLOODED) & (roads["review"] != CLOSED)]
        water = self.states.classify_water(self._observed[WATER], np.append(flooded_buildings, flooded_roads))
        water = self.review.review_water(water)
        counted_names = self._observed.keys() - {BUILDINGS, WATER, SURVEY, _PATHS, *_NETWORK_TABLES}
        return {
            BUILDINGS: frame.create_polygon_table(buildings.shapes, **building_columns),
            ROADS: frame.create_line_table(roads.shapes, **roads.columns),
            WATER: frame.create_polygon_table(
                water.shapes, **water.columns, **access.count_homes_by_water(water.shapes, is_home)
            ),
            SURVEY: frame.create_polygon_table(self._observed[SURVEY].shapes),
        } | {
            pluralise_noun(name): frame.create_polygon_table(self._observed[name].shapes)
            for name in sorted(counted_names)
        }

    def build_route_graph(self) -> RouteGraph:
        """Return the site's graph in WGS84. `RouteGraph.from_sites` joins those of all sites."""
        to_degrees, access, safe_places = self.frame.to_degrees, self._access, self._safe_places[0]
        graph, lines, node_lines = access.graph, self._network.lines, self._network.nodes["line"]
        segment_shapes, node_segments = access.segments
        terminal_count = len(access.terminals)
        terminal_coordinates = self.frame.convert_points(access.points[len(node_lines) :])
        is_closed = np.zeros(len(segment_shapes), bool)
        is_closed[node_segments[access.road_columns["review"] == CLOSED]] = True
        outlines = make_polygons_valid(to_degrees(self._buildings.shapes))
        x, y = shapely.get_coordinates(shapely.point_on_surface(outlines))[access.paths["origin"]].T
        return RouteGraph(
            create_shapeless_table(
                coordinates=np.vstack([self._network.nodes["coordinates"], terminal_coordinates]),
                state=graph.states.astype(np.int8),
                exit=np.select([graph.exits, graph.possible_exits], [Exit.SURE, Exit.POSSIBLE]).astype(np.int8),
                segment=np.append(node_segments, np.full(terminal_count, -1)),
                source=np.append(lines["source"][node_lines], np.full(terminal_count, NO_SOURCE)),
                on_site=np.append(lines["on_site"][node_lines], np.ones(terminal_count, bool)),
            ),
            create_shapeless_table(first=graph.edges[:, 0], second=graph.edges[:, 1]),
            Table.from_columns(to_degrees(get_representative_points(segment_shapes)), closed=is_closed),
            Table.from_columns(
                to_degrees(access.paths.shapes), node=access.paths["node"], state=access.paths["state"], x=x, y=y
            ),
            Table.from_columns(
                safe_places["shape"], name=safe_places["name"], node=np.arange(-len(safe_places), 0) + len(graph.states)
            ),
        )
