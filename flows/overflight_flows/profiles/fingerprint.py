"""A dataset's fingerprint: the working resolution, rare classes and size from which its settings follow."""

from dataclasses import dataclass

import numpy as np

from overflight.core.scheme import LINEAR_KINDS
from overflight.datasets.statistics import ClassStatistics
from overflight.importers.importer import ImportResult
from overflight.ops.resize import compute_downscaled_shape
from overflight_flows.params import Profile

_MAX_SIDE_RANGE_PX: dict[Profile, tuple[int, int]] = {"demo": (256, 256), "cpu": (512, 1024), "gpu": (1024, 2048)}
"""The lower and upper bound of `max_side`, by profile."""
_TARGET_WIDTH_PX: dict[Profile, int] = {"demo": 4, "cpu": 8, "gpu": 16}
"""The width of the thinnest class after downscaling. On a CPU, more pixels cost more in context and steps than they
gain.
"""
_LARGE_IMAGE_PIXELS = 4_000_000
_SIZE_TOLERANCE = 0.2
_MIN_CAMERA_ASPECT_RATIO = 1.3
"""Camera frames have at least this aspect ratio, and tiles that are cut from a raster seldom do."""
_WIDE_CLASS_PX = 20
_RARE_CLASS_FRACTION = 0.03


def select_max_side(imported: ImportResult, statistics: ClassStatistics, profile: Profile) -> int | None:
    """Return the longer side, in pixels, to which the images of `imported` are downscaled, or None for no limit.

    A camera frame covers the same ground at any size. Map crops do not: one limit would give crops of different sizes
    different scales, and without a georeference `map` could not infer the scale of a larger image.
    """
    height, width = imported.median_shape
    longer_side = max(height, width)
    scored_mask = [class_spec.scored for class_spec in imported.dataset.scheme.classes]
    similar_sizes = _has_similar_sizes(imported)
    is_camera_frame = abs(height / width - 1) > 0.1
    if longer_side <= _MAX_SIDE_RANGE_PX[profile][0] or not (
        height * width > _LARGE_IMAGE_PIXELS or (similar_sizes and (is_camera_frame or imported.pixel_m))
    ):
        return None
    required_px = longer_side * _TARGET_WIDTH_PX[profile] / statistics.widths[scored_mask].min()
    size_px = int(np.clip(64 * round(required_px / 64), *_MAX_SIDE_RANGE_PX[profile]))
    return size_px if size_px < longer_side else int(imported.shapes.max()) if is_camera_frame else None


def _has_similar_sizes(imported: ImportResult) -> bool:
    return bool(np.mean(np.abs(imported.shapes.max(axis=1) / max(imported.median_shape) - 1) <= _SIZE_TOLERANCE) >= 0.9)


@dataclass(frozen=True)
class DatasetFingerprint:
    """The properties of a dataset at its working resolution that the profile templates use."""

    imported: ImportResult
    statistics: ClassStatistics
    max_side: int | None

    @property
    def zoom(self) -> float:
        """0.5 if the images are large and every class is wide at the working resolution, otherwise 1."""
        original_shape = self.imported.median_shape
        scored_mask = [class_spec.scored for class_spec in self.imported.dataset.scheme.classes]
        shape = compute_downscaled_shape(original_shape, self.max_side)
        min_width_px = self.statistics.widths[scored_mask].min() * max(shape) / max(original_shape)
        return 0.5 if min(shape) >= 512 and min_width_px >= _WIDE_CLASS_PX else 1

    @property
    def has_arbitrary_heading(self) -> bool:
        """Whether the images are camera frames. In map crops north is up and the shadows have one direction."""
        shape = self.imported.median_shape
        return _has_similar_sizes(self.imported) and max(shape) / min(shape) >= _MIN_CAMERA_ASPECT_RATIO

    @property
    def has_uniform_scale(self) -> bool:
        """Whether the ground resolution is known, or the images are squares of one size, as map tiles are."""
        shapes = self.imported.shapes
        return self.imported.pixel_m is not None or bool((shapes == shapes[0, 0]).all())

    @property
    def rare_linear_kinds(self) -> list[str]:
        """Those of road and water that are rare. Empty for a flood scheme, where a specialist confuses the two."""
        scheme = self.imported.dataset.scheme
        fractions = {kind: self.statistics.fractions[scheme.get_kind_indices(kind)].sum() for kind in LINEAR_KINDS}
        return [
            kind
            for kind, fraction in fractions.items()
            if 0 < fraction < _RARE_CLASS_FRACTION and not scheme.flooded_indices
        ]

    def count_images(self, *splits: str) -> int:
        """Count the images of `splits` that have a mask."""
        return sum(sample.split in splits and bool(sample.mask) for sample in self.imported.dataset.samples)

    def estimate_megapixels(self, *splits: str) -> float:
        """Estimate the total megapixels of the labelled images of `splits` at the working resolution."""
        shapes = self.imported.shapes
        scale_factors = np.minimum(1, (self.max_side or np.inf) / shapes.max(axis=1))
        return self.count_images(*splits) * float(np.mean(shapes.prod(axis=1) * scale_factors**2)) / 1e6

    def compute_steps(self, epochs: int, crop_size: int, batch_size: int) -> int:
        """Return the steps, at least 100, in which batches of `batch_size` crops cover each pixel `epochs` times."""
        return max(
            100,
            round(
                epochs
                * max(1e6 * self.estimate_megapixels("train") / crop_size**2, self.count_images("train"))
                / batch_size
            ),
        )
