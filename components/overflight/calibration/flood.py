"""Fitting the image-level flood classification methods, and selecting one on the validation set."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logit

from overflight.analysis.flood import (
    CONTENTS,
    FLOOD_SCORE_THRESHOLD,
    CoverRule,
    FloodRules,
    LinearProbe,
    compute_class_fractions,
    compute_method_score,
)
from overflight.analysis.thresholds import Calibration
from overflight.calibration.samples import SamplePrediction
from overflight.core.arrays import Array
from overflight.core.scheme import Scheme
from overflight.metrics.classification import compute_balanced_loss
from overflight.training.logistic import fit_logistic_regression

_COVER_THRESHOLDS = (0.05, 0.03, 0.1, 0.02, 0.01, 0.2, 0.005, 0.002)
"""In order of preference for ties."""
TRUE_MASK_RULE = CoverRule(measure="classes", threshold=0.01)
"""Derives flood labels from the true masks of a dataset that has no flood labels."""
_MIN_PROBE_SAMPLES_PER_CLASS = 10
_MIN_WATER_FRACTION = 0.05
_PROBE_THRESHOLDS = (0.9, 0.8, 0.7, 0.5)
"""Candidate probability thresholds. Ties go to the highest, since images below it are still marked as unsure."""


def derive_flood_labels(predictions: Sequence[SamplePrediction], scheme: Scheme) -> list[SamplePrediction]:
    """Return one dataset's `predictions`, with flood labels derived from the true masks if no sample has one."""
    if not scheme.flooded_indices or any(sample.flooded is not None for sample in predictions):
        return list(predictions)
    return [
        sample
        if sample.true_mask is None
        else replace(sample, flooded=TRUE_MASK_RULE.compute_score(sample.true_mask, scheme) >= FLOOD_SCORE_THRESHOLD)
        for sample in predictions
    ]


def filter_flood_labelled(predictions: Sequence[SamplePrediction]) -> list[SamplePrediction]:
    """Return the `predictions` that have a true flood label."""
    return [sample for sample in predictions if sample.flooded is not None]


def compute_weighted_f1(samples: Sequence[SamplePrediction], predicted_labels: Array) -> float:
    """Return the F1 score of `predicted_labels`, (samples,) bool, weighted by the `weight` of each of `samples`."""
    truth, weights = (
        np.array([sample.flooded for sample in samples], bool),
        np.array([sample.weight for sample in samples]),
    )
    return float(
        2 * weights[truth & predicted_labels].sum() / max(weights[truth].sum() + weights[predicted_labels].sum(), 1e-9)
    )


def compute_flood_scores(
    methods: Collection[str], samples: Sequence[SamplePrediction], calibration: Calibration, scheme: Scheme
) -> dict[str, Array]:
    """Return the flood scores of `samples`, (samples,), for each of `methods`. The contents score is a lower bound."""
    rules = calibration.flood
    assert rules
    contents_scores = np.array(
        [
            replace(sample.create_analysis(scheme, calibration), embeddings=None).verdict.flood_score
            for sample in samples
        ],
        float,
    )
    return {
        method: np.maximum(
            contents_scores,
            [
                compute_method_score(rules, method, sample.mask, sample.embeddings, sample.classifier_scores, scheme)
                for sample in samples
            ],
        )
        for method in methods
    }


def fit_flood_rules(
    train: Sequence[SamplePrediction],
    val: Sequence[SamplePrediction],
    classifiers: Collection[str],
    calibration: Calibration,
    scheme: Scheme,
) -> FloodRules:
    """Fit each flood method, and select the one with the highest F1 on `val`. The balanced loss breaks ties.

    Args:
        train: The training samples of all datasets, on which the probe is fitted.
        val: The validation samples of all datasets.
        classifiers: The names of the candidate classifiers.
        calibration: The instance and state thresholds, which determine the contents score.
        scheme: The class scheme of the masks.
    """
    train, val = filter_flood_labelled(train), filter_flood_labelled(val)
    rules = FloodRules(mask=TRUE_MASK_RULE)
    truth = np.array([sample.flooded for sample in val], bool)
    if truth.all() or not truth.any():
        return rules
    calibration = calibration.model_copy(update={"flood": rules})
    by_contents = compute_flood_scores([CONTENTS], val, calibration, scheme)[CONTENTS] >= FLOOD_SCORE_THRESHOLD
    measures = (CoverRule(measure="classes"), CoverRule(measure="cover"))
    fractions = {
        rule.measure: np.array([rule.compute_fraction(sample.mask, scheme) for sample in val]) for rule in measures
    }
    candidates = [
        rule.model_copy(update={"threshold": threshold}) for threshold in _COVER_THRESHOLDS for rule in measures
    ]
    rules.mask = max(
        candidates, key=lambda rule: compute_weighted_f1(val, by_contents | (fractions[rule.measure] > rule.threshold))
    )
    train = [
        sample
        for sample in train
        if compute_class_fractions(sample.mask, scheme)[scheme.flood_and_water_indices].sum() >= _MIN_WATER_FRACTION
    ]
    labels = np.array([sample.flooded for sample in train], bool)
    if min(labels.sum(), (~labels).sum()) >= _MIN_PROBE_SAMPLES_PER_CLASS:
        features = np.array(
            [LinearProbe.build_features(sample.embeddings.mean(axis=0), sample.mask, scheme) for sample in train]
        )
        weights, bias = fit_logistic_regression(features, labels)
        probes = [
            LinearProbe(
                weights=weights.tolist(), bias=bias - float(logit(probe_threshold)), min_water=_MIN_WATER_FRACTION
            )
            for probe_threshold in _PROBE_THRESHOLDS
        ]

        def compute_probe_f1(probe: LinearProbe) -> float:
            scores = np.array(
                [probe.compute_score(sample.embeddings.mean(axis=0), sample.mask, scheme) for sample in val]
            )
            return compute_weighted_f1(val, by_contents | (scores >= FLOOD_SCORE_THRESHOLD))

        rules.probe = max(probes, key=compute_probe_f1)
    scores = compute_flood_scores([*rules.builtin_methods, *classifiers], val, calibration, scheme)
    rules.method = max(
        scores,
        key=lambda method: (
            compute_weighted_f1(val, scores[method] >= FLOOD_SCORE_THRESHOLD),
            -compute_balanced_loss(scores[method], truth),
        ),
    )
    return rules
