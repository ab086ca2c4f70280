"""Answers derived from the analysis of one image, each with its evidence."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from overflight.analysis.image_analysis import ImageAnalysis
from overflight.analysis.states import State
from overflight.core.arrays import IGNORE, Array
from overflight.core.categories import BUILDING, DRY, FLOODED, MIXED, NO_ROAD, UNSURE, get_countable_categories
from overflight.core.uncertainty import UncertaintyReason
from overflight.ops.components import NOISE_AREA_PX, remove_small_components
from overflight.ops.masks import create_class_mask
from overflight.vqa.query import NONE_ANSWER, ROAD, SCENE, Query, format_yes_no, get_subject_classes

GROUNDED = "grounded"
_CATEGORICAL_ANSWERS = ("Yes", "No", NONE_ANSWER, FLOODED, DRY, MIXED, NO_ROAD, UNSURE)


@dataclass(frozen=True)
class GroundedAnswer:
    """An answer in FloodNet's spelling, with its evidence."""

    answer: int | float | str
    evidence: dict[str, Any]
    evidence_mask: Array = field(repr=False)
    """The supporting pixels, (height, width): the integer labels of counted instances, or a bool region."""


def compute_grounded_answer(analysis: ImageAnalysis, query: Query, *, is_guess: bool = True) -> GroundedAnswer:
    """Answer `query`, which `parse_question` has accepted, from `analysis`.

    With `is_guess`, an unsure building or road takes its more probable state. Otherwise it has neither state.
    """
    if query.intent == "share":
        return _answer_fraction_query(analysis, query, is_guess=is_guess)
    if query.subject == SCENE:
        return _answer_scene_query(analysis, query)
    if query.subject in get_countable_categories(analysis.scheme):
        return _answer_instance_query(analysis, query, is_guess=is_guess)
    if query.subject == ROAD and (query.intent in ("condition", "which", "passable") or query.flooded is not None):
        return _answer_road_query(analysis, query, is_guess=is_guess)
    region = remove_small_components(create_class_mask(analysis.mask, _select_classes(analysis, query)), NOISE_AREA_PX)
    is_uniform = not create_class_mask(analysis.mask, _select_classes(analysis, query, invert=True)).any()
    is_true = bool(region.any()) and (query.intent == "any" or is_uniform)
    return GroundedAnswer(format_yes_no(is_true), {"share": round(float(region.mean()), 4)}, region)


def compute_checked_answer(
    analysis: ImageAnalysis, query: Query, guess: int | float | str | None = None
) -> GroundedAnswer:
    """Answer `query` from the sure states of `analysis`, so that the answer agrees with `summary.csv`.

    An answer that may be wrong has `unsure_reason` in its evidence. It is `UNSURE` if it would assert that something
    is dry, or if it contradicts `guess`, a learned model's answer that defaults to the most probable one. A number is
    always given. The evidence holds `guess` where the answer differs from it.
    """
    grounded = compute_grounded_answer(analysis, query, is_guess=False)
    guess = compute_grounded_answer(analysis, query).answer if guess is None else guess
    answer, evidence = grounded.answer, dict(grounded.evidence)
    reasons = _find_uncertainty_reasons(analysis, query, grounded)
    denies_subject = UncertaintyReason.NOT_FOUND in reasons and (query.intent, answer) == ("any", "No")
    is_unsafe = denies_subject or (reasons and _is_dry_answer(analysis, query, answer))
    if answer in _CATEGORICAL_ANSWERS and (answer != guess or is_unsafe):
        answer, reasons = UNSURE, reasons or [UncertaintyReason.WEAK_FLOOD]
    if reasons:
        evidence["unsure_reason"] = "; ".join(reasons)
    if answer != guess:
        evidence["guess"] = guess
    return GroundedAnswer(answer, evidence, grounded.evidence_mask)


def _find_uncertainty_reasons(analysis: ImageAnalysis, query: Query, grounded: GroundedAnswer) -> list[str]:
    """Return the reasons of the image's verdict, and those that apply only to the subject of `query`."""
    verdict = analysis.verdict
    reasons = list(verdict.uncertainty_reasons)
    if query.subject == BUILDING and query.flooded is not None:
        if grounded.evidence.get(UNSURE) and not reasons:
            is_ood = verdict.pixels.uncertain_count > 0
            reasons.append(UncertaintyReason.OUT_OF_DISTRIBUTION if is_ood else UncertaintyReason.WATER_CONTACT)
        if verdict.flooded and not (verdict.building_states == State.FLOODED).any():
            reasons.append(UncertaintyReason.NOT_FOUND)
    is_road_unsure = query.subject == ROAD and verdict.road_condition == UNSURE
    is_absent = query.subject == BUILDING and not analysis.get_instances(BUILDING).count
    if verdict.flooded and (is_road_unsure or is_absent):
        reasons.append(UncertaintyReason.NOT_FOUND)
    if query.intent == "count" and not analysis.classifier.has_known_scale:
        reasons += analysis.input_reasons
    return list(dict.fromkeys(reasons))


def _is_dry_answer(analysis: ImageAnalysis, query: Query, answer: object) -> bool:
    """Return True if the categorical `answer` to `query` asserts that the subject is not flooded."""
    if query.intent == "condition":
        return answer == DRY
    if query.intent == "passable":
        return answer == format_yes_no(True)
    if query.intent == "which":
        return answer == DRY or (
            query.flooded is not None and (answer == NONE_ANSWER) == query.flooded and query.subject != ROAD
        )
    if query.flooded is None or answer != format_yes_no(not query.flooded):
        return False
    # "No, not all are flooded" and "Yes, some are dry" do not assert a dry subject if any part is flooded.
    any_flooded = replace(query, intent="any", flooded=True)
    return compute_grounded_answer(analysis, any_flooded, is_guess=False).answer != "Yes"


def _select_classes(analysis: ImageAnalysis, query: Query, *, invert: bool = False) -> list[int]:
    """Return the class indices of the subject that are in the state of `query`, or with `invert` the remaining ones."""
    scheme = analysis.scheme
    classes = get_subject_classes(query.subject, scheme)
    return [index for index in classes if (query.flooded in (None, index in scheme.flooded_indices)) != invert]


def _answer_instance_query(analysis: ImageAnalysis, query: Query, *, is_guess: bool) -> GroundedAnswer:
    instances = analysis.get_instances(query.subject)
    is_match = np.ones(instances.count, bool)
    unsure_evidence = {}
    if query.flooded is not None:
        estimates = analysis.building_estimates
        is_match = estimates.likely_flooded == query.flooded
        is_sure = np.isin(estimates.states, (State.FLOODED, State.DRY))
        if not is_guess and not is_sure.all():
            is_match &= is_sure
            unsure_evidence[UNSURE] = int(np.count_nonzero(~is_sure))
    count = int(is_match.sum())
    total = len(is_match)
    answers: dict[str, int | float | str] = {
        "count": count,
        "any": format_yes_no(count > 0),
        "all": format_yes_no(0 < count == total),
        "share": round(100 * count / max(total, 1), 1),
        "which": f"The {count} numbered in the picture" if count else NONE_ANSWER,
    }
    instance_labels = np.append(0, np.cumsum(is_match) * is_match)[instances.labels]
    return GroundedAnswer(answers[query.intent], {"counted": count, "of": total} | unsure_evidence, instance_labels)


def _answer_fraction_query(analysis: ImageAnalysis, query: Query, *, is_guess: bool) -> GroundedAnswer:
    """Answer `query` in percent."""
    scheme = analysis.scheme
    mask = analysis.mask
    if query.subject == SCENE:
        region = analysis.flood_mask
        cover = int(np.count_nonzero(region)) / analysis.verdict.pixels.valid_count
        fraction, region = (cover, region) if query.flooded else (1 - cover, ~region & (mask != IGNORE))
    elif query.relative_to_subject and query.subject in get_countable_categories(scheme):
        instance_answer = _answer_instance_query(analysis, query, is_guess=is_guess)
        return GroundedAnswer(
            instance_answer.answer, instance_answer.evidence | {"unit": "percent"}, instance_answer.evidence_mask
        )
    else:
        region = create_class_mask(mask, _select_classes(analysis, query))
        if query.flooded is not None and analysis.calibration.states.flood_area:
            region = create_class_mask(mask, get_subject_classes(query.subject, scheme))
            region &= analysis.flood_mask == query.flooded
        denominator = (
            analysis.class_fractions[get_subject_classes(query.subject, scheme)].sum()
            if query.relative_to_subject
            else 1
        )
        fraction = float(np.count_nonzero(region) / analysis.verdict.pixels.valid_count / (denominator or 1))
    return GroundedAnswer(round(100 * fraction, 1), {"share": round(fraction, 4), "unit": "percent"}, region)


def _answer_scene_query(analysis: ImageAnalysis, query: Query) -> GroundedAnswer:
    verdict = analysis.verdict
    assert analysis.calibration.flood and verdict.flood_score is not None
    condition = FLOODED if verdict.flooded else DRY
    answer = condition if query.intent == "condition" else format_yes_no(verdict.flooded == query.flooded)
    evidence = {"flood_score": round(verdict.flood_score, 4), "flood_method": analysis.calibration.flood.method}
    return GroundedAnswer(answer, evidence, create_class_mask(analysis.mask, analysis.scheme.flood_and_water_indices))


def answer_road_condition(condition: str, query: Query) -> str:
    """Answer `query` about the state of a road whose condition is `condition`."""
    if condition == UNSURE:
        return UNSURE
    if query.intent == "passable":
        return condition if condition == NO_ROAD else format_yes_no(condition == DRY)
    queried_condition = FLOODED if query.flooded else DRY
    matching_conditions = (queried_condition, MIXED) if query.intent == "any" else (queried_condition,)
    return condition if query.intent in ("condition", "which") else format_yes_no(condition in matching_conditions)


def _answer_road_query(analysis: ImageAnalysis, query: Query, *, is_guess: bool) -> GroundedAnswer:
    verdict = analysis.verdict
    condition = verdict.likely_road_condition if is_guess else verdict.road_condition
    fraction = verdict.roads.flooded_m / (verdict.roads.total_m or 1)
    evidence = {"road": condition, "flooded_part": None if condition == NO_ROAD else round(fraction, 4)}
    region = create_class_mask(analysis.mask, analysis.scheme.get_kind_indices("road"))
    if condition in (FLOODED, MIXED):
        region &= analysis.flood_mask
    return GroundedAnswer(answer_road_condition(condition, query), evidence, region)
