"""A simulated drone flight over an orthophoto, with GPS and compass noise."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import ExifTags, Image
from rasterio import Affine
from rasterio.crs import CRS

from overflight.core.arrays import Array, ImageArray
from overflight.core.files import write_file_atomically
from overflight.core.progress import map_with_progress
from overflight.data.camera_tags import CameraTags
from overflight.data.crs import WGS84, reproject_geometry
from overflight.photogrammetry.camera import Camera, create_rotation_matrix, get_frame_corners

_FOCAL_MM = 24
RELATIVE_FOCAL_LENGTH = _FOCAL_MM / 34.616
"""The focal length as a multiple of the longer side of a 4:3 frame."""
START_TIME = datetime(2026, 6, 1, 10)
_XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/" {}/></rdf:RDF></x:xmpmeta>"""


@dataclass(frozen=True)
class FlightPlan:
    """Flight lines that alternate between northward and southward, with a nadir camera."""

    altitude_m: float = 55
    width_px: int = 800
    """The width of a photo. Its height is three quarters of that."""
    overlap: float = 0.7
    gps_error_m: float = 2
    compass_error_degrees: float = 5
    """Both errors are standard deviations of noise that is sampled for each photo."""
    max_noise: int = 0
    """The maximum sensor noise, in grey levels."""


def write_flight(
    output_directory: Path, orthophoto: ImageArray, transform: Affine, crs: CRS, plan: FlightPlan, seed: int = 0
) -> dict[str, Camera]:
    """Write to `output_directory` the photos of `plan`, which cover `orthophoto` and stay within it.

    `transform` must be north-up, and `crs` a projection in true metres. Return the true cameras by file name.
    """
    rng = np.random.default_rng(seed)
    half_size = np.array([0.5, 0.375]) / RELATIVE_FOCAL_LENGTH
    half_footprint_m = plan.altitude_m * half_size
    corners = np.sort([transform @ (0, 0), transform @ orthophoto.shape[1::-1]], axis=0) + np.array(
        [half_footprint_m, -half_footprint_m]
    )
    counts = np.ceil(np.ptp(corners, axis=0) / (2 * half_footprint_m * (1 - plan.overlap))).astype(int) + 1
    eastings, northings = (np.linspace(low, high, count) for low, high, count in zip(*corners, counts, strict=True))
    shots = []
    for index, (line, step) in enumerate(product(range(len(eastings)), range(len(northings)))):
        yaw = 180 * (line % 2)
        position = np.array([eastings[line], northings[-1 - step if yaw else step]])
        gps_position = shapely.Point(position + rng.normal(0, plan.gps_error_m, 2))
        ((longitude, latitude),) = reproject_geometry(gps_position, crs, WGS84).coords
        tags = CameraTags(
            position=(latitude, longitude),
            height=plan.altitude_m + rng.normal(0, 0.3),
            yaw=yaw + rng.normal(0, plan.compass_error_degrees),
            pitch=-90,
            time=START_TIME + timedelta(seconds=3 * index),
        )
        shots.append(
            (
                f"DJI_{index:04}.JPG",
                Camera(np.append(position, plan.altitude_m), create_rotation_matrix(yaw, -90, 0), half_size),
                tags,
            )
        )
    size = plan.width_px, plan.width_px * 3 // 4
    noise = rng.integers(0, plan.max_noise + 1, (*size[::-1], 1), np.uint8).repeat(3, axis=2)

    def write_photo(shot: tuple[str, Camera, CameraTags]) -> None:
        name, camera, tags = shot
        save_drone_photo(
            output_directory / name, cv2.add(render_view(camera, size, orthophoto, transform), noise), tags
        )

    map_with_progress(write_photo, shots, "Simulating a flight")
    return {name: camera for name, camera, _ in shots}


def render_view(camera: Camera, size: tuple[int, int], orthophoto: ImageArray, transform: Affine) -> ImageArray:
    """Return the view of `camera`, of `size` (width, height), over `orthophoto` with the geotransform `transform`."""
    source_corners = np.column_stack(~transform @ (*camera.footprint.T,))
    target_corners = (get_frame_corners(np.ones(2)) + 1) / 2 * size
    matrix = cv2.getPerspectiveTransform(
        *((points - 0.5).astype(np.float32) for points in (source_corners, target_corners))
    )
    return cv2.warpPerspective(orthophoto, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def save_drone_photo(path: Path, pixels: Array, tags: CameraTags) -> None:
    """Write `pixels` to `path` as a JPEG with a 24 mm focal length, and `tags` in DJI's EXIF and XMP fields."""
    exif = Image.Exif()
    exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
    exif_ifd[ExifTags.Base.FocalLengthIn35mmFilm] = _FOCAL_MM
    if tags.time:
        exif_ifd[ExifTags.Base.DateTimeOriginal] = f"{tags.time:%Y:%m:%d %H:%M:%S}"
    gps_ifd = exif.get_ifd(ExifTags.IFD.GPSInfo)
    for degrees, signs, tag in zip(tags.position or (), ("NS", "EW"), (1, 3), strict=False):
        minutes, seconds = divmod(abs(degrees) * 3600, 60)
        gps_ifd[tag], gps_ifd[tag + 1] = signs[degrees < 0], (*divmod(minutes, 60), round(seconds, 4))
    pose = {"RelativeAltitude": tags.height, "GimbalYawDegree": tags.yaw, "GimbalPitchDegree": tags.pitch}
    xmp = _XMP_TEMPLATE.format(
        " ".join(f'drone-dji:{name}="{value:+.2f}"' for name, value in pose.items() if value is not None)
    )
    with write_file_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "JPEG", quality=90, exif=exif, xmp=xmp.encode())
