"""Workspaces outside the checkout, run by an installed copy of Overflight."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import httpx
from mlflow import MlflowClient
from ruamel.yaml import YAML

from overflight.core.files import read_json
from overflight_flows.services.processes import find_free_port, terminate_process_tree
from support.samples import TINY_NETWORK

CHECKOUT = Path(__file__).parents[2]
FAST_MEMBER = TINY_NETWORK | {"family": "fpn", "crop": 64, "steps": 40, "epochs": 2, "learning_rate": 0.01}
FAST_STUDENT = FAST_MEMBER | {"steps": 10, "epochs": 1, "learning_rate": 0.001}


class WorkspaceRunner:
    """Runs commands in a workspace under `directory`, with the checkout's code or a private install of it."""

    def __init__(self, directory):
        self.directory, self.root = directory, directory / "work space"
        directory.mkdir(exist_ok=True)
        code_paths = directory / "code", CHECKOUT / "components", CHECKOUT / "flows"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_API", "MLFLOW_TRA"))
        }
        self.env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.env |= {"PYTHONPATH": os.pathsep.join(map(str, code_paths)), "PREFECT_HOME": str(directory / "prefect")}
        self.env |= dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME", "EMAIL"), "tests")

    def install_package(self, source_type) -> "WorkspaceRunner":
        """Install the working tree without dependencies. `source_type` is "wheel" or "git"."""
        tree = self.directory / "tree"
        for name in ("components", "flows"):
            shutil.copytree(CHECKOUT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE.md", ".gitignore"):
            shutil.copy(CHECKOUT / name, tree)
        offline_flags = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
        if source_type == "wheel":
            self.run_command("pip", "wheel", *offline_flags, "--wheel-dir", "wheels", str(tree))
            source = next(self.directory.glob("wheels/*.whl"))
        else:
            for command in (["init"], ["add", "--all"], ["commit", "--message", "Overflight"]):
                self.run_command("git", "-C", "tree", *command)
            source = f"git+{tree.as_uri()}"
        self.run_command("pip", "install", *offline_flags, "--target", "code", str(source))
        assert str(self.directory / "code") in self.run_command(
            "python", "-c", "import overflight; print(overflight.__file__)"
        )
        return self

    def copy_workspace(self, **env) -> "WorkspaceRunner":
        """Return a runner with the variables `env` on a copy of the workspace, for a test that changes it."""
        runner = copy.copy(self)
        runner.root, runner.env = self.directory / f"copy {uuid4().hex[:8]}", self.env | env
        shutil.copytree(self.root, runner.root, symlinks=True, ignore=shutil.ignore_patterns("prefect", "prefect.toml"))
        return runner

    @contextmanager
    def serve_ui(self):
        """Run `overflight ui`, and set `prefect_url`, `mlflow_url`, `runs_page` and `pipeline_deployment`."""
        ports = ["--prefect-port", str(find_free_port()), "--mlflow-port", str(find_free_port())]
        process = self.start_process("overflight", "ui", *ports)
        try:
            self.prefect_url, self.runs_page, self.pipeline_deployment = (
                process.stdout.readline().split()[-1] for _ in range(3)
            )
            self.mlflow_url = self.runs_page.partition("/#")[0]
            yield process
        finally:
            terminate_process_tree(process)

    def edit_yaml(self, filename, update):
        content = YAML().load(self.root / filename)
        update(content)
        YAML().dump(content, self.root / filename)

    def find_stale_stages(self):
        return json.loads(self.run_command("dvc", "status", "--json")).keys()

    def run_command(self, *command, expected_status=0, **env):
        directory = self.root if self.root.exists() else self.directory
        result = subprocess.run(command, cwd=directory, env=self.env | env, capture_output=True, text=True, timeout=900)
        output = result.stdout + result.stderr
        assert result.returncode == expected_status and "Traceback" not in output, output
        return output

    def start_process(self, *command, **options):
        return subprocess.Popen(command, cwd=self.root, env=self.env, stdout=subprocess.PIPE, text=True, **options)

    def run_dvc_repro(self, *arguments, **env):
        return set(re.findall(r"Running stage '(.+)'", self.run_command("dvc", "repro", *arguments, **env)))

    def edit_params(self, update, dataset):
        self.edit_yaml("params.yaml", lambda params: update(params["datasets"][dataset]))

    def read_json(self, path):
        return read_json(self.root / path)

    def create_mlflow_client(self):
        uri = f"sqlite:///{self.root}/.overflight/mlflow/mlflow.db"
        return MlflowClient(uri, uri)


def build_deployment_command(name, **parameters):
    return "prefect", "deployment", "run", name, "--watch", "--watch-interval", "2", "--params", json.dumps(parameters)


def wait_until(condition, timeout=120, interval=0.05):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def is_reachable(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
