"""Distil the ensemble into one student."""

import shutil

from prefect import flow

from overflight.core.errors import prefix_input_errors
from overflight.core.files import hash_values, write_directory_atomically
from overflight.datasets.full_split import FullSplit
from overflight.inference.fusion import select_active_members
from overflight.training.distillation import CLASS_LOCATIONS_FILENAME, Teacher, select_initial_member
from overflight.training.settings import ResampleSettings, StudentSettings
from overflight_flows.stage_versions import hash_stage_version
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.members import MemberLoader
from overflight_flows.stages.common.scratch import acquire_checkpoint_path
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.stages.common.training import train_network
from overflight_flows.stages.common.val_predictions import ValPredictions
from overflight_flows.workspace import Workspace


@flow(name="distil", flow_run_name="distil {dataset}")
def run(dataset: str) -> None:
    """Write the teacher's pseudo-labels for `dataset`, unless an interrupted run did, and train the student."""
    paths = Workspace.find().get_dataset_paths(dataset)
    student = paths.load_section(StudentSettings, "student").apply_resample_defaults(
        paths.load_section(ResampleSettings, "resample")
    )
    val = ValPredictions(paths)
    train = FullSplit(paths.prepared, "train")
    seed = paths.derive_seed("lessons")  # Any other string would change the pseudo-labels of every existing workspace.
    code_hash = hash_stage_version("distil")
    fusion = val.read_fusion_settings()
    teacher = Teacher(select_active_members(val.members, val.split.scheme, fusion), fusion, val.predict_settings)
    member_keys = [
        (val.records[member.name].key, teacher.get_tta_settings(member).scales) for member in teacher.members
    ]
    auxiliary_datasets = load_auxiliary_datasets(paths, student.extra)
    sources = (
        train.hash,
        *(
            (auxiliary_dataset.name, auxiliary_dataset.settings.water, auxiliary_dataset.load_split("train").hash)
            for auxiliary_dataset in auxiliary_datasets
        ),
    )
    key = hash_values(
        fusion.model_dump(), member_keys, *sources, student.truth_share, student.megapixels, seed, code_hash
    )
    start_member = select_initial_member(val.records, student)
    with acquire_checkpoint_path(paths, f"pseudo-labels-{key[:16]}") as pseudo_labels:
        if not pseudo_labels.exists():
            with (
                write_directory_atomically(pseudo_labels) as temporary_directory,
                MemberLoader(paths.token_cache) as loader,
            ):
                wrap_as_task("write pseudo-labels", teacher.write_labels)(
                    train,
                    auxiliary_datasets,
                    lambda name: loader.load_member(paths.member_directories[name]),
                    student,
                    seed,
                    temporary_directory,
                )
        with prefix_input_errors(f"{paths.workspace.params_file}, datasets.{dataset}.student"):
            train_network(
                paths,
                paths.student,
                student.to_member_settings(),
                code_hash,
                class_locations=pseudo_labels / CLASS_LOCATIONS_FILENAME,
                start=paths.member_directories[start_member] if start_member else None,
                pseudo_labels=(pseudo_labels, key),
                int8=student.int8,
            )
        shutil.rmtree(pseudo_labels)
