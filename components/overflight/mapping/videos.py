"""Replacement of each video input by its selected frames, which the output directory caches as tagged photos."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from overflight import __version__
from overflight.core.errors import InputError
from overflight.core.files import get_file_signature, hash_values, write_directory_atomically
from overflight.data.camera_tags import has_thermal_metadata
from overflight.data.images import ThermalFrameError
from overflight.data.paths import find_subtitle_file
from overflight.data.sources import ImageSource
from overflight.mapping.inputs import FrameOrigin, InputFile
from overflight.mapping.output import ResultStore
from overflight.mapping.summary import Status

log = logging.getLogger(__name__)

NO_VIDEO_POSITION = (
    "its video has no GPS position at that time. Record with video subtitles on, and keep the .SRT file with the video"
)
_FRAME_CACHE, _INDEX_FILENAME = "frames", "index.json"


def expand_videos(inputs: Sequence[InputFile], store: ResultStore) -> list[InputFile]:
    """Return `inputs` with each video replaced by its frames, and by a failed input if a part of it is unusable."""
    return [
        expanded_input
        for input_file in inputs
        for expanded_input in (_expand_video(input_file, store) if input_file.is_video else [input_file])
    ]


def _expand_video(video: InputFile, store: ResultStore) -> Iterator[InputFile]:
    # FFmpeg and GDAL are slow to load, and most inputs are photos.
    from overflight.photogrammetry.video_frames import (
        ExtractedVideo,
        extract_frames,
        format_video_time,
        get_frame_filename,
    )

    if has_thermal_metadata(video.path):
        yield replace(video, rejection=(Status.SKIPPED, str(ThermalFrameError())))
        return
    try:
        video_id = video.hash_content()
        signatures = [get_file_signature(path) for path in (video.path, find_subtitle_file(video.path)) if path]
        directory = store.state_directory / _FRAME_CACHE / video_id[:24] / hash_values(__version__, signatures)[:24]
        if not directory.exists():
            with write_directory_atomically(directory) as temporary_directory:
                extracted = extract_frames(video.path, video_id[:24], temporary_directory)
                (temporary_directory / _INDEX_FILENAME).write_text(extracted.model_dump_json(), "utf-8")
    except InputError as error:
        yield replace(video, rejection=(Status.FAILED, str(error)))
        return
    extracted = ExtractedVideo.model_validate_json((directory / _INDEX_FILENAME).read_bytes())
    if extracted.errors:
        yield replace(video, rejection=(Status.FAILED, " Also, ".join(extracted.errors)))
    elif not extracted.has_positions:
        log.warning(
            "%s has no GPS positions in an .SRT file or a subtitle track, so its frames are mapped one by one and are "
            "not on the map. Record with video subtitles on, and keep the .SRT file beside the video.",
            video.display_name,
        )
    origin = FrameOrigin(video.source, video_id, is_complete=extracted.has_positions and not extracted.errors)
    for time_s in extracted.frame_times_s:
        path = directory / get_frame_filename(time_s)
        yield replace(
            video,
            image=ImageSource(path, video.image.options),
            display_name=f"{video.display_name}@{format_video_time(time_s)}",
            name=f"{video.name}/{path.stem}",
            origin=origin,
        )


def remove_unused_frames(inputs: Sequence[InputFile], store: ResultStore) -> None:
    """Delete the cached frames of videos that `store` has no record of, and older frames of the videos in `inputs`."""
    used_directories = {input_file.path.parent for input_file in inputs if input_file.origin}
    directories: list[Path] = list(store.state_directory.glob(f"{_FRAME_CACHE}/*/*"))
    retained_ids = {record.video_id[:24] for record in store.read_records()} if directories else set()
    retained_ids -= {directory.parent.name for directory in used_directories}
    for directory in set(directories) - used_directories:
        if directory.parent.name not in retained_ids:
            shutil.rmtree(directory)
