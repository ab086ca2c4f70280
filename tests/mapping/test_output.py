"""A command replaces or deletes only the files that it wrote and that are unmodified."""

import csv
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import overflight
from overflight import InputError
from overflight.cli.main import main
from overflight.core import output_manifest
from support.samples import FLOOD_SCHEME, LAND_SCHEME, create_random_mask, save_image
from support.stub_bundle import create_street_mask, create_stub_bundle, render_mask, write_raster


@pytest.fixture
def run_map(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_map(*inputs, model=model, **options):
        overflight.map_imagery(inputs, "out", model, **options)
        with (tmp_path / "out/summary.csv").open(encoding="utf-8-sig") as file:
            return {row["image"]: row for row in csv.DictReader(file)}

    return run_map


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and ".overflight-map" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def list_masks(tmp_path):
    return sorted(read_files(tmp_path / "out/masks"))


def test_map_imagery_second_flight_retains_first_with_missing_source(run_map, tmp_path):
    save_image(tmp_path / "monday/DJI_0001.JPG", render_mask(create_street_mask()))
    save_image(tmp_path / "tuesday/DJI_0001.JPG", render_mask(create_street_mask(flooded=False)))
    (tmp_path / "monday/bad.jpg").write_bytes(b"")
    run_map("monday")
    first_masks = read_files(tmp_path / "out/masks")
    for _ in range(2):
        rows = run_map("tuesday")
        assert {name: row["flooded"] for name, row in rows.items()} == {
            "DJI_0001.JPG": "true",
            "bad.jpg": "",
            "tuesday/DJI_0001.JPG": "false",
        }
        assert first_masks.items() < read_files(tmp_path / "out/masks").items()
        shutil.rmtree(tmp_path / "monday", ignore_errors=True)
    with pytest.raises(InputError, match=r"another model, with other classes, for .*monday"):
        run_map("tuesday", model=create_stub_bundle(tmp_path / "other", LAND_SCHEME))


def test_map_imagery_renamed_or_moved_input_is_one_input_and_deleted_input_stays(run_map, tmp_path):
    for index, name in enumerate("abc"):
        save_image(tmp_path / f"in/{name}.png", render_mask(create_street_mask((120, 160 + index))))
    run_map("in")
    (tmp_path / "in/a.png").rename(tmp_path / "in/d.png")
    (tmp_path / "in/b.png").unlink()
    assert list(run_map("in")) == list_masks(tmp_path) == ["b.png", "c.png", "d.png"]
    (tmp_path / "in").rename(tmp_path / "moved")
    assert list(run_map("moved")) == list_masks(tmp_path) == ["b.png", "c.png", "d.png"]


@pytest.mark.parametrize("modified_name", ["masks/a.png", "layers/b.gpkg", "summary.csv"])
def test_map_imagery_modified_result_raises(run_map, tmp_path, modified_name):
    save_image(tmp_path / "in/a.png", render_mask(create_street_mask()))
    write_raster(tmp_path / "in/b.tif", render_mask(create_street_mask()))
    run_map("in")
    path = tmp_path / "out" / modified_name
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    original_files = read_files(tmp_path / "out")
    with pytest.raises(InputError, match=f"{modified_name}: Overflight did not write this, or it was changed"):
        run_map("in", model=create_stub_bundle(tmp_path / "other", blur=3))
    assert read_files(tmp_path / "out") == original_files


def test_map_imagery_modified_mask_survives_rerun_and_removal(run_map, tmp_path):
    for name in "ab":
        save_image(tmp_path / f"in/{name}.png", render_mask(create_street_mask(flooded=name == "a")))
    run_map("in")
    modified_bytes = save_image(tmp_path / "out/masks/a.png", create_street_mask()).read_bytes()
    assert run_map("in")["a.png"]["status"] == "ok"
    assert list(run_map("in/a.png", remove=True)) == ["b.png"]
    assert (tmp_path / "out/masks/a.png").read_bytes() == modified_bytes


def test_map_imagery_user_files_are_not_overwritten(run_map, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (29, 45, 36), 3: "W", 4: (95, 30, 0)}
    save_image(tmp_path / "in/a.jpg", render_mask(create_street_mask()), exif=exif)
    run_map("in")
    for name in ("photos.geojson", "masks/b.png"):
        (tmp_path / "out" / name).write_text("mine")
    save_image(tmp_path / "in/b.png", render_mask(create_street_mask()))
    assert "masks/b.png: Overflight did not write" in run_map("in")["b.png"]["reason"]
    with pytest.raises(InputError, match=r"photos\.geojson"):
        run_map("in", geojson=True)
    assert read_files(tmp_path / "out").items() >= {("photos.geojson", b"mine"), ("masks/b.png", b"mine")}


def test_map_invalid_option_preserves_results(run_map, model, tmp_path):
    save_image(tmp_path / "in/a.png", render_mask(create_street_mask()))
    write_raster(tmp_path / "in/b.tif", render_mask(create_street_mask()))
    run_map("in")
    original_files = read_files(tmp_path / "out")
    assert main(["map", "in", "--out", "out", "--model", str(model), "--bands", "7,2,1"]) == 1
    assert read_files(tmp_path / "out") == original_files


def test_map_imagery_killed_during_install_resumes(run_map, tmp_path, monkeypatch):
    save_image(tmp_path / "in/a.png", render_mask(create_street_mask()))
    run_map("in", resolution=0.25)
    moves = iter([shutil.move])
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(output_manifest.shutil, "move", lambda *paths: next(moves, lambda *_: sys.exit())(*paths))
        run_map("in", resolution="none")
    assert list(run_map("in", resolution="none")) == ["a.png"]
    assert np.array_equal(Image.open(tmp_path / "out/masks/a.png"), create_street_mask())


def test_map_full_disk_is_reported(model, tmp_path):
    write_raster(
        tmp_path / "a.tif",
        render_mask(create_random_mask(0, FLOOD_SCHEME, (900, 900), ignore=False))
        ^ np.random.default_rng(0).integers(0, 8, (900, 900, 3), np.uint8),
    )

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = [sys.executable, "-B", "-m", "overflight", "map", "a.tif", "--out", "out", "--model", str(model)]
    process = subprocess.run(command, cwd=tmp_path, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert process.returncode == 1 and "is full" in process.stderr and "Replace or remove" not in process.stderr


def test_repair_overwrites_only_unmodified_outputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "in/a.png", create_street_mask())
    labels = save_image(tmp_path / "labels/a.png", create_street_mask(flooded=False)).read_bytes()

    def run_repair(output_directory, *options):
        return main(["repair", "in", "--classes", "floodnet", "--out", output_directory, *options])

    assert run_repair("labels") == 1 and "a.png: Overflight did not write" in capsys.readouterr().err
    assert (tmp_path / "labels/a.png").read_bytes() == labels and not (tmp_path / "labels/added").exists()
    assert run_repair("out") == run_repair("out", "--settings", "contest") == 0
    (tmp_path / "out/a.png").write_bytes(labels)
    assert run_repair("out") == 1


@pytest.mark.parametrize("name", ["notes.txt", "README.md", "student/mine.txt"])
def test_slim_overwrites_only_unmodified_copy(model, tmp_path, capsys, name):
    command = ["slim", str(model), "--out", str(tmp_path / "slim")]
    assert main(command) == main(command) == 0
    (tmp_path / "slim" / name).write_text("mine")
    assert main(command) == 1 and name in capsys.readouterr().err
    assert (tmp_path / "slim" / name).read_text() == "mine"


def test_ask_overwrites_only_evidence_files(model, tmp_path):
    photo_path = save_image(tmp_path / "a.png", render_mask(create_street_mask()))
    for question in ("How many houses are there?", "Is the road flooded?"):
        overflight.ask(photo_path, question, model, evidence=tmp_path / "why.jpg")
    assert Image.open(tmp_path / "why.jpg").convert("RGB").width == 1024
    user_file = save_image(tmp_path / "b.jpg", render_mask(create_street_mask()))
    with pytest.raises(InputError, match=r"b\.jpg: Overflight did not write"):
        overflight.ask(photo_path, "Is the road flooded?", model, evidence=user_file)
