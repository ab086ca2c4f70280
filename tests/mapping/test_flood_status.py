"""The flood status agrees with the mask, and "dry" is reported only when it is certain."""

import json

import numpy as np
import pytest
import shapely
from PIL import ExifTags, Image

import overflight
from overflight.bundle.bundle import Bundle
from overflight.core.uncertainty import UncertaintyReason
from overflight.data.images import load_photo
from overflight.vqa.asking import answer_question_file
from support.samples import FLOOD_SCHEME, save_image
from support.stub_bundle import create_street_mask, render_mask, write_raster

FLOODED_BUILDING, FLOODED_ROAD, WATER, GRASS = FLOOD_SCHEME.resolve_class_names(
    "building flooded", "road flooded", "water", "grass"
)


def create_town_mask():
    return np.tile(create_street_mask(flooded=False), (8, 6))


def map_mask(model, directory, mask, **options):
    write_raster(directory / "town.tif", render_mask(mask))
    [row] = overflight.map_imagery(directory / "town.tif", directory / "out", model=model, **options)
    return row


def test_map_mosaic_one_flooded_building_is_flooded(model, tmp_path):
    mask = create_town_mask()
    mask[10:30, 10:30], mask[30:36, 10:30] = FLOODED_BUILDING, WATER
    row = map_mask(model, tmp_path, mask)
    assert (row["flooded"], row["buildings_flooded"], row["road_condition"]) == (True, 1, "unsure")
    assert overflight.ask(tmp_path / "town.tif", "Is the image flooded?", model).answer == "Yes"


def test_map_mosaic_flooded_road_needs_contiguous_segment(model, tmp_path):
    mask = create_town_mask()
    mask[50:60, (np.arange(mask.shape[1]) // 2) % 8 == 0] = FLOODED_ROAD
    row = map_mask(model, tmp_path / "specks", mask)
    assert (row["flooded"], row["road_condition"]) == (False, "unsure")
    mask[50:60, :60] = FLOODED_ROAD
    row = map_mask(model, tmp_path / "stretch", mask)
    assert (row["flooded"], row["road_condition"]) == (True, "flooded,non flooded")


@pytest.mark.parametrize(
    ("permanent_row_count", "expected_status"), [(None, (False, True)), (200, (False, False)), (80, (True, False))]
)
def test_map_mosaic_flooded_only_outside_permanent_water(model, tmp_path, permanent_row_count, expected_status):
    mask = np.full((400, 400), GRASS, np.uint8)
    mask[:200] = WATER
    options = {}
    if permanent_row_count:
        lake = shapely.box(499_990, 3_300_000 - permanent_row_count / 2, 500_210, 3_300_010)
        layer = {
            "type": "FeatureCollection",
            "crs": {"type": "name", "properties": {"name": "EPSG:32615"}},
            "features": [{"type": "Feature", "properties": {}, "geometry": lake.__geo_interface__}],
        }
        (tmp_path / "lake.geojson").write_text(json.dumps(layer))
        options = {"permanent_water": tmp_path / "lake.geojson"}
    row = map_mask(model, tmp_path, mask, **options)
    assert (row["flooded"], row["unsure"]) == expected_status


@pytest.fixture
def lakeside_path(tmp_path):
    mask = create_street_mask(flooded=False)
    mask[80:] = WATER
    return save_image(tmp_path / "lakeside.png", render_mask(mask))


@pytest.mark.parametrize(
    ("question", "guess"),
    [
        ("Are all the houses dry?", "Yes"),
        ("Are any houses flooded?", "No"),
        ("Is the image flooded?", "No"),
        ("What is the condition of the road?", "non flooded"),
    ],
)
def test_ask_uncertain_dry_answer_is_unsure(model, lakeside_path, tmp_path, question, guess):
    answer = overflight.ask(lakeside_path, question, model)
    assert (answer.answer, answer.evidence["guess"], answer.evidence["unsure_reason"]) == (
        "unsure",
        guess,
        UncertaintyReason.OPEN_WATER,
    )
    assert (
        overflight.ask(
            save_image(tmp_path / "dry.png", render_mask(create_street_mask(flooded=False))), question, model
        ).answer
        == guess
    )


def test_ask_counts_and_question_files_return_best_guess(model, lakeside_path, tmp_path):
    answer = overflight.ask(lakeside_path, "How many houses are there?", model)
    assert (answer.answer, answer.unsure) == (3, True)
    record = {"Image_ID": lakeside_path.name, "Question": "What is the overall condition of the given image?"}
    (tmp_path / "questions.json").write_text(json.dumps({"0": record | {"Question_Type": "Condition_Recognition"}}))
    assert answer_question_file(tmp_path / "questions.json", tmp_path, model) == ({"0": "non flooded"}, [])


@pytest.mark.parametrize(
    ("tags", "expected_width"),
    [
        ('RelativeAltitude="+180.0" GimbalPitchDegree="-90.0"', 480),
        ('RelativeAltitude="+45.0"', 130),
        ('RelativeAltitude="+90.0"', 256),
        ('RelativeAltitude="+180.0" GimbalPitchDegree="-20.0"', 256),
        ('RelativeAltitude="-3.0"', 256),
        ("", 256),
    ],
)
def test_load_photo_scales_by_altitude_and_focal_length(model, tmp_path, tags, expected_width):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 24
    image = Image.fromarray(render_mask(create_street_mask())).resize((1200, 900))
    image.save(tmp_path / "photo.jpg", exif=exif, xmp=f"<rdf:Description {tags}/>".encode())
    assert load_photo(tmp_path / "photo.jpg", Bundle(model).manifest.input_spec).pixels.shape[1] == expected_width
