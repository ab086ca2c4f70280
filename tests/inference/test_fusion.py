import numpy as np
import pytest
from hypothesis import given, strategies
from scipy.stats import mode

from overflight.inference.fusion import EnsembleMember, fuse_predictions
from overflight.inference.settings import FuseSettings
from overflight.inference.tta import MemberPrediction
from overflight.inference.vote import VoteCounter, select_top_class
from support.samples import (
    FLOOD_SCHEME,
    LAND_SCHEME,
    SEEDS,
    create_member_prediction,
    create_random_mask,
    get_class_index,
    permute_scheme,
)


def fuse_views(scheme, members, specialists=(), table=None, **settings):
    """Fuse `members`, each a list of views, and `specialists`, each a pair of a class name and a list of views."""
    table = np.arange(256) if table is None else table
    ensemble_members = {
        EnsembleMember(f"m{n}", tuple(table[: len(scheme.classes)].tolist())): views for n, views in enumerate(members)
    }
    ensemble_members |= {
        EnsembleMember(f"s{n}", tuple(scheme.resolve_class_names(name)), name): views
        for n, (name, views) in enumerate(specialists)
    }

    def predict_member(member):
        return create_member_prediction(
            *ensemble_members[member], outputs=1 if member.specialty else len(scheme.classes)
        )

    return fuse_predictions(list(ensemble_members), predict_member, scheme, FuseSettings(**settings)).mask


def create_row_mask(scheme, *names):
    return np.array([[get_class_index(scheme, name) for name in names]], np.uint8)


@given(SEEDS, strategies.integers(1, 5))
def test_vote_counter_equals_mode(seed, member_count):
    masks = np.random.default_rng(seed).integers(0, 4, (member_count, 3, 9, 11), np.uint8)
    counter = VoteCounter((9, 11), 4)
    for views in masks:
        counter.add_votes(views, range(4), np.ones(4, np.float32))
    assert np.array_equal(select_top_class(counter.totals, range(4)), mode(np.concatenate(masks), axis=0).mode)


def test_fuse_predictions_covers_all_strips():
    mask = np.random.default_rng(0).integers(0, 7, (700, 501), np.uint8)
    assert np.array_equal(fuse_views(LAND_SCHEME, [[mask], [mask], [mask[::-1]]]), mask)


@given(SEEDS, strategies.sampled_from(["hard", "soft"]), strategies.booleans())
def test_fuse_predictions_equivariant_to_class_permutation(seed, voting, dynamic):
    masks = [create_random_mask(seed + n, FLOOD_SCHEME, ignore=False) for n in range(7)]
    specialists = [(name, [masks[4 + n] > 5]) for n, name in enumerate(("road", "water", "building non-flooded"))]
    settings = {"voting": voting, "weights": {"m0": {"road": 3, "rest": 2}}, "dynamic_priority": dynamic}
    scheme, table = permute_scheme(FLOOD_SCHEME, seed)
    expected = table[fuse_views(FLOOD_SCHEME, [masks[:2], masks[2:4]], specialists, **settings)]
    assert np.array_equal(fuse_views(scheme, [masks[:2], masks[2:4]], specialists, table, **settings), expected)


@given(SEEDS)
def test_overlay_specialists_never_changes_wet_to_dry(seed):
    mask = create_random_mask(seed, FLOOD_SCHEME, ignore=False)
    specialists = [
        (name, [create_random_mask(seed + n, FLOOD_SCHEME) > 3])
        for n, name in enumerate(("road", "road non-flooded", "building"))
    ]
    result = fuse_views(FLOOD_SCHEME, [[mask]], specialists)
    assert not np.isin(
        result[np.isin(mask, FLOOD_SCHEME.flood_and_water_indices)],
        FLOOD_SCHEME.resolve_class_names("road non-flooded", "building non-flooded"),
    ).any()


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({}, ("forest", "forest")),
        ({"m0": 3}, ("road", "grass")),
        ({"m0": {"road": 3}}, ("road", "forest")),
        ({"m0": {"road": 0, "rest": 3}}, ("forest", "grass")),
        ({"m1": 0, "m2": 0}, ("road", "grass")),
    ],
)
def test_fuse_predictions_applies_member_and_class_weights(weights, expected):
    members = [
        [create_row_mask(LAND_SCHEME, "road", "grass")],
        *2 * [[create_row_mask(LAND_SCHEME, "forest", "forest")]],
    ]
    assert np.array_equal(fuse_views(LAND_SCHEME, members, weights=weights), create_row_mask(LAND_SCHEME, *expected))


def test_fuse_predictions_soft_vote_and_hard_tie_use_probabilities():
    def create_pixel_prediction(*probabilities):
        return MemberPrediction(np.uint8([[[np.argmax(probabilities)]]]), np.uint8(probabilities)[:, None, None])

    predictions = {
        EnsembleMember("a", (0, 1)): create_pixel_prediction(0, 255),
        EnsembleMember("b", (0, 1)): create_pixel_prediction(130, 125),
        EnsembleMember("c", (0, 1)): create_pixel_prediction(130, 125),
    }
    ensemble_members = list(predictions)
    assert (
        fuse_predictions(ensemble_members, predictions.get, LAND_SCHEME, FuseSettings(voting="hard")).mask.item() == 0
    )
    assert (
        fuse_predictions(ensemble_members, predictions.get, LAND_SCHEME, FuseSettings(voting="soft")).mask.item() == 1
    )
    assert (
        fuse_predictions(ensemble_members[:2], predictions.get, LAND_SCHEME, FuseSettings(voting="hard")).mask.item()
        == 1
    )


def test_overlay_specialists_applies_priority_and_threshold():
    specialists = [
        ("road", [[[1, 0, 0, 0, 1]], [[1, 0, 0, 0, 0]]]),
        ("water", [[[1, 1, 0, 0, 0]]]),
        ("building", [[[1, 1, 1, 0, 0]]]),
        ("grass", [[[1, 1, 1, 1, 0]]]),
    ]
    for threshold, expected_last_class in ((0.5, "road"), (0.75, "other")):
        result = fuse_views(
            LAND_SCHEME, [[create_row_mask(LAND_SCHEME, *["other"] * 5)]], specialists, thresholds={"road": threshold}
        )
        assert np.array_equal(
            result, create_row_mask(LAND_SCHEME, "road", "water", "building", "grass", expected_last_class)
        )


def test_overlay_specialists_dynamic_priority_preserves_covered_stream():
    mask = np.full((30, 30), get_class_index(LAND_SCHEME, "other"), np.uint8)
    mask[10:13, 5:25] = get_class_index(LAND_SCHEME, "water")
    road_mask = np.zeros_like(mask)
    road_mask[8:15] = 1
    for dynamic, expected_water_pixels in ((False, 0), (True, 60)):
        assert (
            fuse_views(LAND_SCHEME, [[mask]], [("road", [road_mask])], dynamic_priority=dynamic) == mask[11, 11]
        ).sum() == expected_water_pixels
