"""Converting one source image and its labels into files of the dataset directory."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.data.bands import Bands
from overflight.data.crs import create_metric_projection
from overflight.data.mask_files import check_same_grid
from overflight.data.masks import MaskEncoding, read_mask, write_mask
from overflight.data.rasters import open_raster
from overflight.datasets.pairs import read_pair
from overflight.importers.formats.base import Entry, Source
from overflight.importers.overlap_search import OverlapFeatures
from overflight.importers.tiling import write_tile
from overflight.ops.masks import count_class_pixels


@dataclass(frozen=True, slots=True)
class ConvertedSample:
    """A converted image, with the features that splitting and overlap detection need."""

    entry: Entry
    image: str
    mask: str | None
    class_counts: Array | None
    fingerprint: str | None
    shape: tuple[int, ...]
    overlap_features: OverlapFeatures
    pixel_m: float | None


@dataclass(frozen=True)
class LabelCompleter:
    """Converts partial labels to labels of the finer `scheme`."""

    scheme: Scheme
    complete_mask: Callable[[ImageArray, Mask, float | None], Mask]
    """Takes an image, its mask, and its resolution in metres per pixel, or None if that is unknown."""


@dataclass(frozen=True)
class SampleConverter:
    """Copies images from `root` to `output_directory`, and converts their labels."""

    source: Source
    root: Path
    output_directory: Path
    scheme: Scheme
    bands: Bands
    coding: MaskEncoding
    image_count: int
    completion: LabelCompleter | None = None
    notes: set[str] = field(default_factory=set)
    """The assumptions that were made in reading the masks."""

    def __call__(self, entry: Entry) -> ConvertedSample | list[str]:
        """Return the converted `entry`, or its errors. A tile that is all nodata gives an empty error list."""
        suffix = entry.image.suffix.lower()
        image_name = f"images/{entry.id}{suffix}"
        output_path = self.output_directory / image_name
        try:
            if entry.window and not write_tile(self.root / entry.image, entry.window, output_path, self.bands):
                output_path.unlink()
                return []
        except InputError as error:
            return [f"{entry.image}: {error}"]
        input_path = output_path if entry.window else entry.image
        pair = read_pair(input_path, self.bands, entry.mask, partial(self._read_labels, entry, input_path), self.root)
        if pair.errors or pair.image is None:
            output_path.unlink(missing_ok=True)
            return [message.replace(str(output_path), str(entry.image)) for message in pair.errors]
        if not entry.window:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / entry.image, output_path)
        pixel_m = mask_name = class_counts = None
        if suffix in (".tif", ".tiff"):
            with suppress(InputError), open_raster(self.root / input_path) as raster:
                if projection := create_metric_projection(raster):
                    pixel_m = float(np.mean(projection.pixel_size_m))
        if pair.mask is not None:
            mask_name = f"masks/{entry.id}.png"
            labels, scheme = pair.mask, self.scheme
            if self.completion:
                labels, scheme = (
                    self.completion.complete_mask(pair.image.pixels, labels, pixel_m),
                    self.completion.scheme,
                )
            class_counts = count_class_pixels(labels, len(scheme.classes))
            write_mask(self.output_directory / mask_name, labels, scheme)
        return ConvertedSample(
            entry,
            image_name,
            mask_name,
            class_counts,
            pair.fingerprint,
            pair.image.source_shape,
            OverlapFeatures.from_image(self.root / input_path, pair.image.pixels, self.image_count),
            pixel_m,
        )

    def _read_labels(self, entry: Entry, image_path: Path, mask_path: Path, image: ImageArray | None) -> Mask:
        if entry.rasterize_labels:
            return entry.rasterize_labels(self.root / image_path)
        if image is not None:
            check_same_grid(mask_path, self.root / entry.image, same_size=bool(entry.window))
        if entry.window:
            tile_path = image_path.with_suffix(".labels.tif")
            try:
                write_tile(mask_path, entry.window, tile_path)
                return read_mask(tile_path, self.scheme, self.coding, self.notes)
            finally:
                tile_path.unlink(missing_ok=True)
        mask = read_mask(mask_path, self.scheme, self.coding, self.notes)
        align = self.source.align_mask
        return align(entry.image, image, mask) if align and image is not None else mask
