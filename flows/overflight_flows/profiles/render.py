"""Rendering of a profile template into a dataset's initial settings, fitted to its classes and size."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from overflight.bundle.layout import STUDENT
from overflight.bundle.manifest import BundleManifest
from overflight.core.errors import InputError
from overflight.core.scheme import Scheme
from overflight.core.settings import format_inline_yaml
from overflight.datasets.dataset import load_dataset_scheme
from overflight.datasets.full_split import is_flooded
from overflight.datasets.statistics import ClassStatistics, measure_classes
from overflight.importers.importer import ImportResult
from overflight.models.settings import NetworkSettings
from overflight.ops.resize import compute_downscaled_shape
from overflight_flows.params import DatasetParams, Profile
from overflight_flows.profiles.cpu_budget import CpuBudget
from overflight_flows.profiles.fingerprint import DatasetFingerprint, select_max_side
from overflight_flows.profiles.transformer_recipe import GpuBudget, RawSettings, build_flood_augmentation
from overflight_flows.workspace import DatasetPaths

_DEFAULT_MINUTES, _DEFAULT_FLOOD_MINUTES = 30, 80
"""FloodNet's validation scores still improve with the longer budget."""
_DEFAULT_GPU_MINUTES = 5


@dataclass(frozen=True)
class BaseDataset:
    """The dataset whose members a new one reuses."""

    name: str
    max_side: int | None
    specialists: dict[str, str]
    """The class of each member to train, by the member's name."""
    views: dict[str, RawSettings]
    """The TTA views of the base's transformers, which are slow, and which other views may make less accurate."""

    @classmethod
    def from_settings(cls, paths: DatasetPaths, settings: DatasetParams, scheme: Scheme) -> Self:
        """Describe the base at `paths`, with a specialist for each class that `scheme` adds."""
        base_classes = load_dataset_scheme(paths.data).names
        if missing_classes := [name for name in base_classes if name not in scheme.names]:
            raise InputError(
                f"the members of {paths.name} predict '{missing_classes[0]}'. Add it to the scheme in --classes."
            )
        added_classes = [name for name in scheme.names if name not in base_classes]
        specialists = {f"new-class-{index}": name for index, name in enumerate(added_classes, 1)}
        transformers = [name for name, member in settings.members.items() if member.family == "vit"]
        views = {name: {"views": settings.predict.get_member_settings(name).views} for name in transformers}
        return cls(paths.name, settings.prepare.max_side, specialists, views)


@dataclass(frozen=True)
class PretrainedModel:
    """The model that is fine-tuned on a new dataset (`--start`)."""

    model: BundleManifest
    path: str
    """The path of the model's copy, relative to the workspace."""

    def build_template_context(self, scheme: Scheme, image_count: int) -> dict[str, object]:
        """Return the template variables for `image_count` training images.

        If the model has all classes of `scheme`, the learning rate is low, to limit forgetting.
        """
        settings = self.model.student.members[STUDENT].record.settings
        has_all_classes = set(scheme.names) <= set(self.model.scheme.names)
        return {
            "path": self.path,
            "frame_side": self.model.max_side,
            "network": NetworkSettings.from_record(settings).architecture,
            "steps": int(np.clip(15 * image_count, 150, 2000)) * (1 if has_all_classes else 2),
            "paste": bool(scheme.flooded_indices),
            "rate": 0.0005 if has_all_classes else 0.002,
        }


def render_section(
    profile: Profile,
    imported: ImportResult,
    base: BaseDataset | None,
    start: PretrainedModel | None,
    minutes: float | None,
    command: str,
    recipe: str | None = None,
) -> str:
    """Return the YAML section of `params.yaml` for `imported`, rendered from the template of `profile`.

    `minutes` is the time budget for training. `command` is the import command, which `about` records. `recipe` names
    published networks for the `gpu` profile: `bdci`, `floodnet` or `ginet`.
    """
    dataset = imported.dataset
    scheme = imported.dataset.scheme
    statistics = measure_classes(dataset, imported.median_shape)
    max_side = _resolve_max_side(profile, imported, statistics, base, start)
    fingerprint = DatasetFingerprint(imported, statistics, max_side)
    splits = {sample.id: sample.split for sample in dataset.samples}
    labels = [
        (sample.split, is_flooded(sample.label)) for sample in dataset.samples if is_flooded(sample.label) is not None
    ]
    question_splits = {splits[question.sample] for question in dataset.read_questions() if question.answer}

    pixel_m = imported.pixel_m
    if start and start.model.ground_resolution and not pixel_m:  # Assume the ground footprint of the model's photos.
        shape = imported.median_shape
        pixel_m = start.model.ground_resolution * max(compute_downscaled_shape(shape, max_side)) / max(shape)
    gpu_budget = GpuBudget(fingerprint, minutes or _DEFAULT_GPU_MINUTES)
    minutes = minutes or (_DEFAULT_FLOOD_MINUTES if scheme.flooded_indices else _DEFAULT_MINUTES)
    rarest = scheme.find_rarest_other_class(statistics.fractions)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True
    )
    # JSON is valid YAML, and its quoting keeps any class name a string.
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["keys"] = format_inline_yaml
    return environment.get_template(f"{profile}.jinja").render(
        about=f"{imported.about}\n\n```sh\noverflight init . --profile {profile}\n{command}\ndvc repro\n```".strip(),
        base=base,
        start=start and start.build_template_context(scheme, fingerprint.count_images("train")),
        labelled=fingerprint.count_images("train") > 0,
        has_labels=scheme.flooded_indices
        and {("train", True), ("train", False)} <= set(labels)
        and "val" in dict(labels),
        labelled_photos=sum(split == "train" for split, _ in labels),
        has_questions={"train", "val"} <= question_splits,
        max_side=max_side,
        pixel_m=pixel_m and float(f"{pixel_m:.4g}"),
        kinds=[kind for kind in ("building", "road", "water") if scheme.get_kind_indices(kind)],
        floods=bool(scheme.flooded_indices),
        rarest=None if rarest is None else scheme.names[rarest],
        fingerprint=fingerprint,
        recipe=recipe,
        # Those of the cpu and gpu profiles exceed `limits`, so they only serve to compare with the FloodNet paper.
        auxiliary_models=not start and (profile == "demo" or recipe == "floodnet"),
        flood_augmentation=build_flood_augmentation(fingerprint),
        gpu_budget=gpu_budget,
        budget=CpuBudget(fingerprint, minutes, list(base.specialists) if base else None),
    )


def _resolve_max_side(
    profile: Profile,
    imported: ImportResult,
    statistics: ClassStatistics,
    base: BaseDataset | None,
    start: PretrainedModel | None,
) -> int | None:
    if base:
        return base.max_side
    if start and imported.pixel_m and start.model.ground_resolution:
        return max(32, round(max(imported.median_shape) * imported.pixel_m / start.model.ground_resolution))
    if start:
        return start.model.max_side
    return select_max_side(imported, statistics, profile)
