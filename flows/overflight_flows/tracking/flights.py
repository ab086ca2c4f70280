"""Mapped flights in MLflow: one run for each, and one run whose curves show drift from flight to flight."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowException

from overflight.core.errors import TransientError
from overflight.core.files import hash_values
from overflight_flows.tracking.runs import RunSpec, open_run
from overflight_flows.tracking.store import open_experiment
from overflight_flows.workspace import Workspace

EXPERIMENT_NAME = "overflight flights"
"""Contains a space, so it cannot collide with a dataset name."""


def log_flight(
    workspace: Workspace, output_directory: Path, origin: Mapping[str, Any], metrics: Mapping[str, float]
) -> None:
    """Log `metrics` of the flight in `output_directory`, which the model with `origin` (`model.json`) mapped.

    Repeating a run with the same result logs nothing new.
    """
    model_name = origin["name"]
    datasets = {model_name: origin["data_hash"]}
    settings = {"out": str(output_directory.resolve()), "model": model_name} | dict(origin)
    try:
        experiment = open_experiment(workspace.state, EXPERIMENT_NAME)
        client = experiment.client
        spec = RunSpec(output_directory.name, hash_values(settings, metrics), settings, datasets)
        with open_run(experiment, spec) as run:
            if client.get_run(run.id).data.metrics:
                return
            run.log_scores(metrics)
        history_spec = RunSpec(f"drift of {model_name}", hash_values("drift", model_name), {}, datasets)
        with open_run(experiment, history_spec) as history:
            step = len(client.get_metric_history(history.id, "image_count"))
            for name, value in metrics.items():
                client.log_metric(history.id, name, value, step=step)
    except MlflowException as error:
        raise TransientError(f"MLflow failed ({error.message[:200]}). Check its server.") from error
