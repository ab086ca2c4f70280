"""Confidence intervals of scores, by a bootstrap over groups of images."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from overflight.core.arrays import Array
from overflight.core.scheme import LINEAR_KINDS, Scheme
from overflight.metrics.confusion import compute_class_iou, compute_miou, to_optional_float
from overflight.metrics.connectivity import compute_connectivity
from overflight.metrics.stats import SegmentationStats

_MIN_GROUP_COUNT = 12
_MIN_BLOCK_COUNT = 48
_RESAMPLE_COUNT = 1000


def draw_resample_counts(unit_count: int, seed: int) -> Array:
    """Return how often each resample draws each of `unit_count` units, (resamples, unit_count) float64."""
    return (
        np.random.default_rng(seed)
        .multinomial(unit_count, np.full(unit_count, 1 / unit_count), _RESAMPLE_COUNT)
        .astype(float)
    )


class GroupBootstrap:
    """Resamples a split by group. With fewer than `_MIN_GROUP_COUNT` groups, it also resamples image blocks.

    Resamples depend only on the groups and the seed, so the scores of different models are paired by resample.
    """

    def __init__(self, groups: Sequence[str], seed: int = 0, grid: int | None = None) -> None:
        """`groups` names each image's group. Pass `grid` for statistics that are already counted in blocks."""
        names, group_indices = np.unique(groups, return_inverse=True)
        self.groups = len(names)
        has_few_groups = self.groups < _MIN_GROUP_COUNT
        self.grid = grid or (int(np.ceil(np.sqrt(_MIN_BLOCK_COUNT / len(groups)))) if has_few_groups else 1)
        """Each image is counted in `grid` × `grid` blocks."""
        self._seed = seed
        self._block_groups = np.repeat(group_indices, self.grid**2)

    @cached_property
    def _resample_weights(self) -> Array:
        unit_indices = np.arange(len(self._block_groups)) if self.groups < _MIN_GROUP_COUNT else self._block_groups
        return draw_resample_counts(unit_indices.max() + 1, self._seed)[:, unit_indices]

    def resample_stats(self, block_stats: SegmentationStats) -> SegmentationStats:
        """Convert `block_stats`, with a row for each block of each image, to statistics with a row per resample.

        With few groups, blocks are drawn regardless of their group.
        """
        return block_stats.combine_units(self._resample_weights)

    @cached_property
    def _hierarchical_weights(self) -> Array:
        """With few groups, the weights of a hierarchical bootstrap: groups are drawn, then blocks within each."""
        if self.groups >= _MIN_GROUP_COUNT:
            return self._resample_weights
        rng = np.random.default_rng([self._seed, 1])
        weights = np.zeros_like(self._resample_weights)
        for group, draw_counts in enumerate(draw_resample_counts(self.groups, self._seed).astype(int).T):
            blocks = np.flatnonzero(self._block_groups == group)
            weights[:, blocks] = rng.multinomial(draw_counts * len(blocks), np.full(len(blocks), 1 / len(blocks)))
        return weights

    def compute_jackknife(self, block_stats: SegmentationStats) -> SegmentationStats:
        """Return a row per group, with the sum of `block_stats` over all other groups. One group gives no rows."""
        return block_stats.combine_units(self._jackknife_weights)

    @cached_property
    def _jackknife_weights(self) -> Array:
        group_count = self._block_groups.max() + 1
        return np.asarray(self._block_groups != np.arange(group_count if group_count > 1 else 0)[:, None], float)

    def compute_scores(self, block_stats: SegmentationStats, scheme: Scheme) -> dict[str, Array]:
        """Return mIoU, IoU by class, and clDice and path score by kind, from `block_stats`, each (1 + resamples,).

        The first value is the point estimate on the whole split.
        """
        combined_stats = SegmentationStats.concatenate_units(
            [block_stats.sum_units(), block_stats.combine_units(self._hierarchical_weights)]
        )
        ious = compute_class_iou(combined_stats.matrix).T
        connectivity = compute_connectivity(combined_stats.linear_counts)
        return (
            {"miou": compute_miou(combined_stats.matrix, scheme)}
            | {f"iou {name}": values for name, values in zip(scheme.names, ious, strict=True)}
            | {
                f"{metric} {kind}": values
                for metric in ("cldice", "path")
                for kind, values in zip(LINEAR_KINDS, connectivity[metric].T, strict=True)
            }
        )

    def interval(self, scores: Array, lower_bound: float = 0) -> tuple[float, float] | None:
        """Return the 95% interval of `scores`, (1 + resamples,), or None if no resample is finite.

        Pass `lower_bound=-1` for a difference. Percentile intervals over few groups are too narrow, so they are
        expanded by the ratio of Student's t quantile to the normal quantile.
        """
        finite_scores = scores[1:][np.isfinite(scores[1:])]
        if not len(finite_scores):
            return None
        group_count = self.groups
        expansion_factor = (
            stdtrit(group_count - 1, 0.975) / ndtri(0.975) * np.sqrt(group_count / (group_count - 1))
            if group_count > 1
            else 1
        )
        low, high = (np.percentile(finite_scores, [2.5, 97.5]) - scores[0]) * expansion_factor
        return float(max(scores[0] + min(low, 0), lower_bound)), float(min(scores[0] + max(high, 0), 1))

    def describe_interval(self, scores: Array) -> dict[str, Any]:
        """Return the `low` and `high` bounds of the interval of `scores`, and the number of `groups`."""
        low, high = self.interval(scores) or (None, None)
        return {"low": low, "high": high, "groups": self.groups}

    def summarise_estimate(self, scores: Array, lower_bound: float = 0) -> dict[str, Any]:
        """Return the point estimate `value` and the `interval` of `scores`, as JSON values."""
        return {"value": to_optional_float(scores[0]), "interval": self.interval(scores, lower_bound)}
