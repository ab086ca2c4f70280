import json
import struct

import cv2
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from hypothesis import given, strategies

import overflight
from overflight.bundle.bundle import Bundle
from overflight.core.arrays import IGNORE
from overflight.data import mosaic
from overflight.data.images import LoadedImage
from overflight.inference import blocks
from overflight.ops.windows import get_window_shape
from overflight.postprocessing.settings import CONSERVATIVE_REPAIR
from overflight.vectorization import tracing
from overflight.vectorization.polygons import StreamingPolygonizer
from support.samples import FLOOD_SCHEME, LAND_SCHEME, SEEDS, create_random_mask
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, create_stub_bundle, render_mask, write_raster


def run_map(model, path, **options):
    [row] = overflight.map_imagery(path, path.parent / "out", model, **options)
    return row


def read_result_raster(path, subdirectory="masks"):
    with rasterio.open(path.parent / "out" / subdirectory / f"{path.stem}.tif") as raster:
        return raster.read(1)


def read_layer(path, name):
    meta, _, shapes, columns = pyogrio.raw.read(path.parent / f"out/layers/{path.stem}.gpkg", layer=name)
    shapes = shapely.from_wkb(shapes)
    assert shapely.is_valid(shapes).all()
    return dict(zip(meta["fields"], columns, strict=True)) | {"shapes": shapes}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_ELEMENTS", 1_000_000)
    monkeypatch.setattr(mosaic, "_MAX_SINGLE_CELL_PX", 0)
    monkeypatch.setattr(mosaic, "_CELL_SHAPE", (512, 512))
    monkeypatch.setattr(tracing, "WINDOW", 205)


def test_map_mosaic_preserves_grid_and_measures_in_metres(model, tmp_path):
    path = write_raster(tmp_path / "a.tif", render_mask(create_street_mask()))
    row = run_map(model, path, geojson=True)
    with rasterio.open(tmp_path / "out/masks/a.tif") as masks:
        assert (masks.crs, masks.transform, masks.nodata) == (
            UTM_GEOREFERENCE["crs"],
            UTM_GEOREFERENCE["transform"],
            IGNORE,
        )
        assert masks.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and masks.colormap(1)[1] == (255, 0, 0, 255)
        assert np.array_equal(masks.read(1), create_street_mask())
    assert read_result_raster(path, "confidence").min() > 90
    buildings, roads = read_layer(path, "buildings"), read_layer(path, "roads")
    assert list(buildings["state"]) == ["flooded", "flooded", "non flooded"]
    assert buildings["area_m2"] == pytest.approx(100, rel=0.002)
    assert buildings["shapes"][0].bounds == (500_005, 3_299_985, 500_015, 3_299_995)
    assert list(roads["state"]) == ["flooded", "non flooded"] and roads["length_m"] == pytest.approx(40, abs=1.5)
    assert (row["flooded"], row["buildings_flooded"], row["vehicles"], round(row["longitude"])) == (True, 2, 1, -93)
    first_feature = json.loads((tmp_path / "out/layers/a.water.geojson").read_text())["features"][0]
    assert shapely.geometry.shape(first_feature["geometry"]).centroid.x == pytest.approx(-93, abs=0.001)
    assert overflight.ask(path, "How many houses are dry?", model).answer == row["buildings_dry"]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", (0.25 / 55_800, 0, 10, 0, -0.25 / 111_412, 60)),
        ("EPSG:3857", (0.499, 0, 0, 0, -0.4996, 8_399_738)),
        ("EPSG:2278", (0.25 / 0.3048, 0, 3_100_000, 0, -0.25 / 0.3048, 13_800_000)),
        ("EPSG:32615", (0.2, 0.15, 500_000, 0.15, -0.2, 3_300_000)),
    ],
    ids=["degrees", "web mercator", "feet", "turned"],
)
def test_map_mosaic_finer_resolution_is_resampled_in_any_crs(model, tmp_path, crs, transform):
    truth = create_street_mask().repeat(2, 0).repeat(2, 1)
    path = write_raster(tmp_path / "a.tif", render_mask(truth), crs=crs, transform=rasterio.Affine(*transform))
    row = run_map(model, path)
    assert np.mean(read_result_raster(path) == truth) > 0.995
    assert (row["area_m2_water"], row["road_flooded_m"]) == pytest.approx((600, 40.5), rel=0.02)
    assert read_layer(path, "water")["area_m2"] == pytest.approx([600], rel=0.01)


def test_map_mosaic_blocks_match_single_pass(tmp_path, small_windows, monkeypatch):
    monkeypatch.setattr(tracing, "WINDOW", 2048)
    model = create_stub_bundle(tmp_path / "blurring", blur=9, repair=CONSERVATIVE_REPAIR)
    image = render_mask(
        np.block(
            [
                [create_random_mask(4 * r + c, FLOOD_SCHEME, (260, 330), ignore=False) for c in range(4)]
                for r in range(4)
            ]
        )
    )
    assert len(blocks.split_into_blocks(image.shape, Bundle(model).segmenter.tile_shape, 10)) == 4
    path = write_raster(tmp_path / "a.tif", image)
    run_map(model, path)
    expected = Bundle(model).segmenter.predict_block(image, None)
    assert np.array_equal(read_result_raster(path, "confidence"), expected.confidence)
    assert expected.added.any() and np.mean(read_result_raster(path) != expected.mask) < 1e-4
    assert np.array_equal(
        Bundle(model).segmenter.predict(LoadedImage(image, image.shape[:2])).mask, read_result_raster(path)
    )


@given(strategies.integers(1, 30_000), strategies.integers(1, 30_000), strategies.sampled_from([(64, 96), (384, 512)]))
def test_block_cores_cover_any_shape(height, width, tile):
    image_blocks = blocks.split_into_blocks((height, width), tile, 10)
    assert sum(np.prod(get_window_shape(block.core)) for block in image_blocks) == height * width
    assert all(
        a.start <= c.start < c.stop <= a.stop
        for block in image_blocks
        for a, c in zip(block.window, block.core, strict=True)
    )


@given(SEEDS, strategies.integers(3, 30))
def test_streaming_polygonizer_matches_connected_components(seed, window_size):
    region, components = np.random.default_rng(seed).random((31, 40)) < 0.55, []
    polygonizer = StreamingPolygonizer(40)
    for top in range(0, 31, window_size):
        for left in range(0, 40, window_size):
            window = slice(top, min(top + window_size, 31)), slice(left, min(left + window_size, 40))
            polygonizer.add_window(window, [region[window]])
        components += polygonizer.pop_finished(is_last_row=top + window_size >= 31)
    expected = sorted(cv2.connectedComponentsWithStats(region.view(np.uint8), connectivity=4)[2][1:, cv2.CC_STAT_AREA])
    assert sorted(component.statistics[0] for component in components) == expected
    assert sorted(shapely.union_all(component.parts).area for component in components) == expected


def test_map_mosaic_merges_geometry_across_windows(tmp_path, small_windows):
    mask = np.full((700, 900), FLOOD_SCHEME.names.index("grass"), np.uint8)
    cv2.circle(mask, (600, 450), 180, FLOOD_SCHEME.names.index("water"), 40)
    cv2.line(mask, (0, 690), (330, 0), FLOOD_SCHEME.names.index("road non-flooded"), 15)
    mask[190:230, 395:430], mask[190:230, 434:470], mask[208:212, 430:434] = 1, 2, 2
    path = write_raster(tmp_path / "a.tif", render_mask(mask))
    run_map(create_stub_bundle(tmp_path / "parting", neck=5), path)
    assert sorted(read_layer(path, "buildings")["state"]) == ["non flooded", "unsure"]
    assert [len(lake.geoms[0].interiors) for lake in read_layer(path, "water")["shapes"]] == [1]
    assert read_layer(path, "roads")["length_m"] == pytest.approx([np.hypot(690, 330) / 2], rel=0.02)


@pytest.mark.parametrize("masking", ["nodata", "alpha", "untagged alpha", "mask", "collar", "white collar"])
def test_map_mosaic_invalid_pixels_are_ignored(model, tmp_path, small_windows, masking):
    truth = create_street_mask((600, 700))
    invalid_mask = np.add(*np.indices(truth.shape)) < 62
    pixels, options = render_mask(truth), {}
    pixels[300:304, 300:304] = 0
    if masking in ("nodata", "collar"):
        pixels[invalid_mask], options = (255, {"nodata": 255}) if masking == "nodata" else (0, {})
    elif masking == "white collar":
        pixels[invalid_mask] = pixels[400:404, 300:304] = 255
    elif "alpha" in masking:
        pixels = np.dstack([pixels, np.uint8(255) * ~invalid_mask])
        options = {"photometric": "minisblack"} if "untagged" in masking else {"photometric": "rgb", "alpha": "yes"}
    path = write_raster(tmp_path / "a.tif", pixels, **options)
    if masking == "mask":
        with rasterio.open(path, "r+") as raster:
            raster.write_mask(~invalid_mask)
    row = run_map(model, path)
    assert np.array_equal(read_result_raster(path) == IGNORE, invalid_mask) and np.array_equal(
        read_result_raster(path, "confidence") == 255, invalid_mask
    )
    assert row["buildings_flooded"] == 1


def test_map_mosaic_white_roof_at_edge_is_valid(model, tmp_path):
    pixels = render_mask(create_street_mask())
    pixels[:20, 60:80] = 255
    path = write_raster(tmp_path / "a.tif", pixels)
    run_map(model, path)
    assert IGNORE not in read_result_raster(path)


def test_map_mosaic_infrared_tagged_as_alpha_masks_nothing(model, tmp_path):
    infrared = np.random.default_rng(0).integers(0, 200, (120, 160), np.uint8)
    path = write_raster(
        tmp_path / "a.tif", np.dstack([render_mask(create_street_mask()), infrared]), photometric="rgb", alpha="yes"
    )
    run_map(model, path)
    assert np.array_equal(read_result_raster(path), create_street_mask())


@pytest.mark.parametrize(
    ("convert_image", "options", "reason", "read_options"),
    [
        (lambda a: a.astype(np.uint16) * 8, {}, "its values are uint16", {"scale": (0, 2040)}),
        (lambda a: np.dstack([a[..., :2], a[..., ::-1]]), {}, "it has 5 bands", {"bands": (5, 4, 3)}),
        (
            lambda a: a,
            {"transform": UTM_GEOREFERENCE["transform"] @ rasterio.Affine.scale(20)},
            "its pixels are 10 m",
            {"resolution": "native"},
        ),
    ],
)
def test_map_mosaic_incompatible_imagery_requires_read_option(
    model, tmp_path, convert_image, options, reason, read_options
):
    path = write_raster(tmp_path / "a.tif", convert_image(render_mask(create_street_mask())), **options)
    assert reason in run_map(model, path)["reason"]
    assert run_map(model, path, **read_options)["unsure"] == ("resolution" in read_options)
    assert np.array_equal(read_result_raster(path), create_street_mask())


def test_map_mosaic_oversized_raster_or_corrupt_header_fails(model, tmp_path):
    profile = {"count": 3, "dtype": "uint8", "tiled": True, "blockxsize": 4096, "blockysize": 4096, "sparse_ok": True}
    rasterio.open(tmp_path / "huge.tif", "w", "GTiff", 150_000, 150_000, **profile, **UTM_GEOREFERENCE).close()
    assert "The limit is 10 gigapixels" in run_map(model, tmp_path / "huge.tif")["reason"]
    path = write_raster(tmp_path / "lie.tif", render_mask(create_street_mask()), compress="deflate")
    content = path.read_bytes()
    for tag, size in ((256, 160), (257, 120)):
        content = content.replace(struct.pack("<HHII", tag, 3, 1, size), struct.pack("<HHII", tag, 4, 1, 90_000))
    path.write_bytes(content)
    assert "90000×90000 pixels, but they are not all there" in run_map(model, path)["reason"]


def test_map_mosaic_flood_water_excludes_permanent_water(model, tmp_path):
    path, lake = (
        write_raster(tmp_path / "a.tif", render_mask(create_street_mask())),
        shapely.box(499_000, 3_299_000, 500_015, 3_300_000),
    )
    outline = rasterio.warp.transform_geom(UTM_GEOREFERENCE["crs"], "EPSG:4326", lake.segmentize(50))
    (tmp_path / "lake.geojson").write_text(json.dumps({"type": "Feature", "properties": {}, "geometry": outline}))
    assert run_map(model, path, permanent_water=tmp_path / "lake.geojson")["flood_water_m2"] == pytest.approx(
        400, rel=0.01
    )
    assert read_layer(path, "flood_water")["shapes"][0].bounds[0] == pytest.approx(500_015, abs=0.05)


def test_map_mosaic_georeferenced_png_with_land_cover_model(tmp_path):
    mask = np.where(
        create_street_mask() == FLOOD_SCHEME.names.index("road flooded"),
        *LAND_SCHEME.resolve_class_names("road", "forest"),
    ).astype(np.uint8)
    path = write_raster(tmp_path / "a.png", render_mask(mask, LAND_SCHEME), driver="PNG")
    row = run_map(create_stub_bundle(tmp_path / "land", LAND_SCHEME), path)
    assert row["area_m2_road"] == pytest.approx(200, rel=0.01) and not any("flood" in name for name in row)
    assert read_layer(path, "roads").keys() == {"length_m", "shapes"}


@pytest.mark.slow
def test_map_imagery_real_rasters(samples_directory, model, tmp_path):
    rows = {row["image"]: row for row in overflight.map_imagery(samples_directory / "geo", tmp_path / "a", model)}
    assert "its pixels are 300 m" in rows["landsat/RGB.byte.tif"]["reason"]
    assert "it has 1 band" in rows["spacenet/sample_geotiff.tif"]["reason"]
    assert rows["drone/DJI_0024.JPG"]["latitude"] == pytest.approx(46.84286, abs=1e-5)
    vegas = rows["spacenet/RGB-PanSharpen_AOI_2_Vegas_img0.tif"]
    assert sum(value for name, value in vegas.items() if "area_m2" in name) == pytest.approx(315.6 * 389.5, rel=0.01)
    with rasterio.open(tmp_path / "a/masks/naip/eureka_2020_3.tif") as infrared:
        assert IGNORE not in infrared.read()
    overflight.map_imagery(samples_directory / "geo/landsat", tmp_path / "b", model, resolution="native")
    for name in ("RGB", "RGBA"):
        with (
            rasterio.open(tmp_path / f"b/masks/{name}.byte.tif") as mask_raster,
            rasterio.open(samples_directory / f"geo/landsat/{name}.byte.tif") as source_raster,
        ):
            assert (mask_raster.read(1)[source_raster.dataset_mask() == 0] == IGNORE).all()
            assert np.mean(mask_raster.read(1)[source_raster.dataset_mask() > 0] == IGNORE) < 0.001
