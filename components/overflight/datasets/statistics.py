"""The frequency and width of each class in the training set, from which a profile derives its settings."""

from dataclasses import dataclass

import numpy as np

from overflight.core.arrays import Array
from overflight.core.progress import map_with_progress
from overflight.data.masks import read_mask
from overflight.datasets.dataset import Dataset
from overflight.ops.masks import count_class_pixels

_MAX_PIXELS = 400_000_000
_MAX_MASKS = 2000


@dataclass(frozen=True)
class ClassStatistics:
    """Arrays of shape (classes,). A class absent from the sampled masks has fraction 0 and infinite width."""

    fractions: Array
    widths: Array
    """Twice the area over the perimeter, in pixels of the imported masks: a road's width, or a disc's radius."""


def measure_classes(dataset: Dataset, mask_shape: tuple[int, int]) -> ClassStatistics:
    """Measure evenly spaced training masks of `dataset`. `mask_shape` is their typical (height, width)."""
    mask_paths = [sample.mask for sample in dataset.samples if sample.mask and sample.split == "train"]
    max_count = np.clip(_MAX_PIXELS // (mask_shape[0] * mask_shape[1]), 1, _MAX_MASKS)
    class_count = len(dataset.scheme.classes)

    def measure_mask(name: str) -> Array:
        mask = read_mask(dataset.directory / name, dataset.scheme)
        boundary_labels = []
        for labels, neighbours in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            is_boundary = labels != neighbours
            boundary_labels += [labels[is_boundary], neighbours[is_boundary]]
        return np.array(
            [
                count_class_pixels(mask, class_count),
                np.bincount(np.concatenate(boundary_labels), minlength=class_count)[:class_count],
            ]
        )

    measurements = map_with_progress(measure_mask, mask_paths[:: len(mask_paths) // max_count + 1], "Measuring classes")
    areas, edge_counts = sum(measurements, np.zeros((2, class_count)))
    perimeters = edge_counts * np.pi / 4  # Averaged over directions, a line of pixel edges is 4 / π times its length.
    widths = np.divide(2 * areas, perimeters, out=np.full(class_count, np.inf), where=perimeters > 0)
    return ClassStatistics(areas / max(areas.sum(), 1), widths)
