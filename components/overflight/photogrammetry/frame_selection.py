"""Selection of sharp video frames by the ground that they cover.

The telemetry limits decoding to candidates a few metres apart. Matches then measure how much of a candidate is new.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import av
import cv2
import numpy as np
import shapely

from overflight.core.arrays import Array, ImageArray
from overflight.data.crs import convert_to_cartesian
from overflight.data.telemetry import Telemetry
from overflight.data.video import VideoReader, convert_frame
from overflight.photogrammetry.camera import get_frame_corners
from overflight.photogrammetry.features import Features, detect_features, match_features

_MIN_NOVELTY, _MAX_NOVELTY = 0.15, 0.36
"""The range of the fraction of a selected frame that the previous one does not show."""
_MIN_FINAL_NOVELTY = 0.04
_CANDIDATE_SPACING = 0.1
"""As a fraction of the footprint's shorter side."""
_MAX_KEY_FRAME_SPACING = 3.5
"""In candidate spacings. Frames between two key frames that are this close are not decoded."""
_HOVER_INTERVAL_S, _UNLOCATED_INTERVAL_S = 3, 0.5
_FOOTPRINT_PER_HEIGHT = 0.8
"""The shorter side of the footprint of a 16:9 frame at 24 mm."""
_DEFAULT_HEIGHT_M, _HEIGHT_RANGE_M = 50, (25, 120)
_MAX_SELECTION_SPACING = 1.5
"""In footprints. A view of the horizon changes little, however far the drone flies."""
_PREVIEW_SIZE_PX = 512
_DECODED_PIXELS_PER_CANDIDATE, _MAX_BURST_FRAMES = 6_000_000, 6
_BLUR_RATIO, _SHARPNESS_TOLERANCE = 0.5, 0.8
_THUMBNAIL_SIZE, _MIN_THUMBNAIL_DIFFERENCE = (16, 9), 6
_MIN_CONTRAST = 8


class Track:
    """The motion of the camera at each frame of `video`, according to `telemetry`."""

    def __init__(self, video: VideoReader, telemetry: Telemetry) -> None:
        self._times_s, self._key_indices = video.times_s, video.key_indices
        heights = np.nan_to_num(telemetry.get_heights(self._times_s), nan=_DEFAULT_HEIGHT_M)
        self._footprints_m = _FOOTPRINT_PER_HEIGHT * heights.clip(*_HEIGHT_RANGE_M)
        self._positions = convert_to_cartesian(telemetry.interpolate_positions(self._times_s))

    def compute_distance(self, first_index: int, second_index: int) -> float:
        """Return the distance between two frames in footprints, or NaN if either has no position."""
        distance_m = np.linalg.norm(self._positions[second_index] - self._positions[first_index])
        return float(distance_m / self._footprints_m[second_index])

    def _compute_spacing(self, first_index: int, second_index: int) -> float:
        """Return the separation of two frames, as a multiple of that of consecutive candidates."""
        interval_s = float(self._times_s[second_index] - self._times_s[first_index])
        distance = self.compute_distance(first_index, second_index)
        if np.isnan(distance):
            return interval_s / _UNLOCATED_INTERVAL_S
        return max(distance / _CANDIDATE_SPACING, interval_s / _HOVER_INTERVAL_S)

    def plan_candidates(self) -> list[range]:
        """Return the frame indices among which each candidate is chosen. A range starts at a key frame if possible."""
        frame_count = len(self._times_s)
        starts = [0] if frame_count else []
        for index in range(1, frame_count):
            if index == frame_count - 1 or self._compute_spacing(starts[-1], index) >= 1:
                starts.append(index)
        ranges = []
        for start, stop in zip(starts, [*starts[1:], frame_count], strict=False):
            insertion_index = np.searchsorted(self._key_indices, start)
            previous_key, next_key = self._key_indices.take([insertion_index - 1, insertion_index], mode="clip")
            if start <= next_key < stop:
                ranges.append(range(next_key, stop))
            elif next_key < start or self._compute_spacing(previous_key, next_key) > _MAX_KEY_FRAME_SPACING:
                ranges.append(range(start, stop))
        return ranges


@dataclass(frozen=True)
class Candidate:
    """A decoded frame."""

    index: int
    frame: av.VideoFrame

    @cached_property
    def preview(self) -> ImageArray:
        return convert_frame(self.frame, _PREVIEW_SIZE_PX)

    @cached_property
    def sharpness(self) -> float:
        """The variance of the Laplacian."""
        return float(cv2.Laplacian(cv2.cvtColor(self.preview, cv2.COLOR_RGB2GRAY), cv2.CV_32F).var())

    @cached_property
    def features(self) -> Features:
        return detect_features(self.preview, np.ones(self.preview.shape[:2], bool))

    @cached_property
    def thumbnail(self) -> Array:
        return cv2.resize(self.preview, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(float)


def decode_candidates(
    video: VideoReader, index_ranges: Sequence[range], corrupt_indices: list[int]
) -> Iterator[Candidate]:
    """Yield the sharpest of the first frames of each of `index_ranges`, and append failures to `corrupt_indices`."""
    min_frame_count = _DECODED_PIXELS_PER_CANDIDATE // (video.frame_size[0] * video.frame_size[1])
    previous_sharpness = 0.0
    for index_range in index_ranges:
        best = None
        for frame_count, index in enumerate(index_range[:_MAX_BURST_FRAMES], 1):
            if (frame := video.read_frame(index)) is None:
                corrupt_indices.append(index)
                break
            candidate = Candidate(index, frame)
            best = candidate if best is None or candidate.sharpness > best.sharpness else best
            if frame_count >= min_frame_count and best.sharpness >= _BLUR_RATIO * previous_sharpness:
                break
        if best and np.ptp(best.preview) >= _MIN_CONTRAST:
            previous_sharpness = best.sharpness
            yield best


def select_frames(candidates: Iterable[Candidate], track: Track) -> Iterator[Candidate]:
    """Yield those of `candidates` that cover the ground along `track`: the last sharp one before overlap gets low."""
    selected = pending = candidate = None
    max_sharpness = novelty = 0.0
    for candidate in candidates:
        novelty = _compute_novelty(selected, candidate, track) if selected else 1
        if pending and novelty > _MAX_NOVELTY:
            yield (selected := pending)
            pending, max_sharpness = None, 0
            novelty = _compute_novelty(selected, candidate, track)
        if selected is None:
            yield (selected := candidate)
        elif novelty >= _MIN_NOVELTY and candidate.sharpness >= _SHARPNESS_TOLERANCE * max_sharpness:
            pending, max_sharpness = candidate, max(max_sharpness, candidate.sharpness)
    if pending:
        yield (selected := pending)
    if (
        selected
        and candidate
        and candidate.sharpness >= _BLUR_RATIO * selected.sharpness
        and _compute_novelty(selected, candidate, track) >= _MIN_FINAL_NOVELTY
    ):
        yield candidate


def _compute_novelty(selected: Candidate, candidate: Candidate, track: Track) -> float:
    """Return the fraction of the ground in `candidate` that `selected` does not show, or the reverse if larger."""
    distance = track.compute_distance(selected.index, candidate.index)
    if distance > _MAX_SELECTION_SPACING:
        return 1
    if (points := match_features(selected.features, candidate.features)) is not None:
        matrix, _ = cv2.estimateAffinePartial2D(points[0], points[1], method=cv2.LMEDS)
        if matrix is not None:
            corners = get_frame_corners(np.array(candidate.preview.shape[1::-1]) / (2 * max(candidate.preview.shape)))
            outlines = shapely.polygons([corners, corners @ matrix[:, :2].T + matrix[:, 2]])
            return float(1 - shapely.intersection(*outlines).area / shapely.area(outlines).max())
    if distance >= _CANDIDATE_SPACING:
        return distance
    # Waves do not match, and neither does a view after a fast turn.
    return float(np.abs(selected.thumbnail - candidate.thumbnail).mean() >= _MIN_THUMBNAIL_DIFFERENCE)
