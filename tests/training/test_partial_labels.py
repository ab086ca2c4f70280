"""Training on datasets whose labels allow several classes."""

import numpy as np
import pytest
import torch

from overflight.bundle.bundle import Bundle
from overflight.calibration.search import AuxiliaryValidationSet, SelectSettings, ValidationScorer
from overflight.core.arrays import IGNORE
from overflight.core.class_map import ClassMap
from overflight.core.scheme import load_scheme
from overflight.metrics.confusion import compute_partial_confusion, compute_partial_iou
from overflight.models.layers import NetworkOutput
from overflight.training.dataset import CropDataset
from overflight.training.disambiguation import disambiguate_labels
from overflight.training.label_completion import LabelCompletion
from overflight.training.losses import MemberLoss, compute_segmentation_loss
from overflight.training.mixture import MixedDataset
from overflight.training.samplers import sample_class_locations
from overflight.training.settings import MemberSettings
from support.samples import FLOOD_SCHEME, TINY_NETWORK
from support.stub_bundle import create_street_mask, render_mask

WATER_SCHEME = load_scheme("water")


def get_allowed_classes(source_class, water):
    allowed_mask = ClassMap.from_schemes(WATER_SCHEME, FLOOD_SCHEME, water).allowed[
        WATER_SCHEME.names.index(source_class)
    ]
    return {FLOOD_SCHEME.names[index] for index in np.flatnonzero(allowed_mask)}


def test_class_map_water_labels_allow_compatible_classes():
    assert get_allowed_classes("water", "flood") == {"water", "road flooded"} and get_allowed_classes(
        "water", "permanent"
    ) == {"water"}
    assert get_allowed_classes("ground", "flood") == set(FLOOD_SCHEME.names) - {"water", "road flooded"}
    assert get_allowed_classes("ground", "none") == get_allowed_classes("ground", "flood") - {"building flooded"}


def test_compute_segmentation_loss_partial_label_sums_allowed_probability():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().view(1, 3, 1, 1).expand(1, 3, 4, 4)
    label_sets = torch.tensor([*np.eye(3, dtype=bool).tolist(), [True, True, False]])

    def compute_loss(code):
        masks = torch.full((1, 4, 4), code, dtype=torch.uint8)
        return compute_segmentation_loss(logits, masks, {"cross_entropy": 1}, torch.ones(3), label_sets).item()

    assert [compute_loss(0), compute_loss(3), compute_loss(IGNORE)] == pytest.approx(
        [-np.log(0.2), -np.log(0.5), 0], abs=1e-5
    )


def create_water_mask(mask):
    return np.isin(mask, FLOOD_SCHEME.resolve_class_names("water", "road flooded")).astype(np.uint8)


def test_partial_iou_accepts_only_allowed_classes():
    class_map = ClassMap.from_schemes(WATER_SCHEME, FLOOD_SCHEME)
    assert compute_partial_iou(
        compute_partial_confusion(create_street_mask(), create_water_mask(create_street_mask()), class_map)
    ).tolist() == [1, 1]
    assert (
        compute_partial_iou(
            compute_partial_confusion(
                create_street_mask(flooded=False), create_water_mask(create_street_mask()), class_map
            )
        )[1]
        == 0
    )


def test_score_candidates_weights_auxiliary_dataset_by_fraction():
    auxiliary_val = AuxiliaryValidationSet(
        [create_water_mask(create_street_mask())] * 3, ClassMap.from_schemes(WATER_SCHEME, FLOOD_SCHEME), 0.25
    )
    scorer = ValidationScorer(
        [create_street_mask()] * 2, ["a", "b"], FLOOD_SCHEME, SelectSettings(), 0, [auxiliary_val]
    )
    correct_score, missed_flood_score = scorer.score_candidates(
        [True, False],
        lambda image_index: lambda detects_flood: create_street_mask(flooded=detects_flood or image_index < 2),
        "Scoring",
    )
    ground_fraction = 1 - create_water_mask(create_street_mask()).mean()
    assert (correct_score.miou, missed_flood_score.miou) == pytest.approx((1, 0.75 + 0.25 * ground_fraction / 2))
    assert (correct_score.bootstrap_objectives > missed_flood_score.bootstrap_objectives).all()


def test_label_completion_preserves_labels_and_predicts_remainder(model):
    truth = create_street_mask(flooded=False)
    labels = np.zeros_like(truth)
    labels[30:45, :35], labels[-1] = 1, IGNORE
    completed = LabelCompletion(Bundle(model), ClassMap.from_schemes(WATER_SCHEME, FLOOD_SCHEME))(
        render_mask(truth), labels, None
    )
    assert (create_water_mask(completed) == (labels == 1)).all() and (completed[-1] == IGNORE).all()
    assert (
        completed[28, 20] == FLOOD_SCHEME.names.index("building flooded")
        and (completed[:-1, 80:] == truth[:-1, 80:]).all()
    )


def test_mixed_dataset_paste_copies_rectangle_deterministically(land_splits):
    def create_dataset(paste):
        member = MemberSettings(**TINY_NETWORK, family="fpn", crop=64, steps=10, resample={"paste": paste})
        return MixedDataset(
            CropDataset(land_splits["train"], sample_class_locations(land_splits["train"], 0), member, 0)
        )

    unmodified, pasted = create_dataset(0), create_dataset(1)
    for index in range(5):
        (image, mask), (mixed_image, mixed_mask) = unmodified[index], pasted[index]
        rows, columns = np.nonzero((image != mixed_image).any(axis=2))
        outside = np.ones(mask.shape, bool)
        outside[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = False
        assert 0.3 < outside.mean() < 0.9 and (mask == mixed_mask)[outside].all()
        assert np.array_equal(pasted[index][1], mixed_mask)


def test_disambiguate_labels_low_confidence_becomes_ignore():
    names = FLOOD_SCHEME.names
    probabilities = np.zeros((len(names), 8, 120), np.float32)
    probabilities[names.index("water")] = 0.5
    probabilities[names.index("building non-flooded"), :, :100] = 0.4
    probabilities[[names.index(name) for name in ("grass", "tree", "pool")]] = 0.03
    mask = (np.arange(120) < 10) * np.ones((8, 1), np.uint8)
    disambiguated = disambiguate_labels(probabilities, mask, ClassMap.from_schemes(WATER_SCHEME, FLOOD_SCHEME), 0.45)[0]
    assert [names[index] for index in disambiguated[[5, 15, 60]]] == [
        "water",
        "building flooded",
        "building non-flooded",
    ]
    assert disambiguated[110] == IGNORE


def test_member_loss_border_weight_penalises_gaps_between_buildings():
    masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
    masks[0, 8:40, 4:20] = masks[0, 8:40, 26:42] = 1

    def compute_loss(border_weight, column):
        logits = 9 * torch.nn.functional.one_hot(masks.long(), 2).permute(0, 3, 1, 2).float()
        logits[0, 1, 20, column] = 18
        member = MemberSettings(family="fpn", loss="cross_entropy", border_weight=border_weight)
        return float(MemberLoss(member, np.ones(2), building_codes=[1])(NetworkOutput(logits), masks))

    assert compute_loss(1, 22) == pytest.approx(compute_loss(1, 55))
    assert compute_loss(4, 22) > 3 * compute_loss(4, 55)
