import numpy as np
import pytest
import torch
from torch.nn import functional

from overflight.core.arrays import IGNORE
from overflight.models.layers import NetworkOutput
from overflight.training.losses import (
    MemberLoss,
    compute_class_weights,
    compute_segmentation_loss,
    compute_semantic_context_loss,
)
from overflight.training.settings import LOSSES, MemberSettings
from support.samples import LAND_SCHEME, get_class_index

parametrize_loss = pytest.mark.parametrize("name", LOSSES[:4])
parametrize_output_count = pytest.mark.parametrize("output_count", [1, 4])
UNIFORM_WEIGHTS = torch.ones(4)


def create_batch(output_count):
    torch.manual_seed(0)
    return torch.randn(2, output_count, 8, 8, requires_grad=True), torch.randint(
        0, max(output_count, 2), (2, 8, 8)
    ).byte()


@parametrize_loss
@parametrize_output_count
def test_compute_segmentation_loss_excludes_ignored_pixels(name, output_count):
    logits, masks = create_batch(output_count)
    masks[..., 5:] = IGNORE
    loss = compute_segmentation_loss(logits, masks, {name: 1}, UNIFORM_WEIGHTS)
    loss.backward()
    assert loss.item() == pytest.approx(
        compute_segmentation_loss(logits[..., :5], masks[..., :5], {name: 1}, UNIFORM_WEIGHTS).item()
    )
    assert logits.grad[..., :5].any() and not logits.grad[..., 5:].any()


@parametrize_loss
@parametrize_output_count
def test_member_loss_all_pixels_ignored_is_zero(name, output_count):
    logits, masks = create_batch(output_count)
    loss = MemberLoss(MemberSettings(family="ginet", loss=name), np.ones(4))
    value = loss(NetworkOutput(logits, logits, logits.mean((2, 3))), torch.full_like(masks, IGNORE))
    value.backward()
    assert value == 0 and not logits.grad.any()


@parametrize_loss
@parametrize_output_count
def test_compute_segmentation_loss_is_zero_only_for_correct_logits(name, output_count):
    masks = create_batch(output_count)[1]
    correct_logits = 40 * functional.one_hot(masks.long()).permute(0, 3, 1, 2)[:, -output_count:] - 20.0
    assert compute_segmentation_loss(correct_logits, masks, {name: 1}, UNIFORM_WEIGHTS) < 1e-4
    assert compute_segmentation_loss(-correct_logits, masks, {name: 1}, UNIFORM_WEIGHTS) > 0.5


def test_compute_segmentation_loss_matches_reference_formulas():
    logits, masks = create_batch(4)
    weights, truth = torch.tensor([1.0, 2, 3, 4]), functional.one_hot(masks.long()).permute(0, 3, 1, 2)
    probabilities, entropies = logits.softmax(1), functional.cross_entropy(logits, masks.long(), reduction="none")
    dice = 1 - (2 * (probabilities * truth).sum((0, 2, 3)) / (probabilities + truth).sum((0, 2, 3))).mean()
    expected_sum = functional.cross_entropy(logits, masks.long(), weights) + 2 * dice
    assert torch.isclose(
        compute_segmentation_loss(logits, masks, {"cross_entropy": 1, "dice": 2}, weights), expected_sum
    )
    focal = ((1 - (-entropies).exp()) ** 2 * entropies).mean()
    assert torch.isclose(compute_segmentation_loss(logits, masks, {"focal": 1}, UNIFORM_WEIGHTS), focal)
    logits, masks = create_batch(1)
    bce = functional.binary_cross_entropy_with_logits(logits[:, 0], masks.float())
    assert torch.isclose(compute_segmentation_loss(logits, masks, {"cross_entropy": 1}, UNIFORM_WEIGHTS), bce)


def test_member_loss_auxiliary_head_adds_weighted_cross_entropy():
    logits, masks = create_batch(4)
    loss = MemberLoss(MemberSettings(family="ocrnet", auxiliary_loss=0.5), np.ones(4))
    auxiliary_loss = loss(NetworkOutput(logits, 2 * logits), masks) - loss(NetworkOutput(logits), masks)
    assert torch.isclose(auxiliary_loss, 0.5 * functional.cross_entropy(2 * logits, masks.long()))


def test_compute_semantic_context_loss_targets_class_presence():
    masks = torch.tensor([[[0, 2]], [[1, IGNORE]]], dtype=torch.uint8)
    presence = 20 * torch.tensor([[1.0, -1, 1], [-1, 1, -1]])
    assert (
        compute_semantic_context_loss(presence, masks)
        < 1e-6
        < 1
        < compute_semantic_context_loss(presence.flip(0), masks)
    )


def test_compute_class_weights_enet_and_explicit(land_splits):
    train, target_lookup = land_splits["train"], np.arange(256)
    class_fractions = train.read_class_counts().sum(axis=0) / train.read_class_counts().sum()
    enet_weights = compute_class_weights(MemberSettings(family="enet", class_weights="enet"), train, target_lookup)
    np.testing.assert_allclose(enet_weights, 1 / np.log(1.02 + class_fractions))
    explicit_weights = compute_class_weights(
        MemberSettings(family="enet", class_weights={"road": 5}), train, target_lookup
    )
    assert explicit_weights[get_class_index(LAND_SCHEME, "road")] == 5 and explicit_weights.sum() == 11
