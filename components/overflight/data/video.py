"""Random access to the frames of an MP4 or MOV file, and to its telemetry."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import av
import numpy as np

from overflight.core.arrays import ImageArray
from overflight.core.errors import InputError
from overflight.data.paths import find_subtitle_file
from overflight.data.tables import decode_text
from overflight.data.telemetry import Cue, Telemetry, parse_subtitles
from overflight.ops.resize import compute_downscaled_shape

_MAX_FRAME_PIXELS = 8192 * 8192
_MAX_SUBTITLE_BYTES = 128 * 2**20
_MIN_DURATION_TOLERANCE_S, _DURATION_TOLERANCE = 2.5, 0.02
"""The difference between the durations of a video and its subtitles, in seconds and as a fraction."""
_MIN_CREATION_YEAR = 2010


@contextmanager
def open_video(path: Path) -> Iterator["VideoReader"]:
    """Open the video at `path`. An `InputError` omits `path`."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"the file is unreadable ({error.strerror}). Restore it, or check its permissions.") from None
    with file:
        try:
            # With a fixed format and no protocols, FFmpeg cannot follow a playlist or a reference to another resource.
            container = av.open(file, "r", format="mov", options={"protocol_whitelist": "none"})
        except (av.FFmpegError, OSError):
            raise InputError(
                "the video has no index: it is cut off, or is not an MP4 or MOV file. Copy it from the card again. "
                "If the recording was interrupted, put the card back into the drone and power it on to repair the file."
            ) from None
        with container:
            yield VideoReader(path, container)


class VideoReader:
    """The main video stream of the open `container` of `path`. It is not thread-safe."""

    def __init__(self, path: Path, container: "av.container.InputContainer") -> None:
        self.path, self._container = path, container
        stream = max(container.streams.video, key=lambda stream: len(stream.index_entries), default=None)
        if stream is None or not stream.codec_context or not len(stream.index_entries) or not stream.time_base:
            raise InputError("the file has no video stream that can be decoded. Export it as H.264 or H.265.")
        self._stream, self._time_base = stream, float(stream.time_base)
        width, height = self.frame_size = stream.codec_context.width, stream.codec_context.height
        if not 0 < width * height <= _MAX_FRAME_PIXELS:
            raise InputError(f"its frames have {width}×{height} pixels. The limit is 8192×8192.")
        entries = [
            (entry.timestamp, entry.is_keyframe, entry.pos + entry.size)
            for entry in stream.index_entries
            if not entry.is_discard
        ]
        timestamps, key_flags, end_offsets = np.array(entries, np.int64).reshape(-1, 3).T
        # The index holds decoding times, which precede the presentation times by a constant.
        times_s = (timestamps - timestamps[:1]) * self._time_base
        self.duration_s = float(max((stream.duration or 0) * self._time_base, times_s.max(initial=0)))
        """The duration that the header declares."""
        is_present = np.logical_and.accumulate(end_offsets <= path.stat().st_size)
        self.is_truncated = not is_present.all()
        self.times_s = times_s[is_present]
        """The time of each frame that the file holds."""
        self.key_indices = np.union1d([0], np.flatnonzero(key_flags[is_present]))
        """The indices of the frames that are decoded without their predecessors."""
        self._frames: Iterator[av.VideoFrame] | None = None
        self._next_index = 0

    def get_frame_time(self, frame: av.VideoFrame) -> float:
        """Return the time of `frame` in seconds from the start of the video."""
        return max(0, (frame.pts or 0) - (self._stream.start_time or 0)) * self._time_base

    def read_frame(self, index: int) -> av.VideoFrame | None:
        """Decode the frame at `index`, or return None if it is corrupt. Ascending indices share their decoding."""
        key_index = self.key_indices[np.searchsorted(self.key_indices, index, "right") - 1]
        tolerance_s = self.duration_s / len(self.times_s) / 4
        with suppress(av.FFmpegError):
            if self._frames is None or not key_index <= self._next_index <= index:
                offset = round((self.times_s[key_index] + tolerance_s) / self._time_base)
                self._container.seek(offset + (self._stream.start_time or 0), stream=self._stream)
                self._frames = self._container.decode(self._stream)
            for frame in self._frames:
                if self.get_frame_time(frame) >= self.times_s[index] - tolerance_s:
                    self._next_index = index + 1
                    return None if frame.is_corrupt else frame
        self._frames = None
        return None

    def read_creation_time(self) -> datetime | None:
        """Return the start of the recording according to the container, or None."""
        with suppress(KeyError, ValueError):
            creation_time = datetime.fromisoformat(self._container.metadata["creation_time"])
            return creation_time if creation_time.year >= _MIN_CREATION_YEAR else None
        return None

    def read_telemetry(self) -> Telemetry:
        """Return the telemetry in the `.SRT` file beside the video, or else in its subtitle track. It may be empty.

        Raises:
            InputError: The subtitle file does not belong to the video, and the video has no positions of its own.
        """
        try:
            if (telemetry := self._read_subtitle_file()).has_positions:
                return telemetry
        except InputError:
            if not (telemetry := self._read_subtitle_track()).has_positions:
                raise
            return telemetry
        return track if (track := self._read_subtitle_track()).has_positions else telemetry

    def _read_subtitle_file(self) -> Telemetry:
        if not (path := find_subtitle_file(self.path)):
            return Telemetry([], self.frame_size)
        try:
            if (size := path.stat().st_size) > _MAX_SUBTITLE_BYTES:
                raise InputError(f"{path.name} has {size:,} bytes, over the limit of {_MAX_SUBTITLE_BYTES:,}.")
            telemetry = Telemetry(parse_subtitles(decode_text(path.read_bytes())), self.frame_size)
        except OSError as error:
            raise InputError(f"{path.name} is unreadable ({error.strerror}). Check its permissions.") from None
        tolerance_s = max(_MIN_DURATION_TOLERANCE_S, _DURATION_TOLERANCE * self.duration_s)
        if telemetry.has_positions and abs(telemetry.duration_s - self.duration_s) > tolerance_s:
            raise InputError(
                f"{path.name} covers {telemetry.duration_s:.0f} s and the video {self.duration_s:.0f} s, so it belongs "
                "to another video, or one of the two was cut. Copy both from the card again."
            )
        return telemetry

    def _read_subtitle_track(self) -> Telemetry:
        cues = []
        for stream in self._container.streams.subtitles[:1]:
            self._frames = None
            self._stream.discard = av.stream.Discard.all  # Otherwise FFmpeg reads all of the video's bytes.
            with suppress(av.FFmpegError):
                self._container.seek(0, stream=stream)
                for packet in self._container.demux(stream):
                    # A sample of 3GPP timed text starts with its length in two bytes.
                    if packet.pts is not None and (text := bytes(packet)[2:].decode("utf-8", "replace")):
                        start_s = float(packet.pts * packet.time_base)
                        cues.append(Cue(start_s, start_s + float((packet.duration or 0) * packet.time_base), text))
            self._stream.discard = av.stream.Discard.default
        return Telemetry(cues, self.frame_size)


def convert_frame(frame: av.VideoFrame, max_side: int | None = None) -> ImageArray:
    """Return `frame` as it is displayed, (height, width, 3) uint8 RGB, downscaled to `max_side` pixels."""
    height, width = compute_downscaled_shape((frame.height, frame.width), max_side)
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    with suppress(ValueError):  # A corrupt display matrix has no angle.
        pixels = np.rot90(pixels, round(frame.rotation / 90))
    return np.ascontiguousarray(pixels)
