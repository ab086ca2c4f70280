"""Auxiliary datasets, labelled in other schemes, on which a model is also trained and validated."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field

from overflight.core.class_map import ClassMap, WaterType
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import read_json
from overflight.core.scheme import Scheme
from overflight.core.settings import Settings
from overflight.datasets.prepared import RESOLUTION_FILENAME, PreparedSplit

_MAX_VAL_PIXELS = 8_000_000
_MAX_ZOOM = 2


class AuxiliarySettings(Settings):
    """The settings of one auxiliary dataset: an entry of `extra`."""

    share: float = Field(default=0.15, gt=0, lt=1)
    """The dataset's fraction of the training crops, and its weight in every selection on the validation set."""
    water: WaterType = "flood"
    """The water that the dataset may show: `flood`, `permanent` if nothing in it is flooded, or `none`."""
    oblique: bool = False
    """Whether the photos are oblique rather than nadir. Most crops then stay upright."""


class AuxiliaryDataset(BaseModel):
    """A dataset in the directory `prepared`, used to train a model whose scheme is `target`."""

    name: str
    prepared: Path
    settings: AuxiliarySettings
    target: Scheme

    def load_split(self, name: str) -> PreparedSplit:
        """Return the labelled images of the split `name`: train, val or test."""
        return PreparedSplit(self.prepared / name)

    @cached_property
    def val(self) -> PreparedSplit:
        return self.load_split("val")

    @property
    def val_indices(self) -> list[int]:
        """The indices of the evenly spaced validation images that are used for model selection."""
        return self.val.select_by_pixel_budget(_MAX_VAL_PIXELS)

    def compute_zoom(self, primary_split: PreparedSplit) -> float:
        """Return the factor, from 1 to 2, that enlarges this dataset to the resolution of `primary_split`."""
        pixel_m, primary_pixel_m = (
            read_json(directory / RESOLUTION_FILENAME) for directory in (self.prepared, primary_split.directory.parent)
        )
        return min(max(round(pixel_m / primary_pixel_m, 1), 1), _MAX_ZOOM) if pixel_m and primary_pixel_m else 1

    @cached_property
    def class_map(self) -> ClassMap:
        with prefix_input_errors(f"extra.{self.name}"):
            return ClassMap.from_schemes(self.load_split("train").scheme, self.target, self.settings.water)


def compute_primary_fraction(auxiliary_datasets: Sequence[AuxiliaryDataset]) -> float:
    """Return the fraction of the crops, and the validation weight, that `auxiliary_datasets` leave."""
    return 1 - sum(dataset.settings.share for dataset in auxiliary_datasets)


def check_compatibility(prepared_directory: Path, auxiliary_datasets: list[AuxiliaryDataset]) -> None:
    """Raise `InputError` if the datasets differ in bands, or if a training image is in any val or test split.

    The datasets are `auxiliary_datasets` and the primary one in `prepared_directory`.
    """
    directories = [prepared_directory, *(dataset.prepared for dataset in auxiliary_datasets)]
    train_splits = [PreparedSplit(directory / "train") for directory in directories]
    for dataset, train in zip(auxiliary_datasets, train_splits[1:], strict=True):
        if (train.bands.count, train.bands.dtype) != (train_splits[0].bands.count, train_splits[0].bands.dtype):
            raise InputError(
                f"extra.{dataset.name} has {train.bands}, but the primary dataset has {train_splits[0].bands}. "
                "Remove it from `extra`."
            )
    train_ids_by_fingerprint = {
        sample["fingerprint"]: sample["id"] for train in train_splits for sample in train.samples
    }
    for directory in directories:
        for split in ("val", "test"):
            for sample in PreparedSplit(directory / split).samples:
                if sample["fingerprint"] and sample["fingerprint"] in train_ids_by_fingerprint:
                    raise InputError(
                        f"{sample['id']}, in {split} of {directory.parent.name}, is the same image as "
                        f"{train_ids_by_fingerprint[sample['fingerprint']]} in another dataset's train split. "
                        "Exclude one, and import again."
                    )
