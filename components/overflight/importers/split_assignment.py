"""Assignment of images to splits that keeps earlier assignments, and drops the images that would join two splits."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from overflight.core.arrays import Array
from overflight.datasets.dataset import SPLITS, Split
from overflight.importers.split_history import SplitHistory, SplitRecord
from overflight.importers.splits import complete_splits, cut_overlap_chain, merge_groups

Pairs = Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class SplitCandidate:
    """What the assignment needs to know about one image."""

    id: str
    fingerprint: str | None
    source_split: Split | None
    group: str | None
    class_counts: Array | None
    """The pixel count of each class, or None for an unlabelled image."""
    size_px: int


def assign_splits(
    images: Sequence[SplitCandidate], overlaps: Pairs, history: SplitHistory, seed: int, *, resplit: bool = False
) -> tuple[list[SplitRecord], list[str]]:
    """Return a record for each of `images`, with its split and its final group, and notes for the user.

    An image in `history` keeps its split unless the source moves it. A new one takes the split of the nearest known
    image in its group or its chain of overlaps.

    Args:
        images: The images of this import.
        overlaps: The index pairs of the images that cover the same ground.
        history: The assignments of earlier imports.
        seed: Breaks ties between equally good assignments.
        resplit: Forget the splits in `history` that came from the source.
    """
    previous_records = [history.find_record(image.id, image.fingerprint) for image in images]
    records = _discard_overridden_records(images, previous_records, resplit=resplit)
    dropped_indices = {index for index, record in enumerate(records) if record and not record.split}
    overlaps = [pair for pair in overlaps if not dropped_indices.intersection(pair)]
    groups = [image.group or f"image:{image.id}" for image in images]
    first_indices: dict[str, int] = {}
    duplicate_pairs = [
        (first_indices.setdefault(image.fingerprint, index), index)
        for index, image in enumerate(images)
        if image.fingerprint
    ]
    previous_splits = [record.split if record else None for record in records]
    inherited_splits = _propagate_splits(previous_splits, merge_groups(groups, duplicate_pairs), overlaps)
    # Where val or test was drawn from the source's train, the source's train includes those splits.
    has_drawn_split = any(
        image.source_split == "train" and split in ("val", "test") and image.class_counts is not None
        for image, split in zip(images, previous_splits, strict=True)
    )
    open_source_splits = (None, "train") if has_drawn_split else (None,)
    fixed_splits = [
        previous_split or (inherited_split if image.source_split in open_source_splits else None)
        for image, previous_split, inherited_split in zip(images, previous_splits, inherited_splits, strict=True)
    ]
    merged_groups = merge_groups(groups, duplicate_pairs + cut_overlap_chain(overlaps, groups))
    splits = _complete_all_splits(images, fixed_splits, merged_groups, dropped_indices, seed)

    notes = []
    drawn_splits = {
        split
        for image, split in zip(images, splits, strict=True)
        if image.source_split not in (None, split) and image.class_counts is not None
    }
    if drawn_splits := drawn_splits - {None, "train"}:
        names = " or ".join(sorted(map(str, drawn_splits)))
        notes.append(f"The source has no masks for {names}, so these were drawn from train.")
    is_droppable = [
        not record and (image.source_split is None or (bool(drawn_splits) and image.source_split == "train"))
        for image, record in zip(images, records, strict=True)
    ]
    _drop_seam_images(splits, overlaps, is_droppable)
    if dropped_ids := [image.id for image, split in zip(images, splits, strict=True) if not split]:
        notes.append(f"Dropped {len(dropped_ids)} images that overlap another split, such as '{dropped_ids[0]}'.")
    if moved_count := sum(
        record.split not in (None, split) for record, split in zip(previous_records, splits, strict=True) if record
    ):
        notes.append(f"{moved_count} images changed their split, so earlier scores do not compare with new ones.")
    groups = merge_groups(groups, [pair for pair in overlaps if splits[pair[0]] and splits[pair[0]] == splits[pair[1]]])
    return [
        SplitRecord(image.id, image.fingerprint, split, image.source_split, group, image.size_px)
        for image, split, group in zip(images, splits, groups, strict=True)
    ], notes


def _discard_overridden_records(
    images: Sequence[SplitCandidate], records: Sequence[SplitRecord | None], *, resplit: bool
) -> list[SplitRecord | None]:
    """Return the `records` of `images`, with None where the source or `resplit` asks for another split."""
    source_splits = {image.source_split for image in images if image.class_counts is not None}

    def is_overridden(image: SplitCandidate, record: SplitRecord) -> bool:
        if image.source_split is None:
            return resplit and record.split is not None and record.source_split == record.split
        if record.source_split == "unknown":
            was_drawn = image.source_split == "train" and not source_splits & {None, record.split}
            return image.source_split != record.split and not was_drawn
        return image.source_split not in (record.split, record.source_split)

    return [
        None if record is None or is_overridden(image, record) else record
        for image, record in zip(images, records, strict=True)
    ]


def _propagate_splits(splits: Sequence[Split | None], groups: Sequence[str], overlaps: Pairs) -> list[Split | None]:
    """Return, for each image, the split of the nearest group that has one, by breadth-first search over `overlaps`."""
    neighbours = defaultdict(list)
    for first, second in overlaps:
        neighbours[groups[first]].append(groups[second])
        neighbours[groups[second]].append(groups[first])
    split_by_group = {group: split for group, split in zip(groups, splits, strict=True) if split}
    queue = deque(split_by_group)
    while queue:
        group = queue.popleft()
        for neighbour in neighbours[group]:
            if neighbour not in split_by_group:
                split_by_group[neighbour] = split_by_group[group]
                queue.append(neighbour)
    return [split_by_group.get(group) for group in groups]


def _complete_all_splits(
    images: Sequence[SplitCandidate],
    fixed_splits: Sequence[Split | None],
    groups: Sequence[str],
    dropped_indices: set[int],
    seed: int,
) -> list[Split | None]:
    """Return the split of each of `images`, which is None for `dropped_indices`. `fixed_splits` do not change."""
    indices = [
        index for index, image in enumerate(images) if image.class_counts is not None and index not in dropped_indices
    ]
    labelled_splits = (
        complete_splits(
            [fixed_splits[index] or images[index].source_split for index in indices],
            [groups[index] for index in indices],
            np.array([images[index].class_counts for index in indices]),
            seed,
            [bool(fixed_splits[index]) for index in indices],
        )
        if indices
        else []
    )
    split_by_index = dict(zip(indices, labelled_splits, strict=True))
    # An unlabelled image takes the split of the labelled images in its group, to prevent leakage.
    split_by_group = {groups[index]: split for index, split in split_by_index.items()}
    return [
        None
        if index in dropped_indices
        else split_by_index.get(index)
        or fixed_splits[index]
        or split_by_group.get(groups[index])
        or image.source_split
        or "train"
        for index, image in enumerate(images)
    ]


def _drop_seam_images(splits: list[Split | None], overlaps: Pairs, is_droppable: Sequence[bool]) -> None:
    """Set `splits` to None for one droppable image of each pair in `overlaps` that spans two splits.

    Training images go first, since val and test are smaller.
    """
    for split in SPLITS:
        for pair in overlaps:
            for index, other_index in (pair, pair[::-1]):
                if is_droppable[index] and splits[index] == split and splits[other_index] not in (None, split):
                    splits[index] = None
