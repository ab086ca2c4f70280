"""Segmentation losses. They exclude `IGNORE` pixels, and are zero for a batch with no other pixels."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from overflight.core.arrays import IGNORE, Array
from overflight.core.errors import InputError
from overflight.core.user_code import is_import_path
from overflight.datasets.prepared import PreparedSplit
from overflight.models.layers import NetworkOutput
from overflight.ops.components import dilate_region
from overflight.ops.skeleton import Skeleton
from overflight.training.custom_loss import CustomLoss
from overflight.training.settings import LossName, MemberSettings


def _extract_centre_lines(region: Array) -> Array:
    lines = np.zeros_like(region)
    lines[tuple(Skeleton(region).points.T)] = True
    return np.asarray(dilate_region(lines, 3) & region)


def compute_skeleton_recall_loss(logits: Tensor, masks: Tensor, class_indices: Sequence[int]) -> Tensor:
    """Return 1 - the mean probability on each class's dilated skeleton, averaged over the present `class_indices`.

    This penalises a gap in a road or a waterway, however few pixels it has.
    """
    probabilities = torch.cat([-logits, logits], dim=1).sigmoid() if logits.shape[1] == 1 else logits.softmax(dim=1)
    losses = []
    for class_index in class_indices:
        lines = np.array([_extract_centre_lines(mask == class_index) for mask in masks.cpu().numpy()])
        if lines.any():
            losses.append(1 - probabilities[:, class_index][torch.tensor(lines, device=logits.device)].mean())
    return torch.stack(losses).mean() if losses else 0 * logits.sum()


_PIXEL_LOSSES = ("cross_entropy", "dice", "focal", "lovasz")
_FOCAL_GAMMA = 2
_GAP_SIZE_PX = 15
"""A gap between buildings gets `border_weight` if a square of this size does not fit into it."""


class MemberLoss(nn.Module):
    """The weighted sum of a member's losses on its logits and on its training-only heads."""

    class_weights: Tensor
    label_sets: Tensor | None

    buildings: Tensor

    def __init__(
        self,
        member: MemberSettings,
        class_weights: Array,
        label_sets: Sequence[Array] = (),
        building_codes: Sequence[int] = (),
        linear_codes: Sequence[int] = (1,),
    ) -> None:
        """Build the losses.

        Args:
            member: Selects the losses and their weights.
            class_weights: One weight per class.
            label_sets: As `MixedDataset.label_sets`.
            building_codes: The mask values that are buildings.
            linear_codes: The mask values whose centre lines count for `skeleton_recall`.
        """
        super().__init__()
        if member.border_weight > 1 and not building_codes:
            raise InputError("border_weight needs a class of the kind building. Remove it.")
        self.register_buffer("buildings", torch.tensor(building_codes, dtype=torch.uint8), persistent=False)
        if "skeleton_recall" in member.loss and not linear_codes:
            raise InputError("skeleton_recall needs a class of the kind road or water. Remove it from 'loss'.")
        self.member = member
        self.linear = linear_codes
        self.custom = {name: CustomLoss(name) for name in member.loss if is_import_path(name)}
        self._custom_modules = nn.ModuleList(self.custom.values())
        self.terms = {name: weight for name, weight in member.loss.items() if name in _PIXEL_LOSSES}
        self.register_buffer("class_weights", torch.tensor(class_weights).float(), persistent=False)
        has_partial_labels = len(label_sets) > len(class_weights)
        self.register_buffer(
            "label_sets", torch.tensor(np.array(label_sets)) if has_partial_labels else None, persistent=False
        )

    def forward(self, outputs: NetworkOutput, masks: Tensor, binary_targets: Tensor | None = None) -> Tensor:
        """`binary_targets` has 1, 0 or `IGNORE` for each of `outputs.binary`, (batch, height, width, names)."""
        with torch.autocast(masks.device.type, enabled=False):
            pixel_weights = None
            if self.member.border_weight > 1:
                pixel_weights = 1 + (self.member.border_weight - 1) * _find_gaps(torch.isin(masks, self.buildings))
            logits = outputs.logits.float()
            loss = logits.new_zeros(())
            if self.terms:
                loss = compute_segmentation_loss(
                    logits, masks, self.terms, self.class_weights, self.label_sets, pixel_weights
                )
            if weight := self.member.loss.get("skeleton_recall"):
                loss = loss + weight * compute_skeleton_recall_loss(logits, masks, self.linear)
            for name, custom_loss in self.custom.items():
                exact_masks = masks.masked_fill(masks >= len(self.class_weights), IGNORE).long()
                loss = loss + self.member.loss[name] * custom_loss(logits, exact_masks)
            if outputs.auxiliary is not None and (weight := self.member.auxiliary_loss):
                loss = loss + compute_segmentation_loss(
                    outputs.auxiliary, masks, {"cross_entropy": weight}, self.class_weights, self.label_sets
                )
            if outputs.presence is not None and (weight := self.member.graph.sc_loss):
                loss = loss + weight * compute_semantic_context_loss(outputs.presence, masks)
            if outputs.binary is not None and binary_targets is not None:
                for logits, targets in zip(outputs.binary.float().unbind(1), binary_targets.unbind(3), strict=True):
                    loss = loss + _compute_binary_loss(logits, targets)
        return loss


def _compute_binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return BCE plus half of the Dice loss, for `logits` and `targets` of shape (batch, height, width)."""
    known, positive = (targets != IGNORE).float(), (targets == 1).float()
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, positive, known, reduction="sum")
    probabilities = logits.sigmoid() * known
    dice = 1 - 2 * (probabilities * positive).sum() / (probabilities.sum() + positive.sum()).clamp(min=1)
    return cross_entropy / known.sum().clamp(min=1) + 0.5 * dice * positive.any()


def _find_gaps(regions: Tensor) -> Tensor:
    """Return the pixels that a morphological closing adds to `regions`, (batch, height, width) bool, as 0 or 1."""

    def dilate_masks(masks: Tensor) -> Tensor:
        for _ in range(2):
            masks = (
                functional.pad(masks, (_GAP_SIZE_PX // 2, _GAP_SIZE_PX // 2)).unfold(2, _GAP_SIZE_PX, 1).any(dim=3).mT
            )
        return masks

    return (~dilate_masks(~dilate_masks(regions)) & ~regions).float()


def compute_class_weights(member: MemberSettings, split: PreparedSplit, target_lookup: Array) -> Array:
    """Return the weight of each target class of `member` on `split`. `target_lookup` maps scheme indices to those."""
    scheme = split.scheme
    pixel_counts = np.bincount(target_lookup[: len(scheme.classes)], split.read_class_counts().sum(axis=0), minlength=2)
    if member.class_weights == "enet":
        return 1 / np.log(1.02 + pixel_counts / pixel_counts.sum())  # type: ignore[no-any-return]
    weights = np.ones(len(pixel_counts))
    if isinstance(member.class_weights, dict):
        for name, weight in member.class_weights.items():
            weights[target_lookup[scheme.resolve_class_names(name)]] = weight
    return weights


def compute_segmentation_loss(
    logits: Tensor,
    masks: Tensor,
    loss_weights: Mapping[LossName, float],
    class_weights: Tensor,
    label_sets: Tensor | None = None,
    pixel_weights: Tensor | None = None,
) -> Tensor:
    """Return a weighted sum of losses. With one output they are BCE, and binary Dice, focal and Lovász loss.

    Args:
        logits: (batch, outputs, height, width).
        masks: Class indices or `IGNORE`, (batch, height, width).
        loss_weights: The weight of each loss, by name.
        class_weights: For cross-entropy and focal loss, one per class.
        label_sets: For partial labels, the classes that each mask value allows, (values, classes) bool.
        pixel_weights: For cross-entropy and focal loss, with the shape of `masks`.
    """
    pixel_weights = torch.ones_like(masks) if pixel_weights is None else pixel_weights
    if label_sets is not None:
        return _compute_partial_label_loss(logits, masks, loss_weights, class_weights, label_sets, pixel_weights)
    is_binary = logits.shape[1] == 1
    # Channels-first: on a CPU, softmax over that axis is several times faster than over a short last axis.
    flat_logits = logits.float().contiguous().flatten(2)
    is_valid = masks.flatten(1) != IGNORE
    labels = masks.flatten(1).long() * is_valid
    log_probabilities = (
        functional.logsigmoid(torch.cat([-flat_logits, flat_logits], dim=1))
        if is_binary
        else flat_logits.log_softmax(dim=1)
    )
    target_log_probabilities = log_probabilities.gather(1, labels[:, None])[:, 0]
    weights = class_weights[labels] * is_valid * pixel_weights.flatten(1)

    def compute_term(name: LossName) -> Tensor:
        if name == "dice":
            return _compute_dice_loss(
                log_probabilities.exp() * is_valid[:, None],
                target_log_probabilities.exp(),
                labels,
                is_valid.float(),
                first_class=int(is_binary),
            )
        if name == "lovasz":
            return _compute_lovasz_loss(flat_logits.mT[is_valid], labels[is_valid])
        focal_factor = (1 - target_log_probabilities.exp()) ** _FOCAL_GAMMA if name == "focal" else 1
        return -(focal_factor * target_log_probabilities * weights).sum() / weights.sum().clamp(min=1e-6)

    return torch.stack([weight * compute_term(name) for name, weight in loss_weights.items()]).sum()


def _compute_partial_label_loss(
    logits: Tensor,
    masks: Tensor,
    loss_weights: Mapping[LossName, float],
    class_weights: Tensor,
    label_sets: Tensor,
    pixel_weights: Tensor,
) -> Tensor:
    """Return the losses for partial labels. The likelihood of a label is the sum over the classes that it allows.

    Dice counts a pixel for a class wherever its label either names that class or excludes it. Lovász loss takes only
    the pixels whose label names one class.
    """
    class_count = logits.shape[1]
    # The logits are upsampled from a coarser grid, so subsampling by 2 loses almost no information.
    flat_logits = logits[..., ::2, ::2].float().contiguous().flatten(2)
    codes = masks[:, ::2, ::2].flatten(1).long()
    is_valid = codes != IGNORE
    is_exact = codes < class_count
    labels = codes * is_exact
    allowed = label_sets.T[:, codes * is_valid].transpose(0, 1)
    probabilities = flat_logits.softmax(dim=1)
    target_probabilities = (probabilities * allowed).sum(dim=1)
    weights = (
        torch.where(is_exact, class_weights[labels], class_weights.min())
        * is_valid
        * pixel_weights[:, ::2, ::2].flatten(1)
    )

    def compute_term(name: LossName) -> Tensor:
        if name == "dice":
            is_determined = (is_exact[:, None] | ~allowed) & is_valid[:, None]
            return _compute_dice_loss(
                probabilities * is_determined, target_probabilities, labels, is_exact.float(), first_class=0
            )
        if name == "lovasz":
            return _compute_lovasz_loss(flat_logits.mT[is_exact], labels[is_exact])
        focal_factor = (1 - target_probabilities) ** _FOCAL_GAMMA if name == "focal" else 1
        return -(focal_factor * (target_probabilities + 1e-8).log() * weights).sum() / weights.sum().clamp(min=1e-6)

    return torch.stack([weight * compute_term(name) for name, weight in loss_weights.items()]).sum()


def _compute_dice_loss(
    probabilities: Tensor, target_probabilities: Tensor, labels: Tensor, valid_weights: Tensor, first_class: int
) -> Tensor:
    """Return 1 - Dice, averaged over the classes from index `first_class` on that occur in `labels`.

    `probabilities`, (batch, classes, pixels), must be 0 wherever a pixel is excluded for a class.
    """
    zeros = probabilities.new_zeros(probabilities.shape[:2])
    intersection, target_area = (
        zeros.scatter_add(1, labels, values).sum(dim=0)
        for values in (target_probabilities * valid_weights, valid_weights)
    )
    predicted_area = probabilities.sum(dim=(0, 2))
    losses = (1 - 2 * intersection / (predicted_area + target_area).clamp(min=1))[first_class:]
    is_present = target_area[first_class:] > 0
    return (losses * is_present).sum() / is_present.sum().clamp(min=1)


def _compute_lovasz_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the Lovász loss for `logits`, (pixels, outputs), and `labels`, (pixels,)."""
    if not len(logits):
        return logits.sum()
    from segmentation_models_pytorch.losses import LovaszLoss  # smp takes seconds to import.

    loss = LovaszLoss("binary" if logits.shape[1] == 1 else "multiclass")
    return loss(logits.T[None, ..., None], labels[None, :, None])  # type: ignore[no-any-return]


def compute_semantic_context_loss(presence: Tensor, masks: Tensor) -> Tensor:
    """Return GINet's SC-loss: BCE between the `presence` logits, (batch, classes), and the classes in `masks`."""
    present_classes = masks.new_zeros(len(masks), 256).scatter_(1, masks.flatten(1).long(), 1)[:, : presence.shape[1]]
    has_partial_labels = ((masks >= presence.shape[1]) & (masks != IGNORE)).flatten(1).any(dim=1)
    is_labelled = present_classes.any(dim=1) & ~has_partial_labels
    losses = functional.binary_cross_entropy_with_logits(presence.float(), present_classes.float(), reduction="none")
    return (losses.mean(dim=1) * is_labelled).sum() / is_labelled.sum().clamp(min=1)
