"""Workspace tests that run no training stage: settings validation, `dvc.yaml`, import and scratch locks."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from overflight.cli.main import main
from overflight.datasets.dataset import load_dataset_scheme
from overflight.demo.scenes import write_bdci, write_floodnet
from overflight.models.network import build_network
from overflight_flows import stage_versions
from overflight_flows.dvc_yaml import is_dvc_yaml_current
from overflight_flows.params import load_params
from overflight_flows.setup import add_dataset
from overflight_flows.setup.init import TEMPLATE_FILES
from overflight_flows.stages.common.scratch import acquire_checkpoint_path, clear_scratch
from overflight_flows.workspace import Workspace
from support.samples import save_image

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo") / "a work space"
    assert main(["init", str(directory)]) == 0
    return directory


@pytest.fixture
def workspace(demo_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "copy"))
    return Workspace.find()


def set_yaml_value(path, keys, value):
    content = YAML().load(path)
    section = content
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    YAML().dump(content, path)


def test_init_output_matches_repository_files(demo_directory):
    for name in {"params.yaml", "dvc.yaml", *TEMPLATE_FILES.values()} - {".gitignore"}:
        assert (REPOSITORY_ROOT / name).read_text() == (demo_directory / name).read_text(), name


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("members.unet.step", 5, "members.unet.step: unknown key (did you mean 'steps'?); allowed: family, encoder"),
        ("members.unet.family", "segnet", "'segnet' is not allowed (did you mean 'enet'?). Give one of enet, ginet"),
        ("members.mine", {"family": "nets.Mine"}, "members.mine: there is no module 'nets'. Put nets.py"),
        ("members.unet.options", {"depth": 2}, "'options' has no effect on the family unet"),
        ("cross_validation", {"member": "road"}, "a multi-class member of this dataset. Allowed: unet, enet"),
        ("members.unet.encoder", "resnet81", "members.unet.encoder: 'resnet81' is not a timm encoder"),
        ("members.unet.steps", 0, "members.unet.steps: 0 is not allowed"),
        ("members.unet.loss", ["dice", "hinge"], "'hinge' is not allowed. Give one of cross_entropy"),
        ("members.unet.attention", "se", "'attention' has no effect on the family unet"),
        ("members.unet.tiles", {}, "'tiles' needs the key 'classes'"),
        ("members.unet.class", "raod", "members.unet.class: 'raod' is not a class of bdci. Give one of: building"),
        ("members.a;b", {"family": "enet"}, "'a;b' is not allowed as a name"),
        ("members", {"road": {"family": "enet", "class": "road"}}, "all are specialists"),
        ("fuse.weights", {"gone": 2}, "fuse.weights.gone: unknown name"),
        ("fuse.weights", {"unet": 0, "enet": 0}, "no multi-class member has any weight"),
        ("fuse.votes", "auto", "fuse.votes: unknown key"),
        ("repair.road.closing", 4, "repair.road.closing: 4 is not allowed. Give an odd number"),
        ("members.student", {"family": "enet"}, "this name is reserved"),
        ("members.unet.devices", 3, "a batch of 8 cannot be shared by 3 devices"),
        ("members.vit", {"family": "vit", "tokens": {"stored": 9}, "crop": 80}, "a crop that is a multiple of 32"),
        ("members.vit", {"family": "vit", "tokens": {"stored": 9, "frozen": 2}}, "'frozen' has no effect"),
        ("members.unet.start", "models/land", "the pipeline overwrites models/land"),
        ("members.vit", {"family": "vit", "pretrained": False, "tokens": {"rate": 0.1}}, "'rate' has no effect"),
        ("student.family", "enet", "the family 'enet' cannot be a student"),
        ("classifiers", {"big": {}}, "the scheme has no flooded class"),
        ("base", "flood", "its members predict 'tree'"),
    ],
)
def test_plan_invalid_setting_reports_key_and_allowed_values(workspace, capsys, key, value, message):
    set_yaml_value(workspace.params_file, ["datasets", "land", *key.split(".")], value)
    assert main(["stage", "plan"]) == 1
    assert message in capsys.readouterr().err


def test_plan_stale_dvc_yaml_fails_until_sync(workspace, capsys):
    Path("glove.txt").write_text("background 1 0\nroad 0 1\n")
    member = {"family": "ginet", "class": "road", "graph": {"vectors": "glove.txt"}}
    set_yaml_value(workspace.params_file, ["datasets", "land", "members", "graph"], member)
    set_yaml_value(Path("dvc.yaml"), ["stages", "mine"], {"cmd": "true"})
    assert main(["stage", "plan"]) == 1 and "overflight sync" in capsys.readouterr().err
    assert main(["sync"]) == main(["stage", "plan"]) == 0
    assert YAML().load(Path("dvc.yaml"))["stages"]["mine"] == {"cmd": "true"}

    previous_hashes = {path.name: path.read_text() for path in Path("work/plan/land/inputs").iterdir()}
    Path("glove.txt").write_text("background 1 0\nroad 1 1\n")
    assert main(["stage", "plan"]) == 0
    assert [
        name for name, text in previous_hashes.items() if Path("work/plan/land/inputs", name).read_text() != text
    ] == ["graph"]


def test_dvc_yaml_is_short_with_one_version_dependency_per_stage():
    assert len((REPOSITORY_ROOT / "dvc.yaml").read_text().splitlines()) < 450
    for name, stage in YAML().load(REPOSITORY_ROOT / "dvc.yaml")["stages"].items():
        assert sum(path.endswith(".version") for path in stage.get("do", stage)["deps"]) == (name != "plan")


def test_sync_after_upgrade_rewrites_only_changed_versions(workspace, monkeypatch):
    def find_changed_files():
        previous_texts = {path: path.read_text() for path in workspace.plan.glob("*.version")}
        assert main(["sync"]) == 0
        return {path.stem for path, text in previous_texts.items() if path.read_text() != text}

    assert main(["stage", "plan"]) == 0 and find_changed_files() == set()
    monkeypatch.setitem(stage_versions.STAGE_VERSIONS, "repair", 99)
    assert find_changed_files() == {"repair"}
    monkeypatch.setattr(stage_versions, "version", lambda name: "99.0")
    assert find_changed_files() == {"train", "fold", "distil", "classify", "features", "questions"}


def test_import_existing_destination_fails(workspace, tmp_path, capsys):
    write_bdci(tmp_path / "new", 20)
    shutil.copytree(tmp_path / "new", "data/mine")
    for source, name, message in (
        (tmp_path / "new", "land", "Pass --replace"),
        (tmp_path / "new", "mine", "is not an imported dataset"),
        ("data/mine", "mine", "is inside the destination"),
        (tmp_path / "new", "../up", "not allowed as a name"),
    ):
        assert main(["import", "bdci", str(source), "--name", name]) == 1
        assert message in capsys.readouterr().err
    assert len(list(Path("data/mine/img_train").iterdir())) == 20
    assert main(["init", "data"]) == 1


def test_check_source_errors_fail_until_skip_faulty(workspace: Workspace, tmp_path, capsys):
    write_bdci(tmp_path / "new", 30)
    (tmp_path / "new/lab_train/T000003.png").unlink()
    command = ["import", "bdci", str(tmp_path / "new"), "--name", "more"]
    assert main(command) == 0 and "T000003.jpg: missing pair" in capsys.readouterr().out
    assert main(["check", "more"]) == 1
    assert main([*command, "--replace", "--skip-faulty"]) == main(["check", "more"]) == 0
    assert Path("data/more.dvc").exists() and is_dvc_yaml_current(workspace, load_params(workspace))
    assert "# decides the settings" in workspace.params_file.read_text()


@pytest.mark.parametrize(
    ("profile", "recipe", "member_count"),
    [("cpu", None, 1), ("gpu", None, 2), ("gpu", "bdci", 20), ("gpu", "floodnet", 3), ("gpu", "ginet", 1)],
)
def test_build_network_succeeds_for_every_profile_member(workspace, tmp_path, profile, recipe, member_count):
    set_yaml_value(workspace.params_file, ["profile"], profile)
    write_floodnet(tmp_path / "new", (6, 3, 3))
    assert (
        main(["import", "floodnet", str(tmp_path / "new"), "--name", "full", *(["--recipe", recipe] if recipe else [])])
        == 0
    )
    settings, scheme = load_params(workspace).datasets["full"], load_dataset_scheme(Path("data/full"))
    assert len(settings.members) == member_count
    assert bool(settings.classifiers) == (len(settings.answerers) == 4) == (recipe == "floodnet")
    built_architectures = set()
    for member in settings.members.values():
        member = member.model_copy(update={"pretrained": False})
        architecture = (
            member.model_dump_json(include={"family", "encoder", "width", "attention"}),
            member.count_outputs(scheme),
        )
        if architecture not in built_architectures:
            built_architectures.add(architecture)
            network = build_network(
                member, architecture[1], np.eye(10) if member.needs_class_embeddings else None
            ).eval()
            with torch.no_grad():
                assert network(torch.zeros(1, 65, 65, 3)).shape == (1, architecture[1], 65, 65)


def test_sync_preserves_user_comments_and_keys(workspace):
    text = Path("dvc.yaml").read_text().replace("  plan:\n", "  # Mine.\n  plan:\n    desc: Checks\n")
    Path("dvc.yaml").write_text(text)
    assert main(["sync"]) == 0 and Path("dvc.yaml").read_text() == text


def test_import_replace_losing_images_or_edits_fails(workspace, tmp_path, capsys):
    write_bdci(tmp_path / "new", 80)
    save_image(tmp_path / "new/lab_train/T000000.png", np.ones((96, 96), np.uint8))
    (tmp_path / "wrong.yaml").write_text("classes: [{name: a, colour: '#000000'}, {name: road, colour: '#111111'}]")
    command = ["import", "bdci", str(tmp_path / "new"), "--name", "land", "--replace"]
    original_manifest = Path("data/land/manifest.jsonl").read_text()
    assert main([*command, "--classes", str(tmp_path / "wrong.yaml")]) == 1
    assert "of its 80 labelled images would be lost" in capsys.readouterr().err
    assert Path("data/land/manifest.jsonl").read_text() == original_manifest and not list(
        Path("data").glob(".partial-*")
    )
    for name in ("masks/T000003.png", "notes.txt"):
        Path("data/land", name).write_text("mine")
    assert main(command) == 1
    assert "T000003.png, data/land/notes.txt: Overflight did not write" in capsys.readouterr().err


def test_import_rerun_completes_killed_import(workspace, tmp_path, monkeypatch):
    write_bdci(tmp_path / "new", 20)
    command = ["import", "bdci", str(tmp_path / "new"), "--name", "more"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(add_dataset, "run_dvc", lambda *arguments: sys.exit())
        main(command)
    Path("data/.partial-other/images").mkdir(parents=True)
    assert main(command) == 0 and "more" in load_params(workspace).datasets
    assert not list(Path("data").glob(".partial-*")) and main(command) == 1


def test_init_without_train_extra_reports_install_command(tmp_path):
    script = (
        "import sys; sys.modules['dvc'] = None; from overflight.cli.main import main; sys.exit(main(['init', 'a']))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "pip install '.[train]'" in result.stderr and not (tmp_path / "a").exists()


def test_acquire_checkpoint_path_concurrent_runs_get_distinct_paths(workspace: Workspace):
    land = workspace.get_dataset_paths("land")
    with acquire_checkpoint_path(land, "a") as first, acquire_checkpoint_path(land, "a") as second:
        first.mkdir(parents=True)
        clear_scratch(land, land.scratch)
        assert first != second and first.exists()
    with acquire_checkpoint_path(land, "a") as resumed:
        assert resumed == first
    flood = workspace.get_dataset_paths("flood")
    clear_scratch(flood, flood.scratch)
    assert first.exists()
    clear_scratch(land, land.scratch)
    assert not first.exists()


@pytest.mark.parametrize(
    ("name", "incompatible_version"),
    [("pydantic", "2.10.6"), ("opencv-python-headless", "4.10.0.82"), ("sqlalchemy", "2.0.44")],
)
def test_requirements_exclude_incompatible_versions(name, incompatible_version):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    required = map(Requirement, project["dependencies"] + project["optional-dependencies"]["train"])
    assert incompatible_version not in next(
        requirement.specifier for requirement in required if requirement.name == name
    )
