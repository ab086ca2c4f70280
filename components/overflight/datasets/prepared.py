"""A split at the working resolution, stored so that a crop is cheap to read, and subsets of such splits."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.files import read_json
from overflight.core.scheme import Scheme
from overflight.data.bands import Bands
from overflight.data.image_decoding import decode_rgb
from overflight.data.images import LoadedImage
from overflight.ops.resize import pad_to_shape

SPLIT_HEADER_FILENAME = "split.json"
SAMPLES_FILENAME = "samples.json"
COUNTS_FILENAME = "counts.npy"
SHAPES_FILENAME = "shapes.npy"
UNLABELLED_DIRECTORY = "unlabelled"
"""In the prepared directory. Has a subdirectory per split with its unlabelled images and all its answered questions."""
RESOLUTION_FILENAME = "ground.json"
"""In the prepared directory. Holds the working resolution in metres per pixel, or null."""
DATA_HASH_FILENAME = "hash.json"
"""In the prepared directory. Holds the hash of the imported dataset, which does not depend on any setting."""


class PreparedSplit:
    """The images and masks in `directory`, by index. No pixels are cached between calls."""

    def __init__(self, directory: Path) -> None:
        header = read_json(directory / SPLIT_HEADER_FILENAME)
        self.directory = directory
        self.scheme = Scheme.model_validate(header["scheme"])
        self.bands = Bands.model_validate(header["bands"])
        self.max_side: int | None = header["max_side"]
        self.tile: tuple[int, int] = (header["tile"][0], header["tile"][1])
        """Height and width of the windows that models predict."""
        self.hash: str = header["hash"]
        """A content hash of all pixels, labels and settings."""
        self._size: int = header["size"]

    def __len__(self) -> int:
        return self._size

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        """Each image's `id`, `group`, `label`, `fingerprint`, and its full-size `shape` and `mask` in the dataset."""
        return read_json(self.directory / SAMPLES_FILENAME)  # type: ignore[no-any-return]

    def select_evenly_spaced(self, max_count: int) -> list[int]:
        """Return the indices of at most `max_count` images, evenly spaced over the split."""
        return [round(position) for position in np.linspace(0, len(self) - 1, min(max_count, len(self))).tolist()]

    @cached_property
    def mean_pixel_count(self) -> float:
        return float(self.read_shapes().prod(axis=1).mean()) if len(self) else 1

    def select_by_pixel_budget(self, max_pixels: float, min_count: int = 1) -> list[int]:
        """Return the indices of evenly spaced images with at most `max_pixels` in total, but at least `min_count`."""
        return self.select_evenly_spaced(max(min_count, int(max_pixels / self.mean_pixel_count)))

    def sample_tiles(self, max_count: int) -> Array:
        """Return the top left tile of up to `max_count` evenly spaced images, (tiles, height, width, bands) uint8."""
        rows, columns = self.tile
        return np.array(
            [
                pad_to_shape(self.read_pixels(index)[:rows, :columns], self.tile)
                for index in self.select_evenly_spaced(max_count)
            ]
        )

    def read_class_counts(self) -> Array:
        """Return the pixel count of each class, (images, classes)."""
        return np.load(self.directory / COUNTS_FILENAME, mmap_mode="r")  # type: ignore[no-any-return]

    def read_shapes(self) -> Array:
        """Return each image's height and width, (images, 2)."""
        return np.load(self.directory / SHAPES_FILENAME, mmap_mode="r")  # type: ignore[no-any-return]

    def read_pixels(self, index: int) -> ImageArray:
        """Return image `index`, (height, width, bands) uint8. A large image is memory-mapped and read lazily."""
        npy_path = self.directory / f"{index}.npy"
        return (
            np.load(npy_path, mmap_mode="r") if npy_path.exists() else decode_rgb(self.directory / f"{index}.tile")[0]
        )

    def read_image(self, index: int) -> LoadedImage:
        """Return image `index` with its nodata mask and its full size, as `map` would load its file."""
        visible = None
        if (path := self.directory / f"{index}.visible.png").exists():
            with Image.open(path) as pil_image:
                visible = np.asarray(pil_image.convert("L")) > 0
        return LoadedImage(np.asarray(self.read_pixels(index)), tuple(self.samples[index]["shape"]), visible)

    def read_mask(self, index: int) -> Mask:
        """Return the mask of image `index`, (height, width) uint8. A large mask is memory-mapped."""
        npy_path = self.directory / f"{index}.mask.npy"
        if npy_path.exists():
            return np.load(npy_path, mmap_mode="r")  # type: ignore[no-any-return]
        with Image.open(self.directory / f"{index}.mask.png") as pil_image:
            return np.asarray(pil_image)

    def read_target(self, index: int) -> Mask:
        """Return the training target of image `index`, (height, width) uint8."""
        return self.read_mask(index)


class Subset(PreparedSplit):
    """Selected images of one or more prepared splits, reindexed from 0."""

    def __init__(self, splits: Sequence[PreparedSplit], indices: Sequence[int] | None = None) -> None:
        """Select `indices` from the concatenation of `splits`. None selects all images."""
        super().__init__(splits[0].directory)
        self._splits = splits
        self._offsets = list(accumulate(map(len, splits), initial=0))
        self._indices = list(range(self._offsets[-1]) if indices is None else indices)
        self._size = len(self._indices)

    def _locate_image(self, index: int) -> tuple[PreparedSplit, int]:
        split_index = bisect_right(self._offsets, self._indices[index]) - 1
        return self._splits[split_index], self._indices[index] - self._offsets[split_index]

    @cached_property
    def samples(self) -> list[dict[str, Any]]:
        return [split.samples[local_index] for split, local_index in map(self._locate_image, range(len(self)))]

    def read_class_counts(self) -> Array:
        return np.vstack([split.read_class_counts() for split in self._splits])[self._indices]

    def read_shapes(self) -> Array:
        return np.vstack([split.read_shapes() for split in self._splits])[self._indices]

    def read_pixels(self, index: int) -> ImageArray:
        split, local_index = self._locate_image(index)
        return split.read_pixels(local_index)

    def read_image(self, index: int) -> LoadedImage:
        split, local_index = self._locate_image(index)
        return split.read_image(local_index)

    def read_mask(self, index: int) -> Mask:
        split, local_index = self._locate_image(index)
        return split.read_mask(local_index)
