"""Training crop samplers: class-balanced around class locations, or positive and negative tiles with a curriculum."""

from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.progress import create_progress_bar, map_with_progress
from overflight.datasets.prepared import PreparedSplit
from overflight.ops.masks import count_class_pixels
from overflight.ops.windows import create_evenly_spaced_spans, create_window_grid
from overflight.training.settings import MemberSettings

LOCATIONS_PER_CLASS = 20_000


def sample_class_locations(split: PreparedSplit, seed: int) -> Array:
    """Sample `LOCATIONS_PER_CLASS` pixels of each class from `split`, independently of its size.

    An image's probability is proportional to the square root of its pixel count for the class. Weighting by pixel count
    would oversample a few large objects, and uniform weights would oversample small fragments.

    Returns:
        Image index, row and column, (classes, locations, 3) int32. All values are -1 for a class with no pixels.
    """
    pixel_counts = split.read_class_counts()
    locations = np.full((pixel_counts.shape[1], LOCATIONS_PER_CLASS, 3), -1, np.int32)
    rng = np.random.default_rng(seed)
    for class_index in np.flatnonzero(pixel_counts.sum(axis=0)):
        weights = np.sqrt(pixel_counts[:, class_index])
        locations[class_index, :, 0] = np.sort(rng.choice(len(split), LOCATIONS_PER_CLASS, p=weights / weights.sum()))

    image_indices = np.ascontiguousarray(locations[..., 0])

    def sample_pixels(image_index: int) -> None:
        mask = np.asarray(split.read_mask(image_index))
        rng = np.random.default_rng([seed, image_index])
        for class_index, class_image_indices in enumerate(image_indices):
            start, end = np.searchsorted(class_image_indices, np.array([image_index, image_index + 1], np.int32))
            if end > start:
                pixel_indices = rng.choice(np.flatnonzero(mask == class_index), end - start)
                locations[class_index, start:end, 1:] = np.column_stack(np.unravel_index(pixel_indices, mask.shape))

    map_with_progress(sample_pixels, np.unique(image_indices[image_indices >= 0]).tolist(), "Sampling class locations")
    return locations


def load_class_locations(path: Path) -> Array:
    """Read a result of `sample_class_locations` from the .npy file at `path`."""
    return np.load(path)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CropWindow:
    """A square window in one image. It may extend past the image boundary."""

    image_index: int
    top_left: Array
    """Row and column."""
    size_px: int
    can_rotate: bool = True


def _sample_window_size(member: MemberSettings, rng: Generator) -> int:
    return round(member.crop / float(rng.choice(member.resample.scales)))


class ClassBalancedSampler:
    """Samples `resample.rare_share` of the crops around a pixel of a uniformly drawn class, and the rest anywhere."""

    def __init__(self, split: PreparedSplit, member: MemberSettings, class_locations: Array) -> None:
        scheme = split.scheme
        class_names = member.specialty or member.resample.classes
        class_indices = scheme.resolve_class_names(
            *class_names or [class_definition.name for class_definition in scheme.classes if class_definition.scored]
        )
        self.member = member
        self.shapes = np.array(split.read_shapes())
        self.class_locations = [
            class_locations[class_index] for class_index in class_indices if class_locations[class_index, 0, 0] >= 0
        ]
        self.cumulative_pixel_counts = np.cumsum(split.read_class_counts().sum(axis=1))

    def sample_window(self, rng: Generator, step: int) -> CropWindow:
        """Sample one window with `rng`. `step` is unused."""
        size_px = _sample_window_size(self.member, rng)
        if self.class_locations and rng.random() < self.member.resample.rare_share:
            locations = self.class_locations[rng.integers(len(self.class_locations))]
            image_index, *location = locations[rng.integers(len(locations))]
            return CropWindow(
                int(image_index), np.array(location) - rng.integers(size_px // 8, size_px - size_px // 8, 2), size_px
            )
        image_index = np.searchsorted(
            self.cumulative_pixel_counts, rng.integers(self.cumulative_pixel_counts[-1]), "right"
        )
        return CropWindow(int(image_index), rng.integers(self.shapes[image_index]) - size_px // 2, size_px)


class TileSampler:
    """Splits images into crop-sized tiles, and samples positive tiles with a probability per curriculum stage."""

    def __init__(self, split: PreparedSplit, member: MemberSettings) -> None:
        assert member.tiles
        settings = member.tiles
        scheme = split.scheme
        if settings.classes:
            class_groups = [scheme.resolve_class_names(name) for name in settings.classes]
        else:
            class_groups = [scheme.resolve_class_names(*member.specialty or ())]
        tiles, class_fractions = _split_into_tiles(split, member.crop)
        is_positive = np.any(
            [class_fractions[:, group].sum(axis=1) > settings.min_share for group in class_groups], axis=0
        )
        if not is_positive.any():
            raise InputError(
                f"no tile of {split.directory} has more than {settings.min_share:.1%} of its pixels in tiles.classes. "
                "Lower tiles.min_share."
            )
        self.member = member
        self.stage_ends = member.compute_stage_ends()
        self.positives = tiles[is_positive]
        self.negatives = tiles[~is_positive & class_fractions.any(axis=1)]
        positive_count = len(self.positives)
        negative_count = len(self.negatives)
        stage_negative_counts = [min(stage.negatives * positive_count, negative_count) for stage in settings.curriculum]
        self.positive_probabilities = [
            positive_count / (positive_count + sampled_count)
            for sampled_count in stage_negative_counts or [negative_count / settings.repeats]
        ]

    def sample_window(self, rng: Generator, step: int) -> CropWindow:
        """Sample one window with `rng`, for the curriculum stage that contains `step`."""
        is_positive = rng.random() < self.positive_probabilities[bisect_right(self.stage_ends[:-1], step)]
        tiles = self.positives if is_positive else self.negatives
        tile = tiles[rng.integers(len(tiles))]
        size_px = _sample_window_size(self.member, rng) if is_positive else self.member.crop
        max_offset = self.member.crop - size_px
        return CropWindow(
            int(tile[0]), tile[1:] + rng.integers(min(max_offset, 0), max(max_offset, 0) + 1, 2), size_px, is_positive
        )


def _split_into_tiles(split: PreparedSplit, size_px: int) -> tuple[Array, Array]:
    """Tile `split` at `size_px`. Return (image index, top, left), (tiles, 3), and class fractions, (tiles, classes)."""
    shapes = split.read_shapes()
    pixel_counts = split.read_class_counts()
    grids = -(-shapes // size_px)
    tiles = np.zeros((grids.prod(axis=1).sum(), 3), np.int32)
    class_fractions = np.zeros((len(tiles), pixel_counts.shape[1]))
    tile_index = 0
    with create_progress_bar("Cutting tiles", len(split)) as bar:
        for image_index, (shape, grid) in enumerate(zip(shapes, grids, strict=True)):
            if grid.prod() == 1:
                tiles[tile_index, 0], class_fractions[tile_index] = (
                    image_index,
                    pixel_counts[image_index] / shape.prod(),
                )
                tile_index += 1
            else:
                mask = split.read_mask(image_index)
                for rows, columns in create_window_grid(shape.tolist(), size_px, create_evenly_spaced_spans):
                    tile = mask[rows, columns]
                    tiles[tile_index] = image_index, rows.start, columns.start
                    class_fractions[tile_index] = count_class_pixels(tile, pixel_counts.shape[1]) / tile.size
                    tile_index += 1
            bar.update()
    return tiles, class_fractions
