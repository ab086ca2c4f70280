"""Grouped cross-validation over train and val. The test split is not used."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from overflight.core.arrays import Array
from overflight.core.errors import InputError
from overflight.core.settings import Settings
from overflight.datasets.prepared import PreparedSplit, Subset


class CrossValidationSettings(Settings):
    """Grouped cross-validation of one member over the training and validation sets, for the label audit."""

    member: str
    """The multi-class member whose settings each fold is trained with."""
    folds: int = Field(default=3, ge=2, le=20)
    """The number of folds. Each takes as long to train as the member."""


class Fold(BaseModel):
    """The fold with index `number`, of `count` folds of train and val. A group is never divided between folds."""

    prepared: Path
    number: int
    count: int
    seed: int

    def load_splits(self) -> tuple[Subset, Subset]:
        """Return the training images, from all other folds, and the held-out images of this fold."""
        splits = [PreparedSplit(self.prepared / split) for split in ("train", "val")]
        fold_indices = assign_folds([sample["group"] for sample in Subset(splits).samples], self.count, self.seed)
        train_indices, held_out_indices = (
            np.flatnonzero(selection_mask).tolist()
            for selection_mask in (fold_indices != self.number, fold_indices == self.number)
        )
        return Subset(splits, train_indices), Subset(splits, held_out_indices)


def assign_folds(groups: list[str], fold_count: int, seed: int) -> Array:
    """Return each image's fold index, from 0 to `fold_count` - 1. `groups` names each image's group.

    Groups are assigned in order of decreasing size, each to the fold with the fewest images. `seed` breaks ties.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(group_sizes) < fold_count:
        raise InputError(
            f"train and val have {len(group_sizes)} groups, too few for {fold_count} folds. Lower 'folds'."
        )
    shuffled = np.random.default_rng(seed).permutation(len(group_sizes))
    fold_by_group = np.zeros(len(group_sizes), int)
    fold_sizes = np.zeros(fold_count, int)
    for group in shuffled[np.argsort(-group_sizes[shuffled], kind="stable")]:
        fold_by_group[group] = fold_sizes.argmin()
        fold_sizes[fold_by_group[group]] += group_sizes[group]
    return np.asarray(fold_by_group[group_indices])
