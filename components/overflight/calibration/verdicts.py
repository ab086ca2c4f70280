"""Fitting the thresholds that decide whether an image's verdict is sure."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from overflight.analysis.states import State
from overflight.analysis.thresholds import Calibration, FloodAreaThresholds, UncertaintyThresholds
from overflight.analysis.verdict import ImageVerdict
from overflight.calibration.flood import filter_flood_labelled
from overflight.calibration.samples import SamplePrediction
from overflight.calibration.states import compute_state_cost
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme

# Candidates are in order of preference for ties.
_DRY_FRACTIONS, _SURE_FRACTIONS, _FLOODED_FRACTIONS = (0.002, 0.005, 0.001, 0.01), (0.04, 0.02, 0.08), (0.02, 0.01)
_MAX_LAKE_FRACTIONS = (0.5, 0.3)
_MIN_RESCALED_IMAGES = 5
"""Of each label, for thresholds to count as robust to scale."""


def _create_verdicts(
    samples: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> list[ImageVerdict]:
    return map_with_progress(
        lambda sample: sample.create_analysis(scheme, calibration).verdict, samples, "Fitting verdicts"
    )


def fit_flood_area_thresholds(val: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme) -> Calibration:
    """Return `calibration`, of a model with the `flood_water` output, with the verdict thresholds of lowest cost.

    Every labelled image of `val` counts, at each scale at which it was predicted.
    """
    labelled = filter_flood_labelled(val)
    samples = [version for sample in labelled for version in (sample, *sample.rescaled)]
    verdicts = _create_verdicts(samples, calibration, scheme)
    truth = np.array([sample.flooded for sample in samples], bool)
    is_scale_robust = all(
        sum(bool(sample.rescaled) for sample in labelled if sample.flooded == label) >= _MIN_RESCALED_IMAGES
        for label in (True, False)
    )

    def create_candidate(dry: float, sure: float, flooded: float, max_water: float) -> Calibration:
        area = FloodAreaThresholds(max_dry_fraction=dry, flooded_fraction=flooded, min_sure_fraction=sure)
        states = calibration.states.model_copy(update={"flood_area": area, "is_scale_robust": is_scale_robust})
        return calibration.model_copy(update={"states": states, "doubt": UncertaintyThresholds(max_water=max_water)})

    def compute_cost(candidate: Calibration) -> tuple[float, int]:
        """Return the cost of the sure and unsure verdicts, and the number of wrong `flooded` labels."""
        variants = [replace(verdict, calibration=candidate) for verdict in verdicts]
        flooded = np.array([variant.flooded for variant in variants], bool)
        is_unsure = np.array([bool(variant.uncertainty_reasons) for variant in variants], bool)
        states = np.select([is_unsure, flooded], [State.UNSURE, State.FLOODED], State.DRY)
        return round(compute_state_cost(states, truth), 6), int(np.count_nonzero(flooded != truth))

    grid = product(_DRY_FRACTIONS, _SURE_FRACTIONS, _FLOODED_FRACTIONS, _MAX_LAKE_FRACTIONS)
    return min((create_candidate(*values) for values in grid), key=compute_cost)


_UNSURE_DRY_FRACTIONS, _UNSURE_FLOODED_FRACTIONS, _UNSURE_WATERLESS_FRACTIONS = (0.2, 0.15, 0.1, 0.05), (0.05,), (0.03,)
"""Candidate fractions of validation images to mark as low-confidence, by predicted label. A false "dry" costs more."""
_MIN_ERROR_RATIO = 1.5
"""The minimum ratio of the pixel error rate of unsure images to that of the other images."""
_MIN_CONFIDENCE_FIT_IMAGES = 10
_MAX_WATER_CANDIDATES = (0.1, 0.05, 0.02, 0.01)
_MAX_MISS_RATE = 0.03
"""The maximum fraction of flooded images that may be classified as dry without being marked as unsure."""


def fit_uncertainty_thresholds(
    val: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> UncertaintyThresholds:
    """Fit the thresholds of a model without the `flood_water` output, so that its errors on `val` are unsure."""
    verdicts = list(zip(val, _create_verdicts(val, calibration, scheme), strict=True))
    # Partial labels hide most errors on dry ground, so only fully labelled images set that threshold.
    predicted_dry = [sample for sample, verdict in verdicts if not verdict.flooded and sample.true_mask is not None]
    dry, waterless = (
        _fit_min_confidence(predicted_dry, fractions)
        for fractions in (_UNSURE_DRY_FRACTIONS, _UNSURE_WATERLESS_FRACTIONS)
    )
    flooded = _fit_min_confidence(
        [sample for sample, verdict in verdicts if verdict.flooded], _UNSURE_FLOODED_FRACTIONS
    )
    candidates = [
        UncertaintyThresholds(
            min_confidence=dry,
            min_confidence_flooded=flooded,
            min_confidence_waterless=min(dry, waterless),
            max_water=fraction,
        )
        for fraction in _MAX_WATER_CANDIDATES
    ]
    allowed_miss_weight = _MAX_MISS_RATE * sum(sample.weight for sample in val if sample.flooded)

    def compute_miss_weight(thresholds: UncertaintyThresholds) -> float:
        candidate = calibration.model_copy(update={"doubt": thresholds})
        return sum(
            sample.weight
            for sample, verdict in verdicts
            if sample.flooded
            and not verdict.flooded
            and not replace(verdict, calibration=candidate).uncertainty_reasons
        )

    return min(candidates, key=lambda thresholds: max(compute_miss_weight(thresholds), allowed_miss_weight))


def _fit_min_confidence(samples: Sequence[SamplePrediction], quantiles: Sequence[float]) -> float:
    """Return the confidence at the first of `quantiles` below which `samples` have clearly more errors, or 0."""
    rows = [(sample.confidence, sample.error, sample.weight) for sample in samples if sample.error is not None]
    if len(rows) < _MIN_CONFIDENCE_FIT_IMAGES:
        return 0
    confidence, error, weights = np.array(rows).T
    for quantile in quantiles:
        threshold = float(np.quantile(confidence, quantile, weights=weights, method="inverted_cdf"))
        low = confidence <= threshold
        if not low.all():
            below, above = (np.average(error[subset], weights=weights[subset]) for subset in (low, ~low))
            if below > _MIN_ERROR_RATIO * above:
                return round((threshold + float(confidence[~low].min())) / 2, 2)
    return 0
