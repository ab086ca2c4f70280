"""Questions on depth, people, routes, streets and units, and answers that lack evidence."""

import numpy as np
import pytest
import rasterio

from overflight import InputError, ask, map_imagery
from overflight.cli.main import main
from support.stub_bundle import UTM_GEOREFERENCE, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    UTM_CRS,
    create_house_polygon,
    create_town_mask,
    write_layer,
)
from support.terrain_scenes import write_grid

ADDRESSES = [
    *(f"{number} Water Street" for number in range(1, 8)),
    *(f"Hauptstraße {number}" for number in range(1, 5)),
    "5, Rue de l'Église",
    None,
]
RESIDENTS = [*["1"] * 7, "2", "5", "10", "20", "40", "many"]
EXPECTED_ANSWERS = {
    "How many houses on Hauptstraße are flooded?": 2,
    "how many homes in hauptstr. are cut off": 5,
    "How many houses on Water St are flooded?": 0,
    "Are all homes on Water Street dry?": "Yes",
    "Is Hauptstrasse passable?": "No",
    "Is there water on Hauptstraße?": "Yes",
    "Is Hauptstraße 1 flooded?": "Yes",
    "Is 3 Hauptstraße flooded?": "No",
    "Is 5 rue de l'eglise cut off?": "Yes",
    "What is the status of 1 Water Street?": "non flooded",
    "When was 1 Water Street seen?": "2026-06-01 10:00:00 to 2026-06-01 10:00:00",
    "How many feet of Hauptstraße are flooded?": pytest.approx(148, abs=15),
    "How many km of road are flooded?": pytest.approx(0.045, abs=0.005),
    "How many hectares are flooded?": pytest.approx(0.33, abs=0.01),
    "How large is the flood in ft²?": pytest.approx(35_650, rel=0.03),
    "How many people are affected?": 7,
    "How many residents are cut off?": 77,
    "How many people live on Water Street?": 7,
    "How many people live at Hauptstraße 2?": 5,
    "Who is flooded?": "Hauptstraße 2; Hauptstraße 1",
    "How deep is the water?": pytest.approx(1, abs=0.1),
    "How deep is the water on Hauptstraße, in inches?": pytest.approx(39, abs=4),
    "What is the depth at Hauptstraße 1?": pytest.approx(0.7, abs=0.15),
    "How deep is the water at 1 Water Street?": 0,
    "Where is the water deepest?": "Hauptstraße",
    "How many homes are in more than 0.2 m of water?": 2,
    "How many homes are in more than 4 feet of water?": 0,
    "Which roads are deeper than 30cm?": "Hauptstraße",
    "Is there a dry route to Hauptstraße 3?": "No",
    "Is there a route from 1 Water Street to 3 Water Street?": "Yes",
    "How far is it from 1 Water Street to 3 Water Street in feet?": pytest.approx(345, abs=45),
}


@pytest.fixture(scope="module")
def directory(model, tmp_path_factory):
    """A directory with the result `full`, which has all layers, and `bare`, which has none."""
    directory = tmp_path_factory.mktemp("town")
    mask = create_town_mask()
    mosaic = write_raster(directory / "a.tif", render_mask(mask))
    rows, columns = np.indices(mask.shape)
    terrain = 30 + np.maximum(np.abs(rows - 299.5) / 45, np.abs(columns - 399.5) / 80)
    map_imagery(
        mosaic,
        directory / "full",
        model,
        buildings=write_layer(
            directory / "b.gpkg", [*map(create_house_polygon, HOUSES)], address=ADDRESSES, n=RESIDENTS
        ),
        roads=write_layer(directory / "r.gpkg", [MAIN_STREET, SIDE_STREET], name=["Water Street", "Hauptstraße"]),
        dem=write_grid(directory / "t.tif", terrain, UTM_GEOREFERENCE["transform"], UTM_CRS, "m"),
        people="n",
        flown_at="2026-06-01T10:00",
    )
    mask[mask == CLASS_INDICES["road flooded"]] = CLASS_INDICES["water"]
    mask[mask == CLASS_INDICES["road non-flooded"]] = CLASS_INDICES["grass"]
    map_imagery(write_raster(directory / "b.tif", render_mask(mask)), directory / "bare", model)
    return directory


@pytest.mark.parametrize(("question", "expected"), EXPECTED_ANSWERS.items())
def test_ask_situation_with_all_layers_matches_expected(directory, question, expected):
    assert ask(directory / "full", question).answer == expected


def test_ask_depth_agrees_with_raster_and_states_its_range(directory, capsys):
    assert main(["ask", str(directory / "full"), "How deep is the water?"]) == 0
    output = capsys.readouterr()
    with rasterio.open(directory / "full/depth.tif") as raster:
        assert float(output.out.removesuffix(" metres\n")) == pytest.approx(raster.read(1).max(), abs=0.05)
    assert "not above a floor" in output.err


def test_ask_route_names_blocking_segment(directory):
    answer = ask(directory / "full", "How does a truck get to Hauptstraße 3?")
    assert answer.evidence["status"] == "none" and "Hauptstraße" in answer.answer


def test_ask_summary_has_totals(directory):
    summary = ask(directory / "full", "Give me a summary").answer
    assert "Buildings: 2 flooded, 11 dry" in summary and "People: 7 flooded" in summary and "deepest" in summary
    assert "Buildings: 0 flooded, 7 dry" in ask(directory / "full", "Summarise Water Street").answer


def test_ask_people_without_value_is_unsure(directory):
    answer = ask(directory / "full", "How many people are cut off?")
    assert answer.unsure and answer.evidence["buildings_without_value"] == 1


@pytest.mark.parametrize(
    "question",
    ["Is the road passable?", "Which roads are cut?", "Is the road flooded?", "What is the road's condition?"],
)
def test_ask_no_roads_found_is_unsure(directory, question):
    answer = ask(directory / "bare", question)
    assert answer.answer == "unsure" and "--roads" in answer.evidence["unsure_reason"]


def test_ask_count_reports_unknown_access_on_standard_error(directory, capsys):
    answer = ask(directory / "bare", "How many homes are reachable?")
    assert (answer.answer, answer.unsure) == (0, True) and answer.evidence["unknown"] >= 11
    assert main(["ask", str(directory / "bare"), "How many homes are reachable?"]) == 0
    output = capsys.readouterr()
    assert output.out == "0\n" and f"{answer.evidence['unknown']} of the buildings are of unknown access" in output.err


@pytest.mark.parametrize(
    ("question", "option"),
    [
        ("How deep is the water?", "--dem"),
        ("How many homes are in over a metre of water?", "--dem"),
        ("How many people are affected?", "--people"),
        ("How many homes are newly flooded?", "--before"),
        ("Is Mill Lane passable?", "--roads"),
    ],
)
def test_ask_missing_data_names_option(directory, question, option):
    with pytest.raises(InputError, match=option):
        ask(directory / "bare", question)


@pytest.mark.parametrize(
    "question", ["Is 17 Water Street dry?", "Is Water Street East passable?", "How many vehicles are on Hauptstraße?"]
)
def test_ask_partly_matching_name_raises(directory, question):
    with pytest.raises(InputError, match="cannot answer"):
        ask(directory / "full", question)
