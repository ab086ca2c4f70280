"""Code shared by the stages that train a segmentation network: job creation, dispatch and MLflow logging."""

import logging
import threading
from contextlib import nullcontext
from pathlib import Path

from overflight.bundle.layout import resolve_student_directory
from overflight.core.errors import prefix_input_errors
from overflight.core.files import hash_file, hash_values, read_json
from overflight.core.user_code import find_source_files
from overflight.datasets.folds import Fold
from overflight.datasets.prepared import PreparedSplit
from overflight.inference.member import WEIGHTS_FILENAME, MemberRecord
from overflight.training.launcher import Job, launch_job
from overflight.training.settings import MemberSettings, ResampleSettings
from overflight_flows.services.cluster import get_scheduler_address, map_on_cluster
from overflight_flows.stages.common.auxiliary_datasets import load_auxiliary_datasets
from overflight_flows.stages.common.scratch import acquire_checkpoint_path
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.tracking.runs import Run, try_open_member_run
from overflight_flows.workspace import DatasetPaths

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


def train_member(
    paths: DatasetPaths, member: str, output_directory: Path, code_hash: str, fold: Fold | None = None
) -> None:
    """Train a network into `output_directory` with the settings at `members.{member}`, on `fold` if specified."""
    settings = paths.load_section(MemberSettings, "members", member).apply_resample_defaults(
        paths.load_section(ResampleSettings, "resample")
    )
    with prefix_input_errors(f"{paths.workspace.params_file}, datasets.{paths.name}.members.{member}"):
        start = resolve_student_directory(settings.start) if settings.start else None
        train_network(
            paths, output_directory, settings, code_hash, class_locations=paths.class_locations, start=start, fold=fold
        )


def train_network(
    paths: DatasetPaths,
    output_directory: Path,
    settings: MemberSettings,
    code_hash: str,
    *,
    class_locations: Path,
    start: Path | None = None,
    pseudo_labels: tuple[Path, str] | None = None,
    int8: bool = False,
    fold: Fold | None = None,
) -> None:
    """Train into `output_directory`, resuming from a checkpoint with the same settings, data and `code_hash`.

    `pseudo_labels` is the directory of a student's pseudo-labels and their hash. The other keyword arguments are passed
    to `Job`.
    """
    train, val = (PreparedSplit(paths.prepared.resolve() / split) for split in ("train", "val"))
    scheme = train.scheme
    name = f"fold {fold.number}" if fold else output_directory.name
    seed = paths.derive_seed(name)
    vectors = None
    if settings.needs_class_embeddings:
        from overflight.models.class_embeddings import compute_class_embeddings

        vectors = compute_class_embeddings(settings.get_class_names(scheme), settings.graph, seed).tolist()
    root = paths.workspace.root.resolve()
    user_code_hashes = [hash_file(file) for path in settings.import_paths for file in find_source_files(path, root)]
    auxiliary_datasets = load_auxiliary_datasets(paths, settings.extra)
    auxiliary_hashes = [
        (dataset.settings.model_dump(), dataset.load_split("train").hash, dataset.load_split("val").hash)
        for dataset in auxiliary_datasets
    ]
    provenance = {
        "settings": settings.model_dump(),
        "data": hash_values(train.hash, val.hash, *auxiliary_hashes),
        "code": code_hash,
    }
    inputs = [vectors, start and hash_file(start / WEIGHTS_FILENAME), pseudo_labels and pseudo_labels[1], int8]
    inputs += [user_code_hashes, fold and fold.count]
    record = MemberRecord(
        classes=[scheme.names[index] for index in scheme.resolve_class_names(*settings.specialty or scheme.names)],
        specialty=settings.specialty_name,
        tile=val.tile,
        seed=seed,
        history=[],
        key=hash_values(provenance, paths.seed, name, inputs),
        **provenance,
    )
    with acquire_checkpoint_path(paths, f"{name}-{record.key[:16]}") as checkpoint:
        job = Job(
            record=record,
            train=train.directory,
            val=val.directory,
            pseudo_labels=pseudo_labels and pseudo_labels[0].resolve(),
            anchors=class_locations.resolve(),
            extra=auxiliary_datasets,
            int8=int8,
            vectors=vectors,
            start=start and start.resolve(),
            # The starting model completed such labels, so no epoch would beat it on them. Promotion decides instead.
            keep_last=bool(start and (paths.get_raw_value().get("promote") or {}).get("labels")),
            fold=fold,
            user_code=root if user_code_hashes else None,
            token_cache=paths.token_cache,
            checkpoint=checkpoint.with_suffix(".ckpt"),
            out=output_directory.resolve(),
        )
        _run_tracked_job(paths, name, job)


def _run_tracked_job(paths: DatasetPaths, name: str, job: Job) -> None:
    with try_open_member_run(paths, name, job.record) as tracking_run:
        stop_event = threading.Event()
        logging_thread = threading.Thread(target=_poll_training_curves, args=(job, tracking_run, stop_event))
        logging_thread.start()
        try:
            if address := get_scheduler_address():
                map_on_cluster(address, f"fit {name}", launch_job, [job], gpu_count=job.record.settings["devices"])
            else:
                with tracking_run.monitor_system_metrics() if tracking_run else nullcontext():
                    wrap_as_task("fit", launch_job)(job)
        finally:
            stop_event.set()
            logging_thread.join()
    job.checkpoint.unlink()
    job.curves_path.unlink(missing_ok=True)


def _poll_training_curves(job: Job, tracking_run: Run | None, stop_event: threading.Event) -> None:
    logged_count = 0
    finished = False
    while not finished:
        finished = stop_event.wait(_POLL_SECONDS)
        if job.curves_path.exists() and len(epochs := read_json(job.curves_path)) > logged_count:
            logged_count = len(epochs)
            last_epoch = epochs[-1]
            if get_scheduler_address():  # A remote job prints its progress only to the worker's log.
                log.info("%s, step %d: val %.1f", job.out.name, last_epoch["step"], 100 * last_epoch["val_miou"])
            if tracking_run:
                tracking_run.try_log_curves(epochs)
