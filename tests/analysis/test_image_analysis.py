import numpy as np
import pytest
from hypothesis import given

from overflight.analysis.flood import CONTENTS, MASK_THRESHOLD, PROBE, CoverRule
from overflight.analysis.instances import InstanceThresholds, find_instances
from overflight.analysis.ood import OODDetector
from overflight.calibration.counts import fit_instance_thresholds
from overflight.calibration.flood import fit_flood_rules
from overflight.calibration.samples import SamplePrediction
from overflight.core.categories import get_countable_categories
from overflight.evaluation.promotion import PromoteSettings, find_rejection_reason
from overflight.inference.bands import PredictionBands
from overflight.metrics.classification import score_labels
from support.samples import FLOOD_SCHEME, SEEDS, create_random_mask, permute_scheme
from support.stub_bundle import create_calibration, create_street_mask

WET, DRY, WATER, GRASS = FLOOD_SCHEME.resolve_class_names("building flooded", "building non-flooded", "water", "grass")


def count_buildings(mask, scheme=FLOOD_SCHEME, **thresholds):
    classes = get_countable_categories(scheme)["building"]
    return find_instances(PredictionBands.from_mask(mask, scheme), classes, InstanceThresholds(**thresholds)).count


def create_touching_houses():
    mask = create_street_mask(flooded=False)
    mask[18:21, 30:40] = DRY
    return mask


def test_find_instances_splits_at_necks():
    assert (count_buildings(create_touching_houses()), count_buildings(create_touching_houses(), neck=4)) == (2, 3)


@given(SEEDS)
def test_analysis_invariant_to_class_permutation(seed):
    mask, (scheme, table) = create_random_mask(seed, FLOOD_SCHEME), permute_scheme(FLOOD_SCHEME, seed)
    analyses = [
        SamplePrediction(labels, np.zeros((1, 1)), None, None, {}, []).create_analysis(
            classes, create_calibration(classes, 3)
        )
        for labels, classes in ((mask, FLOOD_SCHEME), (table[mask], scheme))
    ]
    np.testing.assert_array_equal(*(analysis.building_estimates for analysis in analyses))
    assert analyses[0].road_evidence == analyses[1].road_evidence
    assert CoverRule().compute_fraction(mask, FLOOD_SCHEME) == pytest.approx(
        CoverRule().compute_fraction(table[mask], scheme)
    )


def test_cover_rule_counts_adjacent_water_only():
    mask = np.full((10, 10), GRASS, np.uint8)
    mask[0], mask[1:4], mask[6:] = WET, WATER, WATER
    assert (
        CoverRule().compute_fraction(mask, FLOOD_SCHEME),
        CoverRule(measure="classes").compute_fraction(mask, FLOOD_SCHEME),
    ) == (0.4, 0.1)
    assert (
        CoverRule().compute_score(mask, FLOOD_SCHEME) > 0.5 > CoverRule(threshold=0.4).compute_score(mask, FLOOD_SCHEME)
    )


def test_fit_instance_thresholds_splits_houses_and_drops_small_components():
    predicted = create_touching_houses()
    predicted[90:95, 90:95] = DRY
    thresholds = fit_instance_thresholds(
        [SamplePrediction(predicted, np.zeros((1, 1)), create_street_mask(flooded=False), None, {}, [])],
        "building",
        FLOOD_SCHEME,
    )
    assert count_buildings(predicted, **thresholds.model_dump()) == 3


def test_fit_flood_rules_selects_best_allowed_method():
    rng = np.random.default_rng(0)

    def create_samples(count, separation):
        """Return `count` samples with a lake. Half of the flooded ones also have flooded houses."""
        return [
            SamplePrediction(
                np.where(create_street_mask() == WATER, np.uint8(WATER), create_street_mask(flooded=n % 4 == 0)),
                rng.normal(separation * (n % 2 == 0), 1, (1, 8)),
                None,
                n % 2 == 0,
                {"net": n % 2 == 0},
                [],
            )
            for n in range(count)
        ]

    def select_method(train, val, classifiers=()):
        return fit_flood_rules(train, val, classifiers, create_calibration(FLOOD_SCHEME), FLOOD_SCHEME).method

    assert select_method(create_samples(4, 0), create_samples(20, 0)) in (CONTENTS, MASK_THRESHOLD)
    assert select_method(create_samples(60, 3), create_samples(20, 3)) == PROBE
    probe = fit_flood_rules(
        create_samples(60, 3), create_samples(20, 3), [], create_calibration(FLOOD_SCHEME), FLOOD_SCHEME
    ).probe
    assert probe.compute_score(np.full(8, 3), create_street_mask(flooded=False), FLOOD_SCHEME) == 0
    assert select_method(create_samples(60, 0), create_samples(20, 0), ["net"]) == "net"


def test_score_labels_matches_hand_computed_values():
    scores = score_labels([True] * 4 + [False] * 6, [True, True, True, False, True, True] + [False] * 4)
    assert [scores[name] for name in ("accuracy", "precision", "recall", "f1")] == [0.7, 0.6, 0.75, 2 / 3]


def test_ood_detector_permuted_features_have_large_distance():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(5, 60))
    embeddings = rng.normal(size=(220, 5)) @ mixing + rng.normal(0, 0.2, (220, 60))
    ood_detector = OODDetector.from_embeddings(embeddings[:200])
    assert np.median(ood_detector.compute_distances(embeddings[200:])) < 1.5
    assert np.median(ood_detector.compute_distances(rng.permutation(embeddings[200:].T).T)) > 5


def test_promotion_rejected_if_flooded_class_iou_drops():
    def create_scores(miou, road_iou):
        return {"miou": miou, "iou": {"building flooded": None, "road flooded": road_iou}}

    champion_scores, settings = create_scores(0.6, 0.5), PromoteSettings()
    assert find_rejection_reason(create_scores(0.61, 0.49), champion_scores, FLOOD_SCHEME, settings) is None
    assert "does not beat" in find_rejection_reason(create_scores(0.6, 0.9), champion_scores, FLOOD_SCHEME, settings)
    assert "road flooded falls" in find_rejection_reason(
        create_scores(0.7, 0.45), champion_scores, FLOOD_SCHEME, settings
    )
    assert (
        find_rejection_reason(
            create_scores(0.7, 0.45), champion_scores, FLOOD_SCHEME, PromoteSettings(flooded_margin=0.1)
        )
        is None
    )


@pytest.mark.parametrize("scale", [1, 2, 4])
def test_find_instances_rescales_thresholds_per_image(scale):
    mask = np.full((40, 200), FLOOD_SCHEME.names.index("grass"), np.uint8)
    for left in range(5, 170, 22):
        mask[5:21, left : left + 16] = mask[28:34, left : left + 6] = FLOOD_SCHEME.names.index("building non-flooded")
    scaled_mask = np.kron(mask, np.ones((scale, scale), np.uint8))
    assert count_buildings(scaled_mask, min_area=400, min_edge_area=400, half_width=16) == 8
