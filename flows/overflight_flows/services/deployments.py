"""The work pool of a workspace, its queues, and its copy of `prefect.yaml` on a shared server."""

import socket
from pathlib import Path

from ruamel.yaml import YAML

from overflight.core.files import hash_values, write_file_atomically
from overflight.core.settings import read_yaml
from overflight_flows.workspace import Workspace

DEFAULT_POOL_NAME = "overflight"
MAPPING_QUEUE = "mapping"
POOL_LABEL = "overflight.work-pool"
"""The resource label with which an event names the pool of its workspace."""


def create_work_pool(root: Path, *, shared: bool) -> str:
    """Create the work pool of the workspace at `root`, and return its name, which is unique on the server.

    The first workspace on a server gets `overflight`, with a description that identifies it. Any other gets a suffix
    derived from its host and directory. If the server is not `shared`, an existing pool is reused, since the workspace
    may have moved.
    """
    # Prefect reads its settings when it is imported, so this must be imported after `connect_prefect`.
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    description = f"Runs the Overflight workspace {root} on {socket.gethostname()}."
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for name in (DEFAULT_POOL_NAME, f"{DEFAULT_POOL_NAME}-{hash_values(description)[:8]}"):
            try:
                client.create_work_pool(
                    WorkPoolCreate(name=name, type="process", description=description, base_job_template=template)
                )
            except ObjectAlreadyExists:
                if shared and client.read_work_pool(name).description not in (None, "", description):
                    continue
                client.update_work_pool(name, WorkPoolUpdate(description=description))
            break
    return name


def prepare_deployments_file(workspace: Workspace, pool: str) -> Path:
    """Return the path of `prefect.yaml` or, if `pool` has a suffix, of a copy whose deployments have it too."""
    original_path = workspace.root.resolve() / "prefect.yaml"
    if pool == DEFAULT_POOL_NAME:
        return original_path
    content = read_yaml(original_path)
    for deployment in content["deployments"]:
        deployment["name"] += pool.removeprefix(DEFAULT_POOL_NAME)
        if deployment.get("work_pool", {}).get("name") == DEFAULT_POOL_NAME:
            deployment["work_pool"]["name"] = pool
        for trigger in deployment.get("triggers") or ():
            if trigger.get("match", {}).get(POOL_LABEL) == DEFAULT_POOL_NAME:
                trigger["match"][POOL_LABEL] = pool
    copy_path = workspace.state / "prefect.yaml"
    with write_file_atomically(copy_path) as temporary_path:
        YAML(typ="safe", pure=True).dump(content, temporary_path)
    return copy_path


def group_queues(workspace: Workspace) -> list[list[str]]:
    """Return the queues of each worker of `workspace`. One worker maps, and the other serves every other queue."""
    deployments = read_yaml(workspace.root / "prefect.yaml")["deployments"]
    names = {deployment.get("work_pool", {}).get("work_queue_name") or "default" for deployment in deployments}
    groups = [sorted((names | {"default"}) - {MAPPING_QUEUE}), sorted(names & {MAPPING_QUEUE})]
    return [group for group in groups if group]
