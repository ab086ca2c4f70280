"""Metrics of a binary classifier that predicts whether an image is flooded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from overflight.core.arrays import Array


def score_labels(truth: Sequence[bool], predicted: Sequence[bool]) -> dict[str, Any]:
    """Return accuracy, precision, recall, F1 and their counts for `predicted` against `truth`. True is flooded."""
    true_labels = np.array(truth, bool)
    predicted_labels = np.array(predicted, bool)
    true_positive_count = int((true_labels & predicted_labels).sum())
    positive_count = int(true_labels.sum())
    predicted_positive_count = int(predicted_labels.sum())
    return {
        "accuracy": float(np.mean(true_labels == predicted_labels)),
        "precision": true_positive_count / predicted_positive_count if predicted_positive_count else None,
        "recall": true_positive_count / positive_count if positive_count else None,
        "f1": 2 * true_positive_count / (positive_count + predicted_positive_count)
        if positive_count + predicted_positive_count
        else None,
        "found": true_positive_count,
        "flooded": positive_count,
        "false_alarms": predicted_positive_count - true_positive_count,
    }


def compute_balanced_loss(probabilities: Array, labels: Array) -> float:
    """Return the binary cross-entropy of `probabilities` against `labels`, with both classes weighted equally."""
    losses = -np.log(np.where(labels, probabilities, 1 - probabilities).clip(1e-3))
    return float(np.mean([losses[labels == value].mean() for value in np.unique(labels)]))
