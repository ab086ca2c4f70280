"""A mosaic's instances, roads and water as vector layers, and the summary columns that are derived from them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely

from overflight.analysis.evidence import PixelEvidence, RoadEvidence
from overflight.analysis.image_analysis import is_scale_known
from overflight.analysis.instances import AREA
from overflight.analysis.states import State
from overflight.analysis.traced_roads import classify_traced_roads, complete_traced_roads
from overflight.analysis.verdict import ImageVerdict
from overflight.bundle.manifest import BundleManifest
from overflight.core.arrays import Array
from overflight.core.categories import BUILDING, DRY, FLOODED, UNSURE, get_countable_categories, pluralise_noun
from overflight.data.mosaic import Mosaic
from overflight.data.vectors import LayerWriter, make_polygons_valid
from overflight.mapping.analysis_columns import build_analysis_columns
from overflight.mapping.summary import Row
from overflight.ops.masks import create_class_mask
from overflight.situation.site_states import SiteStates
from overflight.vectorization.permanent_water import PermanentWater, subtract_permanent_water
from overflight.vectorization.polygons import Component, to_polygon
from overflight.vectorization.prediction_raster import PredictionRaster
from overflight.vectorization.tracing import RasterVectorizer, VectorizedRow

WATER, ADDED = "water", "added_by_repair"
_MIN_WATER_PIXELS = 8
_STATE_LABELS = {State.FLOODED: FLOODED, State.DRY: DRY, State.UNSURE: UNSURE, State.NOT_SEEN: UNSURE}
_LENGTH_COLUMNS = {FLOODED: "road_flooded_m", DRY: "road_dry_m", UNSURE: "road_unsure_m"}


class MosaicVectorizer:
    """Writes a mosaic's vector layers, with the states that the situation gives to the same shapes."""

    def __init__(
        self,
        source: Mosaic,
        prediction: PredictionRaster,
        manifest: BundleManifest,
        writer: LayerWriter,
        permanent_water: PermanentWater | None,
    ) -> None:
        self.source = source
        self.prediction = prediction
        self.manifest = manifest
        self.scheme = manifest.scheme
        self.writer = writer
        self._permanent_water = permanent_water.clip_to_raster(source.raster) if permanent_water else None
        has_known_scale = is_scale_known(source.uncertainty_reasons)
        self._classifier = SiteStates(prediction, manifest, permanent_water, has_known_scale=has_known_scale).classifier
        self._instance_counts = Counter(dict.fromkeys(get_countable_categories(self.scheme), 0))
        self._building_states = [np.zeros(0, int)]
        self._totals: dict[str, float] = {"flood_water_m2": 0} if permanent_water else {}

    def write_layers(self, ood_ratio: float) -> Row:
        """Vectorise the prediction raster and write every layer. Return the summary columns, with `ood_ratio`."""
        vectorizer = RasterVectorizer(
            self.prediction,
            self.manifest,
            {
                WATER: lambda bands: [create_class_mask(bands.mask, self.scheme.get_kind_indices("water"))],
                ADDED: lambda bands: [bands.added_by_repair],
            },
        )
        for row in vectorizer.iter_rows():
            self._write_row(row)
        has_roads = bool(self.scheme.get_kind_indices("road"))
        roads = self._write_roads(vectorizer.build_road_lines()) if has_roads else RoadEvidence()
        verdict = ImageVerdict(
            self._classifier,
            self.manifest.calibration,
            PixelEvidence.from_classifier(self._classifier),
            np.concatenate(self._building_states),
            roads,
            self.source.uncertainty_reasons,
        )
        totals = {name: round(total, 1) for name, total in self._totals.items()}
        return build_analysis_columns(verdict, self._instance_counts, ood_ratio) | totals

    def _to_map_coordinates(self, shapes: Iterable[shapely.Geometry]) -> Array:
        """Clip `shapes` to the source raster, which the working grid may overhang, and transform them to its CRS."""
        raster = self.source.raster
        limit = ~self.source.transform @ (raster.transform @ (raster.width, raster.height))
        return self.prediction.to_map_coordinates(
            shapely.transform(np.array([*shapes], object), lambda xy: xy.clip(0, limit))
        )

    def _write_polygon_layer(self, layer_name: str, shapes: Array, **fields: Any) -> float:
        areas = self.prediction.measure_in_metres(shapely.area, shapes)
        self.writer.append_features(layer_name, "MultiPolygon", shapes, fields | {"area_m2": areas})
        return float(areas.sum())

    def _to_map_polygons(self, components: Iterable[Component]) -> Array:
        return make_polygons_valid(self._to_map_coordinates(map(to_polygon, components)))  # type: ignore[no-any-return]

    def _write_row(self, row: VectorizedRow) -> None:
        for category, outlines in row.instances.items():
            self._instance_counts[category] += len(outlines)
            fields = {}
            if category == BUILDING and self.scheme.has_flooded_class(BUILDING):
                states = self._classifier.classify_buildings(outlines)[0].states
                self._building_states.append(states)
                fields["state"] = [_STATE_LABELS[state] for state in states]
            self._write_polygon_layer(
                pluralise_noun(category), make_polygons_valid(self._to_map_coordinates(outlines)), **fields
            )
        water = self._to_map_polygons(body for body in row.regions[WATER] if body.statistics[AREA] >= _MIN_WATER_PIXELS)
        if self.scheme.get_kind_indices("water"):
            self._write_polygon_layer(WATER, water)
        if self._permanent_water is not None:
            flood_water = subtract_permanent_water(water, self._permanent_water)
            self._totals["flood_water_m2"] += self._write_polygon_layer("flood_water", flood_water)
        self._write_polygon_layer(ADDED, self._to_map_polygons(row.regions[ADDED]))

    def _write_roads(self, road_lines: Array) -> RoadEvidence:
        """Complete and write `road_lines`, split where their state changes, and return their totals."""
        roads = complete_traced_roads(road_lines, self.prediction, self.scheme, self._classifier.permanent_water)
        if not self.scheme.has_flooded_class("road"):
            lengths = self._write_road_layer(roads.lines)
            self._totals |= {"road_m": float(lengths.sum())} if self.prediction.projection else {}
            return RoadEvidence()
        samples = self._classifier.sample_lines(roads.lines)
        estimates = classify_traced_roads(self._classifier, samples, roads.unverified_area)
        segments, segment_indices = samples.split_by_value(estimates.states)
        first_indices = np.unique(segment_indices, return_index=True)[1]
        labels = [_STATE_LABELS[state] for state in estimates.states[first_indices]]
        lengths = self._write_road_layer(segments, state=labels)
        if self.prediction.projection:
            for label, column in _LENGTH_COLUMNS.items():
                self._totals[column] = float(lengths[np.array(labels, str) == label].sum())
        return RoadEvidence.from_estimates(self._classifier, samples, estimates)

    def _write_road_layer(self, segments: Array, **fields: Any) -> Array:
        """Write `segments`, which are in pixels, with `fields`. Return their lengths in metres."""
        lines = self._to_map_coordinates(segments)
        lengths = self.prediction.measure_in_metres(shapely.length, lines)
        self.writer.append_features("roads", "LineString", lines, fields | {"length_m": lengths})
        return lengths
