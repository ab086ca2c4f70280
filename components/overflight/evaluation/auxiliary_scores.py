"""Evaluation of a model on its auxiliary datasets, each in its own class scheme."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.arrays import Array, Mask
from overflight.core.errors import prefix_input_errors
from overflight.core.progress import map_with_progress
from overflight.data.images import LoadedImage
from overflight.data.masks import read_mask
from overflight.datasets.auxiliary import AuxiliaryDataset, compute_primary_fraction
from overflight.metrics.confusion import (
    compute_partial_confusion,
    compute_partial_iou,
    compute_partial_miou,
    to_optional_float,
)


@dataclass(frozen=True)
class AuxiliaryResults:
    """The results on one auxiliary dataset, for the report and the model card."""

    description: str | None
    weight: float
    split_sizes: dict[str, int]
    scores: dict[str, dict[str, dict[str, Any]]]
    """The result of `score_auxiliary_split`, by split name."""
    labels: dict[str, dict[str, Any] | None]
    """The metrics of the selected flood classification method, by split name."""


def score_auxiliary_split(
    auxiliary: AuxiliaryDataset,
    split_name: str,
    dataset_directory: Path,
    predict_masks: Callable[[int, LoadedImage], Mapping[str, Mask]],
) -> dict[str, dict[str, Any]]:
    """Return `miou` and `iou` by model name on the split `split_name` of `auxiliary`, at full mask resolution.

    True masks are read from `dataset_directory`. `predict_masks` maps an image's index and the image to a mask for each
    model.
    """
    split = auxiliary.load_split(split_name)

    def compute_confusions(index: int) -> dict[str, Array]:
        path = dataset_directory / split.samples[index]["mask"]
        with prefix_input_errors(path):
            truth = read_mask(path, split.scheme)
        image = split.read_image(index)
        masks = predict_masks(index, image)
        return {
            model_name: compute_partial_confusion(image.upsample_to_source(mask), truth, auxiliary.class_map)
            for model_name, mask in masks.items()
        }

    matrices = map_with_progress(compute_confusions, range(len(split)), f"Scoring {split_name} of {auxiliary.name}")
    totals = {
        model_name: np.sum([image_matrices[model_name] for image_matrices in matrices], axis=0)
        for model_name in matrices[0]
    }
    return {
        model_name: {
            "miou": to_optional_float(compute_partial_miou(matrix)),
            "iou": dict(zip(split.scheme.names, map(to_optional_float, compute_partial_iou(matrix)), strict=True)),
        }
        for model_name, matrix in totals.items()
    }


def compute_weighted_miou(
    primary_miou: float | None, auxiliary_datasets: Sequence[AuxiliaryDataset], auxiliary_mious: Sequence[float | None]
) -> float:
    """Return the mean of `primary_miou` and `auxiliary_mious`, weighted by each dataset's sampling fraction."""
    auxiliary_sum = sum(
        auxiliary.settings.share * (miou or 0)
        for auxiliary, miou in zip(auxiliary_datasets, auxiliary_mious, strict=True)
    )
    return compute_primary_fraction(auxiliary_datasets) * (primary_miou or 0) + auxiliary_sum
