"""Overflight's workspaces: DVC stages that run as Prefect flows and report to MLflow."""

import overflight  # noqa: F401  Disables telemetry before Prefect, DVC or MLflow is imported.
