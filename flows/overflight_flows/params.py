"""The schema of `params.yaml`, and validation across its sections and against each dataset's class scheme."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from overflight.bundle.layout import STUDENT
from overflight.calibration.search import SelectSettings
from overflight.core.class_map import ClassMap
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.core.settings import Settings, read_yaml, validate_model
from overflight.core.user_code import find_source_files
from overflight.datasets.auxiliary import AuxiliarySettings
from overflight.datasets.dataset import HEADER_FILENAME, load_dataset_scheme
from overflight.datasets.folds import CrossValidationSettings
from overflight.datasets.prepare import PrepareSettings
from overflight.evaluation.promotion import PromoteSettings
from overflight.inference.settings import REST, FuseSettings, PredictSettings
from overflight.models.settings import ClassifierSettings, CostLimits, EncoderSettings, VQASettings
from overflight.postprocessing.settings import RepairSettings
from overflight.training.settings import MemberSettings, ResampleSettings, StudentSettings
from overflight.vqa.grounded import GROUNDED
from overflight_flows.workspace import Workspace

Profile = Literal["demo", "cpu", "gpu"]


def validate_name(name: str) -> str:
    """Return `name` if it is safe as a directory name, a command argument and a DVC stage name."""
    has_safe_characters = name.isascii() and name.replace("-", "").replace("_", "").isalnum()
    if not (has_safe_characters and name[0].isalpha() and len(name) <= 64) or name.lower() in ("true", "false", "null"):
        raise InputError(
            f"'{name}' is not allowed as a name. Begin with a letter; use up to 64 of A-Z, a-z, 0-9, - and _"
        )
    return name


Name = Annotated[str, AfterValidator(validate_name)]


class DatasetParams(Settings):
    """One dataset's sections. DVC tracks each by its key, so a trained dataset needs all of them, even if `{}`."""

    about: str | None
    """A description of the data and its licence, for the model's card."""
    base: Name | None = None
    """Another dataset whose trained members vote in this dataset's ensemble, without retraining."""
    extra: dict[Name, AuxiliarySettings] = Field(default_factory=dict)
    """Auxiliary datasets on which this dataset's networks are also trained and scored, by name."""
    prepare: PrepareSettings
    """The working resolution and the tile size."""
    resample: ResampleSettings
    """Sampling and augmentation. A member's own `resample` overrides single keys."""
    members: dict[Name, MemberSettings]
    """The networks of the ensemble, by name."""
    predict: PredictSettings
    """Test-time augmentation of the members."""
    select: SelectSettings
    """The objective of the search on the validation set."""
    fuse: FuseSettings
    """How the members vote. A key that is absent or `auto` is selected on the validation set."""
    repair: RepairSettings
    """Post-processing of roads and water. A key that is absent or `auto` is selected on the validation set."""
    student: StudentSettings
    """The single network that is distilled from the ensemble, and that `map` uses."""
    classifiers: dict[Name, ClassifierSettings]
    """Networks that classify a whole photo as flooded or not, by name."""
    features: EncoderSettings
    """The image encoder that all VQA models share."""
    answerers: dict[Name, VQASettings]
    """VQA models, by name."""
    limits: CostLimits
    """The maximum size and compute cost of a classifier or a VQA model that is included in the bundle."""
    promote: PromoteSettings
    """When a new version becomes the champion."""
    cross_validation: CrossValidationSettings | None = None
    """Adds the stages of cross-validation and of the label audit."""

    @property
    def networks(self) -> dict[str, MemberSettings]:
        """The settings of the members and the student, by key path in the section."""
        return {f"members.{key}": member for key, member in self.members.items()} | {STUDENT: self.student}

    @model_validator(mode="before")
    @classmethod
    def _fill_untrained_sections(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("members") == {} and not value.get("base"):
            return {
                key: {} for key in cls.model_fields if key not in ("about", "base", "prepare", "cross_validation")
            } | value
        return value


class Params(Settings):
    """The contents of `params.yaml`."""

    format: int = Field(ge=1, le=1)
    """The version of this file's format."""
    profile: Profile
    """The profile that provides the initial settings of an imported dataset."""
    seed: int = Field(ge=0, lt=2**31, strict=True)
    """The seed of all random number generators. The same seed gives the same scores on the same processor."""
    datasets: dict[Name, DatasetParams]
    """One section for each imported dataset, under its name."""
    custom: Any = None
    """Any values, for the parameters of your own DVC stages."""

    @property
    def base_candidates(self) -> list[str]:
        return [name for name, dataset in self.datasets.items() if dataset.members and not dataset.base]

    def has_stages(self, name: str) -> bool:
        """Return True if dataset `name` has members, or is an auxiliary dataset of one that has."""
        return bool(self.get_ensemble_members(name)) or any(
            name in dataset.extra and self.get_ensemble_members(key) for key, dataset in self.datasets.items()
        )

    def get_ensemble_members(self, name: str) -> dict[str, MemberSettings]:
        """Return the settings of the members of dataset `name` and of its base, by member name."""
        dataset = self.datasets[name]
        return (self.datasets[dataset.base].members if dataset.base in self.datasets else {}) | dataset.members


def load_params(workspace: Workspace) -> Params:
    """Read and validate `params.yaml` of `workspace`. One `InputError` lists all errors."""
    return validate_params(read_yaml(workspace.params_file), workspace)


def validate_params(content: Any, workspace: Workspace, new_schemes: dict[str, Scheme] | None = None) -> Params:
    """Validate the parsed YAML `content`. `new_schemes` override the schemes of datasets that are being replaced."""
    path = workspace.params_file
    params = validate_model(Params, content, path)
    schemes = {
        name: load_dataset_scheme(directory)
        for name in params.datasets
        if ((directory := workspace.get_dataset_paths(name).data) / HEADER_FILENAME).exists()
    } | (new_schemes or {})
    errors = []
    for name in params.datasets:
        dataset_errors = [
            *_find_member_errors(params, name),
            *_find_user_code_errors(params.datasets[name], workspace),
            *_find_base_errors(params, name, schemes),
            *_find_auxiliary_errors(params, name, schemes),
        ]
        if name in schemes:
            dataset_errors += _find_class_errors(params, name, schemes[name])
        errors += [f"\n  datasets.{name}.{error}" for error in dataset_errors]
    if errors:
        raise InputError(f"{path} has invalid settings:{''.join(errors)}")
    return params


def _find_member_errors(params: Params, name: str) -> Iterator[str]:
    dataset = params.datasets[name]
    ensemble_members = params.get_ensemble_members(name)
    specialties = {specialty: None for member in ensemble_members.values() if (specialty := member.specialty_name)}
    if ensemble_members and all(member.specialty for member in ensemble_members.values()):
        yield "members: all are specialists; add one without 'class'"
    for section, names, reserved_name in (
        ("members", dataset.members, STUDENT),
        ("answerers", dataset.answerers, GROUNDED),
    ):
        if reserved_name in names:
            yield f"{section}.{reserved_name}: this name is reserved; rename it"
    for key, member in dataset.members.items():
        if member.start and Path(member.start).parts[0] in ("models", "work"):
            yield f"members.{key}.start: the pipeline overwrites {member.start}; copy it with `overflight slim` first"
    multi_class = [key for key, member in dataset.members.items() if not member.specialty]
    if dataset.cross_validation and dataset.cross_validation.member not in multi_class:
        yield f"cross_validation.member: not a multi-class member of this dataset. Allowed: {', '.join(multi_class)}"
    for key_path, referenced_names, valid_names in (
        ("predict.members", dataset.predict.members, ensemble_members),
        ("fuse.weights", dataset.fuse.weights, ensemble_members),
        ("fuse.thresholds", dataset.fuse.thresholds, specialties),
    ):
        for key in referenced_names.keys() - valid_names:
            yield f"{key_path}.{key}: unknown name; remove it. Allowed: {', '.join(sorted(valid_names))}"


def _find_user_code_errors(dataset: DatasetParams, workspace: Workspace) -> Iterator[str]:
    for key, member in dataset.networks.items():
        for path in member.import_paths:
            try:
                find_source_files(path, workspace.root)
            except InputError as error:
                yield f"{key}: {error}"


def _find_base_errors(params: Params, name: str, schemes: dict[str, Scheme]) -> Iterator[str]:
    dataset = params.datasets[name]
    if dataset.base is None:
        return
    allowed = params.base_candidates
    if dataset.base not in allowed:
        yield f"base: '{dataset.base}' must be a dataset with members and without a base; allowed: {', '.join(allowed)}"
        return
    base = params.datasets[dataset.base]
    for duplicate_name in base.members.keys() & dataset.members:
        yield f"members.{duplicate_name}: {dataset.base} has a member of this name too; rename it"
    if base.prepare.max_side != dataset.prepare.max_side:
        yield f"prepare.max_side: the members of {dataset.base} need {base.prepare.max_side or 'null'}"
    if name in schemes and dataset.base in schemes:
        for missing_class in set(schemes[dataset.base].names) - set(schemes[name].names):
            yield (
                f"base: its members predict '{missing_class}', which "
                "this dataset's scheme lacks; import it with that class"
            )


def _find_auxiliary_errors(params: Params, name: str, schemes: dict[str, Scheme]) -> Iterator[str]:
    dataset = params.datasets[name]
    if sum(auxiliary.share for auxiliary in dataset.extra.values()) >= 1:
        yield "extra: the sum of the 'share' values must be below 1; reduce them"
    for key, auxiliary in dataset.extra.items():
        if key == name or key not in params.datasets:
            yield f"extra.{key}: no other dataset has this name; import it, or remove the entry"
        elif name in schemes and key in schemes:
            try:
                ClassMap.from_schemes(schemes[key], schemes[name], auxiliary.water)
            except InputError as error:
                yield f"extra.{key}: {error}"


def _find_class_errors(params: Params, name: str, scheme: Scheme) -> Iterator[str]:
    dataset = params.datasets[name]
    class_references: dict[str, Any] = {"resample.classes": dataset.resample.classes}
    if dataset.classifiers and not scheme.flooded_indices:
        yield "classifiers: the scheme has no flooded class, so nothing would use them; remove them"
    for key, member in dataset.networks.items():
        class_references[f"{key}.class"] = member.specialty
        class_references[f"{key}.resample.classes"] = member.resample.classes
        class_references[f"{key}.tiles.classes"] = member.tiles and member.tiles.classes
        class_references[f"{key}.class_weights"] = isinstance(member.class_weights, dict) and member.class_weights
    for key, weights in dataset.fuse.weights.items():
        class_references[f"fuse.weights.{key}"] = isinstance(weights, dict) and weights.keys() - {REST}
    is_valid = True
    for key_path, names in class_references.items():
        try:
            scheme.resolve_class_names(*names or ())
        except InputError as error:
            is_valid = False
            yield f"{key_path}: {error}"
    multi_class_members = [key for key, member in params.get_ensemble_members(name).items() if not member.specialty]
    if (
        is_valid
        and multi_class_members
        and not any(dataset.fuse.get_class_weights(key, scheme).any() for key in multi_class_members)
    ):
        yield "fuse.weights: no multi-class member has any weight; set at least one weight above 0"
