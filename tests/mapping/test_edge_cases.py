"""Unusual real-world imagery gives the correct result, or a summary row with the reason for the failure."""

import errno
import json
import os
import struct

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational
from rasterio.control import GroundControlPoint

import overflight
from overflight.cli.main import main
from overflight.data.images import read_photo
from support.layers import write_utm_layer
from support.samples import EXIF_STORAGE_TRANSFORMS, FLOOD_SCHEME, create_noise_image, save_image
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, get_stub_palette, render_mask, write_raster

COUNT_COLUMNS = ("buildings_flooded", "buildings_dry", "vehicles", "unsure")
EXPECTED_STREET_COUNTS = [2, 1, 1, False]


@pytest.fixture
def run_map(model, tmp_path):
    def run_map(**options):
        return {
            row["image"]: row for row in overflight.map_imagery(tmp_path / "in", tmp_path / "out", model, **options)
        }

    return run_map


def read_mask(tmp_path, name="a"):
    with rasterio.open(tmp_path / f"out/masks/{name}.tif") as raster:
        return raster.read(1)


def test_map_imagery_reports_every_input(run_map, tmp_path, monkeypatch):
    jpeg = save_image(tmp_path / "in/good.jpg", create_noise_image(0, (400, 400))).read_bytes()
    middle = len(jpeg) // 2
    invalid_files = {"zeroed.jpg": jpeg[:middle] + bytes(4096) + jpeg[middle + 4096 :], "a.ORF": b"x", "a.gif": b"x"}
    invalid_files |= {"a.unheard-of": b"II*\0", "no suffix": jpeg}
    for name, content in (invalid_files | {"good.jpg.ovr": b"II*\0", "log.txt": b"text"}).items():
        (tmp_path / "in" / name).write_bytes(content)
    for link, target in {"self.jpg": "self.jpg", "card": "unplugged", "x/y": "../y", "y/x": "../x"}.items():
        (tmp_path / "in" / link).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / link).symlink_to(target)
    (tmp_path / "in/locked").mkdir()

    def mock_scandir(path, real_scandir=os.scandir):  # Permissions do not stop root.
        if str(path).endswith("in/locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_scandir(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    assert {name: row["status"] for name, row in run_map().items()} == {
        "good.jpg": "ok",
        **dict.fromkeys([*invalid_files, "self.jpg", "card", "locked"], "failed"),
        **dict.fromkeys(["x/y/x", "y/x/y"], "skipped"),
    }


@pytest.mark.parametrize("linked_names", [["a.png"], ["a.png", "a.png.aux.xml"]])
def test_map_imagery_symlinks_resolve_sidecars(run_map, tmp_path, linked_names):
    write_raster(tmp_path / "store/a.png", render_mask(create_street_mask()), driver="PNG")
    write_utm_layer(
        tmp_path / "store/lake.shp", [shapely.box(499_000, 3_299_000, 500_015, 3_300_000)], UTM_GEOREFERENCE["crs"]
    )
    (tmp_path / "in").mkdir()
    for index, name in enumerate([*linked_names, "lake.shp", "lake.shx", "lake.dbf", "lake.prj"]):
        target = tmp_path / "store" / name
        if len(linked_names) > 1:  # As in a store that names files by their hashes.
            target = target.rename(target.with_name(f"blob{index}"))
        (tmp_path / "in" / name).symlink_to(target)
    assert run_map(permanent_water=tmp_path / "in/lake.shp")["a.png"]["flood_water_m2"] == pytest.approx(400, rel=0.01)


def test_map_mosaic_palette_band_names_gcps_and_local_crs_give_same_result(run_map, tmp_path):
    pixels = render_mask(create_street_mask())
    with rasterio.open(write_raster(tmp_path / "in/palette.tif", create_street_mask()[..., None]), "r+") as raster:
        raster.write_colormap(
            1, {index: (*colour, 255) for index, colour in enumerate(get_stub_palette(FLOOD_SCHEME).tolist())}
        )
    bgrn = np.dstack([pixels[..., ::-1], create_noise_image(0, (120, 160))[..., 0] // 2])
    with rasterio.open(write_raster(tmp_path / "in/bgrn.tif", bgrn, photometric="minisblack"), "r+") as raster:
        raster.descriptions = "Blue", "B3 (green)", "RED", "Red edge"
    points = [
        GroundControlPoint(row, column, *UTM_GEOREFERENCE["transform"] @ (column, row))
        for row in (0, 120)
        for column in (0, 160)
    ]
    write_raster(tmp_path / "in/points.tif", pixels, transform=None, gcps=points)
    local_crs = 'LOCAL_CS["site",UNIT["foot",0.3048],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'
    transform_ft = rasterio.Affine.scale(0.25 / 0.3048, -0.25 / 0.3048)
    write_raster(tmp_path / "in/site.tif", pixels.repeat(2, 0).repeat(2, 1), crs=local_crs, transform=transform_ft)
    rows = run_map()
    for row in rows.values():
        assert [row[name] for name in COUNT_COLUMNS] == EXPECTED_STREET_COUNTS and row[
            "area_m2_water"
        ] == pytest.approx(600, rel=0.01)
    assert rows["points.tif"]["latitude"] == rows["bgrn.tif"]["latitude"] and "latitude" not in rows["site.tif"]
    assert "site" in pyogrio.read_info(tmp_path / "out/layers/site.gpkg", layer="buildings")["crs"]


def test_map_mosaic_vrt_missing_source_is_reported(run_map, tmp_path):
    rasterio.shutil.copy(
        source_path := write_raster(tmp_path / "in/parts/01.tif", render_mask(create_street_mask())),
        tmp_path / "in/a.vrt",
        driver="VRT",
    )
    assert [run_map()["a.vrt"][name] for name in COUNT_COLUMNS] == EXPECTED_STREET_COUNTS
    source_path.unlink()
    [row] = run_map().values()  # Its content has changed, so it is a new input beside the earlier result.
    assert "its part parts/01.tif: the file is missing" in row["reason"]


def test_map_imagery_thermal_is_skipped_and_greyscale_is_unsure(run_map, model, tmp_path):
    grey = np.asarray(Image.fromarray(render_mask(create_street_mask((512, 640)))).convert("L").convert("RGB"))
    save_image(tmp_path / "in/DJI_20240101_0001_T.JPG", render_mask(create_street_mask()))
    save_image(
        tmp_path / "in/tagged.jpg",
        render_mask(create_street_mask()),
        xmp=b'<x drone-dji:ImageSource="InfraredCamera"/>',
    )
    save_image(tmp_path / "in/white hot.jpg", grey)
    save_image(tmp_path / "in/grey.jpg", grey[:130, :160])
    write_raster(tmp_path / "in/grey mosaic.tif", grey)
    rows = run_map()
    assert all("grey" in rows.pop(name)["unsure_reason"] for name in ("grey.jpg", "grey mosaic.tif"))
    assert [(row["status"], "thermal" in row["reason"], "flooded" in row) for row in rows.values()] == [
        ("skipped", True, False)
    ] * 3
    assert main(["map", str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--model", str(model)]) == 0


def test_map_imagery_unknown_resolution_is_flagged(run_map, tmp_path):
    write_raster(tmp_path / "in/no crs.tif", render_mask(create_street_mask()), crs=None)
    save_image(tmp_path / "in/panorama.png", render_mask(create_street_mask((120, 400))))
    rows = run_map()
    assert all(row["counts_approximate"] for row in rows.values())
    assert "scale is unknown" in rows["panorama.png"]["unsure_reason"]
    assert not any(row["unsure"] or row["counts_approximate"] for row in run_map(resolution=0.5).values())


def test_map_photo_malformed_gps_tag_affects_only_position(run_map, tmp_path):
    fix = {1: "N", 2: (29, 30.175, IFDRational(0, 0)), 3: "W", 4: (95, 40.053, IFDRational(0, 0))}
    for name, tags in {"minutes": fix, "empty": fix | {1: "", 3: ""}, "void": fix | {9: "V"}}.items():
        exif = Image.Exif()
        exif[ExifTags.IFD.GPSInfo] = tags
        save_image(tmp_path / f"in/{name}.jpg", render_mask(create_street_mask()), exif=exif)
    assert {name: (row["status"], row.get("latitude"), row.get("longitude")) for name, row in run_map().items()} == {
        "minutes.jpg": ("ok", 29.5029167, -95.66755),
        "empty.jpg": ("ok", None, None),
        "void.jpg": ("ok", None, None),
    }


@pytest.mark.parametrize("crs", ["EPSG:32760", "EPSG:4326", "EPSG:3857"])
def test_map_mosaic_across_antimeridian_writes_flood_water_and_geojson(run_map, tmp_path, crs):
    [x], [y] = rasterio.warp.transform("EPSG:4326", crs, [180], [-1])
    step = 0.5 / 111_000 if crs == "EPSG:4326" else 0.5
    write_raster(
        tmp_path / "in/a.tif",
        render_mask(create_street_mask()),
        crs=crs,
        transform=rasterio.Affine(step, 0, x - 30 * step, 0, -step, y),
    )
    east = {"type": "Feature", "properties": {}, "geometry": shapely.box(-180, -1.1, -179.9, -0.9).__geo_interface__}
    (tmp_path / "lake.geojson").write_text(json.dumps(east))
    row = run_map(permanent_water=tmp_path / "lake.geojson", geojson=True)["a.tif"]
    assert row["flood_water_m2"] == pytest.approx(200, rel=0.03) and -180 <= row["longitude"] < -179.99
    [water] = json.loads((tmp_path / "out/layers/a.water.geojson").read_text())["features"]
    outline = shapely.geometry.shape(water["geometry"])
    assert outline.area == pytest.approx(600 / 111_000**2, rel=0.03) and np.abs(outline.bounds).max() <= 180


def test_map_disjoint_permanent_water_warns(model, tmp_path, capsys):
    write_raster(tmp_path / "a.tif", render_mask(create_street_mask()))
    write_utm_layer(
        tmp_path / "far.gpkg", [shapely.box(400_000, 3_000_000, 400_100, 3_000_100)], UTM_GEOREFERENCE["crs"]
    )
    options = ["--out", str(tmp_path / "out"), "--model", str(model), "--permanent-water", str(tmp_path / "far.gpkg")]
    main(["map", str(tmp_path / "a.tif"), *options])
    assert "far.gpkg has no water on the imagery" in capsys.readouterr().err


def test_map_mosaic_one_flooded_road_gives_mixed_condition(run_map, tmp_path):
    mask = np.full((1200, 1200), FLOOD_SCHEME.names.index("grass"), np.uint8)
    mask[np.arange(1200) % 100 < 50] = FLOOD_SCHEME.names.index("road non-flooded")
    mask[100:150, :400] = FLOOD_SCHEME.names.index("road flooded")
    write_raster(tmp_path / "in/a.tif", render_mask(mask))
    assert run_map()["a.tif"]["road_condition"] == "flooded,non flooded"


@pytest.mark.parametrize("orientation", EXIF_STORAGE_TRANSFORMS)
def test_read_photo_uncompressed_greyscale_tiff_applies_orientation(tmp_path, orientation):
    grey = create_noise_image(0)[..., 0]
    path = save_image(
        tmp_path / "a.tif",
        np.ascontiguousarray(EXIF_STORAGE_TRANSFORMS[orientation](grey)),
        tiffinfo={274: orientation},
    )
    assert struct.pack("<HHIH", 274, 3, 1, orientation) in path.read_bytes()
    assert np.array_equal(read_photo(path)[..., 0], grey)
