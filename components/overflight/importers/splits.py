"""Seeded 70/15/15 splits that keep groups intact and put rare classes in every split."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from overflight.core.arrays import Array
from overflight.datasets.dataset import SPLITS, Split

SPLIT_FRACTIONS = np.array([0.70, 0.15, 0.15])
_MAX_GROUP_FRACTION = 0.9


def merge_groups(groups: Sequence[str], pairs: Sequence[tuple[int, int]]) -> list[str]:
    """Return each image's group after merging the `groups` of each index pair in `pairs`."""
    disjoint_set = DisjointSet(groups)
    for first, second in pairs:
        disjoint_set.merge(groups[first], groups[second])
    return [disjoint_set[group] for group in groups]


def cut_overlap_chain(overlaps: Sequence[tuple[int, int]], groups: Sequence[str]) -> list[tuple[int, int]]:
    """Return the index pairs in `overlaps` that can stay within one split. `groups` names each image's group.

    In a survey flight every photo overlaps the next, which would leave val and test empty. Such a chain is cut into
    three segments. The largest lies in the middle, so that both cuts border on train.
    """
    names, component_indices, sizes = np.unique(merge_groups(groups, overlaps), return_inverse=True, return_counts=True)
    if not overlaps or (len(names) >= len(SPLITS) and sizes.max() <= _MAX_GROUP_FRACTION * len(groups)):
        return list(overlaps)
    adjacency = csr_array((np.ones(len(overlaps)), np.transpose(overlaps)), shape=(len(groups),) * 2)
    order = reverse_cuthill_mckee(adjacency)
    chain = order[component_indices[order] == sizes.argmax()]
    segment_indices = np.zeros(len(groups), int)
    segment_indices[chain] = np.searchsorted(
        np.cumsum(SPLIT_FRACTIONS[[1, 0, 2]]), (np.arange(len(chain)) + 0.5) / len(chain)
    )
    return [pair for pair in overlaps if segment_indices[pair[0]] == segment_indices[pair[1]]]


def complete_splits(
    source_splits: Sequence[Split | None],
    groups: Sequence[str],
    class_counts: Array,
    seed: int,
    is_fixed: Sequence[bool] | None = None,
) -> list[Split]:
    """Assign a split to every labelled image.

    Source splits are kept, and an image without one takes its group's. If all images have one but val or test is empty,
    that split is drawn from train.

    Args:
        source_splits: Each image's split, or None.
        groups: Each image's group.
        class_counts: The pixel count of each class, (images, classes).
        seed: Breaks ties between equally good assignments.
        is_fixed: The images that are never drawn from train, nor are the others in their groups.
    """
    split_by_group = {group: split for group, split in zip(groups, source_splits, strict=True) if split}
    splits = [split or split_by_group.get(group) for group, split in zip(groups, source_splits, strict=True)]
    fractions = SPLIT_FRACTIONS
    if None not in splits:
        fractions = SPLIT_FRACTIONS * [split == "train" or split not in splits for split in SPLITS]
        fixed_groups = set(compress(groups, is_fixed or ()))
        splits = [
            None if split == "train" and group not in fixed_groups else split
            for split, group in zip(splits, groups, strict=True)
        ]

    # The last column counts images, so that "has any image" is met in the same way as "has a rare class".
    image_totals = np.column_stack([class_counts, np.ones(len(class_counts), np.int64)])
    split_totals = np.zeros((len(SPLITS), image_totals.shape[1]), np.int64)
    unassigned_totals: dict[str, Array] = defaultdict(lambda: np.zeros(image_totals.shape[1], np.int64))
    for split, group, image_total in zip(splits, groups, image_totals, strict=True):
        if split:
            split_totals[SPLITS.index(split)] += image_total
        else:
            unassigned_totals[group] += image_total
    group_names = sorted(unassigned_totals)
    open_indices = np.flatnonzero(fractions)
    group_totals = np.array([unassigned_totals[name] for name in group_names]).reshape(-1, image_totals.shape[1])
    assignments = _assign_groups(
        group_totals, split_totals[open_indices], fractions[open_indices] / fractions.sum(), seed
    )
    assigned_splits = {name: SPLITS[open_indices[index]] for name, index in zip(group_names, assignments, strict=True)}
    return [split or assigned_splits[group] for split, group in zip(splits, groups, strict=True)]


def _assign_groups(group_totals: Array, split_totals: Array, fractions: Array, seed: int) -> Array:
    """Return a split index for each group. Groups are assigned greedily, those with the rarest class first.

    Args:
        group_totals: The pixel count of each class, then the image count, (groups, classes + 1).
        split_totals: The same for what is already assigned, (splits, classes + 1). Train is first. Updated in place.
        fractions: The target fraction of the images for each split.
        seed: Shuffles groups of equal rank.
    """
    has_class = group_totals > 0
    remaining_counts = has_class.sum(axis=0)
    rarest_classes = np.where(has_class, remaining_counts, len(group_totals) + 1).argmin(axis=1)
    # A group with two equally rare classes suits fewer splits, so it is assigned before those with one.
    rarest_class_counts = (has_class & (remaining_counts == remaining_counts[rarest_classes, None])).sum(axis=1)
    order = np.lexsort(
        (
            np.random.default_rng(seed).random(len(group_totals)),
            -group_totals[:, -1],
            -rarest_class_counts,
            remaining_counts[rarest_classes],
        )
    )
    capacities = np.ceil(fractions * (group_totals[:, -1].sum() + split_totals[:, -1].sum()))
    assignments = np.zeros(len(group_totals), int)
    for index in order:
        group_total = group_totals[index]
        rare_class = rarest_classes[index]
        is_missing = (split_totals == 0) & has_class[index]
        # A class that too few later groups contain must go to a split that lacks it, with priority for train.
        urgency = (is_missing & (remaining_counts <= is_missing.sum(axis=0))).sum(axis=1)
        urgency[0] *= group_totals.shape[1] + 1
        overflow = np.maximum(split_totals[:, -1] + group_total[-1] - capacities, 0) / fractions
        fill_ratio = (split_totals[:, rare_class] + group_total[rare_class] / 2) / fractions
        assignments[index] = np.lexsort((fill_ratio, -is_missing.sum(axis=1), overflow, -urgency))[0]
        split_totals[assignments[index]] += group_total
        remaining_counts -= has_class[index]
    return assignments
