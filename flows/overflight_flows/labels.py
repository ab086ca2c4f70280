"""The flow that imports new labels from the inbox, trains, and promotes the model if it is better."""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from prefect import flow, get_run_logger

from overflight.core.errors import InputError
from overflight.core.files import hash_values, write_json
from overflight.data.situation_files import SITUATION_JSON
from overflight.datasets.dataset import load_dataset, load_dataset_scheme
from overflight_flows.drops import DEFAULT_INBOX, DEFAULT_QUIET_SECONDS, LABELS_DIRECTORY, Drop, find_new_labels
from overflight_flows.params import load_params
from overflight_flows.pipeline import publish_scores, run_stages
from overflight_flows.services.run_lock import acquire_run_lock
from overflight_flows.setup.edit_params import override_params, restore_settings_on_error
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace

_SCHEME_FILENAME = "classes.yaml"
_MIN_TOTAL_SHARE, _MAX_TOTAL_SHARE = 0.15, 0.5
"""The bounds of the fraction of training crops that come from all batches together."""


@flow(name="labels")
def train_on_labels(
    inbox: str = DEFAULT_INBOX, quiet_seconds: float = DEFAULT_QUIET_SECONDS, scheduler: str | None = None
) -> None:
    """Import each new batch at `inbox/labels/DATASET/BATCH` for its dataset, then run that dataset's stages.

    Args:
        inbox: The directory that holds `labels`.
        quiet_seconds: A batch is complete when none of its files has changed for this long.
        scheduler: The address of a Dask scheduler, whose workers then train members in parallel.
    """
    workspace, logger = Workspace.find(), get_run_logger()
    errors = []
    with acquire_run_lock(workspace) as environment:
        batches_by_dataset: dict[str, list[Drop]] = {}
        for batch in find_new_labels(workspace, Path(inbox), quiet_seconds):
            try:
                # An invalid batch must not stay in `params.yaml`, where it would fail every later run.
                with restore_settings_on_error(workspace) as mark_edited:
                    name = wrap_as_task("import", _import_batch)(workspace, batch.path)
                    mark_edited()
                    dataset = batch.path.parent.name
                    has_members = load_params(workspace).datasets[dataset].members
                    run_stages(workspace, f"resample-{dataset}" if has_members else f"prepare-{name}", environment)
                batches_by_dataset.setdefault(dataset, []).append(batch)
            except InputError as error:
                batch.record_failure()
                errors.append(f"{batch.path}: {error}")
        for dataset, batches in batches_by_dataset.items():
            try:
                run_stages(workspace, f"register-{dataset}", environment, scheduler)
                publish_scores(workspace, dataset)
            except InputError as error:
                errors.append(f"{dataset}: {error} Its labels are imported, so run the pipeline when that is fixed.")
            for batch in batches:
                batch.record_success()
    if errors:
        raise InputError("\n".join(errors))
    if not batches_by_dataset:
        logger.info("There are no new labels in %s.", Path(inbox, LABELS_DIRECTORY).resolve())


def _import_batch(workspace: Workspace, source: Path) -> str:
    """Import `source` as an auxiliary dataset of the one that its parent names. Return the new dataset's name."""
    dataset = source.parent.name
    params = load_params(workspace)
    trained_names = list(filter(params.get_ensemble_members, params.datasets))
    if dataset not in trained_names:
        raise InputError(f"'{dataset}' is no dataset with members. Move it to one of: {', '.join(trained_names)}")
    name = _create_dataset_name(dataset, source.name)
    with TemporaryDirectory() as directory:
        arguments = ["result", str(source.absolute())]
        if not (source / SITUATION_JSON).is_file():
            scheme_path = source.absolute() / _SCHEME_FILENAME
            if not scheme_path.is_file():
                scheme_path = Path(directory, _SCHEME_FILENAME)
                scheme = load_dataset_scheme(workspace.get_dataset_paths(dataset).data)
                write_json(scheme_path, scheme.model_dump(mode="json", exclude_none=True))
            arguments = ["folders", str(source.absolute()), "--classes", str(scheme_path)]
        arguments += ["--name", name, "--for", dataset, "--replace", "--skip-faulty"]
        command = [sys.executable, "-m", "overflight", "import", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise InputError(result.stderr.strip())
    get_run_logger().info(result.stdout.strip())
    _balance_shares(workspace, dataset)
    return name


def _get_batch_prefix(dataset: str) -> str:
    return f"{dataset[:30]}-inbox-"


def _create_dataset_name(dataset: str, batch_name: str) -> str:
    """Return a valid dataset name that is unique to the batch `batch_name` of `dataset`."""
    slug = re.sub(r"[^a-z0-9_-]+", "-", batch_name.lower())[:20]
    is_exact = slug == batch_name and len(dataset) <= 30
    return _get_batch_prefix(dataset) + (slug if is_exact else f"{slug}-{hash_values(dataset, batch_name)[:6]}")


def _balance_shares(workspace: Workspace, dataset: str) -> None:
    """Set the `share` of each batch of `dataset` by its number of training images, so that many cannot crowd it out."""

    def count_training_images(name: str) -> int:
        samples = load_dataset(workspace.get_dataset_paths(name).data).samples
        return max(1, sum(sample.split == "train" and bool(sample.mask) for sample in samples))

    auxiliary_settings = load_params(workspace).datasets[dataset].extra
    counts = {
        name: count_training_images(name) for name in auxiliary_settings if name.startswith(_get_batch_prefix(dataset))
    }
    batch_count = sum(counts.values())
    total_share = batch_count / (batch_count + count_training_images(dataset))
    total_share = min(max(total_share, _MIN_TOTAL_SHARE), _MAX_TOTAL_SHARE)
    total_share *= 1 - sum(settings.share for name, settings in auxiliary_settings.items() if name not in counts)
    shares = {name: max(0.001, round(total_share * count / batch_count, 3)) for name, count in counts.items()}
    override_params(workspace, {f"datasets.{dataset}.extra.{name}.share": share for name, share in shares.items()})
