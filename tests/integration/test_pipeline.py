"""One workspace, run with real DVC, Prefect, MLflow and a browser. A test that changes it takes a copy."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from overflight.bundle.bundle import Bundle
from overflight.core.settings import read_yaml
from overflight.data.images import read_photo
from overflight.data.masks import read_mask
from overflight.datasets.dataset import load_dataset
from overflight.demo.scenes import write_bdci
from overflight.importers.formats.bdci import read_bdci
from overflight.importers.split_table import apply_split_table
from overflight.metrics.mask_scoring import score_directories
from overflight_flows.services.processes import find_free_port, terminate_process_tree
from support import own_code
from support.label_batches import write_water_batch
from support.network_isolation import (
    build_isolated_command,
    can_isolate_network,
    find_external_connections,
    list_home_files,
)
from support.samples import LAND_SCHEME, save_image
from support.workspace_runner import FAST_MEMBER, FAST_STUDENT, WorkspaceRunner, is_reachable, wait_until

REPAIR_STAGES = {"repair-land", "tune-land", "calibrate-land", "evaluate-land", "register-land"}
HTML_CLASS_NAME = "<b>grass</b> & co"
CUSTOM_MEMBER = {key: FAST_MEMBER[key] for key in ("crop", "steps", "epochs", "learning_rate")}
CUSTOM_MEMBER |= {"family": "my_code.TinyNet", "options": {"width": 24}, "loss": ["dice", "my_code.smoothed"]}


def create_head_settings():
    return {"family": "vit", "encoder": "test_vit", "tokens": {"stored": 100, "cnn": "plain"}}


def write_scheme(path, *extra_classes):
    classes = [class_spec.model_dump(exclude_none=True) for class_spec in LAND_SCHEME.classes]
    classes[5]["name"] = HTML_CLASS_NAME
    path.write_text(json.dumps({"classes": [*classes, *extra_classes]}))
    return str(path)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    runner = WorkspaceRunner(tmp_path_factory.mktemp("pipeline")).install_package("git")
    write_bdci(runner.directory / "source", 40)
    runner.run_command("overflight", "init", str(runner.root), "--profile", "cpu")
    runner.run_command(
        "overflight",
        "import",
        "bdci",
        "../source",
        "--name",
        "land",
        "--classes",
        write_scheme(runner.directory / "land.yaml"),
    )
    runner.edit_params(
        lambda land: land.update(
            members={"one": FAST_MEMBER | create_head_settings(), "two": dict(CUSTOM_MEMBER)},
            student=FAST_STUDENT | create_head_settings(),
        ),
        "land",
    )
    runner.edit_params(lambda land: land["fuse"].update(weights={}), "land")
    runner.edit_params(lambda land: land["resample"].update(colour_jitter=0.35), "land")
    shutil.copy(own_code.__file__, runner.root / "my_code.py")
    runner.run_command("overflight", "sync")
    runner.first_run = runner.run_command(
        *(
            build_isolated_command(["dvc", "repro"], runner.directory / "sealed")
            if can_isolate_network()
            else ["dvc", "repro"]
        )
    )
    return runner


@pytest.fixture
def workspace_copy(workspace, prefect_url):
    return workspace.copy_workspace(PREFECT_API_URL=prefect_url)


def test_repro_starts_one_prefect_server_and_stops_it(workspace: WorkspaceRunner):
    assert workspace.first_run.count("Starting Prefect's server") == 1
    server_command = "overflight_flows.services.prefect_server " + str(workspace.root)
    wait_until(
        lambda: (
            not any(
                server_command in " ".join(process.info["cmdline"] or ())
                for process in psutil.process_iter(["cmdline"])
            )
        )
    )


@pytest.mark.skipif(not can_isolate_network(), reason="needs unshare, ip and strace")
def test_repro_makes_no_external_connection_or_home_file(workspace: WorkspaceRunner):
    assert (
        find_external_connections(workspace.directory / "sealed")
        == list_home_files(workspace.directory / "sealed")
        == []
    )


def test_distil_initialises_student_from_matching_member(workspace: WorkspaceRunner):
    assert workspace.first_run.count("The starting weights score") == 1


def test_repro_second_run_runs_no_stage(workspace: WorkspaceRunner):
    assert workspace.run_dvc_repro() == set()


def test_dvc_shows_metrics_and_plots(workspace: WorkspaceRunner):
    output = workspace.run_command("dvc", "metrics", "show")
    assert "test.miou" in output and "test.ensemble_miou" in output and max(map(len, output.splitlines())) <= 90
    assert workspace.read_json("reports/land/metrics.json")["test"].keys() >= {
        "miou",
        "iou",
        "connectivity",
        "ensemble_miou",
    }
    workspace.run_command("dvc", "plots", "show")
    plots = (workspace.root / "dvc_plots/index.html").read_text()
    assert "land: test IoU" in plots and '"member": "two"' in plots


@pytest.mark.parametrize(("row", "options"), [("student", []), ("fusion and repair", ["--ensemble"])])
def test_map_then_score_matches_evaluate_stage(workspace: WorkspaceRunner, tmp_path, row, options):
    dataset = load_dataset(workspace.root / "data/land")
    for sample in (sample for sample in dataset.samples if sample.split == "test"):
        for name in (sample.image, sample.mask):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(dataset.directory / name, tmp_path / name)
    workspace.run_command(
        "overflight",
        "map",
        str(tmp_path / "images"),
        "--out",
        str(tmp_path / "out"),
        "--model",
        "models/land",
        *options,
    )
    scores, reported = (
        score_directories(tmp_path / "out/masks", tmp_path / "masks", dataset.scheme),
        workspace.read_json("reports/land/scores.json"),
    )
    assert scores["miou"] > 0.2
    assert all(scores[key] == reported["test"][row][key] for key in ("miou", "iou", "connectivity"))
    origin = json.loads((tmp_path / "out/model.json").read_text())
    assert (origin["model"], origin["uncommitted_changes"]) == ("models:/land/1", True)


def test_bundle_stores_shared_backbone_once_and_leaves_no_scratch(workspace: WorkspaceRunner):
    files = workspace.read_json("models/land/bundle.json")["files"]
    assert [name.partition("/")[0] for name in files if name.endswith(".onnx")] == [
        "backbones",
        "members",
        "members",
        "student",
    ]
    assert [name for name in files if name.endswith(".safetensors")] == ["student/weights.safetensors"]
    assert not list(workspace.root.glob(".overflight/scratch/*"))


def test_custom_network_is_stage_dependency_and_predicts_without_source(workspace_copy: WorkspaceRunner):
    code = workspace_copy.root / "my_code.py"
    code.write_text(f"{code.read_text()}EDITED = True\n")
    assert workspace_copy.find_stale_stages() == {"plan"}
    workspace_copy.run_command("dvc", "repro", "plan")
    assert workspace_copy.find_stale_stages() == {"train-land@two"}
    code.write_text("raise SystemExit")
    bundle = Bundle(workspace_copy.root / "models/land", ensemble=True)
    assert "two" in bundle.manifest.ensemble.members
    assert bundle.predict(read_photo(workspace_copy.root / "data/land/images/T000000.jpg")).shape == (96, 96)


def search_runs(workspace: WorkspaceRunner, query=""):
    client = workspace.create_mlflow_client()
    return client.search_runs([client.get_experiment_by_name("land").experiment_id], query)


def test_mlflow_logs_parent_run_and_child_run_per_network(workspace: WorkspaceRunner):
    client, metrics = workspace.create_mlflow_client(), workspace.read_json("reports/land/metrics.json")
    version = client.get_model_version("land", "1")
    parent = client.get_run(version.run_id)
    assert version.tags["uncommitted_changes"] == "true"
    assert parent.data.metrics["test.miou"] == parent.data.metrics["test/miou"] == metrics["test"]["miou"]
    assert parent.data.metrics["test/iou/road"] == metrics["test"]["iou"]["road"]
    assert parent.data.metrics["test.ensemble_miou"] == metrics["test"]["ensemble_miou"]
    settings = {"members.two.options.width": "24", "members.one.weight_decay": "0.01", "repair.road.closing": "auto"}
    settings |= {"members.two.resample.colour_jitter": "0.35", "student.resample.colour_jitter": "0.35"}
    assert settings.items() <= parent.data.params.items()
    runs = {run.info.run_name: run for run in search_runs(workspace, f"tags.mlflow.parentRunId = '{version.run_id}'")}
    assert runs.keys() == {"one", "two", "student", "ensemble"} and len(search_runs(workspace)) == 5
    for run in (parent, *runs.values()):
        assert run.info.status == "FINISHED" and run.data.params
        assert run.data.tags["data_hash"] == workspace.read_json("models/land/bundle.json")["data_hash"]
        assert [dataset_input.dataset.digest for dataset_input in run.inputs.dataset_inputs] == [
            run.data.tags["data_hash"][:16]
        ]
        assert run.data.tags["mlflow.source.git.commit"] == workspace.run_command("git", "rev-parse", "HEAD").strip()
        assert {"val/miou", "test/miou", "test/iou/road", "test/connectivity/road/cldice"} <= run.data.metrics.keys()
        assert "val-0.jpg" in [file.path for file in client.list_artifacts(run.info.run_id)]
    member_run_id = runs["one"].info.run_id
    assert [point.step for point in client.get_metric_history(member_run_id, "curve/val_miou")] == [20, 40]
    assert len(client.get_metric_history(member_run_id, "curve/train_loss")) == 20
    assert "system/cpu_utilization_percentage" in runs["one"].data.metrics
    stored = [path.name for path in (workspace.root / ".overflight/mlflow").rglob("*")]
    assert "input_example.json" in stored and not [name for name in stored if name.endswith(".pkl")]


def test_evaluate_in_workspace_logs_to_mlflow(workspace: WorkspaceRunner):
    arguments = ["data/land/images", "data/land/masks", "--classes", "../land.yaml", "--out", "../evaluated"]
    workspace.run_command("overflight", "evaluate", *arguments, "--model", "models:/land@champion")
    client = workspace.create_mlflow_client()
    [run] = client.search_runs([client.get_experiment_by_name("overflight evaluate").experiment_id])
    assert run.data.metrics["miou"] == workspace.read_json("../evaluated/metrics.json")["models:/land@champion"]["miou"]
    assert run.data.params["model"] == "models:/land/1"


def test_report_shows_student_fits_viewport_and_escapes_names(workspace: WorkspaceRunner, page):
    page.goto((workspace.root / "reports/land/report.html").as_uri())
    assert (
        f"this model scores {100 * workspace.read_json('reports/land/metrics.json')['test']['miou']:.1f}"
        in page.inner_text("h1")
    )
    run_id = workspace.read_json("models/land.origin.json")["run"]
    assert all(text in page.inner_text("#registration") for text in ("models:/land/1", "became the champion", run_id))
    rows = page.locator("#test table").first.locator("tbody th").all_inner_texts()
    assert [row.removesuffix(" best on val") for row in rows] == [
        "one",
        "two",
        "fusion alone",
        "fusion and repair",
        "contest settings",
        "student",
    ]
    assert HTML_CLASS_NAME in page.inner_text(".matrix") and page.locator("b").count() == 0
    assert page.locator("svg").count() == 3 and page.locator("img[alt=student]").count() > 3
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    for media, width in (("print", 700), ("screen", 1280)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 720})
        assert page.evaluate(
            "[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)"
        )


def test_upgrade_invalidates_only_stages_with_new_version(workspace_copy: WorkspaceRunner, tmp_path):
    code = shutil.copytree(workspace_copy.directory / "code", tmp_path / "code")
    workspace_copy.env["PYTHONPATH"] = str(code)
    with (code / "overflight/training/losses.py").open("a") as file:
        file.write("MESSAGE = 'reworded'\n")
    with (code / "overflight_flows/stage_versions.py").open("a") as file:
        file.write("STAGE_VERSIONS['repair'] += 1\n")
    workspace_copy.run_command("overflight", "sync")
    assert workspace_copy.find_stale_stages() == {"plan", "repair-land"}
    assert not [path for path in workspace_copy.root.rglob("*") if path.is_symlink()]


def test_stage_unreachable_server_exits_with_transient_error(workspace: WorkspaceRunner):
    unreachable_url = f"http://127.0.0.1:{find_free_port()}"
    assert "PREFECT_API_URL" in workspace.run_command(
        "overflight", "stage", "register", "land", expected_status=75, PREFECT_API_URL=unreachable_url
    )


@pytest.fixture(scope="module")
def experiment(workspace, prefect_url):
    """A copy in which a DVC experiment has run, and has then been applied and reproduced."""
    runner = workspace.copy_workspace(PREFECT_API_URL=prefect_url)
    runner.run_command("git", "add", "--all")
    runner.run_command("git", "commit", "--message", "Train")
    changes = ["-S", "datasets.land.repair.road.closing=3", "-S", "datasets.land.select.confidence=0.901"]
    runner.experiment_output = runner.run_command("dvc", "exp", "run", "--temp", "--name", "closing-3", *changes)
    runner.version_count = len(runner.create_mlflow_client().search_model_versions("name = 'land'"))
    changes = ["-S", "datasets.land.select.confidence=0.902"]
    runner.run_command("dvc", "exp", "run", "fuse-land", "--temp", "--name", "sweep", *changes)
    runner.experiment_table = runner.run_command("dvc", "exp", "show", "--csv")
    runner.run_command("dvc", "exp", "apply", "closing-3")
    runner.applied_stages = runner.run_dvc_repro()
    return runner


def test_dvc_experiment_is_tracked_and_registers_after_apply(experiment: WorkspaceRunner):
    stages = set(re.findall(r"Running stage '(.+)'", experiment.experiment_output))
    assert stages == {"plan", "fuse-land"} | REPAIR_STAGES
    [run] = search_runs(experiment, "run_name = 'closing-3'")
    assert experiment.version_count == 1 and experiment.applied_stages == {"plan", "register-land"}
    assert experiment.create_mlflow_client().get_model_version("land", "2").run_id == run.info.run_id
    assert experiment.read_json("models/land.origin.json")["model"] == "models:/land/2"


def test_dvc_experiment_without_evaluate_shows_no_test_score(experiment: WorkspaceRunner):
    scores = {row["Experiment"]: row["test.miou"] for row in csv.DictReader(experiment.experiment_table.splitlines())}
    assert float(scores["closing-3"]) > 0.2 and scores["sweep"] == ""


def test_mlflow_compares_versions_by_settings_and_scores(experiment: WorkspaceRunner, page):
    workspace = experiment
    port = find_free_port()
    store = f"sqlite:///{workspace.root}/.overflight/mlflow/mlflow.db"
    options = ["--backend-store-uri", store, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = workspace.env | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(
        ["mlflow", "server", *options], cwd=workspace.root, env=environment, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: is_reachable(f"http://127.0.0.1:{port}/health"))
        runs = {
            version_id: workspace.create_mlflow_client().get_model_version("land", version_id).run_id
            for version_id in "12"
        }
        page.goto(f'http://127.0.0.1:{port}/#/compare-model-versions?name="land"&runs={json.dumps(runs)}')
        expect(page.locator("tr", has_text="repair.road.closing")).to_have_text(re.compile(r'"auto"3$'))
        expected_miou = workspace.read_json("reports/land/metrics.json")["test"]["miou"]
        cell = page.locator("tr", has=page.get_by_text("test.miou", exact=True)).locator("td").last
        assert float(cell.text_content()) == pytest.approx(expected_miou, abs=0.001)
    finally:
        terminate_process_tree(server)


def test_audit_excludes_test_split_and_writes_importable_table(workspace_copy: WorkspaceRunner, page):
    workspace = workspace_copy
    assert "cross-validated mIoU" in workspace.run_command("overflight", "audit", "land", "--folds", "2")
    samples = load_dataset(workspace.root / "data/land").samples
    rows = list(csv.DictReader((workspace.root / "reports/land.folds/audit.csv").read_text().splitlines()))
    assert {row["id"] for row in rows} == {sample.id for sample in samples if sample.split != "test" and sample.mask}
    assert len(workspace.read_json("reports/land.folds/metrics.json")["fold_miou"]) == 2
    source = read_bdci(workspace.directory / "source")
    apply_split_table(workspace.root / "reports/land.folds/splits.csv", source)
    assert {entry.id: entry.split for entry in source.entries}.items() <= {(s.id, s.split) for s in samples}
    page.goto((workspace.root / "reports/land.folds/audit.html").as_uri())
    assert rows[0]["id"] in page.inner_text("h3") and page.locator("img").count() >= 36


def test_new_class_trains_one_specialist_in_moved_workspace(workspace_copy: WorkspaceRunner):
    workspace = workspace_copy
    assert workspace.run_dvc_repro() == set()
    dataset, rows = load_dataset(workspace.root / "data/land"), ["id,split"]
    for sample in dataset.samples:
        photo, mask = (
            read_photo(dataset.directory / sample.image).copy(),
            read_mask(dataset.directory / sample.mask, dataset.scheme),
        )
        photo[40:64, 30:60], mask[40:64, 30:60] = (20, 20, 200), 7
        save_image(workspace.directory / "solar/images" / f"{sample.id}.png", photo)
        save_image(workspace.directory / "solar/masks" / f"{sample.id}.png", mask)
        rows.append(f"{sample.id},{sample.split}")
    (workspace.directory / "splits.csv").write_text("\n".join(rows))
    scheme = write_scheme(workspace.directory / "solar.yaml", {"name": "solar panel", "colour": "#000088"})
    options = ["--name", "solar", "--classes", scheme, "--splits", "../splits.csv", "--base", "land"]
    workspace.run_command("overflight", "import", "folders", "../solar", *options)
    workspace.edit_params(lambda solar: solar["members"]["new-class-1"].update(FAST_MEMBER), "solar")
    workspace.edit_params(lambda solar: solar.update(student=dict(FAST_STUDENT)), "solar")
    assert {stage for stage in workspace.run_dvc_repro("fuse-solar") if stage.startswith("train")} == {
        "train-solar@new-class-1"
    }
    accepted_steps = [step for step in workspace.read_json("work/sets/solar/fusion.json")["steps"] if step["kept"]]
    assert accepted_steps[-1]["name"].startswith("solar panel specialist") and accepted_steps[-1]["miou_gain"] > 0.05
    workspace.run_command(
        "overflight", "map", "../solar/images/T000000.png", "--out", "../old", "--model", "models:/land/1"
    )
    assert np.asarray(Image.open(workspace.directory / "old/masks/T000000.png")).shape == (96, 96)
    client = workspace.create_mlflow_client()
    assert client.get_model_version_download_uri("land", "1").startswith(workspace.root.as_uri())


def test_changed_member_resumes_after_kill_without_tracking_server(workspace_copy: WorkspaceRunner):
    workspace = workspace_copy
    workspace.edit_params(lambda land: land["members"]["two"].update(steps=300, epochs=3), "land")
    with workspace.start_process("dvc", "repro", start_new_session=True) as run:
        wait_until(lambda: list(workspace.root.glob(".overflight/scratch/land/two-*.ckpt")))
        os.killpg(run.pid, signal.SIGKILL)
    assert not (workspace.root / "work/sets/land/members/two").exists()
    unreachable_env = {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{find_free_port()}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    output = workspace.run_command("dvc", "repro", "train-land@one", "train-land@two", **unreachable_env)
    assert "Resuming from the checkpoint at step" in output and "MLflow does not answer" in output
    assert re.findall(r"Running stage '(.+)'", output) == ["train-land@two"]
    assert not list(workspace.root.glob(".overflight/scratch/land/*.ckpt"))


def test_member_removal_invalidates_fusion_but_no_other_member(workspace_copy: WorkspaceRunner):
    workspace_copy.edit_params(lambda land: land["members"].pop("one"), "land")
    workspace_copy.run_command("dvc", "repro", "plan")
    stale_stages = workspace_copy.find_stale_stages()
    assert "fuse-land" in stale_stages and "train-land@two" not in stale_stages
    assert [path.name for path in workspace_copy.root.glob("work/sets/land/val_predictions/*")] == ["two"]


def test_import_start_completes_partial_labels(workspace_copy: WorkspaceRunner, tmp_path):
    write_water_batch(tmp_path / "ponds")
    # Without `--water`, labels are taken as partial only for a flood model.
    options = ["--classes", "water", "--water", "permanent", "--name", "better", "--start", "models/land"]
    assert "model-labelled" in workspace_copy.run_command(
        "overflight", "import", "folders", tmp_path / "ponds", *options
    )
    better, land = (load_dataset(workspace_copy.root / "data" / name) for name in ("better", "land"))
    assert better.scheme == land.scheme
    assert read_yaml(workspace_copy.root / "params.yaml")["datasets"]["better"]["promote"]["labels"]["water"] == [
        "water"
    ]
