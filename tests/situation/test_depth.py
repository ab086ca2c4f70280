"""Water depth from a terrain model, on generated floods."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.warp import Resampling, calculate_default_transform, reproject

from overflight import InputError
from overflight.data.terrain import TerrainModel
from overflight.situation.depth import NO_EDGE, NO_TERRAIN, TOO_COARSE
from support.samples import FLOOD_SCHEME
from support.terrain_scenes import (
    SIZE_M,
    TRANSFORM,
    UTM_CRS,
    FloodScene,
    create_flood_scene,
    measure_depth_errors,
    transform_to_wgs84,
    write_grid,
)

WATER, GRASS, TREE, ROOF = map(FLOOD_SCHEME.names.index, ("water", "grass", "tree", "building non-flooded"))


@pytest.fixture
def valley():
    """A straight valley that is 2 m deep at column 150, with shores at columns 100 and 200."""
    true_depth = 2 - np.abs(np.indices((SIZE_M, SIZE_M))[1] - 150) / 25
    classes = np.where(true_depth > 0, WATER, GRASS).astype(np.uint8)
    return FloodScene(classes, (50 - true_depth).astype(np.float32), true_depth, np.array([[125, 100], [170, 200]]))


def assert_depths_match(scene, tables):
    assert tables["buildings"]["depth_m"] == pytest.approx(scene.true_house_depths, abs=0.08)
    assert tables["roads"]["depth_m"] == pytest.approx(scene.true_road_depths, abs=0.1)


def test_add_depths_noisy_terrain_and_shifted_edge_meet_accuracy(tmp_path):
    errors_m, is_in_range, widths_m = measure_depth_errors(range(1000, 1030), tmp_path)
    assert np.median(errors_m) < 0.2 and is_in_range.mean() >= 0.9 and np.median(widths_m) < 1


def test_add_depths_raster_has_depth_only_in_flood(tmp_path):
    scene = create_flood_scene(1000)
    scene.compute_depths(tmp_path)
    with rasterio.open(tmp_path / "depth.tif") as raster:
        depth = raster.read(1, masked=True)
    assert np.ma.median(np.abs(depth - scene.true_depth)) < 0.2
    assert depth.mask[scene.classes == GRASS].all() and depth.count() > 0.8 * (scene.classes == WATER).sum()


@pytest.mark.parametrize(
    ("crs", "unit", "unit_m", "assumed_unit"),
    [
        ("EPSG:4326", None, 1, "metres"),
        ("EPSG:3857", "ft", 0.3048, None),
        ("+proj=utm +zone=33 +datum=WGS84 +units=us-ft", None, 0.3048, "feet"),
        ("+proj=utm +zone=33 +datum=WGS84 +units=us-ft", "metre", 1, None),
        ("EPSG:32633+6360", None, 0.3048, None),
    ],
)
def test_add_depths_any_crs_and_unit_give_same_depths(valley, tmp_path, crs, unit, unit_m, assumed_unit):
    crs, horizontal_crs = CRS.from_user_input(crs), crs.removesuffix("+6360")
    bounds = rasterio.transform.array_bounds(SIZE_M, SIZE_M, TRANSFORM)
    transform, width, height = calculate_default_transform(UTM_CRS, horizontal_crs, SIZE_M, SIZE_M, *bounds)
    values = np.full((height, width), -9999, np.float32)
    grids = {"src_transform": TRANSFORM, "src_crs": UTM_CRS, "dst_transform": transform, "dst_crs": horizontal_crs}
    reproject(valley.terrain / unit_m, values, dst_nodata=-9999, resampling=Resampling.bilinear, **grids)
    path = write_grid(tmp_path / "warped.tif", values, transform, crs, unit)
    tables, messages = valley.compute_depths(tmp_path, path)
    assert_depths_match(valley, tables)
    assert [f"read as {assumed_unit}" in message for message in messages] == [True] * bool(assumed_unit)
    position = shapely.get_coordinates(transform_to_wgs84([shapely.Point(50.5, 150.5)]))[:, ::-1]
    elevations = TerrainModel(path).sample_elevations(np.vstack([position, [0, 0]]))
    assert elevations == pytest.approx([52, np.nan], abs=0.1, nan_ok=True)


@pytest.mark.parametrize("obstacle", ["tree", "roof", "no imagery", "permanent water", "cliff"])
def test_add_depths_false_edge_is_excluded(valley, tmp_path, obstacle):
    valley.classes[:, :115] = {"tree": TREE, "roof": ROOF, "no imagery": 255, "permanent water": WATER}.get(
        obstacle, GRASS
    )
    if obstacle == "cliff":
        valley.terrain[:, :116] += 5
    lakes = [shapely.box(0, 0, 115, SIZE_M)] * (obstacle == "permanent water")
    assert_depths_match(valley, valley.compute_depths(tmp_path, permanent_water=lakes)[0])


def test_add_depths_separate_bodies_keep_their_levels(valley, tmp_path):
    valley.terrain[180:] += 3
    valley.classes[165:195] = TREE
    assert_depths_match(valley, valley.compute_depths(tmp_path)[0])


@pytest.mark.parametrize("reason", [TOO_COARSE, NO_TERRAIN, NO_EDGE])
def test_add_depths_without_evidence_is_unknown_with_reason(valley, tmp_path, reason):
    path = None
    if reason == TOO_COARSE:
        path = write_grid(tmp_path / "srtm.tif", valley.terrain[15::30, 15::30], TRANSFORM @ Affine.scale(30), unit="m")
    elif reason == NO_TERRAIN:
        valley.terrain[:, 110:190] = -9999
    else:
        valley = replace(valley, classes=np.full_like(valley.classes, WATER))
    tables, messages = valley.compute_depths(tmp_path, path)
    for table in (tables["buildings"], tables["roads"]):
        assert np.isnan(table["depth_m"]).all() and {*table["depth_reason"]} == {reason}
    assert reason in messages[0]


def test_add_depths_terrain_of_another_place_gives_message(valley, tmp_path):
    path = write_grid(tmp_path / "texas.tif", valley.terrain, Affine(3, 0, 3e6, 0, -3, 1.38e7), CRS.from_epsg(2278))
    tables, messages = valley.compute_depths(tmp_path, path)
    assert "texas.tif has no data on the imagery" in messages[0] and "centre is at 29." in messages[0]
    assert {*tables["buildings"]["depth_reason"]} == {NO_TERRAIN}


@pytest.mark.parametrize(
    ("options", "message"), [({"crs": None}, "no coordinate system"), ({"unit": "fathom"}, "fathom")]
)
def test_terrain_model_invalid_raster_raises(valley, tmp_path, options, message):
    with pytest.raises(InputError, match=f"--dem .*{message}"):
        TerrainModel(write_grid(tmp_path / "terrain.tif", valley.terrain, **options))
