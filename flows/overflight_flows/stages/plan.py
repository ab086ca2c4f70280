"""The first stage: validate `params.yaml` before any training, and write the inputs of later stages."""

import hashlib
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

from overflight.bundle.layout import STUDENT, resolve_student_directory
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import hash_file, hash_values, read_json, write_directory_atomically, write_json, write_text
from overflight.core.scheme import Scheme
from overflight.core.settings import dump_settings
from overflight.core.user_code import find_source_files
from overflight.datasets.dataset import load_dataset_scheme
from overflight.evaluation.report_files import HEADLINE_FILENAME
from overflight.inference.member import WEIGHTS_FILENAME
from overflight.models.settings import DEFAULT_ENCODERS
from overflight.training.settings import MemberSettings
from overflight_flows.dvc_yaml import is_dvc_yaml_current
from overflight_flows.params import DatasetParams, Params, load_params
from overflight_flows.stage_versions import write_stage_versions
from overflight_flows.workspace import Workspace


def _check_encoder_names(workspace: Workspace, params: Params) -> None:
    """Raise `InputError` if `params` has an encoder that timm lacks. timm is slow to import, so names are cached."""
    key_paths: dict[str, str] = {}
    for name, dataset in params.datasets.items():
        sections = {"members": dataset.members, "classifiers": dataset.classifiers}
        encoders = {
            f"{section}.{key}": settings.encoder
            for section, models in sections.items()
            for key, settings in models.items()  # type: ignore[attr-defined]
        }
        encoders["student"] = dataset.student.encoder
        if dataset.answerers:
            encoders["features"] = dataset.features.encoder
        key_paths |= {encoder: f"datasets.{name}.{key}.encoder" for key, encoder in encoders.items() if encoder}
    cache_path = workspace.state / f"encoders-{version('timm')}.json"
    validated_names = set(read_json(cache_path)) if cache_path.exists() else set()
    if new_names := key_paths.keys() - validated_names - DEFAULT_ENCODERS:
        from overflight.models.encoder_config import get_encoder_config

        for encoder in sorted(new_names):
            with prefix_input_errors(f"{workspace.params_file}, {key_paths[encoder]}"):
                get_encoder_config(encoder)
        write_json(cache_path, sorted(validated_names | new_names))


def run() -> None:
    """Write a file for each stage, dataset and member. Later stages depend on those files, and so run afterwards."""
    workspace = Workspace.find()
    params = load_params(workspace)
    if not is_dvc_yaml_current(workspace, params):
        raise InputError("dvc.yaml does not match params.yaml or this Overflight version. Run `overflight sync`.")
    _check_encoder_names(workspace, params)
    with write_directory_atomically(workspace.plan) as plan_directory:
        for name, dataset in params.datasets.items():
            if not params.has_stages(name):
                continue
            paths = workspace.get_dataset_paths(name)
            scheme = load_dataset_scheme(paths.data)
            (plan_directory / name / "inputs").mkdir(parents=True)
            (plan_directory / name / "ready").write_text("ready\n")
            (plan_directory / name / paths.registration_marker.name).write_text("ready\n")
            settings = {"seed": params.seed, **dump_settings(_resolve_networks(dataset))} | (
                {"custom": params.custom} if params.custom else {}
            )
            del settings["cross_validation"]  # It changes no model.
            (plan_directory / name / paths.resolved_settings.name).write_text(json.dumps(settings, default=str))
            for key, member in (dataset.members | {STUDENT: dataset.student}).items():
                (plan_directory / name / "inputs" / key).write_text(
                    _hash_external_inputs(member, scheme, workspace) + "\n"
                )
            # DVC leaves a deleted member's outputs behind, and `fuse` depends on their parent directory.
            for directory, expected_names in (
                (paths.members, dataset.members),
                (paths.val_predictions, params.get_ensemble_members(name)),
                (paths.classifiers, dataset.classifiers),
                (paths.answerers, dataset.answerers),
            ):
                for subdirectory in directory.glob("*/"):
                    if subdirectory.name not in expected_names:
                        shutil.rmtree(subdirectory)
    write_stage_versions(workspace)
    if os.environ.get("DVC_EXP_NAME"):
        _discard_outdated_scores(workspace)


def _resolve_networks(dataset: DatasetParams) -> DatasetParams:
    """Return `dataset` with the `resample` settings that each of its networks trains with."""
    members = {name: member.apply_resample_defaults(dataset.resample) for name, member in dataset.members.items()}
    student = dataset.student.apply_resample_defaults(dataset.resample)
    return dataset.model_copy(update={"members": members, "student": student})


def _discard_outdated_scores(workspace: Workspace) -> None:
    """Empty the headline scores of a DVC experiment, until its own `evaluate` stages have run.

    An experiment starts with the last run's outputs, so one that stops earlier would show that run's test scores. The
    file stays in `dvc.lock` and in the cache, since `dvc exp apply` fails for a missing output. DVC restores the scores
    of an unchanged dataset from its run cache.
    """
    from dvc.repo import Repo  # DVC is slow to import, and only experiments need it.
    from dvc.utils.serialize import modify_yaml

    lock_path = workspace.root / "dvc.lock"
    if not lock_path.exists():
        return
    content = b"{}"
    checksum = hashlib.md5(content, usedforsecurity=False).hexdigest()
    with Repo(str(workspace.root)) as repo, modify_yaml(lock_path) as lock:
        if not repo.cache.local.exists(checksum):
            repo.cache.local.add_bytes(checksum, content)
        for name in workspace.params["datasets"]:
            stage = lock["stages"].get(f"evaluate-{name}", {})
            for output in stage.get("outs", ()):
                if Path(output["path"]).name == HEADLINE_FILENAME:
                    write_text(workspace.root / output["path"], content.decode())
                    output.update(md5=checksum, size=len(content))
                    stage.pop("deps", None)  # This keeps the stage stale.


def _hash_external_inputs(member: MemberSettings, scheme: Scheme, workspace: Workspace) -> str:
    """Hash the GloVe vectors, initial weights and user code of `member`, so that a change retrains only it."""
    inputs: list[object] = (
        [hash_file(resolve_student_directory(member.start) / WEIGHTS_FILENAME)] if member.start else []
    )
    inputs += [hash_file(file) for path in member.import_paths for file in find_source_files(path, workspace.root)]
    if member.graph.glove_file:
        from overflight.models.class_embeddings import compute_class_embeddings

        inputs.append(compute_class_embeddings(member.get_class_names(scheme), member.graph, 0).tolist())
    return hash_values(inputs)
