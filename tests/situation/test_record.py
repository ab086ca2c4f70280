"""An output directory keeps its inputs, layers, options, IDs and reviews, and its situation follows from them."""

import csv
import io
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import shapely

from overflight import InputError, map_imagery
from overflight.cli.main import main
from overflight.core.progress import report_progress
from overflight.data.map_options import MapOptions
from support.stub_bundle import render_mask, write_raster
from support.synthetic_town import (
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_dry_town_mask,
    create_house_polygon,
    create_shifted_georeference,
    create_town_mask,
    read_features,
    read_house_states,
    read_totals,
    write_layer,
    write_review,
)

CHECKOUT = Path(__file__).parents[2]
RELEASE_COMMIT = "08f1700"
ADDRESSES = [f"{number} Mill Lane" for number in range(len(HOUSES))]


def write_homes(path, offset_px=0):
    return write_layer(path, [create_house_polygon((x + offset_px, y)) for x, y in HOUSES], address=ADDRESSES)


def read_by_house(output_directory, column):
    rows = read_features(output_directory, "buildings")
    return {
        centre: min(rows, key=lambda row: row["shape"].distance(shapely.Point(centre)))[column] for centre in HOUSES
    }


@pytest.fixture(scope="module")
def mapped_town(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("record")
    mosaic = write_raster(directory / "town.tif", render_mask(create_town_mask()))
    map_imagery(mosaic, directory / "out", model, flown_at="2026-06-01T10:00")
    mosaic.unlink()
    return directory / "out"


@pytest.fixture
def result(mapped_town, tmp_path):
    """A copy of an output directory, whose input no longer exists."""
    return shutil.copytree(mapped_town, tmp_path / "out")


def test_map_imagery_layers_options_and_ids_hold_until_replaced(result, tmp_path):
    ids = read_by_house(result, "id")
    layers = {"buildings": write_homes(tmp_path / "homes.gpkg"), "roads": tmp_path / "roads.gpkg"}
    write_layer(layers["roads"], [MAIN_STREET, SIDE_STREET], name=["Main Street", "Mill Lane"])
    map_imagery([], result, **layers, incident="June flood", geojson=True)
    for path in layers.values():
        path.unlink()
    result = result.rename(tmp_path / "moved")
    map_imagery([], result, review=write_review(tmp_path / "review.geojson", (60, 165), "flooded"))
    assert list(read_by_house(result, "address").values()) == ADDRESSES and read_by_house(result, "id") == ids
    assert {row["name"] for row in read_features(result, "roads")} == {"Main Street", "Mill Lane"}
    assert (
        read_totals(result)["buildings"]["flooded"] == 3 and read_totals(result)["layers"]["buildings"]["taken"] == 13
    )
    assert "June flood" in (result / "situation.html").read_text() and (result / "situation.roads.geojson").exists()
    map_imagery([], result, buildings=write_homes(tmp_path / "shifted.gpkg", 5), roads="none", geojson=False)
    assert read_by_house(result, "id") == ids and list(read_totals(result)["layers"]) == ["buildings"]
    assert not (result / "situation.roads.geojson").exists()
    assert len(list(result.glob(".overflight-map/reference/*"))) == 1


def test_map_imagery_invalid_layer_keeps_stored_layer(result, tmp_path):
    map_imagery([], result, buildings=write_homes(tmp_path / "homes.gpkg"))
    (tmp_path / "broken.gpkg").write_text("not a layer")
    for options in ({"buildings": tmp_path / "broken.gpkg"}, {"people": "missing"}, {"roads_filter": "type=lane"}):
        with pytest.raises(InputError):
            map_imagery([], result, **options)
    map_imagery([], result, author="A. Analyst")
    assert list(read_by_house(result, "address").values()) == ADDRESSES


def test_map_imagery_newer_flight_reopens_review_and_keeps_ids(result, tmp_path):
    ids = read_by_house(result, "id")
    map_imagery([], result, review=write_review(tmp_path / "review.geojson", (365, 300), "dry"))
    assert read_house_states(result)[365, 300][0] == "dry"
    later_path = write_raster(
        tmp_path / "later.tif", render_mask(create_town_mask()), **create_shifted_georeference(6, 4)
    )
    map_imagery(later_path, result, flown_at="2026-06-02")
    assert read_house_states(result)[365, 300][0] != "dry" and read_by_house(result, "id") == ids


def test_map_imagery_csv_reviewed_in_place_is_applied_and_renamed(result):
    with (result / "buildings.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    next(row for row in rows if row["state"] == "dry")["review"] = "flooded"
    with (result / "buildings.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    edited_content = (result / "buildings.csv").read_bytes()
    with pytest.raises(InputError, match=r"pass --review .*buildings\.csv"):
        map_imagery([], result, incident="June flood")
    map_imagery([], result, review=result / "buildings.csv")
    assert read_totals(result)["buildings"]["flooded"] == 3
    assert (result / "buildings.reviewed-1.csv").read_bytes() == edited_content


def test_map_imagery_geopackage_opened_without_edits_is_replaced(result):
    original_content = (result / "situation.gpkg").read_bytes()
    with closing(sqlite3.connect(result / "situation.gpkg", isolation_level=None)) as database:
        database.execute("pragma journal_mode = wal")
        database.execute("update gpkg_contents set last_change = '2030-01-01T00:00:00.000Z'")
        assert (result / "situation.gpkg").read_bytes() != original_content
        map_imagery([], result, incident="still open")
    assert len(read_features(result, "buildings")) == len(HOUSES)
    with closing(sqlite3.connect(result / "situation.gpkg", isolation_level=None)) as database:
        database.execute("alter table buildings add column note text")
    with pytest.raises(InputError, match=r"situation\.gpkg: .* changed since"):
        map_imagery([], result, incident="edited")


def test_map_remove_names_its_inputs_and_refuses_unknown_ones(result, capsys):
    assert main(["map", "other.tif", "--out", str(result), "--remove"]) == 1
    assert "nothing was removed" in (error := capsys.readouterr().err) and "2026-06-01" in error
    assert main(["map", "--out", str(result), "--remove"]) == 1 and (result / "masks/town.tif").exists()
    assert main(["map", "town.tif", "--out", str(result), "--remove"]) == 0
    assert "Removing the results of 1 inputs: town.tif" in capsys.readouterr().err
    assert not list(result.rglob("*.tif")) and not (result / "situation.json").exists()


def test_map_imagery_cancelled_run_loses_nothing(result, tmp_path):
    labels = []

    def cancel_blending(label, done_count, total_count):
        labels.append(label)
        if label == "Blending" and done_count:
            raise KeyboardInterrupt

    dry_path = write_raster(tmp_path / "dry.tif", render_mask(create_dry_town_mask()))
    with pytest.raises(KeyboardInterrupt), report_progress(cancel_blending):
        map_imagery(dry_path, result, flown_at="2026-06-03", buildings=write_homes(tmp_path / "homes.gpkg"))
    assert "Predicting" in labels and read_house_states(result) == HOUSES
    map_imagery([], result)
    assert read_totals(result)["change"]["dry_again"]["buildings"] == 2 and "buildings" in read_totals(result)["layers"]
    labels.clear()
    with report_progress(cancel_blending):
        map_imagery([], result, review=write_review(tmp_path / "review.geojson", (60, 165), "flooded"))
    assert not {"Predicting", "Blending", "Tracing layers"} & set(labels)


def test_map_full_disk_while_writing_situation_gives_message(result, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = [sys.executable, "-B", "-m", "overflight", "map", "--out", result, "--incident", "June flood"]
    process = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert process.returncode == 1 and "is full" in process.stderr and "Traceback" not in process.stderr
    assert read_house_states(result) == HOUSES
    map_imagery([], result)
    assert "June flood" in (result / "situation.html").read_text()


def test_map_imagery_random_order_gives_one_result(model, tmp_path):
    west_mask = create_dry_town_mask()[:, :388]
    masks = {"2026-06-01": create_dry_town_mask(), "2026-06-02": create_town_mask(), "2026-06-03": west_mask}
    steps = [
        {"inputs": write_raster(tmp_path / day / "flight.tif", render_mask(mask)), "flown_at": day}
        for day, mask in masks.items()
    ]
    steps += [{"buildings": write_homes(tmp_path / "homes.gpkg")}]
    steps += [{"roads": write_layer(tmp_path / "roads.gpkg", [MAIN_STREET, SIDE_STREET])}]
    for centre, review, day in (((435, 300), "dry", "2026-06-01"), ((540, 165), "flooded", "2026-06-02")):
        times = {"reviewed_at": f"{day}T18:00:00Z", "seen_at": f"{day}T00:00:00"}
        steps += [{"review": write_review(tmp_path / f"{day}.geojson", centre, review, **times)}]
    outcomes = []
    for seed in range(3):
        output_directory, rng, pending = tmp_path / f"out {seed}", random.Random(seed), {}
        for step in rng.sample(steps, len(steps)):
            # A layer or a review that precedes every flight is passed together with the first flight.
            if "inputs" in step or output_directory.exists():
                map_imagery(**{"inputs": []} | pending | step, out=output_directory, model=model)
                pending = {}
            elif pending.keys() & step.keys():
                map_imagery(**steps[0] | pending, out=output_directory, model=model)
                pending = step
            else:
                pending |= step
        columns = ("state", "access", "review", "seen_at", "change", "address")
        outcomes.append([read_totals(output_directory), *(read_by_house(output_directory, name) for name in columns)])
    assert outcomes[0] == outcomes[1] == outcomes[2]
    states = outcomes[0][1]
    assert (states[365, 300], states[540, 165]) == ("dry", "flooded") and states[435, 300] != "dry"


def test_map_imagery_directory_of_release_extends_with_ids_layers_and_reviews(model, mosaic, tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT, "components", ":!*flood_model*"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"commit {RELEASE_COMMIT} is not in the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    result, review_path = tmp_path / "out", write_review(tmp_path / "review.geojson", (60, 165), "flooded")
    old_model = shutil.copytree(model, tmp_path / "old model")
    (old_model / "bundle.json").write_text(json.dumps(json.loads((model / "bundle.json").read_text()) | {"format": 3}))
    options = ["--out", result, "--model", old_model, "--buildings", write_homes(tmp_path / "homes.gpkg")]
    command = [sys.executable, "-m", "overflight", "map", mosaic, *options, "--review", review_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "release/components")}, check=True)
    assert "flights" not in read_totals(result)
    ids = read_by_house(result, "id")
    mosaic.unlink()
    far_path = write_raster(
        tmp_path / "far.tif", render_mask(create_town_mask()), **create_shifted_georeference(900, 0)
    )
    map_imagery(far_path, result, model)
    assert read_by_house(result, "id") == ids and list(read_by_house(result, "address").values()) == ADDRESSES
    assert read_by_house(result, "review")[60, 165] == "flooded"
    assert read_totals(result)["buildings"]["flooded"] == 5 and read_totals(result)["inputs"]["placed"] == 2
    assert "another model predicted: 1, such as town.tif" in read_totals(result)["messages"][-1]


def test_map_imagery_docstring_names_every_option():
    assert all(f"        {name}: " in map_imagery.__doc__ for name in MapOptions.model_fields)
