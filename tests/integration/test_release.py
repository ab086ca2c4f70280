"""What each release stored still opens, and the documented commands of the first release still run.

A release's code, taken from git history, creates the workspace, dataset, bundle, result directory and registered
version. `test_team.py` runs the documented commands of Prefect, Dask and `mlflow models serve`.
"""

import base64
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from overflight.cli.main import main
from overflight.demo.scenes import write_bdci, write_floodnet
from support.layers import write_utm_layer
from support.samples import FLOOD_SCHEME, create_noise_image, save_image
from support.stub_bundle import UTM_GEOREFERENCE, create_street_mask, render_mask, write_raster
from support.workspace_runner import CHECKOUT, FAST_MEMBER, FAST_STUDENT, WorkspaceRunner

FIRST_RELEASE, SECOND_RELEASE = "24dbc5d", "08f1700"
PHOTO_PATH = "data/flood/images/1060.jpg"
TRACKING_ENV = {"MLFLOW_TRACKING_URI": "sqlite:///.overflight/mlflow/mlflow.db"}
LOAD_MODEL_SCRIPT = f"""
import json, mlflow, pandas
photo_bytes = open("{PHOTO_PATH}", "rb").read()
model = mlflow.pyfunc.load_model("models:/flood@champion")
print(model.predict(pandas.DataFrame({{"image": [photo_bytes]}}))["mask"][0])
print(*(parameter.name for parameter in model.metadata.get_params_schema()))
"""
REGISTER_SCRIPT = f"""
import pathlib, shutil
from overflight.bundle import Bundle
from overflight_flows.tracking import registry, runs, store
bundle = Bundle(shutil.copytree(Bundle().folder, "models/flood"))
experiment = store.open_experiment(pathlib.Path(".overflight").resolve(), "flood")
with runs.keyed_run(experiment, runs.RunSpec("run", "0", dict(), dict(flood="0"))) as run:
    example = open("{PHOTO_PATH}", "rb").read()
    version = registry.register_bundle(run, "flood", bundle.folder, bundle.origin()["bundle"], example)
experiment.client.set_registered_model_alias("flood", "champion", version)
"""


def extract_release(commit, directory):
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")
    return directory


def create_released_workspace(directory, tree, prefect_url, create_model):
    """Fill a workspace with the released code in `tree` and with `create_model`, then upgrade Overflight in place."""
    runner = WorkspaceRunner(directory)
    runner.env["PREFECT_API_URL"] = prefect_url

    def install_tree(tree):
        shutil.rmtree(runner.directory / "code", ignore_errors=True)
        for package in ("components/overflight", "flows/overflight_flows"):
            shutil.copytree(tree / package, runner.directory / "code" / Path(package).name)

    install_tree(tree)
    runner.run_command("overflight", "init", str(runner.root))
    create_model(runner)
    (runner.root / "photos").mkdir()
    for photo_id in (1060, 1061):
        shutil.copy(runner.root / f"data/flood/images/{photo_id}.jpg", runner.root / "photos")
    write_raster(runner.root / "photos/town.tif", render_mask(create_street_mask()))
    runner.run_command("overflight", "map", "photos", "--out", "before", "--model", "models/flood", "--geojson")
    runner.checked = runner.run_command("overflight", "check", "flood")
    install_tree(CHECKOUT)
    return runner


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return extract_release(FIRST_RELEASE, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def first_release(tmp_path_factory, release_directory, prefect_url):
    def train_model(runner):
        small_params = {"members": {"one": dict(FAST_MEMBER)}, "student": dict(FAST_STUDENT)}
        small_params |= {"classifiers": {}, "answerers": {}, "predict": {"views": ["identity"]}}
        small_params |= {"repair": {"road": {"closing": "auto", "median": 3}}}
        runner.edit_params(lambda flood: flood.update(small_params), "flood")
        runner.run_command("overflight", "sync")
        runner.run_command("dvc", "repro", "register-flood")

    return create_released_workspace(tmp_path_factory.mktemp("first"), release_directory, prefect_url, train_model)


@pytest.fixture(scope="module")
def second_release(tmp_path_factory, prefect_url):
    def register_packaged_model(runner):
        """That release's own pipeline trained its packaged model, so registering that saves a training run."""
        runner.run_command("dvc", "repro", "plan")
        runner.run_command("python", "-c", REGISTER_SCRIPT)

    tree = extract_release(SECOND_RELEASE, tmp_path_factory.mktemp("released"))
    return create_released_workspace(tmp_path_factory.mktemp("second"), tree, prefect_url, register_packaged_model)


@pytest.fixture(params=["first_release", "second_release"])
def released(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def retrained(first_release):
    """A copy of the first release's workspace after `sync` and `dvc repro`."""
    runner = first_release.copy_workspace()
    runner.run_command("overflight", "sync")
    runner.stages = runner.run_dvc_repro("register-flood")
    return runner


def read_result_mask(directory):
    return np.asarray(Image.open(directory / "masks/1060.png"))


def test_check_released_dataset_gives_same_output(released: WorkspaceRunner):
    assert released.run_command("overflight", "check", "flood") == released.checked.replace("Faults:", "Errors:")


@pytest.mark.parametrize("model", ["models/flood", "models:/flood@champion"])
def test_map_released_model_gives_same_mask(released: WorkspaceRunner, model, tmp_path):
    released.run_command("overflight", "map", PHOTO_PATH, "--out", tmp_path / "out", "--model", model)
    assert np.array_equal(read_result_mask(tmp_path / "out"), read_result_mask(released.root / "before"))


def test_map_without_model_fetches_stored_version(second_release: WorkspaceRunner, tmp_path):
    result = tmp_path / "out"
    second_release.run_command("overflight", "map", PHOTO_PATH, "--out", result, "--model", "models:/flood@champion")
    assert "Mapped 1 of 1" in second_release.run_command("overflight", "map", "photos/1061.jpg", "--out", result)
    assert json.loads((result / "model.json").read_text())["model"] == "models:/flood/1"


def test_map_extends_released_result_directory(released: WorkspaceRunner, tmp_path):
    result = shutil.copytree(released.root / "before", tmp_path / "more")
    inputs = ["photos", "data/flood/images/1062.jpg"]
    assert "Mapped 4 of 4" in released.run_command(
        "overflight", "map", *inputs, "--out", result, "--model", "models/flood"
    )
    assert np.array_equal(read_result_mask(result), read_result_mask(released.root / "before"))
    assert len((result / "summary.csv").read_text().splitlines()) == 5


def test_sync_upgrades_released_workspace_and_version(released: WorkspaceRunner):
    expected_mask = released.run_command("python", "-c", LOAD_MODEL_SCRIPT, **TRACKING_ENV).split()[0]
    workspace = released.copy_workspace()
    assert "models:/flood/1 now loads" in workspace.run_command("overflight", "sync")
    mask, *parameters = workspace.run_command("python", "-c", LOAD_MODEL_SCRIPT, **TRACKING_ENV).split()
    assert "resolution" in parameters
    masks = [Image.open(io.BytesIO(base64.b64decode(text))) for text in (mask, expected_mask)]
    assert np.array_equal(*masks)
    assert "overflight-inbox" in (workspace.root / "prefect.yaml").read_text()
    assert not [path for path in workspace.root.rglob("*") if path.is_symlink()]
    assert workspace.run_dvc_repro("plan") == {"plan"}


def test_repro_upgraded_workspace_registers_comparable_version(first_release, retrained: WorkspaceRunner):
    assert "train-flood@one" in retrained.stages
    before, after = (runner.read_json("reports/flood/metrics.json")["test"] for runner in (first_release, retrained))
    assert after.keys() >= before.keys()
    assert after["best_member_miou"] == pytest.approx(before["best_member_miou"], abs=0.01)
    versions = retrained.create_mlflow_client().search_model_versions("name = 'flood'")
    assert {version.version for version in versions} == {1, 2}


def find_code_blocks(release_directory, language):
    pages = [
        release_directory / "README.md",
        *sorted(release_directory.glob("docs/*.md")),
        *release_directory.glob("components/*/*/README.md"),
    ]
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def parse_commands(block, program):
    lines = (line.partition(" && ")[0] for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True) for line in lines if line.startswith(f"{program} ")]


def test_released_docs_python_snippets_run(retrained: WorkspaceRunner, release_directory):
    workspace = retrained.copy_workspace()
    shutil.copy(workspace.root / PHOTO_PATH, workspace.root / "photo.jpg")
    snippets = find_code_blocks(release_directory, "python")
    assert len(snippets) == 4
    preamble = "import mlflow, pandas; photo_bytes = open('photo.jpg', 'rb').read()"
    workspace.run_command("python", "-c", "\n".join([preamble, *snippets]), **TRACKING_ENV)


def test_released_docs_dvc_commands_run(retrained: WorkspaceRunner, release_directory):
    workspace = retrained.copy_workspace()
    workspace.run_command("git", "add", "--all", "--", ".", ":!photos", ":!before")
    workspace.run_command("git", "commit", "--message", "Upgrade")
    [block] = [block for block in find_code_blocks(release_directory, "sh") if "dvc metrics show" in block]
    # This workspace has trained one member of the demo's other dataset.
    for command in parse_commands(block.replace("land", "flood").replace("unet.steps=300", "one.steps=20"), "dvc"):
        workspace.run_command(*command, *(["train-flood@one"] if "exp" in command else []))


def write_documented_files(directory, model):
    """Write an input in `directory` for each path that the documented commands read. `model` is a bundle to copy."""
    write_floodnet(directory / "FLOODNET", (4, 1, 1))
    shutil.make_archive(directory / "FloodNet", "zip", directory / "FLOODNET")
    (directory / "Downloads").mkdir()
    shutil.copy(directory / "FloodNet.zip", directory / "Downloads")
    write_bdci(directory / "BDCI", 6)
    for name, original in {"floodnet": "FLOODNET", "train_data": "BDCI"}.items():
        shutil.copytree(directory / original, directory / name)
    for name, image in {"floodnet-groups": "1000", "bdci": "T000000", "dubai-groups": "0", "survey": "0"}.items():
        (directory / f"{name}.csv").write_text(f"id,split\n{image},train\n")

    classes = [{"name": "ground", "colour": "#000000"}, {"name": "road", "colour": "#808080", "kind": "road"}]
    for name in ("survey", "town", "roofs", "pascal", "with-solar"):
        solar = [{"name": "solar", "colour": "#000088"}] if name == "with-solar" else []
        (directory / f"{name}.yaml").write_text(json.dumps({"classes": classes + solar}))
    for name in ("survey", "survey-2", "DUBAI", "PASCAL", "corrected"):
        for index in range(4):
            save_image(directory / name / f"images/{index}.png", create_noise_image(index, (64, 64)))
            save_image(directory / name / f"masks/{index}.png", np.eye(64, dtype=np.uint8))

    for name in ("photos/a.jpg", "photo.jpg", "tiles/a.jpg", "Valid_Image/a.jpg"):
        save_image(directory / name, render_mask(create_street_mask()))
    road = {"label": "road", "shape_type": "rectangle", "points": [[0, 50], [160, 60]]}
    labels = {"imagePath": "a.jpg", "imageHeight": 120, "imageWidth": 160, "shapes": [road]}
    (directory / "photos/a.json").write_text(json.dumps(labels))
    (directory / "Valid Question.json").write_text('{"0": {"Image_ID": "a.JPG", "Question": "Is the image flooded?"}}')
    for name in ("masks", "predicted", "truth"):
        save_image(directory / name / "a.png", create_street_mask())
    for name in ("town.tif", "ortho/town.tif"):
        write_raster(
            directory / name,
            render_mask(create_street_mask(), FLOOD_SCHEME),
            transform=UTM_GEOREFERENCE["transform"] @ UTM_GEOREFERENCE["transform"].scale(0.5),
        )
    write_utm_layer(
        directory / "rivers.gpkg", [shapely.box(500_000, 3_299_980, 500_010, 3_300_000)], UTM_GEOREFERENCE["crs"]
    )
    write_utm_layer(
        directory / "roads.gpkg",
        [shapely.LineString([(500_000, 3_299_990), (500_040, 3_299_990)])],
        UTM_GEOREFERENCE["crs"],
    )
    for name in ("floodnet", "dubai"):
        shutil.copytree(model, directory / "models" / name)


def test_released_docs_overflight_commands_run(retrained: WorkspaceRunner, release_directory, tmp_path, monkeypatch):
    workspace = retrained.copy_workspace()
    template = tmp_path / "template"
    assert main(["init", str(template), "--profile", "cpu"]) == 0
    write_documented_files(template, workspace.root / "models/flood")
    command_count = 0
    for index, block in enumerate(
        block for block in find_code_blocks(release_directory, "sh") if parse_commands(block, "overflight")
    ):
        directory = shutil.copytree(template, tmp_path / str(index))
        monkeypatch.setenv("HOME", str(directory))
        monkeypatch.chdir(directory)
        if "--base survey" in block:
            assert main(["import", "folders", "survey", "--name", "survey", "--classes", "survey.yaml"]) == 0
        for _, *arguments in parse_commands(block, "overflight"):
            arguments = [os.path.expanduser(argument) for argument in arguments]  # noqa: PTH111
            if arguments[:2] == ["init", "."]:
                arguments[1] = "new"  # `init` requires an empty directory, and this one contains the inputs.
            if "models:/flood@champion" in arguments:
                workspace.run_command("overflight", *arguments, **TRACKING_ENV)
            else:
                assert main(arguments) == 0, arguments
            command_count += 1
    assert command_count == 31
