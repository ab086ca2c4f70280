"""Several flights in one output directory: the newest usable imagery decides, and doubt is never dry."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from overflight import InputError, map_imagery
from overflight.cli.main import main
from overflight.core.progress import report_progress
from overflight.core.times import is_plausible_capture_time
from overflight.data.camera_tags import read_camera_tags
from overflight.data.images import read_photo
from overflight.demo.flight import FlightPlan, save_drone_photo, write_flight
from overflight.mapping import provisional
from overflight.mapping.situation_builder import SituationBuilder
from overflight.photogrammetry.flights import assign_flight_indices, split_at_gaps
from support.stub_bundle import UTM_GEOREFERENCE, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    UTM_CRS,
    create_dry_town_mask,
    create_house_polygon,
    create_shifted_georeference,
    create_town_mask,
    read_features,
    read_house_states,
    read_totals,
    render_textured_image,
    write_layer,
    write_mosaic,
)

MONDAY, TUESDAY = "2026-06-01T10:00:00", "2026-06-02T10:00:00"
FLOODED_HOUSES = [centre for centre, (state, _) in HOUSES.items() if state == "flooded"]


def count_buildings(output_directory):
    return {state: count for state, count in read_totals(output_directory)["buildings"].items() if count}


def test_map_later_flood_replaces_dry_flight_and_reports_change(model, tmp_path, capsys):
    output_directory = tmp_path / "out"
    map_imagery(write_mosaic(tmp_path / "flood.tif", create_town_mask(), TUESDAY), output_directory, model)
    dry_path = write_mosaic(tmp_path / "dry.tif", create_dry_town_mask())
    assert main(["map", str(dry_path), "--out", str(output_directory), "--flown-at", MONDAY]) == 0
    assert "6 cut off, 0 of unknown access. Change: 2 newly flooded, 0 dry again." in capsys.readouterr().out
    assert read_house_states(output_directory) == HOUSES
    totals = read_totals(output_directory)
    assert [flight["to"] for flight in totals["flights"]] == [MONDAY, TUESDAY] and not totals["messages"]
    assert totals["change"]["newly_flooded"]["road_m"] == pytest.approx(45, abs=6)
    for layer in ("buildings", "roads", "survey"):
        assert {row["seen_at"] for row in read_features(output_directory, layer)} == {TUESDAY}
    assert SituationBuilder(output_directory).compute_situation(until=0).compute_totals()["buildings"]["dry"] == 13


def test_map_imagery_partial_later_flight_updates_only_its_ground(model, tmp_path):
    flood_path = write_mosaic(tmp_path / "flood.tif", create_town_mask(), MONDAY)
    east_path = write_mosaic(
        tmp_path / "east.tif", create_dry_town_mask()[:, 412:], TUESDAY, **create_shifted_georeference(412, 0)
    )
    map_imagery([east_path, flood_path], tmp_path / "out", model)
    rows = read_features(tmp_path / "out", "buildings")
    assert all(row["seen_at"] == (TUESDAY if row["shape"].centroid.x > 412 else MONDAY) for row in rows)
    states = read_house_states(tmp_path / "out")
    assert [states[centre][0] for centre in FLOODED_HOUSES] == ["flooded", "dry"]
    assert [row["shape"].centroid.x for row in rows if row["change"] == "dry again"] == [pytest.approx(435, abs=2)]
    areas_m2 = {row["seen_at"]: row["area_m2"] for row in read_features(tmp_path / "out", "survey")}
    assert areas_m2 == pytest.approx({MONDAY: 412 * 130, TUESDAY: 188 * 130}, rel=0.03)


@pytest.mark.parametrize(
    ("dry_time", "expected_state"),
    [("2026-06-01T07:00", "flooded"), ("2026-06-01T17:00", "unsure"), (None, "unsure")],
)
def test_map_imagery_flood_outnumbered_on_same_day_is_never_dry(model, tmp_path, dry_time, expected_state):
    paths = [write_mosaic(tmp_path / "flood.tif", create_town_mask(), MONDAY)]
    for index in range(3):
        paths.append(write_mosaic(tmp_path / f"dry {index}.tif", create_dry_town_mask()[: 520 - index], dry_time))
    map_imagery(paths, tmp_path / "out", model)
    states = read_house_states(tmp_path / "out")
    assert [states[centre][0] for centre in FLOODED_HOUSES] == [expected_state] * 2
    assert states[365, 450][1] != "open" and states[60, 165] == ("dry", "open")
    messages = read_totals(tmp_path / "out")["messages"]
    assert any("--flown-at" in message for message in messages) == (expected_state == "unsure")


def test_map_imagery_overlapping_surveys_on_one_grid_are_not_joined_as_tiles(model, tmp_path):
    paths = [
        write_mosaic(tmp_path / "a.tif", create_town_mask()),
        write_mosaic(tmp_path / "b.tif", create_dry_town_mask()[:, 300:], **create_shifted_georeference(300, 0)),
    ]
    map_imagery(paths, tmp_path / "out", model)
    assert count_buildings(tmp_path / "out") == {"dry": 11, "unsure": 2}
    map_imagery(paths[0], tmp_path / "out", flown_at=TUESDAY)
    map_imagery(paths[1], tmp_path / "out", flown_at=MONDAY)
    map_imagery(paths, tmp_path / "out")
    assert read_house_states(tmp_path / "out") == HOUSES


def test_map_imagery_later_grey_flight_keeps_flood_and_confirms_nothing(model, tmp_path):
    grass_mask = np.full((520, 600), CLASS_INDICES["grass"], np.uint8)
    paths = [
        write_mosaic(tmp_path / "flood.tif", create_town_mask(), MONDAY),
        write_mosaic(tmp_path / "grey.tif", grass_mask, TUESDAY, is_grey=True),
    ]
    map_imagery(paths, tmp_path / "out", model)
    counts = count_buildings(tmp_path / "out")
    assert (counts["flooded"], counts["unsure"]) == (2, 11)
    assert {row["seen_at"] for row in read_features(tmp_path / "out", "buildings")} == {MONDAY}


def test_map_imagery_uncertain_tile_leaves_adjacent_tile_sure(model, tmp_path):
    pixels = render_mask(create_town_mask())
    west_pixels = pixels[:, :300].copy()
    write_raster(tmp_path / "tiles/west.tif", west_pixels[..., :1].repeat(3, axis=2))
    write_raster(tmp_path / "tiles/east.tif", pixels[:, 300:], **create_shifted_georeference(300, 0))
    homes_path = tmp_path / "homes.gpkg"
    write_layer(homes_path, [create_house_polygon(centre) for centre in HOUSES])
    map_imagery(tmp_path / "tiles", tmp_path / "out", model, buildings=homes_path)
    rows = [row for row in read_features(tmp_path / "out", "buildings") if row["source"] == "layer"]
    assert "dry" not in {row["state"] for row in rows if row["shape"].centroid.x < 300}
    assert {row["state"] for row in rows if row["shape"].centroid.x > 330} == {"dry", "flooded"}


@pytest.mark.parametrize("is_one_directory", [True, False])
def test_map_imagery_dry_day_supplies_submerged_house_and_road(model, tmp_path, is_one_directory):
    mask = create_town_mask()
    mask[255:345, 320:480] = CLASS_INDICES["water"]
    dry_directory = tmp_path / ("out" if is_one_directory else "dry")
    map_imagery(write_mosaic(tmp_path / "dry.tif", create_dry_town_mask(), MONDAY), dry_directory, model)
    before = None if is_one_directory else dry_directory
    map_imagery(write_mosaic(tmp_path / "flood.tif", mask, TUESDAY), tmp_path / "out", model, before=before)
    assert read_house_states(tmp_path / "out") == HOUSES
    totals = read_totals(tmp_path / "out")
    assert totals["road_m"]["flooded"] == pytest.approx(45, abs=8)
    assert totals["change"]["newly_flooded"]["buildings"] == 2


@pytest.mark.parametrize(("dry_time", "expected_state"), [("2026-06-01T07:00", "flooded"), (None, "unsure")])
def test_map_imagery_dry_pass_of_same_or_unknown_day_supplies_submerged_house(
    model, tmp_path, dry_time, expected_state
):
    mask = create_town_mask()
    mask[255:345, 320:480] = CLASS_INDICES["water"]
    write_mosaic(tmp_path / "in/dry.tif", create_dry_town_mask(), dry_time)
    write_mosaic(tmp_path / "in/flood.tif", mask, MONDAY)
    map_imagery(tmp_path / "in", tmp_path / "out", model)
    assert [read_house_states(tmp_path / "out")[centre][0] for centre in FLOODED_HOUSES] == [expected_state] * 2
    assert read_totals(tmp_path / "out")["road_m"][expected_state] > 35


def test_map_imagery_later_before_reports_no_change(model, tmp_path):
    map_imagery(write_mosaic(tmp_path / "flood.tif", create_town_mask(), TUESDAY), tmp_path / "flood", model)
    dry_path = write_mosaic(tmp_path / "dry.tif", create_dry_town_mask(), MONDAY)
    map_imagery(dry_path, tmp_path / "out", model, before=tmp_path / "flood")
    totals = read_totals(tmp_path / "out")
    assert "change" not in totals and "later than this imagery" in totals["messages"][0]


def write_photos(directory, mask, get_time):
    """Simulate a flight over `mask`. `get_time` gives the time of each photo from its index and its default time."""
    plan = FlightPlan(altitude_m=100, width_px=320, overlap=0.5)
    write_flight(directory, render_textured_image(mask), UTM_GEOREFERENCE["transform"], UTM_CRS, plan)
    for index, path in enumerate(sorted(directory.iterdir())):
        tags = read_camera_tags(path)
        save_drone_photo(path, read_photo(path), tags.model_copy(update={"time": get_time(index, tags.time)}))
    return directory


def test_map_imagery_refilled_card_and_second_pilot_give_two_flights(model, tmp_path):
    card_directory, output_directory = tmp_path / "card", tmp_path / "out"
    write_photos(card_directory, create_town_mask(), lambda index, time: time + timedelta(1, hours=2 * (index >= 10)))
    photo_count = len(map_imagery(card_directory, output_directory, model))
    map_imagery(write_photos(card_directory, create_dry_town_mask(), lambda _, time: time), output_directory)
    assert len(list(output_directory.glob("masks/**/*.png"))) == 2 * photo_count
    assert [flight["inputs"] for flight in read_totals(output_directory)["flights"]] == [photo_count] * 2
    assert count_buildings(output_directory) == {"flooded": 2, "dry": 11, "cut_off": 6}
    assert not read_totals(output_directory)["messages"]
    map_imagery("2026-06-02", output_directory, remove=True)
    assert count_buildings(output_directory) == {"dry": 13}
    assert len(list(output_directory.glob("masks/**/*.png"))) == photo_count


def test_map_imagery_undated_photo_flights_that_disagree_are_unsure(model, tmp_path):
    for name, mask in {"a": create_town_mask(), "b": create_dry_town_mask()}.items():
        write_photos(tmp_path / "photos" / name, mask, lambda *_: None)
    map_imagery(tmp_path / "photos", tmp_path / "out", model)
    assert count_buildings(tmp_path / "out") == {"dry": 11, "unsure": 2}
    assert "--flown-at" in read_totals(tmp_path / "out")["messages"][0]


def test_map_imagery_large_flight_writes_provisional_situation_first(model, tmp_path, monkeypatch):
    monkeypatch.setattr(provisional, "MIN_PHOTO_COUNT", 20)
    plan = FlightPlan(altitude_m=100, width_px=320, overlap=0.8)
    image = render_textured_image(create_town_mask())
    photo_count = len(write_flight(tmp_path / "photos", image, UTM_GEOREFERENCE["transform"], UTM_CRS, plan))
    snapshots = []

    def read_snapshot(label, done_count, total_count):
        if (label, done_count, total_count) == ("Mapping photos", 0, photo_count):
            snapshots.append(read_totals(tmp_path / "out"))

    with report_progress(read_snapshot):
        map_imagery(tmp_path / "photos", tmp_path / "out", model)
    [first], final = snapshots, read_totals(tmp_path / "out")
    assert first["provisional"] and "provisional" in first["messages"][0] and first["buildings"]["flooded"] == 2
    assert first["inputs"]["placed"] < 0.4 * photo_count and first["surveyed_m2"] > 0.95 * final["surveyed_m2"]
    assert not final["provisional"] and not final["messages"] and read_house_states(tmp_path / "out") == HOUSES


def test_assign_flight_indices_joins_one_day_and_short_gap_over_midnight():
    hours = np.array([49, 9, 23.5, 24.5, np.nan, 60])
    assert assign_flight_indices(3600 * hours).tolist() == [2, 1, 1, 1, 0, 2]


def test_split_at_gaps_limits_duration_of_continuous_flying():
    seconds = np.arange(0, 8 * 3600, 60.0)
    passes = split_at_gaps(seconds)
    assert sum(map(len, passes)) == len(seconds) and all(20 * 60 < np.ptp(seconds[p]) <= 90 * 60 for p in passes)


@pytest.mark.parametrize("text", ["1970-01-01T09:00", "2000-01-01T00:03", "2017-01-01T00:12", "2999-06-01T10:00"])
def test_is_plausible_capture_time_rejects_unset_clock(text):
    assert not is_plausible_capture_time(datetime.fromisoformat(text))


def test_map_imagery_ambiguous_flown_at_raises(model, mosaic, tmp_path):
    with pytest.raises(InputError, match=r"--flown-at 01/06/2026: .* Write the year first"):
        map_imagery(mosaic, tmp_path / "out", model, flown_at="01/06/2026")
