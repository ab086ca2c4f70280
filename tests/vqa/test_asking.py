import json

import numpy as np
import pytest
from PIL import Image

import overflight
from overflight.bundle.bundle import Bundle
from overflight.cli.main import main
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.images import LoadedImage
from overflight.vqa.grounded import compute_grounded_answer
from overflight.vqa.parsing import UnsupportedQuestionError, parse_question
from overflight.vqa.query import Query
from support.samples import FLOOD_SCHEME, LAND_SCHEME, save_image
from support.stub_bundle import create_street_mask, render_mask

EXPECTED_ANSWERS = {
    "How many buildings are in this image?": 3,
    "How many buildings can be seen in the image?": 3,
    "How many buildings are flooded in this image?": 2,
    "How many non flooded buildings can be seen in this image?": 1,
    "HOW MANY HOUSES ARE SUBMERGED": 2,
    "how many homes aren't flooded": 1,
    "How many houses are under water?": 2,
    "How many non-flooded houses are there?": 1,
    "Count the dry buildings, please.": 1,
    "What's the number of houses that are not dry?": 2,
    "How many cars do you see?": 1,
    "How many swimming pools are there?": 0,
    "Is there any water?": "Yes",
    "Are there any pools in the photo?": "No",
    "Is there a flooded house?": "Yes",
    "Are any buildings dry?": "Yes",
    "Are all the houses flooded?": "No",
    "Does the image contain trees?": "No",
    "What share of the image is water?": 12.5,
    "What percentage of this photo is covered by water?": 12.5,
    "How much water is there?": 12.5,
    "What percent of the houses are flooded?": 66.7,
    "How much of the road is flooded?": 51.0,
    "What share of the image is flooded road?": 4.2,
    "What is the overall condition of the given image?": "flooded",
    "Is this area flooded?": "Yes",
    "Is the image dry?": "No",
    "Is there any flooding?": "Yes",
    "What is the condition of road?": "flooded,non flooded",
    "What is the condition of the street in this image?": "flooded,non flooded",
    "Is the entire road flooded?": "No",
    "Is the entire road non flooded?": "No",
    "Is the road flooded?": "Yes",
    "Is the road dry?": "No",
    "Is the road passable?": "No",
    "Which houses are flooded?": "The 2 numbered in the picture",
    "Is there any flood water?": "Yes",
    "How many properties are affected?": 2,
}


@pytest.mark.parametrize(("question", "expected"), EXPECTED_ANSWERS.items())
def test_compute_grounded_answer_matches_expected(model, question, expected):
    analysis = (
        Bundle(model).analyse_image(LoadedImage(render_mask(create_street_mask()), create_street_mask().shape)).analysis
    )
    assert compute_grounded_answer(analysis, parse_question(question, FLOOD_SCHEME)).answer == expected


@pytest.mark.parametrize(
    "question",
    [
        "How many red houses?",
        "How many houses are near the road?",
        "How many houses and cars are there?",
        "How many houses are on the left?",
        "How many houses are not visible?",
        "How many flooded houses are dry?",
        "How many houses are partly flooded?",
        "How many flooded cars are there?",
        "How many trees are there?",
        "How many people are there?",
        "How many homes have no water?",
        "Are there no houses?",
        "Are there more than 2 houses?",
        "How many homes are cut off?",
        "Is the house flooded?",
        "Are not all houses dry?",
        "How deep is the water?",
        "How many flooded houses are on the left?",
        "How many homes are flooded up to the roof?",
        "How many homes are completely submerged?",
        "How many houses are still standing?",
        "What is the condition of the pool?",
        "How many X?",
        "How many 🏠 houses?",
        "",
        "how many " * 10_000,
    ],
    ids=lambda question: question[:40],
)
def test_parse_question_unsupported_raises_with_examples(question):
    with pytest.raises(UnsupportedQuestionError, match="Ask, for example") as error_info:
        parse_question(question, FLOOD_SCHEME)
    assert all(parse_question(example, FLOOD_SCHEME) for example in str(error_info.value).split("\n  ")[1:])


def test_parse_question_land_cover_scheme_rejects_flood_states():
    assert parse_question("What share of the image is forest?", LAND_SCHEME) == Query("share", "forest")
    with pytest.raises(UnsupportedQuestionError, match="does not tell flooded from dry"):
        parse_question("How many houses are flooded?", LAND_SCHEME)


def test_compute_grounded_answer_without_road(model):
    analysis = (
        Bundle(model)
        .analyse_image(LoadedImage(render_mask(np.full((64, 64), FLOOD_SCHEME.names.index("water"))), (64, 64)))
        .analysis
    )
    questions = (
        "What is the condition of road?",
        "Is the entire road non flooded?",
        "Is the road dry?",
        "How many houses?",
    )
    assert [compute_grounded_answer(analysis, parse_question(text, FLOOD_SCHEME)).answer for text in questions] == [
        "no road",
        "No",
        "No",
        0,
    ]


def test_ask_returns_method_and_evidence_image(model, tmp_path, capsys):
    photo_path, evidence_path = (
        str(save_image(tmp_path / "a.png", render_mask(create_street_mask()))),
        str(tmp_path / "why.png"),
    )
    assert (
        main(
            [
                "ask",
                photo_path,
                "How many houses are flooded?",
                "--model",
                str(model),
                "--json",
                "--evidence",
                evidence_path,
            ]
        )
        == 0
    )
    evidence = {"counted": 2, "of": 3, "unsure_reason": UncertaintyReason.UNKNOWN_SCALE, "picture": evidence_path}
    assert json.loads(capsys.readouterr().out) == {
        "answer": 2,
        "method": "grounded",
        "unsure": True,
        "evidence": evidence,
    }
    evidence_image = np.asarray(Image.open(evidence_path).resize((160, 120), Image.Resampling.NEAREST))
    assert np.array_equal(evidence_image[12, 12], render_mask(create_street_mask())[12, 12])
    assert np.array_equal(evidence_image[12, 122], render_mask(create_street_mask())[12, 122] // 2)
    assert main(["ask", photo_path, "How many houses?", "--model", str(model), "--evidence", photo_path]) == 1
    assert overflight.ask(photo_path, "Is there any water?", model).answer == "Yes"


def test_ask_question_file_continues_after_invalid_record(model, tmp_path, capsys):
    save_image(tmp_path / "images/deep/7.png", render_mask(create_street_mask()))
    questions = [("7.JPG", "How many buildings are flooded?"), ("7.JPG", "Why?"), ("8.JPG", "How many buildings?")]
    records = {f"q{index}": {"Image_ID": image, "Question": text} for index, (image, text) in enumerate(questions)}
    (tmp_path / "q.json").write_text(json.dumps(records), encoding="utf-8-sig")
    options = ["--questions", str(tmp_path / "q.json"), "--images", str(tmp_path / "images"), "--model", str(model)]
    assert main(["ask", *options, "--json"]) == 1
    captured = capsys.readouterr()
    assert json.loads(captured.out) == {"q0": 2, "q1": None, "q2": None}
    assert "record q1: cannot answer" in captured.err and "8.JPG: there is no such image" in captured.err
    with pytest.raises(SystemExit, match="2"):
        main(["ask", "photo.jpg", *options])
