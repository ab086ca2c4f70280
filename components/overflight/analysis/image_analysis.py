"""Analysis of one image in memory, shared by `map`, `ask`, `calibrate` and `evaluate` so that their results agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from overflight.analysis.classifier import FloodStateClassifier
from overflight.analysis.evidence import PixelEvidence, RoadEvidence, create_flood_mask, create_permanent_water_mask
from overflight.analysis.flood import compute_flood_cover, compute_method_score
from overflight.analysis.instances import Instances, find_instances
from overflight.analysis.road_network import build_road_graph, extract_road_lines
from overflight.analysis.states import State, StateEstimates
from overflight.analysis.thresholds import Calibration
from overflight.analysis.traced_roads import TracedRoads, classify_traced_roads, complete_traced_roads
from overflight.analysis.verdict import ImageVerdict
from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.categories import BUILDING, get_countable_categories
from overflight.core.scheme import Scheme
from overflight.core.uncertainty import UncertaintyReason
from overflight.inference.bands import InMemoryPrediction
from overflight.ops.components import dilate_region
from overflight.ops.masks import create_class_mask
from overflight.ops.windows import create_full_window

_ROAD_MARGIN_M = 20
_MIN_TRACED_PERCENT = 15
"""Roads are traced only if this probability of water occurs within `_ROAD_MARGIN_M` of one. Others are all dry."""


def is_scale_known(input_reasons: tuple[str, ...]) -> bool:
    """Return False if `input_reasons`, which were found while an image was read, say that its scale is unknown."""
    return not {UncertaintyReason.UNKNOWN_SCALE, UncertaintyReason.PANORAMA} & set(input_reasons)


@dataclass
class ImageAnalysis:
    """The instances, states and verdict of one image. Each is computed lazily.

    A copy by `dataclasses.replace` shares the traced shapes, so it must keep `prediction` and `calibration.things`.
    """

    prediction: InMemoryPrediction
    scheme: Scheme
    calibration: Calibration
    input_reasons: tuple[str, ...] = ()
    """The uncertainty reasons that were found while the image was read."""
    permanent_water: shapely.Geometry | None = None
    """As for `FloodStateClassifier`."""
    embeddings: Array | None = None
    """The student's embeddings, (tiles, features). None for a mosaic, since the flood methods are fitted on photos."""
    classifier_scores: Mapping[str, float] = field(default_factory=dict)
    """The flood score of each auxiliary image classifier, by name."""
    _instances: dict[str, Instances] = field(default_factory=dict)
    _shapes: dict[str, Any] = field(default_factory=dict)

    @property
    def mask(self) -> Mask:
        return self.prediction.bands.mask

    @cached_property
    def classifier(self) -> FloodStateClassifier:
        has_known_scale = is_scale_known(self.input_reasons)
        return FloodStateClassifier(
            self.prediction, self.scheme, self.calibration.states, self.permanent_water, has_known_scale
        )

    def get_instances(self, category: str) -> Instances:
        """Return the instances of `category`, a key of `get_countable_categories`. The result is cached."""
        if category not in self._instances:
            classes = get_countable_categories(self.scheme)[category]
            thresholds = self.calibration.things[category]
            self._instances[category] = find_instances(self.prediction.bands, classes, thresholds)
        return self._instances[category]

    @cached_property
    def building_estimates(self) -> StateEstimates:
        """The state of each building instance, or of none if the scheme has no flooded buildings."""
        if not self.scheme.has_flooded_class(BUILDING):
            return StateEstimates(np.zeros(0, int), np.zeros(0))
        if BUILDING not in self._shapes:
            self._shapes[BUILDING] = self.get_instances(BUILDING).trace_outlines()
        return self.classifier.classify_buildings(self._shapes[BUILDING])[0]

    @cached_property
    def road_evidence(self) -> RoadEvidence:
        if "road" not in self._shapes:
            self._shapes["road"] = self._trace_wet_roads()
        if not (roads := self._shapes["road"]):
            return RoadEvidence()
        samples = self.classifier.sample_lines(roads.lines)
        estimates = classify_traced_roads(self.classifier, samples, roads.unverified_area)
        return RoadEvidence.from_estimates(self.classifier, samples, estimates)

    def _trace_wet_roads(self) -> TracedRoads | None:
        """Return the centre lines of all roads, or None if water is near none, since tracing is slow."""
        bands, pixel_m = self.prediction.bands, self.prediction.pixel_m
        road = create_class_mask(self.mask, self.scheme.get_kind_indices("road"))
        near_road = dilate_region(road, 2 * round(_ROAD_MARGIN_M / pixel_m) + 1)
        is_wet = np.maximum(bands.water_probability, bands.flood_water) >= _MIN_TRACED_PERCENT
        if not self.scheme.has_flooded_class("road") or not (near_road & is_wet).any():
            return None
        lines = extract_road_lines(self.mask, create_full_window(self.mask.shape), (0, 0), self.scheme, pixel_m)
        return complete_traced_roads(
            build_road_graph(lines, self.prediction), self.prediction, self.scheme, self.permanent_water
        )

    @cached_property
    def _permanent_water_mask(self) -> Array:
        return create_permanent_water_mask(self.permanent_water, create_full_window(self.mask.shape))

    def compute_method_score(self, method: str) -> float:
        """Return the score of the flood method `method`, which does not see permanent water."""
        if not self.calibration.flood or self.embeddings is None:
            return 0
        is_lake = self._permanent_water_mask & create_class_mask(self.mask, self.scheme.flood_and_water_indices)
        mask = np.where(is_lake, np.uint8(IGNORE), self.mask)
        return compute_method_score(
            self.calibration.flood, method, mask, self.embeddings, self.classifier_scores, self.scheme
        )

    @cached_property
    def verdict(self) -> ImageVerdict:
        return ImageVerdict(
            self.classifier,
            self.calibration,
            PixelEvidence.from_classifier(self.classifier),
            self.building_estimates.states,
            self.road_evidence,
            self.input_reasons,
            self.compute_method_score(self.calibration.flood.method) if self.calibration.flood else 0,
        )

    @property
    def class_fractions(self) -> Array:
        return np.asarray(self.verdict.pixels.class_counts / self.verdict.pixels.valid_count)

    @property
    def flood_mask(self) -> Array:
        """The flood water with the flooded buildings and roads, (height, width) bool."""
        if not self.calibration.states.flood_area:
            return np.asarray(compute_flood_cover(self.mask, self.scheme)[0] & ~self._permanent_water_mask)
        region = create_flood_mask(self.prediction.bands, self.scheme) & ~self._permanent_water_mask
        if len(states := self.building_estimates.states):
            region |= np.append(False, states == State.FLOODED)[self.get_instances(BUILDING).labels]
        return np.asarray(region)
