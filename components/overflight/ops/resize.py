"""Resizing, padding and rotating images and index masks."""

import cv2
import numpy as np

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.ops.masks import count_class_pixels


def compute_downscaled_shape(shape: tuple[int, ...], max_side: int | None) -> tuple[int, int]:
    """Return the (height, width) of `shape` scaled to a longer side of at most `max_side`. It never upscales."""
    scale = min(1, (max_side or np.inf) / max(shape[:2]))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def downscale_image(image: ImageArray, max_side: int | None) -> ImageArray:
    """Downscale `image` to a longer side of at most `max_side` pixels. A smaller image is returned unchanged."""
    return resize_image(image, compute_downscaled_shape(image.shape, max_side))


def resize_image(image: ImageArray, shape: tuple[int, ...]) -> ImageArray:
    """Resize `image`, which may have any number of bands, to the (height, width) in `shape`."""
    if image.shape[:2] == shape[:2]:
        return image
    interpolation = cv2.INTER_AREA if shape[0] <= image.shape[0] and shape[1] <= image.shape[1] else cv2.INTER_LINEAR
    # OpenCV averages at most four bands at once.
    band_groups = [image[..., first_band : first_band + 4] for first_band in range(0, image.shape[2], 4)]
    return np.dstack(
        [
            cv2.resize(np.asarray(band_group), (shape[1], shape[0]), interpolation=interpolation)
            for band_group in band_groups
        ]
    )


def resize_nearest(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Resize `mask` to the (height, width) in `shape` with nearest-neighbour interpolation."""
    return cv2.resize(mask, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def upsample_mask(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """Upsample `mask` to the (height, width) in `shape`, with smooth boundaries between classes.

    Smoothing stops at twice the size of `mask`. Beyond that it would cost more than inference, with no benefit.
    """
    if mask.shape == shape[:2]:
        return mask
    height, width = (min(target_size, 2 * mask_size) for target_size, mask_size in zip(shape, mask.shape, strict=False))
    result = resize_nearest(mask, (height, width))
    for value in np.flatnonzero(count_class_pixels(mask, 256)).tolist():
        coverage = cv2.resize((mask == value) * np.uint8(255), (width, height), interpolation=cv2.INTER_LINEAR)
        # Only one class can hold a clear majority, so the order of classes does not matter.
        np.copyto(result, value, where=coverage > 130)
    return result if result.shape == shape[:2] else resize_nearest(result, shape)


def get_dihedral_views(image: Array) -> list[Array]:
    """Return views of the eight rotations and reflections of `image`, whose first axes are rows and columns."""
    return [np.rot90(flipped, rotation_count) for flipped in (image, image[::-1]) for rotation_count in range(4)]


def pad_to_shape(image: ImageArray, min_shape: tuple[int, int]) -> ImageArray:
    """Pad `image` by reflection at its bottom and right edges to at least `min_shape`, (height, width)."""
    bottom, right = (max(min_length - length, 0) for min_length, length in zip(min_shape, image.shape, strict=False))
    return np.pad(image, ((0, bottom), (0, right), (0, 0)), mode="symmetric")
