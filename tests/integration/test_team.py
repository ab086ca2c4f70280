"""A workspace installed from a wheel, run by Prefect deployments on a Dask cluster."""

import base64
import io
import json
import re
import shutil
import subprocess
from contextlib import ExitStack

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from prefect.client.orchestration import SyncPrefectClient

from overflight import map_imagery, read_photo
from overflight.core.errors import InputError
from overflight.core.files import read_json
from overflight.datasets.dataset import load_dataset
from overflight.demo.flight import FlightPlan, write_flight
from overflight.demo.scenes import write_floodnet
from overflight.vqa.asking import answer_question_file
from overflight.vqa.scoring import score_answers
from overflight_flows.services.processes import find_free_port, terminate_process_tree
from overflight_flows.setup.edit_params import override_params
from overflight_flows.workspace import Workspace
from support.samples import FLOOD_SCHEME
from support.stub_bundle import UTM_GEOREFERENCE, create_stub_bundle, write_raster
from support.synthetic_town import (
    HOUSES,
    UTM_CRS,
    create_house_polygon,
    create_town_mask,
    render_textured_image,
    write_layer,
)
from support.workspace_runner import (
    FAST_MEMBER,
    FAST_STUDENT,
    WorkspaceRunner,
    build_deployment_command,
    is_reachable,
    wait_until,
)

SMALL_CLASSIFIER = {"encoder": "test_resnet", "pretrained": False, "side": 64}
CHAMPION, RESOLUTION_M = "models:/flood@champion", 0.25
PHOTOS_DIRECTORY = "../source/test/test-org-img"


def find_training_processes(worker):
    """Return the training subprocesses of the Dask process `worker`."""
    try:
        return [
            child for child in psutil.Process(worker.pid).children() if "overflight.training.worker" in child.cmdline()
        ]
    except psutil.Error:
        return []


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    runner = WorkspaceRunner(tmp_path_factory.mktemp("team")).install_package("wheel")
    write_floodnet(runner.directory / "source", (24, 6, 6))
    for index in range(3):
        (runner.directory / "source/Unlabeled/image").mkdir(parents=True, exist_ok=True)
        Image.open(runner.directory / f"source/train/train-org-img/100{index}.jpg").rotate(180).save(
            runner.directory / f"source/Unlabeled/image/{index}.jpg"
        )
    runner.run_command("overflight", "init", str(runner.root), "--profile", "cpu")
    runner.run_command("overflight", "import", "floodnet", "../source", "--name", "flood")
    small_params = {
        "members": {"one": FAST_MEMBER | {"steps": 120, "epochs": 4}, "two": FAST_MEMBER | {"steps": 120, "epochs": 4}},
        "predict": {"views": ["identity"]},
        "student": dict(FAST_STUDENT),
        "classifiers": {"net": SMALL_CLASSIFIER | {"steps": 5}},
        "features": dict(SMALL_CLASSIFIER),
        "answerers": {"mfb": {"family": "mfb", "width": 32, "epochs": 3}},
    }
    runner.edit_params(lambda flood: flood.update(small_params), "flood")
    flaky_stage = {"cmd": "test -e ../tried || { touch ../tried; exit 75; }; touch flaky.txt", "outs": ["flaky.txt"]}
    runner.edit_yaml("dvc.yaml", lambda graph: graph["stages"].update(flaky=flaky_stage))
    runner.edit_yaml("prefect.yaml", lambda file: file["deployments"][0].update(schedules=[{"cron": "0 2 29 2 *"}]))
    runner.edit_yaml("prefect.yaml", lambda file: file["deployments"][2].update(schedules=[]))

    dask_port = find_free_port()
    runner.dask = f"tcp://127.0.0.1:{dask_port}"
    with ExitStack() as stack:

        def start_service(*command, **options):
            process = runner.start_process(*command, **options)
            stack.callback(terminate_process_tree, process)
            return process

        loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        start_service("dask", "scheduler", *loopback_options, "--port", str(dask_port), stderr=subprocess.DEVNULL)
        worker_command = [
            "dask",
            "worker",
            runner.dask,
            *loopback_options,
            "--nthreads",
            "1",
            "--no-nanny",
            "--resources",
            "GPU=1",
        ]
        runner.workers = [start_service(*worker_command, stderr=subprocess.DEVNULL) for _ in range(2)]
        stack.enter_context(runner.serve_ui())
        runner.env["PREFECT_API_URL"] = f"{runner.prefect_url}/api"
        train_with_worker_loss(runner)
        yield runner


def read_task_runs(workspace: WorkspaceRunner):
    with SyncPrefectClient(f"{workspace.prefect_url}/api") as server:
        return server.read_task_runs()


def train_with_worker_loss(workspace: WorkspaceRunner):
    """Run the deployment. Meanwhile start a second run, and kill one Dask worker, whose training process must end."""
    overrides = {"datasets.flood.repair.road.closing": 3}
    with workspace.start_process(
        *build_deployment_command("pipeline/overflight", scheduler=workspace.dask, overrides=overrides)
    ) as run:
        wait_until(lambda: all(map(find_training_processes, workspace.workers)) or run.poll() is not None, 400)
        assert all(map(find_training_processes, workspace.workers)), run.stdout.read()
        workspace.second_run_output = workspace.run_command("overflight", "stage", "plan", expected_status=1)
        wait_until(lambda: len(list(workspace.root.glob(".overflight/scratch/flood/*.ckpt"))) == 2, 200)
        [orphan] = find_training_processes(workspace.workers[0])
        workspace.workers[0].kill()
        wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE, 10)
        output = run.stdout.read()
    assert run.returncode == 0, output


def test_pipeline_deployment_survives_worker_loss_and_rejects_concurrent_run(workspace: WorkspaceRunner):
    assert "another run is using this workspace" in workspace.second_run_output
    assert workspace.read_json("models/flood/bundle.json")["student"]["repair"]["road"]["closing"] == 3
    assert not workspace.find_stale_stages()


def test_pipeline_deployment_up_to_date_runs_no_task(workspace: WorkspaceRunner):
    output = workspace.run_command(*build_deployment_command("pipeline/overflight"))
    flow_run_id = re.search(r"UUID: (\S+)", output)[1]
    assert flow_run_id not in {str(task.flow_run_id) for task in read_task_runs(workspace)}


def test_prefect_records_tasks_scores_schedule_and_transient_retry(workspace: WorkspaceRunner):
    tasks = {task.name: task for task in read_task_runs(workspace)}
    assert {"resample-flood", "train-flood@one", "fuse-flood", "repair-flood", "evaluate-flood"} <= tasks.keys()
    assert tasks["flaky"].run_count == 2
    with SyncPrefectClient(f"{workspace.prefect_url}/api") as server:
        table = next(artifact for artifact in server.read_artifacts() if artifact.key == "scores-flood")
        assert server.read_deployment_by_name("pipeline/overflight").schedules[0].schedule.cron == "0 2 29 2 *"
    assert {"one", "fusion and repair", "student"} <= {row["model"] for row in json.loads(table.data)}
    assert httpx.post(f"{workspace.prefect_url}/api/flows/", json={"name": "from a web page"}).status_code == 403


def test_pipeline_refused_run_is_not_retried_and_preserves_params(workspace: WorkspaceRunner):
    def find_failed_tasks():
        return [task for task in read_task_runs(workspace) if task.name == "plan" and task.state.is_failed()]

    params = (workspace.root / "params.yaml").read_text()
    with pytest.raises(InputError, match="did you mean 'steps'"):
        override_params(Workspace(workspace.root), {"datasets.flood.members.one.step": 5})
    for parameters in (
        {"dataset": "flod", "overrides": {"seed": 1}},
        {"overrides": ["datasets.flood.members.one.encoder=resnet81"]},
    ):
        workspace.run_command(*build_deployment_command("pipeline/overflight", **parameters), expected_status=1)
        assert (workspace.root / "params.yaml").read_text() == params
    wait_until(find_failed_tasks, interval=0.5)
    assert [task.run_count for task in find_failed_tasks()] == [1]


def test_ask_file_matches_reported_scores(workspace: WorkspaceRunner):
    scores = workspace.read_json("reports/flood/scores.json")
    assert list(scores["answers"]["test"]) == [
        "commonest answer",
        "mfb",
        "grounded",
        "grounded, on true masks",
        "overflight ask",
    ]
    assert {"always dry", "30% rule", "mask threshold", "net"} <= scores["labels"]["test"].keys()
    dataset = load_dataset(workspace.root / "data/flood")
    predicted_answers, errors = answer_question_file(
        workspace.directory / "source/Questions/Training Question.json",
        workspace.directory / "source",
        workspace.root / "models/flood",
    )
    test_ids = {sample.id for sample in dataset.samples if sample.split == "test"}
    answered = [
        (question, predicted_answers[question.key.partition("/")[2]])
        for question in dataset.read_questions()
        if question.sample in test_ids
    ]
    assert not errors and score_answers(answered, FLOOD_SCHEME) == scores["answers"]["test"]["overflight ask"]


def test_mlflow_tracks_classifier_and_answerer_and_compares_members(workspace: WorkspaceRunner, page):
    client = workspace.create_mlflow_client()
    experiment = client.get_experiment_by_name("flood").experiment_id
    runs = {run.info.run_name: run for run in client.search_runs([experiment])}
    assert "test/labels/accuracy" in runs["net"].data.metrics and "test/answers/counting" in runs["mfb"].data.metrics
    assert any(
        "how-many" in file.path or "what-is" in file.path for file in client.list_artifacts(runs["mfb"].info.run_id)
    )
    page.goto(workspace.runs_page)
    expect(page.get_by_text(re.compile("^repro-")).first).to_be_visible()
    run_ids_json = json.dumps([runs[name].info.run_id for name in ("one", "two")])
    page.goto(f"{workspace.mlflow_url}/#/compare-runs?runs={run_ids_json}&experiments={json.dumps([experiment])}")
    expect(page.get_by_text("test/connectivity/road/cldice", exact=True).first).to_be_attached()
    expect(page.get_by_text("val-0.jpg", exact=True).first).to_be_attached()


@pytest.fixture(scope="module")
def mapped_directory(workspace):
    """The result of the map deployment with the champion, on a photo and a GeoTIFF, with a `resolution`."""
    inputs = workspace.directory / "inputs"
    write_raster(inputs / "town.tif", read_photo(workspace.root / PHOTOS_DIRECTORY / "1031.jpg"))
    shutil.copy(workspace.root / PHOTOS_DIRECTORY / "1030.jpg", inputs)
    parameters = {"folder": "../inputs", "out": "../mapped", "model": CHAMPION, "resolution": RESOLUTION_M}
    workspace.run_command(*build_deployment_command("map/overflight-map", scheduler=workspace.dask, **parameters))
    return workspace.directory / "mapped"


def test_map_deployment_records_champion_provenance(workspace: WorkspaceRunner, mapped_directory):
    assert any(task.name.startswith("map a batch") for task in read_task_runs(workspace))
    provenance = read_json(mapped_directory / "model.json")
    version = workspace.create_mlflow_client().get_model_version("flood", "1")
    assert (provenance["model"], provenance["run"], provenance["data_hash"]) == (
        "models:/flood/1",
        version.run_id,
        version.tags["data_hash"],
    )
    assert provenance["commit"] == workspace.run_command("git", "rev-parse", "HEAD").strip()


def test_map_deployment_matches_cli_situation(workspace: WorkspaceRunner):
    write_flight(
        workspace.directory / "flight",
        render_textured_image(create_town_mask()),
        UTM_GEOREFERENCE["transform"],
        UTM_CRS,
        FlightPlan(altitude_m=100, width_px=320),
    )
    write_layer(workspace.directory / "homes.gpkg", [*map(create_house_polygon, HOUSES)])
    create_stub_bundle(workspace.directory / "painted", max_side=320, rules={"min_area": 60})
    options = {"model": "../painted", "buildings": "../homes.gpkg"}
    workspace.run_command(
        *build_deployment_command(
            "map/overflight-map", folder="../flight", out="../spread", scheduler=workspace.dask, **options
        )
    )
    workspace.run_command(
        "overflight", "map", "../flight", "--out", "../alone", *(f"--{key}={value}" for key, value in options.items())
    )
    assert workspace.read_json("../spread/situation.json")["buildings"]["cut_off"] == 6
    for name in ("situation.json", "buildings.csv", "classes.tif"):
        assert (workspace.directory / "spread" / name).read_bytes() == (
            workspace.directory / "alone" / name
        ).read_bytes()


def post_images(port, contents, **params):
    records = [{"image": base64.b64encode(content).decode()} for content in contents]
    request = {"dataframe_records": records, "params": params}
    return httpx.post(f"http://127.0.0.1:{port}/invocations", json=request, trust_env=False, timeout=120)


def test_http_python_prefect_and_cli_give_same_result(workspace: WorkspaceRunner, mapped_directory, tmp_path):
    inputs = workspace.directory / "inputs"
    rows = map_imagery(inputs, tmp_path / "python", workspace.root / "models/flood", resolution=RESOLUTION_M)
    workspace.run_command(
        "overflight", "map", inputs, "--out", tmp_path / "cli", "--model", CHAMPION, f"--resolution={RESOLUTION_M}"
    )
    port = find_free_port()
    command = ["mlflow", "models", "serve", "--model-uri", CHAMPION, "--env-manager", "local", "--host", "127.0.0.1"]
    environment = workspace.env | {"MLFLOW_TRACKING_URI": "sqlite:///.overflight/mlflow/mlflow.db"}
    server = subprocess.Popen([*command, "--port", str(port)], cwd=workspace.root, env=environment)
    try:
        wait_until(lambda: is_reachable(f"http://127.0.0.1:{port}/ping"))
        contents = [(inputs / row["image"]).read_bytes() for row in rows]
        *results, failure = post_images(port, [*contents, b"<VRTDataset/>"], resolution=RESOLUTION_M).json()[
            "predictions"
        ]
        assert post_images(port, contents[:1], resolution="fine").status_code == 400
        assert post_images(port, contents[:1], buildings="homes.gpkg").status_code == 400
        assert post_images(port, [b"<VRTDataset/>"]).status_code == 400
    finally:
        terminate_process_tree(server)
    assert json.loads(failure["summary"])["status"] == "failed"
    assert [row["mask"] for row in rows] == ["masks/1030.png", "masks/town.tif"]
    for row, result in zip(rows, results, strict=True):
        summary = json.loads(result["summary"])
        assert "buildings_flooded" in summary and summary.items() <= row.items()
        served_mask = Image.open(io.BytesIO(base64.b64decode(result["mask"])))
        for directory in (mapped_directory, tmp_path / "python", tmp_path / "cli"):
            mask = Image.open(directory / row["mask"])
            assert served_mask.format == mask.format and np.array_equal(served_mask, mask)
            assert (directory / "summary.csv").read_bytes() == (mapped_directory / "summary.csv").read_bytes()


def test_dvc_pull_in_clone_restores_outputs_without_training(workspace: WorkspaceRunner, tmp_path):
    workspace = workspace.copy_workspace()
    workspace.run_command("dvc", "remote", "add", "--default", "shelf", str(workspace.directory / "remote"))
    workspace.run_command("dvc", "push")
    workspace.run_command("git", "add", "--all")
    workspace.run_command("git", "commit", "--message", "Train")
    clone = WorkspaceRunner(tmp_path)
    workspace.run_command("git", "clone", ".", str(clone.root))
    clone.run_command("dvc", "pull")
    assert clone.run_dvc_repro(PREFECT_API_URL=f"{workspace.prefect_url}/api") == {"plan", "register-flood"}
    original_origin, clone_origin = (runner.read_json("models/flood.origin.json") for runner in (workspace, clone))
    assert (clone_origin["bundle"], clone_origin["model"]) == (original_origin["bundle"], original_origin["model"])
    assert clone.create_mlflow_client().get_model_version_by_alias("flood", "champion").version == 1
    assert len(load_dataset(clone.root / "data/flood").samples) == 39


def test_import_start_initialises_from_trained_model(workspace: WorkspaceRunner):
    client = workspace.create_mlflow_client()
    workspace = workspace.copy_workspace()
    options = ["--name", "new", "--start", "models/flood", "--resplit"]
    workspace.run_command("overflight", "import", "folders", "../source/val", *options)
    workspace.edit_params(lambda new: new["members"]["improved"].update(steps=2, epochs=1, crop=64), "new")
    output = workspace.run_command(
        "dvc",
        "repro",
        "train-new@improved",
        MLFLOW_TRACKING_URI=workspace.mlflow_url,
    )
    assert float(output.partition("The starting weights score ")[2].split()[0]) > 20
    assert len(client.search_runs([client.get_experiment_by_name("new").experiment_id])) == 2


def test_ui_second_workspace_gets_distinct_deployment_names(workspace: WorkspaceRunner):
    second_workspace = workspace.copy_workspace(MLFLOW_TRACKING_URI="sqlite:///.overflight/mlflow/mlflow.db")
    with second_workspace.serve_ui(), SyncPrefectClient(f"{workspace.prefect_url}/api") as server:
        assert second_workspace.mlflow_url != workspace.mlflow_url
        assert is_reachable(f"{second_workspace.mlflow_url}/health")
        first_deployment, second_deployment = (
            server.read_deployment_by_name(runner.pipeline_deployment) for runner in (workspace, second_workspace)
        )
    assert first_deployment.work_pool_name == "overflight" != second_deployment.work_pool_name
