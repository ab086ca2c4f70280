"""MLflow access for commands: downloading a registered model, and logging an evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from overflight.evaluation.comparison import Comparison


@contextmanager
def resolve_model(model: str) -> Iterator[str | Path]:
    """Yield `model` unchanged, or a temporary download of its bundle if it is an MLflow URI."""
    from overflight.bundle.layout import is_mlflow_uri

    if not is_mlflow_uri(model):
        yield model
        return
    from overflight_flows.tracking.registry import fetch_bundle

    with fetch_bundle(model) as bundle_directory:
        yield bundle_directory


def track_evaluation(comparison: "Comparison", settings: dict[str, str], output_directory: Path) -> None:
    """Log `comparison`, `settings` and `output_directory` to MLflow, if it is installed and this is a workspace."""
    from overflight_flows.workspace import Workspace

    if (workspace := Workspace.find_optional()) and find_spec("mlflow"):
        from overflight_flows.tracking.evaluations import EXPERIMENT_NAME, log_evaluation

        log_evaluation(workspace, comparison, settings, output_directory)
        print(f"Logged to the MLflow experiment '{EXPERIMENT_NAME}'.")
