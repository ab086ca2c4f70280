"""Resolution of the MLflow store: the user's server, or SQLite inside the workspace."""

import logging
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import mlflow
from filelock import FileLock
from mlflow import MlflowClient, MlflowException

from overflight.core.errors import TransientError
from overflight.core.files import write_text
from overflight_flows.workspace import STATE_DIRECTORY, Workspace

_ENVIRONMENT_URI = os.environ.get("MLFLOW_TRACKING_URI")
"""Read once, since MLflow sets the variable itself."""
_SQLITE_PREFIX = "sqlite:///"
_MODEL_TRAINING_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Makes the UI show the runs table instead of the pages for language models."""
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


@dataclass(frozen=True)
class Experiment:
    """A dataset's experiment."""

    client: MlflowClient
    id: str


def prepare_local_store(state_directory: Path) -> str:
    """Return the URI of the store in `state_directory`, after updating its paths if the workspace has moved.

    MLflow stores absolute paths and has no API to change them, so after a move, and only then, this writes to its
    tables.
    """
    store_directory = state_directory / "mlflow"
    database = store_directory / "mlflow.db"
    location_file = store_directory / "location.txt"
    current_uri = store_directory.as_uri()
    previous_uri = location_file.read_text(encoding="utf-8") if location_file.exists() else current_uri
    if previous_uri != current_uri and database.exists():
        with closing(sqlite3.connect(database)) as connection, connection:
            for table, column in _PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (previous_uri, current_uri)
                )
    write_text(location_file, current_uri)
    return f"{_SQLITE_PREFIX}{quote(str(database))}"


def get_server_url() -> str | None:
    """Return `MLFLOW_TRACKING_URI` if it is a server URL, or None if it is unset, a database or a directory."""
    return (
        _ENVIRONMENT_URI
        if _ENVIRONMENT_URI and _ENVIRONMENT_URI.startswith(("http://", "https://", "databricks"))
        else None
    )


def resolve_tracking_uri(state_directory: Path | None) -> str:
    """Return `MLFLOW_TRACKING_URI` if it is set, or else the URI of the store in `state_directory`.

    A relative SQLite path is resolved against the original workspace, since a DVC experiment may run in a copy.
    """
    if not _ENVIRONMENT_URI:
        return prepare_local_store(state_directory or Workspace.find().state)
    if not _ENVIRONMENT_URI.startswith(_SQLITE_PREFIX):
        return _ENVIRONMENT_URI
    database = (
        (state_directory.parent if state_directory else Path()) / unquote(_ENVIRONMENT_URI.removeprefix(_SQLITE_PREFIX))
    ).resolve()
    if database.parts[-3:] == (STATE_DIRECTORY, "mlflow", "mlflow.db"):
        return prepare_local_store(database.parents[1])
    return f"{_SQLITE_PREFIX}{quote(str(database))}"


def connect_mlflow(state_directory: Path | None) -> MlflowClient:
    """Set MLflow's tracking URI for `state_directory`, and return a client."""
    # By default MLflow retries a dead server for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    for logger in ("mlflow", "alembic"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    mlflow.set_tracking_uri(resolve_tracking_uri(state_directory))
    return MlflowClient()


def open_experiment(state_directory: Path, name: str) -> Experiment:
    """Return experiment `name`, creating it if it is new and restoring it if it was deleted."""
    state_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(state_directory / "mlflow.lock"):
            client = connect_mlflow(state_directory)
            experiment = client.get_experiment_by_name(name)
            if experiment is None:
                artifacts = None if get_server_url() else (state_directory / "mlflow" / "artifacts" / name).as_uri()
                return Experiment(client, client.create_experiment(name, artifacts, _MODEL_TRAINING_TAGS))
            if experiment.lifecycle_stage == "deleted":
                client.restore_experiment(experiment.experiment_id)
            return Experiment(client, experiment.experiment_id)
    except MlflowException as error:
        store_description = (
            "the server at MLFLOW_TRACKING_URI" if get_server_url() else _ENVIRONMENT_URI or state_directory / "mlflow"
        )
        remedy = (
            "Start it, or unset the variable." if get_server_url() else "Move the store away to start an empty one."
        )
        raise TransientError(f"MLflow cannot use {store_description} ({error.error_code}). {remedy}") from error
