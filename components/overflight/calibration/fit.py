"""Fitting a complete calibration on the training and validation sets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from overflight.analysis.flood import CONTENTS, FLOOD_OUTPUT, FloodRules, LinearProbe
from overflight.analysis.ood import OODDetector
from overflight.analysis.thresholds import Calibration, FloodAreaThresholds, RoadThresholds, StateThresholds
from overflight.calibration.counts import fit_instance_thresholds
from overflight.calibration.flood import TRUE_MASK_RULE, derive_flood_labels, fit_flood_rules
from overflight.calibration.samples import AuxiliaryModels, SamplePrediction
from overflight.calibration.scoring import score_answer_methods
from overflight.calibration.states import fit_road_thresholds, fit_state_thresholds
from overflight.calibration.verdicts import fit_flood_area_thresholds, fit_uncertainty_thresholds
from overflight.core.categories import get_countable_categories
from overflight.core.scheme import Scheme
from overflight.inference.bands import FLOOD_WATER
from overflight.models.settings import CostLimits
from overflight.vqa.grounded import GROUNDED
from overflight.vqa.query import IMAGE_CONDITION, ROAD_CONDITION, YES_NO

log = logging.getLogger(__name__)

_MIN_REFIT_IMAGES = 150
"""A smaller dataset does not replace thresholds that were fitted on more images than it has."""
_IN_DISTRIBUTION_PERCENTILE = 95
_OOD_MARGIN = 1.15


@dataclass(frozen=True)
class DatasetPredictions:
    """The predictions on one dataset's training and validation sets."""

    train: Sequence[SamplePrediction]
    val: Sequence[SamplePrediction]


def fit_calibration(
    primary: DatasetPredictions,
    auxiliary_datasets: Sequence[DatasetPredictions],
    auxiliary_models: AuxiliaryModels,
    limits: CostLimits,
    scheme: Scheme,
    initial_calibration: Calibration | None = None,
) -> tuple[Calibration, OODDetector]:
    """Fit thresholds on the training and validation sets, and select methods on all validation sets.

    Args:
        primary: The predictions on the primary dataset.
        auxiliary_datasets: The predictions on each auxiliary dataset.
        auxiliary_models: The candidate classifiers and VQA models.
        limits: The maximum size and compute cost of a candidate model.
        scheme: The class scheme of the masks.
        initial_calibration: The calibration of the model that was fine-tuned, if it has the same classes.
    """

    def filter_by_cost(costs: dict[str, dict[str, float]]) -> list[str]:
        return [name for name, cost in costs.items() if all(cost[unit] <= getattr(limits, unit) for unit in cost)]

    auxiliary_val = [sample for dataset in auxiliary_datasets for sample in dataset.val]
    auxiliary_train = [sample for dataset in auxiliary_datasets for sample in dataset.train]
    weight = (1 - sum(sample.weight for sample in auxiliary_val)) / len(primary.val)
    val = [replace(sample, weight=weight) for sample in derive_flood_labels(primary.val, scheme)] + auxiliary_val
    primary_samples = [*primary.train, *primary.val]
    ood_detector = OODDetector.from_embeddings(
        np.vstack([sample.embeddings for dataset in (primary, *auxiliary_datasets) for sample in dataset.train])
    )
    max_distance = _fit_max_distance([dataset.val for dataset in (primary, *auxiliary_datasets)], ood_detector)
    has_flood_output = bool(scheme.flooded_indices) and FLOOD_WATER in primary.val[0].scores
    # The state thresholds do not carry over between models with and without the flood output.
    if initial_calibration and bool(initial_calibration.states.flood_area) != has_flood_output:
        initial_calibration = None
    if initial_calibration and len(primary_samples) < min(initial_calibration.images, _MIN_REFIT_IMAGES):
        log.info(
            "The starting model's thresholds are kept: they were fitted on %d images and this dataset has only %d.",
            initial_calibration.images,
            len(primary_samples),
        )
        flood = initial_calibration.flood and _transfer_flood_rules(initial_calibration.flood, primary.val[0], scheme)
        return initial_calibration.model_copy(
            update={"flood": flood, "max_distance": max_distance, "answerers": {}}
        ), ood_detector
    calibration = Calibration(
        things={
            category: fit_instance_thresholds(primary_samples, category, scheme)
            for category in get_countable_categories(scheme)
        },
        road=RoadThresholds(),
        flood=None,
        max_distance=max_distance,
        images=len(primary_samples),
        answerers={},
    )
    if scheme.flooded_indices:
        train = derive_flood_labels(primary.train, scheme)
        calibration.flood = FloodRules(method=FLOOD_OUTPUT if has_flood_output else CONTENTS, mask=TRUE_MASK_RULE)
        calibration.states = StateThresholds(flood_area=FloodAreaThresholds() if has_flood_output else None)
        calibration.states = fit_state_thresholds(
            [sample for sample in train if sample.flooded] + val, calibration, scheme
        )
        calibration.road = fit_road_thresholds(
            [sample for sample in (*train, *val) if sample.flooded], calibration, scheme
        )
        if not has_flood_output:
            classifiers = filter_by_cost(auxiliary_models.classifier_costs)
            calibration.flood = fit_flood_rules(train + auxiliary_train, val, classifiers, calibration, scheme)
    if has_flood_output:
        calibration = fit_flood_area_thresholds(val, calibration, scheme)
    else:
        calibration.doubt = fit_uncertainty_thresholds(val, calibration, scheme)
    table = score_answer_methods(primary.val, [], calibration, scheme)
    # Counts always come from the mask: they must match `map`, and the VQA training data has no count of 0.
    for question_type in (ROAD_CONDITION, IMAGE_CONDITION, YES_NO) if table else ():
        scores = {
            method: table[method][question_type] or 0
            for method in (GROUNDED, *filter_by_cost(auxiliary_models.vqa_costs))
        }
        if (best := max(scores, key=scores.__getitem__)) != GROUNDED:
            calibration.answerers[question_type] = best
    return calibration, ood_detector


def _fit_max_distance(validation_sets: Sequence[Sequence[SamplePrediction]], ood_detector: OODDetector) -> float:
    """Return the limit that most images of `validation_sets` meet in every tile, and at least half of each set.

    The percentile is pooled, because that of a small set is its one oddest image, which can be as distant as noise.
    """
    distances = [[ood_detector.compute_distances(sample.embeddings).max() for sample in val] for val in validation_sets]
    pooled_limit = np.percentile(np.concatenate(distances), _IN_DISTRIBUTION_PERCENTILE)
    return _OOD_MARGIN * float(max(pooled_limit, *map(np.median, distances)))


def _transfer_flood_rules(rules: FloodRules, sample: SamplePrediction, scheme: Scheme) -> FloodRules:
    """Return `rules` without a classifier, which the new bundle lacks, or a probe that does not fit `sample`."""
    if rules.method == FLOOD_OUTPUT:
        return rules
    features = LinearProbe.build_features(sample.embeddings.mean(axis=0), sample.mask, scheme)
    probe_matches = rules.probe is not None and len(rules.probe.weights) == len(features)
    transferred = FloodRules(method=CONTENTS, mask=rules.mask, probe=rules.probe if probe_matches else None)
    return (
        transferred.model_copy(update={"method": rules.method})
        if rules.method in transferred.builtin_methods
        else transferred
    )
