"""Topology metrics for roads and water: clDice, path score and component error."""

import numpy as np
from scipy.spatial import KDTree

from overflight.core.arrays import Array
from overflight.ops.components import label_connected_components
from overflight.ops.skeleton import Skeleton, compute_distance_transform

COUNTER_COUNT = 8
(
    _PREDICTED_ON_TRUTH,
    _PREDICTED_LENGTH,
    _TRUE_ON_PREDICTION,
    _TRUE_LENGTH,
    _CONNECTED_PAIRS,
    _TRUE_PAIRS,
    _COMPONENT_ERROR,
    _IMAGE_COUNT,
) = range(COUNTER_COUNT)

_POINT_SPACING = 24
_MAX_POINTS = 48
_TOLERANCE_PX = 2
_PATH_LENGTH_TOLERANCE = 0.2


class ReferenceGraph:
    """The skeleton graph of one image's true roads or water, prepared once for any number of predictions."""

    def __init__(self, region: Array, grid: int = 1) -> None:
        """`region` is a (height, width) bool mask. Counts are separate for each of `grid` × `grid` blocks."""
        self.region = region
        self.grid = grid
        skeleton = Skeleton(region)
        self.skeleton_points = skeleton.points
        self.half_widths = skeleton.half_widths
        self.component_count = label_connected_components(region)[0]
        point_count = min(len(self.skeleton_points) // _POINT_SPACING, _MAX_POINTS)
        point_indices = ((np.arange(point_count) + 0.5) * len(self.skeleton_points) / max(point_count, 1)).astype(int)
        self.points = self.skeleton_points[point_indices]
        self.tolerances_px = skeleton.half_widths[point_indices] + _TOLERANCE_PX
        self.path_lengths = skeleton.compute_path_lengths(point_indices) if point_count else np.zeros((0, 0))
        self.connected_pairs = np.isfinite(self.path_lengths) & (self.path_lengths > 0)

    def compare_region(self, predicted: Array) -> Array:
        """Return the additive counts of the bool mask `predicted`, (blocks, `COUNTER_COUNT`)."""
        skeleton = Skeleton(predicted)
        counts = np.zeros((self.grid**2, COUNTER_COUNT))
        for column, points, weights in (
            (_PREDICTED_ON_TRUTH, skeleton.points, self.region[tuple(skeleton.points.T)]),
            (_PREDICTED_LENGTH, skeleton.points, None),
            (_TRUE_ON_PREDICTION, self.skeleton_points, predicted[tuple(self.skeleton_points.T)]),
            (_TRUE_LENGTH, self.skeleton_points, None),
            (_CONNECTED_PAIRS, self.points, self._find_connected_pairs(predicted, skeleton).sum(axis=1)),
            (_TRUE_PAIRS, self.points, self.connected_pairs.sum(axis=1)),
        ):
            rows, columns = (((points + 1) * self.grid - 1) // self.region.shape).T  # The inverse of `equal_spans`.
            counts[:, column] = np.bincount(rows * self.grid + columns, weights, len(counts))
        counts[0, [_COMPONENT_ERROR, _IMAGE_COUNT]] = (
            abs(label_connected_components(predicted)[0] - self.component_count),
            1,
        )
        return counts

    def _find_connected_pairs(self, predicted: Array, skeleton: Skeleton) -> Array:
        """Return which point pairs `predicted` covers and connects by a path of about the true length.

        `skeleton` is that of `predicted`. The result is (points, points) bool.
        """
        if not len(skeleton.points) or not self.connected_pairs.any():
            return np.zeros_like(self.connected_pairs)
        is_covered = compute_distance_transform(~predicted)[tuple(self.points.T)] <= self.tolerances_px
        offset, nearest = KDTree(skeleton.points).query(self.points)
        tolerance = _PATH_LENGTH_TOLERANCE * self.path_lengths + offset[:, None] + offset
        has_similar_length = (
            np.abs(skeleton.compute_path_lengths(nearest) - np.where(self.connected_pairs, self.path_lengths, 0))
            <= tolerance
        )
        return self.connected_pairs & has_similar_length & is_covered[:, None] & is_covered  # type: ignore[no-any-return]


def compute_connectivity(counts: Array) -> dict[str, Array]:
    """Convert `counts`, (..., `COUNTER_COUNT`), to clDice, path score and component error.

    A score is NaN where both the ground truth and the prediction are empty, or where there are no point pairs.
    """
    column = np.moveaxis(counts, -1, 0)
    is_present = column[_PREDICTED_LENGTH] + column[_TRUE_LENGTH] > 0
    precision = column[_PREDICTED_ON_TRUTH] / np.maximum(column[_PREDICTED_LENGTH], 1)
    recall = column[_TRUE_ON_PREDICTION] / np.maximum(column[_TRUE_LENGTH], 1)
    return {
        "cldice": np.where(is_present, 2 * precision * recall / np.maximum(precision + recall, 1e-12), np.nan),
        "path": np.where(
            column[_TRUE_PAIRS] > 0, column[_CONNECTED_PAIRS] / np.maximum(column[_TRUE_PAIRS], 1), np.nan
        ),
        "component_error": np.where(is_present, column[_COMPONENT_ERROR] / np.maximum(column[_IMAGE_COUNT], 1), np.nan),
    }
