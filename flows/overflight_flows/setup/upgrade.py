"""`overflight sync`: updating a workspace to match its settings and this version of Overflight."""

import logging
import os
import shutil

from ruamel.yaml import YAML

from overflight.core.errors import TransientError
from overflight.core.files import write_file_atomically
from overflight.core.settings import read_yaml
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.params import load_params
from overflight_flows.services.deployments import MAPPING_QUEUE
from overflight_flows.setup.init import TEMPLATE_DIRECTORY
from overflight_flows.workspace import Workspace

log = logging.getLogger(__name__)


def sync_workspace(workspace: Workspace) -> None:
    """Rewrite `dvc.yaml` of `workspace`, and migrate its `prefect.yaml` and its registered model versions."""
    sync_dvc_yaml(workspace)
    for name in ("code", "libraries"):  # Symbolic links to the installed packages, which releases before 0.3 created.
        shutil.rmtree(workspace.state / name, ignore_errors=True)
    _upgrade_deployments(workspace)
    if not os.environ.get("MLFLOW_TRACKING_URI") and not (workspace.state / "mlflow").exists():
        return
    # MLflow takes seconds to import.
    from mlflow import MlflowException

    from overflight_flows.tracking.registry import migrate_versions
    from overflight_flows.tracking.store import connect_mlflow

    try:
        client = connect_mlflow(workspace.state)
        for name in load_params(workspace).datasets:
            for version in migrate_versions(client, name):
                log.info("models:/%s/%s now loads with this version of Overflight.", name, version)
    except MlflowException as error:
        raise TransientError(
            f"dvc.yaml is up to date, but MLflow failed ({error.message[:200]}). Check its server, and run again."
        ) from error


def _upgrade_deployments(workspace: Workspace) -> None:
    """Add the queue `mapping` and the inbox to a `prefect.yaml` that names no queue, as before version 0.3."""
    path = workspace.root / "prefect.yaml"
    deployments = (path.exists() and (read_yaml(path) or {}).get("deployments")) or []
    if not deployments or any(entry.get("work_pool", {}).get("work_queue_name") for entry in deployments):
        return
    yaml = YAML()
    yaml.width = 200
    yaml.preserve_quotes = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    content = yaml.load(path.read_bytes())
    for entry in content["deployments"]:
        if entry.get("entrypoint") == "overflight_flows.mapping.map_folder" and "work_pool" in entry:
            entry["work_pool"]["work_queue_name"] = MAPPING_QUEUE
    content["deployments"] += [
        entry
        for entry in yaml.load((TEMPLATE_DIRECTORY / "prefect.yaml").read_bytes())["deployments"]
        if entry["entrypoint"].split(".")[1] in ("inbox", "labels")
    ]
    with write_file_atomically(path) as temporary_path:
        yaml.dump(content, temporary_path)
    log.info("%s now has the deployments of the inbox.", path)
