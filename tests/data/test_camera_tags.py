import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from overflight import InputError
from overflight.data.bands import RGB
from overflight.data.camera_tags import CameraTags, read_camera_tags
from overflight.data.images import ThermalFrameError, load_photo
from overflight.data.read_options import InputSpec
from overflight.photogrammetry.features import Features
from overflight.photogrammetry.pose_estimation import Frame, PoseFailure, estimate_camera_poses
from support.samples import EXIF_STORAGE_TRANSFORMS

NO_FEATURES = Features(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.uint8))
FLOOD_INPUT_SPEC = InputSpec(RGB, 64, 0.5, detects_floods=True)
NADIR_XMP = 'drone-dji:GimbalYawDegree="30" drone-dji:GimbalPitchDegree="-90"'
XMP_BY_MANUFACTURER = {
    "dji": '<rdf:Description drone-dji:RelativeAltitude="+61.50" drone-dji:GimbalYawDegree="-30.00" '
    'drone-dji:GimbalPitchDegree="-80.00" drone-dji:GimbalRollDegree="+1.00"/>',
    "autel": "<drone:RelativeAltitude>61.5</drone:RelativeAltitude><drone:GimbalYawDegree>-30</drone:GimbalYawDegree>"
    "<drone:GimbalPitchDegree>-80</drone:GimbalPitchDegree><drone:GimbalRollDegree>1</drone:GimbalRollDegree>",
    "older autel": '<rdf:Description Camera:AboveGroundAltitude="61.5" '
    'Camera:Yaw="-30" Camera:Pitch="-80" Camera:Roll="1"/>',
    "parrot": "<Camera:AboveGroundAltitude>123/2</Camera:AboveGroundAltitude>"
    "<drone-parrot:CameraYawDegree>-30.0</drone-parrot:CameraYawDegree>"
    "<drone-parrot:CameraPitchDegree>-80.0</drone-parrot:CameraPitchDegree>"
    "<drone-parrot:CameraRollDegree>1.0</drone-parrot:CameraRollDegree>",
    "skydio": '<drone-skydio:VehicleOrientationNED drone-skydio:Roll="7" drone-skydio:Pitch="7" drone-skydio:Yaw="7"/>'
    '<drone-skydio:CameraOrientationNED rdf:parseType="Resource"><drone-skydio:Roll>1</drone-skydio:Roll>'
    "<drone-skydio:Pitch>-80</drone-skydio:Pitch><drone-skydio:Yaw>-30</drone-skydio:Yaw>"
    '</drone-skydio:CameraOrientationNED><rdf:Description drone-skydio:RelativeAltitude="61.5"/>',
}


GPS_TAGS = {1: "N", 2: (29, 30, 0), 3: "W", 4: (95, 15, 0)}


def write_photo(path, xmp="", size=(40, 30), make="", orientation=1, gps=(), **exif_tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: make, ExifTags.Base.Orientation: orientation})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(gps)
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in exif_tags.items()})
    Image.new("RGB", size, (90, 120, 60)).save(path, exif=exif, xmp=xmp.encode())
    return path


def write_and_read_tags(tmp_path, xmp="", **options):
    return read_camera_tags(write_photo(tmp_path / "a.jpg", xmp, **options))


def estimate_single_pose(tmp_path, xmp, shape=(30, 40), **options):
    """Return the pose of a photo from 50 m with a 24 mm lens, on the central meridian of its UTM zone."""
    options = {"gps": GPS_TAGS | {4: (93, 0, 0)}, "FocalLengthIn35mmFilm": 24} | options
    tags = write_and_read_tags(tmp_path, f'<a Camera:AboveGroundAltitude="50" {xmp}/>', **options)
    return estimate_camera_poses([Frame(tags, shape, lambda: NO_FEATURES)])[0]


@pytest.mark.parametrize("manufacturer", XMP_BY_MANUFACTURER)
def test_read_camera_tags_xmp_pose_of_each_manufacturer(tmp_path, manufacturer):
    assert write_and_read_tags(tmp_path, XMP_BY_MANUFACTURER[manufacturer]) == CameraTags(
        height=61.5, yaw=-30, pitch=-80, roll=1
    )


def test_read_camera_tags_dji_maker_note_complete_and_truncated(tmp_path):
    angles = b"".join(struct.pack("<HHIf", tag, 11, 1, value) for tag, value in ((7, 5), (9, -75), (10, 92.5), (11, 0)))
    maker_note = struct.pack("<HHHI4s", 5, 1, 2, 4, b"DJI") + angles
    assert write_and_read_tags(tmp_path, MakerNote=maker_note) == CameraTags(yaw=92.5, pitch=-75, roll=0)
    assert write_and_read_tags(tmp_path, MakerNote=maker_note[:20], FocalLengthIn35mmFilm=24).model_dump(
        exclude_defaults=True
    ).keys() == {"focal"}


def test_read_camera_tags_focal_length_uses_full_sensor(tmp_path):
    full_sensor_focal = write_and_read_tags(tmp_path, FocalLengthIn35mmFilm=24).focal
    assert full_sensor_focal == pytest.approx(0.693, abs=0.001)
    assert write_and_read_tags(tmp_path, size=(48, 27), FocalLengthIn35mmFilm=24).focal == full_sensor_focal
    assert write_and_read_tags(tmp_path, FocalLengthIn35mmFilm=20, FocalLength=3.61).focal == pytest.approx(
        3.61 / 6.16, abs=0.001
    )
    assert (
        write_and_read_tags(tmp_path, FocalLength=8, FocalPlaneXResolution=40, FocalPlaneResolutionUnit=3).focal == 0.8
    )


def test_camera_tags_stored_by_previous_release_load():
    stored = '{"position":[29.5,-95.2],"height":55.0,"yaw":3.0,"pitch":-90.0,"roll":null,"focal":0.69,"time":null}'
    assert CameraTags.model_validate_json(stored) == CameraTags(
        position=(29.5, -95.2), height=55, yaw=3, pitch=-90, focal=0.69
    )


@pytest.mark.parametrize(
    "options",
    [
        {"xmp": '<a drone-dji:GpsLatitude="+29.5" drone-dji:GpsLongitude="-95.25"/>'},
        {"xmp": '<a drone-dji:GpsLatitude="+29.5" drone-dji:GpsLongtitude="-95.25"/>'},
        {"xmp": '<a drone-dji:Latitude="29.5" drone-dji:Longitude="-95.25"/>', "gps": GPS_TAGS | {2: (0,), 4: (0,)}},
        {"xmp": "<exif:GPSLatitude>29,30.0N</exif:GPSLatitude><exif:GPSLongitude>95,15,0W</exif:GPSLongitude>"},
        {"make": "DJI", "gps": GPS_TAGS | {9: "V"}},
    ],
)
def test_read_camera_tags_position_in_xmp_or_with_void_status(tmp_path, options):
    assert write_and_read_tags(tmp_path, **options).position == (29.5, -95.25)


def test_read_camera_tags_flight_yaw_replaces_missing_gimbal_yaw(tmp_path):
    assert write_and_read_tags(tmp_path, '<a drone-dji:FlightYawDegree="-75.5"/>').yaw == -75.5
    tags = write_and_read_tags(tmp_path, f'<a drone-dji:FlightYawDegree="5" {NADIR_XMP}/>')
    assert (tags.yaw, tags.flight_yaw) == (30, 5)


@pytest.mark.parametrize(
    "text",
    [
        "EPSG:4326\nb.jpg 1 1\na.jpg -93 0.0001 120\n",
        "\ufeffWGS84 UTM 15N\r\n# comment\r\nA.JPG\t500000\t11.053\t120 0 0 0 0.02 0.05\r\n",
        "+proj=utm +zone=15 +datum=WGS84\na.jpg 500000 11.053",
    ],
)
def test_read_camera_tags_geo_file_overrides_position(tmp_path, text):
    (tmp_path / "images").mkdir()
    (tmp_path / "geo.txt").write_text(text, "utf-8")
    tags = write_and_read_tags(tmp_path / "images", f"<a {NADIR_XMP}/>", gps=GPS_TAGS)
    assert tags.position == pytest.approx((0.0001, -93), abs=1e-7) and tags.yaw == 30


@pytest.mark.parametrize(
    ("text", "message"),
    [("name x y\na.jpg 1 2", "not a CRS"), ("EPSG:4326\na.jpg 1,5 2,5", "1,5"), ("EPSG:4326\na.jpg 29 -95", "before")],
)
def test_read_camera_tags_invalid_geo_file_raises(tmp_path, text, message):
    (tmp_path / "geo.txt").write_text(text)
    with pytest.raises(InputError, match=f"geo.txt.*{message}"):
        write_and_read_tags(tmp_path)


@pytest.mark.parametrize(
    ("equivalent_mm", "focal_mm", "expected_mm"),
    [(24, 0, 48), (48, 0, 48), (24, 4.49, 48.6), (48, 4.49, 48.6), (162, 29.9, 324), (324, 29.9, 324)],
)
def test_read_camera_tags_digital_zoom_applies_once(tmp_path, equivalent_mm, focal_mm, expected_mm):
    tags = write_and_read_tags(tmp_path, FocalLengthIn35mmFilm=equivalent_mm, FocalLength=focal_mm, DigitalZoomRatio=2)
    assert tags.focal == pytest.approx(expected_mm / 34.616, rel=0.005)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_estimate_camera_poses_exif_orientation_preserves_ground_points(tmp_path, orientation):
    stored_corners = estimate_single_pose(tmp_path, NADIR_XMP).camera.footprint[[[0, 1], [3, 2]]]
    shape = (40, 30) if orientation > 4 else (30, 40)
    displayed_corners = estimate_single_pose(tmp_path, NADIR_XMP, shape, orientation=orientation).camera.footprint
    np.testing.assert_allclose(
        EXIF_STORAGE_TRANSFORMS[orientation](displayed_corners[[[0, 1], [3, 2]]]), stored_corners, atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("make", "expected_north_m"), [("", 8.82), ("senseFly", -8.82)])
def test_estimate_camera_poses_pix4d_roll_is_about_flight_axis(tmp_path, make, expected_north_m):
    camera = estimate_single_pose(tmp_path, 'Camera:Yaw="90" Camera:Pitch="0" Camera:Roll="10"', make=make).camera
    centre, top = camera.project_to_ground(np.array([[0, 0], [0, -0.1]])) - camera.position[:2]
    assert centre == pytest.approx((0, expected_north_m), abs=0.01)
    assert top - centre == pytest.approx((5.08, 0), abs=0.01)


def test_estimate_camera_poses_autel_pitch_counts_from_horizon(tmp_path):
    poses = [
        estimate_single_pose(tmp_path, f'Camera:Yaw="10" Camera:Pitch="{pitch}"', make="Autel Robotics")
        for pitch in (-90, -20, 0)
    ]
    assert poses[0].camera.footprint.mean(axis=0) == pytest.approx(poses[0].camera.position[:2], abs=0.01)
    assert poses[1:] == [PoseFailure.HORIZON, PoseFailure.NO_POSE]


def test_estimate_camera_poses_fisheye_is_excluded(tmp_path):
    pose_xmp = 'Camera:Yaw="-112" Camera:Pitch="-2" Camera:Roll="-11"'
    assert estimate_single_pose(tmp_path, pose_xmp, FocalLengthIn35mmFilm=6) == PoseFailure.FISHEYE
    assert estimate_single_pose(tmp_path, f'{pose_xmp} Camera:ModelType="fisheye"') == PoseFailure.FISHEYE


def test_load_photo_flir_colour_camera_is_not_thermal(tmp_path):
    colour_path = write_photo(tmp_path / "a.jpg", size=(800, 600), make="Teledyne FLIR")
    assert load_photo(colour_path, FLOOD_INPUT_SPEC).source_shape == (600, 800)
    with pytest.raises(ThermalFrameError):
        load_photo(write_photo(tmp_path / "b.jpg", size=(640, 512), make="Teledyne FLIR"), FLOOD_INPUT_SPEC)


def test_load_photo_false_colour_companion_is_rejected(tmp_path):
    for name in ("field_D.JPG", "block_F.JPG"):
        assert load_photo(write_photo(tmp_path / name), FLOOD_INPUT_SPEC).source_shape == (30, 40)
    for name in ("field_F.JPG", "DJI_20260601100000_0001_F.JPG", "DJI_20260601100000_0001_MS_NIR.JPG"):
        with pytest.raises(ThermalFrameError, match="false-colour"):
            load_photo(write_photo(tmp_path / name), FLOOD_INPUT_SPEC)
