"""The states of buildings and roads and the verdict on an image, for a model with and without binary outputs."""

import numpy as np
import pytest

from overflight.analysis.states import State
from overflight.bundle.bundle import Bundle
from overflight.core.uncertainty import UncertaintyReason as Reason
from overflight.data.images import LoadedImage
from overflight.vqa.grounded import compute_checked_answer
from overflight.vqa.parsing import parse_question
from support.samples import FLOOD_SCHEME
from support.stub_bundle import (
    ALL_OUTPUTS,
    BORDER_COLOUR,
    LAKE_COLOUR,
    create_street_mask,
    create_stub_bundle,
    render_mask,
)

WATER, GRASS, ROOF, FLOODED_ROOF = (
    render_mask(index)
    for index in FLOOD_SCHEME.resolve_class_names("water", "grass", "building non-flooded", "building flooded")
)
DRY, UNSURE, FLOODED = State.DRY, State.UNSURE, State.FLOODED


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle(create_stub_bundle(tmp_path_factory.mktemp("stub") / "model", outputs=ALL_OUTPUTS))


def create_street():
    """Return a dry street: houses in rows 10 to 30 at columns 10, 40 and 120, and a road in rows 50 to 60."""
    return render_mask(create_street_mask(flooded=False))


def analyse_pixels(bundle, pixels, *input_reasons):
    return bundle.analyse_image(LoadedImage(pixels, pixels.shape[:2], uncertainty_reasons=input_reasons)).analysis


def answer_question(analysis, question):
    checked = compute_checked_answer(analysis, parse_question(question, FLOOD_SCHEME))
    return checked.answer, "unsure_reason" in checked.evidence


def test_classify_buildings_flood_output_floods_a_roof_of_the_dry_class(bundle):
    pixels = create_street()
    pixels[:40, 105:155] = WATER
    pixels[10:30, 120:140] = ROOF
    analysis = analyse_pixels(bundle, pixels)
    assert analysis.building_estimates.states.tolist() == [DRY, DRY, FLOODED]
    assert (analysis.verdict.flooded, analysis.verdict.uncertainty_reasons) == (True, ())


@pytest.mark.parametrize("colour", [WATER, LAKE_COLOUR], ids=["flood", "lake"])
def test_classify_buildings_water_at_one_wall_is_not_dry(bundle, colour):
    pixels = create_street()
    pixels[30:40, 122:132] = colour
    analysis = analyse_pixels(bundle, pixels)
    assert analysis.building_estimates.states.tolist() == [DRY, DRY, UNSURE]
    assert Reason.WATER_CONTACT in analysis.verdict.uncertainty_reasons
    assert answer_question(analysis, "Are all the houses dry?") == ("unsure", True)
    assert answer_question(analysis, "How many houses are dry?") == (2, True)


def test_classify_buildings_flooded_roof_without_water_is_unsure(bundle):
    pixels = create_street()
    pixels[10:30, 120:140] = FLOODED_ROOF
    analysis = analyse_pixels(bundle, pixels)
    assert analysis.building_estimates.states.tolist() == [DRY, DRY, UNSURE]
    assert not analysis.verdict.flooded and analysis.verdict.uncertainty_reasons


def test_classify_buildings_unknown_scale_widens_contact_with_flood_water(bundle):
    pixels = create_street()
    pixels[38:48, 100:160] = WATER
    assert analyse_pixels(bundle, pixels).building_estimates.states[2] == DRY
    assert analyse_pixels(bundle, pixels, Reason.UNKNOWN_SCALE).building_estimates.states[2] == UNSURE


def test_verdict_lake_is_surely_dry_only_with_flood_output(bundle, model):
    pixels = create_street()
    pixels[80:] = LAKE_COLOUR
    verdict = analyse_pixels(bundle, pixels).verdict
    assert (verdict.flooded, verdict.uncertainty_reasons, verdict.road_condition) == (False, (), "non flooded")
    assert analyse_pixels(Bundle(model), pixels).verdict.uncertainty_reasons == (Reason.OPEN_WATER,)


@pytest.mark.parametrize(("colour", "land_rows"), [(LAKE_COLOUR, 30), (WATER, 0)], ids=["lake", "flood"])
def test_verdict_water_without_context_is_unsure(bundle, colour, land_rows):
    pixels = np.tile(colour, (120, 160, 1))
    pixels[:land_rows] = GRASS
    assert analyse_pixels(bundle, pixels).verdict.uncertainty_reasons == (Reason.OPEN_WATER,)


@pytest.mark.parametrize(
    ("row_count", "expected"), [(0, (False, False)), (1, (False, True)), (3, (True, True)), (10, (True, False))]
)
def test_verdict_grows_with_flood_area(bundle, row_count, expected):
    pixels = create_street()
    pixels[100 : 100 + row_count] = WATER
    verdict = analyse_pixels(bundle, pixels).verdict
    assert (verdict.flooded, bool(verdict.uncertainty_reasons)) == expected


def test_verdict_small_flood_in_a_large_image_is_found(bundle):
    pixels = np.tile(GRASS, (800, 1100, 1))
    pixels[20:120, 20:120] = WATER
    verdict = analyse_pixels(bundle, pixels).verdict
    assert (verdict.flooded, verdict.uncertainty_reasons) == (True, ())


def test_compute_checked_answer_flyover_with_submerged_ends_is_not_passable(bundle):
    pixels = np.tile(WATER, (120, 160, 1))
    pixels[50:60, 30:130], pixels[110:] = create_street()[50:60, :100], GRASS
    analysis = analyse_pixels(bundle, pixels)
    assert analysis.verdict.flooded and analysis.verdict.road_condition != "non flooded"
    assert answer_question(analysis, "Is the road passable?")[0] != "Yes"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is there a flooded house?", ("unsure", True)),
        ("Are there any houses?", ("unsure", True)),
        ("How much of the road is flooded?", (0, True)),
        ("How many houses are flooded?", (0, True)),
        ("Which houses are flooded?", ("unsure", True)),
        ("What is the condition of the road?", ("unsure", True)),
        ("Is the image flooded?", ("Yes", False)),
    ],
)
def test_compute_checked_answer_not_found_in_a_flood_is_not_absent(bundle, question, expected):
    pixels = np.tile(GRASS, (120, 160, 1))
    pixels[:60] = WATER
    assert answer_question(analyse_pixels(bundle, pixels), question) == expected


@pytest.mark.parametrize("is_scale_robust", [True, False])
def test_verdict_unknown_scale_is_sure_only_for_a_scale_robust_model(tmp_path, is_scale_robust):
    bundle = Bundle(create_stub_bundle(tmp_path / "model", outputs=ALL_OUTPUTS, is_scale_robust=is_scale_robust))
    analysis = analyse_pixels(bundle, create_street(), Reason.UNKNOWN_SCALE)
    assert analysis.verdict.uncertainty_reasons == (() if is_scale_robust else (Reason.UNKNOWN_SCALE,))
    assert analysis.building_estimates.states.tolist() == [DRY if is_scale_robust else UNSURE] * 3
    assert answer_question(analysis, "How many houses are there?") == (3, True)


def test_get_instances_border_output_splits_terraced_houses(bundle, model):
    pixels = create_street()
    pixels[10:30, 30:40] = ROOF
    pixels[10:30, 33:37] = BORDER_COLOUR
    assert [analyse_pixels(stub, pixels).get_instances("building").count for stub in (Bundle(model), bundle)] == [2, 3]


@pytest.mark.parametrize(("has_lake", "expected"), [(False, DRY), (True, UNSURE)])
def test_classify_buildings_faintly_flooded_roof_counts_only_near_water(bundle, has_lake, expected):
    pixels = create_street()
    pixels[10:16, 120:140] = FLOODED_ROOF
    if has_lake:
        pixels[38:48, 100:160] = LAKE_COLOUR
    assert analyse_pixels(bundle, pixels).building_estimates.states[2] == expected


@pytest.mark.parametrize(("water_column", "expected"), [(0, DRY), (111, UNSURE)], ids=["far", "within 6 m"])
def test_classify_buildings_dry_ground_overrules_a_partly_flooded_roof(bundle, water_column, expected):
    pixels = create_street()
    pixels[10:30, 120:132] = FLOODED_ROOF
    pixels[:40, max(water_column - 8, 0) : water_column] = WATER
    assert analyse_pixels(bundle, pixels).building_estimates.states[-1] == expected
