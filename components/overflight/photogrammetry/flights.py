"""Grouping of images by capture time. A flight is the imagery of one day, and a pass is a continuous part of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import IntEnum

import numpy as np

from overflight.core.arrays import Array
from overflight.core.times import to_local_seconds
from overflight.photogrammetry.views import OrthorectifiedImage, OrthorectifiedPhoto

_DAY_S = 86_400
_MIN_FLIGHT_GAP_S = 3 * 3600
"""A shorter gap does not separate two flights, even if it includes midnight."""
MIN_PASS_GAP_S = 20 * 60
"""Images that are closer in time count as simultaneous."""
_MAX_PASS_DURATION_S = 90 * 60


class Order(IntEnum):
    """What is known about the time of one pass, relative to another that precedes it in the list."""

    UNKNOWN = 0
    SAME_FLIGHT = 1
    """Later on the same day, by clocks that may be set to different time zones."""
    LATER_FLIGHT = 2


@dataclass(frozen=True)
class ImagePass:
    """Images that show the ground at one time: one mosaic, or photos of one batch without a long gap."""

    views: tuple[OrthorectifiedImage, ...]
    flight_index: int
    """The index in chronological order. Undated passes form the first flight."""
    time: datetime | None
    """The capture time of the last image, or None if the pass is undated."""
    start_s: float
    end_s: float
    """The first and the last capture time, as `to_local_seconds` gives them, or NaN."""

    def get_order(self, previous: "ImagePass") -> Order:
        """Return how this pass is ordered relative to `previous`, which precedes it in `group_into_passes`."""
        if not self.start_s - previous.end_s >= MIN_PASS_GAP_S:
            return Order.UNKNOWN
        return Order.SAME_FLIGHT if self.flight_index == previous.flight_index else Order.LATER_FLIGHT


def compute_local_seconds(times: Sequence[datetime | None], longitudes: Sequence[float]) -> Array:
    """Apply `to_local_seconds` to each of `times` at its longitude in degrees. An unknown time becomes NaN."""
    return np.array(
        [
            to_local_seconds(time, longitude) if time else np.nan
            for time, longitude in zip(times, longitudes, strict=True)
        ]
    )


def assign_flight_indices(seconds: Array) -> Array:
    """Return the chronological flight index of each of the local times `seconds`. NaN, if present, has index 0."""
    is_undated = np.isnan(seconds)
    sorted_seconds = np.unique(seconds[~is_undated])
    is_start = (np.diff(sorted_seconds // _DAY_S) > 0) & (np.diff(sorted_seconds) >= _MIN_FLIGHT_GAP_S)
    flight_indices = np.searchsorted(sorted_seconds[1:][is_start], seconds, "right") + is_undated.any()
    return np.where(is_undated, 0, flight_indices)


def split_at_gaps(seconds: Array) -> list[Array]:
    """Return the indices of `seconds` for each pass. Those of NaN form one pass. Each array is in ascending order."""
    dated_indices = np.argsort(seconds, kind="stable")[: np.isfinite(seconds).sum()]
    groups, pending = [np.flatnonzero(np.isnan(seconds))], [dated_indices]
    while pending:
        indices = pending.pop()
        gaps = np.diff(seconds[indices])
        if gaps.max(initial=0) >= MIN_PASS_GAP_S or gaps.sum() > _MAX_PASS_DURATION_S:
            # Of equal gaps, the one nearest to the middle is taken, so that no pass is left with a single photo.
            candidates = np.flatnonzero(gaps == gaps.max())
            pending += np.split(indices, [candidates[np.abs(candidates - len(gaps) / 2).argmin()] + 1])
        else:
            groups.append(np.sort(indices))
    return [indices for indices in groups if len(indices)]


def group_into_passes(views: Sequence[OrthorectifiedImage], flight_indices: Sequence[int]) -> list[ImagePass]:
    """Group `views`, whose flights are `flight_indices`, into chronological passes. Undated ones are last."""
    seconds = compute_local_seconds([view.time for view in views], [view.outline.bounds[0] for view in views])
    batches: dict[object, list[int]] = {}
    for index, view in enumerate(views):
        batches.setdefault(view.batch_key if isinstance(view, OrthorectifiedPhoto) else index, []).append(index)
    groups = [np.array(batch)[indices] for batch in batches.values() for indices in split_at_gaps(seconds[batch])]
    passes = [
        ImagePass(
            tuple(views[index] for index in indices),
            flight_indices[indices[0]],
            views[indices[seconds[indices].argmax()]].time,
            seconds[indices].min(),
            seconds[indices].max(),
        )
        for indices in groups
    ]
    return sorted(
        passes, key=lambda image_pass: (image_pass.end_s if image_pass.time else np.inf, image_pass.views[0].key)
    )
