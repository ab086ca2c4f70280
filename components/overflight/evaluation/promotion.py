"""The rule that decides whether a new model version replaces the champion."""

from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import STUDENT
from overflight.core.arrays import Array
from overflight.core.class_map import build_class_lookup_table
from overflight.core.errors import prefix_input_errors
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme
from overflight.core.settings import Settings
from overflight.data.images import read_image
from overflight.data.masks import read_mask
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.dataset import Dataset, Sample
from overflight.evaluation.auxiliary_scores import score_auxiliary_split
from overflight.metrics.confusion import compute_confusion, compute_iou_scores


class PromoteSettings(Settings):
    """When a new version takes the alias `champion`."""

    flooded_margin: float = Field(default=0.02, ge=0, le=1)
    """The largest allowed drop in the validation IoU of a flooded class, on the scale from 0 to 1."""
    labels: dict[str, list[str]] = Field(default_factory=dict)
    """For partial labels that the starting model completed: the classes that each label allows. Models are then
    compared by the mean IoU of these groups, since the other distinctions only show agreement with that model.
    """


def score_validation_set(
    bundle: Bundle, dataset: Dataset, settings: PromoteSettings, max_side: int | None
) -> dict[str, Any]:
    """Return `miou` and `iou` of the student of `bundle` on the validation set of `dataset`.

    Images are reduced to `max_side` pixels, and classes are mapped as `evaluate` does. `settings.labels` may replace
    the classes of `miou`.
    """
    class_names = dataset.scheme.names
    manifest = bundle.manifest
    lookup_table = build_class_lookup_table(bundle.scheme, dataset.scheme)

    def score_sample(sample: Sample) -> Array:
        with prefix_input_errors(dataset.directory / sample.image):
            truth = read_mask(dataset.directory / str(sample.mask), dataset.scheme)
            image = read_image(dataset.directory / sample.image, manifest.bands, max_side)
        return compute_confusion(
            lookup_table[image.upsample_to_source(bundle.segmenter.predict(image).mask)], truth, len(class_names)
        )

    leaked_ids = dataset.find_leaked_ids()
    val_samples = [sample for sample in dataset.samples if sample.split == "val" and sample.mask]
    # Only `prepare.allow_overlap` lets a dataset get this far with no other images.
    val_samples = [sample for sample in val_samples if sample.id not in leaked_ids] or val_samples
    matrix = reduce(add, map_with_progress(score_sample, val_samples, f"Scoring {manifest.name}"))
    scores = vars(compute_iou_scores(matrix, dataset.scheme))
    group_ious = []
    for names in settings.labels.values():
        indices = list(dataset.scheme.resolve_class_names(*names))
        intersection = matrix[np.ix_(indices, indices)].sum()
        if union := matrix[indices].sum() + matrix[:, indices].sum() - intersection:
            group_ious.append(intersection / union)
    return scores | {"miou": float(np.mean(group_ious))} if group_ious else scores


def score_auxiliary_validation_set(
    bundle: Bundle, auxiliary: AuxiliaryDataset, dataset_directory: Path
) -> float | None:
    """Return the validation mIoU of the student of `bundle` on `auxiliary`, imported in `dataset_directory`."""
    lookup_table = build_class_lookup_table(bundle.scheme, auxiliary.target)
    rows = score_auxiliary_split(
        auxiliary,
        "val",
        dataset_directory,
        lambda _, image: {STUDENT: lookup_table[bundle.segmenter.predict(image).mask]},
    )
    return rows[STUDENT]["miou"]  # type: ignore[no-any-return]


def find_rejection_reason(
    candidate_scores: dict[str, Any], champion_scores: dict[str, Any], scheme: Scheme, settings: PromoteSettings
) -> str | None:
    """Return why the validation `candidate_scores` do not beat `champion_scores`, or None to allow promotion."""
    candidate_iou, champion_iou = candidate_scores["miou"] or 0, champion_scores["miou"] or 0
    if candidate_iou <= champion_iou:
        return f"its val mIoU of {100 * candidate_iou:.2f} does not beat {100 * champion_iou:.2f}"
    for name in (scheme.names[index] for index in scheme.flooded_indices):
        candidate_iou, champion_iou = candidate_scores["iou"][name], champion_scores["iou"][name]
        if None not in (candidate_iou, champion_iou) and champion_iou - candidate_iou > settings.flooded_margin:
            return f"its IoU of {name} falls from {100 * champion_iou:.1f} to {100 * candidate_iou:.1f}"
    return None
