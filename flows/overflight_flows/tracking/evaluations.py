"""The results of `overflight evaluate` in MLflow."""

from pathlib import Path

from mlflow import MlflowException

from overflight.core.errors import TransientError
from overflight.core.files import hash_values
from overflight.evaluation.comparison import Comparison
from overflight.evaluation.evaluate import COMPARISON_FILENAME, REPORT_FILENAME, TABLE_FILENAME
from overflight_flows.tracking.runs import RunSpec, open_run
from overflight_flows.tracking.store import open_experiment
from overflight_flows.workspace import Workspace

EXPERIMENT_NAME = "overflight evaluate"
"""Contains a space, so it cannot collide with a dataset name."""


def log_evaluation(
    workspace: Workspace, comparison: Comparison, settings: dict[str, str], output_directory: Path
) -> None:
    """Log one run for each model of `comparison`, with the report in `output_directory`.

    Repeating an evaluation of the same model reuses its run.
    """
    try:
        experiment = open_experiment(workspace.state, EXPERIMENT_NAME)
        for name, model in comparison.models.items():
            key = hash_values(model.origin, comparison.data_hash, comparison.scheme.model_dump(), settings)
            datasets = {settings["images"][-400:]: comparison.data_hash}
            with open_run(
                experiment, RunSpec(name, key, settings | model.origin, datasets, context="evaluation")
            ) as run:
                interval = comparison.bootstrap.describe_interval(model.resamples["miou"])
                run.log_scores(comparison.metrics[name] | {"miou_interval": interval})
                for file in (REPORT_FILENAME, TABLE_FILENAME, COMPARISON_FILENAME):
                    run.log_files(output_directory / file)
    except MlflowException as error:
        raise TransientError(
            f"the results are in {output_directory}, but MLflow failed "
            f"({error.message[:200]}). Check its server, and run again."
        ) from error
