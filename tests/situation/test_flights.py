"""Simulated flights over a synthetic town, and the control points of a real flight."""

import csv
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import rasterio
import shapely

from overflight import map_imagery
from overflight.cli.main import main
from overflight.data.camera_tags import CameraTags, read_camera_tags
from overflight.data.crs import WGS84, reproject_geometry
from overflight.data.images import read_photo
from overflight.demo.flight import FlightPlan, save_drone_photo, write_flight
from overflight.photogrammetry.features import detect_features
from overflight.photogrammetry.pose_estimation import Frame, estimate_camera_poses
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    UTM_CRS,
    create_shifted_georeference,
    create_town_mask,
    read_features,
    read_house_states,
    read_totals,
    render_textured_image,
    transform_to_utm,
)

PLAN = FlightPlan(altitude_m=100, width_px=320)


@pytest.fixture(scope="module")
def simulated_flight(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flight")
    return directory, write_flight(
        directory, render_textured_image(create_town_mask()), UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN
    )


@pytest.fixture
def photo_directory(simulated_flight, tmp_path):
    return shutil.copytree(simulated_flight[0], tmp_path / "photos")


def update_tags(path, **changes):
    save_drone_photo(path, read_photo(path), read_camera_tags(path).model_copy(update=changes))


def compute_corner_errors(output_directory, cameras):
    """Return each photo's maximum corner error in metres, between `output_directory` and the true `cameras`."""
    return {
        row["image"]: np.abs(
            shapely.get_coordinates(transform_to_utm(row["shape"]))[:4] - cameras[row["image"]].footprint
        ).max()
        for row in read_features(output_directory, "coverage")
    }


def test_map_imagery_flight_counts_each_building_once(model, simulated_flight, tmp_path):
    rows = map_imagery(simulated_flight[0], tmp_path, model)
    assert sum(row["buildings_dry"] + row["buildings_flooded"] for row in rows) > 4 * len(HOUSES)
    assert read_house_states(tmp_path) == HOUSES
    assert max(compute_corner_errors(tmp_path, simulated_flight[1]).values()) < 2.5
    assert read_totals(tmp_path)["flown"]["from"] == "2026-06-01T10:00:00"


@pytest.mark.parametrize(
    "tag_changes",
    [{"height": None}, {"height": None, "yaw": None, "pitch": None}, {"height": 40}, {"yaw": 0, "pitch": 0}],
)
def test_map_imagery_missing_or_wrong_tags_estimated_from_overlaps(
    model, simulated_flight, photo_directory, tmp_path, tag_changes
):
    for path in photo_directory.iterdir():
        update_tags(path, **tag_changes)
    map_imagery(photo_directory, tmp_path / "out", model)
    corner_errors = compute_corner_errors(tmp_path / "out", simulated_flight[1])
    assert len(corner_errors) == len(simulated_flight[1]) and max(corner_errors.values()) < 3


def test_map_imagery_invalid_tags_exclude_only_affected_photos(model, simulated_flight, photo_directory, tmp_path):
    latitude, longitude = read_camera_tags(photo_directory / "DJI_0008.JPG").position
    invalid_tags = {
        "DJI_0003.JPG": {"position": (0, 0)},
        "DJI_0008.JPG": {"position": (latitude + 0.9, longitude)},
        "DJI_0012.JPG": {"pitch": -10},
        "DJI_0016.JPG": {"height": -12},
        "DJI_0020.JPG": {"yaw": 77},
    }
    for name, changes in invalid_tags.items():
        update_tags(photo_directory / name, **changes)
    (photo_directory / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    rows = {row["image"]: row for row in map_imagery(photo_directory, tmp_path / "out", model)}
    exclusion_reasons = {entry["image"]: entry["reason"] for entry in read_totals(tmp_path / "out")["left_out"]}
    assert list(exclusion_reasons) == [*list(invalid_tags)[:3], "broken.jpg"]
    assert "far from" in exclusion_reasons["DJI_0008.JPG"] and "horizon" in rows["DJI_0012.JPG"]["not_placed_reason"]
    assert (rows["DJI_0003.JPG"]["status"], rows["DJI_0003.JPG"]["placed"]) == ("ok", False)
    assert max(compute_corner_errors(tmp_path / "out", simulated_flight[1]).values()) < 3
    assert read_totals(tmp_path / "out")["buildings"] == {
        "flooded": 2,
        "dry": 11,
        "unsure": 0,
        "not_seen": 0,
        "cut_off": 6,
    }
    with rasterio.open(tmp_path / "out/orthophoto.tif") as orthophoto:
        assert max(orthophoto.shape) < 640


def test_map_imagery_wrong_height_is_predicted_again(model, photo_directory, tmp_path):
    for path in photo_directory.iterdir():
        update_tags(path, height=20)
    rows = map_imagery(photo_directory, tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["buildings"].items() >= {"flooded": 2, "dry": 11, "cut_off": 6}.items()
    assert read_photo(tmp_path / "out/previews/DJI_0000.jpg").shape[1] == PLAN.width_px
    mtime_ns = (tmp_path / "out/masks/DJI_0000.png").stat().st_mtime_ns
    assert map_imagery(photo_directory, tmp_path / "out", model) == rows
    assert (tmp_path / "out/masks/DJI_0000.png").stat().st_mtime_ns == mtime_ns


def test_map_imagery_oblique_photo_of_flooding_is_pin(model, mosaic, tmp_path, capsys):
    tags = CameraTags(position=(29.83, -93), height=50, yaw=-90, pitch=-15)
    for name, flooded in (("wet.jpg", True), ("dry.jpg", False)):
        save_drone_photo(
            tmp_path / name, render_mask(create_street_mask(flooded=flooded).repeat(2, 0).repeat(2, 1)), tags
        )
    assert main(["map", str(tmp_path), "--out", str(tmp_path / "out"), "--model", str(model)]) == 0
    assert "1 show flooding" in capsys.readouterr().out
    (pin,) = read_totals(tmp_path / "out")["pins"]
    assert pin.items() >= {"image": "wet.jpg", "latitude": 29.83, "longitude": -93, "heading": 270}.items()
    assert [(row["image"], row["heading"]) for row in read_features(tmp_path / "out", "pins")] == [("wet.jpg", 270)]


def test_map_imagery_open_water_photo_uses_tagged_position(model, tmp_path):
    mask = np.hstack([create_town_mask(), np.full((520, 400), CLASS_INDICES["water"], np.uint8)])
    cameras = write_flight(
        tmp_path / "photos", render_textured_image(mask), UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN
    )
    map_imagery(tmp_path / "photos", tmp_path / "out", model)
    assert read_totals(tmp_path / "out")["inputs"] == {"placed": len(cameras), "not_placed": 0}
    assert read_totals(tmp_path / "out")["counts"]["buildings"] == len(HOUSES)
    last = read_features(tmp_path / "out", "coverage")[-1]
    tagged = shapely.Point(read_camera_tags(tmp_path / "photos" / last["image"]).position[::-1])
    assert transform_to_utm(last["shape"]).centroid.distance(reproject_geometry(tagged, WGS84, UTM_CRS)) < 0.05


def test_map_imagery_added_photos_preserve_building_ids(model, simulated_flight, photo_directory, tmp_path):
    pending_directory = tmp_path / "later"
    pending_directory.mkdir()
    for path in sorted(photo_directory.iterdir())[14:]:
        path.rename(pending_directory / path.name)
    output_directory = tmp_path / "out"
    map_imagery(photo_directory, output_directory, model)
    before = read_features(output_directory, "buildings")
    mtime_ns = (output_directory / "masks/DJI_0000.png").stat().st_mtime_ns
    for path in pending_directory.iterdir():
        path.rename(photo_directory / path.name)
    map_imagery(photo_directory, output_directory, model)
    after = {row["id"]: row["shape"] for row in read_features(output_directory, "buildings")}
    assert 0 < len(before) < len(after) == len(HOUSES)
    assert all(row["shape"].intersects(after[row["id"]]) for row in before)
    assert (output_directory / "masks/DJI_0000.png").stat().st_mtime_ns == mtime_ns


def test_map_imagery_photos_and_mosaic_are_merged(model, photo_directory, tmp_path):
    write_raster(
        photo_directory / "east.tif", render_mask(create_town_mask()[:, 300:]), **create_shifted_georeference(300, 0)
    )
    map_imagery(photo_directory, tmp_path / "out", model)
    assert read_house_states(tmp_path / "out") == HOUSES


def test_estimate_camera_poses_real_flight_matches_control_points(samples_directory):
    flight = samples_directory / "flights/sheffield"
    frames = {}
    for path in sorted((flight / "images").iterdir()):
        keypoints = detect_features(read_photo(path), np.ones((600, 800), bool))
        frames[path.name] = Frame(
            read_camera_tags(path), (600, 800), lambda cached_keypoints=keypoints: cached_keypoints
        )
    poses = dict(zip(frames, estimate_camera_poses(list(frames.values())), strict=True))
    offsets_by_point = {}
    for row in csv.DictReader((flight / "control-points.csv").read_text().splitlines()):
        expected_position = float(row["easting"]), float(row["northing"])
        point = (np.array([[row["column"], row["row"]]], float) - (400, 300)) / 800 / frames[row["image"]].focal
        assert poses[row["image"]].crs.to_epsg() == 32617
        offsets_by_point.setdefault(expected_position, []).append(
            poses[row["image"]].camera.project_to_ground(point)[0] - expected_position
        )
    for offsets in map(np.array, offsets_by_point.values()):
        assert np.linalg.norm(offsets, axis=1).max() < 4
        assert np.linalg.norm(offsets[:, None] - offsets, axis=2).max() < 0.3


@pytest.mark.parametrize("trigger_pattern", ["masks/*.png", ".overflight-map/.partial-*/orthophoto.tif"])
def test_map_imagery_killed_run_resumes(model, simulated_flight, tmp_path, trigger_pattern):
    command = [sys.executable, "-m", "overflight", "map", simulated_flight[0], "--out", tmp_path, "--model", model]
    with subprocess.Popen(command) as process:
        while not any(tmp_path.glob(trigger_pattern)):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    map_imagery(simulated_flight[0], tmp_path, model)
    assert read_house_states(tmp_path) == HOUSES and not any(tmp_path.rglob(".partial-*"))
