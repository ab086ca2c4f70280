"""Responders' questions, and answers about a situation. A language model wrote both tables of questions."""

import csv
from pathlib import Path

import pytest

from overflight import InputError, ask, map_imagery
from overflight.cli.main import main
from overflight.vqa.parsing import UnsupportedQuestionError, parse_question
from support.samples import FLOOD_SCHEME
from support.stub_bundle import create_street_mask, render_mask, write_raster
from support.synthetic_town import (
    CLASS_INDICES,
    HOUSES,
    MAIN_STREET,
    SIDE_STREET,
    create_house_polygon,
    create_town_mask,
    create_uncertain_town_mask,
    write_layer,
)

EXPECTED_ANSWERS = {
    "How many buildings are there?": 13,
    "How many homes are cut off?": 6,
    "How many buildings are reachable?": 5,
    "Which houses are flooded?": "7 Mill Lane; 8 Mill Lane",
    "Which buildings are unsure?": "0 Mill Lane; 2 Mill Lane; 10 Mill Lane",
    "Which roads are cut?": "Mill Lane",
    "How many roads are flooded?": 1,
    "Are all buildings dry?": "No",
    "Are any buildings cut off?": "Yes",
    "What share of the buildings is flooded?": 15.4,
    "What is the condition of the road?": "flooded,non flooded",
    "Is there any flood water?": "Yes",
    "How many vehicles are there?": 0,
    "When was it flown?": "The imagery does not say",
    "Is Mill Lane passable?": "No",
    "Is Main Street passable?": "unsure",
    "Is 7 Mill Lane flooded?": "Yes",
    "Is 1 Mill Lane flooded?": "No",
    "Is 2 Mill Lane dry?": "unsure",
    "Is 9 Mill Lane cut off?": "Yes",
}


@pytest.fixture(scope="module")
def result_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("place")
    buildings = write_layer(
        directory / "b.gpkg", [*map(create_house_polygon, HOUSES)], address=[f"{n} Mill Lane" for n in range(13)]
    )
    roads = write_layer(directory / "r.gpkg", [MAIN_STREET, SIDE_STREET], name=["Main Street", "Mill Lane"])
    map_imagery(
        write_raster(directory / "a.tif", render_mask(create_uncertain_town_mask())),
        directory / "out",
        model,
        buildings=buildings,
        roads=roads,
    )
    return directory / "out"


@pytest.mark.parametrize(("question", "expected"), EXPECTED_ANSWERS.items())
def test_ask_situation_matches_expected(result_directory, question, expected):
    assert ask(result_directory, question).answer == expected


@pytest.mark.parametrize(("has_trees", "expected"), [(False, ["Yes", "No", "None"]), (True, ["unsure"] * 3)])
def test_ask_situation_dry_and_passable_only_when_certain(model, tmp_path, has_trees, expected):
    mask = create_town_mask()[:240]
    mask[150:220, 110:150] = CLASS_INDICES["tree"] if has_trees else mask[150:220, 110:150]
    buildings = write_layer(tmp_path / "b.gpkg", [create_house_polygon((130, 165))])
    map_imagery(write_raster(tmp_path / "a.tif", render_mask(mask)), tmp_path / "out", model, buildings=buildings)
    questions = "Is the road passable?", "Are any homes flooded?", "Which homes are cut off?"
    assert [ask(tmp_path / "out", question).answer for question in questions] == expected


def test_ask_uncertain_image_passable_is_unsure(model, tmp_path):
    mask = create_street_mask(flooded=False)
    assert ask(write_raster(tmp_path / "dry.tif", render_mask(mask)), "Is the road passable?", model).answer == "Yes"
    mask[70:] = CLASS_INDICES["water"]
    assert (
        ask(write_raster(tmp_path / "lake.tif", render_mask(mask)), "Is the road passable?", model).answer == "unsure"
    )


def test_ask_applies_read_options(model, result_directory, tmp_path, capsys):
    uint16_path = write_raster(tmp_path / "a.tif", render_mask(create_street_mask())[..., ::-1].astype("uint16") * 4)
    options = ["--model", str(model), "--bands", "3,2,1", "--scale", "0,1020", "--resolution", "0.5"]
    assert main(["ask", str(uint16_path), "How many houses are flooded?", *options]) == 0
    assert main(["ask", str(result_directory), "How many metres of road are flooded?"]) == 0
    assert capsys.readouterr().out.split()[::2] == ["2", "metres"]
    with pytest.raises(InputError, match="is the only option"):
        ask(result_directory, "How many homes are there?", model)


@pytest.mark.parametrize(("table", "min_accuracy"), [("development", 1), ("held-out", 0.9)])
def test_parse_question_responder_questions_reach_min_accuracy(table, min_accuracy):
    def try_parse(question, scope):
        try:
            return parse_question(question, FLOOD_SCHEME, for_situation=scope == "place")
        except UnsupportedQuestionError:
            return None

    rows = list(csv.DictReader(Path(__file__).with_name(f"responders-{table}.csv").read_text("utf-8").splitlines()))
    pairs = [(try_parse(row["question"], row["about"]), try_parse(row["means"], row["about"])) for row in rows]
    assert all((expected is None) == (not row["means"]) for row, (_, expected) in zip(rows, pairs, strict=True))
    assert sum(actual == expected for actual, expected in pairs) >= min_accuracy * len(rows)
