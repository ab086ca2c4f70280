import numpy as np
import pytest

from overflight.calibration.fusion_search import search_fusion_settings
from overflight.calibration.repair_search import search_repair_settings
from overflight.calibration.search import GreedySearch, SelectSettings, ValidationScorer
from overflight.inference.fusion import EnsembleMember, FusedPrediction, select_active_members
from overflight.inference.settings import FuseSettings
from overflight.postprocessing.settings import RepairSettings
from support.samples import FLOOD_SCHEME, LAND_SCHEME, create_member_prediction, get_class_index
from support.stub_bundle import create_street_mask

ROAD, GROUND, FOREST = (get_class_index(LAND_SCHEME, name) for name in ("road", "farmland", "forest"))
IMAGE_COUNT = 14
TRUE_MASK = np.full((48, 120), GROUND, np.uint8)
TRUE_MASK[:16], TRUE_MASK[30:34] = FOREST, ROAD


def create_scorer(groups=range(IMAGE_COUNT), **settings):
    return ValidationScorer(
        [TRUE_MASK] * IMAGE_COUNT, [str(group) for group in groups], LAND_SCHEME, SelectSettings(**settings), 0
    )


def create_corrupted_mask(*columns):
    mask = TRUE_MASK.copy()
    mask[:, slice(*columns)] = GROUND
    return mask


def run_fusion_search(masks, **user_settings):
    members = [
        EnsembleMember(name, (ROAD,), "road") if mask.dtype == bool else EnsembleMember(name, tuple(range(7)))
        for name, mask in masks.items()
    ]

    def load_prediction(member, image_index):
        return create_member_prediction(masks[member.name], outputs=len(member.classes))

    result = search_fusion_settings(members, load_prediction, FuseSettings(**user_settings), create_scorer())
    return result, [member.name for member in select_active_members(members, LAND_SCHEME, result.settings)]


def test_search_fusion_settings_combines_members_with_disjoint_errors():
    result, active_names = run_fusion_search(
        {"a": create_corrupted_mask(0, 20), "b": create_corrupted_mask(40, 50), "c": create_corrupted_mask(80, 110)}
    )
    assert result.best_member == "b" and active_names == ["a", "b", "c"]
    assert [step.miou for step in result.steps if step.kept][-1] == 1


def test_search_fusion_settings_rejects_harmful_steps():
    result, active_names = run_fusion_search(
        {
            "bad": create_corrupted_mask(0, 60),
            "good": TRUE_MASK,
            "worse": create_corrupted_mask(0, 70),
            "road": TRUE_MASK != FOREST,
        }
    )
    assert active_names == ["good"] and len(result.steps) > 2 and not any(step.kept for step in result.steps[1:])


def test_search_fusion_settings_never_favours_dry_classes():
    val = ValidationScorer(
        [create_street_mask()] * IMAGE_COUNT, [*map(str, range(IMAGE_COUNT))], FLOOD_SCHEME, SelectSettings(), 0
    )
    members = [EnsembleMember("one", tuple(range(10)))]
    result = search_fusion_settings(
        members,
        lambda member, image_index: create_member_prediction(create_street_mask(), outputs=10),
        FuseSettings(),
        val,
    )
    tried = dict(step.name.split(" × ") for step in result.steps if " × " in step.name)
    assert [tried[name] for name in ("road flooded", "water", "road non-flooded")] == ["2", "2", "0.5"]


def test_search_fusion_settings_accepts_useful_specialist():
    assert run_fusion_search({"a": create_corrupted_mask(50, 70), "road": TRUE_MASK == ROAD})[1] == ["a", "road"]


@pytest.mark.parametrize("seen_in", [1, 0], ids=["one group", "no group"])
def test_search_fusion_settings_always_accepts_specialist_of_added_class(seen_in):
    added = get_class_index(LAND_SCHEME, "water")
    base_classes = tuple(class_index for class_index in range(7) if class_index != added)
    members, true_masks = (
        [EnsembleMember("old", base_classes), EnsembleMember("new", (added,), "water")],
        np.array([TRUE_MASK] * IMAGE_COUNT),
    )
    true_masks[:seen_in, 40:] = added

    def load_prediction(member, image_index):
        labels = (
            true_masks[image_index] == added
            if member.specialty
            else np.searchsorted(base_classes, TRUE_MASK).astype(np.uint8)
        )
        return create_member_prediction(labels, outputs=len(member.classes))

    val = ValidationScorer(list(true_masks), [*map(str, range(IMAGE_COUNT))], LAND_SCHEME, SelectSettings(), 0)
    assert (
        select_active_members(
            members, LAND_SCHEME, search_fusion_settings(members, load_prediction, FuseSettings(), val).settings
        )
        == members
    )


def test_search_fusion_settings_preserves_user_settings():
    result, active_names = run_fusion_search(
        {"bad": create_corrupted_mask(0, 60), "good": TRUE_MASK}, voting="hard", weights={"bad": 5}, thresholds="auto"
    )
    assert active_names == ["bad", "good"] and result.settings.voting == "hard" and result.steps[1].miou_gain < 0


@pytest.mark.parametrize(
    ("groups", "expected_accepted"), [(range(IMAGE_COUNT), False), ([0] * IMAGE_COUNT, True)], ids=["groups", "blocks"]
)
def test_try_step_rejects_gain_from_single_group(groups, expected_accepted):
    def create_mask_function(image_index):
        return lambda candidate: (
            TRUE_MASK if candidate == "mended" and image_index == 0 else create_corrupted_mask(30, 90)
        )

    search = GreedySearch(create_scorer(groups), create_mask_function, lambda candidate: 1)
    search.set_baseline("start", "plain")
    search.try_step({"step": "mended"})
    assert search.steps[1].miou_gain > 0 and search.steps[1].kept == expected_accepted


@pytest.mark.parametrize(("trusted", "expected_accepted"), [(False, False), (True, True)])
def test_try_step_accepts_gain_in_one_of_two_groups_only_if_trusted(trusted, expected_accepted):
    def create_mask_function(image_index):
        return lambda candidate: (
            TRUE_MASK if candidate == "mended" and image_index % 2 else create_corrupted_mask(30, 90)
        )

    search = GreedySearch(create_scorer([0, 1] * (IMAGE_COUNT // 2)), create_mask_function, lambda candidate: 1)
    search.set_baseline("start", "plain")
    search.try_step({"step": "mended"}, trusted=trusted)
    assert search.steps[1].confidence == 1 and search.steps[1].kept == expected_accepted


@pytest.mark.parametrize(("weight", "expected_accepted"), [(0, False), (1, True)])
def test_try_step_connectivity_weight_decides_tradeoff(weight, expected_accepted):
    wide = TRUE_MASK.copy()
    wide[29] = ROAD
    search = GreedySearch(
        create_scorer(connectivity_weight=weight),
        lambda image_index: {"cut": create_corrupted_mask(58, 62), "wide": wide}.get,
        len,
    )
    search.set_baseline("cut", "cut")
    search.try_step({"wide": "wide"})
    assert search.steps[1].kept == expected_accepted


def test_search_repair_settings_enables_bridging_unless_disabled():
    cut = TRUE_MASK.copy()
    cut[30:34, 55:65] = GROUND
    probabilities = {"road": np.where(TRUE_MASK == ROAD, 100, 0).astype(np.uint8), "water": np.zeros_like(cut)}
    fused = [FusedPrediction(cut, probabilities)] * IMAGE_COUNT
    settings, steps = search_repair_settings(fused, RepairSettings(road={"bridge": "auto"}), create_scorer(), 4)
    assert settings.road.bridge and steps[1].connectivity_gain > 0.2 and not settings.road.median
    settings, _ = search_repair_settings(fused, RepairSettings(road={"bridge": 0, "median": 7}), create_scorer(), 4)
    assert (settings.road.bridge, settings.road.median) == (0, 7)
