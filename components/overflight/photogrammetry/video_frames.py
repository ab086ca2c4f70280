"""Extraction of a video's selected frames as tagged JPEG files, which are then mapped like photos."""

from datetime import timedelta
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from overflight.core.errors import InputError
from overflight.core.progress import map_with_progress
from overflight.data.camera_tags import FRAME_TAGS_PREFIX
from overflight.data.telemetry import Telemetry
from overflight.data.video import convert_frame, open_video
from overflight.photogrammetry.frame_selection import Track, decode_candidates, select_frames

_CANDIDATES_PER_SECTION = 150
"""Sections are decoded in parallel. Their size is fixed, so that the result does not depend on the core count."""


class ExtractedVideo(BaseModel):
    """The outcome of `extract_frames`."""

    frame_times_s: list[float]
    errors: list[str]
    """The reasons why a part of the video, or its telemetry, could not be used."""
    has_positions: bool


def format_video_time(time_s: float) -> str:
    """Format `time_s` as HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(1000 * time_s), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def get_frame_filename(time_s: float) -> str:
    """Return the name of the file of the frame at `time_s`."""
    return format_video_time(time_s).replace(":", "-") + ".jpg"


def extract_frames(video_path: Path, video_id: str, output_directory: Path) -> ExtractedVideo:
    """Write the frames that cover the ground in `video_path` to `output_directory`, named by `get_frame_filename`.

    The frames are tagged with `video_id` as their camera.

    Raises:
        InputError: No frame can be decoded. The message omits `video_path`.
    """
    errors = []
    with open_video(video_path) as video:
        try:
            telemetry = video.read_telemetry()
        except InputError as error:
            telemetry = Telemetry([], video.frame_size)
            errors.append(f"its frames have no positions: {error}")
        track, creation_time = Track(video, telemetry), video.read_creation_time()
    if video.is_truncated:
        errors.append(
            f"the video is cut off after {video.times_s.max(initial=0):.0f} of {video.duration_s:.0f} s, and only that "
            "part was mapped. Copy it from the card again."
        )
    corrupt_indices: list[int] = []

    def extract_section(index_ranges: list[range]) -> list[float]:
        times_s = []
        with open_video(video_path) as reader:
            for candidate in select_frames(decode_candidates(reader, index_ranges, corrupt_indices), track):
                times_s.append(time_s := round(reader.get_frame_time(candidate.frame), 3))
                tags = telemetry.get_tags(time_s)
                tags.camera = f"video {video_id}"
                tags.time = tags.time or (creation_time and creation_time + timedelta(seconds=int(time_s)))
                Image.fromarray(convert_frame(candidate.frame)).save(
                    output_directory / get_frame_filename(time_s),
                    quality=92,
                    comment=FRAME_TAGS_PREFIX + tags.model_dump_json().encode(),
                )
        return times_s

    ranges = track.plan_candidates()
    sections = [ranges[start:][:_CANDIDATES_PER_SECTION] for start in range(0, len(ranges), _CANDIDATES_PER_SECTION)]
    section_times_s = map_with_progress(extract_section, sections, f"Choosing frames of {video_path.name}")
    if not any(section_times_s):
        raise InputError("the video is cut off, corrupt or blank: it has no usable frame. Copy it from the card again.")
    # The decoder cannot output the last frames before a cut, since they refer to missing ones.
    if corrupt_indices and not video.is_truncated:
        first_time = format_video_time(video.times_s[min(corrupt_indices)])
        errors.append(f"frames are corrupt, first at {first_time}, and were left out. Copy it from the card again.")
    frame_times_s = np.unique(np.concatenate(section_times_s)).tolist()
    return ExtractedVideo(frame_times_s=frame_times_s, errors=errors, has_positions=telemetry.has_positions)
