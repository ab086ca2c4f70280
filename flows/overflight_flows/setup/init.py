"""Workspace creation."""

import shutil
from pathlib import Path

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight_flows.dvc_yaml import sync_dvc_yaml
from overflight_flows.params import Profile
from overflight_flows.setup.add_dataset import add_demo_datasets
from overflight_flows.setup.shell import run_dvc, run_git
from overflight_flows.workspace import Workspace

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
TEMPLATE_FILES = {
    "gitignore": ".gitignore",
    "dvcignore": ".dvcignore",
    "prefect.yaml": "prefect.yaml",
    "curves.json": ".dvc/curves.json",
}

_PARAMS_TEMPLATE = """\
# Each dataset that `overflight import` takes in gets a section here. Edit it, then run `dvc repro`.
format: 1
profile: {profile}  # decides the settings that a newly imported set starts with
seed: 0
datasets: {{}}
"""


def create_workspace(directory: Path, profile: Profile) -> None:
    """Create a git and DVC repository with one commit in `directory`, which must be new or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and is not an empty directory. Pass a new or empty directory.")
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        _populate_workspace(Workspace(directory), profile)
    except BaseException:
        shutil.rmtree(directory)
        if existed:
            directory.mkdir()
        raise


def _populate_workspace(workspace: Workspace, profile: Profile) -> None:
    root = workspace.root
    run_git(root, "init", "--quiet")
    run_dvc(root, "init")
    run_dvc(root, "config", "core.analytics", "false")
    run_dvc(root, "config", "core.check_update", "false")
    for template, name in TEMPLATE_FILES.items():
        shutil.copyfile(TEMPLATE_DIRECTORY / template, root / name)
    write_text(workspace.params_file, _PARAMS_TEMPLATE.format(profile=profile))
    sync_dvc_yaml(workspace)
    if profile == "demo":
        add_demo_datasets(workspace)
    # `dvc exp run` needs a commit, and a commit needs an author even if git has none configured.
    has_author = all(run_git(root, "config", "--default", "", f"user.{key}") for key in ("name", "email"))
    author_options = [] if has_author else ["-c", "user.name=Overflight", "-c", "user.email=overflight@localhost"]
    run_git(root, "add", "--all")
    run_git(root, *author_options, "commit", "--quiet", "--message", "Create an Overflight workspace")
