import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pyogrio
import pytest
import shapely
from filelock import FileLock
from PIL import ExifTags, Image

import overflight
from overflight.cli.main import main
from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from support.samples import EXIF_STORAGE_TRANSFORMS, LAND_SCHEME, save_image
from support.stub_bundle import create_street_mask, create_stub_bundle, render_mask


def run_map(model, tmp_path, *options, expected_exit_code=0, inputs=("in",)):
    input_paths = [str(tmp_path / name) for name in inputs]
    assert (
        main(["map", *input_paths, "--out", str(tmp_path / "out"), "--model", str(model), *options])
        == expected_exit_code
    )
    with (tmp_path / "out/summary.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["image"]: row for row in csv.DictReader(file)}


def read_mask(path):
    return np.asarray(Image.open(path))


def create_gps_exif(latitude, longitude, refs="NW"):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: refs[0], 2: latitude, 3: refs[1], 4: longitude}
    return exif


def test_map_photo_writes_mask_and_summary_row(model, tmp_path):
    save_image(tmp_path / "in/sub/Дом 1.PNG", render_mask(create_street_mask()))
    save_image(tmp_path / "in/dry.tif", render_mask(create_street_mask(flooded=False)))
    rows = run_map(model, tmp_path)
    assert np.array_equal(read_mask(tmp_path / "out/masks/sub/Дом 1.png"), create_street_mask())
    columns = ("status", "flooded", "buildings_flooded", "buildings_dry", "vehicles", "road_condition", "latitude")
    assert [rows["sub/Дом 1.PNG"][name] for name in columns] == ["ok", "true", "2", "1", "1", "flooded,non flooded", ""]
    assert [rows["dry.tif"][name] for name in columns] == ["ok", "false", "0", "3", "1", "non flooded", ""]
    assert float(rows["sub/Дом 1.PNG"]["share_water"]) == 40 * 60 / (120 * 160)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_map_photo_applies_exif_orientation_at_full_size(model, tmp_path, suffix):
    truth = create_street_mask().repeat(5, 0).repeat(5, 1)
    for orientation, apply_orientation in EXIF_STORAGE_TRANSFORMS.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        save_image(
            tmp_path / f"in/{orientation}.{suffix}",
            np.ascontiguousarray(apply_orientation(render_mask(truth))),
            exif=exif,
        )
    run_map(model, tmp_path)
    for orientation in EXIF_STORAGE_TRANSFORMS:
        assert np.mean(read_mask(tmp_path / f"out/masks/{orientation}.png") == truth) > 0.95, orientation


def test_map_same_stem_gives_distinct_results(model, tmp_path):
    names = ["in/a.png", "in/a.bmp", "in/A.png", "in/a.png.png", "more/a.png"]
    for index, name in enumerate(names):
        save_image(tmp_path / name, render_mask(create_street_mask((120, 160 + index))))
    rows = run_map(model, tmp_path, inputs=("in", "more", "in/a.bmp"))
    assert len({row["mask"].casefold() for row in rows.values()}) == len(rows) == 5
    assert sorted(read_mask(tmp_path / "out" / row["mask"]).shape[1] for row in rows.values()) == list(range(160, 165))


def test_map_invalid_file_is_failed_and_never_dry(model, tmp_path, capsys):
    jpeg_bytes = save_image(tmp_path / "in/good.jpg", render_mask(create_street_mask())).read_bytes()
    for name, content in {
        "cut.jpg": jpeg_bytes[:900],
        "empty.png": b"",
        "text.tif": b"hello",
        "phone.HEIC": b"x",
    }.items():
        (tmp_path / "in" / name).write_bytes(content)
    save_image(tmp_path / "in/deep.png", np.full((50, 50), 900, np.uint16))
    rows = run_map(model, tmp_path, expected_exit_code=1)
    assert rows.pop("good.jpg")["status"] == "ok" and len(rows) == 5
    for row in rows.values():
        assert (row["status"], row["flooded"], row["buildings_dry"]) == ("failed", "", "") and row["reason"]
    assert "cut.jpg: the file is unreadable" in capsys.readouterr().err
    assert (
        run_map(model, tmp_path, "--bands", "1,1,1", "--scale", "0,4095", inputs=["in/deep.png"])["deep.png"]["unsure"]
        == "true"
    )


def test_map_rerun_processes_only_new_content_and_incomplete_results(model, tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"in/{name}.png", render_mask(create_street_mask()))

    def read_mtimes():
        return {path.stem: path.stat().st_mtime_ns for path in tmp_path.glob("out/masks/*.png")}

    run_map(model, tmp_path)
    original_mtimes = read_mtimes()
    save_image(tmp_path / "in/a.png", render_mask(create_street_mask(flooded=False)))
    (tmp_path / "out/overlays/b.jpg").unlink()
    (tmp_path / "in/c.png").write_bytes(b"broken")
    rows = run_map(model, tmp_path, expected_exit_code=1)
    assert [rows[name]["flooded"] for name in ("a.png", "in/a.png", "c.png", "in/c.png")] == [
        "true",
        "false",
        "true",
        "",
    ]
    assert [name for name, mtime in read_mtimes().items() if mtime != original_mtimes[name]] == ["b"]
    run_map(create_stub_bundle(tmp_path / "other", blur=3), tmp_path, expected_exit_code=1)
    assert read_mtimes()["d"] != original_mtimes["d"]


def test_map_killed_run_resumes(model, tmp_path):
    first_path = save_image(tmp_path / "in/0.png", render_mask(create_street_mask()))
    for index in range(1, 150):
        shutil.copy(first_path, first_path.with_stem(str(index)))
    command = [sys.executable, "-m", "overflight", "map", "in", "--out", "out", "--model", str(model)]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while (
            len(list(tmp_path.glob("out/.overflight-map/[!.]*.json"))) < 5 + os.cpu_count() and process.poll() is None
        ):
            time.sleep(0.005)
        process.kill()
    record_count = len(list(tmp_path.glob("out/.overflight-map/[!.]*.json")))
    assert record_count < 150 and not (tmp_path / "out/summary.csv").exists()
    resumed_process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    # A record is written before its files are installed, so each thread may have left one unfinished.
    reused_count = int(re.search(r"(\d+) inputs? w\w+ already mapped", resumed_process.stderr)[1])
    assert record_count - os.cpu_count() <= reused_count <= record_count and "150 of 150" in resumed_process.stdout
    assert not list(tmp_path.rglob(".partial-*"))


def test_map_imagery_never_overwrites_inputs_or_user_files(model, tmp_path):
    save_image(tmp_path / "survey/images/a.png", render_mask(create_street_mask()))
    truth = save_image(tmp_path / "survey/masks/a.png", create_street_mask()).read_bytes()
    for inputs, message in (("survey", "would overwrite the input"), ("survey/images", "is not a result")):
        with pytest.raises(InputError, match=message):
            overflight.map_imagery(tmp_path / inputs, tmp_path / "survey", model)
    assert (tmp_path / "survey/masks/a.png").read_bytes() == truth
    for _ in range(2):
        assert len(overflight.map_imagery(tmp_path / "survey/images", tmp_path / "survey/images/out", model)) == 1
    with FileLock(tmp_path / "survey/images/out/.overflight-map/lock"), pytest.raises(InputError, match="another run"):
        overflight.map_imagery(tmp_path / "survey/images", tmp_path / "survey/images/out", model)


def test_map_gps_tags_produce_point_layer(model, tmp_path):
    for name, exif in {
        "texas": create_gps_exif((29, 45, 36), (95, 30, 0)),
        "perth": create_gps_exif((31, 57, 0), (115, 51, 0), "SE"),
        "no fix": create_gps_exif((0, 0, 0), (0, 0, 0)),
    }.items():
        save_image(tmp_path / f"in/{name}.jpg", render_mask(create_street_mask()), exif=exif)
    rows = run_map(model, tmp_path, "--geojson")
    assert (rows["texas.jpg"]["longitude"], rows["no fix.jpg"]["longitude"]) == ("-95.5", "")
    points = shapely.get_coordinates(shapely.from_wkb(pyogrio.raw.read(tmp_path / "out/photos.gpkg")[2]))
    assert points.tolist() == [[115.85, -31.95], [-95.5, 29.76]]
    assert json.loads((tmp_path / "out/photos.geojson").read_text())["features"][1]["properties"]["flooded"] is True


def test_map_photo_ignores_transparent_pixels_and_applies_resolution(model, tmp_path):
    alpha = np.full((120, 160), 255, np.uint8)
    alpha[:, :35] = 0
    save_image(tmp_path / "in/a.png", np.dstack([render_mask(create_street_mask()), alpha]))
    assert run_map(model, tmp_path)["a.png"]["buildings_flooded"] == "1"
    assert np.array_equal(read_mask(tmp_path / "out/masks/a.png") == IGNORE, alpha == 0)
    run_map(model, tmp_path, "--resolution", "0.25")
    assert Image.open(tmp_path / "out/overlays/a.jpg").size == (80, 60)


def test_map_imagery_blank_frame_has_no_flood_status(model, tmp_path):
    for name, value in {"lens cap": 3, "sun": 255}.items():
        save_image(tmp_path / f"in/{name}.jpg", np.full((120, 160, 3), value, np.uint8))
    rows = overflight.map_imagery(tmp_path / "in", tmp_path / "out", model)
    assert len(rows) == 2 and all("black or white" in row["reason"] and "flooded" not in row for row in rows)


def test_map_land_cover_model_has_no_flood_columns(tmp_path):
    save_image(tmp_path / "in/a.png", render_mask(create_street_mask() % 7, LAND_SCHEME))
    row = run_map(create_stub_bundle(tmp_path / "land", LAND_SCHEME), tmp_path)["a.png"]
    assert "share_forest" in row and not any("flood" in name for name in row)


def test_map_corrupt_or_newer_bundle_fails(model, tmp_path, capsys):
    save_image(tmp_path / "a.png", render_mask(create_street_mask()))
    bundle_copy = shutil.copytree(model, tmp_path / "copy")
    for name, content, message in (
        ("student/model.onnx", "cut short", "model.onnx is damaged"),
        ("bundle.json", '{"format": 1', "bundle.json is damaged"),
        ("bundle.json", '{"format": 99}', "Upgrade Overflight"),
    ):
        (bundle_copy / name).write_text(content)
        assert main(["map", str(tmp_path / "a.png"), "--out", str(tmp_path / "out"), "--model", str(bundle_copy)]) == 1
        assert message in capsys.readouterr().err
