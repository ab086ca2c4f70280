"""Camera metadata of a photo: its position, its pose, and the kind of its sensor."""

import math
import re
import struct
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from pydantic import BaseModel

from overflight.data.geo_file import read_geo_entry
from overflight.data.xmp_tags import is_rectilinear, parse_xmp_numbers, parse_xmp_pose, parse_xmp_position

_TAG_PARSE_ERRORS = (ArithmeticError, AttributeError, LookupError, OSError, SyntaxError, TypeError, ValueError)
_THERMAL_NAME_PATTERN = re.compile(r"DJI_.*_(T|R|THRM|THERMAL)|IRX_\d+.*", re.IGNORECASE)
"""The filenames that DJI and Autel use for thermal frames."""
_THERMAL_TAG_PATTERN = re.compile(
    r"InfraredCamera|\bLWIR\b|\b(White|Black) ?Hot\b|\bIron ?(Red|bow)\b|\b(Boson|Lepton|Vue Pro|Tau 2)\b",
    re.IGNORECASE,
)
_MULTISPECTRAL_NAME_PATTERN = re.compile(r"DJI_.*_(F|MS_(G|R|RE|NIR))", re.IGNORECASE)
"""The filenames that DJI uses for a false-colour vegetation index, and for single bands."""
THERMAL_SHAPES = frozenset({(120, 160), (240, 320), (256, 320), (256, 336), (288, 384), (512, 640), (1024, 1280)})
"""The (height, width) of common thermal sensors, in pixels."""
DEFAULT_FOCAL = 0.69
"""24 mm on 35 mm film, relative to the longer side. It is the first estimate if the tags have no focal length."""
MIN_HEIGHT_M = 10
"""Heights are relative to the take-off point, so a lower one is unreliable as a height above ground."""
_MAX_TILT_DEGREES = 35
_FULL_FRAME_DIAGONAL_MM = 43.27
_SENSOR_DIAGONALS_MM = (7.7, 8.0, 9.5, 12.0, 15.86, 21.64, 28.2)
"""Of the formats 1/2.3, 1/2, 1/1.7, 1/1.3 and 1 inch, Four Thirds and APS-C."""
_WIDE_LENS_RANGE_MM = 21.5, 30
"""The 35 mm equivalents of the main cameras of drones that have a digital zoom."""
_MIN_SENSOR_DIAGONAL_MM = 7
FRAME_TAGS_PREFIX = b"overflight-tags:"
"""Starts the JPEG comment of a frame that was extracted from a video. `CameraTags` follows as JSON."""
_DJI_CAMERA_ANGLES = {9: "Pitch", 10: "Yaw", 11: "Roll"}
_TIFF_FLOAT = 11
_MM_PER_UNIT = {2: 25.4, 3: 10, 4: 1}


class CameraTags(BaseModel):
    """The metadata of one photo. A field is None if its tag is missing or corrupt."""

    position: tuple[float, float] | None = None
    """Latitude and longitude in degrees."""
    height: float | None = None
    """Metres above the take-off point, or above the ground."""
    yaw: float | None = None
    """Degrees clockwise from north."""
    pitch: float | None = None
    """Degrees above the horizon, so that -90 is straight down."""
    roll: float | None = None
    focal: float | None = None
    """The focal length, as a multiple of the frame's longer side."""
    time: datetime | None = None
    """The capture time by the camera's clock."""
    flight_yaw: float | None = None
    """The aircraft's heading, in degrees clockwise from north."""
    altitude: float | None = None
    """The GPS or barometric altitude in metres. Its datum varies, and it may be tens of metres off."""
    camera: str | None = None
    """The make and model, or the name of the video."""
    orientation: int = 1
    """The EXIF orientation, if the angles describe the stored pixels and not the displayed image."""
    rectilinear: bool = True
    """False for a fisheye lens or a stitched panorama."""
    video_time_s: float | None = None
    """The time of a frame in its video. A video may be cropped from the sensor, so that `focal` is approximate."""

    @property
    def ground_extent_m(self) -> float | None:
        """The ground distance along the frame's longer side. None if unknown, or if the photo is oblique."""
        tilt = abs(90 + (-90 if self.pitch is None else self.pitch))
        focal = self.focal or (self.video_time_s is not None and DEFAULT_FOCAL)
        if not focal or (self.height or 0) < MIN_HEIGHT_M or tilt > _MAX_TILT_DEGREES:
            return None
        return (self.height or 0) / math.cos(math.radians(tilt)) / focal


def read_camera_tags(path: Path) -> CameraTags:
    """Read the EXIF, XMP and DJI MakerNote tags of the photo at `path`, and its line of `geo.txt`.

    Corrupt tags are skipped individually.

    Raises:
        InputError: The photo's line in `geo.txt` is invalid.
    """
    fields: dict[str, Any] = {}
    with suppress(*_TAG_PARSE_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        if image.format == "JPEG" and (comment := image.info.get("comment", b"")).startswith(FRAME_TAGS_PREFIX):
            return CameraTags.model_validate_json(comment.removeprefix(FRAME_TAGS_PREFIX))
        # Pillow would decode a whole PNG to find tags after the pixel data.
        if image.format != "PNG" or re.search(rb"eXIf|Raw profile type exif", path.read_bytes()):
            fields = _parse_image_tags(image)
    orientation = fields.pop("orientation", 1)
    if "pitch" not in (fields := fields | read_geo_entry(path)) and "flight_yaw" not in fields:
        orientation = 1  # A phone's heading describes the displayed image.
    return CameraTags(**fields, orientation=orientation)


def _parse_image_tags(image: Image.Image) -> dict[str, Any]:
    """Return the fields of `CameraTags` that the tags of `image` determine."""
    exif = image.getexif()
    gps = {ExifTags.GPSTAGS.get(key): value for key, value in exif.get_ifd(ExifTags.IFD.GPSInfo).items()}
    exif_tags = {ExifTags.TAGS.get(key): value for key, value in exif.get_ifd(ExifTags.IFD.Exif).items()}
    make, model = (str(exif.get(tag, "")).strip("\0 ") for tag in (ExifTags.Base.Make, ExifTags.Base.Model))
    xmp = _decode_xmp(image)
    numbers = parse_xmp_numbers(xmp)
    # Several DJI models write the status "void" with a valid position.
    has_fix = gps.get("GPSStatus") != "V" or make.lower() in ("dji", "hasselblad") or "drone-dji" in xmp
    fields: dict[str, Any] = {}
    # Later parsers override earlier ones.
    for parse_tags in (
        lambda: {"camera": f"{make} {model}".strip() or None, "rectilinear": is_rectilinear(xmp)},
        lambda: {"orientation": range(1, 9).index(exif[ExifTags.Base.Orientation]) + 1},
        lambda: {"position": validate_position(*parse_xmp_position(xmp, numbers)) if has_fix else None},
        lambda: {"position": validate_position(*_parse_gps_position(gps)) if has_fix else None},
        lambda: {"altitude": float(gps["GPSAltitude"]) * (-1 if gps.get("GPSAltitudeRef") in (1, b"\1") else 1)},
        lambda: {"altitude": numbers.get("AbsoluteAltitude")},
        lambda: {"height": numbers.get("RelativeAltitude", numbers.get("AboveGroundAltitude"))},
        lambda: {"yaw": float(gps["GPSImgDirection"])},
        lambda: dict.fromkeys(("yaw", "flight_yaw"), numbers.get("FlightYawDegree")),
        lambda: {"time": datetime.strptime(exif_tags["DateTimeOriginal"][:19], "%Y:%m:%d %H:%M:%S")},
        lambda: {"focal": _compute_focal_from_sensor(exif_tags, image.size)},
        lambda: {"focal": _compute_focal_from_35_mm(exif_tags, image.size)},
        lambda: _parse_maker_note_pose(exif_tags["MakerNote"]),
        lambda: parse_xmp_pose(xmp, numbers, make.lower()),
    ):
        with suppress(*_TAG_PARSE_ERRORS, struct.error):
            fields |= {
                name: value
                for name, value in parse_tags().items()
                if value is not None and (not isinstance(value, float) or math.isfinite(value))
            }
    return fields


def _decode_xmp(image: Image.Image) -> str:
    xmp = image.info.get("xmp")
    return xmp.decode("latin-1") if isinstance(xmp, bytes) else ""


def validate_position(latitude: float, longitude: float) -> tuple[float, float] | None:
    """Return `latitude` and `longitude`, or None if they are out of range, or the zeros that mean no GPS fix."""
    return (latitude, longitude) if (latitude or longitude) and abs(latitude) <= 90 and abs(longitude) <= 180 else None


def _parse_gps_position(gps: dict[Any, Any]) -> tuple[float, float]:
    degrees = []
    for name, signs in (("GPSLatitude", {"N": 1, "S": -1}), ("GPSLongitude", {"E": 1, "W": -1})):
        parts = np.array(gps[name], float).ravel()
        parts[1:] = np.nan_to_num(parts[1:])  # Some cameras write decimal minutes, and 0/0 for the seconds.
        degrees.append(signs[gps[f"{name}Ref"][0].upper()] * float(parts @ 60.0 ** -np.arange(len(parts))))
    return degrees[0], degrees[1]


def _get_digital_zoom(exif_tags: dict[Any, Any]) -> float:
    zoom = float(exif_tags.get("DigitalZoomRatio", 1))
    return zoom if zoom > 1 else 1  # Cameras write 0 or 0/0 for no zoom.


def includes_digital_zoom(equivalent_mm: float, zoom: float, focal_mm: float = 0) -> bool:
    """Return True if the 35 mm equivalent `equivalent_mm` already includes the digital `zoom`. Cameras differ.

    It does if the lens without the zoom is a common wide lens. For a longer lens, it does unless the true focal length
    `focal_mm` implies a plausible sensor size.
    """
    if equivalent_mm / zoom <= _WIDE_LENS_RANGE_MM[1]:
        return equivalent_mm / zoom >= _WIDE_LENS_RANGE_MM[0]
    return focal_mm * _FULL_FRAME_DIAGONAL_MM / equivalent_mm < _MIN_SENSOR_DIAGONAL_MM


def convert_equivalent_focal(equivalent_mm: float, size: tuple[int, int]) -> float:
    """Convert the 35 mm equivalent `equivalent_mm` to a multiple of the longer side of a frame of `size` pixels.

    The equivalence applies to the sensor's diagonal. A frame wider than 3:2 is assumed to be cropped from 4:3.
    """
    aspect = min(size) / max(size)
    return equivalent_mm / _FULL_FRAME_DIAGONAL_MM * math.hypot(1, 3 / 4 if aspect < 0.65 else aspect)


def _compute_focal_from_35_mm(exif_tags: dict[Any, Any], size: tuple[int, int]) -> float | None:
    """Return the focal length, relative to the longer side of `size`, from the 35 mm equivalent in `exif_tags`."""
    equivalent_mm, focal_mm = float(exif_tags["FocalLengthIn35mmFilm"]), float(exif_tags.get("FocalLength", 0))
    zoom = _get_digital_zoom(exif_tags)
    if includes_digital_zoom(equivalent_mm, zoom, focal_mm):
        equivalent_mm /= zoom
    # The tag holds whole millimetres. The true focal length on a standard sensor that rounds to it is more precise.
    candidates = (focal_mm * _FULL_FRAME_DIAGONAL_MM / sensor for sensor in _SENSOR_DIAGONALS_MM)
    equivalent_mm = min(
        (value for value in candidates if abs(value - equivalent_mm) <= 0.5),
        key=lambda value: abs(value - equivalent_mm),
        default=equivalent_mm,
    )
    return convert_equivalent_focal(equivalent_mm * zoom, size) if equivalent_mm > 0 else None


def _compute_focal_from_sensor(exif_tags: dict[Any, Any], size: tuple[int, int]) -> float | None:
    pixels_per_mm = (
        float(exif_tags["FocalPlaneXResolution"]) / _MM_PER_UNIT[exif_tags.get("FocalPlaneResolutionUnit", 2)]
    )
    longer_side_px = max(exif_tags.get("ExifImageWidth", size[0]), exif_tags.get("ExifImageHeight", size[1]))
    focal_px = float(exif_tags["FocalLength"]) * pixels_per_mm * _get_digital_zoom(exif_tags)
    return max(0.0, float(focal_px / longer_side_px)) or None


def _parse_maker_note_pose(maker_note: bytes) -> dict[str, float]:
    """Return the camera angles in degrees from DJI's `maker_note`, which is a little-endian TIFF directory."""
    if maker_note[10:13] != b"DJI":
        return {}
    entries = struct.iter_unpack("<HHIf", maker_note[2 : 2 + 12 * struct.unpack_from("<H", maker_note)[0]])
    return {
        _DJI_CAMERA_ANGLES[tag].lower(): value
        for tag, field_type, _, value in entries
        if tag in _DJI_CAMERA_ANGLES and field_type == _TIFF_FLOAT
    }


def has_thermal_metadata(path: Path) -> bool:
    """Return True if the filename, EXIF or XMP of the photo at `path` indicates a thermal sensor."""
    if _THERMAL_NAME_PATTERN.fullmatch(path.stem):
        return True
    with suppress(*_TAG_PARSE_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        text = _decode_xmp(image)
        if image.format != "PNG" or "exif" in image.info:  # Pillow decodes a whole PNG to look for later tags.
            tags = image.getexif()
            for tag in (ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.ImageDescription):
                text += f" {tags.get(tag, '')}"
        # FLIR also makes colour cameras, so its name counts only with a thermal size or radiometric data.
        is_flir_thermal = "flir" in text.lower() and (
            image.size[::-1] in {*THERMAL_SHAPES, (480, 640)}
            or any(segment.startswith(b"FLIR\0") for _, segment in getattr(image, "applist", ()))
        )
        return is_flir_thermal or bool(_THERMAL_TAG_PATTERN.search(text))
    return False


def has_multispectral_name(path: Path) -> bool:
    """Return True if `path` is named as a false-colour or single-band companion of a colour photo."""
    stem, _, kind = path.stem.rpartition("_")
    return bool(_MULTISPECTRAL_NAME_PATTERN.fullmatch(path.stem)) or (
        kind == "F" and path.with_stem(f"{stem}_D").exists()
    )
