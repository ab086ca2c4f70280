"""The search for images that cover the same ground, by footprint, keypoints and thumbnail."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from overflight.core.arrays import Array, ImageArray
from overflight.core.errors import InputError
from overflight.data.crs import compute_footprint, has_geodetic_crs
from overflight.data.rasters import open_raster
from overflight.importers.overlaps import (
    Keypoints,
    compute_keypoint_count,
    create_thumbnail,
    find_duplicates,
    find_keypoints,
    find_overlapping_footprints,
    find_overlapping_images,
    to_matching_image,
)


@dataclass(frozen=True, slots=True)
class OverlapFeatures:
    """What the search needs from one image."""

    footprint: shapely.Geometry | None
    keypoints: Keypoints
    """Empty if the image has a footprint."""
    thumbnail: Array

    @classmethod
    def from_image(cls, path: Path, pixels: ImageArray, image_count: int) -> Self:
        """Extract the features of `pixels`, which were read from `path`, for a search among `image_count` images."""
        footprint = None
        if path.suffix.lower() in (".tif", ".tiff"):
            with suppress(InputError), open_raster(path) as raster:
                footprint = compute_footprint(raster) if has_geodetic_crs(raster) else None
        keypoint_count = compute_keypoint_count(image_count)
        grey = to_matching_image(pixels, keypoint_count)
        keypoints = find_keypoints(grey if footprint is None else np.zeros((1, 1), np.uint8), keypoint_count)
        return cls(footprint, keypoints, create_thumbnail(grey))


def find_overlaps(
    features: Sequence[OverlapFeatures], read_pixels: Callable[[int], ImageArray], image_count: int
) -> list[tuple[int, int]]:
    """Return the sorted index pairs of `features` whose images overlap or are copies of each other.

    `read_pixels` reads an image by index, and `image_count` is the value that `features` were extracted with.
    """
    keypoint_count = compute_keypoint_count(image_count)
    matched_pairs = find_overlapping_images(
        [image.keypoints for image in features], lambda index: to_matching_image(read_pixels(index), keypoint_count)
    )
    return sorted(
        {
            *matched_pairs,
            *find_overlapping_footprints([image.footprint for image in features]),
            *find_duplicates([image.thumbnail for image in features]),
        }
    )
