import cv2
import numpy as np
import pytest
from hypothesis import given
from skimage.morphology import skeletonize

from overflight.core.arrays import IGNORE
from overflight.metrics.stats import GroundTruth
from support.samples import FLOOD_SCHEME, LAND_SCHEME, SEEDS, create_random_mask, get_class_index, permute_scheme

ROAD, BACKGROUND = get_class_index(LAND_SCHEME, "road"), get_class_index(LAND_SCHEME, "farmland")


def compute_summary(predicted, truth, scheme=LAND_SCHEME):
    return GroundTruth(truth, scheme).compare_mask(predicted).summarise_scores(scheme)


def draw_roads(*lines):
    mask = np.full((200, 500), BACKGROUND, np.uint8)
    return cv2.polylines(mask, [np.array(line) for line in lines], False, ROAD, 4)


@given(SEEDS)
def test_summarise_scores_iou_and_cldice_match_definitions(seed):
    truths, masks = (
        np.array([create_random_mask(seed + offset, FLOOD_SCHEME) for offset in seed_offsets])
        for seed_offsets in ((0, 1), (2, 3))
    )
    first, second = (
        GroundTruth(truth, FLOOD_SCHEME).compare_mask(mask) for truth, mask in zip(truths, masks, strict=True)
    )
    scores, labelled = (first + second).summarise_scores(FLOOD_SCHEME), truths != IGNORE
    for value, name in enumerate(FLOOD_SCHEME.names):
        predicted_region, true_region = (masks == value) & labelled, truths == value
        union = (predicted_region | true_region).sum()
        assert scores["iou"][name] == (pytest.approx((predicted_region & true_region).sum() / union) if union else None)
    present = [iou for name, iou in scores["iou"].items() if iou is not None and name != "background"]
    assert scores["miou"] == pytest.approx(np.mean(present))

    predicted_region, true_region = (
        np.isin(mask_batch, FLOOD_SCHEME.get_kind_indices("road")) & labelled for mask_batch in (masks, truths)
    )
    if (predicted_region & true_region).sum() > 50:
        precision, recall = (
            region[np.array([skeletonize(image) for image in skeleton_source])].mean()
            for region, skeleton_source in ((predicted_region, true_region), (true_region, predicted_region))
        )
        assert scores["connectivity"]["road"]["cldice"] == pytest.approx(
            2 * precision * recall / (precision + recall + 1e-12)
        )


@given(SEEDS)
def test_summarise_scores_invariant_to_class_order_blocks_and_ignored_pixels(seed):
    truth, mask, (scheme, table) = (
        create_random_mask(seed, FLOOD_SCHEME),
        create_random_mask(seed + 1, FLOOD_SCHEME),
        permute_scheme(FLOOD_SCHEME, seed),
    )
    expected = compute_summary(mask, truth, FLOOD_SCHEME)
    block_scores = (
        GroundTruth(table[truth], scheme, grid=3)
        .compare_mask(table[np.where(truth == IGNORE, 4, mask)])
        .summarise_scores(scheme)
    )
    assert block_scores == expected | {"miou": pytest.approx(expected["miou"])}


@given(SEEDS)
def test_summarise_scores_ground_truth_is_perfect(seed):
    truth = create_random_mask(seed, LAND_SCHEME)
    scores = compute_summary(truth, truth)
    assert scores["miou"] == 1
    for network in scores["connectivity"].values():
        assert network["cldice"] in (1, None) and network["path"] in (1, None) and not network["component_error"]


def test_compute_connectivity_absent_class_is_null():
    assert set(compute_summary(draw_roads(), draw_roads())["connectivity"]["road"].values()) == {None}


def test_compute_connectivity_small_gap_keeps_cldice_and_halves_path_score():
    cut = draw_roads([(10, 100), (245, 100)], [(255, 100), (490, 100)])
    scores = compute_summary(cut, draw_roads([(10, 100), (490, 100)]))["connectivity"]["road"]
    assert scores["cldice"] > 0.98 and scores["path"] == pytest.approx(0.47, abs=0.04)
    assert scores["component_error"] == 1


def test_compute_connectivity_path_score_rejects_detour_and_tolerates_shift():
    truth = draw_roads([(10, 20), (490, 20)])
    detour = draw_roads([(10, 20), (240, 20), (240, 190), (260, 190), (260, 20), (490, 20)])
    assert compute_summary(detour, truth)["connectivity"]["road"]["path"] < 0.55
    assert compute_summary(np.roll(truth, 3, axis=0), truth)["connectivity"]["road"]["path"] == 1
