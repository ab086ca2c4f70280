"""Each stage's outputs on a tiny dataset equal those that were recorded for its version in `stage_outputs/`.

After a deliberate change, increment the version in `overflight_flows/stage_versions.py` and run `make record-stages`.
After a change to this test's inputs, or to a version that was never released, delete the stage's recording instead.

Stages run in this process, without DVC, Prefect or MLflow. Each trained segmentation network is replaced by the stub
network, so that later stages do not depend on trained weights, which differ between CPUs.
"""

import importlib
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from overflight.core.files import read_json, write_json, write_text
from overflight.demo.scenes import write_floodnet
from overflight.importers.formats.floodnet import read_floodnet
from overflight.importers.importer import ImportOptions, import_dataset
from overflight.training.job import run_training_job
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.stage_versions import STAGE_VERSIONS
from overflight_flows.stages import plan
from overflight_flows.stages.common import tasks, training
from overflight_flows.workspace import Workspace
from support.output_summary import summarise_files
from support.samples import FLOOD_SCHEME, TINY_NETWORK
from support.stub_bundle import create_stub_bundle, render_mask

RECORDINGS_DIRECTORY = Path(__file__).with_name("stage_outputs")
TRAINING_STAGES = ("train", "distil", "fold", "classify", "questions")
NETWORK = TINY_NETWORK | {"family": "fpn", "crop": 64, "steps": 4, "epochs": 1, "precision": "32-true"}
ENCODER = {"encoder": "test_resnet", "pretrained": False, "side": 64}
DATASET_PARAMS = {
    "about": None,
    **{key: {} for key in ("prepare", "resample", "select", "fuse", "repair", "limits", "promote")},
    "members": {"one": NETWORK},
    "predict": {"views": ["identity", "hflip"]},
    "student": NETWORK,
    "classifiers": {},
    "features": ENCODER,
    "answerers": {},
    "cross_validation": {"member": "one", "folds": 2},
}


def create_dataset(root):
    """Import 16 noisy images in the stub network's colours as the dataset `flood` of the workspace at `root`."""
    source = root / "source"
    write_floodnet(source, (8, 4, 4))
    rng = np.random.default_rng(0)
    for path in sorted(source.rglob("*.jpg")):
        pixels = render_mask(np.asarray(Image.open(next(source.rglob(f"{path.stem}_lab.png")))))
        Image.fromarray(np.clip(rng.normal(pixels, 12), 0, 255).astype(np.uint8)).save(path, quality=95)
    import_dataset(read_floodnet, source, root / "data/flood", FLOOD_SCHEME, ImportOptions())


def write_params(root, dataset_params):
    params = {"format": 1, "profile": "cpu", "seed": 0, "datasets": {"flood": dataset_params}}
    YAML(typ="safe", pure=True).dump(json.loads(json.dumps(params)), root / "params.yaml")


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    """The summary of each stage's outputs, by stage."""
    root = tmp_path_factory.mktemp("stages")
    (root / ".dvc").mkdir()
    create_dataset(root)
    write_params(root, DATASET_PARAMS)
    stub_network = create_stub_bundle(root / "stub") / "student/model.onnx"
    paths, results = Workspace(root).get_dataset_paths("flood"), {}

    def list_outputs():
        return {path for name in ("work", "models", "reports") for path in (root / name).rglob("*") if path.is_file()}

    def run_stage(stage, *arguments):
        previous_outputs = list_outputs()
        importlib.import_module(f"overflight_flows.stages.{stage}").run.fn("flood", *arguments)
        results[stage] = summarise_files(root, list_outputs() - previous_outputs)

    def replace_network(directory):
        shutil.copyfile(stub_network, directory / "model.onnx")
        history = [{"step": 4, "train_loss": 1.0, "val_miou": 0.5}]
        write_json(directory / "member.json", read_json(directory / "member.json") | {"history": history})

    def train_stub_fold(paths, member, output_directory, *_):
        shutil.copytree(paths.members / member, output_directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setattr(tasks, "task", lambda **_: lambda function: function)
        patch.setattr(training, "launch_job", run_training_job)
        patch.setattr(training, "try_open_member_run", lambda *_: nullcontext())
        sync_dvc_yaml(Workspace.find())
        plan.run()
        run_stage("prepare")
        run_stage("resample")
        run_stage("train", "one")
        replace_network(paths.members / "one")
        run_stage("predict", "one")
        for stage in ("fuse", "repair", "distil"):
            run_stage(stage)
        replace_network(paths.student)
        for stage in ("tune", "calibrate", "evaluate"):
            run_stage(stage)
        patch.setattr("overflight_flows.stages.fold.train_member", train_stub_fold)
        run_stage("fold", "0")
        run_stage("fold", "1")
        run_stage("audit")
        classifiers, answerers = {"net": ENCODER | {"steps": 2}}, {"mfb": {"family": "mfb", "width": 32, "epochs": 1}}
        write_params(root, DATASET_PARAMS | {"classifiers": classifiers, "answerers": answerers})
        run_stage("classify", "net")
        run_stage("features")
        run_stage("questions", "mfb")
    # A fold trains as `train` does, so its version must change with that stage's outputs.
    results["fold"] |= results["train"]
    return results


def find_changed_files(actual, expected, tolerance):
    return sorted(
        kind
        for kind in actual.keys() | expected.keys()
        if kind not in actual.keys() & expected.keys()
        or actual[kind] != [expected[kind][0], pytest.approx(expected[kind][1], rel=1e-4, abs=tolerance)]
    )


# `register` writes only to MLflow, and retrains nothing.
@pytest.mark.parametrize("stage", [stage for stage in STAGE_VERSIONS if stage != "register"])
def test_stage_outputs_change_only_with_version(summaries, stage):
    path = RECORDINGS_DIRECTORY / f"{stage}.json"
    version, actual = STAGE_VERSIONS[stage], summaries[stage]
    assert actual, f"the stage {stage} wrote no file"
    if not path.exists() or read_json(path)["version"] != version:
        assert os.environ.get("RECORD_STAGE_OUTPUTS"), f"{stage} has version {version}. Run `make record-stages`."
        write_text(path, json.dumps({"version": version, "outputs": actual}, indent=1, sort_keys=True) + "\n")
    changed_files = find_changed_files(actual, read_json(path)["outputs"], 0.02 if stage in TRAINING_STAGES else 0.001)
    assert not changed_files, (
        f"the outputs of {stage} changed, but its version is still {version}: {changed_files}. "
        "Increment it in overflight_flows/stage_versions.py, then run `make record-stages`."
    )
