"""Counting and selecting the classes of an index mask."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from overflight.core.arrays import Array, Mask


def count_class_pixels(mask: Mask, class_count: int) -> Array:
    """Return the pixel count of each of the first `class_count` classes in `mask`, (class_count,) int64."""
    return np.array(Image.fromarray(mask).histogram()[:class_count], np.int64)


def create_class_mask(mask: Mask, class_indices: Sequence[int]) -> Array:
    """Return a (height, width) bool mask that is True where `mask` has one of `class_indices`."""
    if not mask.size:  # OpenCV 4 returns None for an empty array.
        return np.zeros(mask.shape, bool)
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[list(class_indices)] = 1
    return cv2.LUT(np.ascontiguousarray(mask), lookup_table).view(bool)
