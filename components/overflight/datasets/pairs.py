"""Reading an image with its mask, and collecting the errors of both."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from overflight.core.arrays import IGNORE, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.data.bands import Bands
from overflight.data.image_decoding import format_image_size
from overflight.data.images import LoadedImage, read_image
from overflight.data.read_options import BandsError
from overflight.ops.resize import get_dihedral_views

MaskReader = Callable[[Path, ImageArray | None], Mask]
"""Reads the mask at a path. The second argument is its image, or None if the image is unreadable."""


@dataclass(frozen=True)
class ImageMaskPair:
    """An image and its mask. Either is None if it is absent or unreadable."""

    image: LoadedImage | None
    """At full resolution."""
    mask: Mask | None
    """With `IGNORE` where the image has no data."""
    errors: list[str]

    @property
    def fingerprint(self) -> str | None:
        return None if self.image is None else compute_fingerprint(self.image.pixels)


def compute_fingerprint(image: ImageArray) -> str | None:
    """Return a hash of `image` that is invariant to flips and 90° rotations.

    Return None for a constant image, which cannot leak between splits.
    """
    if image.min() == image.max():
        return None
    step = max(1, min(image.shape[:2]) // 16)
    canonical = min(get_dihedral_views(image), key=lambda view: (view.shape, view[::step, ::step].tobytes()))
    digest = hashlib.sha256(str(canonical.shape).encode())
    digest.update(np.ascontiguousarray(canonical).data)
    return digest.hexdigest()


def read_pair(
    image_path: Path, bands: Bands, mask_path: Path | None, mask_reader: MaskReader, root: Path
) -> ImageMaskPair:
    """Read the image at `image_path`, and with `mask_reader` the mask at `mask_path`.

    Both paths are relative to `root`, and so are the paths in the returned errors.
    """
    image = mask = None
    errors = []
    try:
        image = read_image(root / image_path, bands)
    except BandsError as error:
        errors.append(f"{image_path}: {error.problem} Convert it to the bands of the dataset's other images.")
    except InputError as error:
        errors.append(f"{image_path}: {error}")
    try:
        mask = None if mask_path is None else mask_reader(root / mask_path, image.pixels if image else None)
    except InputError as error:
        errors.append(f"{mask_path}: {error}")
    if image is None or mask is None:
        return ImageMaskPair(image, mask, errors)
    if mask.shape != image.source_shape:
        is_transposed = mask.shape == image.source_shape[::-1]
        orientation_hint = " Masks must match the image after its EXIF orientation is applied." if is_transposed else ""
        errors.append(
            f"{mask_path}: size mismatch: the mask is {format_image_size(mask.shape)} and {image_path} is "
            f"{format_image_size(image.source_shape)} when "
            f"upright.{orientation_hint} Export the mask at the size of the image."
        )
    elif image.source_valid is not None:
        mask = np.where(image.source_valid, mask, np.uint8(IGNORE))
    return ImageMaskPair(image, mask, errors)
