"""A cache of each member's validation predictions, so that the search runs each network only once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from overflight.calibration.search import AuxiliaryValidationSet, SelectSettings, ValidationScorer
from overflight.core.arrays import ImageArray
from overflight.core.progress import map_with_progress
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.settings import TTASettings
from overflight.inference.sliding_window import TileModel
from overflight.inference.tta import MemberPrediction, predict_tta

MAX_PIXELS = 48_000_000


class SelectionImages:
    """The images of the search: an evenly spaced subset of the primary validation set, then the auxiliary ones."""

    def __init__(self, val: PreparedSplit, auxiliary_datasets: Sequence[AuxiliaryDataset] = ()) -> None:
        self.val = val
        self.primary_indices = val.select_by_pixel_budget(MAX_PIXELS)
        self._auxiliary_datasets = auxiliary_datasets
        self._images = [(str(sample_index), val, sample_index) for sample_index in self.primary_indices]
        """For each image: its cache file stem, its split, and its index in the split."""
        for dataset in auxiliary_datasets:
            self._images += [
                (f"{dataset.name}-{sample_index}", dataset.val, sample_index) for sample_index in dataset.val_indices
            ]

    def get_image(self, index: int) -> ImageArray:
        """Return the image at `index`, (height, width, bands) uint8."""
        _, split, sample_index = self._images[index]
        return split.read_pixels(sample_index)

    def cache_predictions(self, model: TileModel, tta_settings: TTASettings, directory: Path) -> None:
        """Predict every image with `model` and `tta_settings`, and write one `.npz` file for each to `directory`.

        Probabilities are spatially smooth, so they are delta-encoded modulo 256, which compresses to about 60% of the
        size.
        """

        def write_prediction(index: int) -> None:
            prediction = predict_tta(model, self.get_image(index), tta_settings)
            differences = prediction.probabilities
            for axis in (1, 2):
                differences = np.diff(differences, axis=axis, prepend=np.uint8(0))
            path = directory / f"{self._images[index][0]}.npz"
            np.savez_compressed(path, labels=prediction.labels, differences=differences)

        map_with_progress(write_prediction, range(len(self._images)), "Predicting val")

    def load_prediction(self, directory: Path, index: int) -> MemberPrediction:
        """Read the prediction for the image at `index` that `cache_predictions` wrote to `directory`."""
        with np.load(directory / f"{self._images[index][0]}.npz") as stored:
            probabilities = stored["differences"].cumsum(axis=1, dtype=np.uint8).cumsum(axis=2, dtype=np.uint8)
            return MemberPrediction(stored["labels"], probabilities)

    def create_scorer(self, settings: SelectSettings, seed: int) -> ValidationScorer:
        """Load the true masks, and return a scorer with `settings` whose bootstrap uses `seed`."""
        masks = [self.val.read_mask(sample_index).copy() for sample_index in self.primary_indices]
        groups = [self.val.samples[sample_index]["group"] for sample_index in self.primary_indices]
        auxiliary_sets = [
            AuxiliaryValidationSet(
                [dataset.val.read_mask(sample_index) for sample_index in dataset.val_indices],
                dataset.class_map,
                dataset.settings.share,
            )
            for dataset in self._auxiliary_datasets
        ]
        return ValidationScorer(masks, groups, self.val.scheme, settings, seed, auxiliary_sets)
