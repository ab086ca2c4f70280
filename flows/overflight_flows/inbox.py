"""The scheduled flow that maps each new flight in the inbox, and announces new labels with an event."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events import emit_event
from prefect.runtime import deployment, flow_run

from overflight.bundle.layout import DEFAULT_MODEL, resolve_bundle_directory
from overflight.core.errors import InputError
from overflight.core.files import hash_values
from overflight.data.map_options import MapOptions
from overflight_flows.drops import (
    DEFAULT_INBOX,
    DEFAULT_QUIET_SECONDS,
    FLIGHTS_DIRECTORY,
    LABELS_DIRECTORY,
    create_untracked_directory,
    find_complete_drops,
    find_new_labels,
)
from overflight_flows.mapping import (
    DEFAULT_MAX_DISTANCE,
    DEFAULT_MAX_UNSURE_FRACTION,
    declare_map_options,
    map_folder,
    open_model,
)
from overflight_flows.services.deployments import POOL_LABEL
from overflight_flows.services.run_lock import is_run_active
from overflight_flows.workspace import Workspace

LABELS_EVENT = "overflight.labels.arrived"
_SINGLE_FILE_SUFFIXES = (".tif", ".tiff", ".jp2", ".mp4", ".mov")
"""A mosaic or a video is a whole flight. A photo is not."""
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".zip")


@flow(name="inbox")
@declare_map_options(stored_only=True)
def process_inbox(
    inbox: str = DEFAULT_INBOX,
    out: str = "results",
    model: str = DEFAULT_MODEL,
    quiet_seconds: float = DEFAULT_QUIET_SECONDS,
    scheduler: str | None = None,
    max_distance: float = DEFAULT_MAX_DISTANCE,
    max_unsure_fraction: float = DEFAULT_MAX_UNSURE_FRACTION,
    **options: Any,
) -> None:
    """Map each new or changed flight into a result of its own, and emit an event if there are new labels.

    Args:
        inbox: The directory that holds `flights/FLIGHT` and `labels/DATASET/BATCH`.
        out: The directory in which each flight gets a result directory of its name.
        model: A bundle directory or an MLflow URI, such as `models:/NAME@champion`.
        quiet_seconds: A flight or batch is complete when none of its files has changed for this long.
        scheduler: The address of a Dask scheduler, whose workers then map batches in parallel.
        max_distance: A larger median distance from the training data is drift. 1 is the model's own limit.
        max_unsure_fraction: A larger fraction of unsure images is drift.
        **options: The options of `overflight map`.
    """
    workspace, logger = Workspace.find(), get_run_logger()
    _delete_late_runs()
    create_untracked_directory(Path(inbox))
    for name in (FLIGHTS_DIRECTORY, LABELS_DIRECTORY):
        Path(inbox, name).mkdir(exist_ok=True)
    # The event repeats until the labels are processed, so that none are lost while a run or the server is down.
    if not is_run_active(workspace) and (batches := find_new_labels(workspace, Path(inbox), quiet_seconds)):
        _emit_labels_event(inbox, quiet_seconds, [str(batch.path) for batch in batches])

    settings = {"model": model, "scheduler": scheduler, **options}
    flights = []
    for drop in find_complete_drops(workspace, Path(inbox, FLIGHTS_DIRECTORY), quiet_seconds):
        if drop.path.is_dir() or drop.path.suffix.lower() in _SINGLE_FILE_SUFFIXES:
            flights += [] if drop.is_processed(settings) else [drop]
        elif drop.path.suffix.lower() in _PHOTO_SUFFIXES:
            logger.warning("%s is not mapped. Put the photos of each flight into a directory.", drop.path)
    if not flights:
        logger.info("There is no new flight in %s.", Path(inbox, FLIGHTS_DIRECTORY).resolve())
        return
    MapOptions.from_keywords(**options)
    create_untracked_directory(Path(out))
    failed_names = []
    # A missing model fails this run before any flight is recorded as failed.
    with open_model(model) as bundle_directory:
        arguments = settings | {"model": str(resolve_bundle_directory(bundle_directory))}
        arguments |= {"max_distance": max_distance, "max_unsure_fraction": max_unsure_fraction}
        for flight in flights:
            paths = str(flight.path), str(Path(out, flight.path.name))
            state: Any = map_folder(*paths, **arguments, return_state=True)  # The overloads omit this `State`.
            if state.is_completed():
                flight.record_success()
                continue
            failed_names.append(flight.path.name)
            if isinstance(state.result(raise_on_failure=False), InputError):
                flight.record_failure(settings)
    if failed_names:
        raise InputError(f"not every input of {', '.join(failed_names)} was mapped. See the flight's own run.")


def _emit_labels_event(inbox: str, quiet_seconds: float, batch_paths: list[str]) -> None:
    """Emit `LABELS_EVENT` with the work pool's name, by which a trigger tells workspaces on one server apart."""
    with get_client(sync_client=True) as client:
        pool = client.read_flow_run(flow_run.id).work_pool_name or ""
    resource = {"prefect.resource.id": f"overflight.labels.{hash_values(pool, inbox)[:16]}", POOL_LABEL: pool}
    emit_event(LABELS_EVENT, resource, payload={"inbox": inbox, "quiet_seconds": quiet_seconds, "batches": batch_paths})


def _delete_late_runs() -> None:
    """Delete this deployment's overdue scheduled runs, such as after a long flight. This run does their work."""
    if not deployment.id:
        return
    late_runs = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [deployment.id]},
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
            "tags": {"all_": ["auto-scheduled"]},
        }
    )
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=late_runs):
            client.delete_flow_run(run.id)
