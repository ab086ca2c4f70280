"""The drift of a mapped flight from its model's training data, and the images that are most useful to label."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from prefect.events import emit_event

from overflight.bundle.bundle import Bundle
from overflight.core.errors import InputError, TransientError
from overflight.core.files import hash_values
from overflight.data.read_options import ReadOptions
from overflight.evaluation.suggest import TO_LABEL_DIRECTORY, suggest_images
from overflight.mapping.output import ResultStore
from overflight.mapping.settings import StoredSettings, read_settings
from overflight.mapping.summary import Row, Status
from overflight_flows.tracking.flights import log_flight
from overflight_flows.workspace import Workspace

log = logging.getLogger(__name__)

DRIFT_EVENT = "overflight.drift.detected"
_CANDIDATE_COUNT, _SUGGESTION_COUNT = 60, 20


def compute_drift_metrics(rows: Sequence[Row]) -> dict[str, float]:
    """Return the metrics of the mapped `rows` of `summary.csv`. `distance` is 1 at the model's limit."""
    metrics = {"image_count": len(rows), "unsure_fraction": fmean(row["unsure"] for row in rows)}
    distances = [row["distance"] for row in rows if row.get("distance") is not None]
    return metrics | {"distance": median(distances)} if distances else metrics


def report_drift(source: Path, output_directory: Path, rows: Sequence[Row], limits: dict[str, float]) -> str:
    """Log the drift metrics of a flight and, if one exceeds its limit, suggest images and emit `DRIFT_EVENT`.

    Args:
        source: The flight's file or directory.
        output_directory: Its result directory. The suggestions go beside it.
        rows: Its rows of `summary.csv`.
        limits: The largest value of each metric that is no drift.

    Returns:
        A description of the metrics for the user, or "" if nothing was mapped.
    """
    settings = read_settings(ResultStore(output_directory))
    if not settings or not (rows := [row for row in rows if row["status"] == Status.OK]):
        return ""
    metrics, origin = compute_drift_metrics(rows), settings.origin
    try:
        log_flight(Workspace.find(), output_directory, origin, metrics)
    except TransientError as error:
        log.warning("The flight is mapped, but its metrics were not logged: %s", error)
    exceeded_names = [name for name, limit in limits.items() if metrics.get(name, 0) > limit]
    description = f"{metrics['unsure_fraction']:.0%} of the images are unsure."
    if "distance" in metrics:
        description += f" Their median distance from the training data is {metrics['distance']:.2f}."
    if not exceeded_names:
        return description
    suggestions_directory = output_directory.resolve().with_name(f"{output_directory.resolve().name}.suggestions")
    advice = _suggest_images(source, suggestions_directory, rows, settings)
    flight_id = hash_values(str(output_directory.resolve()))[:16]
    emit_event(
        DRIFT_EVENT,
        {
            "prefect.resource.id": f"overflight.flight.{flight_id}",
            "prefect.resource.name": output_directory.name,
        },
        payload={
            "model": origin.get("model", origin["name"]),
            "out": str(output_directory.resolve()),
            "exceeded": exceeded_names,
            "advice": advice,
            **metrics,
        },
    )
    log.warning("Drift in %s: %s %s", output_directory, description, advice)
    return f"Drift: {description} {advice}"


def _suggest_images(source: Path, directory: Path, rows: Sequence[Row], settings: StoredSettings) -> str:
    """Run `overflight suggest` into `directory` on the least familiar of `rows`, and return advice for the user."""
    ranked_rows = sorted(rows, key=lambda row: (not row["unsure"], -(row.get("distance") or 0)))
    paths = [path for row in ranked_rows[:_CANDIDATE_COUNT] if (path := source / row["image"]).is_file()]
    options, bundle = settings.options, Bundle(settings.model, threads=1)
    try:
        read_options = ReadOptions(options.bands, options.scale, options.resolution)
        suggest_images(paths or [source], directory, bundle, _SUGGESTION_COUNT, read_options)
    except InputError as error:
        log.info("No images were suggested: %s", error)
        return "Review the unsure buildings and roads of this result, and add it to the labels."
    return f"Label the images in {directory / TO_LABEL_DIRECTORY}."
