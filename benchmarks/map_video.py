"""Measure `overflight map` on simulated videos: its building counts, its placement, and its time for 4K.

    python benchmarks/map_video.py DATA [--parts towns sheffield speed] [--minutes 10]

DATA holds `towns` and `flights/sheffield`.

- towns: a video over each real orthophoto, against the same orthophoto mapped as a mosaic.
- sheffield: the flight's real photos as the frames of a video with positions only, against the photos.
- speed: 4K at 30 frames per second over real imagery. Rendering it takes longer than mapping it, so keep it with
  --video. Only its key frames, one per second, show new ground. Ten minutes take about 1.5 GB of disk.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS

from measuring import measure_command
from overflight import map_imagery
from overflight.core.arrays import ImageArray
from overflight.core.files import read_json
from overflight.data.camera_tags import read_camera_tags
from overflight.data.crs import WGS84, LocalProjection, reproject_geometry
from overflight.data.images import read_photo
from overflight.data.situation_reader import SituationReader
from overflight.demo.video import VideoPlan, encode_video, format_cues, write_subtitles, write_video_flight

UTM_CRS, ORIGIN = CRS.from_epsg(32615), Affine.translation(500_000, 3_300_000)
ORTHOPHOTO_NAMES = "kampala1", "nairobi1", "zanzibar0"
FRAME_RATE, SPEED_M_PER_S, ALTITUDE_M, LINE_DURATION_S, TURN_DURATION_S = 30, 8, 55, 55, 5


def read_orthophoto(path: Path) -> tuple[ImageArray, Affine]:
    """Return the pixels of the raster at `path`, and a geotransform in `UTM_CRS` with its true pixel size."""
    with rasterio.open(path) as raster:
        pixel_m = max(LocalProjection(raster).pixel_size_m)
        return np.dstack([*raster.read([1, 2, 3])]), ORIGIN @ Affine.scale(pixel_m, -pixel_m)


def count_buildings(input_path: Path, output_directory: Path) -> tuple[int, dict[str, int]]:
    """Map `input_path`, and return its building count and its counts of placed and other inputs."""
    map_imagery(input_path, output_directory)
    totals = read_json(output_directory / "situation.json")
    return totals["counts"]["buildings"], totals["inputs"]


def compare_towns(data_directory: Path, scratch_directory: Path, names: list[str]) -> None:
    """Print the building counts of a video over each orthophoto in `names`, and of the orthophoto itself."""
    for name in names:
        path, video_path = data_directory / f"towns/{name}.tif", scratch_directory / f"{name}.mp4"
        write_video_flight(video_path, *read_orthophoto(path), UTM_CRS, VideoPlan(width_px=1024))
        expected_count, _ = count_buildings(path, scratch_directory / f"{name} mosaic")
        count, inputs = count_buildings(video_path, scratch_directory / f"{name} video")
        print(f"{name}: {count} buildings in the video, {expected_count} in the mosaic; frames {inputs}", flush=True)


def compare_sheffield(data_directory: Path, scratch_directory: Path) -> None:
    """Print how far the frames of a video of Sheffield's photos lie from the photos, which have camera angles."""
    photo_directory, video_path = data_directory / "flights/sheffield/images", scratch_directory / "sheffield.mp4"
    paths = sorted(photo_directory.iterdir())
    encode_video(video_path, map(read_photo, paths), 1, g="10")
    positions = [read_camera_tags(path).position or (0, 0) for path in paths]
    cues = [f"[latitude: {latitude:.6f}] [longitude: {longitude:.6f}]" for latitude, longitude in positions]
    write_subtitles(video_path.with_suffix(".SRT"), cues, 1)
    corners = {}
    for input_path in (photo_directory, video_path):
        output_directory = scratch_directory / f"{input_path.stem} result"
        print(f"Sheffield, {input_path.name}: buildings and inputs", count_buildings(input_path, output_directory))
        for row in SituationReader(output_directory).read_rows("coverage", ["image", "geom"]):
            corners[row["image"]] = shapely.get_coordinates(
                reproject_geometry(row["geom"], WGS84, CRS.from_epsg(32617))
            )
    errors = [
        np.linalg.norm(corners[frame_name] - corners[path.name], axis=1).max()
        for index, path in enumerate(paths)
        if (frame_name := f"{video_path.name}@00:{index // 60:02}:{index % 60:02}.000") in corners
    ]
    print(f"Worst corner of a frame against its photo: median {np.median(errors):.1f} m, maximum {max(errors):.1f} m")


def write_4k_video(path: Path, data_directory: Path, duration_s: int) -> None:
    """Write a video of `duration_s` along parallel lines over a mirrored repetition of a real orthophoto."""
    orthophoto, transform = read_orthophoto(data_directory / "towns/zanzibar0.tif")
    line_indices, line_times_s = np.divmod(np.arange(duration_s), LINE_DURATION_S + TURN_DURATION_S)
    along_s = np.minimum(line_times_s, LINE_DURATION_S)
    across_s = TURN_DURATION_S * line_indices + line_times_s - along_s
    offsets_m = SPEED_M_PER_S * np.column_stack(
        [across_s, np.where(line_indices % 2, LINE_DURATION_S - along_s, along_s)]
    )
    scale = ALTITUDE_M / 0.693 / 3840 / transform.a
    noise = np.random.default_rng(0).integers(0, 10, (2160, 3840, 1), np.uint8).repeat(3, axis=2)

    def render_frames() -> Iterator[ImageArray]:
        for east_m, north_m in offsets_m:
            matrix = np.array([[scale, 0, east_m / transform.a], [0, scale, -north_m / transform.a]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            frame = cv2.warpAffine(orthophoto, matrix, (3840, 2160), flags=flags, borderMode=cv2.BORDER_REFLECT)
            yield from [cv2.add(frame, noise)] * FRAME_RATE

    encode_video(path, render_frames(), FRAME_RATE, crf="23")
    points = reproject_geometry(shapely.points(offsets_m + np.array(ORIGIN @ (0, 0))), UTM_CRS, WGS84)
    positions = shapely.get_coordinates(points)[:, ::-1].repeat(FRAME_RATE, axis=0)
    write_subtitles(path.with_suffix(".SRT"), format_cues(positions, ALTITUDE_M, FRAME_RATE), FRAME_RATE)


def main() -> None:
    """Run the selected parts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", default=["towns", "sheffield", "speed"])
    parser.add_argument("--towns", nargs="+", default=ORTHOPHOTO_NAMES)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--video", type=Path, help="the 4K video, which is written if it does not exist")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        if "towns" in options.parts:
            compare_towns(options.data, directory, options.towns)
        if "sheffield" in options.parts:
            compare_sheffield(options.data, directory)
        if "speed" in options.parts:
            if not (video_path := options.video or directory / "4k.mp4").exists():
                write_4k_video(video_path, options.data, round(60 * options.minutes))
            start = time.perf_counter()
            cpu_seconds, gigabytes = measure_command("map", video_path, "--out", directory / "4k result")
            print(
                f"4K video of {video_path.stat().st_size / 1e9:.2f} GB: {time.perf_counter() - start:.0f} s, "
                f"{cpu_seconds:.0f} core-seconds, {gigabytes:.2f} GB of memory; "
                f"frames {read_json(directory / '4k result/situation.json')['inputs']}"
            )


if __name__ == "__main__":
    main()
