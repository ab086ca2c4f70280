import cv2
import numpy as np
import pytest
from scipy.ndimage import label

from overflight.postprocessing.mask import repair_mask
from overflight.postprocessing.settings import CONSERVATIVE_REPAIR, RepairSettings
from support.samples import FLOOD_SCHEME, LAND_SCHEME, get_class_index

ROAD, WATER, GROUND, FOREST = (get_class_index(LAND_SCHEME, name) for name in ("road", "water", "farmland", "forest"))


def create_background_mask(size_px=60):
    return np.full((size_px, size_px), GROUND, np.uint8)


def compute_rotated_coordinates(size_px, degrees):
    """Return each pixel's distance along and across a line at `degrees` through the centre of a `size_px` square."""
    y, x = np.indices((size_px, size_px)) - size_px / 2 + 0.3
    angle = np.radians(degrees)
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


def count_components(mask, value=ROAD):
    return label(mask == value, np.ones((3, 3)))[1]


def run_repair(mask, probabilities=None, **settings):
    return repair_mask(
        mask, LAND_SCHEME, RepairSettings(**settings) if settings else CONSERVATIVE_REPAIR, probabilities
    ).mask


@pytest.mark.parametrize("degrees", [0, 20, 45, 75])
@pytest.mark.parametrize("width", [2, 3, 6, 15, 40])
@pytest.mark.parametrize("cut", ["band", "disc"])
def test_bridge_gaps_closes_gap_of_twice_the_width(degrees, width, cut):
    along, across = compute_rotated_coordinates(max(12 * width, 80), degrees)
    expected = np.where(np.abs(across) < width / 2, ROAD, GROUND).astype(np.uint8)
    gap = np.abs(along) < width if cut == "band" else np.hypot(along, across) < width
    result = run_repair(np.where(gap, GROUND, expected))
    assert count_components(result) == 1
    assert (result != expected).sum() < 0.5 * (gap & (expected == ROAD)).sum() + 8


@pytest.mark.parametrize("degrees", [0, 10, 45, 70])
@pytest.mark.parametrize(("width", "apart"), [(3, 3), (4, 8), (8, 3), (12, 12)])
@pytest.mark.parametrize("second", ["whole", "ends", "both end", "both cut"])
def test_bridge_gaps_keeps_parallel_roads_separate(degrees, width, apart, second):
    along, across = compute_rotated_coordinates(160, degrees)
    lanes = [np.abs(across - sign * (width + apart) / 2) < width / 2 for sign in (-1, 1)]
    extents_by_case = {"whole": (True, True), "ends": (True, along < 0), "both end": (along < 0,) * 2}
    extents = extents_by_case.get(second, (np.abs(along) > 0.75 * width,) * 2)
    mask = np.where(lanes[0] & extents[0] | lanes[1] & extents[1], ROAD, GROUND).astype(np.uint8)
    labels, count = label(run_repair(mask) == ROAD, np.ones((3, 3)))
    assert count == 2 and set(labels[lanes[0]]) & set(labels[lanes[1]]) <= {0}


@pytest.mark.parametrize("degrees", [0, 8, 25, 40, 65])
@pytest.mark.parametrize("bump", [0, 6, 14])
def test_bridge_gaps_keeps_ragged_road_separate_from_pavement(degrees, bump):
    along, across = compute_rotated_coordinates(300, degrees)
    edge = 30 + np.maximum(bump - np.abs(along) / 2, 0)
    mask = np.where((across > -30) & (across < edge) | (np.abs(across - 75) < 6), ROAD, GROUND).astype(np.uint8)
    assert count_components(run_repair(mask)) == 2


def test_bridge_gaps_creates_junction_within_max_gap_only():
    for gap, expected in ((8, 1), (25, 2)):
        mask = create_background_mask(80)
        mask[5:10], mask[10 + gap :, 38:43] = ROAD, ROAD
        assert count_components(run_repair(mask)) == expected


def test_bridge_gaps_follows_probabilities_above_threshold():
    mask = create_background_mask(90)
    mask[43:48, :30] = mask[43:48, 60:] = ROAD
    arch = cv2.polylines(np.zeros_like(mask), [np.array([(25, 45), (45, 37), (65, 45)])], False, 110, 3)
    probabilities = {"road": np.where(mask == ROAD, 255, arch).astype(np.uint8)}
    result = run_repair(mask, probabilities, road={"bridge": 8})
    assert count_components(result) == 1 and result[38, 45] == ROAD and result[45, 45] == GROUND
    assert count_components(run_repair(mask, probabilities, road={"bridge": 8, "min_chance": 0.6})) == 2


@pytest.mark.parametrize(
    ("in_gap", "filled"), [("tree", "road non-flooded"), ("water", "road flooded"), ("a puddle", "road flooded")]
)
def test_repair_mask_fills_wet_gap_with_flooded_road(in_gap, filled):
    mask = np.full((60, 120), get_class_index(FLOOD_SCHEME, "grass"), np.uint8)
    mask[25:35, :52] = mask[25:35, 68:] = get_class_index(FLOOD_SCHEME, "road non-flooded")
    if in_gap == "a puddle":
        mask[27:29, 59:61] = get_class_index(FLOOD_SCHEME, "water")
    else:
        mask[:, 52:68] = get_class_index(FLOOD_SCHEME, in_gap)
    assert set(repair_mask(mask, FLOOD_SCHEME, CONSERVATIVE_REPAIR).mask[30, 52:68]) == {
        get_class_index(FLOOD_SCHEME, filled)
    }


def test_repair_mask_removes_and_refills_small_components():
    mask = create_background_mask()
    mask[:, :10] = FOREST
    mask[20:23, 10:13] = mask[40, 20:34] = mask[5:8, :2] = ROAD
    steps = {"min_area": 16, "keep_length": 12}
    by_majority, from_left = (run_repair(mask, road=steps, refill=rule) for rule in ("majority", "left"))
    assert (by_majority[21, 11], from_left[21, 11]) == (GROUND, FOREST)
    assert from_left[6, 0] == FOREST, "the left edge does not wrap round"
    assert by_majority[40, 25] == ROAD and count_components(run_repair(mask, road={"min_area": 16})) == 0


def test_repair_mask_applies_closing_median_and_skeleton():
    mask = create_background_mask()
    mask[30:34] = ROAD
    cracked, bumpy = mask.copy(), mask.copy()
    cracked[:, 30:33], bumpy[29, 10] = GROUND, ROAD
    assert np.array_equal(run_repair(cracked, road={"closing": 5}), mask)
    assert np.array_equal(run_repair(bumpy, road={"median": 3}), mask)
    cracked[31:34] = GROUND
    reinforced = run_repair(cracked, road={"skeleton": 7})
    assert count_components(reinforced) == 1 and np.flatnonzero((reinforced == ROAD).any(axis=1)).tolist() == [
        28,
        29,
        30,
        31,
        32,
    ]


def test_repair_mask_dynamic_priority_preserves_enclosed_water():
    mask = create_background_mask()
    mask[20:33], mask[25:28, 10:40] = ROAD, WATER
    assert count_components(run_repair(mask, road={"closing": 5}), WATER) == 0
    assert np.array_equal(run_repair(mask, road={"closing": 5}, dynamic_priority=True), mask)
