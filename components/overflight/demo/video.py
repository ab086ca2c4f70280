"""A simulated drone video over an orthophoto, with subtitles in the dialect of a DJI Mavic 3."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain, pairwise
from pathlib import Path

import av
import numpy as np
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from overflight.core.arrays import Array, ImageArray
from overflight.core.files import write_file_atomically, write_text
from overflight.core.progress import create_progress_bar
from overflight.data.crs import WGS84, reproject_geometry
from overflight.demo.flight import RELATIVE_FOCAL_LENGTH, START_TIME, render_view
from overflight.photogrammetry.camera import Camera, create_rotation_matrix


@dataclass(frozen=True)
class VideoPlan:
    """Flight lines that alternate between northward and southward. The drone moves sideways between them."""

    altitude_m: float = 55
    width_px: int = 768
    """The width of a frame, whose aspect ratio is 16:9."""
    side_overlap: float = 0.5
    speed: float = 10
    """In metres per second."""
    frame_rate: int = 3
    pitch: float = -90
    gps_error_m: float = 1
    """The standard deviation of noise that is sampled once a second."""


def write_video_flight(
    path: Path, orthophoto: ImageArray, transform: Affine, crs: CRS, plan: VideoPlan, seed: int = 0
) -> list[Camera]:
    """Write to `path` the video of `plan` over `orthophoto`, and its `.SRT` file. Return each frame's true camera.

    `transform` must be north-up, and `crs` a projection in true metres. The subtitles have no camera angles.
    """
    size = plan.width_px, plan.width_px * 9 // 32 * 2
    half_size = np.array(size) / (2 * plan.width_px * RELATIVE_FOCAL_LENGTH)
    half_footprint_m = plan.altitude_m * half_size
    (west, south), (east, north) = np.sort(
        [transform @ (0, 0), transform @ orthophoto.shape[1::-1]], axis=0
    ) + np.array([half_footprint_m, -half_footprint_m])
    line_count = int(np.ceil(max(0, east - west) / (2 * half_footprint_m[0] * (1 - plan.side_overlap)))) + 1
    waypoints = [
        np.array([easting, northing])
        for line, easting in enumerate(np.linspace(west, east, line_count))
        for northing in ((north, south) if line % 2 else (south, north))
    ]
    rotation = create_rotation_matrix(0, plan.pitch, 0)
    legs = (
        np.linspace(
            start, end, int(np.ceil(np.linalg.norm(end - start) / plan.speed * plan.frame_rate)), endpoint=False
        )
        for start, end in pairwise(waypoints)
    )
    positions = np.vstack([*legs, waypoints[-1]])
    cameras = [Camera(np.append(position, plan.altitude_m), rotation, half_size) for position in positions]
    noise = np.random.default_rng(seed).normal(0, plan.gps_error_m, (len(positions) // plan.frame_rate + 1, 2))
    gps_points = shapely.points(positions + noise.repeat(plan.frame_rate, axis=0)[: len(positions)])
    coordinates = shapely.get_coordinates(reproject_geometry(gps_points, crs, WGS84))
    with create_progress_bar("Simulating a video", len(cameras), iterable=cameras) as progress:
        encode_video(path, (render_view(camera, size, orthophoto, transform) for camera in progress), plan.frame_rate)
    write_subtitles(
        path.with_suffix(".SRT"), format_cues(coordinates[:, ::-1], plan.altitude_m, plan.frame_rate), plan.frame_rate
    )
    return cameras


def encode_video(path: Path, frames: Iterable[ImageArray], frame_rate: int, **encoder_options: str) -> None:
    """Write the RGB `frames` to `path` as H.264 with a key frame every second, unless `encoder_options` differ."""
    frame_iterator = iter(frames)
    first_frame = next(frame_iterator)
    options = {"preset": "ultrafast", "crf": "18", "g": str(frame_rate)} | encoder_options
    with write_file_atomically(path) as temporary_path, av.open(str(temporary_path), "w", format="mp4") as container:
        stream = container.add_stream("h264", frame_rate, options)
        stream.codec_context.height, stream.codec_context.width = first_frame.shape[:2]
        previous_pixels = None
        for index, pixels in enumerate(chain([first_frame], frame_iterator)):
            if pixels is not previous_pixels:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(format="yuv420p")
            frame.pts, previous_pixels = index, pixels
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def format_cues(positions: Array, height_m: float, cue_rate: float) -> list[str]:
    """Return a cue's text for each of `positions`, (cues, 2) latitude and longitude, at `cue_rate` per second."""
    return [
        f"{(START_TIME + timedelta(seconds=index / cue_rate)).isoformat(' ', 'milliseconds')}\n"
        f"[latitude: {latitude:.6f}] [longitude: {longitude:.6f}] [rel_alt: {height_m:.3f}]"
        for index, (latitude, longitude) in enumerate(positions)
    ]


def write_subtitles(path: Path, texts: Sequence[str], cue_rate: float) -> None:
    """Write `texts` to `path` as consecutive SubRip cues, at `cue_rate` per second."""
    times = [
        (START_TIME.min + timedelta(seconds=index / cue_rate)).time().isoformat("milliseconds").replace(".", ",")
        for index in range(len(texts) + 1)
    ]
    write_text(
        path,
        "".join(f"{index + 1}\n{times[index]} --> {times[index + 1]}\n{text}\n\n" for index, text in enumerate(texts)),
    )
