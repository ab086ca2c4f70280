"""Grouping of overlapping images, and removal of the images that a compared model was trained on."""

from collections.abc import Mapping
from dataclasses import replace

from overflight.bundle.bundle import Bundle
from overflight.core.arrays import ImageArray
from overflight.core.errors import InputError
from overflight.core.progress import map_with_progress
from overflight.data.images import read_image
from overflight.data.read_options import ReadOptions
from overflight.datasets.pairs import compute_fingerprint
from overflight.datasets.training_images import FINGERPRINT_LENGTH, read_training_fingerprints
from overflight.evaluation.labelled_directory import LabelledImage
from overflight.importers.overlap_search import OverlapFeatures, find_overlaps
from overflight.importers.overlaps import MATCHING_SIZE_PX
from overflight.importers.splits import merge_groups


def select_independent_images(
    samples: list[LabelledImage], bundles: Mapping[str, Bundle], options: ReadOptions, *, has_groups: bool
) -> tuple[list[LabelledImage], list[str]]:
    """Return the `samples` that neither are nor overlap a training image of `bundles`, and notes for the user.

    Unless the user supplied groups (`has_groups`), images that overlap get one group.

    Raises:
        InputError: There are several `bundles`, and no image remains to compare them on.
    """
    overlaps = _find_sample_overlaps(samples, next(iter(bundles.values())), options)
    notes = []
    if not has_groups:
        groups = merge_groups([sample.group for sample in samples], overlaps)
        samples = [replace(sample, group=group) for sample, group in zip(samples, groups, strict=True)]
        notes.append(
            f"Found {len(set(groups))} groups of overlapping images. If images adjoin without overlap, the intervals "
            "are too narrow: pass their groups with --groups."
        )
    trained_indices = {name: _find_training_images(samples, bundle) for name, bundle in bundles.items()}
    names = " or ".join(name for name, indices in trained_indices.items() if indices)
    seen_indices = set().union(*trained_indices.values())
    seen_indices |= {index for pair in overlaps if seen_indices.intersection(pair) for index in pair}
    if len(seen_indices) < len(samples):
        if seen_indices:
            notes.append(f"Left out {len(seen_indices)} images that {names} was trained on, or that overlap those.")
        return [sample for index, sample in enumerate(samples) if index not in seen_indices], notes
    if len(bundles) > 1:
        raise InputError(
            f"{names} was trained on all {len(samples)} images, or on images that overlap them, so the models cannot "
            "be compared on these. Pass images of another area, such as the test set."
        )
    return samples, [*notes, f"{names} was trained on these images, so its scores say nothing about new imagery."]


def _find_sample_overlaps(samples: list[LabelledImage], bundle: Bundle, options: ReadOptions) -> list[tuple[int, int]]:
    """Return the index pairs of the `samples` that overlap. They are read with the bands of `bundle`."""

    def read_pixels(sample: LabelledImage) -> ImageArray:
        return read_image(sample.image, bundle.manifest.bands, MATCHING_SIZE_PX, options).pixels

    def extract_features(sample: LabelledImage) -> OverlapFeatures | None:
        try:
            return OverlapFeatures.from_image(sample.image, read_pixels(sample), len(samples))
        except InputError:  # Scoring reports an unreadable image.
            return None

    all_features = map_with_progress(extract_features, samples, "Looking for groups")
    features = {index: image_features for index, image_features in enumerate(all_features) if image_features}
    indices = list(features)
    pairs = find_overlaps([*features.values()], lambda index: read_pixels(samples[indices[index]]), len(samples))
    return [(indices[first], indices[second]) for first, second in pairs]


def _find_training_images(samples: list[LabelledImage], bundle: Bundle) -> set[int]:
    """Return the indices of the `samples` whose pixels, in any orientation, `bundle` was trained on."""
    if not (fingerprints := read_training_fingerprints(bundle.directory)):
        return set()

    def is_training_image(sample: LabelledImage) -> bool:
        try:
            # A dataset of small tiles, or an auxiliary one, is not reduced to the model's `max_side`.
            sizes = bundle.manifest.max_side, None
            images = (read_image(sample.image, bundle.manifest.bands, max_side) for max_side in dict.fromkeys(sizes))
            return any(
                (compute_fingerprint(image.pixels) or "")[:FINGERPRINT_LENGTH] in fingerprints for image in images
            )
        except InputError:
            return False

    matches = map_with_progress(is_training_image, samples, "Looking for training images")
    return {index for index, is_match in enumerate(matches) if is_match}
