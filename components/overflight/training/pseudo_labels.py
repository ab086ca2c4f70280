"""Pseudo-labels for distillation: a class for every pixel, sampled from the teacher's probabilities.

On average they give the same gradient as the probabilities themselves. They take one byte per pixel, and pass
through the same crops and losses as true masks.
"""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from overflight.core.arrays import IGNORE, Array, ImageArray, Mask
from overflight.core.files import read_json, write_json
from overflight.core.progress import map_with_progress
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.full_split import FullSplit
from overflight.datasets.prepared import COUNTS_FILENAME, PreparedSplit
from overflight.ops.masks import count_class_pixels, create_class_mask
from overflight.ops.resize import resize_image
from overflight.training.disambiguation import disambiguate_labels

_INDEX_FILENAME = "index.json"
_MIN_CONFIDENCE = 0.45
_OBLIQUE_UPSAMPLING_FACTOR = 1.85
_MAX_AUXILIARY_PIXELS = 100_000_000
AUXILIARY_DIRECTORY_NAME = "extra"
"""The subdirectory of the pseudo-labels that has one directory per auxiliary dataset."""

TeacherFunction = Callable[[ImageArray], tuple[Mask, Array]]
"""Maps an image to its mask and its class probabilities, (classes, height, width)."""


def write_pseudo_labels(
    full_split: FullSplit,
    teacher: TeacherFunction,
    truth_fraction: float,
    max_pixels: float,
    seed: int,
    output_directory: Path,
) -> None:
    """Label evenly spaced images of `full_split` with `teacher`, up to `max_pixels`, unlabelled images first.

    In a labelled image, `truth_fraction` of the pixels keep their ground truth.
    """
    unlabelled_indices = full_split.unlabelled.select_by_pixel_budget(max_pixels, min_count=0)
    remaining_pixels = max_pixels - len(unlabelled_indices) * full_split.unlabelled.mean_pixel_count
    labelled_indices = (
        full_split.labelled.select_by_pixel_budget(remaining_pixels, min_count=0) if truth_fraction < 1 else []
    )
    scheme = full_split.labelled.scheme
    labelled_count = len(full_split.labelled)
    index_pairs = [(image_index, image_index) for image_index in labelled_indices] + [
        (labelled_count + offset, labelled_count + image_index) for offset, image_index in enumerate(unlabelled_indices)
    ]

    def label_image(index_pair: tuple[int, int]) -> Array:
        index = index_pair[0]
        rng = np.random.default_rng([seed, index_pair[0]])
        mask, probabilities = teacher(np.asarray(full_split.read_pixels(index_pair[1])))
        class_order = np.array(scheme.indices_by_name, np.uint8)
        ordered_probabilities = probabilities[class_order]
        sampled = class_order[
            (ordered_probabilities.cumsum(axis=0)[:-1] < rng.random(mask.shape, np.float32)).sum(axis=0)
        ]
        # Where specialists or hard voting override the argmax, use the fused mask instead of a sample.
        target = np.where(class_order[ordered_probabilities.argmax(axis=0)] == mask, sampled, mask)
        if index < labelled_count:
            truth = full_split.labelled.read_mask(index)
            target = np.where((truth == IGNORE) | (rng.random(mask.shape) < truth_fraction), truth, target)
        else:
            np.save(output_directory / f"{index}.mask.npy", mask)
        np.save(output_directory / f"{index}.npy", target)
        return count_class_pixels(mask, len(scheme.classes))

    counts = map_with_progress(label_image, index_pairs, "Writing pseudo-labels")[len(labelled_indices) :]
    np.save(output_directory / COUNTS_FILENAME, np.vstack([full_split.labelled.read_class_counts(), *counts]))
    write_json(output_directory / _INDEX_FILENAME, {"labelled": labelled_indices, "unlabelled": unlabelled_indices})


class PseudoLabelledSplit(PreparedSplit):
    """The training split, followed by the images that only the teacher has labelled."""

    def __init__(self, train_directory: Path, pseudo_label_directory: Path) -> None:
        super().__init__(train_directory)
        self._full_split = FullSplit(train_directory.parent, train_directory.name)
        self._pseudo_label_directory = pseudo_label_directory
        index = read_json(pseudo_label_directory / _INDEX_FILENAME)
        self._relabelled_indices = set(index["labelled"])
        self._unlabelled_indices: list[int] = index["unlabelled"]

    def __len__(self) -> int:
        return self._size + len(self._unlabelled_indices)

    def read_class_counts(self) -> Array:
        return np.load(self._pseudo_label_directory / COUNTS_FILENAME, mmap_mode="r")  # type: ignore[no-any-return]

    def read_shapes(self) -> Array:
        return np.vstack(
            [super().read_shapes(), self._full_split.unlabelled.read_shapes()[self._unlabelled_indices].reshape(-1, 2)]
        ).astype(int)

    def read_pixels(self, index: int) -> ImageArray:
        return self._full_split.read_pixels(
            index if index < self._size else self._size + self._unlabelled_indices[index - self._size]
        )

    def read_mask(self, index: int) -> Mask:
        return super().read_mask(index) if index < self._size else self._read_pseudo_label(f"{index}.mask.npy")

    def read_target(self, index: int) -> Mask:
        return (
            self._read_pseudo_label(f"{index}.npy")
            if index >= self._size or index in self._relabelled_indices
            else self.read_mask(index)
        )

    def _read_pseudo_label(self, filename: str) -> Mask:
        return _read_target(self._pseudo_label_directory / filename)


def write_disambiguated_labels(
    auxiliary_dataset: AuxiliaryDataset, teacher: TeacherFunction, output_directory: Path, zoom: float = 1
) -> None:
    """Resolve each training label of `auxiliary_dataset` to one class where `teacher` reaches `_MIN_CONFIDENCE`.

    The teacher sees each image enlarged by `zoom`.
    """
    train = auxiliary_dataset.load_split("train")
    output_directory.mkdir(parents=True)

    def label_image(index: int) -> None:
        mask = np.asarray(train.read_mask(index))
        photo = np.asarray(train.read_pixels(index))

        def predict_enlarged(factor: float) -> Array:
            probabilities = teacher(resize_image(photo, tuple(round(factor * size_px) for size_px in mask.shape)))[1]
            return np.array([cv2.resize(channel, mask.shape[::-1]) for channel in probabilities])

        probabilities = predict_enlarged(zoom)
        if auxiliary_dataset.settings.oblique:  # Distant buildings are too small to classify at the native scale.
            probabilities = (probabilities + 2 * predict_enlarged(_OBLIQUE_UPSAMPLING_FACTOR)) / 3
        disambiguated = disambiguate_labels(probabilities, mask, auxiliary_dataset.class_map, _MIN_CONFIDENCE)
        # Flood labels stay partial: no teacher separates rivers from flooded roads in another dataset's photos.
        keep_mask = (disambiguated == IGNORE) | create_class_mask(mask, auxiliary_dataset.class_map.flood_class_indices)
        target = np.where(keep_mask, mask, disambiguated + np.uint8(len(train.scheme.classes)))
        np.save(output_directory / f"{index}.npy", target)

    map_with_progress(
        label_image,
        train.select_by_pixel_budget(_MAX_AUXILIARY_PIXELS),
        f"Writing pseudo-labels for {auxiliary_dataset.name}",
    )


class DisambiguatedSplit(PreparedSplit):
    """An auxiliary dataset's training split. In targets, the model's classes are indexed after the dataset's."""

    def __init__(self, train_directory: Path, pseudo_label_directory: Path) -> None:
        super().__init__(train_directory)
        self._pseudo_label_directory = pseudo_label_directory

    def read_target(self, index: int) -> Mask:
        path = self._pseudo_label_directory / f"{index}.npy"
        return _read_target(path) if path.exists() else self.read_mask(index)


def _read_target(path: Path) -> Mask:
    """Memory-map `path`, so that a crop reads only the rows that it needs."""
    return np.load(path, mmap_mode="r")  # type: ignore[no-any-return]
