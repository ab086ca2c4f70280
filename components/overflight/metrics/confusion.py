"""Confusion matrices over a whole split and the metrics that follow from them, for full and partial labels."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from overflight.core.arrays import Array, Mask
from overflight.core.class_map import ClassMap
from overflight.core.scheme import Scheme

_MAX_EXACT_FLOAT32_INTEGER = 2**24


@dataclass(frozen=True)
class Scores:
    """IoU values from 0 to 1. None marks a class that is in neither the ground truth nor the prediction."""

    miou: float | None
    iou: dict[str, float | None]


def compute_confusion(predicted: Mask, truth: Mask, class_count: int) -> Array:
    """Count pixels by class in `truth` (rows) and `predicted` (columns), (class_count, class_count + 1) int64.

    Pixels that are `IGNORE` in `truth` are excluded. The last column counts pixels with no predicted class, which are
    false negatives.
    """
    rows_per_chunk = max(1, _MAX_EXACT_FLOAT32_INTEGER // max(truth.shape[1], 1))
    histogram = np.zeros((class_count, 256), np.int64)
    for top in range(0, len(truth) if truth.size else 0, rows_per_chunk):
        pair = [np.ascontiguousarray(mask[top : top + rows_per_chunk]) for mask in (truth, predicted)]
        chunk_histogram = cv2.calcHist(pair, [0, 1], None, [class_count, 256], [0, class_count, 0, 256])
        histogram += chunk_histogram.reshape(class_count, 256).astype(np.int64)
    return np.column_stack([histogram[:, :class_count], histogram[:, class_count:].sum(axis=1)])


def compute_class_iou(matrix: Array) -> Array:
    """Map `matrix`, (..., classes, classes + 1), to each class's IoU, with NaN where the union is empty."""
    intersections = np.diagonal(matrix, axis1=-2, axis2=-1)
    unions = matrix.sum(axis=-1) + matrix.sum(axis=-2)[..., :-1] - intersections
    return np.where(unions > 0, intersections / np.maximum(unions, 1), np.nan)


def compute_miou(matrix: Array, scheme: Scheme) -> Array:
    """Return the mean IoU over the classes that `scheme` scores and that are present in `matrix`."""
    return compute_nanmean(compute_class_iou(matrix)[..., [class_spec.scored for class_spec in scheme.classes]])


def compute_iou_scores(matrix: Array, scheme: Scheme) -> Scores:
    """Return the mIoU and class IoUs of `matrix`, (classes, classes + 1), with the names in `scheme`."""
    iou = dict(zip(scheme.names, map(to_optional_float, compute_class_iou(matrix)), strict=True))
    return Scores(to_optional_float(compute_miou(matrix, scheme)), iou)


def compute_nanmean(values: Array) -> Array:
    """Average `values` over the last axis, ignoring NaN. An all-NaN row gives NaN, without a warning."""
    finite_counts = np.isfinite(values).sum(axis=-1)
    return np.where(finite_counts > 0, np.nansum(values, axis=-1) / np.maximum(finite_counts, 1), np.nan)


def to_optional_float(value: Array) -> float | None:
    """Convert the scalar `value` to a float, or NaN to None, for JSON."""
    return None if np.isnan(value) else float(value)


def compute_error_rate(matrix: Array) -> float:
    """Return the fraction of the labelled pixels in `matrix` that are misclassified."""
    return float((matrix.sum() - matrix.trace()) / max(matrix.sum(), 1))


def compute_precision_recall(matrix: Array) -> tuple[Array, Array]:
    """Return each class's precision and recall from `matrix`, with NaN where the denominator is 0."""
    with np.errstate(invalid="ignore"):
        return matrix.diagonal() / matrix.sum(axis=0)[:-1], matrix.diagonal() / matrix.sum(axis=1)


def normalise_rows(matrix: Array) -> Array:
    """Divide each row of `matrix` by its sum. An empty row stays 0."""
    return np.asarray(matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))


def serialise_confusion(matrix: Array, scheme: Scheme) -> list[dict[str, Any]]:
    """Return each class's `name`, `precision`, `recall` and normalised row of `matrix` (`shares`), for JSON."""
    return [
        {
            "name": name,
            "precision": to_optional_float(precision),
            "recall": to_optional_float(recall),
            "shares": fractions.tolist(),
        }
        for name, precision, recall, fractions in zip(
            scheme.names, *compute_precision_recall(matrix), normalise_rows(matrix), strict=True
        )
    ]


def compute_partial_confusion(predicted: Mask, truth: Mask, class_map: ClassMap) -> Array:
    """Return the confusion matrix in the source scheme of `class_map`, which is that of the partial labels.

    `predicted` holds indices of the target scheme, and `truth` indices of the source scheme.
    """
    return compute_confusion(
        class_map.convert_to_source(predicted), class_map.merge_equivalent_classes(truth), len(class_map.source.classes)
    )


def compute_partial_iou(matrix: Array) -> Array:
    """Return each class's IoU from `matrix`, with NaN for a class without labels, such as water in a dry dataset."""
    return np.where(matrix.sum(axis=-1) > 0, compute_class_iou(matrix), np.nan)


def compute_partial_miou(matrix: Array) -> Array:
    """Map `matrix`, (..., classes, classes + 1), to the mean of `compute_partial_iou`."""
    return compute_nanmean(compute_partial_iou(matrix))
