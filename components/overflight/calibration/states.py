"""Fitting the thresholds of `FloodStateClassifier` for buildings and roads."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from overflight.analysis.image_analysis import ImageAnalysis
from overflight.analysis.states import State
from overflight.analysis.thresholds import Calibration, RoadThresholds, StateThresholds
from overflight.calibration.samples import SamplePrediction
from overflight.core.arrays import Array
from overflight.core.categories import BUILDING
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.ops.masks import create_class_mask
from overflight.vqa.grounded import answer_road_condition
from overflight.vqa.query import ROAD, ROAD_CONDITION, YES_NO
from overflight.vqa.scoring import normalise_answer

WRONG_STATE_COST = 20
"""The cost of a sure and wrong state, flooded or dry alike, relative to that of an unsure one."""
# Candidates are in order of preference for ties.
_CERTAINTIES = (0.75, 0.65, 0.85)
"""A state is sure from this probability, which is the same for flooded and for dry."""
_WALL_FRACTIONS = (0.75, 1, 0.5)
_FLOODED_ROAD_LENGTHS_M = (8, 4)
_FLOODED_ABOVE_CANDIDATES = (0.95, 0.8, 0.6)


def compute_state_cost(states: Array, truth: Array) -> float:
    """Return the cost of `states` against the bool `truth`, with flooded and dry cases weighted equally."""
    is_unsure = ~np.isin(states, (State.FLOODED, State.DRY))
    costs = np.where(is_unsure, 1, WRONG_STATE_COST * ((states == State.FLOODED) != truth))
    return float(sum(costs[truth == label].mean() for label in np.unique(truth)))


def fit_state_thresholds(
    samples: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> StateThresholds:
    """Return the thresholds with the lowest `compute_state_cost` on the buildings and roads of `samples`.

    A sample counts if it has a true mask or is labelled dry. `calibration` supplies the instance thresholds.
    """
    candidates = [
        calibration.states.model_copy(
            update={
                "min_flooded_probability": certainty,
                "max_dry_probability": round(1 - certainty, 2),
                "wall_fraction": wall_fraction,
                "min_flooded_road_m": length_m,
            }
        )
        for certainty, wall_fraction, length_m in product(_CERTAINTIES, _WALL_FRACTIONS, _FLOODED_ROAD_LENGTHS_M)
    ]

    def classify_sample(sample: SamplePrediction) -> list[Array]:
        """Return the states of buildings and of the road, each (1 + candidates, cases), with the truth first."""
        analysis = sample.create_analysis(scheme, calibration)
        building_states: dict[tuple[float, float], Array] = {}
        road_states: dict[tuple[float, float], list[State]] = {}
        building_rows, road_rows = [_find_flooded_buildings(sample, analysis)], [[_has_flooded_road(sample, scheme)]]
        for thresholds in candidates:
            variant = replace(analysis, calibration=calibration.model_copy(update={"states": thresholds}))
            if (key := (thresholds.min_flooded_probability, thresholds.wall_fraction)) not in building_states:
                building_states[key] = variant.building_estimates.states
            building_rows.append(building_states[key])
            if (key := (thresholds.min_flooded_probability, thresholds.min_flooded_road_m)) not in road_states:
                roads = variant.road_evidence
                is_unsure = roads.unsure_m or sample.flooded  # A flooded image has no surely dry road.
                road_states[key] = [State.FLOODED if roads.flooded_m else State.UNSURE if is_unsure else State.DRY]
            road_rows.append(road_states[key])  # type: ignore[arg-type]
        return [np.array(building_rows, int), np.array(road_rows, int)]

    labelled = [sample for sample in samples if sample.true_mask is not None or sample.flooded is False]
    costs = np.zeros(len(candidates))
    for tables in zip(*map_with_progress(classify_sample, labelled, "Fitting flood states"), strict=True):
        truth, *rows = np.hstack(tables)
        costs += [compute_state_cost(states, truth.astype(bool)) for states in rows]
    return candidates[int(costs.round(6).argmin())]


def _find_flooded_buildings(sample: SamplePrediction, analysis: ImageAnalysis) -> Array:
    """Return whether each predicted building of `analysis` lies mostly on wet classes of the true mask."""
    count = len(analysis.building_estimates.states)
    if sample.true_mask is None or not sample.flooded or not count:
        return np.zeros(count, bool)
    labels = analysis.get_instances(BUILDING).labels
    is_wet = create_class_mask(sample.true_mask, analysis.scheme.flood_and_water_indices)
    return np.asarray(2 * np.bincount(labels[is_wet], minlength=count + 1) > np.bincount(labels.ravel()))[1:]


def _has_flooded_road(sample: SamplePrediction, scheme: Scheme) -> bool:
    flooded_indices = [index for index in scheme.get_kind_indices("road") if index in scheme.flooded_indices]
    return sample.true_mask is not None and bool(create_class_mask(sample.true_mask, flooded_indices).any())


def fit_road_thresholds(
    samples: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> RoadThresholds:
    """Return the threshold of a wholly flooded road that answers the most road questions of `samples` correctly."""
    questions = [
        (verdict, entry.query, normalise_answer(entry.question.answer))
        for sample in samples
        for verdict in ([sample.create_analysis(scheme, calibration).verdict] if sample.questions else ())
        for entry in sample.questions
        if entry.query and entry.query.subject == ROAD and entry.query.type in (ROAD_CONDITION, YES_NO)
    ]

    def count_correct_answers(thresholds: RoadThresholds) -> int:
        candidate = calibration.model_copy(update={"road": thresholds})
        return sum(
            normalise_answer(
                answer_road_condition(replace(verdict, calibration=candidate).likely_road_condition, query)
            )
            == truth
            for verdict, query, truth in questions
        )

    return max((RoadThresholds(flooded_above=value) for value in _FLOODED_ABOVE_CANDIDATES), key=count_correct_answers)
