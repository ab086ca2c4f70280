"""Fusion of an ensemble's predictions: a weighted vote, overlaid with binary specialists in priority order."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from overflight.core.arrays import Array, Mask
from overflight.core.scheme import LINEAR_KINDS, Kind, Scheme
from overflight.inference.member import MemberRecord
from overflight.inference.settings import DEFAULT_SPECIALIST_THRESHOLD, FuseSettings, TTASettings
from overflight.inference.tta import MemberPrediction
from overflight.inference.vote import VoteCounter, select_top_class
from overflight.ops.components import find_covered_components
from overflight.ops.masks import create_class_mask

SpecialistMask = tuple[Sequence[int], Array]
"""A specialty's class indices, and its positive pixels, (height, width) bool."""

_KIND_PRIORITY: tuple[Kind, ...] = ("other", "building", "water", "road")
_COMPETING_KIND: dict[Kind, Kind] = {"road": "water", "water": "road"}


def overlay_specialists(
    mask: Mask,
    specialist_masks: Sequence[SpecialistMask],
    probabilities: Array,
    scheme: Scheme,
    *,
    dynamic_priority: bool,
) -> Mask:
    """Overlay `specialist_masks` on `mask`. Road has the highest priority, then water, then building.

    A union of classes resolves to its most probable class in `probabilities`. On wet pixels, a road or building
    specialist writes only the flooded class.
    """

    def get_priority(specialist_mask: SpecialistMask) -> tuple[int, bool, int, list[str]]:
        scheme_classes = [scheme.classes[index] for index in specialist_mask[0]]
        rank = max(_KIND_PRIORITY.index(scheme_class.kind) for scheme_class in scheme_classes)
        return (
            rank,
            all(scheme_class.flooded for scheme_class in scheme_classes),
            -len(scheme_classes),
            sorted(scheme_class.name for scheme_class in scheme_classes),
        )

    result = mask.copy()
    dry = [
        index
        for index in (*scheme.get_kind_indices("road"), *scheme.get_kind_indices("building"))
        if index not in scheme.flood_and_water_indices
    ]
    for classes, positive in sorted(specialist_masks, key=get_priority):
        kind = _KIND_PRIORITY[get_priority((classes, positive))[0]]
        positive = positive & ~create_class_mask(result, classes)
        if dynamic_priority and kind in _COMPETING_KIND:
            positive &= ~find_covered_components(
                create_class_mask(mask, scheme.get_kind_indices(_COMPETING_KIND[kind])), positive
            )
        order = [index for index in scheme.indices_by_name if index in classes]
        labels = select_top_class(probabilities, order)
        wet_to_dry = (
            create_class_mask(mask, scheme.flood_and_water_indices)
            | create_class_mask(result, scheme.flood_and_water_indices)
        ) & create_class_mask(labels, dry)
        if flooded := [index for index in order if index in scheme.flooded_indices]:
            labels = np.where(wet_to_dry, select_top_class(probabilities, flooded), labels)
        else:
            positive &= ~wet_to_dry
        result[positive] = labels[positive]
    return result


_TIE_BREAK_WEIGHT = 1e-3


@dataclass(frozen=True)
class EnsembleMember:
    """The metadata of a member that fusion needs: its name, classes and number of TTA passes."""

    name: str
    classes: tuple[int, ...]
    """The scheme index of each output, or a specialist's union of classes."""
    specialty: str | None = None
    """Specialists with the same specialty pool their votes. None for a multi-class member."""
    passes: int = 1
    """The number of TTA passes per image."""

    @classmethod
    def from_record(cls, name: str, record: MemberRecord, scheme: Scheme, tta_settings: TTASettings) -> Self:
        """Describe the member `name` from its training `record`, with class indices in `scheme`."""
        return cls(name, tuple(scheme.resolve_class_names(*record.classes)), record.specialty, tta_settings.passes)


@dataclass(frozen=True)
class FusedPrediction:
    """The fused mask, with the probabilities that guide gap bridging."""

    mask: Mask
    probabilities: dict[Kind, Array]
    """The probabilities of road and of water, (height, width) uint8 from 0 to 255."""


def select_active_members(
    members: Sequence[EnsembleMember], scheme: Scheme, settings: FuseSettings
) -> list[EnsembleMember]:
    """Return the `members` that have a non-zero weight in `settings`."""
    return [member for member in members if settings.get_class_weights(member.name, scheme)[list(member.classes)].any()]


def create_single_member_settings(selected_member: EnsembleMember, members: Sequence[EnsembleMember]) -> FuseSettings:
    """Return soft voting settings in which, of `members`, only the multi-class `selected_member` has weight."""
    return FuseSettings(voting="soft", weights={member.name: int(member == selected_member) for member in members})


def fuse_predictions(
    members: Sequence[EnsembleMember],
    predict: Callable[[EnsembleMember], MemberPrediction],
    scheme: Scheme,
    settings: FuseSettings,
) -> FusedPrediction:
    """Call `predict` once for each active member, and fuse the results. At least one must be multi-class.

    In hard voting, the higher probability breaks ties.
    """
    return fuse_with_probabilities(members, predict, scheme, settings)[0]


def fuse_with_probabilities(
    members: Sequence[EnsembleMember],
    predict: Callable[[EnsembleMember], MemberPrediction],
    scheme: Scheme,
    settings: FuseSettings,
) -> tuple[FusedPrediction, Array]:
    """Return the result of `fuse_predictions`, and the class probabilities, (classes, height, width) float32."""
    members = select_active_members(members, scheme, settings)
    totals, probabilities = _accumulate_votes(
        [member for member in members if not member.specialty], predict, scheme, settings
    )
    mask = select_top_class(totals, scheme.indices_by_name)
    by_kind = {kind: probabilities[scheme.get_kind_indices(kind)].sum(axis=0) for kind in LINEAR_KINDS}

    pools = defaultdict(list)
    for member in members:
        if member.specialty:
            pools[member.specialty].append(member)
    specialist_masks = []
    for specialty, pool in pools.items():
        support, probability = _compute_specialist_support(pool, predict, scheme, settings)
        classes = pool[0].classes
        specialist_masks.append(
            (classes, support >= settings.thresholds.get(specialty, DEFAULT_SPECIALIST_THRESHOLD) - 1e-6)
        )
        for kind in LINEAR_KINDS:
            if set(classes) <= set(scheme.get_kind_indices(kind)):
                by_kind[kind] = np.maximum(by_kind[kind], probability)
    mask = overlay_specialists(
        mask, specialist_masks, probabilities, scheme, dynamic_priority=settings.dynamic_priority
    )
    by_kind = {kind: np.rint(255 * probability.clip(0, 1)).astype(np.uint8) for kind, probability in by_kind.items()}
    return FusedPrediction(mask, by_kind), probabilities


def _accumulate_votes(
    members: list[EnsembleMember],
    predict: Callable[[EnsembleMember], MemberPrediction],
    scheme: Scheme,
    settings: FuseSettings,
) -> tuple[Array, Array]:
    """Return the weighted vote totals and probabilities of `members`, both (classes, height, width)."""
    counter = None
    for member in members:
        prediction = predict(member)
        weights = settings.get_class_weights(member.name, scheme)
        if counter is None:
            counter = VoteCounter(prediction.labels.shape[1:], len(scheme.classes))
            probabilities = np.zeros_like(counter.totals)
        if settings.voting == "hard":
            counter.add_votes(prediction.labels, member.classes, weights)
        for index, channel in zip(member.classes, prediction.probabilities, strict=True):
            probabilities[index] += channel * weights[index]
    assert counter is not None
    probabilities /= np.maximum(sum(probabilities[index] for index in scheme.indices_by_name), 1e-6)
    return (
        counter.totals + _TIE_BREAK_WEIGHT * probabilities if settings.voting == "hard" else probabilities,
        probabilities,
    )


def _compute_specialist_support(
    pool: list[EnsembleMember],
    predict: Callable[[EnsembleMember], MemberPrediction],
    scheme: Scheme,
    settings: FuseSettings,
) -> tuple[Array, Array]:
    """Return the positive vote fraction and the mean probability of the specialists in `pool`, (height, width)."""
    positive_votes = probability = np.zeros((), np.float32)
    total_votes = total_weight = 0
    for member in pool:
        prediction = predict(member)
        weight = settings.get_class_weights(member.name, scheme)[list(member.classes)].max()
        positive_votes = positive_votes + weight * prediction.labels.sum(axis=0, dtype=np.uint8)
        total_votes = total_votes + weight * len(prediction.labels)
        probability = probability + weight * prediction.probabilities[0]
        total_weight = total_weight + 255 * weight
    return (
        positive_votes / total_votes if settings.voting == "hard" else probability / total_weight,
        probability / total_weight,
    )
