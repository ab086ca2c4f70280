"""The telemetry that DJI drones write as a video's subtitles. Each model has its own dialect."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain

import numpy as np

from overflight.core.arrays import Array
from overflight.data.camera_tags import CameraTags, convert_equivalent_focal, includes_digital_zoom, validate_position

_MAX_CUE_LENGTH = 2000
"""In characters. With the bounded patterns, it keeps the parsing time linear in the file's size."""
_NUMBER = r"([-+]?\d{1,9}(?:\.\d{1,15})?)"
_TIME = r"(\d{1,2}):(\d\d):(\d\d)[,.](\d{3})"
_TIMING_PATTERN = re.compile(rf"{_TIME} {{0,3}}--> {{0,3}}{_TIME}")
_CLOCK_PATTERN = re.compile(r"\b(\d{4})[-./](\d\d?)[-./](\d\d?)[ T](\d\d?):(\d\d?):(\d\d?)(?:[,.](\d{3}))?")
_FIELD_PATTERN = re.compile(rf"\b([a-z_]{{2,12}}) ?: ?{_NUMBER}", re.IGNORECASE)
_GPS_PATTERN = re.compile(rf"\b(?:GPS|RTK) ?\( ?{_NUMBER}, ?{_NUMBER}(?:, ?[-+\d.]{{1,12}}(M)?)?")
_HEIGHT_PATTERN = re.compile(rf"(?:\bH |\bH=){_NUMBER}m")
_GIMBAL_PATTERN = re.compile(rf"\bG\.PRY ?\({_NUMBER}[^,]{{0,3}}, ?{_NUMBER}[^,]{{0,3}}, ?{_NUMBER}")
_MAX_GAP_S, _MAX_EXTRAPOLATION_S = 10, 1.5
"""The longest interval between two positions that is interpolated, and the longest beyond a position."""
_SMOOTHING_WINDOW_S = 3
_MAX_TRACK_DECIMALS = 7


@dataclass(frozen=True)
class Cue:
    """One subtitle. Times are in seconds from the start of the video."""

    start_s: float
    end_s: float
    text: str


def parse_subtitles(text: str) -> list[Cue]:
    """Return the cues in the SubRip `text`. In a file without timing lines, each cue is timed by its clock."""
    timed_cues, clock_cues = [], []
    for block in _split_blocks(text):
        if timing := _TIMING_PATTERN.search(block):
            start_s, end_s = np.array(timing.groups(), float).reshape(2, 4) @ [3600, 60, 1, 0.001]
            timed_cues.append(Cue(float(start_s), float(end_s), block[timing.end() :]))
        elif clock := _parse_clock(block):
            clock_cues.append((clock, block))
    offsets_s = [(clock - clock_cues[0][0]).total_seconds() for clock, _ in clock_cues]
    return timed_cues or [Cue(start, start + 1, block) for start, (_, block) in zip(offsets_s, clock_cues, strict=True)]


def _split_blocks(text: str) -> Iterator[str]:
    """Yield the blocks of `text`. Each ends at an empty line, or at the index of the next cue."""
    lines: list[str] = []
    for line in chain(map(str.strip, text.splitlines()), [""]):
        if line and not line.isdigit():
            lines.append(line)
        elif lines:
            yield "\n".join(lines)[:_MAX_CUE_LENGTH]
            lines = []


def _parse_clock(text: str) -> datetime | None:
    if match := _CLOCK_PATTERN.search(text):
        year, month, day, hour, minute, second, millisecond = map(int, match.groups("0"))
        with suppress(ValueError):
            if 2000 <= year < 2200:
                return datetime(year, month, day, hour, minute, second, 1000 * millisecond)
    return None


def parse_cue_tags(text: str, frame_size: tuple[int, int]) -> CameraTags:
    """Return the tags in the cue `text` of a video with `frame_size`, (width, height)."""
    text = text[:_MAX_CUE_LENGTH]
    fields = {name.lower(): float(value) for name, value in _FIELD_PATTERN.findall(text)}
    position = None
    if "latitude" in fields and (longitude := fields.get("longitude", fields.get("longtitude"))) is not None:
        position = validate_position(fields["latitude"], longitude)
    elif match := _GPS_PATTERN.search(text):
        longitude, latitude = float(match[1]), float(match[2])
        # The dialect with an altitude in "M" as the third value lists the latitude first.
        if abs(longitude) <= 90 and (match[3] or abs(latitude) > 90):
            latitude, longitude = longitude, latitude
        position = validate_position(latitude, longitude)
    # The field "altitude" is above the sea on some models and above the take-off point on others, so it is ignored.
    heights = [fields[name] for name in ("rel_alt", "barometer", "hb") if name in fields]
    heights += map(float, _HEIGHT_PATTERN.findall(text))
    pitch, roll, yaw = (fields.get(f"gb_{angle}") for angle in ("pitch", "roll", "yaw"))
    if match := _GIMBAL_PATTERN.search(text):
        pitch, roll, yaw = map(float, match.groups())
    return CameraTags(
        position=position,
        height=heights[0] if heights else None,
        altitude=fields.get("abs_alt"),
        yaw=yaw,
        pitch=pitch,
        roll=roll,
        focal=_compute_focal(fields, text, frame_size),
        time=_parse_clock(text),
    )


def _compute_focal(fields: dict[str, float], text: str, frame_size: tuple[int, int]) -> float | None:
    """Return the focal length in the `fields` of the cue `text`, relative to the longer side of `frame_size`."""
    equivalent_mm, zoom = fields.get("focal_len", 0), fields.get("dzoom_ratio", 1)
    if equivalent_mm >= 100 and not re.search(r"focal_len ?: ?\d{1,9}\.", text):  # An integer is in tenths.
        equivalent_mm /= 10
    if zoom >= 10_000:
        zoom /= 10_000
    if equivalent_mm <= 0:
        return None
    if zoom > 1 and not includes_digital_zoom(equivalent_mm, zoom):
        equivalent_mm *= zoom
    return convert_equivalent_focal(equivalent_mm, frame_size)


class Telemetry:
    """The tags at any time of a video with `frame_size`, (width, height), interpolated between its `cues`."""

    def __init__(self, cues: Iterable[Cue], frame_size: tuple[int, int]) -> None:
        sorted_cues = sorted({cue.start_s: cue for cue in cues}.values(), key=lambda cue: cue.start_s)
        self.duration_s = max((cue.end_s for cue in sorted_cues), default=0.0)
        self._times_s = np.array([cue.start_s for cue in sorted_cues])
        self._tags = [parse_cue_tags(cue.text, frame_size) for cue in sorted_cues]
        has_fix = np.array([tags.position is not None for tags in self._tags], bool)
        self._fix_times_s = self._times_s[has_fix]
        positions = np.array([tags.position for tags in self._tags if tags.position]).reshape(-1, 2)
        self._positions = _dequantise_track(self._fix_times_s, positions)

    @property
    def has_positions(self) -> bool:
        return bool(len(self._positions))

    def interpolate_positions(self, times_s: Array) -> Array:
        """Return the latitude and longitude at `times_s`, (times, 2), with NaN where the GPS had no fix."""
        if not self.has_positions:
            return np.full((len(times_s), 2), np.nan)
        last_index = len(self._positions) - 1
        ends = np.searchsorted(self._fix_times_s, times_s).clip(min(1, last_index), last_index)
        starts = (ends - 1).clip(0)
        start_times_s, end_times_s = self._fix_times_s[starts], self._fix_times_s[ends]
        gaps_s = end_times_s - start_times_s
        fractions = (times_s - start_times_s) / gaps_s.clip(1e-3)
        is_continuous = gaps_s <= _MAX_GAP_S
        # A short last interval would amplify the noise in an extrapolation.
        weights = np.where(is_continuous, fractions.clip(-1, 2), fractions.clip(0, 1).round())
        positions = self._positions[starts] + weights[:, None] * (self._positions[ends] - self._positions[starts])
        is_near_fix = np.minimum(np.abs(times_s - start_times_s), np.abs(times_s - end_times_s)) <= _MAX_EXTRAPOLATION_S
        positions[~(is_near_fix | (is_continuous & (fractions >= 0) & (fractions <= 1)))] = np.nan
        return np.column_stack([positions[:, 0], (positions[:, 1] + 180) % 360 - 180])

    def get_heights(self, times_s: Array) -> Array:
        """Return the height above the take-off point at `times_s`, in metres, or NaN."""
        heights = np.array([tags.height for tags in self._tags], float)
        return np.interp(times_s, self._times_s, heights) if self._tags else np.full(len(times_s), np.nan)

    def get_tags(self, time_s: float) -> CameraTags:
        """Return the tags of the frame at `time_s`."""
        if not self._tags:
            return CameraTags(video_time_s=time_s)
        index = int(np.abs(self._times_s - time_s).argmin())
        tags = self._tags[index]
        ((latitude, longitude),) = self.interpolate_positions(np.array([time_s])).tolist()
        capture_time = tags.time and tags.time + timedelta(seconds=time_s - self._times_s[index])
        return tags.model_copy(
            update={
                "position": validate_position(latitude, longitude),
                "time": capture_time and capture_time.replace(microsecond=0),
                "video_time_s": time_s,
            }
        )


def _dequantise_track(times_s: Array, positions: Array) -> Array:
    """Smooth `positions`, (fixes, 2), within their rounding error, and unwrap the longitude.

    Several dialects have four decimals, which is a step of 11 m.
    """
    if not len(positions):
        return positions
    decimals = next(
        (count for count in range(4, _MAX_TRACK_DECIMALS) if np.allclose(positions, positions.round(count), 0, 1e-9)),
        _MAX_TRACK_DECIMALS,
    )
    positions = np.column_stack([positions[:, 0], np.unwrap(positions[:, 1], period=360)])
    half_windows_s = np.minimum(times_s - times_s[0], times_s[-1] - times_s).clip(0, _SMOOTHING_WINDOW_S / 2)
    starts = np.searchsorted(times_s, times_s - half_windows_s - 1e-6)
    ends = np.searchsorted(times_s, times_s + half_windows_s + 1e-6)
    sums = np.vstack([np.zeros(2), (positions - positions[0]).cumsum(axis=0)])
    smoothed = positions[0] + (sums[ends] - sums[starts]) / (ends - starts)[:, None]
    return np.asarray(smoothed.clip(positions - 0.5 * 10.0**-decimals, positions + 0.5 * 10.0**-decimals))
