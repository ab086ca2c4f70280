"""Review files and drawings, applied to a result directory."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from shapely import LineString, Point, box

from overflight import InputError, ask, map_imagery
from overflight.data.crs import WGS84, reproject_geometry
from overflight.situation.review_store import ReviewStore
from support.stub_bundle import render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    UTM_CRS,
    create_house_polygon,
    create_town_mask,
    read_features,
    read_totals,
    transform_to_utm,
    write_layer,
)

FLOODED_HOUSES = [(365, 300), (435, 300)]
DISTANT_HOUSE = (1500, 165)


def transform_to_wgs84(shape):
    return reproject_geometry(transform_to_utm(shape), UTM_CRS, WGS84)


def create_feature(review, shape, **properties):
    geometry = shapely.geometry.mapping(transform_to_wgs84(shape))
    return {"type": "Feature", "properties": {"review": review, **properties}, "geometry": geometry}


def write_features(path, *features):
    path.write_text(json.dumps({"type": "FeatureCollection", "format": 1, "features": features}))
    return path


def read_reviews(result_directory):
    rows = read_features(result_directory, "buildings")
    return {row["address"]: (row["state"], row["review"]) for row in rows if row["review"]}


@pytest.fixture(scope="module")
def town(model, tmp_path_factory):
    """A directory with the layers, the mosaics wet.tif and dry.tif, and the result `dry` of 1 June."""
    directory = tmp_path_factory.mktemp("town")
    mask = create_town_mask()
    write_raster(directory / "wet.tif", render_mask(mask))
    for wet, dry in {
        "water": "grass",
        "road flooded": "road non-flooded",
        "building flooded": "building non-flooded",
    }.items():
        mask[mask == CLASS_INDICES[wet]] = CLASS_INDICES[dry]
    write_raster(directory / "dry.tif", render_mask(mask))
    centres = [*HOUSES, DISTANT_HOUSE]
    addresses = [f"{index} Mühlenweg" for index in range(len(centres))]
    buildings = write_layer(directory / "b.gpkg", [*map(create_house_polygon, centres)], address=addresses)
    distant_road = LineString([(1400, 200), (1600, 200)])
    roads = write_layer(directory / "r.gpkg", [MAIN_STREET, SIDE_STREET, distant_road], name=["Main", "Side", "Far"])
    map_imagery(
        directory / "dry.tif", directory / "dry", model, buildings=buildings, roads=roads, flown_at="2026-06-01T10:00"
    )
    return directory


@pytest.fixture
def result(town, tmp_path):
    return shutil.copytree(town / "dry", tmp_path / "result")


@pytest.mark.parametrize("is_in_place", [False, True])
def test_map_imagery_filled_in_csv_is_applied(model, result, tmp_path, is_in_place):
    rows = list(csv.DictReader((result / "buildings.csv").read_text("utf-8-sig").splitlines()))
    for row in rows:
        row["review"] = {"1 Mühlenweg": "Flooded ", "13 Mühlenweg": "DRY"}.get(row["address"], "")
        row |= {name: row[name].replace(".", ",") for name in ("latitude", "longitude")}
    path = (result if is_in_place else tmp_path) / "buildings.csv"
    with path.open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows * 2)])
    map_imagery([], result, model, review=path)
    assert read_reviews(result) == {"1 Mühlenweg": ("flooded", "flooded"), "13 Mühlenweg": ("dry", "dry")}
    assert read_totals(result)["counts"]["buildings"] == 14


def test_map_imagery_drawings_change_totals_and_undo_restores_them(model, result):
    original_totals, store = read_totals(result), ReviewStore(result)

    def apply_drawing(*features):
        decisions = store.add_features(features)
        map_imagery([], result, model)
        return decisions, read_totals(result)

    closure, totals = apply_drawing(create_feature("closed", LineString([(385, 230), (415, 230)])))
    assert totals["buildings"]["cut_off"] == 6 and ask(result, "Is Side passable?").answer == "No"
    shelter, totals = apply_drawing(create_feature("safe place", Point(400, 480)))
    assert totals["buildings"]["cut_off"] == 0
    drawings, totals = apply_drawing(
        create_feature("water", box(40, 140, 80, 190)),
        create_feature("building", Point(200, 240)),
        create_feature("flooded", LineString([(1450, 200), (1490, 200)])),
    )
    assert totals["buildings"]["flooded"] == 1 and totals["counts"]["buildings"] == 15
    assert totals["flood_water_m2"] == pytest.approx(500, rel=0.02)
    assert ask(result, "How many metres of Far are flooded?").answer == pytest.approx(20, abs=1.5)
    for decision in closure + shelter + drawings:
        store.remove(decision.key)
    totals = apply_drawing()[1]
    assert all(totals[name] == original_totals[name] for name in ("buildings", "road_m", "flood_water_m2"))


def test_map_imagery_newer_flight_reopens_review_until_reviewed_again(model, town, result, tmp_path):
    features = [create_feature("dry", create_house_polygon(centre)) for centre in [*FLOODED_HOUSES, (60, 165)]]
    path = write_features(tmp_path / "review.geojson", *features, create_feature("dry", SIDE_STREET))
    map_imagery(town / "wet.tif", result, model, review=path, flown_at="2026-06-02T10:00")
    map_imagery([], result, model, review=path)
    reopened = ("flooded", "reopened")
    assert read_reviews(result) == {"0 Mühlenweg": ("dry", "dry"), "7 Mühlenweg": reopened, "8 Mühlenweg": reopened}
    assert ask(result, "Is Side passable?").answer == "No"
    assert any("disagrees with the review of 2 buildings" in message for message in read_totals(result)["messages"])
    ReviewStore(result).add_features([features[0], create_feature("dry ground", box(310, 245, 410, 355))])
    map_imagery([], result, model)
    assert read_reviews(result)["7 Mühlenweg"] == ("dry", "dry") and read_totals(result)["buildings"]["cut_off"] <= 1


def test_map_imagery_dated_review_after_newer_flight_is_reopened(model, town, result, tmp_path):
    feature = create_feature("dry", create_house_polygon(FLOODED_HOUSES[0]), seen_at="2026-06-01T10:00:00")
    map_imagery(town / "wet.tif", result, model, flown_at="2026-06-02T10:00")
    map_imagery([], result, model, review=write_features(tmp_path / "review.geojson", feature))
    assert read_reviews(result) == {"7 Mühlenweg": ("flooded", "reopened")}


@pytest.mark.parametrize("flown_at", [None, "2026-06-01"])
def test_map_imagery_format_1_review_holds_until_undated_imagery_disagrees(model, town, tmp_path, flown_at):
    result = tmp_path / "result"
    map_imagery(town / "dry.tif", result, model, buildings=town / "b.gpkg", flown_at=flown_at)
    decision = {"review": "dry", "outline": transform_to_wgs84(create_house_polygon(FLOODED_HOUSES[0])).wkt}
    (result / ".overflight-map/review.decisions").write_text(json.dumps({"format": 1, "decisions": [decision]}))
    map_imagery([], result, model)
    assert read_reviews(result) == {"7 Mühlenweg": ("dry", "dry")}
    map_imagery(town / "wet.tif", result, model)
    assert read_reviews(result) == {"7 Mühlenweg": ("unsure", "reopened")}


def test_map_imagery_point_review_marks_all_addresses_under_roof(model, result, tmp_path):
    points = [Point(55, 165), Point(65, 165), Point(130, 165)]
    addresses = write_layer(tmp_path / "a.gpkg", points, address=["1a Lane", "1b Lane", "2 Lane"])
    review = write_layer(tmp_path / "review.gpkg", points[1:2], Review=["flooded"])
    map_imagery([], result, model, buildings=addresses, review=review)
    answers = [ask(result, f"Is {number} Lane flooded?").answer for number in ("1a", "1b", "2")]
    assert answers == ["Yes", "Yes", "No"] and ask(result, "How many addresses are flooded?").answer == 2


def test_map_imagery_review_without_feature_is_reported(model, result, tmp_path):
    features = create_feature("flooded", LineString([(50, 450), (150, 450)])), create_feature("dry", Point(60, 165))
    map_imagery([], result, model, review=write_features(tmp_path / "review.geojson", *features))
    assert any("1 decisions were not applied" in message for message in read_totals(result)["messages"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,review\nBAAAAAAA,dry", "line 2 .*BAAAAAAA.*no such building"),
        ("latitude,longitude,review\n50,15,dry\n,,flooded", "1 of the reviewed rows have no valid position"),
        ("latitude,longitude,review\n50,15,dry\n50,15,flooded", "same feature"),
        ("latitude,longitude,review\n50,15,dry\n50,16,1", "line 3: invalid review '1'"),
        ("latitude,longitude,review\n50,15,water", "requires a polygon"),
        ("latitude,longitude,review,seen_at\n50,15,dry,01/02/2026", "seen_at: '01/02/2026' is not a time"),
        ("latitude,longitude,state,review\n50,15,dry,", "no row has a value for review"),
        ("latitude,longitude,state\n50,15,dry", "no column named review"),
    ],
)
def test_review_store_update_invalid_table_stores_nothing(result, tmp_path, content, message):
    (path := tmp_path / "review.csv").write_text(content)
    with pytest.raises(InputError, match=f"--review .*{message}"):
        ReviewStore(result).update(path)
    assert not ReviewStore(result).read().decisions


def test_review_store_concurrent_additions_are_all_stored(result):
    features = [create_feature("dry", Point(centre)) for centre in HOUSES]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda feature: ReviewStore(result).add_features([feature]), features))
    decisions = ReviewStore(result).read().decisions
    assert len(decisions) == len(HOUSES)
    assert np.all([decision.seen_at.isoformat() == "2026-06-01T10:00:00" for decision in decisions])
