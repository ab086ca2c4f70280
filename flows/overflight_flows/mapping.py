"""The Prefect flow for `overflight map`, which `prefect.yaml` deploys."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact

from overflight.bundle.layout import is_mlflow_uri
from overflight.core.errors import InputError
from overflight.core.files import read_json
from overflight.data.map_options import MapOptions, get_metavar, is_stored_option
from overflight.data.situation_files import SITUATION_HTML, SITUATION_JSON
from overflight_flows.services.cluster import count_slots, get_scheduler_address, map_on_cluster
from overflight_flows.stages.common.tasks import wrap_as_task
from overflight_flows.workspace import Workspace

if TYPE_CHECKING:
    from overflight.mapping.inputs import InputFile
    from overflight.mapping.mapper import InputResult, MapJob
    from overflight.mapping.summary import Row

DEFAULT_MAX_DISTANCE, DEFAULT_MAX_UNSURE_FRACTION = 1.0, 0.5
_MAX_BATCH_SIZE = 50
_MAX_ARTIFACT_ROWS = 50


def declare_map_options(*, stored_only: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that replaces `**options` by a documented parameter for each field of `MapOptions`.

    Prefect builds a deployment's form and validation from the signature. `stored_only` omits the options that apply
    to a single call, such as `review`.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        *parameters, _ = inspect.signature(function).parameters.values()
        docstring_lines = []
        for name, field in MapOptions.model_fields.items():
            if stored_only and not is_stored_option(name):
                continue
            is_text = field.annotation in (Path | None, str | None)
            # `--param` parses its value as JSON, so a number or a list does not arrive as text.
            value_type: Any = bool if not get_metavar(name) else str if is_text else str | float | list[Any]
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=value_type | None))
            description = str(field.description)
            docstring_lines.append(f"        {name}: {description[0].upper()}{description[1:]}.\n")

        def call_with_keywords(*args: Any, **kwargs: Any) -> None:
            function(**signature.bind(*args, **kwargs).arguments)

        signature = inspect.Signature(parameters, return_annotation=None)
        for attribute in ("__module__", "__name__", "__qualname__"):
            setattr(call_with_keywords, attribute, getattr(function, attribute))
        call_with_keywords.__signature__ = signature  # type: ignore[attr-defined]
        call_with_keywords.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        head = inspect.cleandoc(function.__doc__ or "").partition("    **options:")[0]
        call_with_keywords.__doc__ = head + "".join(line.removeprefix("    ") for line in docstring_lines)
        return call_with_keywords

    return decorate


@flow(name="map", flow_run_name="map {folder}")
@declare_map_options(stored_only=False)
def map_folder(
    folder: str,
    out: str,
    model: str | None = None,
    scheduler: str | None = None,
    max_distance: float = DEFAULT_MAX_DISTANCE,
    max_unsure_fraction: float = DEFAULT_MAX_UNSURE_FRACTION,
    **options: Any,
) -> None:
    """Run `overflight map` as a flow, and log the flight's drift. Paths may be relative to the workspace.

    Args:
        folder: The input directory of photos and mosaics. Leave it empty to apply only options to `out`.
        out: The output directory. Inputs that already have results there are skipped.
        model: A bundle directory or an MLflow URI. By default the model that `out` stores, or the packaged one.
        scheduler: The address of a Dask scheduler, whose workers then map batches in parallel.
        max_distance: A larger median distance from the training data is drift. 1 is the model's own limit.
        max_unsure_fraction: A larger fraction of unsure images is drift.
        **options: The options of `overflight map`.
    """
    # These are slow to import, and the inbox imports this module every minute.
    from overflight.mapping.run import map_imagery
    from overflight.mapping.settings import select_model
    from overflight.mapping.summary import Status
    from overflight_flows.drift import report_drift

    model = select_model(model, Path(out), has_inputs=bool(folder), remove=options.get("remove"))
    address = scheduler or get_scheduler_address()
    limits = {"distance": max_distance, "unsure_fraction": max_unsure_fraction}
    with open_model(model) if model else nullcontext() as bundle_directory:
        distribute = partial(_map_distributed, address) if address else None
        rows = wrap_as_task("map", map_imagery)(folder or [], out, bundle_directory, spread=distribute, **options)
        drift = wrap_as_task("measure drift", report_drift)(Path(folder), Path(out), rows, limits)
    heading = f"Mapped {sum(row['status'] == Status.OK for row in rows)} of {len(rows)} inputs of {folder or out}."
    _publish_result(Path(out).resolve(), rows, [heading, drift])
    if failure_count := sum(row["status"] == Status.FAILED for row in rows):
        raise InputError(
            f"{failure_count} of {len(rows)} inputs could not be mapped. {out}/summary.csv gives the reasons."
        )


def open_model(model: str) -> AbstractContextManager[str | Path]:
    """Return a context for `model`. An MLflow URI is downloaded into the workspace, which Dask workers can access."""
    if not is_mlflow_uri(model):
        return nullcontext(model)
    from overflight_flows.tracking.registry import fetch_bundle

    return fetch_bundle(model, Workspace.find().state)


def _publish_result(output_directory: Path, rows: "list[Row]", lines: list[str]) -> None:
    """Log `lines`, the totals and the paths of the reports, and publish them and `rows` as artifacts of the run."""
    if (model_path := output_directory / "model.json").exists():
        origin = read_json(model_path)
        lines.append(f"Model: {origin.get('model', origin['name'])}")
    if (output_directory / SITUATION_JSON).exists():
        totals = read_json(output_directory / SITUATION_JSON)["buildings"]
        lines.append(f"Buildings: {', '.join(f'{count} {key}'.replace('_', ' ') for key, count in totals.items())}.")
        lines.append(f"Situation: {output_directory / SITUATION_HTML}")
    lines = [*filter(None, lines), f"Report: {output_directory / 'report.html'}"]
    get_run_logger().info("\n".join(lines))
    # An indented block is literal text in Markdown, whatever the file names contain.
    literal_block = "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())
    create_markdown_artifact(literal_block, "map-result", "What was mapped, and where the report is")
    columns = ("image", "status", "flooded", "flood_score", "unsure", "reason")
    ranked_rows = sorted(rows, key=lambda row: (row["status"] != "failed", -row.get("flood_score", 0)))
    table = [{key: row.get(key) for key in columns} for row in ranked_rows[:_MAX_ARTIFACT_ROWS]]
    create_table_artifact(table, "map", "Failed and most flooded")


def _map_distributed(address: str, job: "MapJob", inputs: "list[InputFile]") -> "list[InputResult]":
    batch_size = max(1, min(_MAX_BATCH_SIZE, -(-len(inputs) // count_slots(address))))
    batches = [(job, inputs[start : start + batch_size]) for start in range(0, len(inputs), batch_size)]
    return [result for results in map_on_cluster(address, "map a batch", _map_batch, batches) for result in results]


def _map_batch(batch: "tuple[MapJob, Sequence[InputFile]]") -> "list[InputResult]":
    from overflight.mapping.mapper import Mapper

    return Mapper(batch[0]).map_inputs(batch[1])
