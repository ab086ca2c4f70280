"""The paths of a workspace and of its datasets."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from overflight.core.errors import InputError
from overflight.core.files import hash_values
from overflight.core.settings import ModelT, read_yaml, validate_model

STATE_DIRECTORY = ".overflight"


@dataclass(frozen=True)
class Workspace:
    """A git and DVC repository with Overflight's `params.yaml`."""

    root: Path

    @classmethod
    def find_optional(cls) -> Self | None:
        """Return the workspace that contains the working directory, or None."""
        for directory in (Path.cwd(), *Path.cwd().parents):
            if (directory / "params.yaml").is_file() and (directory / ".dvc").is_dir():
                return cls(Path(os.path.relpath(directory)))
        return None

    @classmethod
    def find(cls) -> Self:
        """Return the workspace that contains the working directory, or raise `InputError`."""
        if workspace := cls.find_optional():
            return workspace
        raise InputError(
            f"{Path.cwd()} is not in a workspace. Change to one, or create one with `overflight init DIR`."
        )

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @property
    def plan(self) -> Path:
        return self.root / "work" / "plan"

    def get_fingerprint_path(self, stage: str) -> Path:
        """Return the path of the version file of `stage`. The dot prevents a collision with a dataset name."""
        return self.plan / f"{stage}.version"

    @property
    def state(self) -> Path:
        """The directory of databases and checkpoints. Under `dvc exp run --temp`, that of the original, DVC_ROOT."""
        root = self.root.resolve()
        original = Path(os.environ.get("DVC_ROOT", self.root)).resolve()
        return (original if root.is_relative_to(original / ".dvc") else root) / STATE_DIRECTORY

    @cached_property
    def params(self) -> Any:
        """The parsed `params.yaml`, unvalidated and without defaults. The stage `plan` validates it."""
        return read_yaml(self.params_file)

    def get_dataset_paths(self, name: str) -> "DatasetPaths":
        """Return the paths of dataset `name`."""
        return DatasetPaths(self, name)


@dataclass(frozen=True)
class DatasetPaths:
    """The files and settings of one dataset."""

    workspace: Workspace
    name: str

    def load_section(self, model: type[ModelT], *keys: str) -> ModelT:
        """Return the dataset's settings at the key path `keys`, validated as `model`."""
        return validate_model(model, self.get_raw_value(*keys), self.workspace.params_file)

    def get_raw_value(self, *keys: str) -> Any:
        """Return the dataset's settings at the key path `keys`, unvalidated and without defaults."""
        value = self.workspace.params
        key_path = ("datasets", self.name, *keys)
        for key in key_path:
            if not isinstance(value, dict) or key not in value:
                raise InputError(f"{self.workspace.params_file} has no {'.'.join(key_path)}. Add it.")
            value = value[key]
        return value

    @property
    def seed(self) -> int:
        return int(self.workspace.params["seed"])

    def derive_seed(self, network_name: str) -> int:
        """Return a seed derived from the workspace's seed and `network_name`."""
        return int(hash_values(self.seed, network_name)[:7], 16)

    @property
    def base(self) -> "DatasetPaths | None":
        """The dataset whose members this one reuses."""
        name = self.get_raw_value().get("base")
        return self.workspace.get_dataset_paths(name) if name else None

    @property
    def member_directories(self) -> dict[str, Path]:
        """The directory of each ensemble member, by name: first the base's, then this dataset's."""
        datasets = [self.base, self] if self.base else [self]
        return {
            name: dataset.members / name for dataset in datasets for name in sorted(dataset.get_raw_value("members"))
        }

    def get_model_directories(self, section: str) -> dict[str, Path]:
        """Return the directory of each model in `section` (`classifiers` or `answerers`), by name."""
        return {name: self.work / section / name for name in self.get_raw_value(section)}

    @property
    def data(self) -> Path:
        return self.workspace.root / "data" / self.name

    @property
    def work(self) -> Path:
        return self.workspace.root / "work" / "sets" / self.name

    @property
    def prepared(self) -> Path:
        return self.work / "prepared"

    @property
    def class_locations(self) -> Path:
        return self.work / "anchors.npy"

    @property
    def crop_preview(self) -> Path:
        return self.work / "crops.jpg"

    @property
    def members(self) -> Path:
        return self.work / "members"

    @property
    def val_predictions(self) -> Path:
        return self.work / "val_predictions"

    @property
    def fusion(self) -> Path:
        return self.work / "fusion.json"

    @property
    def fusion_settings(self) -> Path:
        """The settings of `fusion` without the search steps, so that a search with the same result retrains nothing."""
        return self.work / "vote.json"

    @property
    def folds(self) -> Path:
        return self.work / "folds"

    @property
    def fold_reports(self) -> Path:
        return self.workspace.root / "reports" / f"{self.name}.folds"

    @property
    def val_metrics(self) -> Path:
        """The student's scores from `tune`, by which a sweep compares settings without scoring test."""
        return self.workspace.root / "reports" / f"{self.name}.val.json"

    @property
    def resolved_settings(self) -> Path:
        """Every setting with its default filled in, as `plan` writes them for MLflow."""
        return self.workspace.plan / self.name / "settings.json"

    @property
    def registration_marker(self) -> Path:
        """An output of `plan` that `register` depends on, and rewrites in a DVC experiment so that both run again."""
        return self.workspace.plan / self.name / "registration"

    @property
    def scratch(self) -> Path:
        """Checkpoints and cached predictions, which are deleted when a run of the dataset ends."""
        return self.workspace.state / "scratch" / self.name

    @property
    def token_cache(self) -> Path:
        return self.scratch / "tokens"

    @property
    def repair(self) -> Path:
        return self.work / "repair.json"

    @property
    def student(self) -> Path:
        return self.work / "student"

    @property
    def student_spec(self) -> Path:
        return self.work / "student.json"

    @property
    def classifiers(self) -> Path:
        return self.work / "classifiers"

    @property
    def features(self) -> Path:
        return self.work / "features"

    @property
    def answerers(self) -> Path:
        return self.work / "answerers"

    @property
    def calibration(self) -> Path:
        return self.work / "calibration"

    @property
    def bundle(self) -> Path:
        return self.workspace.root / "models" / self.name

    @property
    def reports(self) -> Path:
        return self.workspace.root / "reports" / self.name
