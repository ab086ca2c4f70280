"""Per-pixel weighted voting."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from overflight.core.arrays import Array, Mask
from overflight.core.cpu import get_cpu_count

_POOL = ThreadPoolExecutor(get_cpu_count())
_STRIP_PIXELS = 2**17
"""Small enough for a strip to fit in a CPU core's cache."""


def _run_in_strips(process_strip: Callable[[slice], None], shape: tuple[int, ...]) -> None:
    row_count = max(1, _STRIP_PIXELS // shape[1])
    list(_POOL.map(process_strip, [slice(top, top + row_count) for top in range(0, shape[0], row_count)]))


class VoteCounter:
    """Accumulates votes incrementally on all cores. Memory does not grow with the number of members."""

    def __init__(self, shape: tuple[int, ...], class_count: int) -> None:
        self.totals = np.zeros((class_count, *shape), np.float32)

    def add_votes(self, labels: Array, classes: Sequence[int], weights: Array) -> None:
        """Add the votes of one member's views.

        Args:
            labels: The member's labels, (views, height, width) uint8, with at most 255 views.
            classes: The class index of each label.
            weights: The weight of a vote for each class.
        """

        def count_strip(rows: slice) -> None:
            strip = labels[:, rows]
            for label, index in enumerate(classes):
                if weights[index]:
                    votes = (strip == label).view(np.uint8).sum(axis=0, dtype=np.uint8)
                    total = self.totals[index, rows]
                    if weights[index] == 1:
                        cv2.accumulate(votes, total)
                    else:
                        total += votes * weights[index]

        _run_in_strips(count_strip, labels.shape[1:])


def select_top_class(totals: Array, order: Sequence[int]) -> Mask:
    """Return the class in `order` with the highest of `totals` at each pixel. Ties go to the earlier class."""
    result = np.full(totals.shape[1:], order[0], np.uint8)

    def select_in_strip(rows: slice) -> None:
        best = totals[order[0], rows].copy()
        strip_labels = result[rows]
        for index in order[1:]:
            strip_labels += (totals[index, rows] > best).view(np.uint8) * (np.uint8(index) - strip_labels)
            np.maximum(best, totals[index, rows], out=best)

    _run_in_strips(select_in_strip, result.shape)
    return result
