import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overflight.core.arrays import IGNORE
from overflight.core.errors import InputError
from overflight.datasets.folds import assign_folds
from overflight.evaluation.label_audit import SUSPECT_THRESHOLD, compute_label_evidence, score_labels
from support.samples import LAND_SCHEME, SEEDS, create_random_mask


def create_probabilities(mask, sigma):
    channels = [cv2.GaussianBlur(np.float32(mask == index), (0, 0), sigma) for index in range(len(LAND_SCHEME.classes))]
    return np.uint8(240 * np.array(channels) + 2)


def test_score_labels_flags_corrupted_masks_but_not_hard_images():
    truths = [create_random_mask(index, LAND_SCHEME, (128, 160), ignore=False) for index in range(40)]
    predictions = [create_probabilities(mask, 8 if index == 4 else 1.5) for index, mask in enumerate(truths)]
    most_frequent_class = np.bincount(truths[0].ravel()).argmax()
    least_frequent_class = np.bincount(truths[0].ravel(), minlength=7).argmin()
    truths[0] = np.where(truths[0] == most_frequent_class, least_frequent_class, truths[0]).astype(np.uint8)
    truths[1] = np.roll(truths[1], (-6, 10), (0, 1))
    truths[2] = truths[20]
    truths[3] = np.full_like(truths[3], IGNORE)
    truths[5] = np.zeros_like(truths[5])
    predictions[5] = create_probabilities(np.pad(truths[5][6:], ((6, 0), (0, 0)), constant_values=1), 1.5)
    scores, reasons = zip(
        *score_labels(list(map(compute_label_evidence, truths, predictions)), LAND_SCHEME), strict=True
    )
    assert np.flatnonzero(np.array(scores) > SUSPECT_THRESHOLD).tolist() == [0, 1, 2]
    assert (
        reasons[0]
        == f"its {LAND_SCHEME.names[least_frequent_class]} looks like {LAND_SCHEME.names[most_frequent_class]}"
    )
    assert reasons[1] == "the mask fits better 6 pixels down and 10 pixels left"


@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.integers(2, 5), SEEDS)
def test_assign_folds_keeps_groups_together_and_balances_sizes(group_ids, fold_count, seed):
    groups = list(map(str, group_ids))
    if len(set(groups)) < fold_count:
        with pytest.raises(InputError, match="too few"):
            assign_folds(groups, fold_count, seed)
        return
    folds = assign_folds(groups, fold_count, seed)
    sizes = np.bincount(folds, minlength=fold_count)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert sizes.all() and np.ptp(sizes) <= np.bincount(group_ids).max()
