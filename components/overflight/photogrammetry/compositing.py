"""Compositing of the passes over one block, in chronological order, so that the newest usable imagery decides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from overflight.core.arrays import Array
from overflight.inference.bands import (
    BUILDING_BORDER,
    FLOOD_WATER,
    MIN_UNCERTAINTY,
    SCORE_BANDS,
    UNCERTAINTY,
    WATER_PROBABILITY,
)
from overflight.ops.windows import PixelWindow
from overflight.photogrammetry.flights import ImagePass, Order
from overflight.photogrammetry.views import WarpedImage

_WEIGHT_EXPONENT = 10
"""The exponent of a view's weight for class probabilities. Roofs lean away from each camera, so a linear blend would
blur them.
"""
_WATER_INDEX, _FLOOD_INDEX, _BORDER_INDEX, _UNCERTAINTY_INDEX = map(
    SCORE_BANDS.index, (WATER_PROBABILITY, FLOOD_WATER, BUILDING_BORDER, UNCERTAINTY)
)
_MIN_WET_PERCENT = 50
_MIN_DISAGREEMENT_PERCENT = 40
"""The difference in water probability from which two passes disagree."""
_MIN_DISAGREEMENT_WIDTH_M = 2
"""Narrower differences, as along a shoreline, come from misregistration and are averaged."""


@dataclass(frozen=True)
class WeightedSums:
    """The weighted sums of views over one block. Each array is (height, width, channels) float32."""

    sharp: Array
    """Class probabilities, 0 to 255, then the building border and 1, each weighted with `_WEIGHT_EXPONENT`."""
    linear: Array
    """`SCORE_BANDS` and 1, each weighted linearly, so that the water probability reflects disagreement of views."""

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], class_count: int) -> Self:
        """Return zero sums for a block of `shape`, (height, width)."""
        return cls(*(np.zeros((*shape, count), np.float32) for count in (class_count + 2, len(SCORE_BANDS) + 1)))

    def add_view(self, window: PixelWindow, view: WarpedImage) -> None:
        """Add the result `view` of `warp_probabilities` in `window`."""
        class_count = self.sharp.shape[2] - 2
        scores = view.values[..., class_count:]
        ones = np.ones_like(scores[..., 0])
        sharp_values = np.dstack([view.values[..., :class_count], scores[..., _BORDER_INDEX], ones])
        self.sharp[window] += sharp_values * cv2.pow(view.weight, _WEIGHT_EXPONENT)[..., None]
        self.linear[window] += np.dstack([scores, ones]) * view.weight[..., None]

    @property
    def coverage_mask(self) -> Array:
        return np.asarray(self.linear[..., -1] > 0)

    def compute_score(self, score_index: int) -> Array:
        """Return the blended band `SCORE_BANDS[score_index]` in percent, (height, width) float32."""
        sums, channel = (self.sharp, -2) if score_index == _BORDER_INDEX else (self.linear, score_index)
        return np.asarray(sums[..., channel] / np.maximum(sums[..., -1], np.finfo(np.float32).tiny))

    def compute_probabilities(self) -> Array:
        """Return the class probabilities, (height, width, classes), from 0 to 1."""
        class_sums = self.sharp[..., :-2]
        return np.asarray(class_sums / np.maximum(class_sums.sum(axis=2, keepdims=True), np.finfo(np.float32).tiny))


class Composite:
    """The state of one block after the passes that were added so far."""

    def __init__(self, passes: Sequence[ImagePass], pass_index: int, sums: WeightedSums, pixel_m: float) -> None:
        """Start with the `sums` of `passes[pass_index]`, which are modified later. A pixel is `pixel_m` wide."""
        self._passes = passes
        self._kernel = np.ones((2 * int(_MIN_DISAGREEMENT_WIDTH_M / 2 / pixel_m) + 1,) * 2, np.uint8)
        self._sums = sums
        self.pass_indices = np.where(sums.coverage_mask, pass_index, -1).astype(np.int32)
        """The pass that dates each pixel, or -1."""
        self.conflicts = np.full(self.pass_indices.shape, -1, np.int8)
        """Where passes disagree and neither overrules the other, their `Order`. Elsewhere -1."""
        self.hidden_pass_indices = np.full_like(self.pass_indices, -1)
        """Where water hides the dry ground of a pass that is not of an earlier flight, that pass. Elsewhere -1."""
        self._is_outdated = np.zeros(self.pass_indices.shape, bool)

    def add_pass(self, pass_index: int, sums: WeightedSums) -> None:
        """Composite the `sums` of `passes[pass_index]` over the passes before it.

        - A later flight replaces earlier ones.
        - Within a flight, passes are averaged, except that later water replaces earlier dry ground.
        - Any other disagreement is a conflict. Its pixels keep the classes of the wet pass, and are uncertain.
        - Uncertain imagery without water never erases a flood. If it is a later flight, dry ground under it becomes
          uncertain, since the model may have missed the water.
        """
        image_pass, previous = self._passes[pass_index], self._sums
        orders = np.array([image_pass.get_order(other) for other in self._passes[: pass_index + 1]], np.int8)
        order = orders[self.pass_indices]
        overlap = sums.coverage_mask & previous.coverage_mask
        water, previous_water = sums.compute_score(_WATER_INDEX), previous.compute_score(_WATER_INDEX)
        was_wet = previous_water >= _MIN_WET_PERCENT
        is_unusable = (sums.compute_score(_UNCERTAINTY_INDEX) >= MIN_UNCERTAINTY) & (water < _MIN_WET_PERCENT)
        is_ignored = overlap & is_unusable & (was_wet | (order == Order.LATER_FLIGHT))
        overlap &= ~is_ignored
        is_wetter = self._drop_slivers(overlap & (water - previous_water >= _MIN_DISAGREEMENT_PERCENT))
        is_drier = self._drop_slivers(overlap & (previous_water - water >= _MIN_DISAGREEMENT_PERCENT))
        overrules = (overlap & (order == Order.LATER_FLIGHT)) | (is_wetter & (order == Order.SAME_FLIGHT))
        is_conflict = (is_wetter | is_drier) & ~overrules
        is_added = sums.coverage_mask & ~is_ignored & ~(is_drier & is_conflict)
        for previous_array, array in ((previous.sharp, sums.sharp), (previous.linear, sums.linear)):
            previous_array[overrules | is_wetter] = 0
            np.add(previous_array, array, out=previous_array, where=is_added[..., None])
        self.hidden_pass_indices[is_wetter] = self.pass_indices[is_wetter]
        self.hidden_pass_indices[is_drier] = pass_index
        self.hidden_pass_indices[overlap & (order == Order.LATER_FLIGHT)] = -1
        self.conflicts[overrules] = -1
        self.conflicts[is_conflict] = order[is_conflict]
        self._is_outdated = (self._is_outdated & ~overrules) | (is_ignored & ~was_wet)
        self.pass_indices[is_added & ((self.pass_indices < 0) | (image_pass.time is not None))] = pass_index

    def _drop_slivers(self, mask: Array) -> Array:
        return np.asarray(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, self._kernel) > 0)

    def compute_bands(self) -> tuple[Array, dict[str, Array]]:
        """Return the class probabilities, (height, width, classes), and `SCORE_BANDS` in percent, as float32."""
        scores = [self._sums.compute_score(score_index) for score_index in range(len(SCORE_BANDS))]
        is_conflict = self.conflicts >= 0
        scores[_WATER_INDEX][is_conflict] = scores[_FLOOD_INDEX][is_conflict] = _MIN_WET_PERCENT
        scores[_UNCERTAINTY_INDEX][is_conflict | self._is_outdated] = 100
        return self._sums.compute_probabilities(), dict(zip(SCORE_BANDS, scores, strict=True))
