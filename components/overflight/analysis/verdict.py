"""An image's verdict: whether it is flooded, the condition of its road, and why either is unsure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from overflight.analysis.classifier import FloodStateClassifier
from overflight.analysis.evidence import PixelEvidence, RoadEvidence
from overflight.analysis.flood import FLOOD_SCORE_THRESHOLD
from overflight.analysis.states import State
from overflight.analysis.thresholds import Calibration
from overflight.core.arrays import Array
from overflight.core.categories import DRY, FLOODED, MIXED, NO_ROAD, UNSURE
from overflight.core.uncertainty import UncertaintyReason
from overflight.ops.components import NOISE_AREA_PX

_MIN_WATER_FRACTION, _MIN_FLOODED_CLASS_FRACTION = 0.002, 0.001
_MIN_WIDE_WATER_PIXELS = 2000
"""The area of water beyond the permanent-water layer, at the working resolution, that counts as a flood."""
_MAX_WATER_FRACTION_WITH_CONTEXT = 0.97
_MAX_FRAME_ROAD_M = 200
"""The dry part of a flooded road is relative to at most this length, which is about the road in one photo."""


@dataclass(frozen=True)
class ImageVerdict:
    """The verdict on one photo or mosaic. It never contradicts the states of the image's buildings and roads."""

    classifier: FloodStateClassifier
    calibration: Calibration
    pixels: PixelEvidence
    building_states: Array
    """The `State` of each building, or none for a scheme without flooded buildings."""
    roads: RoadEvidence
    input_reasons: tuple[str, ...] = ()
    """The uncertainty reasons that were found while the image was read."""
    method_score: float = 0
    """For a photo and a model without the `flood_water` output, the score of the calibrated flood method."""

    @cached_property
    def flood_score(self) -> float | None:
        """The flood score in [0, 1], or None if the scheme has no flooded class.

        Each kind of evidence is divided by the amount that makes an image flooded, and the largest ratio counts.
        """
        if not self.calibration.flood:
            return None
        ratios: list[float] = [
            int(np.count_nonzero(self.building_states == State.FLOODED)),
            self.roads.flooded_m and max(1, self.roads.flooded_m / self.calibration.states.min_flooded_road_m),
            self.pixels.wide_water_count / _MIN_WIDE_WATER_PIXELS,
        ]
        if area := self.calibration.states.flood_area:
            ratios.append(self.pixels.to_frame_fraction(self.pixels.flood_counts[1]) / area.flooded_fraction)
        return float(max(max(ratios) / (max(ratios) + 1), self.method_score))

    @property
    def flooded(self) -> bool | None:
        return None if self.flood_score is None else self.flood_score >= FLOOD_SCORE_THRESHOLD

    @cached_property
    def uncertainty_reasons(self) -> tuple[str, ...]:
        """The reasons for which `flooded` is unsure, or a land-cover result is."""
        input_reasons = tuple(
            reason
            for reason in self.input_reasons
            if reason != UncertaintyReason.UNKNOWN_SCALE or not self.classifier.is_scale_trusted
        )
        if self.flooded is None:
            checks = {UncertaintyReason.OUT_OF_DISTRIBUTION: self.pixels.uncertain_count > 0}
        else:
            checks = self._check_flooded() if self.flooded else self._check_dry()
        checks[UncertaintyReason.LOW_CONFIDENCE] = self.pixels.confidence < self._get_min_confidence()
        reasons = [reason for reason, applies in checks.items() if applies]
        if input_reasons:  # They already make pixels uncertain and features unsure, so those are no further evidence.
            implied = UncertaintyReason.OUT_OF_DISTRIBUTION, UncertaintyReason.WATER_CONTACT
            reasons = [reason for reason in reasons if reason not in implied]
        return (*input_reasons, *reasons)

    @property
    def _has_flooded_feature(self) -> bool:
        return bool(self.roads.flooded_m or (self.building_states == State.FLOODED).any())

    def _get_min_confidence(self) -> float:
        thresholds = self.calibration.doubt
        if self.flooded is False and self.pixels.to_frame_fraction(self.pixels.water_count) <= _MIN_WATER_FRACTION:
            return thresholds.min_confidence_waterless
        return thresholds.min_confidence_flooded if self.flooded else thresholds.min_confidence

    def _check_flooded(self) -> dict[UncertaintyReason, bool]:
        """Return whether each reason applies. A flood in certain pixels is sure, whatever the other pixels are."""
        pixels, area = self.pixels, self.calibration.states.flood_area
        if not area:
            has_sure_flood = self._has_flooded_feature or pixels.wide_water_count >= _MIN_WIDE_WATER_PIXELS
            return {UncertaintyReason.OUT_OF_DISTRIBUTION: pixels.uncertain_count > 0 and not has_sure_flood}
        is_weak = pixels.to_frame_fraction(pixels.flood_counts[2]) < area.min_sure_fraction
        lacks_context = pixels.water_count > _MAX_WATER_FRACTION_WITH_CONTEXT * pixels.valid_count
        return {
            UncertaintyReason.OUT_OF_DISTRIBUTION: is_weak and pixels.uncertain_count > 0,
            UncertaintyReason.WEAK_FLOOD: is_weak and not pixels.uncertain_count,
            UncertaintyReason.OPEN_WATER: lacks_context and not self._has_flooded_feature,
        }

    def _check_dry(self) -> dict[UncertaintyReason, bool]:
        """Return whether each reason applies. Any uncertain pixel or unsure feature may hide a flood."""
        pixels, area = self.pixels, self.calibration.states.flood_area
        has_unsure_feature = bool(self.roads.unsure_m or (self.building_states != State.DRY).any())
        checks = {
            UncertaintyReason.OUT_OF_DISTRIBUTION: pixels.uncertain_count > 0,
            UncertaintyReason.WATER_CONTACT: has_unsure_feature and not pixels.uncertain_count,
        }
        if area:  # The model tells a lake from a flood, unless there is too little land to judge by.
            return checks | {
                UncertaintyReason.OPEN_WATER: pixels.water_count / pixels.valid_count
                > self.calibration.doubt.max_water,
                UncertaintyReason.WEAK_FLOOD: pixels.to_frame_fraction(pixels.flood_counts[0]) > area.max_dry_fraction,
            }
        water_fraction, flooded_fraction = map(
            pixels.to_frame_fraction, (pixels.water_count, pixels.flooded_class_count)
        )
        return checks | {
            UncertaintyReason.OPEN_WATER: water_fraction > self.calibration.doubt.max_water,
            UncertaintyReason.LOOKS_FLOODED: flooded_fraction > _MIN_FLOODED_CLASS_FRACTION,
        }

    @property
    def road_condition(self) -> str:
        """The condition of all roads together. It is dry or absent only in a surely dry image, and else `UNSURE`."""
        if self.roads.flooded_m:
            return self._classify_flooded_road(self.roads.likely_flooded_m)
        return UNSURE if self.flooded or self.uncertainty_reasons else self._classify_dry_road()

    @property
    def likely_road_condition(self) -> str:
        """The best guess at `road_condition`, which is never `UNSURE`."""
        if self.roads.flooded_m or self.roads.likely_flooded_m >= self.calibration.states.min_flooded_road_m:
            return self._classify_flooded_road(self.roads.likely_flooded_m)
        return self._classify_dry_road()

    def _classify_flooded_road(self, flooded_m: float) -> str:
        max_dry_m = (1 - self.calibration.road.flooded_above) * min(self.roads.total_m, _MAX_FRAME_ROAD_M)
        return FLOODED if self.roads.total_m - flooded_m < max_dry_m else MIXED

    def _classify_dry_road(self) -> str:
        """Return the condition if no traced road is flooded. Roads too small to trace are judged by their classes."""
        scheme = self.classifier.scheme
        road_indices = scheme.get_kind_indices("road")
        total = self.pixels.class_counts[road_indices].sum()
        flooded = self.pixels.class_counts[[index for index in road_indices if index in scheme.flooded_indices]].sum()
        return NO_ROAD if total <= NOISE_AREA_PX else FLOODED if self.flooded and 2 * flooded > total else DRY
