"""The pixel statistics and road totals from which an image's verdict is derived, in bounded memory."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import shapely

from overflight.analysis.classifier import FloodStateClassifier
from overflight.analysis.states import State, StateEstimates
from overflight.core.arrays import IGNORE, Array
from overflight.core.scheme import Scheme
from overflight.inference.bands import MIN_UNCERTAINTY, PredictionBands
from overflight.ops.components import dilate_region
from overflight.ops.lines import LineSamples
from overflight.ops.masks import count_class_pixels, create_class_mask
from overflight.ops.windows import PixelWindow, create_window_grid, get_window_shape, split_by_approximate_size

_FRAME_SHAPE = 384, 512
FRAME_PIXELS = _FRAME_SHAPE[0] * _FRAME_SHAPE[1]
"""The area of one photo at the usual working resolution. Fractions of a larger image are relative to this area."""
_PERMANENT_WATER_STRIDE = 4
_MIN_WATER_WIDTH_PX = 9
"""Narrower water beyond the permanent-water layer is a ditch or a misplaced shore, and no evidence of a flood."""


def create_flood_mask(bands: PredictionBands, scheme: Scheme, min_probability: float = 0.5) -> Array:
    """Return the pixels of `bands`, other than roofs, whose `flood_water` is at least `min_probability`."""
    excluded = create_class_mask(bands.mask, [IGNORE, *scheme.get_kind_indices("building")])
    return np.asarray((bands.flood_water >= round(100 * min_probability)) & ~excluded)


def create_permanent_water_mask(permanent_water: shapely.Geometry | None, window: PixelWindow) -> Array:
    """Rasterise the polygon `permanent_water`, which is in pixels, over `window`. Return (height, width) bool."""
    rows, columns = window
    height, width = get_window_shape(window)
    if not shapely.intersects(permanent_water, shapely.box(columns.start, rows.start, columns.stop, rows.stop)):
        return np.zeros((height, width), bool)
    stride = _PERMANENT_WATER_STRIDE
    y, x = (np.arange(span.start, span.stop, stride) + stride / 2 for span in window)
    inside = shapely.contains_xy(permanent_water, x, y[:, None])
    return np.asarray(inside.repeat(stride, axis=0).repeat(stride, axis=1)[:height, :width])


@dataclass(frozen=True)
class PixelEvidence:
    """Pixel counts of one image at the working resolution. The counts of water exclude permanent water."""

    class_counts: Array
    """(classes,)."""
    confidence: float
    """The mean over the valid pixels, in percent."""
    uncertain_count: int
    water_count: int
    """Water and flooded classes."""
    flooded_class_count: int
    wide_water_count: int
    """Certain water that is at least `_MIN_WATER_WIDTH_PX` wide, if there is a permanent-water layer, and else 0."""
    flood_counts: tuple[int, ...]
    """Possible, probable and sure flood water, each in the photo-sized window that has the most."""

    @classmethod
    def from_classifier(cls, classifier: FloodStateClassifier) -> Self:
        """Read the whole prediction of `classifier`, one photo-sized window at a time."""
        windows = create_window_grid(classifier.prediction.shape, _FRAME_SHAPE, split_by_approximate_size)
        class_counts, totals, flood_counts = map(
            np.array, zip(*(_measure_window(classifier, window) for window in windows), strict=True)
        )
        confidence_sum, *counts = totals.sum(axis=0).tolist()
        uncertain_count, water_count, flooded_class_count, wide_water_count = map(int, counts)
        return cls(
            class_counts.sum(axis=0),
            confidence_sum / max(int(class_counts.sum()), 1),
            uncertain_count,
            water_count,
            flooded_class_count,
            wide_water_count,
            tuple(flood_counts.max(axis=0).tolist()),
        )

    @property
    def valid_count(self) -> int:
        return max(int(self.class_counts.sum()), 1)

    def to_frame_fraction(self, pixel_count: int) -> float:
        """Return `pixel_count` as a fraction of the valid pixels, or of `FRAME_PIXELS` in a larger image."""
        return pixel_count / min(self.valid_count, FRAME_PIXELS)


def _measure_window(classifier: FloodStateClassifier, window: PixelWindow) -> tuple[Array, list[float], list[int]]:
    """Return the class counts, the additive totals and the flood counts of `PixelEvidence` for `window`."""
    scheme, thresholds = classifier.scheme, classifier.thresholds
    bands = classifier.prediction.read_window(window)
    valid = bands.mask != IGNORE
    uncertain = valid & (bands.uncertainty >= MIN_UNCERTAINTY)
    unexplained = ~create_permanent_water_mask(classifier.permanent_water, window)
    water, flooded_classes = (
        create_class_mask(bands.mask, indices) & unexplained
        for indices in (scheme.flood_and_water_indices, scheme.flooded_indices)
    )
    wide_water = np.zeros(0)
    if classifier.permanent_water is not None:
        wide_water = ~dilate_region(~water | uncertain, _MIN_WATER_WIDTH_PX)
    possible, probable, sure = (
        create_flood_mask(bands, scheme, probability) & unexplained
        for probability in (thresholds.max_dry_probability, 0.5, thresholds.min_flooded_probability)
    )
    return (
        count_class_pixels(bands.mask, len(scheme.classes)),
        [
            float(bands.confidence[valid].sum(dtype=float)),
            *(int(np.count_nonzero(region)) for region in (uncertain, water, flooded_classes, wide_water)),
        ],
        [int(np.count_nonzero(region)) for region in (possible | flooded_classes, probable, sure & ~uncertain)],
    )


class RoadEvidence(NamedTuple):
    """The lengths of an image's traced roads, in metres."""

    total_m: float = 0
    flooded_m: float = 0
    likely_flooded_m: float = 0
    """`flooded_m`, plus the unsure length that is more probably flooded than dry."""
    unsure_m: float = 0
    """Only where there may be water. A link across a gap under trees is unsure, but no sign of a flood."""

    @classmethod
    def from_estimates(cls, classifier: FloodStateClassifier, samples: LineSamples, estimates: StateEstimates) -> Self:
        """Total the `estimates` that `classifier` made for `samples`."""
        if not len(samples.points):
            return cls()
        line_lengths_m = shapely.length(samples.lines) * classifier.prediction.pixel_m
        lengths_m = (line_lengths_m / np.diff(samples.offsets))[samples.line_indices]
        unsure = (estimates.states == State.UNSURE) & classifier.find_wet_samples(samples)
        selections = slice(None), estimates.states == State.FLOODED, estimates.likely_flooded, unsure
        return cls(*(float(lengths_m[selection].sum()) for selection in selections))
