"""All outputs of a run come from one classifier, and none is sure of imagery that the model cannot judge."""

import json
import re
from collections import Counter

import numpy as np
import pyogrio
import pytest
import shapely

import overflight
from overflight.core.uncertainty import UncertaintyReason
from overflight.demo.flight import FlightPlan, write_flight
from support.samples import save_image
from support.stub_bundle import (
    ALL_OUTPUTS,
    BORDER_COLOUR,
    LAKE_COLOUR,
    UTM_GEOREFERENCE,
    create_street_mask,
    create_stub_bundle,
    render_mask,
    write_raster,
)
from support.synthetic_town import (
    CLASS_INDICES,
    UTM_CRS,
    create_shifted_georeference,
    read_features,
    read_totals,
    render_textured_image,
    write_layer,
)

WATER, GRASS, ROOF, ROAD, BACKGROUND = (
    render_mask(CLASS_INDICES[name])
    for name in ("water", "grass", "building non-flooded", "road non-flooded", "background")
)
PLAN = FlightPlan(altitude_m=100, width_px=320)


@pytest.fixture(scope="module")
def flood_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stub") / "model"
    return create_stub_bundle(directory, outputs=ALL_OUTPUTS, max_distance=1)


def create_street(*, flooded=False, is_ood=False):
    pixels = render_mask(create_street_mask(flooded=flooded))
    if is_ood:
        pixels[70:] = BACKGROUND
        pixels[(pixels == GRASS).all(axis=2)] = BACKGROUND
    return pixels


def count_layer_states(output_directory, name, layer):
    meta, _, _, columns = pyogrio.raw.read(output_directory / f"layers/{name}.gpkg", layer=layer)
    return Counter(dict(zip(meta["fields"], columns, strict=True))["state"])


def get_building_counts(row):
    return [row[f"buildings_{state}"] for state in ("flooded", "dry", "unsure")]


def create_random_scene(seed):
    """Return a road and eight houses, under up to three rectangles of flood water or lake."""
    rng = np.random.default_rng(seed)
    pixels = np.tile(GRASS, (160, 240, 1))
    pixels[74:86] = ROAD
    for top, left, height, width in rng.integers((0, 0, 20, 20), (130, 200, 90, 90), (seed % 4, 4)):
        pixels[top : top + height, left : left + width] = WATER if rng.random() < 0.7 else LAKE_COLOUR
    for top in (30, 110):
        for left in range(20, 220, 55):
            pixels[top : top + 20, left : left + 20] = ROOF
    return pixels


@pytest.mark.parametrize("seed", range(8))
def test_map_imagery_all_outputs_agree(model, flood_model, tmp_path, seed):
    stub, pixels, out = (model, flood_model)[seed // 4], create_random_scene(seed), tmp_path / "out"
    inputs = [write_raster(tmp_path / "mosaic.tif", pixels), save_image(tmp_path / "photo.png", pixels)]
    row, photo_row = overflight.map_imagery(inputs, out, stub, resolution=0.5)
    counts, totals = get_building_counts(row), read_totals(out)
    layer_states = count_layer_states(out, "mosaic", "buildings")
    assert sum(counts) == 8
    assert [layer_states[state] for state in ("flooded", "non flooded", "unsure")] == counts
    assert [totals["buildings"][state] for state in ("flooded", "dry", "unsure")] == counts
    assert get_building_counts(photo_row) == counts
    for state in ("flooded", "dry"):
        assert row[f"road_{state}_m"] == pytest.approx(totals["road_m"][state], abs=1)
    assert (row["road_condition"] in ("flooded", "flooded,non flooded")) == bool(totals["road_m"]["flooded"])
    if counts[0] or row["road_flooded_m"]:
        assert row["flooded"]
    if not row["flooded"] and not row["unsure"]:
        assert counts[1] == 8 and row["road_condition"] == "non flooded"
    gallery_rows = re.search(r'"rows": ?(\[.*?\}\])', (out / "report.html").read_text("utf-8"))[1]
    assert [entry["flooded"] for entry in json.loads(gallery_rows)] == [row["flooded"], photo_row["flooded"]]

    def ask_photo(question):
        return overflight.ask(inputs[1], question, stub, resolution=0.5)

    assert ask_photo("How many houses are flooded?").answer == counts[0]
    assert overflight.ask(out, "How many houses are flooded?").answer == counts[0]
    assert ask_photo("What is the condition of the road?").answer == photo_row["road_condition"]
    assert ask_photo("Is the image flooded?").unsure == photo_row["unsure"]


@pytest.mark.parametrize(("flooded", "is_grey"), [(False, False), (True, False), (False, True)])
def test_map_imagery_unsuitable_imagery_has_no_sure_verdict(flood_model, tmp_path, flooded, is_grey):
    reason = UncertaintyReason.GREYSCALE if is_grey else UncertaintyReason.OUT_OF_DISTRIBUTION
    pixels, out = create_street(flooded=flooded, is_ood=True), tmp_path / "out"
    if is_grey:
        pixels = np.tile(BACKGROUND, (130, 160, 1))
        pixels[50:60] = ROAD
    inputs = [write_raster(tmp_path / "mosaic.tif", pixels), save_image(tmp_path / "photo.png", pixels)]
    homes = write_layer(tmp_path / "homes.gpkg", [shapely.box(120, 10, 140, 30)])
    for row in overflight.map_imagery(inputs, out, flood_model, buildings=homes):
        assert reason in row["unsure_reason"]
        assert (get_building_counts(row)[:2], row["road_condition"]) == ([0, 0], "unsure")
    assert set(count_layer_states(out, "mosaic", "roads")) == {"unsure"}
    assert {row["state"] for layer in ("buildings", "roads") for row in read_features(out, layer)} == {"unsure"}
    for source in (inputs[1], out):
        for question in ("Are all the houses dry?", "Is the road passable?", "Is there any flooding?"):
            answer = overflight.ask(source, question, *([flood_model] if source != out else []))
            assert answer.unsure, (source, question)


def test_map_imagery_ood_tile_is_unsure_beside_a_sure_one(flood_model, tmp_path):
    good, dark = (np.tile(create_street(is_ood=is_ood), (1, 2, 1)) for is_ood in (False, True))
    write_raster(tmp_path / "in/good.tif", good)
    write_raster(tmp_path / "in/ood.tif", dark, **create_shifted_georeference(320, 0))
    rows = overflight.map_imagery(tmp_path / "in", tmp_path / "out", flood_model)
    assert [get_building_counts(row) for row in rows] == [[0, 6, 0], [0, 0, 6]]
    assert rows[0]["distance"] < 1 < rows[1]["distance"]
    buildings = read_features(tmp_path / "out", "buildings")
    assert {row["state"] for row in buildings if row["shape"].centroid.x > 320} == {"unsure"}
    assert {row["state"] for row in buildings if row["shape"].centroid.x < 200} == {"dry"}


def test_map_imagery_ood_flight_has_no_dry_building(flood_model, tmp_path):
    pixels = np.tile(create_street(is_ood=True), (2, 2, 1))
    write_flight(tmp_path / "photos", pixels, UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN)
    overflight.map_imagery(tmp_path / "photos", tmp_path / "out", flood_model)
    assert {row["state"] for row in read_features(tmp_path / "out", "buildings")} == {"unsure"}


@pytest.mark.parametrize("is_flight", [False, True])
def test_map_imagery_border_output_splits_terraced_houses(flood_model, tmp_path, is_flight):
    pixels = render_textured_image(np.full((240, 320), CLASS_INDICES["grass"]))
    pixels[100:130, 100:200] = ROOF
    pixels[100:130, 145:155] = BORDER_COLOUR
    if is_flight:
        write_flight(tmp_path / "in", pixels, UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN)
    else:
        write_raster(tmp_path / "in/mosaic.tif", pixels)
    overflight.map_imagery(tmp_path / "in", tmp_path / "out", flood_model)
    assert len(read_features(tmp_path / "out", "buildings")) == 2


def test_map_imagery_lake_is_permanent_water_without_a_layer(flood_model, tmp_path):
    pixels = create_street(flooded=True)
    pixels[80:110, 100:150] = LAKE_COLOUR
    overflight.map_imagery(write_raster(tmp_path / "mosaic.tif", pixels), tmp_path / "out", flood_model)
    water = read_features(tmp_path / "out", "water")
    assert [row["shape"].centroid.x > 100 for row in water] == [bool(row["permanent"]) for row in water]
    assert sum(bool(row["permanent"]) for row in water) == 1


def test_map_imagery_permanent_water_explains_a_lake_in_photos(model, tmp_path):
    mask = np.full((240, 320), CLASS_INDICES["grass"], np.uint8)
    mask[60:180, 80:240] = CLASS_INDICES["water"]
    write_flight(tmp_path / "photos", render_textured_image(mask), UTM_GEOREFERENCE["transform"], UTM_CRS, PLAN)
    photos = sorted((tmp_path / "photos").iterdir())
    photo = photos[len(photos) // 2]

    def map_with_lake(name, lake):
        options = {"permanent_water": write_layer(tmp_path / f"{name}.gpkg", [lake])} if lake else {}
        [row] = overflight.map_imagery(photo, tmp_path / name, model, **options)
        return row["flooded"], row["unsure"]

    assert map_with_lake("no layer", None) == (False, True)
    assert map_with_lake("lake", shapely.box(80, 60, 240, 180)) == (False, False)
    assert map_with_lake("elsewhere", shapely.box(2000, 60, 2100, 180))[0]


def test_map_imagery_permanent_water_keeps_the_open_water_check(model, tmp_path):
    pixels = np.tile(GRASS, (120, 160, 1))
    pixels[np.arange(120) % 12 < 6] = WATER  # Each strip is too narrow to count as a flood.
    pond = write_layer(tmp_path / "pond.gpkg", [shapely.box(0, 0, 10, 6)])
    mosaic = write_raster(tmp_path / "mosaic.tif", pixels)
    [row] = overflight.map_imagery(mosaic, tmp_path / "out", model, permanent_water=pond)
    assert (row["flooded"], row["unsure_reason"]) == (False, UncertaintyReason.OPEN_WATER)


@pytest.mark.parametrize("is_scale_robust", [False, True])
def test_map_imagery_photo_of_unknown_scale_has_approximate_counts(tmp_path, is_scale_robust):
    stub = create_stub_bundle(tmp_path / "model", is_scale_robust=is_scale_robust)
    photo = save_image(tmp_path / "photo.png", create_street())
    [row] = overflight.map_imagery(photo, tmp_path / "unknown", stub)
    assert (row["counts_approximate"], row["unsure"]) == (True, not is_scale_robust)
    [row] = overflight.map_imagery(photo, tmp_path / "known", stub, resolution=0.5)
    assert (row["counts_approximate"], row["unsure"]) == (False, False)
