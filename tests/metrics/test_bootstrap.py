import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.stats import GroundTruth, SegmentationStats
from support.samples import LAND_SCHEME, SEEDS, create_random_mask


def compute_stats(groups, seed, *, correct_indices=()):
    bootstrap = GroupBootstrap(groups)
    truths = [create_random_mask(seed + index, LAND_SCHEME) for index in range(len(groups))]
    predicted = [
        truth if index in correct_indices else create_random_mask(seed + index + 1, LAND_SCHEME, ignore=False)
        for index, truth in enumerate(truths)
    ]
    pairs = list(zip(truths, predicted, strict=True))
    block_stats = SegmentationStats.concatenate_units(
        [GroundTruth(truth, LAND_SCHEME, bootstrap.grid).compare_mask(mask) for truth, mask in pairs]
    )
    return (
        bootstrap,
        block_stats,
        SegmentationStats.concatenate_units(
            [GroundTruth(truth, LAND_SCHEME).compare_mask(mask) for truth, mask in pairs]
        ),
    )


@given(SEEDS, st.integers(1, 3))
def test_compute_scores_blocks_sum_to_whole_image_scores(seed, image_count):
    bootstrap, block_stats, image_stats = compute_stats(["one"] * image_count, seed)
    scores, summary = bootstrap.compute_scores(block_stats, LAND_SCHEME), image_stats.summarise_scores(LAND_SCHEME)
    assert bootstrap.grid > 1 and block_stats.summarise_scores(LAND_SCHEME) == summary
    assert scores["miou"][0] == pytest.approx(summary["miou"])


def test_interval_correlated_images_widen_it():
    def measure_width(groups):
        bootstrap, block_stats, _ = compute_stats([str(group) for group in groups], 0, correct_indices=range(24))
        scores = bootstrap.compute_scores(block_stats, LAND_SCHEME)["miou"]
        low, high = bootstrap.interval(scores)
        assert low < scores[0] < high
        return high - low

    assert measure_width(np.arange(48) // 4) > 1.5 * measure_width(range(48))


def test_interval_all_nan_scores_returns_none():
    assert GroupBootstrap(["a"]).interval(np.full(9, np.nan)) is None


@pytest.mark.parametrize("groups", [3, 4, 8, 20])
def test_interval_few_groups_keep_nominal_coverage(groups):
    rng, class_count = np.random.default_rng(0), len(LAND_SCHEME.classes)

    def sample_stats(group_count, images_per_group):
        """Sample `group_count` error rates, each common to `images_per_group` images apart from noise."""
        error_rates = np.repeat(rng.uniform(0.1, 0.4, group_count), images_per_group) + rng.normal(
            0, 0.02, group_count * images_per_group
        )
        matrix = np.zeros((len(error_rates), class_count, class_count + 1))
        matrix[:, 0, 0], matrix[:, 0, -1] = 1000 * (1 - error_rates), 1000 * error_rates
        return SegmentationStats(matrix, np.zeros((len(error_rates), 2, 8)))

    bootstrap = GroupBootstrap([str(index // 16) for index in range(16 * groups)])
    bounds = np.array(
        [
            bootstrap.interval(bootstrap.compute_scores(sample_stats(groups, 16), LAND_SCHEME)["miou"])
            for _ in range(120)
        ]
    )
    assert bootstrap.groups == groups and 0.87 < np.mean((bounds[:, 0] < 0.75) & (bounds[:, 1] > 0.75)) < 1
