"""Dataset validation: class statistics and all errors, from one pass over the files."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from overflight.core.arrays import Array, ImageArray, Mask
from overflight.core.progress import map_with_progress
from overflight.data.images import LoadedImage
from overflight.data.masks import read_mask
from overflight.datasets.dataset import OVERLAPS_FILENAME, SPLITS, Dataset, Sample
from overflight.datasets.pairs import read_pair
from overflight.ops.masks import count_class_pixels

MIN_PRESENCE_FRACTION = 0.01
"""A class counts as present in an image if it covers more than this fraction of the pixels."""

_MAX_OVERLAPS_LISTED = 20
_MAX_LEAKED_FRACTION = 0.15

SampleVisitor = Callable[[Sample, LoadedImage, Mask | None], None]


@dataclass(frozen=True)
class CheckReport:
    """The class statistics, errors and notes of a dataset."""

    image_counts: dict[str, int]
    """The number of labelled images in each split."""
    unlabelled_count: int
    pixel_fractions: dict[str, float]
    """Each class's fraction of the labelled pixels."""
    image_fractions: dict[str, float]
    """The fraction of the labelled images in which each class exceeds `MIN_PRESENCE_FRACTION`."""
    errors: list[str]
    notes: list[str]
    overlaps: list[str]
    """Pairs of overlapping images in different splits. A published split may have them, so they are not errors."""
    leaked_fraction: float
    """The fraction of the val and test images that are not scored because of `overlaps`."""

    @property
    def has_leakage(self) -> bool:
        return self.leaked_fraction > _MAX_LEAKED_FRACTION

    def format_text(self) -> str:
        """Format the report for a terminal."""
        width = max(len(name) for name in ("class", *self.pixel_fractions))
        sizes = ", ".join(f"{count} {split}" for split, count in self.image_counts.items())
        lines = [f"Labelled images: {sizes}. Unlabelled: {self.unlabelled_count}.", ""]
        lines += [f"{'class':<{width}}   pixels  images over 1%"]
        for name, fraction in self.pixel_fractions.items():
            lines += [f"{name:<{width}}  {fraction:7.2%}  {self.image_fractions[name]:14.1%}"]
        lines += ["", *(f"Note: {note}" for note in self.notes)]
        lines += [f"Errors: {len(self.errors) or 'none'}", *(f"  {error}" for error in self.errors)]
        if self.overlaps:
            severity = "LEAK" if self.has_leakage else "Note"
            lines += [
                f"{severity}: {self.leaked_fraction:.0%} of val and test overlaps another split, and is not scored."
            ]
            lines += [f"Pairs that overlap across splits: {len(self.overlaps)}."]
            lines += ["Give each pair one split, or import with --resplit and no splits in the table."]
            lines += [f"  {overlap}" for overlap in self.overlaps[:_MAX_OVERLAPS_LISTED]]
            if len(self.overlaps) > _MAX_OVERLAPS_LISTED:
                lines += [f"  and more: see {OVERLAPS_FILENAME} in the dataset directory"]
        return "\n".join(lines)


def check_dataset(
    dataset: Dataset, visitor: SampleVisitor | None = None, *, all_classes: bool = True, allow_overlap: bool = False
) -> CheckReport:
    """Validate `dataset`, decoding every file once.

    Args:
        dataset: The dataset to validate.
        visitor: Called from several threads with each valid image and its mask, to avoid a second decoding.
        all_classes: Whether it is an error for a scored class to be absent from train.
        allow_overlap: Whether every image of a held-out split may overlap another split.
    """
    class_names = dataset.scheme.names

    def read_labels(path: Path, image: ImageArray | None) -> Mask:
        return read_mask(path, dataset.scheme)

    def inspect_sample(sample: Sample) -> tuple[list[str], str | None, Array, int]:
        mask = Path(sample.mask) if sample.mask else None
        pair = read_pair(Path(sample.image), dataset.bands, mask, read_labels, dataset.directory)
        if visitor and pair.image is not None and not pair.errors:
            visitor(sample, pair.image, pair.mask)
        if pair.mask is None:
            return pair.errors, pair.fingerprint, np.zeros(len(class_names), np.int64), 0
        return pair.errors, pair.fingerprint, count_class_pixels(pair.mask, len(class_names)), pair.mask.size

    results = map_with_progress(inspect_sample, dataset.samples, "Checking")
    counts = np.array([result[2] for result in results]).reshape(-1, len(class_names))
    sizes = np.array([result[3] for result in results])
    splits = np.array([sample.split for sample in dataset.samples])
    image_counts: dict[str, int] = {split: int(((splits == split) & (sizes > 0)).sum()) for split in SPLITS}

    errors = dataset.source_errors + [error for result in results for error in result[0]]
    errors += _find_leakage_errors(dataset.samples, [result[1] for result in results])
    leaked_ids = dataset.find_leaked_ids()
    scored_splits = {sample.split for sample in dataset.samples if sample.mask and sample.id not in leaked_ids}
    errors += [
        f"every labelled image of {split} overlaps another split, so none can be scored. Import with --resplit."
        for split in SPLITS
        if image_counts[split] and split not in scored_splits and not allow_overlap
    ]
    if any(sample.mask for sample in dataset.samples):
        pixel_counts: dict[str, Array] = {split: counts[splits == split].sum(axis=0) for split in SPLITS}
        coverage_errors, notes = _check_class_coverage(dataset, pixel_counts, all_classes=all_classes)
        errors += coverage_errors
    else:
        notes = ["the dataset has no masks, so no segmentation model can be trained on it."]
    presence_counts = (counts > MIN_PRESENCE_FRACTION * sizes[:, None]).sum(axis=0)
    overlaps, leaked_fraction = _find_cross_split_overlaps(dataset)
    return CheckReport(
        image_counts=image_counts,
        unlabelled_count=sum(not sample.mask for sample in dataset.samples),
        pixel_fractions=dict(zip(class_names, (counts.sum(axis=0) / max(counts.sum(), 1)).tolist(), strict=True)),
        image_fractions=dict(
            zip(class_names, (presence_counts / max(sum(image_counts.values()), 1)).tolist(), strict=True)
        ),
        errors=errors,
        notes=notes,
        overlaps=overlaps,
        leaked_fraction=leaked_fraction,
    )


def _check_class_coverage(
    dataset: Dataset, pixel_counts: dict[str, Array], *, all_classes: bool
) -> tuple[list[str], list[str]]:
    """Return errors and notes on empty splits and absent classes. `pixel_counts` maps a split to (classes,)."""
    errors = []
    notes = []
    nonempty_splits = [split for split in SPLITS if pixel_counts[split].any()]
    for split in SPLITS:
        if split not in nonempty_splits:
            errors.append(f"{split} has no labelled pixels. Import at least three groups, with one in each split.")
    for index, class_spec in enumerate(dataset.scheme.classes):
        splits_without_class = [split for split in nonempty_splits if not pixel_counts[split][index]]
        if all_classes and class_spec.scored and splits_without_class == nonempty_splits:
            errors.append(
                f"class '{class_spec.name}' has no pixels. Correct its value or colour in the scheme, or drop it."
            )
        elif all_classes and class_spec.scored and "train" in splits_without_class:
            errors.append(
                f"class '{class_spec.name}' has no pixels in train. Move some of its images there with --splits."
            )
        elif splits_without_class:
            notes.append(f"class '{class_spec.name}' is absent from {' and '.join(splits_without_class)}.")
    return errors, notes


def _find_cross_split_overlaps(dataset: Dataset) -> tuple[list[str], float]:
    splits = {sample.id: sample.split for sample in dataset.samples}
    pairs = [pair for pair in dataset.overlaps if set(pair) <= splits.keys() and splits[pair[0]] != splits[pair[1]]]
    lines = [" and ".join(f"{name} ({splits[name]})" for name in pair) for pair in pairs]
    return lines, len(dataset.find_leaked_ids()) / max(sum(split != "train" for split in splits.values()), 1)


def _find_leakage_errors(samples: list[Sample], fingerprints: list[str | None]) -> list[str]:
    errors = [
        f"{first.image} ({first.split}) and {other.image} ({other.split}) are the same image in two splits, "
        "perhaps mirrored. Remove one, or give both one split."
        for _, first, other in _iter_cross_split_pairs(zip(fingerprints, samples, strict=True))
    ]
    # Report one error per group, because the fix is the same for all of its images.
    groups = {
        group: (first, other)
        for group, first, other in _iter_cross_split_pairs((sample.group, sample) for sample in samples)
    }
    return errors + [
        f"group '{group}' is in two splits: {first.id} ({first.split}) and {other.id} ({other.split}). "
        "Give it one split, or import with --resplit."
        for group, (first, other) in groups.items()
    ]


def _iter_cross_split_pairs(keyed_samples: Iterable[tuple[str | None, Sample]]) -> Iterable[tuple[Any, Sample, Sample]]:
    samples_by_key = defaultdict(list)
    for key, sample in keyed_samples:
        if key:
            samples_by_key[key].append(sample)
    for key, (first, *others) in samples_by_key.items():
        yield from ((key, first, other) for other in others if other.split != first.split)
