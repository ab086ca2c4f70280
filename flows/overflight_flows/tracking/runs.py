"""MLflow runs, looked up by key so that logging is idempotent. A pipeline run has a nested run per network."""

import json
import logging
import os
import re
import subprocess
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param
from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_GIT_COMMIT, MLFLOW_PARENT_RUN_ID

from overflight.core.errors import TransientError
from overflight.core.files import hash_values, read_json
from overflight.datasets.prepared import DATA_HASH_FILENAME
from overflight.inference.member import MemberRecord, extract_loss_curve
from overflight_flows.tracking.store import Experiment, open_experiment
from overflight_flows.workspace import DatasetPaths

log = logging.getLogger(__name__)
UNCOMMITTED_TAG = "uncommitted_changes"
_SAMPLING_SECONDS = 5
_INVALID_CHARACTER_PATTERN = re.compile(r"[^\w\- ]")


def _flatten_keys(values: Mapping[str, Any], separator: str, prefix: str = "") -> dict[str, Any]:
    """Flatten `values`, joining nested keys with `separator`.

    A character that MLflow rejects becomes `_`, or its Unicode name if two keys would otherwise collide.
    """
    values = {str(key): value for key, value in values.items()}
    sanitised_keys = {key: _INVALID_CHARACTER_PATTERN.sub("_", key) for key in values}
    key_counts = Counter(sanitised_keys.values())
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + (
            sanitised_keys[key]
            if key_counts[sanitised_keys[key]] == 1
            else _INVALID_CHARACTER_PATTERN.sub(_get_character_name, key)
        )
        flat |= _flatten_keys(value, separator, name + separator) if isinstance(value, dict) else {name: value}
    return flat


def _get_character_name(match: re.Match[str]) -> str:
    return f"_{unicodedata.name(match[0], str(ord(match[0]))).lower()}_"


@dataclass(frozen=True)
class Run:
    """A run in MLflow."""

    experiment: Experiment
    id: str

    def log_curves(self, epochs: Sequence[Mapping[str, Any]]) -> None:
        """Log the points of `epochs` that come after the last logged step."""
        client = self.experiment.client
        now = int(1000 * time.time())
        last_step = max((point.step for point in client.get_metric_history(self.id, "curve/train_loss")), default=-1)
        points = [Metric("curve/train_loss", loss, now, step) for step, loss in extract_loss_curve(epochs)]
        points += [
            Metric(f"curve/{name}", value, now, int(epoch["step"]))
            for epoch in epochs
            for name, value in epoch.items()
            if name not in ("step", "train_loss", "losses")
        ]
        client.log_batch(self.id, [point for point in points if point.step > last_step])

    @contextmanager
    def monitor_system_metrics(self) -> Iterator[None]:
        """Log this machine's CPU, memory, disk and GPU usage for the duration of the context."""
        monitor = SystemMetricsMonitor(self.id, _SAMPLING_SECONDS, resume_logging=True)
        monitor.start()
        try:
            yield
        finally:
            monitor.finish()

    def try_log_curves(self, epochs: Sequence[Mapping[str, Any]]) -> None:
        """Log `epochs`, and only warn if MLflow fails, so that training continues."""
        try:
            self.log_curves(epochs)
        except MlflowException:
            log.warning("MLflow does not answer. Training goes on, and the stage register logs the curves.")

    def log_scores(self, scores_by_split: Mapping[str, Any], separator: str = "/") -> None:
        """Log the changed values of `scores_by_split` under flattened keys such as `test/miou` and `test/iou/CLASS`."""
        client = self.experiment.client
        now = int(1000 * time.time())
        logged_metrics = client.get_run(self.id).data.metrics
        scores = {
            name: value
            for name, value in _flatten_keys(scores_by_split, separator).items()
            if value not in (None, logged_metrics.get(name))
        }
        client.log_batch(self.id, [Metric(name, value, now, 0) for name, value in scores.items()])

    def log_files(self, path: Path) -> None:
        """Log the file or directory contents at `path` to the artifact root, where MLflow compares runs."""
        client = self.experiment.client
        (client.log_artifacts if path.is_dir() else client.log_artifact)(self.id, str(path))


@dataclass(frozen=True)
class RunSpec:
    """The arguments with which a run is created."""

    name: str
    key: str
    """The hexadecimal key by which the run is looked up."""
    settings: Mapping[str, Any]
    datasets: Mapping[str, str]
    """The hash of each dataset, by name. The first is the primary dataset."""
    tags: Mapping[str, str] = field(default_factory=dict)
    context: str = "training"


def find_runs(experiment: Experiment, key: str) -> list[Any]:
    """Return the runs of `experiment` that have `key`, newest first."""
    return list(experiment.client.search_runs([experiment.id], f"tags.key = '{key}'"))


@contextmanager
def open_run(experiment: Experiment, spec: RunSpec, matching_runs: Sequence[Any] | None = None) -> Iterator[Run]:
    """Open the first of `matching_runs` (default: the runs with `spec.key`), or create a run from `spec`.

    On exit, a run that had not finished is marked FINISHED, or FAILED after an exception.
    """
    matching_runs = find_runs(experiment, spec.key) if matching_runs is None else matching_runs
    run = Run(experiment, matching_runs[0].info.run_id if matching_runs else _create_run(experiment, spec))
    was_finished = bool(matching_runs) and matching_runs[0].info.status == "FINISHED"
    status = "FAILED"
    try:
        yield run
        status = "FINISHED"
    finally:
        if not was_finished:
            with suppress(MlflowException):
                experiment.client.set_terminated(run.id, status)


def _create_run(experiment: Experiment, spec: RunSpec) -> str:
    client = experiment.client
    tags = {"key": spec.key, "data_hash": next(iter(spec.datasets.values())), **read_git_tags(), **spec.tags}
    run_id: str = client.create_run(experiment.id, tags=tags, run_name=spec.name).info.run_id
    client.log_batch(
        run_id, params=[Param(key, str(value)) for key, value in _flatten_keys(spec.settings, ".").items()]
    )
    context = [InputTag(MLFLOW_DATASET_CONTEXT, spec.context)]
    inputs = [
        DatasetInput(Dataset(name, digest[:16], "local", json.dumps({"uri": name})), context)
        for name, digest in spec.datasets.items()
    ]
    client.log_inputs(run_id, inputs)
    return run_id


def read_git_tags() -> dict[str, str]:
    """Return the tags for the commit of the working directory, and for whether it has uncommitted changes."""

    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, check=False).stdout.strip()

    changed = run_git("status", "--porcelain", "--", ".", ":!dvc.lock")
    return {MLFLOW_GIT_COMMIT: run_git("rev-parse", "HEAD"), UNCOMMITTED_TAG: str(bool(changed)).lower()}


def get_dvc_experiment_name() -> str | None:
    """Return the name of the DVC experiment that runs this stage, if one does."""
    return os.environ.get("DVC_EXP_NAME")


@dataclass(frozen=True)
class PipelineRun:
    """An open parent run."""

    run: Run
    datasets: Mapping[str, str]

    def open_child_run(self, name: str, key: str, settings: Mapping[str, Any]) -> AbstractContextManager[Run]:
        """Open the nested run with `key`. A network that several pipeline runs share has one under each."""
        spec = RunSpec(
            name, hash_values(self.run.id, key), settings, self.datasets, {MLFLOW_PARENT_RUN_ID: self.run.id}
        )
        return open_run(self.run.experiment, spec)

    def open_member_run(self, name: str, record: MemberRecord) -> AbstractContextManager[Run]:
        """Open the nested run of the member or student with `record`."""
        return self.open_child_run(name, record.key, record.settings | {"seed": record.seed})


@contextmanager
def open_pipeline_run(paths: DatasetPaths, bundle_hash: str | None = None) -> Iterator[PipelineRun]:
    """Open the parent run for the settings, data and code of `paths`.

    The stage `register` tags a run with one `bundle_hash`, which never changes, so a version's run holds only that
    version's scores.
    """
    workspace = paths.workspace
    experiment = open_experiment(workspace.state, paths.name)
    settings = read_json(paths.resolved_settings)
    names = paths.name, *settings["extra"]
    datasets = {name: read_json(workspace.get_dataset_paths(name).prepared / DATA_HASH_FILENAME) for name in names}
    fingerprints = sorted([*workspace.plan.glob("*.version"), *(workspace.plan / paths.name / "inputs").iterdir()])
    key = hash_values(settings, datasets, [path.read_text() for path in fingerprints])
    matching_runs = find_runs(experiment, key)
    if bundle_hash:
        matching_runs = [
            run
            for expected_tag in (bundle_hash, None)
            for run in matching_runs
            if run.data.tags.get("bundle") == expected_tag
        ]
    name = get_dvc_experiment_name() or f"repro-{key[:7]}"
    with open_run(experiment, RunSpec(name, key, settings, datasets, {"run_type": "pipeline"}), matching_runs) as run:
        if bundle_hash:
            experiment.client.set_tag(run.id, "bundle", bundle_hash)
        yield PipelineRun(run, datasets)


@contextmanager
def try_open_member_run(paths: DatasetPaths, name: str, record: MemberRecord) -> Iterator[Run | None]:
    """Yield the run of member `name`, or None if MLflow is unreachable. The stage `register` then logs it later."""
    with ExitStack() as stack:
        try:
            run = stack.enter_context(stack.enter_context(open_pipeline_run(paths)).open_member_run(name, record))
        except (MlflowException, TransientError):
            log.warning("MLflow does not answer. Training goes on, and the stage register records it.")
            run = None
        yield run
