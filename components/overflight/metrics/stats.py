"""Additive segmentation statistics, from which every metric of a split is computed."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from overflight.core.arrays import IGNORE, Array, Mask
from overflight.core.scheme import LINEAR_KINDS, Scheme
from overflight.metrics.confusion import compute_confusion, compute_iou_scores, compute_nanmean, to_optional_float
from overflight.metrics.connectivity import ReferenceGraph, compute_connectivity
from overflight.ops.masks import create_class_mask
from overflight.ops.windows import create_window_grid, split_by_count


@dataclass(frozen=True)
class SegmentationStats:
    """Counts for one or more units: images, blocks of them, or groups."""

    matrix: Array
    """(units, classes, classes + 1), from `compute_confusion`."""
    linear_counts: Array
    """(units, linear kinds, counters), from `ReferenceGraph.compare_region`."""

    def __add__(self, other: Self) -> "SegmentationStats":
        return SegmentationStats(self.matrix + other.matrix, self.linear_counts + other.linear_counts)

    @staticmethod
    def concatenate_units(image_stats: Sequence["SegmentationStats"]) -> "SegmentationStats":
        """Concatenate `image_stats` along the unit axis."""
        return SegmentationStats(
            np.vstack([stats.matrix for stats in image_stats]),
            np.vstack([stats.linear_counts for stats in image_stats]),
        )

    def sum_units(self) -> "SegmentationStats":
        """Return the sum of all units, as one unit."""
        return SegmentationStats(self.matrix.sum(axis=0, keepdims=True), self.linear_counts.sum(axis=0, keepdims=True))

    def combine_units(self, weights: Array) -> "SegmentationStats":
        """Return weighted sums of the units, for `weights` of shape (new units, old units)."""
        return SegmentationStats(np.tensordot(weights, self.matrix, 1), np.tensordot(weights, self.linear_counts, 1))

    def compute_connectivity_score(self) -> Array:
        """Return each unit's mean of clDice and path score over road and water, or 0 with neither."""
        metrics = compute_connectivity(self.linear_counts)
        return np.nan_to_num(compute_nanmean(np.concatenate([metrics["cldice"], metrics["path"]], axis=-1)))

    def summarise_scores(self, scheme: Scheme) -> dict[str, Any]:
        """Return `miou`, `iou` and `connectivity` over all units, as JSON values with the class names of `scheme`."""
        by_kind = {
            kind: {name: to_optional_float(value) for name, value in compute_connectivity(counts).items()}
            for kind, counts in zip(LINEAR_KINDS, self.linear_counts.sum(axis=0), strict=True)
        }
        return {**asdict(compute_iou_scores(self.matrix.sum(axis=0), scheme)), "connectivity": by_kind}


class GroundTruth:
    """One true mask, prepared for any number of predictions. Flooded and dry road count as one for connectivity."""

    def __init__(self, mask: Mask, scheme: Scheme, grid: int = 1) -> None:
        """Prepare `mask`, whose indices are those of `scheme`. Counts have one unit per `grid` × `grid` block."""
        self.mask = mask
        self.scheme = scheme
        self.references = [
            ReferenceGraph(create_class_mask(mask, scheme.get_kind_indices(kind)), grid) for kind in LINEAR_KINDS
        ]
        self._blocks = create_window_grid(mask.shape, grid, split_by_count)
        # Cached per kind, because predictions often differ in only road or water, and skeletonisation is slow.
        self._counts_cache: dict[tuple[str, bytes], Array] = {}

    def compare_mask(self, predicted: Mask) -> SegmentationStats:
        """Return the statistics of `predicted`, a mask of the same shape. `IGNORE` pixels of the truth are excluded."""
        class_count = len(self.scheme.classes)
        matrices = [compute_confusion(predicted[block], self.mask[block], class_count) for block in self._blocks]
        counts = []
        for kind, reference in zip(LINEAR_KINDS, self.references, strict=True):
            region = create_class_mask(predicted, self.scheme.get_kind_indices(kind)) & (self.mask != IGNORE)
            key = kind, hashlib.sha256(np.packbits(region).data).digest()
            if key not in self._counts_cache:
                self._counts_cache[key] = reference.compare_region(region)
            counts.append(self._counts_cache[key])
        return SegmentationStats(np.array(matrices), np.stack(counts, axis=1))
