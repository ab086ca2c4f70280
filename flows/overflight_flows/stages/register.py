"""Log the results to MLflow and register the bundle. The stage is idempotent.

A DVC experiment is tracked, but is registered only by a `dvc repro` after it has been applied.
"""

import logging

from mlflow import MlflowException
from prefect import flow

from overflight.bundle.layout import MANIFEST_FILENAME, STUDENT, get_origin_path
from overflight.bundle.manifest import read_manifest
from overflight.core.errors import TransientError
from overflight.core.files import hash_file, read_json, write_json, write_text
from overflight.data.bands import RGB
from overflight.data.image_decoding import encode_image
from overflight.datasets.dataset import load_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.evaluation.promotion import PromoteSettings
from overflight.evaluation.report_files import (
    HEADLINE_FILENAME,
    METRICS_FILENAME,
    OVERLAYS_DIRECTORY,
    REPORT_FILENAME,
    SCORES_FILENAME,
    add_registration,
)
from overflight.evaluation.segmentation import ENSEMBLE_ROW
from overflight.inference.auxiliary import ATTENTION, read_auxiliary_record
from overflight.inference.member import read_member_record
from overflight.ops.draw import create_preview
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.scratch import clear_scratch
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.tracking.champion import Candidate
from overflight_flows.tracking.registry import get_version_origin, register_bundle
from overflight_flows.tracking.runs import PipelineRun, Run, get_dvc_experiment_name, open_pipeline_run
from overflight_flows.workspace import DatasetPaths, Workspace

log = logging.getLogger(__name__)

_HELD_OUT_SPLITS = ("val", "test")


@flow(name="register", flow_run_name="register {dataset}")
def run(dataset: str) -> None:
    """Register `dataset` from DVC's outputs alone, so that an empty registry is filled without training."""
    paths = Workspace.find().get_dataset_paths(dataset)
    try:
        _register_dataset(paths)
    except MlflowException as error:
        raise TransientError(f"MLflow failed ({error.message[:300]}). Check its server, and run again.") from error
    if not get_dvc_experiment_name():
        clear_scratch(paths, paths.scratch)


def _register_dataset(paths: DatasetPaths) -> None:
    bundle_hash = hash_file(paths.bundle / MANIFEST_FILENAME)
    start = next((member["start"] for member in paths.get_raw_value("members").values() if member.get("start")), None)
    candidate = Candidate(paths, paths.load_section(PromoteSettings, "promote"), load_auxiliary_datasets(paths), start)
    with open_pipeline_run(paths, bundle_hash) as parent:
        wrap_as_task("log the scores", _log_scores)(paths, parent)
        client = parent.run.experiment.client
        if experiment_name := get_dvc_experiment_name():
            origin = {"bundle": bundle_hash, "run": parent.run.id}
            write_text(paths.registration_marker, f"experiment {experiment_name}\n")
            verdict = message = (
                f"Tracked as the run {experiment_name}. "
                f"To register it, run `dvc exp apply {experiment_name}`, then `dvc repro`."
            )
        else:
            example = _read_input_example(paths)
            version = wrap_as_task("register the bundle", register_bundle)(
                parent.run, paths.name, paths.bundle, bundle_hash, example
            )
            verdict = wrap_as_task("compare with the champion", candidate.promote_if_better)(client, version, example)
            origin = get_version_origin(client.get_model_version(paths.name, version))
            message = f"Registered as {origin['model']}. {verdict}"
        add_registration(
            paths.reports,
            model_uri=origin.get("model"),
            verdict=verdict,
            run_name=client.get_run(parent.run.id).info.run_name,
            run_id=parent.run.id,
            start=candidate.start_comparison,
        )
        parent.run.log_files(paths.reports / REPORT_FILENAME)
    write_json(get_origin_path(paths.bundle), origin)
    log.info(message)


def _log_scores(paths: DatasetPaths, parent: PipelineRun) -> None:
    """Log the scores of the student, which a version serves, to `parent`, and each model's to its child run."""
    scores = read_json(paths.reports / SCORES_FILENAME)

    def log_model_scores(run: Run, model_name: str) -> None:
        for split in _HELD_OUT_SPLITS:
            auxiliary_scores = {name: rows[split].get(model_name) for name, rows in scores.get("sets", {}).items()}
            run.log_scores({split: scores[split][model_name] | {"sets": auxiliary_scores}})
        run.log_files(paths.reports / OVERLAYS_DIRECTORY / model_name)

    log_model_scores(parent.run, STUDENT)
    parent.run.log_scores(read_json(paths.reports / METRICS_FILENAME))
    parent.run.log_scores(read_json(paths.reports / HEADLINE_FILENAME), separator=".")
    networks = {name: paths.val_predictions / name for name in paths.member_directories} | {STUDENT: paths.student}
    for name, directory in networks.items():
        record = read_member_record(directory)
        with parent.open_member_run(name, record) as run:
            run.log_curves(record.history)
            log_model_scores(run, name)
    ensemble = read_manifest(paths.bundle).ensemble
    assert ensemble
    with parent.open_child_run(
        "ensemble", "ensemble", ensemble.model_dump() | {"members": list(ensemble.members)}
    ) as run:
        log_model_scores(run, ENSEMBLE_ROW)
        run.log_scores(
            {split: {table: scores[table][split] for table in ("labels", "answers")} for split in _HELD_OUT_SPLITS}
        )
    for section, table in (("classifiers", "labels"), ("answerers", "answers")):
        for name, directory in paths.get_model_directories(section).items():
            auxiliary = read_auxiliary_record(directory)
            settings = auxiliary.settings | {"megabytes": auxiliary.megabytes, "gflops": auxiliary.gflops}
            with parent.open_child_run(name, auxiliary.key, settings) as run:
                run.log_curves(auxiliary.history)
                run.log_scores({split: {table: scores[table][split].get(name)} for split in _HELD_OUT_SPLITS})
                if (directory / ATTENTION).exists():
                    run.log_files(directory / ATTENTION)


def _read_input_example(paths: DatasetPaths) -> bytes:
    """Return a validation image of `paths`, encoded as a file that the model accepts."""
    val = PreparedSplit(paths.prepared / "val")
    if val.bands == RGB:
        return encode_image(create_preview(val.read_pixels(0)))
    files = [paths.data / sample.image for sample in load_dataset(paths.data).samples if sample.split == "val"]
    return min(files, key=lambda file: file.stat().st_size).read_bytes()
