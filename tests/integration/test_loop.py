"""From dropped labels to a new champion, and from a dropped flight to its report, with real DVC, Prefect and MLflow."""

import shutil

import pytest
from prefect.client.orchestration import SyncPrefectClient

from overflight.core.files import write_json, write_text
from overflight.core.scheme import load_scheme
from overflight.core.settings import read_yaml
from overflight.demo.scenes import write_bdci
from support.label_batches import write_land_batch, write_water_batch
from support.samples import LAND_SCHEME
from support.stub_bundle import create_stub_bundle
from support.workspace_runner import (
    FAST_MEMBER,
    FAST_STUDENT,
    WorkspaceRunner,
    build_deployment_command,
    is_reachable,
    wait_until,
)

REGISTER_SCRIPT = """
import pathlib
from overflight.core.files import hash_file
from overflight_flows.tracking import registry, runs, store
stub = pathlib.Path("../stub")
experiment = store.open_experiment(pathlib.Path(".overflight").resolve(), "land")
with runs.open_run(experiment, runs.RunSpec("run", "0", {}, {"land": "0"})) as run:
    example = pathlib.Path("data/land/images/T000000.jpg").read_bytes()
    version = registry.register_bundle(run, "land", stub, hash_file(stub / "bundle.json"), example)
experiment.client.set_registered_model_alias("land", "champion", version)
"""


def create_workspace(directory):
    """Return an untrained workspace whose champion is a stub, which knows none of the dataset's colours."""
    workspace = WorkspaceRunner(directory)
    write_bdci(directory / "source", 30)
    workspace.run_command("overflight", "init", str(workspace.root), "--profile", "cpu")
    workspace.run_command("overflight", "import", "bdci", "../source", "--name", "land")
    small_params = {"members": {"one": dict(FAST_MEMBER)}, "student": dict(FAST_STUDENT), "predict": {}}
    workspace.edit_params(lambda land: land.update(small_params), "land")
    create_stub_bundle(directory / "stub", LAND_SCHEME)
    workspace.run_command("python", "-c", REGISTER_SCRIPT)
    inbox_settings = {"parameters": {"model": "models:/land@champion", "quiet_seconds": 0}, "schedules": []}
    workspace.edit_yaml("prefect.yaml", lambda file: file["deployments"][2].update(inbox_settings))
    return workspace


def read_flow_runs(workspace, deployment_name):
    with SyncPrefectClient(f"{workspace.prefect_url}/api") as server:
        deployment = server.read_deployment_by_name(deployment_name)
        return [run for run in server.read_flow_runs() if run.deployment_id == deployment.id]


def read_drift_events(workspace):
    with SyncPrefectClient(f"{workspace.prefect_url}/api") as server:
        request = {"filter": {"event": {"name": ["overflight.drift.detected"]}}}
        return server.request("POST", "/events/filter", json=request).json()["events"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A workspace that got two valid batches of labels, an invalid one, and a flight during and after training."""
    runner = create_workspace(tmp_path_factory.mktemp("loop"))
    inbox, labels_deployment = runner.root / "inbox", "labels/overflight-labels"

    def poll_inbox(**parameters):
        runner.run_command(*build_deployment_command("inbox/overflight-inbox", **parameters))

    with runner.serve_ui() as process:
        poll_inbox()
        write_land_batch(inbox / "labels/land/June survey")
        write_water_batch(inbox / "labels/land/ponds")
        write_json(inbox / "labels/land/ponds/classes.yaml", load_scheme("water").model_dump(exclude_none=True))
        write_text(inbox / "labels/land/broken/notes.txt", "No image.")
        poll_inbox()
        wait_until(lambda: any(run.state.is_running() for run in read_flow_runs(runner, labels_deployment)), 60, 1)
        shutil.copytree(inbox / "labels/land/ponds/images", inbox / "flights/monday")
        poll_inbox(model="../stub", max_distance=1e6, max_unsure_fraction=1)
        runner.was_mapped_during_training = read_flow_runs(runner, labels_deployment)[0].state.is_running()
        wait_until(lambda: read_flow_runs(runner, labels_deployment)[0].state.is_final(), 900, 3)
        shutil.copytree(inbox / "flights/monday", inbox / "flights/tuesday")
        poll_inbox(max_unsure_fraction=-1)
        wait_until(lambda: read_drift_events(runner), 60, 1)
        runner.drift_events, runner.label_runs = read_drift_events(runner), read_flow_runs(runner, labels_deployment)
        with SyncPrefectClient(f"{runner.prefect_url}/api") as server:
            runner.artifacts = [artifact.data for artifact in server.read_artifacts() if artifact.key == "map-result"]
        process.terminate()
        runner.ui_status = process.wait(60)
    return runner


def test_labels_deployment_dropped_labels_make_new_champion(workspace: WorkspaceRunner):
    assert workspace.create_mlflow_client().get_model_version_by_alias("land", "champion").version == 2
    [run] = workspace.label_runs
    assert run.state.is_failed() and "broken" in run.state.message and "ponds" not in run.state.message
    batches = read_yaml(workspace.root / "params.yaml")["datasets"]["land"]["extra"]
    assert len(batches) == 2 and 0.4 < sum(batch["share"] for batch in batches.values()) <= 0.501
    assert not workspace.find_stale_stages()


def test_labels_deployment_reports_scores_of_each_batch(workspace: WorkspaceRunner):
    score = workspace.read_json("reports/land/metrics.json")["test"]["sets"]["land-inbox-ponds"]["iou"]["water"]
    client = workspace.create_mlflow_client()
    [run] = client.search_runs([client.get_experiment_by_name("land").experiment_id], "run_name = 'student'")
    assert run.data.metrics["test/sets/land-inbox-ponds/iou/water"] == score
    assert "land-inbox-ponds, with a weight of" in (workspace.root / "reports/land/report.html").read_text()
    assert "land-inbox-ponds" in (workspace.root / "models/land/README.md").read_text()


def test_inbox_deployment_maps_each_flight_once_without_waiting(workspace: WorkspaceRunner):
    assert workspace.was_mapped_during_training and len(workspace.artifacts) == 2
    assert "model" not in workspace.read_json("results/monday/model.json")
    assert workspace.read_json("results/tuesday/model.json")["model"] == "models:/land/2"
    for name in ("monday", "tuesday"):
        report = workspace.root / "results" / name / "report.html"
        assert report.exists() and any(str(report) in text and "16 of 16" in text for text in workspace.artifacts)
    assert "results" not in workspace.run_command("git", "status", "--short")


def test_inbox_deployment_logs_drift_and_suggests_images(workspace: WorkspaceRunner):
    client = workspace.create_mlflow_client()
    experiment_id = client.get_experiment_by_name("overflight flights").experiment_id
    runs = {run.info.run_name: run.data for run in client.search_runs([experiment_id])}
    assert runs["tuesday"].params["model"] == "models:/land/2"
    assert runs["tuesday"].metrics.keys() == {"image_count", "distance", "unsure_fraction"}
    assert runs["drift of land"].metrics == runs["tuesday"].metrics
    [event] = workspace.drift_events
    assert event["payload"]["distance"] == runs["tuesday"].metrics["distance"]
    assert list(workspace.root.glob("results/tuesday.suggestions/to-label/*.json"))
    assert not (workspace.root / "results/monday.suggestions").exists()


def test_ui_terminate_stops_servers(workspace: WorkspaceRunner):
    assert workspace.ui_status == 0
    for url in (f"{workspace.prefect_url}/api/health", f"{workspace.mlflow_url}/health"):
        wait_until(lambda url=url: not is_reachable(url))
