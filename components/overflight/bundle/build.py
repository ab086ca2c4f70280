"""Writing a bundle from trained models, and copying one without its ensemble."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from overflight.analysis.thresholds import OOD_DETECTOR_FILENAME, Calibration, read_calibration
from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import (
    CARD_FILENAME,
    MANIFEST_FILENAME,
    MEMBERS,
    STUDENT,
    get_backbone_relative_path,
    get_origin_path,
)
from overflight.bundle.manifest import BundleManifest, read_manifest
from overflight.core.errors import InputError
from overflight.core.files import hash_file, read_json, write_directory_atomically, write_json, write_text
from overflight.core.output_manifest import OutputConflictError, OutputManifest
from overflight.data.jinja import render_template
from overflight.datasets.dataset import SPLITS
from overflight.datasets.full_split import FullSplit
from overflight.datasets.prepared import DATA_HASH_FILENAME, RESOLUTION_FILENAME, PreparedSplit
from overflight.datasets.training_images import write_training_fingerprints
from overflight.inference.auxiliary import ANSWERERS, AUXILIARY_RECORD_FILENAME, CLASSIFIERS, ENCODER
from overflight.inference.ensemble import EnsembleSpec
from overflight.inference.fusion import select_active_members
from overflight.inference.member import (
    BACKBONE_FILENAME,
    ONNX_FILENAME,
    RECORD_FILENAME,
    WEIGHTS_FILENAME,
    read_member_record,
)


@dataclass(frozen=True)
class TrainedModels:
    """The directories of a dataset's trained models, from which its bundle is built."""

    student: Path
    members: dict[str, Path]
    classifiers: dict[str, Path]
    answerers: dict[str, Path]
    image_encoder: Path
    calibration: Path

    def collect_bundle_files(self, ensemble: EnsembleSpec, calibration: Calibration) -> dict[str, Path]:
        """Return the source of each file that `ensemble` and `calibration` need, by its relative path in the bundle.

        Only the student includes weights for fine-tuning, and a shared backbone is stored once.
        """
        networks = {STUDENT: self.student} | {f"{MEMBERS}/{name}": self.members[name] for name in ensemble.members}
        files = {
            OOD_DETECTOR_FILENAME: self.calibration / OOD_DETECTOR_FILENAME,
            f"{STUDENT}/{WEIGHTS_FILENAME}": self.student / WEIGHTS_FILENAME,
        }
        for directory in networks.values():
            if (record := read_member_record(directory)).backbone:
                files[get_backbone_relative_path(record)] = directory / BACKBONE_FILENAME
        auxiliary = {f"{ANSWERERS}/{name}": self.answerers[name] for name in calibration.answerers.values()}
        if auxiliary:
            auxiliary[ENCODER] = self.image_encoder
        if (flood := calibration.flood) and flood.uses_classifier:
            auxiliary[f"{CLASSIFIERS}/{flood.method}"] = self.classifiers[flood.method]
        return files | {
            f"{bundle_path}/{name}": directory / name
            for directories, names in (
                (networks, (ONNX_FILENAME, RECORD_FILENAME)),
                (auxiliary, (ONNX_FILENAME, AUXILIARY_RECORD_FILENAME)),
            )
            for bundle_path, directory in directories.items()
            for name in names
        }


def build_bundle(
    directory: Path,
    prepared_directory: Path,
    models: TrainedModels,
    student: EnsembleSpec,
    ensemble: EnsembleSpec,
    scores: dict[str, Any],
    description: str | None,
    auxiliary_descriptions: Mapping[str, str | None],
    auxiliary_train_splits: Sequence[PreparedSplit] = (),
) -> None:
    """Write the bundle of a trained dataset, with its model card.

    Args:
        directory: The output directory. Its name is the model's name.
        prepared_directory: The prepared dataset that the models were trained on.
        models: The directories of the trained models.
        student: The student with its tuned fusion and repair settings.
        ensemble: The members with their fusion and repair settings. Members with zero weight are omitted.
        scores: The contents of `metrics.json`.
        description: The description of the primary dataset, for the card.
        auxiliary_descriptions: The description of each auxiliary dataset, by name.
        auxiliary_train_splits: The training set of each auxiliary dataset.
    """
    splits = {split: FullSplit(prepared_directory, split) for split in SPLITS}
    val = splits["val"].labelled
    active_members = select_active_members(ensemble.describe_members(val.scheme), val.scheme, ensemble.fuse)
    ensemble = ensemble.model_copy(
        update={"members": {member.name: ensemble.members[member.name] for member in active_members}}
    )
    manifest = BundleManifest(
        name=directory.name,
        data_hash=read_json(prepared_directory / DATA_HASH_FILENAME),
        scheme=val.scheme,
        bands=val.bands,
        max_side=val.max_side,
        ground_resolution=read_json(prepared_directory / RESOLUTION_FILENAME),
        student=student,
        ensemble=ensemble,
        calibration=read_calibration(models.calibration),
        scores=scores | {"val_hash": val.hash},
    )
    split_sizes = {name: len(split.labelled) for name, split in splits.items()}
    card = render_template(
        "overflight.bundle",
        "card.md",
        manifest=manifest,
        sizes=split_sizes,
        about=description,
        extra_about=auxiliary_descriptions,
    )
    with TemporaryDirectory() as scratch_directory:
        train_splits = splits["train"].labelled, splits["train"].unlabelled, *auxiliary_train_splits
        fingerprints_path = write_training_fingerprints(Path(scratch_directory), train_splits)
        sources = models.collect_bundle_files(ensemble, manifest.calibration)
        write_bundle(directory, manifest, sources | {fingerprints_path.name: fingerprints_path}, card)


def write_bundle(directory: Path, manifest: BundleManifest, sources: dict[str, Path], card: str) -> None:
    """Atomically write `manifest`, `card` and a copy of each file of `sources`, under its key, to `directory`."""
    with write_directory_atomically(directory) as temporary_directory:
        for name, source in sources.items():
            (temporary_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, temporary_directory / name)
        manifest = manifest.model_copy(
            update={"files": {name: hash_file(temporary_directory / name) for name in sorted(sources)}}
        )
        write_json(temporary_directory / MANIFEST_FILENAME, manifest.model_dump())
        write_text(temporary_directory / CARD_FILENAME, card)


def write_slim_bundle(source: str | Path, directory: Path) -> None:
    """Copy the bundle `source` to `directory` without its ensemble, which is most of its size."""
    bundle = Bundle(source)
    manifest = bundle.manifest
    origin = bundle.origin()
    source = bundle.directory
    card = (source / CARD_FILENAME).read_text(encoding="utf-8")
    if directory.exists():
        _check_directory_replaceable(directory, source)
    student_files = {name: source / name for name in manifest.student_files}
    write_bundle(directory.resolve(), manifest.model_copy(update={"ensemble": None}), student_files, card)
    hashes = {
        "bundle": hash_file(directory / MANIFEST_FILENAME),
        "card": hash_file(directory / CARD_FILENAME),
        "slimmed_from": origin["bundle"],
    }
    write_json(
        get_origin_path(directory),
        hashes | {key: origin[key] for key in ("model", "run", "commit", "uncommitted_changes") if key in origin},
    )


def _check_directory_replaceable(directory: Path, source: Path) -> None:
    """Raise `InputError` unless `directory` contains only the unmodified files of an earlier slim copy."""
    if not directory.is_dir() or directory.samefile(source):
        raise InputError(f"{directory} is a file, or the source bundle itself. Specify a new output directory.")
    if (directory / MEMBERS).exists():
        raise InputError(f"{directory} holds a full bundle, which would be lost. Specify a new output directory.")
    expected_hashes = {}
    if (directory / MANIFEST_FILENAME).is_file() and get_origin_path(directory).is_file():
        origin = read_json(get_origin_path(directory))
        # Version 0.1.0 did not store the card's hash. A card identical to the source's is safe to overwrite.
        card_hash = origin.get("card") or hash_file(source / CARD_FILENAME)
        expected_hashes = read_manifest(directory).files | {
            MANIFEST_FILENAME: origin.get("bundle", ""),
            CARD_FILENAME: card_hash,
        }
    names = [
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_symlink() or not path.is_dir()
    ]
    if modified_files := OutputManifest(files=expected_hashes).find_modified_files(directory, names):
        raise OutputConflictError(modified_files)
