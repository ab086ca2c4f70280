"""Fitting the instance counting thresholds."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from overflight.analysis.instances import (
    AREA,
    InstanceThresholds,
    compute_median_half_width,
    measure_components,
    measure_instance_sizes,
)
from overflight.calibration.samples import SamplePrediction
from overflight.core.arrays import Array
from overflight.core.categories import BUILDING, get_countable_categories
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.inference.bands import BUILDING_BORDER, PredictionBands
from overflight.ops.masks import create_class_mask

# Sizes are fractions of the median instance's half-width or area in the true masks, so they scale with the resolution.
_NECKS_AND_CORES = ((0, 0), (0.08, 0.03), (0.08, 0.05), (0.08, 0.2), (0.18, 0.05), (0.18, 0.2), (0.3, 0.1), (0.5, 0.02))
_BORDERS_NECKS_AND_CORES: list[tuple[float, float, float]] = [
    *((border, 0, core) for border in (50, 30) for core in (0.01, 0.03, 0.1)),
    *((50, neck, 0.03) for neck in (0.08, 0.18)),
]
"""The candidates for buildings if the model has the `building_border` output."""
_AREA_FRACTIONS = (0.01, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.22, 0.33, 0.5)
_MIN_TRUE_AREA_FRACTION = 0.02
_MIN_BUILDING_AREA_FRACTION = 0.03
"""Smaller fragments would correct an undercount only by adding false positives."""
_EMPTY_IMAGE_WEIGHT = 0.3
"""The weight of a target count of 0. Such targets are frequent, and at full weight would raise `min_area` too far."""
_ABSOLUTE_ERROR_WEIGHT = 0.1
"""A wrong count costs 1, plus this weight times its absolute error, which is clipped at 3."""
_BIAS_WEIGHT = 1
"""The weight of the relative error of the total count over all images."""


def fit_instance_thresholds(
    predictions: Sequence[SamplePrediction], category: str, scheme: Scheme
) -> InstanceThresholds:
    """Fit the thresholds of `category` that minimise the counting loss on `predictions`.

    The targets are the dataset's answers to count questions or, without those, the counts in the true masks.
    """
    classes = get_countable_categories(scheme)[category]
    true_tables = [
        None
        if sample.true_mask is None
        else measure_components(PredictionBands.from_mask(sample.true_mask, scheme), classes, InstanceThresholds())[1]
        for sample in predictions
    ]
    true_components = np.vstack([table for table in true_tables if table is not None])
    if not len(true_components):
        return InstanceThresholds(min_area=16, min_edge_area=16)
    # Weight by area: a few oblique photos with hundreds of distant houses would dominate an unweighted median.
    median_area = float(
        np.quantile(true_components[:, AREA], 0.5, weights=true_components[:, AREA], method="inverted_cdf")
    )
    question_targets = [_get_question_target(sample, category) for sample in predictions]
    default_thresholds = InstanceThresholds(
        min_area=_MIN_TRUE_AREA_FRACTION * median_area, min_edge_area=_MIN_TRUE_AREA_FRACTION * median_area
    )
    # FloodNet has count questions only for non-empty images. Empty images are added to penalise false positives.
    has_questions = any(target is not None for target in question_targets)
    targets = [
        int(default_thresholds.select_instances(table).sum())
        if target is None and table is not None and not (has_questions and len(table))
        else target
        for target, table in zip(question_targets, true_tables, strict=True)
    ]
    cases = [
        (sample, target)
        for sample, target in zip(predictions, targets, strict=True)
        if target is not None and create_class_mask(sample.mask, classes).any()
    ]
    if not cases:
        return default_thresholds
    image_sizes = [measure_instance_sizes(sample.get_bands(scheme), classes) for sample, _ in cases]
    # Only buildings are numerous and large enough to estimate an image's scale.
    widths = [
        compute_median_half_width(sizes)
        for sizes, (sample, _) in zip(image_sizes, cases, strict=True)
        if len(sizes) and sample.true_mask is not None
    ]
    base_thresholds = InstanceThresholds(
        half_width=float(np.median(widths)) if category == BUILDING and widths else None
    )
    min_area_fraction = _MIN_BUILDING_AREA_FRACTION if category == BUILDING else 0
    factors = [base_thresholds.estimate_scale(sizes) for sizes in image_sizes]

    def fit_for_splitting(splitting: InstanceThresholds) -> tuple[float, InstanceThresholds]:
        tables = [
            measure_components(sample.get_bands(scheme), classes, splitting.rescale_sizes(factor))[1] / factor**2
            for (sample, _), factor in zip(cases, factors, strict=True)
        ]
        loss = _CountLoss(tables, np.array([target for _, target in cases]))
        sizes = [
            (inner * median_area, edge * median_area)
            for inner, edge in product(_AREA_FRACTIONS, _AREA_FRACTIONS)
            if max(edge, min_area_fraction) <= inner
        ]
        thresholds = min(
            (splitting.model_copy(update={"min_area": inner, "min_edge_area": edge}) for inner, edge in sizes), key=loss
        )
        return loss(thresholds), thresholds

    has_border = category == BUILDING and BUILDING_BORDER in predictions[0].scores
    candidates: Sequence[tuple[float | None, float, float]] = (
        _BORDERS_NECKS_AND_CORES if has_border else [(None, neck, core) for neck, core in _NECKS_AND_CORES]
    )
    splittings = [
        base_thresholds.model_copy(
            update={"max_border": border, "neck": neck * median_area**0.5 / 2, "min_core": round(core * median_area)}
        )
        for border, neck, core in candidates
    ]
    return min(
        map_with_progress(fit_for_splitting, splittings, f"Fitting counts of {category}"), key=lambda pair: pair[0]
    )[1]


def _get_question_target(sample: SamplePrediction, category: str) -> int | None:
    """Return the total count of `category` that the questions of `sample` give, or None."""
    counts = {
        entry.query.flooded: int(str(entry.question.answer))
        for entry in sample.questions
        if entry.query
        and (entry.query.intent, entry.query.subject) == ("count", category)
        and str(entry.question.answer).isdecimal()
    }
    return counts.get(None, counts.get(False) if sample.flooded is False else None)


class _CountLoss:
    """The counting loss of candidate thresholds, vectorised over the component tables of all images."""

    def __init__(self, tables: list[Array], target_counts: Array) -> None:
        self.table = np.vstack(tables)
        self.image_indices = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        self.target_counts = target_counts

    def __call__(self, thresholds: InstanceThresholds) -> float:
        counted = thresholds.select_instances(self.table)
        counts = np.bincount(self.image_indices[counted], minlength=len(self.target_counts))
        errors = np.abs(counts - self.target_counts)
        weights = np.where(self.target_counts > 0, 1, _EMPTY_IMAGE_WEIGHT)
        bias = abs(counts.sum() / max(self.target_counts.sum(), 1) - 1)
        return float(
            np.average((errors > 0) + _ABSOLUTE_ERROR_WEIGHT * errors.clip(max=3), weights=weights)
            + _BIAS_WEIGHT * bias
        )
