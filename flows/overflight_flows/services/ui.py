"""`overflight ui`: the Prefect and MLflow servers, the work pool, the deployments and their workers."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight_flows.params import load_params
from overflight_flows.services.deployments import create_work_pool, group_queues, prepare_deployments_file
from overflight_flows.services.prefect_server import connect_prefect
from overflight_flows.services.processes import HOST, find_free_port, terminate_process_tree, wait_for_server
from overflight_flows.tracking.store import get_server_url, open_experiment, resolve_tracking_uri
from overflight_flows.workspace import Workspace

_WORKER_SETTINGS = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
"""By default a run waits up to 10 seconds for a worker, and a scheduled one occupies it 10 seconds early."""
_MODEL_TRAINING_QUERY = "workflowType=machine_learning"
_TOML_HEADER = "# Written by `overflight ui`, so that `prefect` finds its server from this folder.\n"
_GENERATED_TOML_PATTERN = re.compile(re.escape(_TOML_HEADER).encode() + rb'\[api\]\nurl = "[^"]*"\n')


def serve_ui(workspace: Workspace, prefect_port: int, mlflow_port: int) -> None:
    """Serve `workspace` until interrupted. A server that the environment specifies is used instead of a new one."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = workspace.root.resolve()
    state = workspace.state
    state.mkdir(exist_ok=True)
    log_file = state / "ui.log"
    # The worker's flows run `dvc` and `overflight`, which are in this interpreter's directory.
    os.environ["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    os.environ["OVERFLIGHT_WORKSPACE"] = str(root)
    with ExitStack() as stack:
        output = stack.enter_context(log_file.open("w"))

        def start_process(*arguments: str, **settings: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-m", *arguments]
            environment = os.environ | settings
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=root, env=environment
            )
            stack.callback(terminate_process_tree, process)
            return process

        servers = []
        runs_page = _get_runs_page_path(workspace)
        if not (mlflow_url := get_server_url()):
            mlflow_url = f"http://{HOST}:{find_free_port(mlflow_port)}"
            options = ["--backend-store-uri", resolve_tracking_uri(state), "--host", HOST, "--port", str(mlflow_port)]
            options += ["--artifacts-destination", str(state / "mlflow" / "served"), "--workers", "1"]
            servers.append(start_process("mlflow", "server", *options, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"))
        shared = bool(os.environ.get("PREFECT_API_URL"))
        api_url = connect_prefect(state, prefect_port)
        _write_prefect_toml(root, api_url)
        pool = create_work_pool(root, shared=shared)
        if start_process(
            "prefect",
            "--no-prompt",
            "deploy",
            "--all",
            "--prefect-file",
            str(prepare_deployments_file(workspace, pool)),
        ).wait():
            raise InputError(f"`prefect deploy --all` failed. See {log_file}.")
        if servers:
            wait_for_server(f"{mlflow_url}/health", lambda: servers[0].poll() is None, log_file)
        for queues in group_queues(workspace):
            options = ["--pool", pool, "--limit", "1", *(f"--work-queue={queue}" for queue in queues)]
            servers.append(start_process("prefect", "--no-prompt", "worker", "start", *options, **_WORKER_SETTINGS))
        print(f"Prefect: {api_url.removesuffix('/api')}\nMLflow:  {mlflow_url}{runs_page}")
        print(f"Run the pipeline from this directory with: prefect deployment run pipeline/{pool}")
        print("Stop with Ctrl-C.", flush=True)
        try:
            while all(server.poll() is None for server in servers):
                time.sleep(1)
        except KeyboardInterrupt:
            return
        raise InputError(f"a server stopped. See {log_file}.")


def _get_runs_page_path(workspace: Workspace) -> str:
    """Return the URL path, in MLflow's UI, of the runs table for the datasets of `workspace`."""
    params = load_params(workspace)
    names = [name for name in params.datasets if params.get_ensemble_members(name)]
    experiments = [open_experiment(workspace.state, name).id for name in names]
    if len(experiments) == 1:
        return f"/#/experiments/{experiments[0]}/runs?{_MODEL_TRAINING_QUERY}"
    if experiments:
        return f"/#/compare-experiments/s?experiments={quote(json.dumps(experiments))}&{_MODEL_TRAINING_QUERY}"
    return f"/#/experiments?{_MODEL_TRAINING_QUERY}"


def _write_prefect_toml(root: Path, api_url: str) -> None:
    path = root / "prefect.toml"
    if api_url.startswith(f"http://{HOST}:") and (
        not path.exists() or _GENERATED_TOML_PATTERN.fullmatch(path.read_bytes())
    ):
        write_text(path, f'{_TOML_HEADER}[api]\nurl = "{api_url}"\n')
