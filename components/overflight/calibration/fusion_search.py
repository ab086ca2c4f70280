"""Search for the ensemble's members, weights and specialist thresholds, and the contest winner's baseline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from overflight.calibration.search import GreedySearch, SearchStep, ValidationScorer
from overflight.core.arrays import Array, Mask
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.inference.fusion import (
    EnsembleMember,
    FusedPrediction,
    create_single_member_settings,
    fuse_predictions,
    select_active_members,
)
from overflight.inference.member import MemberRecord
from overflight.inference.settings import FuseSettings
from overflight.inference.tta import MemberPrediction

_ROAD_WEIGHT = 3
_GRASS_WEIGHT = 2
_LINEAR_THRESHOLD = 4 / 140
_CONTEST_FAMILIES = ("hrnet", "ocrnet")


def build_contest_fusion(
    ensemble_members: Sequence[EnsembleMember],
    records: Mapping[str, MemberRecord],
    scheme: Scheme,
    class_pixel_counts: Array,
) -> FuseSettings:
    """Return the BDCI 2020 winner's weights and thresholds for `scheme`, as a baseline for the search.

    The rarest class of kind `other`, by `class_pixel_counts`, replaces the contest's grass class. Voting is hard. Road
    and water specialists need 4 of 140 votes, and other specialists need all votes. If `records` has members of the
    winner's families, as in the `gpu` profile, other families get zero weight.
    """
    boosted_weights = dict.fromkeys(scheme.get_kind_indices("road"), _ROAD_WEIGHT)
    if (rarest := scheme.find_rarest_other_class(class_pixel_counts)) is not None:
        boosted_weights[rarest] = _GRASS_WEIGHT
    member_settings = {
        member.name: records[member.name].settings for member in ensemble_members if not member.specialty
    }
    voting_names = [
        name for name, settings in member_settings.items() if settings["family"] in _CONTEST_FAMILIES
    ] or list(member_settings)
    weights = {name: _compute_contest_weights(member_settings[name], boosted_weights, scheme) for name in voting_names}
    if not any(all(by_class.values()) for by_class in weights.values()):
        weights = {name: {key: weight or 1 for key, weight in by_class.items()} for name, by_class in weights.items()}
    linear = {*scheme.get_kind_indices("road"), *scheme.get_kind_indices("water")}
    return FuseSettings(
        voting="hard",
        weights={name: weights.get(name, 0) for name in member_settings},
        thresholds={
            m.specialty: _LINEAR_THRESHOLD if linear >= set(m.classes) else 1 for m in ensemble_members if m.specialty
        },
        dynamic_priority=True,
    )


def _compute_contest_weights(
    settings: dict[str, Any], boosted_weights: dict[int, int], scheme: Scheme
) -> dict[str, float]:
    """Return a member's weight by class name, from the sampling in its training `settings`.

    A member trained on uniform crops has weight 1 for every class. A member that oversamples all classes of
    `boosted_weights` gets those weights. A member that oversamples only road or only grass votes for that class alone.
    """
    if settings["tiles"]:
        sampled = set(scheme.resolve_class_names(*settings["tiles"]["classes"])) & boosted_weights.keys()
    else:
        sampled = set(boosted_weights) if settings["resample"]["rare_share"] else set()
    default_weight = 0 if sampled and sampled != boosted_weights.keys() else 1
    return {
        name: boosted_weights[index] if index in sampled else default_weight for index, name in enumerate(scheme.names)
    }


_SPECIALIST_THRESHOLDS = {"hard": (0.25, 0.5, 1.0), "soft": (0.15, 0.3, 0.5, 0.75)}
_CLASS_FACTORS = (0.5, 2, 4)
_RARE_CLASS_FRACTION = 0.15
_MAX_RARE_CLASSES = 8


class FusionSearchResult(BaseModel):
    """The selected fusion settings, with every step of the search."""

    settings: FuseSettings
    best_member: str
    steps: list[SearchStep]


def search_fusion_settings(
    ensemble_members: Sequence[EnsembleMember],
    load_prediction: Callable[[EnsembleMember, int], MemberPrediction],
    user_settings: FuseSettings,
    scorer: ValidationScorer,
) -> FusionSearchResult:
    """Search greedily from the best of `ensemble_members`, and accept each step with a significant gain.

    `load_prediction` returns a member's prediction by image index. Values set in `user_settings` stay fixed.
    """
    scheme = scorer.scheme

    def create_mask_function(image_index: int) -> Callable[[FuseSettings], Mask]:
        predictions = {
            ensemble_member: load_prediction(ensemble_member, image_index) for ensemble_member in ensemble_members
        }
        return lambda settings: fuse_predictions(ensemble_members, predictions.__getitem__, scheme, settings).mask

    search = GreedySearch(
        scorer,
        create_mask_function,
        lambda settings: sum(
            ensemble_member.passes for ensemble_member in select_active_members(ensemble_members, scheme, settings)
        ),
    )
    multiclass_members = [ensemble_member for ensemble_member in ensemble_members if not ensemble_member.specialty]
    trials = scorer.score_candidates(
        [create_single_member_settings(member, ensemble_members) for member in multiclass_members],
        create_mask_function,
        "Members alone",
    )
    ranked = sorted(zip(multiclass_members, trials, strict=True), key=lambda pair: -pair[1].miou)
    best = ranked[0][0]
    search.set_baseline(
        f"best member: {best.name}", create_single_member_settings(best, ensemble_members), ranked[0][1]
    )

    def override_settings(**values: Any) -> FuseSettings:
        return FuseSettings(**search.current.model_dump() | values)

    if fixed := {name: getattr(user_settings, name) for name in user_settings.model_fields_set}:
        search.set_baseline("as set in params.yaml", override_settings(**fixed))
    voting_modes = ("soft", "hard") if user_settings.is_auto("voting") else (user_settings.voting,)
    if user_settings.is_auto("weights"):
        counts = sorted(
            {len(multiclass_members), (len(multiclass_members) + 1) // 2, len(multiclass_members) - 1} - {0, 1},
            reverse=True,
        )
        top_subsets = [[member for member, _ in ranked[:count]] for count in counts]
        for voting_mode in voting_modes:
            votes = {
                f"{voting_mode} vote of the best {len(subset)}": override_settings(
                    voting=voting_mode,
                    weights={
                        ensemble_member.name: int(ensemble_member in subset) for ensemble_member in ensemble_members
                    },
                )
                for subset in top_subsets
            }
            search.try_step(votes, trusted=voting_mode == voting_modes[0])
        if len(select_active_members(multiclass_members, scheme, search.current)) > 1:
            search.try_step(
                {f"{best.name} votes twice": override_settings(weights=search.current.weights | {best.name: 2})}
            )
        for name in _find_rare_classes(search.current_trial.confusion_matrix, scheme):
            factors = _get_safe_factors(name, scheme)
            search.try_step(
                {
                    f"{name} × {factor}": _scale_class_weight(search.current, multiclass_members, name, factor, scheme)
                    for factor in factors
                }
            )
    else:
        search.try_step({f"{voting_mode} vote": override_settings(voting=voting_mode) for voting_mode in voting_modes})

    specialties = {
        ensemble_member.specialty: ensemble_member.classes
        for ensemble_member in ensemble_members
        if ensemble_member.specialty
    }
    covered_classes = {index for member in multiclass_members for index in member.classes}
    for specialty, classes in sorted(specialties.items()):
        specialist_weights = {
            ensemble_member.name: 1
            for ensemble_member in ensemble_members
            if ensemble_member.specialty == specialty and user_settings.is_auto("weights")
        }
        thresholds = (
            [user_settings.thresholds[specialty]]
            if specialty in user_settings.thresholds
            else _SPECIALIST_THRESHOLDS[search.current.voting]
        )
        search.try_step(
            {
                f"{specialty} specialist at {threshold}": override_settings(
                    weights=search.current.weights | specialist_weights,
                    thresholds=search.current.thresholds | {specialty: threshold},
                )
                for threshold in thresholds
            },
            required=not covered_classes.issuperset(classes),  # No other member can predict an added class.
        )
    if user_settings.is_auto("dynamic_priority") and any(
        ensemble_member.specialty for ensemble_member in select_active_members(ensemble_members, scheme, search.current)
    ):
        search.try_step({"dynamic priority of specialists": override_settings(dynamic_priority=True)})
    return FusionSearchResult(settings=search.current, best_member=best.name, steps=search.steps)


def fuse_validation_set(
    ensemble_members: Sequence[EnsembleMember],
    load_prediction: Callable[[EnsembleMember, int], MemberPrediction],
    settings: FuseSettings,
    scorer: ValidationScorer,
) -> list[FusedPrediction]:
    """Fuse the predictions of `ensemble_members` with `settings`, for each image of `scorer`."""
    return map_with_progress(
        lambda image_index: fuse_predictions(
            ensemble_members,
            lambda ensemble_member: load_prediction(ensemble_member, image_index),
            scorer.scheme,
            settings,
        ),
        range(scorer.image_count),
        "Fusing val",
    )


def _find_rare_classes(matrix: Array, scheme: Scheme) -> list[str]:
    """Return the names of the scored classes below `_RARE_CLASS_FRACTION` in the confusion `matrix`, rarest first."""
    fractions = matrix.sum(axis=1) / max(matrix.sum(), 1)
    rare = [
        index
        for index in scheme.indices_by_name
        if scheme.classes[index].scored and 0 < fractions[index] < _RARE_CLASS_FRACTION
    ]
    return [scheme.names[index] for index in sorted(rare, key=fractions.__getitem__)][:_MAX_RARE_CLASSES]


def _get_safe_factors(name: str, scheme: Scheme) -> list[float]:
    """Return the weight factors to try for the class `name`. None favours dry over flooded, even for a higher mIoU."""
    index = scheme.names.index(name)
    if index in scheme.flood_and_water_indices:
        return [factor for factor in _CLASS_FACTORS if factor > 1]
    return [
        factor for factor in _CLASS_FACTORS if factor < 1 or not scheme.has_flooded_class(scheme.classes[index].kind)
    ]


def _scale_class_weight(
    settings: FuseSettings, members: list[EnsembleMember], name: str, factor: float, scheme: Scheme
) -> FuseSettings:
    """Return `settings` with each active member's weight for the class `name` multiplied by `factor`."""
    weights = dict(settings.weights)
    for member in select_active_members(members, scheme, settings):
        by_class = dict(zip(scheme.names, settings.get_class_weights(member.name, scheme).tolist(), strict=True))
        weights[member.name] = by_class | {name: by_class[name] * factor}
    return FuseSettings(**settings.model_dump() | {"weights": weights})
