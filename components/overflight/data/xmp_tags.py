"""The position and pose in a photo's XMP, in the conventions of DJI, Autel, Parrot, Skydio and Pix4D."""

import math
import re
from contextlib import suppress
from fractions import Fraction

_NUMBER_PATTERN = re.compile(r"""\b(?:([\w-]+):)?(\w+)(?:\s*=\s*["']|>)\s*([-+]?\d[\d./]*)""")
_EXIF_COORDINATE_PATTERN = re.compile(r"""exif:GPSL(?:at|ong)itude(?:\s*=\s*["']|>)\s*([\d.,]+)([NSEW])""")
_SKYDIO_POSE_PATTERN = re.compile(
    r"<[\w-]+:CameraOrientationNED\b(.{0,800}?)(?:/>|</[\w-]+:CameraOrientationNED)", re.DOTALL
)
_NON_RECTILINEAR_PATTERN = re.compile(
    r"""(?:Camera:ModelType|GPano:ProjectionType)(?:\s*=\s*["']|>)\s*(?:fisheye|spherical|equirect|cylindrical)""",
    re.IGNORECASE,
)
_ANGLE_NAMES = ("Yaw", "Pitch", "Roll")
_MIN_PIX4D_PITCH = -60
"""In degrees. A camera does not look this far backwards, so a lower `Camera:Pitch` is counted from the horizon."""
_AUTEL_AMBIGUOUS_PITCH = 5
"""Within this many degrees of 0, Autel's `Camera:Pitch` is the horizon or the nadir, depending on the firmware."""

Pose = dict[str, float | None]
"""`yaw`, `pitch` and `roll`, as defined in `CameraTags`."""


def parse_xmp_numbers(xmp: str) -> dict[str, float]:
    """Return the numeric attributes and elements of `xmp`, keyed by name with and without its prefix."""
    numbers = {}
    for prefix, name, value in _NUMBER_PATTERN.findall(xmp):
        with suppress(ArithmeticError, ValueError):
            numbers[name] = numbers[f"{prefix}:{name}"] = float(Fraction(value))
    return numbers


def parse_xmp_position(xmp: str, numbers: dict[str, float]) -> tuple[float, float]:
    """Return the latitude and longitude in `xmp`, whose `numbers` come from `parse_xmp_numbers`.

    Raises:
        KeyError: `xmp` has no position.
    """
    degrees: dict[str, float] = {
        "latitude" if hemisphere in "NS" else "longitude": (-1 if hemisphere in "SW" else 1)
        * sum(float(part) / 60**index for index, part in enumerate(value.split(",")))
        for value, hemisphere in _EXIF_COORDINATE_PATTERN.findall(xmp)
    }
    for name, value in numbers.items():
        # Some DJI models spell it "Longtitude".
        if match := re.fullmatch(r"drone[\w-]*:(?:Gps)?(Latitude|Longt?itude)", name):
            degrees["latitude" if match[1] == "Latitude" else "longitude"] = value
    return degrees["latitude"], degrees["longitude"]


def is_rectilinear(xmp: str) -> bool:
    """Return False if `xmp` declares a fisheye lens or a stitched panorama."""
    return not _NON_RECTILINEAR_PATTERN.search(xmp)


def parse_xmp_pose(xmp: str, numbers: dict[str, float], make: str) -> Pose:
    """Return the camera angles in `xmp`, with `numbers` from `parse_xmp_numbers`. `make` is in lower case."""
    skydio = parse_xmp_numbers("".join(_SKYDIO_POSE_PATTERN.findall(xmp)[:1]))
    pose: Pose = {}
    for angle in _ANGLE_NAMES:
        candidates = numbers.get(f"Gimbal{angle}Degree"), numbers.get(f"Camera{angle}Degree"), skydio.get(angle)
        pose[angle.lower()] = next((value for value in candidates if value is not None), None)
    yaw, pitch, roll = (numbers.get(f"Camera:{angle}") for angle in _ANGLE_NAMES)
    yaw = yaw if pose["yaw"] is None else pose["yaw"]
    is_autel = "autel" in make
    if pose["pitch"] is not None or pitch is None or (is_autel and abs(pitch) <= _AUTEL_AMBIGUOUS_PITCH):
        return pose | {"yaw": yaw}
    if pitch < (0 if is_autel else _MIN_PIX4D_PITCH):
        return {"yaw": yaw, "pitch": pitch, "roll": roll}
    return convert_pix4d_angles(yaw, pitch, (roll or 0) * (-1 if "sensefly" in make else 1))


def convert_pix4d_angles(yaw: float | None, pitch: float, roll: float) -> Pose:
    """Convert the attitude of an aircraft with a fixed nadir camera, in degrees, to the angles of `CameraTags`.

    `pitch` is counted from straight down. `roll` is about the flight axis, and not about the optical axis.
    """
    pitch, roll = math.radians(pitch), math.radians(roll)
    bearing = math.atan2(-math.sin(roll), math.sin(pitch) * math.cos(roll))
    return {
        "yaw": None if yaw is None else yaw + math.degrees(bearing),
        "pitch": -math.degrees(math.asin(math.cos(pitch) * math.cos(roll))),
        "roll": math.degrees(math.atan2(math.cos(pitch) * math.sin(roll), math.sin(pitch))),
    }
