"""The states that one site's imagery shows, before any review. Shapes are in pixels."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import shapely

from overflight.analysis.classifier import FloodStateClassifier
from overflight.analysis.evidence import FRAME_PIXELS, create_flood_mask
from overflight.analysis.instances import AREA
from overflight.analysis.states import compute_confidence
from overflight.bundle.manifest import BundleManifest
from overflight.core.arrays import IGNORE, Array
from overflight.data.vectors import make_polygons_valid
from overflight.inference.bands import MIN_UNCERTAINTY, PredictionBands
from overflight.ops.masks import create_class_mask
from overflight.situation.tables import Table
from overflight.vectorization.permanent_water import SHORE_TOLERANCE_PX, PermanentWater, subtract_permanent_water
from overflight.vectorization.polygons import to_polygon
from overflight.vectorization.prediction_raster import PredictionRaster
from overflight.vectorization.tracing import RasterVectorizer

ROADS, WATER, SURVEY = "roads", "water", "survey"
_MIN_WATER_M2 = 4
_MAX_LAKE_FLOOD_FRACTION = 0.1
"""A water body is a lake if at most this fraction of it may be flood water."""


class SiteStates:
    """Traces the shapes in `prediction`, and classifies buildings and water."""

    def __init__(
        self,
        prediction: PredictionRaster,
        manifest: BundleManifest,
        permanent_water: PermanentWater | None,
        *,
        has_known_scale: bool = True,
    ) -> None:
        self.prediction = prediction
        self.manifest = manifest
        self.permanent_water = permanent_water
        self.has_known_scale = has_known_scale

    @cached_property
    def classifier(self) -> FloodStateClassifier:
        return FloodStateClassifier(
            self.prediction,
            self.manifest.scheme,
            self.manifest.calibration.states,
            self._buffered_permanent_water,
            self.has_known_scale,
        )

    @cached_property
    def _permanent_water(self) -> Array | None:
        if self.permanent_water is None:
            return None
        bodies = self.permanent_water.clip_to_raster(self.prediction.raster).geometries
        return np.asarray(make_polygons_valid(self.prediction.to_pixel_coordinates(bodies)))

    @cached_property
    def _buffered_permanent_water(self) -> shapely.Geometry | None:
        if self._permanent_water is None:
            return None
        shores = shapely.union_all(shapely.buffer(self._permanent_water, SHORE_TOLERANCE_PX))
        shapely.prepare(shores)
        return shores

    def trace_shapes(self) -> dict[str, Table]:
        """Read the whole raster. Return the tables `ROADS`, `WATER` and `SURVEY`, and one per counted category."""
        regions = {WATER: self._create_water_masks, SURVEY: lambda bands: [bands.mask != IGNORE]}
        vectorizer = RasterVectorizer(self.prediction, self.manifest, regions)
        shapes_by_layer: dict[str, list[shapely.Geometry]] = defaultdict(list)
        water_statistics: list[Array] = []
        for row in vectorizer.iter_rows():
            for category, outlines in row.instances.items():
                shapes_by_layer[category] += list(outlines)
            shapes_by_layer[SURVEY] += map(to_polygon, row.regions[SURVEY])
            bodies = [
                body
                for body in row.regions[WATER]
                if body.statistics[AREA] * self.prediction.pixel_m**2 >= _MIN_WATER_M2
            ]
            shapes_by_layer[WATER] += map(to_polygon, bodies)
            water_statistics += [body.statistics for body in bodies]
        tables = {name: Table.from_columns(make_polygons_valid(shapes)) for name, shapes in shapes_by_layer.items()}
        observed_area = shapely.area(tables[SURVEY].shapes).sum()
        tables[WATER].columns.update(self._classify_water_pixels(np.reshape(water_statistics, (-1, 3)), observed_area))
        return tables | {ROADS: Table.from_columns(vectorizer.build_road_lines())}

    def _create_water_masks(self, bands: PredictionBands) -> list[Array]:
        """Return the water in `bands`, its part that is surely flood water, and its part that may be."""
        scheme, thresholds = self.manifest.scheme, self.manifest.calibration.states
        water = create_class_mask(bands.mask, scheme.surface_water_indices)
        if not thresholds.flood_area:
            return [water, np.zeros_like(water), water]
        water |= create_flood_mask(bands, scheme)
        uncertain = bands.uncertainty >= MIN_UNCERTAINTY
        sure, possible = (
            create_flood_mask(bands, scheme, probability)
            for probability in (thresholds.min_flooded_probability, thresholds.max_dry_probability)
        )
        return [water, water & sure & ~uncertain, water & (possible | uncertain)]

    def _classify_water_pixels(self, statistics: Array, observed_area: float) -> dict[str, Array]:
        """Return the bool columns `is_flood` and `is_lake` from `statistics`, the counts of `_create_water_masks`.

        As for an image's verdict, nothing is surely a lake if too much of `observed_area`, in pixels, is water.
        """
        calibration = self.manifest.calibration
        areas, sure_areas, possible_areas = statistics.T
        flood_area = calibration.states.flood_area
        min_area = flood_area.min_sure_fraction * min(FRAME_PIXELS, observed_area) if flood_area else 1
        has_context = areas.sum() <= calibration.doubt.max_water * observed_area
        return {
            "is_flood": sure_areas >= np.maximum(min_area, areas / 2),
            "is_lake": (possible_areas <= _MAX_LAKE_FLOOD_FRACTION * areas) & has_context,
        }

    def classify_buildings(self, outlines: Array) -> dict[str, Array]:
        """Return the columns `state`, `confidence` and `surrounded` (by flood water) for `outlines`."""
        estimates, surrounded = self.classifier.classify_buildings(outlines)
        return {"state": estimates.states, "confidence": compute_confidence(estimates), "surrounded": surrounded}

    def classify_water(self, bodies: Table, flooded_features: Array) -> Table:
        """Return the water with the columns `permanent` and `unsure`. `bodies` comes from `trace_shapes`.

        Without a permanent water layer, a body is flood water if it adjoins one of the buildings and roads in
        `flooded_features`. Otherwise the `flood_water` output decides, and without that output the body is unsure.
        """
        if self._permanent_water is None:
            is_flood = bodies["is_flood"].copy()
            is_flood[shapely.STRtree(flooded_features).query(bodies.shapes, "dwithin", SHORE_TOLERANCE_PX)[0]] = True
            is_lake = bodies["is_lake"] & ~is_flood
            return Table.from_columns(bodies.shapes, permanent=is_lake, unsure=~is_flood & ~is_lake)
        flood = subtract_permanent_water(bodies.shapes, shapely.STRtree(self._permanent_water))
        flood = flood[~shapely.contains(self._buffered_permanent_water, flood)]
        lakes = subtract_permanent_water(bodies.shapes, shapely.STRtree(flood))
        lakes = lakes[shapely.area(lakes) * self.prediction.pixel_m**2 >= _MIN_WATER_M2]
        permanent = np.arange(len(flood) + len(lakes)) >= len(flood)
        return Table.from_columns(np.append(flood, lakes), permanent=permanent, unsure=False)
