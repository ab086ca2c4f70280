"""Dataset import into a workspace: files, DVC tracking, settings, stages and the checks of `--replace`."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod
from pathlib import Path

from overflight.bundle.build import write_slim_bundle
from overflight.bundle.bundle import Bundle
from overflight.bundle.manifest import read_manifest
from overflight.core.class_map import ClassMap, WaterType
from overflight.core.errors import InputError, format_truncated_list, prefix_input_errors
from overflight.core.files import acquire_lock, remove_temporary_paths, write_text
from overflight.core.output_manifest import OutputConflictError
from overflight.core.scheme import Scheme, load_scheme
from overflight.datasets.dataset import HEADER_FILENAME, SPLITS, load_dataset
from overflight.demo.scenes import write_bdci, write_floodnet
from overflight.importers.convert import LabelCompleter
from overflight.importers.formats.base import Source
from overflight.importers.formats.registry import SourceReader, load_importers
from overflight.importers.importer import ImportOptions, ImportResult, import_dataset
from overflight.ops.resize import compute_downscaled_shape
from overflight.training.label_completion import LabelCompletion, is_partial_scheme
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.params import Params, load_params, validate_name, validate_params
from overflight_flows.profiles.render import BaseDataset, PretrainedModel, render_section
from overflight_flows.setup.auxiliary_dataset import PrimaryDataset
from overflight_flows.setup.edit_params import add_label_groups, add_section
from overflight_flows.setup.shell import run_dvc
from overflight_flows.workspace import Workspace

_MAX_LISTED_ERRORS = 5


def _check_dataset_unmodified(workspace: Workspace, name: str) -> None:
    """Raise an error if dataset `name` has files that were modified or added since its import."""
    from dvc.repo import Repo  # It takes a second to import, and only --replace needs it.

    with Repo(str(workspace.root)) as repo:
        status = repo.data_status(
            targets=[str(workspace.get_dataset_paths(name).data.absolute())], granular=True, untracked_files="all"
        )
    changed_paths = [
        *status["uncommitted"].get("modified", ()),
        *status["uncommitted"].get("added", ()),
        *status["untracked"],
    ]
    if files := [workspace.root / path for path in sorted(changed_paths) if (workspace.root / path).is_file()]:
        raise OutputConflictError(files)


def _check_no_samples_lost(dataset_directory: Path, imported: ImportResult) -> None:
    """Raise `InputError` if `imported` has source errors and lacks labelled images of `dataset_directory`."""
    old_ids, new_ids = (
        {sample.id for sample in dataset.samples if sample.mask}
        for dataset in (load_dataset(dataset_directory), imported.dataset)
    )
    if (errors := imported.dataset.source_errors) and (lost_ids := old_ids - new_ids):
        raise InputError(
            f"{dataset_directory} was not replaced: "
            f"{len(lost_ids)} of its {len(old_ids)} labelled images would be lost. Check --classes "
            "and the source, or accept the loss with --skip-faulty. The errors are:\n  "
            + format_truncated_list(errors, _MAX_LISTED_ERRORS, "\n  ")
        )


log = logging.getLogger(__name__)

_DEMO_DATASETS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "flood": ("floodnet", write_floodnet),
    "land": ("bdci", write_bdci),
}
_PENDING_DIRECTORY = "importing"
"""Holds a marker file for each dataset that is written, but not yet added to DVC and `params.yaml`."""
_DEMO_NOTE = "this workspace trains tiny demo networks. For real imagery, create one with `init DIR --profile cpu`."


@dataclass(frozen=True)
class ImportRequest:
    """The arguments of `overflight import`."""

    name: str
    reader: SourceReader
    source: Path
    scheme: Scheme
    split_table: Path | None = None
    resplit: bool = False
    skip_faulty: bool = False
    replace: bool = False
    base: str | None = None
    start: Path | None = None
    """The directory of a bundle to fine-tune."""
    minutes: float | None = None
    recipe: str | None = None
    extra_for: str | None = None
    """The primary dataset, whose model is also trained on this dataset."""
    water: WaterType | None = None
    command: str = "overflight demo"


def add_dataset(workspace: Workspace, request: ImportRequest) -> str:
    """Import the dataset of `request` into `workspace` and return a summary. A rerun completes a killed import."""
    with acquire_lock(
        workspace.state / "import.lock", "another import is running in this workspace. Wait for it to end."
    ):
        remove_temporary_paths((workspace.root / "data").glob(".partial-*"))
        return _run_import(workspace, request)


def _run_import(workspace: Workspace, request: ImportRequest) -> str:
    params = load_params(workspace)
    name = validate_name(request.name)
    dataset_directory = workspace.get_dataset_paths(name).data
    pending_marker = workspace.state / _PENDING_DIRECTORY / name
    _check_destination(dataset_directory, request, resuming=pending_marker.exists())
    if dataset_directory.exists() and not pending_marker.exists():
        _check_dataset_unmodified(workspace, name)
    is_missing_history = not dataset_directory.exists() and dataset_directory.with_name(f"{name}.dvc").exists()
    base = _find_base(workspace, params, request)
    if (request.start or request.minutes or request.recipe) and name in params.datasets and not pending_marker.exists():
        raise InputError(f"{workspace.params_file} already has settings for {name}. Edit them, or pass another --name.")
    if request.minutes and (
        params.profile == "demo" or request.start or request.recipe or (base and params.profile == "gpu")
    ):
        raise InputError("--minutes applies only to a profile's default networks. Omit it, and edit 'steps' instead.")
    if request.recipe and (params.profile != "gpu" or request.start or base or request.extra_for):
        raise InputError("--recipe requires the gpu profile, and excludes --start, --base and --for. Omit it.")
    start_manifest = read_manifest(request.start) if request.start else None
    bands = (
        start_manifest.bands
        if start_manifest
        else load_dataset(workspace.get_dataset_paths(base.name).data).bands
        if base
        else None
    )
    primary_dataset = (
        PrimaryDataset.from_params(workspace, params, request.extra_for, request.scheme, request.water)
        if request.extra_for
        else None
    )
    options = ImportOptions(
        request.split_table,
        request.resplit,
        params.seed,
        request.skip_faulty,
        primary_dataset.bands if primary_dataset else bands,
        primary_dataset.working_m if primary_dataset else None,
        _create_label_completion(request),
    )

    def validate_import(imported: ImportResult) -> None:
        if dataset_directory.exists():
            _check_no_samples_lost(dataset_directory, imported)
        if name in params.datasets:
            with prefix_input_errors(
                f"{dataset_directory} was not replaced, since its settings do not fit the new scheme"
            ):
                validate_params(workspace.params, workspace, {name: imported.dataset.scheme})
        write_text(pending_marker, "")

    imported = import_dataset(
        request.reader, request.source, dataset_directory, request.scheme, options, validate_import
    )
    log.info("Adding %s to DVC", dataset_directory)
    run_dvc(workspace.root, "add", f"data/{name}")
    if primary_dataset:
        imported.notes.extend(primary_dataset.add_auxiliary(workspace, name, imported, request.command))
    elif name not in params.datasets:
        if params.profile == "demo" and name not in _DEMO_DATASETS and not start_manifest:
            imported.notes.append(_DEMO_NOTE)
        start = (
            PretrainedModel(start_manifest, _copy_start_model(workspace, request.start, name))
            if start_manifest and request.start
            else None
        )
        add_section(
            workspace,
            name,
            render_section(params.profile, imported, base, start, request.minutes, request.command, request.recipe),
        )
        if start_manifest and options.completion:
            class_map = ClassMap.from_schemes(request.scheme, start_manifest.scheme, request.water or "flood")
            add_label_groups(workspace, name, class_map)
    if is_missing_history:
        imported.notes.append(f"data/{name} was not checked out, so its earlier splits were not kept.")
    imported.notes.extend(_describe_unused_images(name, imported, load_params(Workspace(workspace.root))))
    sync_dvc_yaml(workspace)
    pending_marker.unlink()
    return _format_summary(name, imported)


def add_demo_datasets(workspace: Workspace) -> None:
    """Generate each demo dataset that `workspace` lacks, and import it with the reader of its layout."""
    for name, (layout, write_dataset) in _DEMO_DATASETS.items():
        if (
            not workspace.get_dataset_paths(name).data.exists()
            or (workspace.state / _PENDING_DIRECTORY / name).exists()
        ):
            with tempfile.TemporaryDirectory() as source:
                write_dataset(Path(source))
                reader = partial(_read_demo_source, load_importers()[layout].read_source)
                log.info(add_dataset(workspace, ImportRequest(name, reader, Path(source), load_scheme(layout))))


def _read_demo_source(reader: SourceReader, root: Path) -> Source:
    return replace(reader(root), about="Generated scenes. They say nothing about real imagery.", frame_m=None)


def _check_destination(dataset_directory: Path, request: ImportRequest, *, resuming: bool) -> None:
    for input_path in filter(None, (request.source, request.split_table)):
        if input_path.resolve().is_relative_to(dataset_directory.resolve()):
            raise InputError(
                f"{input_path} is inside the destination {dataset_directory}. Move it, or pass another --name."
            )
    if dataset_directory.resolve().is_relative_to(request.source.resolve()):
        raise InputError(
            f"{request.source} contains the destination {dataset_directory}. Pass only the dataset's directory."
        )
    if dataset_directory.exists() and not (dataset_directory / HEADER_FILENAME).exists():
        raise InputError(f"{dataset_directory} exists and is not an imported dataset. Move it, or pass another --name.")
    if dataset_directory.exists() and not request.replace and not resuming:
        raise InputError(f"{dataset_directory} exists. Pass --replace to import it again, or another --name.")


def _find_base(workspace: Workspace, params: Params, request: ImportRequest) -> BaseDataset | None:
    if request.base is None:
        return None
    if request.name in params.datasets and params.datasets[request.name].base != request.base:
        raise InputError(f"{workspace.params_file} already has settings for {request.name}. Set its 'base' there.")
    if request.base not in params.base_candidates:
        raise InputError(
            f"--base {request.base} must be a dataset with members and without a base. "
            f"Give one of: {', '.join(params.base_candidates)}"
        )
    return BaseDataset.from_settings(
        workspace.get_dataset_paths(request.base), params.datasets[request.base], request.scheme
    )


def _create_label_completion(request: ImportRequest) -> LabelCompleter | None:
    """Return the completion of partial labels by the model of `request.start`, or None if none applies."""
    if not request.start:
        return None
    bundle = Bundle(request.start, threads=1)
    if not (request.water or is_partial_scheme(request.scheme, bundle.scheme)):
        return None
    water = request.water or "flood"
    with prefix_input_errors("--start"):
        class_map = ClassMap.from_schemes(request.scheme, bundle.scheme, water)
    return LabelCompleter(bundle.scheme, LabelCompletion(bundle, class_map))


def _copy_start_model(workspace: Workspace, bundle_directory: Path, name: str) -> str:
    """Copy `bundle_directory` into `workspace`, so that a clone can train from it. Return the relative path."""
    relative_path = f"data/{name}.start/model"
    write_slim_bundle(bundle_directory, workspace.root / relative_path)
    run_dvc(workspace.root, "add", f"data/{name}.start")
    return relative_path


def _describe_unused_images(name: str, imported: ImportResult, params: Params) -> list[str]:
    """Return notes on the unlabelled images of the dataset `name` that no stage will use."""
    dataset = imported.dataset
    annotated_ids = {question.sample for question in dataset.read_questions() if question.answer}
    unlabelled = [
        (sample.split, shape)
        for sample, shape in zip(dataset.samples, imported.shapes, strict=True)
        if not (sample.mask or sample.label or sample.id in annotated_ids)
    ]
    if name not in params.datasets:
        return [f"{len(unlabelled)} unlabelled images go unused in an auxiliary dataset."] if unlabelled else []
    notes = []
    settings = params.datasets[name]
    train_shapes = [shape for split, shape in unlabelled if split == "train"]
    if held_out_count := len(unlabelled) - len(train_shapes):
        notes.append(f"{held_out_count} unlabelled images of val and test go unused.")
    megapixels = sum(prod(compute_downscaled_shape(shape, settings.prepare.max_side)) for shape in train_shapes) / 1e6
    if megapixels > (budget := settings.student.megapixels):
        unused_count = len(train_shapes) - int(len(train_shapes) * budget / megapixels)
        notes.append(
            f"{unused_count} of {len(train_shapes)} unlabelled training images go unused. To have the ensemble label "
            f"them all for the student, raise datasets.{name}.student.megapixels from {budget:g} to {ceil(megapixels)}."
        )
    return notes


def _format_summary(name: str, imported: ImportResult) -> str:
    samples = imported.dataset.samples
    errors = imported.dataset.source_errors
    split_counts = Counter(sample.split for sample in samples if sample.mask)
    split = ", ".join(f"{split_counts[split]} {split}" for split in SPLITS)
    lines = [f"Imported {name}: {split}, {len(samples) - split_counts.total()} without a mask."]
    lines += [f"Note: {note}" for note in imported.notes]
    if errors:
        lines += [f"ERRORS: {len(errors)}. Training is blocked until you fix them and import again with --replace,"]
        lines += [
            "or accept the dataset without these files with --replace --skip-faulty.",
            *(f"  {error}" for error in errors),
        ]
    return "\n".join(lines)
